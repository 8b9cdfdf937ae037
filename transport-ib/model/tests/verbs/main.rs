//! One set of verbs-level cases, run on both kinds of fabric and on Soft-RoCE.
//!
//! A case asserts the same of all three, except through [`Bench::differs`]. `README.md` lists
//! each such difference.
#![allow(unsafe_code)]

mod connections;
mod failures;
#[path = "../rig/mod.rs"]
mod rig;
mod transfers;
mod windows;

use std::{cell::RefCell, collections::BTreeSet, env, fs};

use libtest_mimic::{Arguments, Trial};
use rig::{CLIENT, Clock, Modelled, Node, Pair, SERVER};
use verbline_ib_model::{Config, Rule};
use verbline_ib_sys::Api;

/// The library and the adapter that a case runs on.
#[derive(Clone, Copy, PartialEq)]
enum Adapter {
    Model,
    SoftRoce { old_kernel: bool },
}

struct Bench<'a> {
    pair: &'a Pair,
    adapter: Adapter,
    broken: RefCell<BTreeSet<Rule>>,
}

impl Bench<'_> {
    /// Picks the expected value where the two are meant to differ.
    fn differs<T>(&self, model: T, soft_roce: T) -> T {
        if self.adapter == Adapter::Model { model } else { soft_roce }
    }

    /// Whether this is Soft-RoCE in Linux 6.1.
    fn old_kernel(&self) -> bool {
        self.adapter == Adapter::SoftRoce { old_kernel: true }
    }

    /// Declares a breach that the model must record.
    fn breaks(&self, rule: Rule) {
        self.broken.borrow_mut().insert(rule);
    }
}

impl std::ops::Deref for Bench<'_> {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        self.pair
    }
}

type Case = fn(&Bench);

/// Declares cases, and lists them in `CASES`.
macro_rules! cases {
    ($(fn $name:ident($bench:ident) $body:block)*) => {
        $(fn $name($bench: &crate::Bench) $body)*
        pub const CASES: &[(&str, crate::Case)] = &[$((stringify!($name), $name)),*];
    };
}
use cases;

fn run(case: Case, pair: Pair, adapter: Adapter) -> BTreeSet<Rule> {
    let bench = Bench { pair: &pair, adapter, broken: RefCell::default() };
    case(&bench);
    bench.broken.take()
}

fn on_model(case: Case, model: Modelled) {
    let declared = run(case, model.pair, Adapter::Model);
    let breaches = model.fabric.take_breaches();
    assert_eq!(declared, breaches.iter().map(|it| it.rule).collect(), "{breaches:#?}");
    assert!(model.fabric.audit().is_empty(), "{:?}", model.fabric.audit());
}

fn on_soft_roce(case: Case) {
    // The lab's addresses mean someone else's machines anywhere but in its guest.
    assert!(fs::exists("/sys/class/infiniband/rxe0b").unwrap(), "this is not the lab's guest");
    let api = Api::load().unwrap();
    let [client, server] = [CLIENT, SERVER].map(|ip| Node::new(api, ip, Clock::Real));
    assert_ne!(client.context, server.context, "the traffic must cross two devices");
    let old_kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.");
    run(case, Pair { client, server }, Adapter::SoftRoce { old_kernel });
}

fn main() {
    let in_lab = env::var_os("VERBLINE_LAB").is_some();
    let mut trials = Vec::new();
    for &(name, case) in
        [connections::CASES, transfers::CASES, failures::CASES, windows::CASES].concat().iter()
    {
        let trial = |adapter: &str, run: fn(Case)| {
            Trial::test(format!("{adapter}::{name}"), move || {
                run(case);
                Ok(())
            })
        };
        trials.extend([
            trial("simulated", |case| on_model(case, Modelled::simulated(1, Config::default()))),
            trial("immediate", |case| on_model(case, Modelled::immediate(Config::default()))),
            trial("soft_roce", on_soft_roce).with_ignored_flag(!in_lab),
        ]);
    }
    let mut arguments = Arguments::from_args();
    if in_lab {
        // The cases share librdmacm's contexts, and so their async events.
        arguments.test_threads = Some(1);
    }
    libtest_mimic::run(&arguments, trials).exit();
}
