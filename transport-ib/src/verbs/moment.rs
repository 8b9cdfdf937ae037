//! Puts events and objects in order, across the nodes of a process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An event names its object by a number or an address, which the next object may get while the
/// event still waits in a queue. That object is made at a later moment than the event was read.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Moment(u64);

impl Moment {
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}
