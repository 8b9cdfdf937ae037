//! Times the peers as `verbline bench` times verbline: the rate from a loop that seldom reads the
//! clock, and the median from samples that each include one clock read.

use std::time::{Duration, Instant};

use anyhow::Result;

/// What a server prints once its client may start.
pub const READY: &str = "listening";
/// One call in this many is timed. A prime does not fall in step with a ring.
const BATCH: u64 = 61;

/// The timed calls of one task.
pub struct Laps {
    calls: u64,
    latencies: Vec<Duration>,
    began: Instant,
    ended: Instant,
}

/// Warms up for a tenth of `seconds`, and then repeats `call` for that long.
pub async fn repeat<F>(seconds: f64, mut call: impl FnMut(u64) -> F) -> Result<Laps>
where
    F: Future<Output = Result<()>>,
{
    repeat_for(Duration::try_from_secs_f64(seconds / 10.0)?, &mut call).await?;
    repeat_for(Duration::try_from_secs_f64(seconds)?, &mut call).await
}

async fn repeat_for<F>(time: Duration, call: &mut impl FnMut(u64) -> F) -> Result<Laps>
where
    F: Future<Output = Result<()>>,
{
    let began = Instant::now();
    let mut laps = Laps { calls: 0, latencies: Vec::new(), began, ended: began };
    while laps.ended - began <= time {
        for number in 1..BATCH {
            call(laps.calls + number).await?;
        }
        laps.calls += BATCH;
        let sample_began = Instant::now();
        call(laps.calls).await?;
        laps.ended = Instant::now();
        laps.latencies.push(laps.ended - sample_began);
    }
    Ok(laps)
}

/// Prints the figures of tasks that ran side by side, under the names that `verbline bench` uses.
pub fn print_figures(tasks: &[Laps]) {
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
