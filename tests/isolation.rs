//! Shared memory between users and containers. These need root, and show as ignored without it.

mod support;

use std::{env, fs, process::Command};

use libtest_mimic::{Arguments, Trial};
use support::{
    expect_error, pattern,
    process::ServerProcess,
    rig::{Drive, Medium, Rig},
};
use verbline::ErrorKind;

const CONTAINER: [&str; 6] =
    ["--mount", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"];

async fn a_container_with_a_tiny_dev_shm_works_and_stays_clean(rig: &mut Rig) {
    let mut command = Command::new("unshare");
    let script = r#"mount -t tmpfs -o size=4k tiny /dev/shm && exec "$0""#;
    command.args(CONTAINER).args(["sh", "-c", script]).arg(env::current_exe().unwrap());
    let server = ServerProcess::start_with(&rig.new_address(), command);
    let client = rig.connect(&server.address, |node| node).await.unwrap();
    assert!(client.echo(pattern(4 << 20, 1)).await.unwrap() == pattern(4 << 20, 1));
    let its_dev_shm = format!("/proc/{}/root/dev/shm", server.pid().as_raw_nonzero());
    assert_eq!(fs::read_dir(its_dev_shm).unwrap().count(), 0);
}

async fn another_user_is_refused(rig: &mut Rig) {
    // That user may not be able to reach the build directory.
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("server");
    let status = Command::new("install").arg(env::current_exe().unwrap()).arg(&program).status();
    assert!(status.unwrap().success());
    fs::set_permissions(&folder, fs::metadata(&program).unwrap().permissions()).unwrap();

    let mut command = Command::new("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).arg(program);
    let server = ServerProcess::start_with(&rig.new_address(), command);
    expect_error(rig.connect(&server.address, |node| node).await, ErrorKind::Refused, "user 65534");
}

fn main() {
    support::process::serve_if_asked();
    let can_isolate = Command::new("unshare").args(CONTAINER).arg("true").output();
    let can_isolate = can_isolate.is_ok_and(|output| output.status.success());
    let trials = [
        Rig::trial(
            "tiny_dev_shm",
            Medium::Shm,
            Drive::Workers,
            a_container_with_a_tiny_dev_shm_works_and_stays_clean,
        ),
        Rig::trial("another_user", Medium::Shm, Drive::Workers, another_user_is_refused),
    ];
    let trials = trials.map(|trial: Trial| trial.with_ignored_flag(!can_isolate));
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}
