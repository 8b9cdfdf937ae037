//! Prints the nanoseconds that a cache line takes from one core to another and back.
//!
//! A hypervisor moves its virtual cores between near and far physical ones within seconds, and
//! every shared-memory figure moves with them.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rustix::thread::{CpuSet, sched_setaffinity};

const SAMPLES: u64 = 2000;
const TRIPS_PER_SAMPLE: u64 = 16;

#[derive(Parser)]
struct Cores {
    first: usize,
    second: usize,
}

/// Odd while the second core has the turn.
#[repr(align(128))]
struct Line(AtomicU64);

static LINE: Line = Line(AtomicU64::new(0));

fn main() -> Result<()> {
    let Cores { first, second } = Cores::parse();
    ensure!(first != second, "the probe needs two different cores");
    // The new thread inherits this.
    pin_to(second)?;
    thread::spawn(|| {
        for trip in 0..SAMPLES * TRIPS_PER_SAMPLE {
            await_value(2 * trip + 1);
            LINE.0.store(2 * trip + 2, Relaxed);
        }
    });
    pin_to(first)?;

    let mut samples = Vec::from_iter((0..SAMPLES).map(|sample| {
        let began = Instant::now();
        for trip in sample * TRIPS_PER_SAMPLE..(sample + 1) * TRIPS_PER_SAMPLE {
            LINE.0.store(2 * trip + 1, Relaxed);
            await_value(2 * trip + 2);
        }
        began.elapsed().as_nanos() as u64 / TRIPS_PER_SAMPLE
    }));
    samples.sort_unstable();
    println!("{}", samples[samples.len() / 2]);
    Ok(())
}

/// No pause instruction, which would add its own delay to the figure.
fn await_value(value: u64) {
    while LINE.0.load(Relaxed) != value {}
}

fn pin_to(core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).with_context(|| format!("cannot run on core {core}"))
}
