//! Typed RPC over RDMA verbs, shared memory and TCP.
//!
//! Describe a service as a trait, serve it from one [`Node`] and call it from another:
//!
//! ```
#![doc = include_str!("../examples/hello.rs")]
//! ```
#![forbid(unsafe_code)]

mod address;
mod builder;
mod listen;
mod node;

pub use bytes::Bytes;
pub use verbline_core::{
    Call, Class, ClusterKey, Connection, Context, Error, ErrorKind, Health, Idle, Keyring,
    Metadata, Service, Stats, Task, TraceContext,
};
#[doc(hidden)]
pub use verbline_rpc::generated;
pub use verbline_rpc::{CallError, StreamCall, Streaming, Versioned, service};

pub use crate::{builder::Builder, node::Node};
