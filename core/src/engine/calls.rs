//! The calls that one engine has made and not finished with.

use std::{
    mem,
    task::Waker,
    time::{Duration, Instant},
};

use super::inbox::Inbox;
use crate::{Error, buffer::Pool, session::Weight};

/// A sweep costs a few nanoseconds a slot, so this keeps sweeping under 1% of the time.
const SWEEP_PAUSE_PER_SLOT: Duration = Duration::from_micros(1);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_millis(100);

/// A slot's index is its call's number on the wire. It is free only when the future has let go
/// and the peer has answered, so a late reply can never reach another call.
#[derive(Default)]
pub(super) struct Calls {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// Calls that have a future.
    pub(super) wanted: u32,
    /// Calls that are queued or sent.
    pub(super) unsettled: u32,
    unstamped: bool,
    next_deadline: Option<Instant>,
    no_sweep_before: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Slot {
    pub(super) stage: Stage,
    pub(super) peer: u32,
    pub(super) weight: Weight,
    /// The request while it is queued, then the reply.
    pub(super) body: Vec<u8>,
    outcome: Outcome,
    expiry: Option<Instant>,
    timeout: Duration,
    waiter: Waiter,
}

/// What the session has to do with a call.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Settled,
    Queued,
    Sent,
}

/// What the future has to do with a call.
#[derive(Default)]
enum Outcome {
    #[default]
    Unwanted,
    Pending,
    Replied,
    Failed(Error),
}

/// Whom to tell when a call ends.
#[derive(Default)]
pub(crate) enum Waiter {
    #[default]
    Nobody,
    /// A task of this engine's driver, which can be woken without an atomic instruction.
    Task(u32),
    Waker(Waker),
}

impl Slot {
    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        matches!(self.outcome, Outcome::Pending)
    }

    #[inline]
    fn conclude(&mut self, outcome: Outcome, inbox: &mut Inbox) {
        self.outcome = outcome;
        match mem::take(&mut self.waiter) {
            Waiter::Nobody => {}
            Waiter::Task(task) => inbox.ready.push(task),
            Waiter::Waker(waker) => inbox.wakers.push(waker),
        }
    }

    /// Ends the call with the reply that is in `body`.
    #[inline]
    pub(super) fn reply(&mut self, inbox: &mut Inbox) {
        self.conclude(Outcome::Replied, inbox);
    }

    /// Ends the call with `error`, unless it has ended.
    pub(super) fn fail(&mut self, error: Error, inbox: &mut Inbox) {
        if self.is_pending() {
            self.conclude(Outcome::Failed(error), inbox);
        }
    }

    /// Returns the waiter that was replaced: a waker must not be dropped under the lock.
    #[inline]
    pub(super) fn wait(&mut self, waiter: Waiter) -> Waiter {
        mem::replace(&mut self.waiter, waiter)
    }
}

impl Calls {
    /// The timeout starts at the next sweep, which saves reading the clock for every call.
    #[inline]
    pub(super) fn open(
        &mut self,
        peer: u32,
        stage: Stage,
        weight: Weight,
        timeout: Duration,
    ) -> u32 {
        let call = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[call as usize];
        (slot.stage, slot.peer, slot.weight) = (stage, peer, weight);
        (slot.timeout, slot.expiry) = (timeout, None);
        slot.outcome = Outcome::Pending;
        self.wanted += 1;
        self.unsettled += 1;
        self.unstamped = true;
        call
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.slots.push(Slot::default());
        self.slots.len() as u32 - 1
    }

    #[inline]
    pub(super) fn slot(&mut self, call: u32) -> &mut Slot {
        &mut self.slots[call as usize]
    }

    /// The slot of `call`, if `peer` really owes an answer to it.
    #[inline]
    pub(super) fn sent_to(&mut self, peer: u32, call: u32) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(call as usize)?;
        (slot.stage == Stage::Sent && slot.peer == peer).then_some(slot)
    }

    /// Records that the session has finished with `call`.
    #[inline]
    pub(super) fn settle(&mut self, call: u32) {
        let slot = &mut self.slots[call as usize];
        slot.stage = Stage::Settled;
        self.unsettled -= 1;
        if matches!(slot.outcome, Outcome::Unwanted) {
            self.free.push(call);
        }
    }

    /// Records that the future has finished with `call`, and returns the error that ended it. Any
    /// reply is swapped into `reply`, which must be empty.
    #[inline]
    pub(super) fn release(&mut self, call: u32, reply: &mut Vec<u8>) -> Result<(), Error> {
        let slot = &mut self.slots[call as usize];
        mem::swap(&mut slot.body, reply);
        self.wanted -= 1;
        if slot.stage == Stage::Settled {
            self.free.push(call);
        }
        match mem::take(&mut slot.outcome) {
            Outcome::Failed(error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Fails and settles every call to `peer`.
    pub(super) fn fail_all(&mut self, peer: u32, error: &Error, inbox: &mut Inbox, pool: &Pool) {
        for call in 0..self.slots.len() as u32 {
            let slot = self.slot(call);
            if slot.peer == peer && slot.stage != Stage::Settled {
                pool.clear(&mut slot.body);
                slot.fail(error.clone().with_may_have_run(slot.stage == Stage::Sent), inbox);
                self.settle(call);
            }
        }
    }

    /// When [`sweep`](Self::sweep) is next worth calling.
    pub(super) fn next_sweep(&self, now: Instant) -> Option<Instant> {
        let wanted = if self.unstamped { Some(now) } else { self.next_deadline };
        wanted.filter(|_| self.unsettled > 0).map(|at| at.max(self.no_sweep_before.unwrap_or(at)))
    }

    /// Starts the timeouts of new calls, and returns the calls that ran out, with their timeouts.
    pub(super) fn sweep(&mut self, now: Instant) -> Vec<(u32, Duration)> {
        let mut expired = Vec::new();
        self.next_deadline = None;
        for (call, slot) in (0..).zip(&mut self.slots).filter(|(_, slot)| slot.is_pending()) {
            let expiry = *slot.expiry.get_or_insert_with(|| now + slot.timeout);
            if expiry <= now {
                expired.push((call, slot.timeout));
            } else if self.next_deadline.is_none_or(|next| expiry < next) {
                self.next_deadline = Some(expiry);
            }
        }
        self.unstamped = false;
        let pause = SWEEP_PAUSE_PER_SLOT * self.slots.len() as u32;
        self.no_sweep_before = Some(now + pause.min(LONGEST_SWEEP_PAUSE));
        expired
    }

    /// Gives back the memory of a burst, once no call has been made since the last check.
    pub(super) fn shrink_if_idle(&mut self) {
        if self.free.len() == self.slots.len() && !mem::take(&mut self.unstamped) {
            *self = Self::default();
        }
    }

    pub(super) fn in_use(&self) -> usize {
        self.slots.len() - self.free.len()
    }
}
