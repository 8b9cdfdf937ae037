//! What `bench` prints.

use std::process::Command;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::{Value, json};

use crate::rig::{PROGRAM, Running, output, report, unique_address, verbline};

pub fn assert_has(report: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&report[key], value, "{key} in {report}");
    }
}

fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap_or_else(|| panic!("no number {key} in {report}"))
}

#[test]
fn json_has_the_promised_keys_and_figures_that_agree() {
    let flags = "bench rpc --size 4K --reply-size 100 --in-flight 3 --duration 0.05";
    let report = report(&mut verbline(flags));
    assert_has(&report, json!({"test": "rpc", "transport": "shm", "runtime": "pinned"}));
    assert_has(&report, json!({"size": 4096, "reply_size": 100, "in_flight": 3, "errors": 0}));

    let figure = |key| number(&report, key);
    let latencies = ["p50_ns", "p99_ns", "p999_ns", "max_ns"].map(figure);
    assert!(latencies[0] > 0.0 && latencies.is_sorted(), "{report}");
    let rate = figure("ops") / figure("seconds");
    for (key, expected) in
        [("ops_per_s", rate), ("bytes_per_s", rate * 4196.0), ("mean_ns", 3e9 / rate)]
    {
        assert!((figure(key) / expected - 1.0).abs() < 1e-6, "{key} in {report}");
    }
}

#[test]
fn a_count_is_exact_for_each_kind_of_payload_and_runtime() {
    for (runtime, size, in_flight, calls) in [
        ("pinned", 0, 1, 1),
        ("tokio", 1, 7, 20_011),
        ("pinned", 64, 128, 20_011),
        ("tokio", 65, 128, 5),
        ("pinned", 3_000_001, 2, 3),
    ] {
        let flags = format!("--runtime {runtime} --size {size} --in-flight {in_flight}");
        let report = report(&mut verbline(&format!("bench rpc {flags} --calls {calls}")));
        assert_has(&report, json!({"runtime": runtime, "reply_size": size, "ops": calls}));
    }
}

#[test]
fn each_payload_crosses_tcp_in_the_clear_and_encrypted() {
    for payload in ["bytes", "vec", "orders"] {
        for (flag, encrypted) in [("--runtime tokio", false), ("--encrypt", true)] {
            let flags = format!("--transport tcp --payload {payload} --size 200K --calls 3 {flag}");
            let report = report(&mut verbline(&format!("bench rpc {flags}")));
            assert_has(&report, json!({"transport": "tcp", "encrypted": encrypted, "ops": 3}));
        }
    }
}

#[test]
fn a_count_is_exact_on_several_workers() {
    let flags = "bench rpc --payload orders --size 4K --workers 2 --in-flight 8 --calls 501";
    let expected = json!({"runtime": "tokio", "workers": 2, "ops": 501});
    assert_has(&report(&mut verbline(flags)), expected);
}

#[test]
fn classes_reports_both_kinds_of_traffic_alone_and_together() {
    let report = report(&mut verbline("bench classes --transport tcp --duration 0.05"));
    for run in ["small_alone", "small_loaded", "bulk_alone", "bulk_loaded"] {
        assert!(number(&report[run], "ops") > 0.0, "{run} in {report}");
    }
    let fragment = number(&report, "fragment_ns") * number(&report["bulk_alone"], "bytes_per_s");
    assert_eq!((fragment / 1e9).round(), 65_536.0);
}

#[test]
fn one_core_is_enough() {
    let allowed = sched_getaffinity(None).unwrap();
    let last = (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core)).unwrap();
    let mut command = Command::new("taskset");
    command.args(["-c", &last.to_string(), PROGRAM, "bench", "rpc", "--calls", "10"]);
    assert_has(&report(&mut command), json!({"ops": 10}));
}

#[test]
fn a_running_server_is_reached_at_each_of_its_addresses() {
    let flags = format!("serve --runtime tokio --listen 127.0.0.1:0 {}", unique_address());
    let (_server, addresses) = Running::server(&mut verbline(&flags));
    assert_eq!(addresses.len(), 2);
    for address in addresses {
        let flags = format!("bench rpc --calls 10 --transport shm --connect {address}");
        assert_has(&report(&mut verbline(&flags)), json!({"transport": "shm", "ops": 10}));
    }
}

#[test]
fn the_tour_covers_both_runtimes_as_a_table_and_as_json() {
    let tour = report(&mut verbline("bench"));
    let results = tour["results"].as_array().unwrap();
    for runtime in ["pinned", "tokio"] {
        assert!(results.iter().any(|result| result["runtime"] == runtime), "{tour}");
    }
    for test in ["rpc", "read", "write", "atomic"] {
        assert!(results.iter().any(|result| result["test"] == test), "{tour}");
    }
    let table = output(&mut verbline("bench"));
    assert_eq!(table.lines().filter(|line| line.contains("| shm")).count(), results.len());
}

#[test]
fn idle_reports_the_share_of_each_end() {
    let report = report(&mut verbline("bench idle --duration 0.05"));
    assert_has(&report, json!({"test": "idle", "transport": "shm"}));
    for key in ["client_cpu_percent", "server_cpu_percent"] {
        assert!(number(&report, key) > 0.0, "{report}");
    }
}
