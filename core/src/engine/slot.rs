//! What an engine knows of one call that it has made.

use std::{mem, task::Waker, time::Duration};

use super::inbox::Inbox;
use crate::{Blob, Body, Error, session::Weight, settings::LONGEST_TIMEOUT};

/// Set in any word that a call looks at first, to say that the call is not a plain one.
pub(crate) const SLOW_PATH: u64 = 1 << 63;

/// How long a call may take, in one word of nanoseconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timeout(u64);

impl Timeout {
    pub(crate) fn on_slow_path(self) -> Self {
        Self(self.0 | SLOW_PATH)
    }

    #[inline(always)]
    pub(crate) fn bits(self) -> u64 {
        self.0
    }
}

impl From<Duration> for Timeout {
    fn from(duration: Duration) -> Self {
        Self(duration.min(LONGEST_TIMEOUT).as_nanos() as u64)
    }
}

impl From<Timeout> for Duration {
    fn from(timeout: Timeout) -> Self {
        Self::from_nanos(timeout.0 & !SLOW_PATH)
    }
}

/// The fields that every call writes need no drop, which keeps those writes plain stores.
#[derive(Default)]
pub(super) struct Slot {
    pub(super) stage: Stage,
    pub(super) outcome: Outcome,
    pub(super) peer: u32,
    pub(super) weight: Weight,
    pub(super) next_free: u32,
    /// The request while it is queued, then the reply.
    pub(super) body: Vec<u8>,
    pub(super) timeout: Timeout,
    /// In nanoseconds from the epoch of the table. 0 until a sweep has seen the call.
    pub(super) expiry: u64,
    /// The waiter, if it is a task of this engine's driver: waking that takes no atomic instruction.
    pub(super) task: Option<u32>,
    pub(super) waker: Option<Waker>,
    rest: Option<Box<Rest>>,
}

enum Rest {
    Blobs(Vec<Blob>),
    Failure(Error),
}

/// What the session has to do with a call.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Settled,
    Queued,
    Sent,
    /// It is a one-sided operation, which has a slot for its waiter and its timeout.
    Working,
}

/// What the future has to do with a call.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Outcome {
    #[default]
    Unwanted,
    Pending,
    /// Pending, with an entry among the watches.
    Watched,
    /// Settled, with all of its reply in `body`.
    Replied,
    /// Ended in any other way.
    Ended,
}

impl Slot {
    pub(super) fn linked_to(next_free: u32) -> Self {
        Self { next_free, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        matches!(self.outcome, Outcome::Pending | Outcome::Watched)
    }

    #[inline(always)]
    pub(super) fn conclude(&mut self, outcome: Outcome, inbox: &mut Inbox) {
        self.outcome = outcome;
        if let Some(task) = self.task {
            inbox.ready.push(task);
        } else if let Some(waker) = self.waker.take() {
            inbox.wakers.push(waker);
        }
    }

    /// Ends the call with `error`, unless it has ended.
    #[cold]
    pub(super) fn fail(&mut self, error: Error, inbox: &mut Inbox) {
        if self.is_pending() {
            (self.rest, self.body) = (Some(Box::new(Rest::Failure(error))), Vec::new());
            self.conclude(Outcome::Ended, inbox);
        }
    }

    /// How the call ended, if it has.
    pub(super) fn ending(&self) -> Option<Result<(), Error>> {
        match self.rest.as_deref() {
            Some(Rest::Failure(error)) => Some(Err(error.clone())),
            _ => (!self.is_pending()).then_some(Ok(())),
        }
    }

    pub(super) fn put_body(&mut self, Body { head, blobs }: Body) {
        self.body = head;
        self.rest = (!blobs.is_empty()).then(|| Box::new(Rest::Blobs(blobs)));
    }

    pub(super) fn take_body(&mut self) -> Body {
        let blobs = match self.rest.take().map(|rest| *rest) {
            Some(Rest::Blobs(blobs)) => blobs,
            _ => Vec::new(),
        };
        Body { head: mem::take(&mut self.body), blobs }
    }

    /// Returns the waker, which must not be dropped under the lock.
    pub(super) fn forget_waiter(&mut self) -> Option<Waker> {
        self.task = None;
        self.waker.take()
    }
}
