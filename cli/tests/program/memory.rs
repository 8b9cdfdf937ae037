//! The benchmarks of remote memory.

use serde_json::json;

use crate::{
    reports::assert_has,
    rig::{Running, assert_fails, report, unique_address, verbline},
};

#[test]
fn each_test_checks_an_exact_count_on_shared_memory_and_tcp() {
    for (transport, runtime) in [("shm", "pinned"), ("tcp", "tokio")] {
        for (test, flags, size) in [
            ("read", "--size 300001", 300_001),
            ("write", "--size 300001", 300_001),
            ("read", "--size 400K --scatter 4K", 409_600),
            ("write", "--size 300000 --scatter 1000", 300_000),
            ("read", "--size 0", 0),
            ("atomic", "", 8),
            ("grant", "--size 100K", 102_400),
            ("rpc", "--size 1M --payload region", 1 << 20),
        ] {
            let setting = format!("--transport {transport} --runtime {runtime}");
            let command = format!("bench {test} {flags} {setting} --in-flight 3 --calls 20");
            let report = report(&mut verbline(&command));
            assert_has(&report, json!({"test": test, "transport": transport, "size": size}));
            assert_has(&report, json!({"in_flight": 3, "ops": 20, "errors": 0}));
        }
    }
}

#[test]
fn a_running_server_gives_each_client_fresh_memory() {
    let address = unique_address();
    let _server = Running::server(&mut verbline(&format!("serve --listen {address}")));
    for test in ["write", "read", "atomic", "atomic"] {
        let report = report(&mut verbline(&format!("bench {test} --calls 10 --connect {address}")));
        assert_has(&report, json!({"ops": 10, "errors": 0}));
    }
}

#[test]
fn flags_that_do_not_fit_are_explained() {
    for (flags, expected) in [
        ("read --size 10 --scatter 3", "must divide --size"),
        ("write --size 0 --scatter 0", "must divide --size"),
        ("read --size 256M --scatter 1", "raise --scatter"),
        ("write --size 256M --in-flight 17", "lower --in-flight"),
        ("atomic --size 4", "has 8 bytes"),
        ("atomic --adapter", "needs --transport rdma"),
    ] {
        assert_fails(&mut verbline(&format!("bench {flags}")), expected);
    }
}
