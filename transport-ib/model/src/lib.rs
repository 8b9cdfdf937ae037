//! A strict model of InfiniBand adapters, their fabric and rdma_cm, for tests.
//!
//! Each [`Process`] supplies an [`Api`](verbline_ib_sys::Api), so code written for libibverbs runs
//! on the model unchanged. Whatever a real adapter would punish is recorded as a [`Breach`], and
//! dropping the [`Fabric`] then fails the test. `README.md` is the manual.
//!
//! ```
//! use verbline_ib_model::{Config, Fabric};
//!
//! let fabric = Fabric::simulated(7, Config::default());
//! let process = fabric.add_host("10.0.0.1".parse().unwrap()).spawn();
//! let api = process.api();
//! // SAFETY: the channel is destroyed once, by the library that made it.
//! unsafe {
//!     let channel = (api.rdma_create_event_channel)();
//!     assert_eq!(process.audit().event_channels, 1);
//!     (api.rdma_destroy_event_channel)(channel);
//! }
//! assert!(fabric.audit().is_empty());
//! ```
// The model stands in for a C library and for DMA.
#![allow(unsafe_code)]

mod breach;
mod cm;
mod config;
mod entry;
mod fabric;
mod handle;
mod shared;
mod verbs;
mod world;

pub use breach::{Breach, Rule};
pub use config::{Config, Network};
pub use fabric::{Device, Fabric, Host, Process, QueuePair};
pub use shared::inside_model;
pub use world::{Audit, Counters, Verb};
