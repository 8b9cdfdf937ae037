//! Bindings to libibverbs and librdmacm, opened at run time.
//!
//! Exported functions are reached through an [`Api`]. The hot calls (`post_send`, `post_srq_recv`,
//! `poll_cq`, `req_notify_cq`) are not exported: call them through [`ibv_context::ops`], as C does.
#![allow(unsafe_code)]

mod api;

#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
mod types {
    pub use libc::ifaddrs;
    use libc::{pthread_cond_t, pthread_mutex_t};

    include!("generated/types.rs");
}

pub use api::{Api, LoadError};
pub use types::*;
