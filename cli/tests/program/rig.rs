//! Starts the program and reads what it says.

use std::{
    io::{self, BufRead, BufReader},
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_verbline");

/// No argument may hold a space.
pub fn verbline(arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(arguments.split_whitespace());
    command
}

/// An address that no other test uses.
pub fn unique_address() -> String {
    format!("shm://verbline-cli-test-{:x}", fastrand::u64(..))
}

/// The standard output of a run that must succeed and say nothing else.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {complaints}");
    assert_eq!(complaints, "", "{command:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn report(command: &mut Command) -> Value {
    serde_json::from_str(&output(command.arg("--json"))).unwrap()
}

/// Asserts that the run fails without a panic or a report, and mentions `expected`.
pub fn assert_fails(command: &mut Command, expected: &str) {
    let output = command.output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {output:?}");
    assert!(complaints.contains(expected), "{command:?}: {complaints}");
    assert!(output.stdout.is_empty(), "{command:?}: {output:?}");
}

/// A process that ends with the test.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// Starts `verbline serve`, and returns it with the addresses that it announces.
    pub fn server(command: &mut Command) -> (Self, Vec<String>) {
        let mut server = Self::start(command);
        let mut line = String::new();
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let Some(list) = line.trim_end().strip_prefix("listening on ") else {
            panic!("{command:?}: {:?}", server.finish());
        };
        (server, list.split(", ").map(Into::into).collect())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// The status, output and complaints, once every process that shares the pipes has ended.
    pub fn finish(&mut self) -> (ExitStatus, String, String) {
        let output = io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        let complaints = io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        (self.0.wait().unwrap(), output, complaints)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
