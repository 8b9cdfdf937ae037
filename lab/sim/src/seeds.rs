//! Runs a range of seeds, and says how to replay those that fail.

use std::{env, fmt, ops::Range, panic};

use fastrand::Rng;

use crate::{
    record::{Outcome, Record},
    rules::violations,
    scenario::Scenario,
    world::simulate,
};

/// Enough of one run's violations to see what they have in common.
const VIOLATIONS_SHOWN: usize = 3;

/// What a range of seeds exercised, and which failed.
#[derive(Debug, Default)]
pub struct Summary {
    /// The seeds that broke a rule or panicked.
    pub failed_seeds: Vec<u64>,
    runs: usize,
    faults: usize,
    steps: usize,
    connects: usize,
    succeeded: usize,
    failed: usize,
    dropped: usize,
}

/// The seeds that `VERBLINE_SEEDS=FIRST..END` names, or else `default`.
///
/// # Panics
///
/// If the variable has another form.
pub fn seeds_from_environment(default: Range<u64>) -> Range<u64> {
    let Ok(text) = env::var("VERBLINE_SEEDS") else { return default };
    let seeds =
        text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    seeds.filter(|seeds| !seeds.is_empty()).expect("VERBLINE_SEEDS is FIRST..END")
}

/// Simulates each seed, and describes each failure on standard error.
pub fn run_seeds(seeds: impl IntoIterator<Item = u64>) -> Summary {
    let mut summary = Summary::default();
    for seed in seeds {
        summary.runs += 1;
        if let Ok(record) = panic::catch_unwind(|| simulate(seed, None)) {
            summary.count(&record);
            let found = violations(&record);
            if found.is_empty() {
                continue;
            }
            found.iter().take(VIOLATIONS_SHOWN).for_each(|violation| eprintln!("{violation}"));
        }
        // Drawn again, since a run that panics leaves no record.
        let Scenario { weather, episodes, .. } = Scenario::draw(&mut Rng::with_seed(seed));
        eprintln!("  in {weather:?} weather");
        episodes.iter().for_each(|episode| eprintln!("  {episode:?}"));
        let end = seed + 1;
        eprintln!("seed {seed} failed; replay it with");
        eprintln!("  VERBLINE_SEEDS={seed}..{end} cargo run -p verbline-sim --bin simulate\n");
        summary.failed_seeds.push(seed);
    }
    summary
}

impl Summary {
    fn count(&mut self, record: &Record) {
        self.faults += record.scenario.episodes.len();
        self.steps += record.steps.len();
        self.connects += record.connects.len();
        for (_, outcome) in record.calls.iter().filter_map(|call| call.ended.as_ref()) {
            match outcome {
                Outcome::Succeeded => self.succeeded += 1,
                Outcome::Failed(_) => self.failed += 1,
                Outcome::Dropped => self.dropped += 1,
            }
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { failed_seeds, runs, faults, steps, connects, succeeded, failed, dropped } = self;
        writeln!(f, "{runs} seeds: {faults} faults, {connects} connects, {steps} steps")?;
        writeln!(f, "calls: {succeeded} answered, {failed} ended in an error, {dropped} dropped")?;
        write!(f, "{} seeds broke a rule: {failed_seeds:?}", failed_seeds.len())
    }
}
