//! The clock, and the work that waits for it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Clock {
    Real,
    Virtual,
}

/// Names scheduled work, and orders it: by time, then by when it was scheduled.
pub(crate) type Timer = (Duration, u64);

pub(crate) struct Agenda<T> {
    pub clock: Clock,
    pub epoch: Instant,
    /// The time since the epoch.
    pub now: Duration,
    /// A moment on the real clock, and the time since the epoch then.
    synchronised: (Instant, Duration),
    scheduled: u64,
    timed: BTreeMap<Timer, T>,
    /// What runs before the current call returns.
    instant: VecDeque<T>,
}

impl<T> Agenda<T> {
    pub fn new() -> Self {
        let epoch = Instant::now();
        Self {
            clock: Clock::Virtual,
            epoch,
            synchronised: (epoch, Duration::ZERO),
            now: Duration::ZERO,
            scheduled: 0,
            timed: BTreeMap::new(),
            instant: VecDeque::new(),
        }
    }

    pub fn read_clock(&mut self) -> Duration {
        if self.clock == Clock::Real {
            self.now = self.synchronised.1 + self.synchronised.0.elapsed();
        }
        self.now
    }

    pub fn follow_real_clock(&mut self) {
        (self.clock, self.synchronised) = (Clock::Real, (Instant::now(), self.now));
    }

    /// Schedules work that is never cancelled.
    pub fn after(&mut self, delay: Duration, work: T) {
        if self.clock == Clock::Real && delay.is_zero() {
            self.at_once(work);
        } else {
            self.start_timer(delay, work);
        }
    }

    /// Runs work before the current call returns, on either clock.
    pub fn at_once(&mut self, work: T) {
        self.instant.push_back(work);
    }

    pub fn start_timer(&mut self, delay: Duration, work: T) -> Timer {
        self.scheduled += 1;
        let timer = (self.now + delay, self.scheduled);
        self.timed.insert(timer, work);
        timer
    }

    pub fn cancel(&mut self, timer: Option<Timer>) {
        if let Some(timer) = timer {
            self.timed.remove(&timer);
        }
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.timed.first_key_value().map(|(&(due, _), _)| due)
    }

    pub fn pop_instant(&mut self) -> Option<T> {
        self.instant.pop_front()
    }

    /// Takes the next work that is due by `limit`, and moves the clock to it or else to `limit`.
    pub fn pop_due(&mut self, limit: Duration) -> Option<T> {
        let due = self.timed.first_entry().filter(|first| first.key().0 <= limit);
        self.now = self.now.max(due.as_ref().map_or(limit, |first| first.key().0));
        due.map(|first| first.remove())
    }
}
