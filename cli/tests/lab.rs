//! The program over Soft-RoCE. Its addresses exist only in the lab's guest.

use std::{env, process::Command};

use libtest_mimic::{Arguments, Failed, Trial};
use serde_json::Value;

fn main() {
    let trial = Trial::test("bench_crosses_two_devices", bench_crosses_two_devices);
    libtest_mimic::run(&Arguments::from_args(), vec![trial.with_ignored_flag(!in_lab())]).exit();
}

fn in_lab() -> bool {
    env::var_os("VERBLINE_LAB").is_some()
}

fn bench_crosses_two_devices() -> Result<(), Failed> {
    assert!(in_lab(), "this runs only inside lab/vm");
    let tests = [
        "rpc --runtime pinned --size 32",
        "rpc --runtime tokio --size 100K",
        "write --size 64K --scatter 4K",
        "atomic --adapter",
        "grant --size 4K",
    ];
    for (port, test) in (7401..).zip(tests) {
        let output = Command::new(env!("CARGO_BIN_EXE_verbline"))
            .args(format!("bench {test} --json --transport rdma").split(' '))
            .args(["--listen", &format!("10.77.0.1:{port}"), "--source", "10.77.0.2"])
            .args(["--calls", "100", "--in-flight", "4"])
            .output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout)?;
        assert_eq!(report["transport"], "rdma");
        assert_eq!((&report["ops"], &report["errors"]), (&100.into(), &0.into()));
        assert!(report["path"].as_str().unwrap().contains("rxe0b"), "{report}");
    }
    Ok(())
}
