//! Servers of another user, or in a container.

use std::{env, fs, process::Command};

use verbline::ErrorKind;

use crate::support::{expect_error, pattern, process::ServerProcess, rig::Rig};

const CONTAINER: [&str; 6] =
    ["--mount", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"];

pub async fn a_container_with_a_tiny_dev_shm_works_and_stays_clean(rig: &mut Rig) {
    let mut command = Command::new("unshare");
    let script = r#"mount -t tmpfs -o size=4k tiny /dev/shm && exec "$0""#;
    command.args(CONTAINER).args(["sh", "-c", script]).arg(env::current_exe().unwrap());
    let server = ServerProcess::start_with(&rig.new_address(), command);
    let client = rig.connect(&server.address, |node| node).await.unwrap();
    assert!(client.echo(pattern(4 << 20, 1)).await.unwrap() == pattern(4 << 20, 1));
    let its_dev_shm = format!("/proc/{}/root/dev/shm", server.pid().as_raw_nonzero());
    assert_eq!(fs::read_dir(its_dev_shm).unwrap().count(), 0);
}

pub async fn another_user_is_reached_only_over_tcp(rig: &mut Rig) {
    // That user may not be able to reach the build directory.
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("server");
    let status = Command::new("install").arg(env::current_exe().unwrap()).arg(&program).status();
    assert!(status.unwrap().success());
    fs::set_permissions(&folder, fs::metadata(&program).unwrap().permissions()).unwrap();

    let mut command = Command::new("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).arg(program);
    let server = ServerProcess::start_with("127.0.0.1:0", command);
    let forced = rig.connect(&format!("shm://{}", server.address), |node| node).await;
    expect_error(forced, ErrorKind::Refused, "user 65534");
    let client = rig.connect(&server.address, |node| node).await.unwrap();
    let (transport, reason) = (client.as_ref().transport(), client.as_ref().reason());
    assert!(transport == "tcp" && reason.contains("user 65534"), "{transport}: {reason}");
    assert_eq!(client.divide(6, 3).await.unwrap(), 2);
}
