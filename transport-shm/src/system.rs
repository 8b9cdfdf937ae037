//! All that rings, links and lanes take from the machine. `tests/loom` compiles those three files
//! against a model of this one.

pub(crate) use std::sync::atomic::fence;

pub(crate) use crate::{
    mapping::Mapping,
    socket::{Socket, Sockets},
};

/// 256 KiB: several of the largest packets, and still within a core's second-level cache.
pub(crate) const RING_LINES: u32 = 4096;
/// The most that one packet takes: 32 KiB.
pub(crate) const PACKET_LINES: usize = 512;
