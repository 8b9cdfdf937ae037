//! Runs each test in a process of its own: the libraries, their open devices and the
//! locked-memory limit all belong to the process.

use std::{env, process::Command};

use libtest_mimic::{Arguments, Failed, Trial};

const CHOSEN_TEST: &str = "VERBLINE_IB_TEST";

pub type Test = (&'static str, fn());

/// Lists functions by their names.
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test as fn())),*] };
}

pub fn in_lab() -> bool {
    env::var_os("VERBLINE_LAB").is_some()
}

/// Reports the tests as ignored outside the lab's guest, whose addresses they use.
pub fn run_in_lab(tests: &[Test]) {
    run(tests, |_| in_lab(), |_, _| {});
}

pub fn run(tests: &[Test], can_run: impl Fn(&str) -> bool, prepare: impl Fn(&str, &mut Command)) {
    if let Ok(chosen) = env::var(CHOSEN_TEST) {
        assert!(can_run(&chosen), "{chosen} cannot run on this host");
        return tests.iter().find(|(name, _)| *name == chosen).expect("no such test").1();
    }
    let trials = tests.iter().map(|&(name, _)| {
        let mut command = Command::new(env::current_exe().unwrap());
        prepare(name, command.env(CHOSEN_TEST, name));
        Trial::test(name, move || outcome(command)).with_ignored_flag(!can_run(name))
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}

fn outcome(mut command: Command) -> Result<(), Failed> {
    let output = command.output()?;
    let report = || format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    if output.status.success() { Ok(()) } else { Err(report().into()) }
}
