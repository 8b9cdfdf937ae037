//! Virtual time, and timers on it.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Poll, Waker},
    time::{Duration, Instant},
};

/// A moment, counted from the start of the run.
pub(crate) type Time = Duration;

/// A driver reads the clock every few hundred turns, so this many reads mean that it is stuck.
const MOST_READS_AT_ONE_TIME: u64 = 100_000;

pub(crate) const fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) struct Clock {
    epoch: Instant,
    nanos: AtomicU64,
    reads: AtomicU64,
    timers_made: AtomicU64,
    timers: Mutex<BTreeMap<(Time, u64), Waker>>,
}

impl Clock {
    pub(crate) fn new(epoch: Instant) -> Self {
        let (nanos, reads, timers_made, timers) = Default::default();
        Self { epoch, nanos, reads, timers_made, timers }
    }

    pub(crate) fn now(&self) -> Time {
        Duration::from_nanos(self.nanos.load(Relaxed))
    }

    /// The time as a node reads it.
    pub(crate) fn read(&self) -> Instant {
        let reads = self.reads.fetch_add(1, Relaxed);
        assert!(reads != MOST_READS_AT_ONE_TIME, "a node loops without letting time pass");
        self.instant(self.now())
    }

    pub(crate) fn instant(&self, time: Time) -> Instant {
        self.epoch + time
    }

    pub(crate) fn time(&self, instant: Instant) -> Time {
        instant - self.epoch
    }

    /// Moves to `time`, and wakes the sleepers that are due.
    pub(crate) fn advance_to(&self, time: Time) {
        self.nanos.store(time.as_nanos() as u64, Relaxed);
        self.reads.store(0, Relaxed);
        let mut timers = self.timers.lock().unwrap();
        while let Some(timer) = timers.first_entry().filter(|timer| timer.key().0 <= time) {
            timer.remove().wake();
        }
    }

    pub(crate) fn next_timer(&self) -> Option<Time> {
        self.timers.lock().unwrap().first_key_value().map(|(&(due, _), _)| due)
    }

    /// A sleep that is dropped still wakes its task, as a stale waker may in any runtime.
    pub(crate) async fn sleep(&self, duration: Duration) {
        let timer = (self.now() + duration, self.timers_made.fetch_add(1, Relaxed));
        poll_fn(|cx| {
            if self.now() >= timer.0 {
                return Poll::Ready(());
            }
            self.timers.lock().unwrap().insert(timer, cx.waker().clone());
            Poll::Pending
        })
        .await;
    }
}
