//! The cores that this process may use.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Where the two ends of a benchmark run.
#[derive(Clone, Copy)]
pub struct Placement {
    pub client: usize,
    pub server: usize,
}

impl Placement {
    /// Two physical cores if there are two, else two threads of one, else one thread for both.
    pub fn automatic() -> Result<Self> {
        let allowed = allowed()?;
        let (&client, others) = allowed.split_first().context("this process may use no core")?;
        let separate = others.iter().find(|&&core| siblings(core) != siblings(client));
        Ok(Self { client, server: *separate.or(others.first()).unwrap_or(&client) })
    }
}

pub fn ensure_allowed(cores: &[usize]) -> Result<()> {
    let allowed = allowed()?;
    for core in cores {
        ensure!(allowed.contains(core), "core {core} is not available; use --cores of {allowed:?}");
    }
    Ok(())
}

/// Keeps this thread, and those that it starts from now on, on `cores`.
pub fn pin_thread(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    sched_setaffinity(None, &set).with_context(|| format!("cannot pin a thread to {cores:?}"))
}

fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).context("cannot read this process's cores")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect())
}

fn siblings(core: usize) -> Option<String> {
    let path = format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list");
    fs::read_to_string(path).ok()
}
