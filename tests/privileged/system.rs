//! Gives each test a network of its own, so that no address that it uses means anything outside.

use std::{io, process::Command, sync::Once, thread};

use tokio::runtime::{self, Handle, Runtime};

use crate::support::rig::in_lab;

/// An address of this host that has no RDMA.
pub const MANAGEMENT: &str = "10.78.0.1";

pub fn can_isolate() -> bool {
    let mut probe = Command::new("unshare");
    probe.args(["--net", "--pid", "--fork", "--mount-proc", "ip", "link", "set", "lo", "up"]);
    probe.output().is_ok_and(|output| output.status.success())
}

/// Runs before a test, on its thread. The lab's guest is a private network already.
pub fn prepare() {
    static GUEST: Once = Once::new();
    if in_lab() {
        return GUEST.call_once(|| {
            run_now("ip link add management up type dummy");
            run_now(&format!("ip address add {MANAGEMENT}/24 dev management"));
        });
    }
    enter_namespaces();
    // The model's server has the second too.
    for ip in [MANAGEMENT, "10.77.0.1"] {
        run_now(&format!("ip address add {ip}/32 dev lo"));
    }
}

/// Moves this thread, and all that it starts from now on, to an empty network and private mounts.
#[allow(unsafe_code)]
fn enter_namespaces() {
    // SAFETY: the table of descriptors stays shared, so no descriptor changes its meaning.
    let result = unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS) };
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
    run_now("mount --make-rprivate /");
    run_now("ip link set lo up");
}

fn run_now(command: &str) -> String {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a command, and returns what it printed.
pub async fn run(command: &str) -> String {
    let command = command.to_owned();
    tokio::task::spawn_blocking(move || run_now(&command)).await.unwrap()
}

/// Spoils what the client's end of the guest's first rail sends, until it is dropped. A test that
/// fails thus leaves the rail whole for the next.
#[must_use]
pub struct RailFault(());

impl RailFault {
    pub async fn lose(percent: u8) -> Self {
        run(&format!("tc qdisc add dev eth0b root netem loss {percent}%")).await;
        Self(())
    }

    /// Loses the IP packets whose length has the bit of 1,024 set, as a full RoCE packet's does.
    pub async fn lose_long_packets() -> Self {
        run("tc qdisc add dev eth0b root handle 1: prio bands 4").await;
        let fault = Self(());
        run("tc qdisc add dev eth0b parent 1:4 netem loss 100%").await;
        let long = "u32 match u16 0x400 0x400 at 2";
        run(&format!("tc filter add dev eth0b parent 1: protocol ip {long} flowid 1:4")).await;
        fault
    }
}

impl Drop for RailFault {
    fn drop(&mut self) {
        run_now("tc qdisc del dev eth0b root");
    }
}

/// Another network namespace, at the far end of a veth pair.
pub struct FarHost(Option<Runtime>);

impl FarHost {
    pub const V4: &str = "10.79.0.2";
    pub const V6: &str = "fd00:79::2";

    pub fn new() -> Self {
        let attach = |device: &str, end: u8| {
            run_now(&format!("ip link set {device} up"));
            run_now(&format!("ip address add 10.79.0.{end}/24 dev {device}"));
            run_now(&format!("ip address add fd00:79::{end}/64 dev {device} nodad"));
        };
        let near = rustix::thread::gettid().as_raw_nonzero();
        let far = thread::spawn(move || {
            enter_namespaces();
            run_now(&format!("ip link add name far type veth peer name near netns {near}"));
            attach("far", 2);
            runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
        });
        let far = Self(Some(far.join().unwrap()));
        attach("near", 1);
        far
    }

    /// Its tasks, and the threads that they start, are on that host.
    pub fn runtime(&self) -> &Handle {
        self.0.as_ref().unwrap().handle()
    }
}

impl Drop for FarHost {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
