//! What a node counts. Each engine and driver counts for itself, and a snapshot adds them up.

use std::{
    collections::BTreeMap,
    ops::AddAssign,
    time::{Duration, Instant},
};

use crate::ErrorKind;

/// A node's counts since it started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Metrics {
    /// The calls that it has made.
    pub calls_made: u64,
    /// Those that failed, by method and kind.
    pub failures: BTreeMap<(&'static str, ErrorKind), u64>,
    /// How long they took.
    pub latency: Latencies,
    /// The calls made to it, by method. Those to a method that it lacks are under `unknown`.
    pub served: BTreeMap<&'static str, Served>,
    /// Its packets, by transport.
    pub traffic: BTreeMap<&'static str, Traffic>,
    /// How often a connection was made again, or moved to a new link.
    pub reconnects: u64,
}

/// The calls made to one method.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Served {
    /// How many came.
    pub calls: u64,
    /// Those that got no reply, by the kind of error that the caller saw.
    pub failures: BTreeMap<ErrorKind, u64>,
    /// How long the handlers took.
    pub latency: Latencies,
}

/// What crossed the links of one transport.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes sent, headers included.
    pub sent: u64,
    /// Bytes received.
    pub received: u64,
    /// How often a packet or a stream had to wait for credit or for room on its link.
    pub stalls: u64,
}

/// A histogram. At high rates only some calls are timed, and each stands for those around it.
#[derive(Clone, Debug, Default)]
pub struct Latencies {
    counts: [u64; Self::BUCKETS],
    sum: Duration,
}

impl Latencies {
    const BUCKETS: usize = 28;
    const SHORTEST_BOUND: u64 = 250;

    /// Each bucket's upper bound, doubling from 250 ns, and its count. The last has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bounds =
            (0..Self::BUCKETS - 1).map(|at| Duration::from_nanos(Self::SHORTEST_BOUND << at));
        bounds.map(Some).chain([None]).zip(self.counts)
    }

    /// The time of all the calls together.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    pub(crate) fn record(&mut self, latency: Duration, calls: u32) {
        let steps = (latency.as_nanos() as u64).div_ceil(Self::SHORTEST_BOUND);
        let bucket = steps.next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(Self::BUCKETS - 1)] += u64::from(calls);
        self.sum = self.sum.saturating_add(latency.saturating_mul(calls));
    }
}

impl AddAssign<&Self> for Latencies {
    fn add_assign(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum = self.sum.saturating_add(other.sum);
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
        self.stalls += other.stalls;
    }
}

pub(crate) fn add_counts<K: Ord + Copy>(to: &mut BTreeMap<K, u64>, from: &BTreeMap<K, u64>) {
    from.iter().for_each(|(key, count)| *to.entry(*key).or_default() += count);
}

/// Chooses which calls to time: all at a low rate, and about one a millisecond at a high one.
#[derive(Default)]
pub(crate) struct Sampler {
    /// The count of calls at which the next one is timed.
    due: u64,
    /// The count and the time of the last.
    last: Option<(u64, Instant)>,
}

impl Sampler {
    const PERIOD: Duration = Duration::from_millis(1);
    const LONGEST_GAP: u64 = 4096;

    #[inline(always)]
    pub(crate) fn is_due(&self, calls: u64) -> bool {
        calls >= self.due
    }

    /// Takes the call after `calls` others as a sample, and returns how many it stands for.
    pub(crate) fn take(&mut self, calls: u64, now: Instant) -> u32 {
        let last = self.last.replace((calls, now));
        let gap = last.map_or(1, |(before, _)| calls - before);
        let is_fast = last.is_some_and(|(_, then)| now - then < Self::PERIOD);
        self.due = calls + if is_fast { gap * 2 } else { gap / 4 }.clamp(1, Self::LONGEST_GAP);
        gap as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_counts_in_the_first_bucket_that_bounds_it() {
        for (nanos, bound) in [(0, Some(250)), (250, Some(250)), (251, Some(500)), (1 << 60, None)]
        {
            let mut latencies = Latencies::default();
            latencies.record(Duration::from_nanos(nanos), 3);
            let filled: Vec<_> = latencies.buckets().filter(|(_, count)| *count > 0).collect();
            assert_eq!(filled, [(bound.map(Duration::from_nanos), 3)]);
        }
    }

    #[test]
    fn samples_stand_for_every_call_and_thin_out_with_the_rate() {
        for (pause, most_samples) in [(Duration::from_millis(2), 100_000), (Duration::ZERO, 40)] {
            let (mut sampler, start) = (Sampler::default(), Instant::now());
            let mut weights = Vec::new();
            for call in 0..100_000 {
                if sampler.is_due(call.into()) {
                    weights.push(sampler.take(call.into(), start + pause * call));
                }
            }
            assert!((most_samples / 2..=most_samples).contains(&weights.len()));
            assert!(weights.iter().sum::<u32>() > 100_000 - Sampler::LONGEST_GAP as u32);
        }
    }
}
