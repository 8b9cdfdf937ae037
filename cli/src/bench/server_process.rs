//! The second process of a benchmark that was given no server.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use verbline::ClusterKey;

use crate::{host, serve::READY};

/// How long the server has to end by itself, which lets a profiler around it write its results.
const GRACE: Duration = Duration::from_secs(2);

/// A `verbline serve` that ends when this is dropped, or when the thread that started it dies.
pub struct ServerProcess {
    /// The first of its addresses.
    pub address: String,
    /// What it admits, unless the user gave a key file.
    pub throw_away_key: Option<ClusterKey>,
    process: Child,
}

impl ServerProcess {
    /// Returns once the server listens.
    pub fn start(host: &host::Options, core: usize, addresses: &[String]) -> Result<Self> {
        let mut command = Command::new(env::current_exe().context("cannot find this program")?);
        command.args(["serve", "--child"]);
        match host.workers {
            Some(workers) => command.arg(format!("--workers={workers}")),
            None => {
                command.args([format!("--runtime={}", host.runtime), format!("--cores={core}")])
            }
        };
        command.args(addresses.iter().map(|address| format!("--listen={address}")));
        command.args(host.busy_poll.then_some("--busy-poll"));
        command.args(host.encrypt.then_some("--encrypt"));
        command.args(host.classes.then_some("--classes"));
        if let Some(file) = &host.config {
            command.arg("--config").arg(file);
        }
        if let Some(file) = &host.key_file {
            command.arg("--key-file").arg(file);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let process = command.spawn().context("cannot start the server process")?;

        let mut server = Self { address: String::new(), throw_away_key: None, process };
        if host.key_file.is_none() {
            server.throw_away_key = Some(server.send_new_key()?);
        }
        server.address = server.read_address()?;
        Ok(server)
    }

    /// Through a pipe, since other users can read a command line and a file could be left behind.
    fn send_new_key(&mut self) -> Result<ClusterKey> {
        let key = ClusterKey::generate()?;
        let mut input = self.process.stdin.take().expect("it is piped");
        input
            .write_all(key.reveal().as_bytes())
            .context("cannot send the server process its key")?;
        Ok(key)
    }

    fn read_address(&mut self) -> Result<String> {
        let mut line = String::new();
        BufReader::new(self.process.stdout.take().expect("it is piped")).read_line(&mut line)?;
        let first = line.trim_end().strip_prefix(READY).and_then(|list| list.split(", ").next());
        first.map(Into::into).context("the server process ended before it listened")
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
        let deadline = Instant::now() + GRACE;
        while matches!(self.process.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
