//! How the processes end, and what they leave.

use std::{
    fs,
    os::fd::OwnedFd,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use serde_json::Value;
use tempfile::TempDir;

use crate::rig::{Running, assert_fails, unique_address, verbline};

/// Only bounds a test that is failing.
const PATIENCE: Duration = Duration::from_secs(60);

/// A long `bench rpc` that is making calls to its own second process.
struct Benchmark {
    client: Running,
    server: OwnedFd,
    server_pid: i32,
    address: String,
    /// Its working, home and temporary folder.
    folder: TempDir,
}

impl Benchmark {
    fn start(runtime: &str) -> Self {
        let (address, folder) = (unique_address(), tempfile::tempdir().unwrap());
        let flags = format!("--in-flight 16 --duration 600 --runtime {runtime} --listen {address}");
        let mut command = verbline(&format!("bench rpc --json {flags}"));
        command.current_dir(&folder).env("TMPDIR", folder.path()).env("HOME", folder.path());
        let client = Running::start(&mut command);

        let children = format!("/proc/{0}/task/{0}/children", client.0.id());
        let server_pid = eventually(|| fs::read_to_string(&children).ok()?.trim().parse().ok());
        let server = pidfd_open(Pid::from_raw(server_pid).unwrap(), PidfdFlags::empty()).unwrap();
        // Far more than starting takes, so only calls can have used it.
        eventually(|| (cpu_ticks(server_pid) > 30).then_some(()));
        Self { client, server, server_pid, address, folder }
    }
}

impl Drop for Benchmark {
    fn drop(&mut self) {
        _ = pidfd_send_signal(&self.server, Signal::KILL);
    }
}

fn eventually<T>(mut observe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(observed) = observe() {
            return observed;
        }
        assert!(began.elapsed() < PATIENCE, "it never happened");
        thread::yield_now();
    }
}

/// The hundredths of a second that a process has run in user mode.
fn cpu_ticks(pid: i32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(11).unwrap().parse().unwrap()
}

fn ends(process: &OwnedFd) -> bool {
    let limit = Timespec::try_from(PATIENCE).unwrap();
    poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&limit)).unwrap() == 1
}

#[test]
fn serve_ends_cleanly_on_either_signal() {
    for (signal, runtime) in [(Signal::INT, "pinned"), (Signal::TERM, "tokio")] {
        let flags = format!("serve --runtime {runtime} --listen {}", unique_address());
        let (mut server, _) = Running::server(&mut verbline(&flags));
        server.signal(signal);
        let (status, _, complaints) = server.finish();
        assert!(status.success() && complaints.is_empty(), "{status}: {complaints}");
    }
}

#[test]
fn a_killed_server_ends_the_run_with_a_report_of_errors() {
    for runtime in ["pinned", "tokio"] {
        let mut benchmark = Benchmark::start(runtime);
        let client = pidfd_open(Pid::from_child(&benchmark.client.0), PidfdFlags::empty()).unwrap();
        pidfd_send_signal(&benchmark.server, Signal::KILL).unwrap();
        assert!(ends(&client));
        let (status, output, complaints) = benchmark.client.finish();
        assert_eq!(status.code(), Some(1), "{complaints}");
        assert!(complaints.contains(&benchmark.address), "{complaints}");
        let report: Value = serde_json::from_str(&output).unwrap();
        assert!(report["errors"].as_u64().unwrap() > 0, "{report}");
    }
}

#[test]
fn a_killed_benchmark_leaves_no_process_file_or_address() {
    let benchmark = Benchmark::start("pinned");
    // Even a server that cannot notice anything must go.
    pidfd_send_signal(&benchmark.server, Signal::STOP).unwrap();
    benchmark.client.signal(Signal::KILL);
    assert!(ends(&benchmark.server));
    assert_eq!(fs::read_dir(&benchmark.folder).unwrap().count(), 0);
    Running::server(&mut verbline(&format!("serve --listen {}", benchmark.address)));
}

#[test]
fn the_second_process_has_a_key_that_others_cannot_read() {
    let benchmark = Benchmark::start("pinned");
    let stranger = format!("bench rpc --calls 1 --connect {}", benchmark.address);
    assert_fails(&mut verbline(&stranger), "key");
    let arguments = fs::read(format!("/proc/{}/cmdline", benchmark.server_pid)).unwrap();
    assert!(!arguments.windows(64).any(|text| text.iter().all(u8::is_ascii_hexdigit)));
}
