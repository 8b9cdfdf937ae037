//! What the suites share: a service to probe, and rigs that run it on each transport and driver.
#![allow(dead_code, reason = "each suite uses a part")]

pub mod flow;
pub mod logs;
pub mod probe;
pub mod process;
pub mod relay;
pub mod rig;
pub mod tamper;
pub mod witness;

use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

use verbline::{Error, ErrorKind, Node};

/// Longer than anything should take, even on an emulated CPU. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(100);
/// The shortest that a node allows.
pub const SHORT_PEER_TIMEOUT: Duration = Duration::from_secs(1);

/// Waits for a state that nothing announces.
pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE / 2, "gave up waiting until {what}");
        tokio::task::yield_now().await;
        std::thread::yield_now();
    }
}

/// Waits until the nodes hold no call and no stream.
pub async fn until_idle<const N: usize>(nodes: [&Node; N]) {
    let held = |node: &Node| {
        let stats = node.stats();
        stats.calls_made + stats.calls_served + stats.streams
    };
    until("every call and stream is freed", || nodes.map(held) == [0; N]).await;
}

/// Checks the kind of an error and a part of its text, and returns it.
#[track_caller]
pub fn expect_error(result: Result<impl Debug, Error>, kind: ErrorKind, text: &str) -> Error {
    let error = result.expect_err("this should fail");
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    error
}

/// Bytes that differ with their position and with `seed`.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
