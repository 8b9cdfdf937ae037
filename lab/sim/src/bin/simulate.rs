//! Simulates the seeds in `VERBLINE_SEEDS=FIRST..END`, and fails if any breaks a rule.

use std::{process::ExitCode, time::Instant};

use verbline_sim::{run_seeds, seeds_from_environment};

fn main() -> ExitCode {
    let (seeds, began) = (seeds_from_environment(0..5000), Instant::now());
    let summary = run_seeds(seeds.clone());
    println!("{summary}\nseeds {seeds:?} took {:.1?}", began.elapsed());
    if summary.failed_seeds.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
