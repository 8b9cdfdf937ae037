//! How a call's future waits: by leaving a waker, or by polling the engine itself.

use std::{
    mem,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use super::{Engine, Parking, PeerKey, State, Timeout, calls::ShortReply, slot::Outcome};
use crate::{
    Body, Error, Idle, Method, MethodKind, Writer, call::Numbering, driver::Running, lock::Guard,
    wire::LONGEST_WHOLE,
};

/// A caller polls for its own reply once this many calls in a row have had the engine to
/// themselves. Spinning any earlier would turn concurrent calls into serial ones.
const CALLS_ALONE_BEFORE_SPINNING: i64 = 3;
/// Calls that leave the polling to the driver after one has spun in vain.
const CALLS_AFTER_A_MISS: i64 = 32;
/// How long a caller or driver keeps the other tasks of its thread waiting.
pub(crate) const TIME_SLICE: Duration = Duration::from_micros(50);
/// About two microseconds of polling, against 25 ns for reading the clock.
const POLLS_PER_CLOCK_READ: usize = 256;
const CALLS_PER_CLOCK_READ: i64 = 32;

/// A reply that is decoded where it was received. Its buffer goes back when it is dropped.
pub(crate) struct Reply<'e> {
    engine: &'e Engine,
    call: u32,
    body: Body,
}

impl Reply<'_> {
    pub(crate) fn body(&mut self) -> &mut Body {
        &mut self.body
    }

    pub(crate) fn into_body(mut self) -> Body {
        mem::take(&mut self.body)
    }
}

impl Drop for Reply<'_> {
    fn drop(&mut self) {
        let mut buffer = mem::take(&mut self.body).head;
        if buffer.len() > LONGEST_WHOLE {
            self.engine.pool.give(mem::take(&mut buffer));
        }
        buffer.clear();
        self.engine.state.lock().hub.calls.release(self.call, buffer);
    }
}

/// Decides when a caller polls the engine itself, which saves two task switches a call.
pub(super) struct Solitude {
    calls_alone: i64,
    /// How long one call may spin.
    patience: Duration,
    /// When the current call was first seen to spin.
    since: Option<Instant>,
    slice_end: Option<Instant>,
}

/// How a caller's own polling ended.
enum Spin {
    Done,
    /// The other tasks of the thread are due a turn; spin again afterwards.
    Yield,
    /// Leave the call to the driver.
    Wait,
}

impl Solitude {
    pub(super) fn new(idle: Idle) -> Self {
        let patience = match idle {
            Idle::SpinThenSleep(spin) => spin.min(TIME_SLICE),
            Idle::BusyPoll => TIME_SLICE,
        };
        Self { calls_alone: 0, patience, since: None, slice_end: None }
    }

    #[inline]
    pub(super) fn count_call(&mut self, alone: bool) {
        if alone {
            self.calls_alone += 1;
            self.since = None;
        } else {
            self.calls_alone = 0;
        }
    }

    #[inline]
    fn allows_spinning(&self) -> bool {
        self.calls_alone >= CALLS_ALONE_BEFORE_SPINNING && !self.patience.is_zero()
    }

    #[cold]
    fn check_clock(&mut self, now: Instant) -> Option<Spin> {
        if now - *self.since.get_or_insert(now) >= self.patience {
            self.calls_alone = -CALLS_AFTER_A_MISS;
            return Some(Spin::Wait);
        }
        let slice_end = *self.slice_end.get_or_insert(now + TIME_SLICE);
        self.slice_end.take_if(|_| now >= slice_end).map(|_| Spin::Yield)
    }
}

impl Engine {
    /// Sends a plain, short request if nothing stands in its way, notes the call's number, and
    /// returns whether the call has ended already.
    #[inline(always)]
    pub(crate) fn try_start_call(
        &self,
        peer: PeerKey,
        timeout: Timeout,
        request: &[u8],
        cx: &mut Context<'_>,
        number: &mut impl Numbering,
    ) -> Option<bool> {
        let task = Running::now().task_of(self, cx.waker());
        let mut state = self.lock_unless_forked()?;
        let calls = &state.hub.calls;
        if calls.watches.sampler.is_due(calls.opened) {
            return None;
        }
        let alone = calls.wanted == 0;
        let call = state.try_send_call(peer.index, request, timeout, task, alone)?;
        number.note(call);
        Some(task.is_none() && self.wait_elsewhere(state, call, cx))
    }

    /// The same for a request of any size or kind, which may have to wait or be timed.
    #[inline(never)]
    pub(crate) fn start_call(
        &self,
        peer: PeerKey,
        method: &'static Method,
        timeout: Timeout,
        request: &mut Writer<'_>,
        cx: &mut Context<'_>,
        number: &mut impl Numbering,
    ) -> Result<bool, Error> {
        // Nothing is borrowed from the sender of a notification, which may be gone by then.
        let notifies = method.kind() == MethodKind::Notification;
        self.seal((!notifies).then_some(peer), request)?;
        let mut state = self.lock_here()?;
        let calls = &mut state.hub.calls;
        let sample = if notifies { None } else { calls.watches.sample(calls.opened) };
        let call = state.send_or_queue_call(peer.index, request, timeout, notifies)?;
        number.note(call);
        request.discard();
        if let Some(sample) = sample {
            state.hub.calls.watches.time(call, sample);
            state.hub.calls.slot(call).outcome = Outcome::Watched;
        } else if notifies {
            state.note_notification(call, method);
            if !state.hub.calls.slot(call).is_pending() {
                self.unlock_and_rouse(state);
                return Ok(true);
            }
        }
        Ok(self.wait(state, call, cx))
    }

    /// Ends a call whose reply has come and fits `room`, and returns whether it did.
    #[inline(always)]
    pub(crate) fn take_short_reply(&self, call: u32, room: &mut ShortReply) -> bool {
        let Some(mut state) = self.lock_unless_forked() else { return false };
        state.hub.calls.take_short_reply(call, room)
    }

    /// Ends a call, however it went.
    pub(crate) fn poll_call(
        &self,
        call: u32,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Reply<'_>, Error>> {
        loop {
            let state = self.lock_unless_forked();
            let mut state = state.ok_or_else(|| Error::forked().with_may_have_run(true))?;
            let slot = state.hub.calls.slot(call);
            if !slot.is_pending() {
                let body = state.hub.calls.borrow_reply(call);
                drop(state);
                return Poll::Ready(body.map(|mut body| {
                    body.rejoin(&self.pool);
                    Reply { engine: self, call, body }
                }));
            }
            let _dropped_after_the_lock = slot.forget_waiter();
            if !self.wait(state, call, cx) {
                return Poll::Pending;
            }
        }
    }

    #[cold]
    pub(crate) fn abandon_call(&self, call: u32) {
        if !self.birthplace.is_elsewhere() {
            // The waker is dropped here, outside the lock.
            self.update(|state| state.abandon_call(call));
        }
    }

    /// Locks, unless this process is a fork.
    pub(crate) fn lock_here(&self) -> Result<Guard<'_, State>, Error> {
        self.lock_unless_forked().ok_or_else(Error::forked)
    }

    /// As [`update`](Self::update), but what it stages may wait to share a packet.
    pub(crate) fn stage<R>(
        &self,
        change: impl FnOnce(&mut State) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let mut state = self.lock_here()?;
        let result = change(&mut state);
        self.unlock_and_rouse(state);
        result
    }

    /// A fork clears the bias, so only the slow way in has to check for one.
    #[inline(always)]
    fn lock_unless_forked(&self) -> Option<Guard<'_, State>> {
        self.state
            .lock_by_bias()
            .or_else(|| (!self.birthplace.is_elsewhere()).then(|| self.state.lock_by_mutex()))
    }

    /// Waits for a pending call that has no waiter, and returns whether it has ended.
    pub(super) fn wait(
        &self,
        mut state: Guard<'_, State>,
        call: u32,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some(task) = Running::now().task_of(self, cx.waker()) else {
            return self.wait_elsewhere(state, call, cx);
        };
        // The driver is this thread, and so is awake.
        state.hub.calls.slot(call).task = Some(task);
        false
    }

    /// Waits outside the engine's own driver.
    #[inline(never)]
    fn wait_elsewhere(&self, mut state: Guard<'_, State>, call: u32, cx: &mut Context<'_>) -> bool {
        // Spinning inside any driver would hold up its other work.
        if state.solitude.allows_spinning() && Running::now().is_nothing() {
            match self.spin(&mut state, call) {
                Spin::Done => {
                    self.unlock_after_spin(state);
                    return true;
                }
                Spin::Yield => {
                    self.unlock_after_spin(state);
                    // Not tokio's `yield_now`, which never wakes a future that a task blocks on.
                    cx.waker().wake_by_ref();
                    return false;
                }
                Spin::Wait => {}
            }
        }
        state.hub.calls.slot(call).waker.get_or_insert_with(|| cx.waker().clone());
        self.unlock_and_rouse(state);
        false
    }

    #[inline(always)]
    fn unlock_and_rouse(&self, mut state: Guard<'_, State>) {
        if state.parking != Parking::Awake {
            state.unpark();
            drop(state);
            self.mailbox.raise();
        }
    }

    /// A driver on standby sleeps on, unless the polling has found work for it.
    #[inline(always)]
    fn unlock_after_spin(&self, state: Guard<'_, State>) {
        if state.parking == Parking::Armed || state.has_work() {
            self.unlock_and_rouse(state);
        }
    }

    #[inline(never)]
    fn spin(&self, state: &mut State, call: u32) -> Spin {
        // Just after a request has left, reading the clock delays nothing.
        let reads_first = state.solitude.calls_alone % CALLS_PER_CLOCK_READ == 0
            && state.solitude.since.is_none();
        let mut polls_left = if reads_first { 0 } else { POLLS_PER_CLOCK_READ };
        loop {
            state.flush();
            if polls_left == 0 {
                if let Some(end) = state.solitude.check_clock((self.clock)()) {
                    return end;
                }
                polls_left = POLLS_PER_CLOCK_READ;
            }
            polls_left = polls_left.saturating_sub(state.poll_cost);
            state.poll();
            if !state.hub.calls.slot(call).is_pending() {
                return Spin::Done;
            }
            if !state.hub.inbox.is_empty() || self.state.is_wanted() {
                return Spin::Wait;
            }
        }
    }
}
