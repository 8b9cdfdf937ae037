//! The calls that one engine has made and not finished with.

use std::{
    mem,
    time::{Duration, Instant},
};

use arrayvec::ArrayVec;

use super::{
    inbox::Inbox,
    slot::{Outcome, Slot, Stage, Timeout},
    watches::Watches,
};
use crate::{Body, Clock, Error, ErrorKind, session::Weight};

/// A sweep costs a few nanoseconds a slot, so this keeps sweeping to a thousandth of the time.
const SWEEP_PAUSE_PER_SLOT: Duration = Duration::from_micros(4);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_millis(100);
/// A timeout may start late by this fraction of the node's own, which saves most sweeps.
const LEISURE: u32 = 500;
const END_OF_LIST: u32 = u32::MAX;

/// A reply this short is copied to the stack of its future, which saves locking a second time.
pub(super) type ShortReply = ArrayVec<u8, 256>;

/// A slot's index is its call's number on the wire. It is free only when the future has let go
/// and the peer has answered, so a late reply can never reach another call.
pub(super) struct Calls {
    slots: Vec<Slot>,
    first_free: u32,
    /// Calls that have a future.
    pub(super) wanted: u32,
    /// The calls that the sessions have finished with.
    settled: u64,
    /// The calls ever made, and how many of them a sweep has seen.
    pub(super) opened: u64,
    stamped: u64,
    pub(super) watches: Watches,
    epoch: Instant,
    next_deadline: Option<Instant>,
    no_sweep_before: Instant,
    /// How long calls with the node's own timeout may wait for it to start, and until when.
    leisure: Duration,
    leisure_ends: Instant,
    /// Whether a call with a shorter timeout waits for it to start.
    hurried: bool,
}

impl Calls {
    pub(super) fn new(clock: Clock, usual_timeout: Duration) -> Self {
        let now = clock();
        Self {
            slots: Vec::new(),
            first_free: END_OF_LIST,
            wanted: 0,
            settled: 0,
            opened: 0,
            stamped: 0,
            watches: Watches::new(clock),
            epoch: now,
            next_deadline: None,
            no_sweep_before: now,
            leisure: LONGEST_SWEEP_PAUSE.min(usual_timeout / LEISURE),
            leisure_ends: now,
            hurried: false,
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
        self.opened += 1;
        call
    }

    /// The calls that are queued or sent.
    #[inline]
    pub(super) fn unsettled(&self) -> u64 {
        self.opened - self.settled
    }

    #[cold]
    fn grow(&mut self) {
        self.first_free = self.slots.len() as u32;
        self.slots.push(Slot::linked_to(END_OF_LIST));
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

    /// Ends `call` with a small reply, and returns the request's weight. `None` means that `peer`
    /// owes no answer to it.
    #[inline(always)]
    pub(super) fn handle_reply(
        &mut self,
        peer: u32,
        call: u32,
        inbox: &mut Inbox,
        reply: &[u8],
    ) -> Option<Weight> {
        let slot = self.sent_to(peer, call)?;
        let weight = slot.weight;
        if slot.outcome == Outcome::Pending {
            slot.stage = Stage::Settled;
            slot.conclude(Outcome::Replied, inbox);
            slot.body.extend_from_slice(reply);
            self.settled += 1;
        } else {
            self.handle_unusual_reply(call, inbox, reply);
        }
        Some(weight)
    }

    #[cold]
    fn handle_unusual_reply(&mut self, call: u32, inbox: &mut Inbox, reply: &[u8]) {
        let slot = self.slot(call);
        if slot.is_pending() {
            slot.conclude(Outcome::Replied, inbox);
            slot.body.extend_from_slice(reply);
        }
        self.settle(call);
    }

    /// As [`handle_reply`](Self::handle_reply), for a large reply or a failure.
    pub(super) fn handle_answer(
        &mut self,
        peer: u32,
        call: u32,
        inbox: &mut Inbox,
        answer: Result<Body, Error>,
    ) -> Option<Weight> {
        let slot = self.sent_to(peer, call)?;
        match answer {
            Ok(body) if slot.is_pending() => {
                slot.put_body(body);
                slot.conclude(Outcome::Ended, inbox);
            }
            Ok(_) => {}
            Err(error) => slot.fail(error, inbox),
        }
        let weight = slot.weight;
        self.settle(call);
        Some(weight)
    }

    /// Records that the session has finished with `call`.
    pub(super) fn settle(&mut self, call: u32) {
        self.watches.end(call);
        let slot = &mut self.slots[call as usize];
        slot.stage = Stage::Settled;
        self.settled += 1;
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
    pub(super) fn borrow_reply(&mut self, call: u32) -> Result<Body, Error> {
        let slot = self.slot(call);
        let Some(Err(error)) = slot.ending() else { return Ok(slot.take_body()) };
        self.release(call, Vec::new());
        Err(error)
    }

    /// Lets go of `call`, and leaves the empty `buffer` in its slot.
    pub(super) fn release(&mut self, call: u32, buffer: Vec<u8>) {
        let slot = &mut self.slots[call as usize];
        slot.outcome = Outcome::Unwanted;
        slot.put_body(buffer.into());
        if slot.stage == Stage::Settled {
            slot.next_free = mem::replace(&mut self.first_free, call);
        }
        self.wanted -= 1;
    }

    pub(super) fn sent_to_peer(&mut self, peer: u32) -> Vec<u32> {
        (0..self.slots.len() as u32).filter(|&call| self.sent_to(peer, call).is_some()).collect()
    }

    /// Fails and settles every call to `peer`.
    pub(super) fn fail_all(&mut self, peer: u32, error: &Error, inbox: &mut Inbox) {
        for call in 0..self.slots.len() as u32 {
            let slot = self.slot(call);
            if slot.peer == peer && slot.stage != Stage::Settled {
                let may_have_run =
                    slot.stage == Stage::Sent && error.kind() != ErrorKind::ShuttingDown;
                slot.fail(error.clone().with_may_have_run(may_have_run), inbox);
                self.settle(call);
            }
        }
    }

    /// Starts the timeout of `call` again.
    pub(super) fn retime(&mut self, call: u32, timeout: Timeout) {
        let slot = self.slot(call);
        (slot.timeout, slot.expiry) = (timeout, 0);
        self.stamped = u64::MAX;
        self.expect(timeout);
    }

    /// Notes the timeout of a new call, which may be too short to start at leisure.
    pub(super) fn expect(&mut self, timeout: Timeout) {
        self.hurried |= Duration::from(timeout) / LEISURE < self.leisure;
    }

    /// When [`sweep`](Self::sweep) is next worth calling.
    pub(super) fn next_sweep(&self, now: Instant) -> Option<Instant> {
        let stamping = if self.hurried { now } else { self.leisure_ends };
        let stamping = (self.stamped != self.opened).then_some(stamping);
        let wanted = stamping.into_iter().chain(self.next_deadline).min();
        wanted.filter(|_| self.unsettled() > 0).map(|at| at.max(self.no_sweep_before))
    }

    /// Starts the timeouts of new calls, and returns the calls that ran out, with their timeouts.
    pub(super) fn sweep(&mut self, now: Instant) -> Vec<(u32, Duration)> {
        let (mut expired, mut next) = (Vec::new(), None::<u64>);
        let elapsed = (now - self.epoch).as_nanos() as u64;
        for (call, slot) in (0..).zip(&mut self.slots).filter(|(_, slot)| slot.is_pending()) {
            if slot.expiry == 0 {
                slot.expiry = elapsed + slot.timeout.bits();
            }
            if slot.expiry <= elapsed {
                expired.push((call, slot.timeout.into()));
            } else {
                next = Some(next.map_or(slot.expiry, |next| next.min(slot.expiry)));
            }
        }
        self.next_deadline = next.map(|next| self.epoch + Duration::from_nanos(next));
        (self.stamped, self.hurried, self.leisure_ends) = (self.opened, false, now + self.leisure);
        let pause = SWEEP_PAUSE_PER_SLOT * self.slots.len() as u32;
        self.no_sweep_before = now + pause.min(LONGEST_SWEEP_PAUSE);
        expired
    }

    /// Gives back the memory of a burst, once no call has been made since the last check.
    pub(super) fn shrink_if_idle(&mut self) {
        let is_idle = self.wanted == 0 && self.unsettled() == 0;
        if is_idle && mem::replace(&mut self.stamped, self.opened) == self.opened {
            (self.slots, self.first_free) = (Vec::new(), END_OF_LIST);
            (self.next_deadline, self.no_sweep_before) = (None, self.epoch);
            self.watches.release_memory();
        }
    }

    pub(super) fn in_use(&self) -> usize {
        let is_free =
            |slot: &&Slot| slot.stage == Stage::Settled && slot.outcome == Outcome::Unwanted;
        self.slots.len() - self.slots.iter().filter(is_free).count()
    }
}
