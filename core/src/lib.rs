//! The engine, sessions and transport seam of verbline. Programs use the `verbline` crate.
//!
//! A [`Node`] has one control thread and one or more engines. An engine owns its links, sessions
//! and pending calls, and a [`Driver`] moves it. `docs/architecture.md` follows a call through them.

mod buffer;
mod call;
mod connection;
mod control;
mod driver;
mod engine;
mod error;
mod fork;
mod key;
mod lock;
mod memory;
mod node;
mod readiness;
mod service;
mod session;
mod settings;
mod task;
pub mod transport;
mod wire;
mod writer;

pub use crate::{
    call::Call,
    connection::Connection,
    control::Control,
    driver::{Driver, Runtime},
    engine::Mailbox,
    error::{Error, ErrorKind},
    key::ClusterKey,
    node::{Clock, Node, Parts, Stats},
    service::{DecodeError, EncodeError, Exchange, Handler, HandlerError, Method, Service},
    settings::{Engines, Idle, Settings},
    task::Task,
    writer::{Overflow, Writer},
};
