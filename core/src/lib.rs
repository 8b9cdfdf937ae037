//! The engine, sessions and transport seam of verbline. Programs use the `verbline` crate.
//!
//! A [`Node`] has one control thread and one or more engines. An engine owns its links, sessions
//! and pending calls, and a [`Driver`] moves it. `docs/architecture.md` follows a call through them.

mod body;
mod buffer;
mod call;
mod class;
mod connection;
mod context;
mod control;
mod driver;
mod engine;
mod envelope;
mod error;
mod fork;
mod health;
mod key;
mod lock;
mod memory;
mod method;
mod metrics;
mod node;
mod options;
mod pipe;
mod readiness;
mod request;
mod service;
mod session;
mod settings;
mod task;
pub mod transport;
mod wire;
mod writer;

pub use crate::{
    body::{Blob, Body},
    call::Call,
    class::Class,
    connection::Connection,
    context::Context,
    control::{Control, Destination, Resolver},
    driver::{Driver, Runtime},
    engine::Mailbox,
    envelope::{Metadata, TraceContext},
    error::{Error, ErrorKind},
    health::Health,
    key::{ClusterKey, Keyring},
    memory::{
        frozen::Frozen,
        grant::{Grant, MemoryHandle},
        peer::Peer,
        region::Region,
        remote::RemoteMemory,
        shared::{Atomics, SharedRegion},
    },
    method::{Method, MethodKind, Signature},
    metrics::{Latencies, Metrics, Served, Traffic},
    node::{Clock, Node, Parts, Stats, WeakNode},
    options::Options,
    pipe::Pipe,
    request::{Boxed, Request, Response, Route},
    service::{DecodeError, EncodeError, Exchange, Handled, Handler, HandlerError, Service},
    settings::{Engines, Idle, Settings},
    task::{Task, yield_once},
    writer::{Overflow, Writer},
};
