//! The life of a call at the end that makes it.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{
    Engine, Parking, PeerKey, State,
    calls::{Calls, Stage, Waiter},
    peers::Peer,
};
use crate::{
    Error, ErrorKind, Idle,
    session::{Pace, Weight},
    wire::{FrameKind, too_large},
};

/// A caller polls for its own reply once this many calls in a row have had the engine to
/// themselves. Spinning any earlier would turn concurrent calls into serial ones.
const CALLS_ALONE_BEFORE_SPINNING: i32 = 3;
/// Calls that leave the polling to the driver after one has spun in vain.
const CALLS_AFTER_A_MISS: i32 = 32;
/// How long a caller or driver keeps the other tasks of its thread waiting.
pub(crate) const TIME_SLICE: Duration = Duration::from_micros(50);
/// About a microsecond of polling, against 25 ns for reading the clock.
const POLLS_PER_CLOCK_READ: u32 = 256;

/// Decides when a caller polls the engine itself, which saves two task switches a call.
pub(super) struct Solitude {
    calls_alone: i32,
    polls: u32,
    slice: Duration,
    slice_end: Option<Instant>,
}

impl Solitude {
    pub(super) fn new(idle: Idle) -> Self {
        let slice = match idle {
            Idle::SpinThenSleep(spin) => spin.min(TIME_SLICE),
            Idle::BusyPoll => TIME_SLICE,
        };
        Self { calls_alone: 0, polls: 0, slice, slice_end: None }
    }
}

/// How a caller's own polling ended.
pub(crate) enum Spin {
    Done,
    /// The other tasks of the thread are due a turn; spin again afterwards.
    Yield,
    /// Leave the call to the driver.
    Wait,
}

impl State {
    /// Sends or queues `request`, and returns the call's number.
    #[inline]
    pub(crate) fn begin_call(
        &mut self,
        key: PeerKey,
        request: &mut Vec<u8>,
        timeout: Duration,
    ) -> Result<u32, Error> {
        let (hub, weight) = (&mut self.hub, Weight::of(request));
        let alone = hub.calls.wanted == 0;
        let calls_alone = &mut self.solitude.calls_alone;
        *calls_alone = if alone { calls_alone.saturating_add(1) } else { 0 };

        let peer = &mut hub.peers[key.index as usize];
        if request.len() > peer.session.longest_body()
            || peer.has_queued_calls()
            || !peer.session.window.try_enter(weight)
        {
            return self.queue_call(key.index, request, timeout);
        }
        let call = hub.calls.open(key.index, Stage::Sent, weight, timeout);
        let pace =
            if alone || self.parking == Parking::Armed { Pace::Alone } else { Pace::Batched };
        if !peer.session.send(&mut self.lanes, FrameKind::Request, call, request, pace) {
            peer.flush_later(key.index, &mut hub.unflushed);
        }
        Ok(call)
    }

    #[cold]
    fn queue_call(
        &mut self,
        index: u32,
        request: &mut Vec<u8>,
        timeout: Duration,
    ) -> Result<u32, Error> {
        if self.stopped {
            return Err(Error::closed());
        }
        let (hub, weight) = (&mut self.hub, Weight::of(request));
        let peer = &mut hub.peers[index as usize];
        if !peer.session.is_established() {
            peer.ask_for_link(&hub.control);
        } else if request.len() > peer.session.longest_body() {
            return Err(request_too_large(peer.session.longest_body()));
        }
        let call = hub.calls.open(index, Stage::Queued, weight, timeout);
        mem::swap(&mut hub.calls.slot(call).body, request);
        let queue = if weight.is_large() { &mut peer.queued_large } else { &mut peer.queued_small };
        queue.push_back(call);
        peer.flush_later(index, &mut hub.unflushed);
        Ok(call)
    }

    /// Moves queued calls into the window. Large ones go first, since small ones could otherwise
    /// take every place; small ones still pass a large one that waits for bytes.
    pub(super) fn send_queued_calls(&mut self, index: u32) {
        let hub = &mut self.hub;
        let Peer { session, queued_small, queued_large, .. } = &mut hub.peers[index as usize];
        if !session.is_established() {
            return;
        }
        for queue in [queued_large, queued_small] {
            while let Some(&call) = queue.front() {
                let slot = hub.calls.slot(call);
                if slot.body.len() > session.longest_body() {
                    slot.fail(request_too_large(session.longest_body()), &mut hub.inbox);
                }
                if !slot.is_pending() {
                    hub.pool.clear(&mut slot.body);
                    hub.calls.settle(call);
                } else if session.window.try_enter(slot.weight) {
                    slot.stage = Stage::Sent;
                    let (lanes, request) = (&mut self.lanes, &mut slot.body);
                    session.send(lanes, FrameKind::Request, call, request, Pace::Batched);
                    slot.body.clear();
                } else {
                    break;
                }
                queue.pop_front();
            }
        }
    }

    #[inline]
    pub(crate) fn is_pending(&mut self, call: u32) -> bool {
        self.hub.calls.slot(call).is_pending()
    }

    /// Names whom to tell when `call` ends, and returns whom that replaces.
    #[inline]
    pub(crate) fn wait_for(&mut self, call: u32, waiter: Waiter) -> Waiter {
        self.hub.calls.slot(call).wait(waiter)
    }

    /// Takes the outcome of a call that has ended. The reply replaces the contents of `reply`.
    #[inline]
    pub(crate) fn finish_call(&mut self, call: u32, reply: &mut Vec<u8>) -> Result<(), Error> {
        self.hub.pool.clear(reply);
        self.hub.calls.release(call, reply)
    }

    /// Lets go of a call whose future was dropped, and returns its waiter.
    pub(crate) fn abandon_call(&mut self, call: u32) -> Waiter {
        if self.is_pending(call) {
            self.cancel(call);
        }
        let (waiter, mut body) = (self.wait_for(call, Waiter::Nobody), Vec::new());
        _ = self.hub.calls.release(call, &mut body);
        self.hub.pool.give(body);
        waiter
    }

    fn cancel(&mut self, call: u32) {
        let slot = self.hub.calls.slot(call);
        let (index, stage) = (slot.peer, slot.stage);
        let peer = &mut self.hub.peers[index as usize];
        if stage == Stage::Sent {
            peer.session.cancel(&mut self.lanes, call);
        }
        peer.flush_later(index, &mut self.hub.unflushed);
    }

    pub(super) fn expire_calls(&mut self, now: Instant) {
        for (call, timeout) in self.hub.calls.sweep(now) {
            self.cancel(call);
            let slot = self.hub.calls.slot(call);
            let sent = slot.stage == Stage::Sent;
            let cause = match self.hub.peers[slot.peer as usize].session.is_established() {
                _ if sent => "the server is slow, stopped or cut off",
                true => {
                    "it was never sent, since the server is at max_concurrent_calls or the \
                         limit of large requests"
                }
                false => "it was never sent, since the connection was being made again",
            };
            let message = format!("no reply within the call's timeout ({timeout:?}): {cause}");
            let error = Error::new(ErrorKind::DeadlineExceeded, message).with_may_have_run(sent);
            slot.fail(error, &mut self.hub.inbox);
        }
    }

    #[inline]
    pub(crate) fn may_spin(&self) -> bool {
        self.solitude.calls_alone >= CALLS_ALONE_BEFORE_SPINNING && !self.solitude.slice.is_zero()
    }

    /// Polls for the reply to a lone call. `since` is when that call was first seen to wait.
    #[inline]
    pub(crate) fn spin(&mut self, engine: &Engine, call: u32, since: &mut Option<Instant>) -> Spin {
        loop {
            self.flush();
            if !self.is_pending(call) {
                return Spin::Done;
            }
            if !self.hub.inbox.is_empty() || engine.state.is_wanted() {
                return Spin::Wait;
            }
            let solitude = &mut self.solitude;
            solitude.polls += 1;
            if solitude.polls == POLLS_PER_CLOCK_READ {
                solitude.polls = 0;
                let now = (engine.clock)();
                if now - *since.get_or_insert(now) >= solitude.slice {
                    solitude.calls_alone = -CALLS_AFTER_A_MISS;
                    return Spin::Wait;
                }
                if now >= *solitude.slice_end.get_or_insert(now + TIME_SLICE) {
                    solitude.slice_end = None;
                    return Spin::Yield;
                }
            }
            self.poll();
        }
    }

    /// Returns whether a caller that has polled the lanes must raise the driver's mailbox.
    #[inline]
    pub(crate) fn unpark_after_spin(&mut self) -> bool {
        (self.parking == Parking::Armed || self.needs_flush() || !self.hub.inbox.is_empty())
            && self.unpark()
    }
}

impl Peer {
    /// Frees the slots of queued calls that have timed out or been dropped.
    pub(super) fn forget_unwanted_calls(&mut self, calls: &mut Calls) {
        for queue in [&mut self.queued_small, &mut self.queued_large] {
            queue.retain(|&call| {
                let wanted = calls.slot(call).is_pending();
                if !wanted {
                    calls.settle(call);
                }
                wanted
            });
        }
    }
}

pub(crate) fn request_too_large(longest_body: usize) -> Error {
    Error::new(ErrorKind::TooLarge, too_large("request", longest_body))
}
