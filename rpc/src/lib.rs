//! Typed calls for verbline: serde and postcard over the calls of `verbline-core`.
#![forbid(unsafe_code)]

mod bounded;
mod client;
mod codec;
mod field;
mod server;

pub use verbline_macros::service;

pub use crate::client::CallError;

/// What the code of `#[service]` refers to.
#[doc(hidden)]
pub mod generated {
    pub use verbline_core::{Call, Connection, Error, Exchange, Handler, Method, Service};

    pub use crate::{
        client::{CallError, Fallible, Outcome, Plain},
        field::{Field, Message},
        server::handler,
    };
}
