//! Typed RPC over RDMA verbs and shared memory.
//!
//! Describe a service as a trait, serve it from one [`Node`] and call it from another:
//!
//! ```
#![doc = include_str!("../examples/hello.rs")]
//! ```
#![forbid(unsafe_code)]

mod address;
mod builder;
mod node;

pub use verbline_core::{
    Call, ClusterKey, Connection, Error, ErrorKind, Idle, Service, Stats, Task,
};
#[doc(hidden)]
pub use verbline_rpc::generated;
pub use verbline_rpc::{CallError, service};

pub use crate::{builder::Builder, node::Node};
