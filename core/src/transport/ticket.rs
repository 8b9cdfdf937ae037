//! The permit that follows a link from its first system call to its handshake.

use std::{sync::Arc, time::Instant};

/// Permission to make one link for one lane.
#[derive(Debug)]
pub struct Ticket {
    pub(crate) lane: usize,
    pub(crate) tos: Option<u8>,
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
    pub fn detached(lane: usize, deadline: Instant) -> Self {
        Self { lane, tos: None, deadline, purpose: Purpose::Accept(HalfOpen::default()) }
    }

    /// The same ticket with a type of service.
    #[must_use]
    pub fn with_tos(self, tos: u8) -> Self {
        Self { tos: Some(tos), ..self }
    }

    /// Which of the transport's lanes gets the link.
    pub fn lane(&self) -> usize {
        self.lane
    }

    /// The type of service that the link's traffic class asks for.
    pub fn tos(&self) -> Option<u8> {
        self.tos
    }

    /// When to give up on the link if it is not open.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }
}
