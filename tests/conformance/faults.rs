//! Peers and links that fail.

use std::{cell::Cell, time::Duration};

use futures::{FutureExt, future::join_all};
use rustix::process::{Pid, WaitOptions, waitpid};
use verbline::{Builder, ErrorKind};

use crate::support::{
    SHORT_PEER_TIMEOUT, expect_error, pattern,
    probe::{ProbeClient, ProbeServer, Prober},
    process::ServerProcess,
    rig::{Rig, Side},
    tamper::{self, Mode, Tamperer},
    until,
};

fn impatient(node: Builder) -> Builder {
    node.peer_timeout(SHORT_PEER_TIMEOUT)
}

/// Lets `fault` strike while a call is in its handler, and returns that call's result.
async fn in_mid_call(client: &ProbeClient, fault: impl FnOnce()) -> Result<u64, verbline::Error> {
    let strike = async {
        client.arrivals(1).await.unwrap();
        fault();
    };
    tokio::join!(client.wait_at_gate(7, Vec::new()), strike).0
}

pub async fn shutting_down_fails_the_calls_at_both_ends(rig: &Rig) {
    let (server, client) = rig.pair().await;
    let result = in_mid_call(&client, || server.node.shutdown()).await;
    assert!(expect_error(result, ErrorKind::PeerLost, "its node shut down").may_have_run());
    server.prober.until_waiting(0).await;

    let (server, node) = (rig.server(|node| node).await, rig.node(Side::Client, |node| node).await);
    let client = ProbeClient::new(node.connect(&server.address).await.unwrap());
    let result = in_mid_call(&client, || node.shutdown()).await;
    assert!(expect_error(result, ErrorKind::Closed, "shut down").may_have_run());
    assert!(!expect_error(client.echo(Vec::new()).await, ErrorKind::Closed, "").may_have_run());
    expect_error(node.connect(&server.address).await, ErrorKind::Closed, "shut down");
    server.prober.until_waiting(0).await;
}

pub async fn a_client_follows_a_restarted_server(rig: &Rig) {
    let (server, client) = rig.pair().await;
    assert!(in_mid_call(&client, || server.node.shutdown()).await.is_err());
    let refused = client.record(1, Vec::new()).await;
    assert!(!expect_error(refused, ErrorKind::Unreachable, &server.address).may_have_run());
    let _restarted = rig.server_at(&server.address, |node| node).await;
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 1);
}

pub async fn a_client_that_sends_garbage_harms_no_other(rig: &Rig) {
    let (server, bystander) = rig.pair().await;
    let rogue = Tamperer::start(rig, Side::Client, Mode::Honest);
    let connection = rogue.node.connect("server", vec![tamper::parse(&server.address)]).await;
    let client = ProbeClient::new(connection.unwrap());
    for byte in [0, 1, 2, 0xff] {
        assert_eq!(client.divide(6, 3).await.unwrap(), 2);
        rogue.set(Mode::Garbage(byte));
        let result = client.echo(vec![0; 100]).await;
        // The garbage may have been a heartbeat, and then the call met a new handshake.
        assert!(result.unwrap_err().to_string().contains("protocol"));
        rogue.set(Mode::Honest);
        assert_eq!(bystander.divide(6, 2).await.unwrap(), 3);
    }
}

pub async fn a_server_that_sends_garbage_fails_its_calls(rig: &Rig) {
    let rogue = Tamperer::start(rig, Side::Server, Mode::Honest);
    rogue.node.serve(ProbeServer::new(Prober::default())).unwrap();
    let address = rogue.node.listen(tamper::parse(&rig.new_address())).await.unwrap().to_string();
    let client = rig.connect(&address, |node| node).await.unwrap();
    let result = in_mid_call(&client, || rogue.set(Mode::Garbage(1))).await;
    assert!(expect_error(result, ErrorKind::Protocol, &address).may_have_run());
}

pub async fn a_silent_client_is_forgotten(rig: &Rig) {
    let server = rig.server(impatient).await;
    let fading = Tamperer::start(rig, Side::Client, Mode::Honest);
    let connection = fading.node.connect("server", vec![tamper::parse(&server.address)]).await;
    let result =
        in_mid_call(&ProbeClient::new(connection.unwrap()), || fading.set(Mode::Mute)).await;
    expect_error(result, ErrorKind::PeerLost, "heard nothing");
    server.prober.until_waiting(0).await;
    until("the link is closed", || server.node.stats() == verbline::Stats::default()).await;
}

pub async fn a_long_handler_is_not_taken_for_dead(rig: &Rig) {
    let server = rig.server(impatient).await;
    let client = rig.connect(&server.address, impatient).await.unwrap();
    let connect_meanwhile = async {
        until("the call has arrived", || server.node.stats().calls_served > 0).await;
        rig.connect(&server.address, impatient).await.unwrap()
    };
    let (blocked, other) =
        tokio::join!(client.block_thread(SHORT_PEER_TIMEOUT * 3 / 2), connect_meanwhile);
    blocked.unwrap();
    assert_eq!(other.divide(6, 3).await.unwrap(), 2);
}

pub async fn killing_the_queue_pair_loses_and_repeats_nothing(rig: &Rig) {
    const CALLERS: u64 = 32;
    const CALLS: u64 = 50;
    let server = rig.server(|node| node.engines(2)).await;
    let node = rig.node(Side::Client, |node| node).await;
    // The session under test is then not on the server's first engine.
    let _first = node.connect(&server.address).await.unwrap();
    let client = ProbeClient::new(node.connect(&server.address).await.unwrap());
    let done = Cell::new(0);
    let caller = async |caller: u64| {
        for number in caller * CALLS..(caller + 1) * CALLS {
            let padding = pattern(if caller < 2 { 30_000 } else { number as usize % 500 }, number);
            assert_eq!(client.record(number, padding).await.unwrap(), 1, "call {number} ran twice");
            if done.replace(done.get() + 1) % 150 == 100 {
                client.as_ref().break_link();
            }
        }
    };
    let traffic = async {
        join_all((0..CALLERS).map(caller)).await;
        server.prober.permits.add_permits(1);
    };
    let (held_throughout, ()) = tokio::join!(client.wait_at_gate(7, Vec::new()), traffic);
    assert_eq!(held_throughout.unwrap(), 7);
    assert_eq!(server.prober.recorded.lock().unwrap().len() as u64, CALLERS * CALLS);
    assert_eq!(node.stats().links_replaced, CALLERS * CALLS / 150);
}

pub async fn a_killed_server_fails_its_calls_and_frees_its_address(rig: &Rig) {
    let mut server = ServerProcess::start(&rig.new_address());
    let client = rig.connect(&server.address, |node| node).await.unwrap();
    let result = in_mid_call(&client, || server.kill()).await;
    assert!(expect_error(result, ErrorKind::PeerLost, "died").may_have_run());
    let _restarted = ServerProcess::start(&server.address);
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 1);
}

pub async fn a_stopped_server_fails_its_calls_and_harms_no_other(rig: &Rig) {
    let (stopped, healthy) =
        (ServerProcess::start(&rig.new_address()), rig.server(|node| node).await);
    let node = rig
        .node(Side::Client, |node| impatient(node).connect_timeout(Duration::from_secs(2)))
        .await;
    let client = ProbeClient::new(node.connect(&stopped.address).await.unwrap());
    let bystander = ProbeClient::new(node.connect(&healthy.address).await.unwrap());
    assert_eq!(client.divide(6, 3).await.unwrap(), 2);

    stopped.stop();
    // More than the link holds, so that the sender is blocked when it gives up.
    let stuck = join_all((0..4).map(|_| client.echo(vec![0; 1 << 20])));
    let (stuck, echoed) = tokio::join!(stuck, bystander.echo(pattern(1 << 18, 1)));
    assert!(echoed.unwrap() == pattern(1 << 18, 1));
    for result in stuck {
        assert!(expect_error(result.map(drop), ErrorKind::PeerLost, "stopped").may_have_run());
    }
    expect_error(node.connect(&stopped.address).await, ErrorKind::Unreachable, "");

    stopped.resume();
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 1);
}

#[allow(unsafe_code)]
pub async fn a_forked_child_cannot_disturb_its_parent(rig: &Rig) {
    let server = ServerProcess::start(&rig.new_address());
    let node = rig.node(Side::Client, |node| node).await;
    let client = ProbeClient::new(node.connect(&server.address).await.unwrap());
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 1);
    let mut in_flight = client.wait_at_gate(7, Vec::new());
    assert!((&mut in_flight).now_or_never().is_none());

    // SAFETY: the child uses only verbline and the allocator, which glibc keeps usable, and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = client.record(1, Vec::new()).now_or_never();
        let refused = matches!(refused, Some(Err(error)) if error.kind() == ErrorKind::Forked);
        drop(in_flight);
        node.shutdown();
        drop((client, node));
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!refused)) };
    }
    let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    assert_eq!(client.record(1, pattern(100_000, 1)).await.unwrap(), 2);
    assert!(in_flight.now_or_never().is_none());
    assert_eq!(node.stats().links_replaced, 0);
}
