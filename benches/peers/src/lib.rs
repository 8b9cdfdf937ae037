//! Times the peers as `verbline bench` times verbline: the rate from a loop that seldom reads the
//! clock, and the median from samples that each include one clock read.

use std::{
    future::ready,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Args;
use futures::future::try_join_all;
use tokio::runtime::Builder;

/// What a server prints once its client may start.
pub const READY: &str = "listening";
/// One call in this many is timed, unless calls are slow. A prime does not fall in step with a ring.
const BATCH: u64 = 61;

/// The timed calls of one task.
pub struct Laps {
    calls: u64,
    latencies: Vec<Duration>,
    began: Instant,
    ended: Instant,
}

/// The calls that an asynchronous client makes.
#[derive(Args, Clone, Copy)]
pub struct Load {
    /// The bytes of a request.
    #[arg(long)]
    pub size: usize,
    /// How many tasks call side by side.
    #[arg(long)]
    pub in_flight: usize,
    /// How long to measure.
    #[arg(long)]
    pub seconds: f64,
}

/// Runs `main` on a single-threaded runtime, or on a multi-threaded one with `workers`.
pub fn run_on_tokio(
    workers: Option<usize>,
    main: impl Future<Output = Result<()>> + Send + 'static,
) -> Result<()> {
    let runtime = match workers {
        Some(workers) => Builder::new_multi_thread().worker_threads(workers).enable_all().build(),
        None => Builder::new_current_thread().enable_all().build(),
    }?;
    // Waking the future of `block_on` can cost a system call, and waking a task does not.
    runtime.block_on(runtime.spawn(main))?
}

/// Spawns a `caller` for each call in flight, and prints their figures.
pub async fn measure_tasks<F>(load: Load, mut caller: impl FnMut() -> F) -> Result<()>
where
    F: Future<Output = Result<Laps>> + Send + 'static,
{
    let tasks = try_join_all((0..load.in_flight).map(|_| tokio::spawn(caller()))).await?;
    print_figures(&tasks.into_iter().collect::<Result<Vec<_>>>()?);
    Ok(())
}

/// Repeats a `call` that blocks or polls, and prints its figures.
pub fn measure(seconds: f64, mut call: impl FnMut(u64) -> Result<()>) -> Result<()> {
    print_figures(&[futures::executor::block_on(repeat(seconds, |number| ready(call(number))))?]);
    Ok(())
}

/// Warms up for a tenth of `seconds`, and then repeats `call` for that long.
pub async fn repeat<F>(seconds: f64, mut call: impl FnMut(u64) -> F) -> Result<Laps>
where
    F: Future<Output = Result<()>>,
{
    let warm_up = repeat_for(Duration::try_from_secs_f64(seconds / 10.0)?, 1, &mut call).await?;
    repeat_for(Duration::try_from_secs_f64(seconds)?, BATCH.min(warm_up.calls), &mut call).await
}

async fn repeat_for<F>(time: Duration, batch: u64, call: &mut impl FnMut(u64) -> F) -> Result<Laps>
where
    F: Future<Output = Result<()>>,
{
    let began = Instant::now();
    let mut laps = Laps { calls: 0, latencies: Vec::new(), began, ended: began };
    while laps.ended - began <= time {
        for number in 1..batch {
            call(laps.calls + number).await?;
        }
        laps.calls += batch;
        let sample_began = Instant::now();
        call(laps.calls).await?;
        laps.ended = Instant::now();
        laps.latencies.push(laps.ended - sample_began);
    }
    Ok(laps)
}

/// Prints the figures of tasks that ran side by side, under the names that `verbline bench` uses.
fn print_figures(tasks: &[Laps]) {
    let rate = |laps: &Laps| laps.calls as f64 / (laps.ended - laps.began).as_secs_f64();
    let ops_per_s: f64 = tasks.iter().map(rate).sum();
    let mut latencies = Vec::from_iter(tasks.iter().flat_map(|laps| &laps.latencies));
    latencies.sort_unstable();
    let figures = serde_json::json!({
        "ops_per_s": ops_per_s,
        "mean_ns": 1e9 * tasks.len() as f64 / ops_per_s,
        "p50_ns": latencies[latencies.len() / 2].as_nanos() as u64,
    });
    println!("{figures}");
}
