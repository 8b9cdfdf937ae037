//! What only the model does: catching breaches, injecting faults, and repeating from a seed.
#![allow(unsafe_code)]

mod breaches;
mod faults;
mod late_access;
#[path = "../rig/mod.rs"]
mod rig;
mod scale;
mod simulation;
mod threads;

use verbline_ib_model::{Config, Rule};

fn simulated() -> rig::Modelled {
    rig::Modelled::simulated(1, Config::default())
}

/// Takes the breaches so far, and checks that they are of exactly these rules, in this order.
#[track_caller]
fn assert_caught(model: &rig::Modelled, expected: &[Rule]) {
    let breaches = model.fabric.take_breaches();
    let mut rules: Vec<Rule> = breaches.iter().map(|breach| breach.rule).collect();
    rules.dedup();
    assert_eq!(rules, expected, "{breaches:#?}");
}
