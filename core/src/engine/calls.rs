//! The calls that one engine has made and not finished with.

use std::{
    mem,
    task::Waker,
    time::{Duration, Instant},
};

use arrayvec::ArrayVec;

use super::inbox::Inbox;
use crate::{Error, session::Weight, settings::LONGEST_TIMEOUT};

/// A sweep costs a few nanoseconds a slot, so this keeps sweeping to a thousandth of the time.
const SWEEP_PAUSE_PER_SLOT: Duration = Duration::from_micros(4);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_millis(100);
const END_OF_LIST: u32 = u32::MAX;

/// A reply this short is copied to the stack of its future, which saves locking a second time.
pub(super) type ShortReply = ArrayVec<u8, 256>;

/// How long a call may take, in one word of nanoseconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timeout(u64);

impl From<Duration> for Timeout {
    fn from(duration: Duration) -> Self {
        Self(duration.min(LONGEST_TIMEOUT).as_nanos() as u64)
    }
}

impl From<Timeout> for Duration {
    fn from(timeout: Timeout) -> Self {
        Self::from_nanos(timeout.0)
    }
}

/// A slot's index is its call's number on the wire. It is free only when the future has let go
/// and the peer has answered, so a late reply can never reach another call.
pub(super) struct Calls {
    slots: Vec<Slot>,
    first_free: u32,
    /// Calls that have a future.
    pub(super) wanted: u32,
    /// Calls that are queued or sent. Wider than its neighbour, or the compiler updates both as one
    /// vector, and that load stalls on the last store to either.
    pub(super) unsettled: u64,
    unstamped: bool,
    epoch: Instant,
    next_deadline: Option<Instant>,
    no_sweep_before: Instant,
}

/// The fields that every call writes need no drop, which keeps those writes plain stores.
#[derive(Default)]
pub(super) struct Slot {
    pub(super) stage: Stage,
    outcome: Outcome,
    pub(super) peer: u32,
    pub(super) weight: Weight,
    next_free: u32,
    /// The request while it is queued, then the reply.
    pub(super) body: Vec<u8>,
    timeout: Timeout,
    /// In nanoseconds from the epoch of the table. 0 until a sweep has seen the call.
    expiry: u64,
    /// The waiter, if it is a task of this engine's driver: waking that takes no atomic instruction.
    pub(super) task: Option<u32>,
    pub(super) waker: Option<Waker>,
    failure: Option<Error>,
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
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Outcome {
    #[default]
    Unwanted,
    Pending,
    Replied,
    Failed,
}

impl Slot {
    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        self.outcome == Outcome::Pending
    }

    #[inline(always)]
    fn conclude(&mut self, outcome: Outcome, inbox: &mut Inbox) {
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
            (self.failure, self.body) = (Some(error), Vec::new());
            self.conclude(Outcome::Failed, inbox);
        }
    }

    /// Returns the waker, which must not be dropped under the lock.
    pub(super) fn forget_waiter(&mut self) -> Option<Waker> {
        self.task = None;
        self.waker.take()
    }
}

impl Calls {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            slots: Vec::new(),
            first_free: END_OF_LIST,
            wanted: 0,
            unsettled: 0,
            unstamped: false,
            epoch: now,
            next_deadline: None,
            no_sweep_before: now,
        }
    }

    /// The timeout starts at the next sweep, which saves reading the clock for every call.
    #[inline(always)]
    pub(super) fn open(
        &mut self,
        peer: u32,
        stage: Stage,
        weight: Weight,
        timeout: Timeout,
        task: Option<u32>,
    ) -> u32 {
        if self.first_free == END_OF_LIST {
            self.grow();
        }
        let call = self.first_free;
        let slot = &mut self.slots[call as usize];
        self.first_free = slot.next_free;
        (slot.stage, slot.outcome, slot.task) = (stage, Outcome::Pending, task);
        (slot.peer, slot.weight, slot.timeout, slot.expiry) = (peer, weight, timeout, 0);
        self.wanted += 1;
        self.unsettled += 1;
        self.unstamped = true;
        call
    }

    #[cold]
    fn grow(&mut self) {
        self.first_free = self.slots.len() as u32;
        self.slots.push(Slot { next_free: END_OF_LIST, ..Slot::default() });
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

    /// Ends `call` with the reply that `store` puts in its slot, and returns the request's weight.
    /// `None` means that `peer` owes no answer to it.
    #[inline(always)]
    pub(super) fn handle_reply(
        &mut self,
        peer: u32,
        call: u32,
        inbox: &mut Inbox,
        store: impl FnOnce(&mut Vec<u8>),
    ) -> Option<Weight> {
        let slot = self.sent_to(peer, call)?;
        let weight = slot.weight;
        if slot.is_pending() {
            slot.stage = Stage::Settled;
            slot.conclude(Outcome::Replied, inbox);
            store(&mut slot.body);
            self.unsettled -= 1;
        } else {
            self.settle(call);
        }
        Some(weight)
    }

    /// Records that the session has finished with `call`.
    pub(super) fn settle(&mut self, call: u32) {
        let slot = &mut self.slots[call as usize];
        slot.stage = Stage::Settled;
        self.unsettled -= 1;
        if slot.outcome == Outcome::Unwanted {
            slot.next_free = mem::replace(&mut self.first_free, call);
        }
    }

    /// Copies out the reply to `call` and lets go of it, if it has one that fits `room`.
    #[inline(always)]
    pub(super) fn take_short_reply(&mut self, call: u32, room: &mut ShortReply) -> bool {
        let slot = &mut self.slots[call as usize];
        // So that the compiler knows its length, which the lock has made it forget.
        room.clear();
        if slot.outcome != Outcome::Replied || room.try_extend_from_slice(&slot.body).is_err() {
            return false;
        }
        slot.body.clear();
        slot.outcome = Outcome::Unwanted;
        slot.next_free = mem::replace(&mut self.first_free, call);
        self.wanted -= 1;
        true
    }

    /// Takes the reply of a call that has ended, until [`release`](Self::release). One that failed
    /// is released at once.
    pub(super) fn borrow_reply(&mut self, call: u32) -> Result<Vec<u8>, Error> {
        let slot = self.slot(call);
        let Some(error) = slot.failure.take() else { return Ok(mem::take(&mut slot.body)) };
        self.release(call, Vec::new());
        Err(error)
    }

    /// Lets go of `call`, and leaves the empty `buffer` in its slot.
    pub(super) fn release(&mut self, call: u32, buffer: Vec<u8>) {
        let slot = &mut self.slots[call as usize];
        (slot.outcome, slot.failure, slot.body) = (Outcome::Unwanted, None, buffer);
        if slot.stage == Stage::Settled {
            slot.next_free = mem::replace(&mut self.first_free, call);
        }
        self.wanted -= 1;
    }

    /// Fails and settles every call to `peer`.
    pub(super) fn fail_all(&mut self, peer: u32, error: &Error, inbox: &mut Inbox) {
        for call in 0..self.slots.len() as u32 {
            let slot = self.slot(call);
            if slot.peer == peer && slot.stage != Stage::Settled {
                slot.fail(error.clone().with_may_have_run(slot.stage == Stage::Sent), inbox);
                self.settle(call);
            }
        }
    }

    /// When [`sweep`](Self::sweep) is next worth calling.
    pub(super) fn next_sweep(&self, now: Instant) -> Option<Instant> {
        let wanted = if self.unstamped { Some(now) } else { self.next_deadline };
        wanted.filter(|_| self.unsettled > 0).map(|at| at.max(self.no_sweep_before))
    }

    /// Starts the timeouts of new calls, and returns the calls that ran out, with their timeouts.
    pub(super) fn sweep(&mut self, now: Instant) -> Vec<(u32, Duration)> {
        let (mut expired, mut next) = (Vec::new(), None::<u64>);
        let elapsed = (now - self.epoch).as_nanos() as u64;
        for (call, slot) in (0..).zip(&mut self.slots).filter(|(_, slot)| slot.is_pending()) {
            if slot.expiry == 0 {
                slot.expiry = elapsed + slot.timeout.0;
            }
            if slot.expiry <= elapsed {
                expired.push((call, slot.timeout.into()));
            } else {
                next = Some(next.map_or(slot.expiry, |next| next.min(slot.expiry)));
            }
        }
        self.next_deadline = next.map(|next| self.epoch + Duration::from_nanos(next));
        self.unstamped = false;
        let pause = SWEEP_PAUSE_PER_SLOT * self.slots.len() as u32;
        self.no_sweep_before = now + pause.min(LONGEST_SWEEP_PAUSE);
        expired
    }

    /// Gives back the memory of a burst, once no call has been made since the last check.
    pub(super) fn shrink_if_idle(&mut self) {
        if self.wanted == 0 && self.unsettled == 0 && !mem::take(&mut self.unstamped) {
            *self = Self::new(self.epoch);
        }
    }

    pub(super) fn in_use(&self) -> usize {
        let is_free =
            |slot: &&Slot| slot.stage == Stage::Settled && slot.outcome == Outcome::Unwanted;
        self.slots.len() - self.slots.iter().filter(is_free).count()
    }
}
