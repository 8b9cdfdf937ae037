//! The lock around a fabric, and the thread that serves the timers of an immediate one.

use std::{
    cell::Cell,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::{Config, world::World};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running the model's code.
///
/// A counting allocator can call it to tell the model's heap from that of the code under test.
pub fn inside_model() -> bool {
    INSIDE.get()
}

/// Runs `work` with [`inside_model`] set.
pub(crate) fn inside<R>(work: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            INSIDE.set(self.0);
        }
    }
    let _restore = Restore(INSIDE.replace(true));
    work()
}

pub(crate) struct Shared {
    state: Mutex<State>,
    alarm: Condvar,
}

struct State {
    world: World,
    /// When the timer thread wakes by itself. Zero if there is none.
    alarm_at: Duration,
    stopped: bool,
}

impl Shared {
    pub fn new(seed: u64, config: Config) -> Arc<Self> {
        Arc::new_cyclic(|fabric| {
            let world = World::new(fabric.clone(), seed, config);
            let state = State { world, alarm_at: Duration::ZERO, stopped: false };
            Self { state: Mutex::new(state), alarm: Condvar::new() }
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // A test that failed under the lock must still be able to drop its fabric.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work`, and then all that it set off with no delay on the real clock.
    pub fn with<R>(&self, work: impl FnOnce(&mut World) -> R) -> R {
        inside(|| {
            let mut state = self.lock();
            state.world.agenda.read_clock();
            let result = work(&mut state.world);
            state.world.run_instant_work();
            if let Some(due) = state.world.agenda.next_due().filter(|due| *due < state.alarm_at) {
                state.alarm_at = due;
                self.alarm.notify_one();
            }
            result
        })
    }

    /// Serves the timers on the real clock until [`stop_timers`](Self::stop_timers).
    pub fn serve_timers(&self) {
        let mut state = self.lock();
        while !state.stopped {
            let now = state.world.agenda.read_clock();
            state.world.run_until(now);
            state.alarm_at = state.world.agenda.next_due().unwrap_or(Duration::MAX);
            let nap = state.alarm_at.saturating_sub(now);
            state = self.alarm.wait_timeout(state, nap).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    pub fn stop_timers(&self) {
        self.lock().stopped = true;
        self.alarm.notify_one();
    }
}
