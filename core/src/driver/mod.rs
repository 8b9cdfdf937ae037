//! The loop that moves an engine and runs its handlers, under any [`Runtime`].

mod dispatch;
mod gate;
mod handlers;
mod methods;
mod pinned;
mod tasks;
mod tokio_task;

use std::{
    future, mem,
    os::fd::BorrowedFd,
    sync::Arc,
    task::Waker,
    thread,
    time::{Duration, Instant},
};

use self::dispatch::Dispatcher;
pub(crate) use self::{
    gate::Gate,
    methods::{Services, Tallies},
    pinned::start_pinned,
    tasks::Running,
    tokio_task::start_on_tokio,
};
use crate::{
    Idle,
    context::Scope,
    engine::{Engine, Inbox, Mailbox, Parking, TIME_SLICE},
    writer::Room,
};

/// Empty turns between looks at the clock: about two microseconds, against 25 ns for a look.
const TURNS_PER_CLOCK_READ: usize = 256;
/// Handlers and tasks between looks at the clock. These looks come just after something was sent,
/// when they delay nothing.
const JOBS_PER_CLOCK_READ: usize = 64;
/// After this long without work, the peer may be waiting for this very core.
const IDLE_BEFORE_YIELDING_CORE: Duration = Duration::from_micros(20);
/// A yield that takes this long has let another thread run.
const CROWDED_YIELD: Duration = Duration::from_micros(3);
/// A driver that shares its core yields whenever it is idle, until this many yields found nobody.
const YIELDS_WHILE_CROWDED: u32 = 16;

/// What a [`Driver`] runs on.
pub trait Runtime {
    /// Whether other tasks share the thread, so that the driver should not spin without need.
    const SHARED: bool;

    /// Lets the thread's other tasks run.
    fn pause(&mut self) -> impl Future<Output = ()> + Send;

    /// Waits for `mailbox` to be raised, `fd` to be readable or `until` to pass, and returns
    /// whether `fd` may be readable. Returning early is harmless.
    fn sleep(
        &mut self,
        mailbox: &Mailbox,
        fd: BorrowedFd<'_>,
        until: Instant,
    ) -> impl Future<Output = bool> + Send;
}

/// Moves one engine until its node shuts down. Dropping it stops the engine.
pub struct Driver {
    engine: Arc<Engine>,
    services: Arc<Services>,
}

struct Turn {
    jobs: usize,
    /// Whether data moved or a job ran.
    busy: bool,
    woke_others: bool,
    expects_traffic: bool,
    /// How many of the quickest polls this one was worth.
    cost: usize,
}

impl Driver {
    pub(crate) fn new(engine: Arc<Engine>, services: Arc<Services>) -> Self {
        Self { engine, services }
    }

    /// Runs the engine.
    pub async fn run<R: Runtime>(self, mut runtime: R) {
        let engine = &*self.engine;
        let mut room = Box::<Room>::default();
        let mut dispatcher = Dispatcher::new(engine, &self.services, &mut room);
        let mut inbox = Box::default();
        let (scope, mut pacer) = (Scope::new(self.engine.clone()), Pacer::new(engine));
        loop {
            if engine.birthplace.is_elsewhere() {
                // Even dropping the runtime's registration would act on the parent's.
                return future::pending().await;
            }
            let turn = turn(engine, &mut dispatcher, &mut inbox, &scope);
            match pacer.next(&turn, R::SHARED) {
                Next::Turn => {}
                Next::Pause => runtime.pause().await,
                Next::Sleep(until) => {
                    let readable = runtime.sleep(&engine.mailbox, engine.fd(), until).await;
                    pacer.wake(readable);
                }
                Next::Watch(until) => {
                    while !engine.mailbox.is_raised() && (engine.clock)() < until {
                        runtime.pause().await;
                    }
                    pacer.wake(false);
                }
                Next::Stop => return,
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.engine.stop();
    }
}

/// Sends, receives, and runs whatever that made ready.
#[inline(always)]
fn turn(
    engine: &Engine,
    dispatcher: &mut Dispatcher<'_>,
    inbox: &mut Box<Inbox>,
    scope: &Scope,
) -> Turn {
    let mut state = engine.state.lock_last();
    let flushes = !state.is_gathering();
    if flushes {
        state.flush();
    }
    let moved = state.poll() | (flushes && state.needs_flush());
    let (expects_traffic, cost) = (state.expects_traffic(), state.poll_cost);
    if !state.inbox().is_empty() {
        state.expect_calls();
        mem::swap(state.inbox(), inbox);
    } else if !engine.mailbox.is_raised() {
        return Turn { jobs: 0, busy: moved, woke_others: false, expects_traffic, cost };
    }
    drop(state);

    if engine.mailbox.is_raised() {
        dispatcher.collect_mail(&mut inbox.ready);
    }
    let woken = inbox.wakers.len();
    let mut turn = Turn { jobs: woken, busy: moved, woke_others: woken > 0, expects_traffic, cost };
    if turn.woke_others {
        inbox.wakers.drain(..).for_each(Waker::wake);
    }
    if !inbox.is_empty() {
        turn.jobs += dispatcher.run(inbox, scope);
        let mut state = engine.state.lock();
        state.flush();
        turn.expects_traffic = state.expects_traffic();
    }
    turn.busy |= turn.jobs > 0;
    turn
}

enum Next {
    Turn,
    Pause,
    Sleep(Instant),
    /// Spin on the mailbox alone, and leave the lock to any lone caller.
    Watch(Instant),
    Stop,
}

/// Decides between spinning, pausing and sleeping, and runs the timers on the way.
struct Pacer<'e> {
    engine: &'e Engine,
    spin: Duration,
    empty_turns: usize,
    jobs: usize,
    /// Whether there was work since the clock was read.
    busy: bool,
    idle_since: Option<Instant>,
    slice_end: Instant,
    prompt_yields: u32,
}

impl<'e> Pacer<'e> {
    fn new(engine: &'e Engine) -> Self {
        let spin = match engine.idle {
            Idle::SpinThenSleep(spin) => spin,
            Idle::BusyPoll => Duration::MAX,
        };
        Self {
            engine,
            spin,
            empty_turns: 0,
            jobs: 0,
            busy: false,
            idle_since: None,
            slice_end: (engine.clock)(),
            prompt_yields: 0,
        }
    }

    #[inline]
    fn next(&mut self, turn: &Turn, shared: bool) -> Next {
        if turn.busy {
            (self.busy, self.empty_turns) = (true, 0);
            self.jobs += turn.jobs.max(1);
        } else {
            self.empty_turns += turn.cost;
        }
        // With nothing on its way, spinning would only take the lock from a lone caller.
        let done = !turn.expects_traffic && (turn.woke_others || shared && turn.jobs == 0);
        let dozing = !turn.busy && (self.idle_since.is_none() && !self.busy || self.spin.is_zero());
        if done
            || dozing
            // A pause lasts as long as the other tasks like, so the timers run before each.
            || turn.woke_others
            || self.empty_turns >= TURNS_PER_CLOCK_READ
            || self.jobs >= JOBS_PER_CLOCK_READ
        {
            self.look_at_clock(done || dozing, turn.woke_others)
        } else {
            Next::Turn
        }
    }

    #[inline(never)]
    fn look_at_clock(&mut self, sleep_now: bool, woke_others: bool) -> Next {
        let mut state = self.engine.state.lock_last();
        // Under the lock, so that no call is older than the time that starts its timeout.
        let now = (self.engine.clock)();
        let is_idle = mem::take(&mut self.empty_turns) > 0;
        self.jobs = 0;
        let busy = mem::take(&mut self.busy);
        if busy {
            self.idle_since = Some(now);
        }
        let idle_for = self.idle_since.map_or(Duration::MAX, |since| now - since);

        if state.is_stopped() {
            return Next::Stop;
        }
        let due = state.run_timers(now);
        self.engine.promise(due);
        if self.spin == Duration::MAX {
            if state.stand_by() {
                return Next::Watch(due);
            }
        } else if (sleep_now || idle_for >= self.spin) && state.park() != Parking::Awake {
            return Next::Sleep(due);
        }
        drop(state);

        let is_stuck = idle_for >= IDLE_BEFORE_YIELDING_CORE || self.prompt_yields > 0 && is_idle;
        if is_stuck && self.spin != Duration::MAX {
            self.yield_core(now);
        }
        if woke_others || !busy || now >= self.slice_end {
            self.slice_end = now + TIME_SLICE;
            return Next::Pause;
        }
        Next::Turn
    }

    fn yield_core(&mut self, now: Instant) {
        thread::yield_now();
        let is_crowded = (self.engine.clock)() - now >= CROWDED_YIELD;
        self.prompt_yields =
            if is_crowded { YIELDS_WHILE_CROWDED } else { self.prompt_yields.saturating_sub(1) };
    }

    fn wake(&mut self, readable: bool) {
        if self.engine.birthplace.is_elsewhere() {
            return;
        }
        self.engine.mailbox.forget_sleeper();
        let mut state = self.engine.state.lock();
        // Somebody who wakes the driver expects traffic. A heartbeat or a timer is no reason to spin.
        self.busy = !state.unpark();
        self.idle_since = None;
        if readable {
            state.maintain((self.engine.clock)());
        }
    }
}
