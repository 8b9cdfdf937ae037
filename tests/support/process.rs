//! A server in a process of its own, which is this test program started again.

use std::{
    env,
    io::{self, BufRead, BufReader},
    process::{self, Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::{
    SHORT_PEER_TIMEOUT,
    rig::{Drive, Medium, Rig},
};

const LISTEN: &str = "VERBLINE_TEST_LISTEN";

pub struct ServerProcess {
    child: Child,
    pub address: String,
}

/// Serves until standard input closes and exits, if that is what this process was started for.
pub fn serve_if_asked() {
    let Ok(address) = env::var(LISTEN) else { return };
    let medium = if address.starts_with("rdma") { Medium::SoftRoce } else { Medium::Shm };
    let rig = Rig::new(medium, Drive::Workers);
    let runtime = rig.runtime();
    let server =
        runtime.block_on(rig.server_at(&address, |node| node.peer_timeout(SHORT_PEER_TIMEOUT)));
    println!("{}", server.address);
    io::stdin().lines().for_each(drop);
    process::exit(0);
}

impl ServerProcess {
    pub fn start(address: &str) -> Self {
        Self::start_with(address, Command::new(env::current_exe().unwrap()))
    }

    /// `command` must end in running this program.
    pub fn start_with(address: &str, mut command: Command) -> Self {
        let command = command.env(LISTEN, address).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let address = lines.next().expect("the server did not start").unwrap();
        Self { child, address }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    /// As `kill -9`.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        self.kill();
    }
}
