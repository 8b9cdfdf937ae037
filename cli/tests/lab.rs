//! The program over Soft-RoCE. Its addresses exist only in the lab's guest.

use std::{env, process::Command};

use libtest_mimic::{Arguments, Failed, Trial};
use serde_json::Value;

fn main() {
    let trial = Trial::test("bench_rpc_crosses_two_devices", bench_rpc_crosses_two_devices);
    libtest_mimic::run(&Arguments::from_args(), vec![trial.with_ignored_flag(!in_lab())]).exit();
}

fn in_lab() -> bool {
    env::var_os("VERBLINE_LAB").is_some()
}

fn bench_rpc_crosses_two_devices() -> Result<(), Failed> {
    assert!(in_lab(), "this runs only inside lab/vm");
    for (port, runtime, size) in [(7401, "pinned", "32"), (7402, "tokio", "100K")] {
        let output = Command::new(env!("CARGO_BIN_EXE_verbline"))
            .args("bench rpc --json --transport rdma --calls 100 --in-flight 4".split(' '))
            .args(["--listen", &format!("10.77.0.1:{port}"), "--source", "10.77.0.2"])
            .args(["--runtime", runtime, "--size", size])
            .output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout)?;
        assert_eq!(report["transport"], "rdma");
        assert_eq!((&report["ops"], &report["errors"]), (&100.into(), &0.into()));
        assert!(report["path"].as_str().unwrap().contains("rxe0b"), "{report}");
    }
    Ok(())
}
