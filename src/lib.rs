//! Typed RPC over RDMA verbs, shared memory and TCP.
//!
//! Describe a service as a trait, serve it from one [`Node`] and call it from another:
//!
//! ```
#![doc = include_str!("../examples/hello.rs")]
//! ```
#![forbid(unsafe_code)]

mod address;
mod balancer;
mod builder;
mod byte_stream;
mod handler;
mod listen;
mod metrics;
mod node;
mod settings;
mod timer;
pub mod tower;

pub use bytes::Bytes;
pub use prometheus_client;
pub use verbline_core::{
    Atomics, Call, Class, ClusterKey, Connection, Context, Error, ErrorKind, Frozen, Grant, Health,
    Idle, Keyring, MemoryHandle, Metadata, Peer, Region, RemoteMemory, Service, SharedRegion,
    Stats, Task, TraceContext,
    transport::{Rights, Span},
};
#[doc(hidden)]
pub use verbline_rpc::generated;
pub use verbline_rpc::{CallError, StreamCall, Streaming, Versioned, service};

pub use crate::{
    balancer::{Balancer, ServerStatus},
    builder::Builder,
    byte_stream::{ByteListener, ByteStream},
    metrics::Collector,
    node::Node,
};

/// No lock here guards a state that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
