//! Drives a transport through its seam, as core does, with all ends on one thread.
//!
//! A rig takes as much as suits it. [`Log`] checks the order of a lane's events. [`Engine`] adds the
//! lane and is the transport's host, on any clock. [`Node`] adds the transport and the real clock.
//! [`link_cases!`] declares the tests that every transport must pass.

pub mod cases;
mod engine;
mod log;
mod node;

use std::time::Duration;

pub use engine::Engine;
pub use log::{Log, Record};
pub use node::{Idle, Node, run_until};

/// Only ever reached by a failing test.
pub const PATIENCE: Duration = Duration::from_secs(60);
