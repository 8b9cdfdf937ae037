//! The few calls whose end needs more than waking their future: timed ones and notifications.

use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::{Clock, Latencies, Method, metrics::Sampler};

pub(super) struct Watches {
    clock: Clock,
    pub(super) sampler: Sampler,
    pub(super) latencies: Latencies,
    by_call: FxHashMap<u32, Watch>,
}

enum Watch {
    Timed { since: Instant, weight: u32 },
    Notification(&'static Method),
}

impl Watches {
    pub(super) fn new(clock: Clock) -> Self {
        let (sampler, latencies, by_call) = Default::default();
        Self { clock, sampler, latencies, by_call }
    }

    /// Takes the next call as a sample if one is due, and returns its start and weight.
    pub(super) fn sample(&mut self, calls: u64) -> Option<(Instant, u32)> {
        let now = self.sampler.is_due(calls).then(|| (self.clock)())?;
        Some((now, self.sampler.take(calls, now)))
    }

    pub(super) fn time(&mut self, call: u32, (since, weight): (Instant, u32)) {
        self.by_call.insert(call, Watch::Timed { since, weight });
    }

    pub(super) fn note_notification(&mut self, call: u32, method: &'static Method) {
        self.by_call.insert(call, Watch::Notification(method));
    }

    pub(super) fn notification(&self, call: u32) -> Option<&'static Method> {
        match self.by_call.get(&call)? {
            Watch::Notification(method) => Some(method),
            Watch::Timed { .. } => None,
        }
    }

    pub(super) fn end(&mut self, call: u32) {
        if let Some(Watch::Timed { since, weight }) = self.by_call.remove(&call) {
            self.latencies.record((self.clock)() - since, weight);
        }
    }

    pub(super) fn release_memory(&mut self) {
        self.by_call.shrink_to_fit();
    }
}
