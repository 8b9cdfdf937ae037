//! The permit that follows a link from its first system call to its handshake.

use std::{sync::Arc, time::Instant};

/// Permission to make one link for one engine.
#[derive(Debug)]
pub struct Ticket {
    pub(crate) engine: usize,
    pub(crate) deadline: Instant,
    pub(crate) purpose: Purpose,
}

#[derive(Debug)]
pub(crate) enum Purpose {
    /// The dial with this number.
    Dial(u64),
    /// An incoming link, which counts as half open while this lives.
    Accept(#[expect(dead_code, reason = "held for its count")] HalfOpen),
}

/// Counts half-open links by its clones.
pub(crate) type HalfOpen = Arc<()>;

impl Ticket {
    /// A ticket that belongs to no node, for driving a transport directly in its tests.
    pub fn detached(engine: usize, deadline: Instant) -> Self {
        Self { engine, deadline, purpose: Purpose::Accept(HalfOpen::default()) }
    }

    /// The engine whose lane gets the link.
    pub fn engine(&self) -> usize {
        self.engine
    }

    /// When to give up on the link if it is not open.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }
}
