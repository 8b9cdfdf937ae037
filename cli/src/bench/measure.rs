//! Repeats an operation from many tasks, and counts and times it.
//!
//! Reading the clock costs as much as a pipelined call. So each task works in batches, times only
//! the last operation of each, and touches shared state only between them.

use std::{
    mem,
    ops::Range,
    sync::{Arc, LazyLock, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::Result;
use hdrhistogram::Histogram;
// The cycle counter, as UCX and perftest read: the system clock would add 20 ns to each sample.
use quanta::{Clock, Instant};

use super::{progress::Progress, session::Session};
use crate::payload::scramble;

/// The time between latency samples at the warm-up's rate. It keeps their cost under one percent.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(40);
const LONGEST_MEAN_BATCH: u64 = 256;
/// The fewest samples that a fixed count of operations yields, if it has that many.
const FEWEST_SAMPLES: u64 = 1000;
const LONGEST_WARM_UP: Duration = Duration::from_millis(200);
/// The warm-up of a fixed count ends at whichever of these two comes first.
const WARM_UP_OPERATIONS: usize = 4096;
const WARM_UP_BYTES: usize = 16 << 20;
const LONGEST_LATENCY: Duration = Duration::from_secs(3600);

static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::new);

/// One thing to measure, such as a call.
pub trait Operation: Clone + Send + Sync + 'static {
    /// The payload that one operation moves, in both directions together.
    fn bytes(&self) -> usize;

    /// The same operation, with the checks that are too slow to time.
    fn thorough(&self) -> Self {
        self.clone()
    }

    /// Performs it once and checks the outcome. No two in a phase have the same `stamp`.
    fn perform(&mut self, stamp: u64) -> impl Future<Output = Result<()>> + Send;
}

#[derive(Clone, Copy)]
pub enum Length {
    Time(Duration),
    Count(u64),
}

/// What a phase did. The first failure ends it.
pub struct Tally {
    pub operations: u64,
    pub elapsed: Duration,
    /// In nanoseconds.
    pub latencies: Histogram<u64>,
    pub errors: u64,
    pub first_error: Option<anyhow::Error>,
}

impl Tally {
    fn new() -> Self {
        let latencies = Histogram::new_with_max(LONGEST_LATENCY.as_nanos() as u64, 3);
        let latencies = latencies.expect("the bounds are valid");
        Self { operations: 0, elapsed: Duration::ZERO, latencies, errors: 0, first_error: None }
    }

    pub fn per_second(&self) -> f64 {
        if self.elapsed.is_zero() {
            0.0
        } else {
            self.operations as f64 / self.elapsed.as_secs_f64()
        }
    }

    fn with_errors_of(self, other: Self) -> Self {
        Self { errors: other.errors, first_error: other.first_error, ..self }
    }
}

/// Warms up, measures, and checks thoroughly once more. The tally is that of the timed phase.
pub async fn measure(
    session: &Session,
    operation: impl Operation,
    in_flight: usize,
    length: Length,
) -> Result<Tally> {
    let untimed = async |length| {
        let phase = Phase::new(length, 1, Progress::default());
        phase.run(session, &operation.thorough(), in_flight).await
    };
    let warm_up = untimed(match length {
        Length::Time(time) => Length::Time(LONGEST_WARM_UP.min(time / 10)),
        // The same for any count, so that it drops out of the difference between two runs.
        Length::Count(_) => {
            let operations = WARM_UP_OPERATIONS.min(WARM_UP_BYTES / operation.bytes().max(1));
            Length::Count(operations.max(in_flight) as u64)
        }
    })
    .await?;
    if warm_up.errors > 0 {
        return Ok(Tally::new().with_errors_of(warm_up));
    }

    let mean_batch = match length {
        Length::Time(_) => (warm_up.per_second() * SAMPLE_INTERVAL.as_secs_f64()) as u64,
        // Not by the rate: under an instruction counter every call would seem slow enough to time.
        Length::Count(count) => count / FEWEST_SAMPLES.max(8 * in_flight as u64),
    };
    let phase = Phase::new(length, mean_batch, session.progress.clone());
    let timed = phase.run(session, &operation, in_flight).await?;
    if timed.errors > 0 {
        return Ok(timed);
    }
    Ok(timed.with_errors_of(untimed(Length::Count(in_flight as u64)).await?))
}

/// Times every operation, with no warm-up and no thorough check.
pub async fn time_each(
    session: &Session,
    operation: &impl Operation,
    in_flight: usize,
    length: Length,
) -> Result<Tally> {
    Phase::new(length, 1, session.progress.clone()).run(session, operation, in_flight).await
}

/// What the tasks of one phase share.
struct Phase {
    length: Length,
    longest_batch: u64,
    random: fastrand::Rng,
    progress: Progress,
    /// How many operations have been handed out.
    issued: u64,
    tally: Tally,
    began: Instant,
}

impl Phase {
    fn new(length: Length, mean_batch: u64, progress: Progress) -> Self {
        Self {
            length,
            longest_batch: 2 * mean_batch.clamp(1, LONGEST_MEAN_BATCH) - 1,
            random: fastrand::Rng::with_seed(0),
            progress,
            issued: 0,
            tally: Tally::new(),
            began: CLOCK.now(),
        }
    }

    async fn run(
        mut self,
        session: &Session,
        operation: &impl Operation,
        tasks: usize,
    ) -> Result<Tally> {
        let operations = vec![operation.clone(); tasks];
        self.began = CLOCK.now();
        let phase = Arc::new(Mutex::new(self));
        let start = |operation| session.host.spawn(repeat(operation, phase.clone()));
        for task in Vec::from_iter(operations.into_iter().map(start)) {
            task.await?;
        }
        Ok(mem::replace(&mut lock(&phase).tally, Tally::new()))
    }

    /// The numbers of a task's next operations. Their count is random, so that tasks do not read
    /// the clock in step with each other or with the wrapping of a ring.
    fn next_batch(&mut self) -> Option<Range<u64>> {
        let (done, allowed) = match self.length {
            Length::Time(time) => (self.tally.elapsed.div_duration_f64(time), u64::MAX),
            Length::Count(count) => (self.issued as f64 / count as f64, count),
        };
        self.progress.set(done);
        if done >= 1.0 || self.tally.errors > 0 {
            return None;
        }
        let first = self.issued;
        self.issued = allowed.min(first + self.random.u64(1..=self.longest_batch));
        Some(first..self.issued)
    }

    fn record(&mut self, operations: u64, latency: Duration) {
        self.tally.operations += operations;
        self.tally.elapsed = CLOCK.now() - self.began;
        self.tally.latencies.saturating_record(latency.as_nanos() as u64);
    }

    #[cold]
    fn fail(&mut self, error: anyhow::Error) {
        self.tally.errors += 1;
        self.tally.first_error.get_or_insert(error);
    }
}

async fn repeat(mut operation: impl Operation, phase: Arc<Mutex<Phase>>) {
    let (clock, mut next) = (&*CLOCK, lock(&phase).next_batch());
    while let Some(batch) = next {
        let mut last_began = None;
        for number in batch.clone() {
            if number + 1 == batch.end {
                last_began = Some(clock.raw());
            }
            if let Err(error) = operation.perform(scramble(number)).await {
                return lock(&phase).fail(error);
            }
        }
        let now = clock.raw();
        let latency = clock.delta(last_began.expect("no batch is empty"), now);
        let mut phase = lock(&phase);
        phase.record(batch.end - batch.start, latency);
        next = phase.next_batch();
    }
}

fn lock(phase: &Mutex<Phase>) -> MutexGuard<'_, Phase> {
    phase.lock().expect("no task panics while it holds the phase")
}
