//! Typed calls for verbline: serde and postcard over the calls of `verbline-core`.
#![forbid(unsafe_code)]

mod client;
mod codec;
mod field;
mod server;
mod signature;
mod stream;

pub use verbline_macros::service;
pub use verbline_schema::Versioned;

pub use crate::{
    client::CallError,
    stream::{Streaming, client::StreamCall},
};

/// What the code of `#[service]` refers to.
#[doc(hidden)]
pub mod generated {
    pub use verbline_core::{
        Call, Connection, Error, Exchange, Handler, Method, MethodKind, Service,
    };

    pub use crate::{
        client::{CallError, Fallible, Notify, Outcome, Plain},
        field::{Field, Message},
        server::handler,
        signature::{signature, stream, stream_or, value},
        stream::{
            Items, Streaming,
            client::{Download, FallibleDownload, StreamCall, call},
            server::{download, upload},
        },
    };
}
