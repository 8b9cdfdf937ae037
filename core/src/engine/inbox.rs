//! Work that is found under the engine's lock and done outside it.

use std::{ops::Range, task::Waker};

use super::PeerKey;
use crate::{Body, session::Weight};

/// The driver swaps its empty inbox for the engine's. Call windows bound its size.
#[derive(Default)]
pub(crate) struct Inbox {
    pub(crate) notices: Vec<Notice>,
    /// Copies of the packets that hold small requests.
    pub(crate) bytes: Vec<u8>,
    /// The driver's own tasks whose calls have ended.
    pub(crate) ready: Vec<u32>,
    /// Other waiters whose calls have ended. Whoever holds the lock wakes these after unlocking.
    pub(crate) wakers: Vec<Waker>,
}

pub(crate) enum Notice {
    /// A run of request frames, which have been checked.
    Requests(PeerKey, Range<usize>),
    LargeRequest(Caller, Body),
    Cancel(PeerKey, u32),
    /// The peer has taken enough of its replies for more handlers to start.
    Drained(PeerKey),
    /// The session ended with calls unanswered.
    Ended(PeerKey),
}

/// Where an answer goes.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub(crate) peer: PeerKey,
    pub(crate) call: u32,
    pub(super) weight: Weight,
}

impl Caller {
    #[inline]
    pub(crate) fn of_small_request(peer: PeerKey, call: u32) -> Self {
        Self { peer, call, weight: Weight::SMALL }
    }
}

impl Inbox {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.ready.is_empty() && self.wakers.is_empty()
    }
}
