//! The receive buffers that several links share.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The credits that one shared receive queue can honour.
///
/// A transport makes one per queue and names it in each link's [`LinkInfo`](super::LinkInfo).
/// Only the queue's engine changes it, under its lock.
#[derive(Debug)]
pub struct ReceiveBudget {
    total: u32,
    lent: AtomicU32,
    borrowers: AtomicU32,
}

impl ReceiveBudget {
    /// The budget of a queue that keeps `buffers` posted. A quarter stays in reserve for
    /// acknowledgements, handshakes and the minimal credit of idle peers.
    pub fn new(buffers: u32) -> Self {
        Self { total: buffers - buffers / 4, lent: 0.into(), borrowers: 0.into() }
    }

    /// The credits that busy peers hold now.
    pub fn lent(&self) -> u32 {
        self.lent.load(Relaxed)
    }

    /// Trades the `held` credits of one peer for up to `wanted`, within its fair share.
    pub(crate) fn trade(&self, held: u32, wanted: u32) -> u32 {
        let others = self.borrowers.load(Relaxed) - u32::from(held > 0);
        let lent_to_others = self.lent() - held;
        // One share is left over, so that a newcomer finds credit before the others give theirs up.
        let share = (self.total / (others + 2)).max(1);
        let granted = wanted.min(share).min(self.total - lent_to_others);
        self.lent.store(lent_to_others + granted, Relaxed);
        self.borrowers.store(others + u32::from(granted > 0), Relaxed);
        granted
    }
}
