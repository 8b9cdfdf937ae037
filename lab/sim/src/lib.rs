//! Whole verbline nodes on the adapter model, under seeded faults. `README.md` is the manual.
//!
//! A seed becomes a scenario, running that gives a [`Record`], and the record is held against the
//! rules.

mod clock;
mod dice;
mod faults;
mod member;
mod memory;
mod observer;
mod pauses;
mod record;
mod rules;
mod scenario;
mod scheduler;
mod seeds;
mod service;
#[cfg(test)]
mod tests;
mod user;
mod workload;
mod world;

pub use crate::{
    observer::Sabotage,
    record::{Record, Rule, Violation},
    rules::violations,
    seeds::{Summary, run_seeds, seeds_from_environment},
    world::simulate,
};
