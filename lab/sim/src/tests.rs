//! Runs the quick set of seeds, and shows that runs repeat and that each rule can fail.

use verbline_core::{Error, ErrorKind};

use crate::{
    Record, Rule, Sabotage,
    clock::millis,
    record::{CallRecord, Outcome},
    run_seeds, seeds_from_environment, simulate, violations,
    workload::SMALL,
};

#[test]
fn no_seed_breaks_a_rule() {
    let summary = run_seeds(seeds_from_environment(0..400));
    assert!(summary.failed_seeds.is_empty(), "{summary}");
}

#[test]
fn a_session_resumes_while_a_stuck_handshake_takes_the_last_place() {
    assert_eq!(run_seeds([1254, 2382]).failed_seeds, []);
}

#[test]
fn a_client_with_hundreds_of_idle_connections_keeps_them() {
    assert!(simulate(3062, None).connects.len() > 300, "the seed no longer has a crowd");
    assert_eq!(run_seeds([3062]).failed_seeds, []);
}

#[test]
fn a_driver_sleeps_once_hundreds_of_links_have_closed() {
    assert_eq!(run_seeds([21_568, 45_105]).failed_seeds, []);
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    let trace = |seed| simulate(seed, None).trace();
    for seed in seeds_from_environment(0..60) {
        let (first, second) = (trace(seed), trace(seed));
        let difference = first.lines().zip(second.lines()).find(|(one, other)| one != other);
        assert!(first == second, "seed {seed} does not repeat: {difference:#?}");
    }
    assert!(trace(0) != trace(1));
}

/// Not every run gives a defect the chance to show.
#[track_caller]
fn assert_some_run_breaks(rule: Rule, run: impl Fn(u64) -> Record) {
    let breaks = |seed| violations(&run(seed)).iter().any(|violation| violation.rule == rule);
    assert!((0..200).any(breaks), "no run broke {rule:?}");
}

#[test]
fn planted_defects_are_caught() {
    for (sabotage, rule) in [
        (Sabotage::FlipsBits, Rule::BytesAreIntact),
        (Sabotage::SleepsUnarmed, Rule::NoWakeUpIsLost),
        (Sabotage::KeepsLinks, Rule::AllIsReturned),
        (Sabotage::LosesHeartbeats, Rule::MildFaultsAreHidden),
        (Sabotage::FeignsListening, Rule::ClientsRecover),
    ] {
        assert_some_run_breaks(rule, |seed| simulate(seed, Some(sabotage)));
    }
}

#[test]
fn falsified_records_are_caught() {
    fn delay_end(call: &mut CallRecord, by: u64) {
        call.ended.iter_mut().for_each(|(time, _)| *time += millis(by));
    }
    fn deny_having_run(call: &mut CallRecord) {
        let error = Error::new(ErrorKind::PeerLost, "it never ran");
        call.ended.iter_mut().for_each(|(_, outcome)| *outcome = Outcome::Failed(error.clone()));
    }
    fn reverse_turns(call: &mut CallRecord) {
        if call.plan.request_len <= SMALL {
            call.handlers.iter_mut().for_each(|handler| handler.turn = !handler.turn);
        }
    }
    type Falsify = fn(&mut CallRecord);
    let falsifications: [(Rule, Falsify); 9] = [
        (Rule::EndsInTime, |call| call.ended = None),
        (Rule::EndsInTime, |call| delay_end(call, 7)),
        (Rule::RunsAtMostOnce, |call| call.handlers.extend_from_within(..)),
        (Rule::OutcomeIsTrue, |call| call.handlers.clear()),
        (Rule::OutcomeIsTrue, deny_having_run),
        (Rule::SmallCallsKeepOrder, reverse_turns),
        (Rule::SilenceIsNoticed, |call| delay_end(call, 300)),
        (Rule::SilenceIsNoticed, |call| {
            call.handlers
                .iter_mut()
                .flat_map(|it| &mut it.ended)
                .for_each(|end| *end += millis(300));
        }),
        (Rule::NoWakeUpIsLost, |call| delay_end(call, 21)),
    ];
    for (rule, falsify) in falsifications {
        assert_some_run_breaks(rule, |seed| {
            let mut record = simulate(seed, None);
            record.calls.iter_mut().for_each(falsify);
            record
        });
    }
}
