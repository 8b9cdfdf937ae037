//! Drives the transport through its seam, as core does, with nodes that need not listen.
#![allow(dead_code, unused_imports, reason = "each test program uses a part")]

mod memory;
mod trials;

use std::{
    net::SocketAddr,
    process::Command,
    time::{Duration, Instant},
};

pub use memory::*;
use rustix::event::{PollFd, PollFlags, poll};
pub use trials::{Test, in_lab, run, run_in_lab};
use verbline_core::transport::*;
use verbline_ib::{Options, Rdma};
pub use verbline_seam_test::{Engine, Record};

/// Only ever reached by a failing test.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// Asks for a pool of 18 receive buffers and 6 send buffers.
pub const SMALLEST_POOL: Option<usize> = Some(0);

/// The lane is dropped before the transport.
pub struct Node {
    pub engine: Engine,
    pub transport: Rdma,
}

impl Node {
    pub fn new(sources: &[&str], pool_bytes: Option<usize>) -> Self {
        let sources = sources.iter().map(|source| source.parse().unwrap()).collect();
        Self::on(Rdma::new(Options { sources, pool_bytes }).unwrap())
    }

    pub fn on(mut transport: Rdma) -> Self {
        Self { engine: Engine::new(&mut transport, Instant::now()), transport }
    }

    /// A node at the far end of whichever rail it dials.
    pub fn client() -> Self {
        Self::new(&["10.77.0.2", "10.77.1.2"], None)
    }

    pub fn server(address: &str, pool_bytes: Option<usize>) -> (Self, SocketAddr) {
        let mut node = Self::new(&[], pool_bytes);
        let address = node.listen(address).unwrap();
        (node, address)
    }

    pub fn listen(&mut self, address: &str) -> Result<SocketAddr, Fault> {
        match self.transport.listen(&Target::Socket(address.parse().unwrap()))? {
            Target::Socket(address) => Ok(address),
            other => panic!("listening on {other}"),
        }
    }

    pub fn dial(&mut self, address: SocketAddr, hint: u32, within: Duration) {
        let ticket = Ticket::detached(0, Instant::now() + within);
        self.transport.dial(&Target::Socket(address), hint, ticket, &mut self.engine);
    }

    pub fn link(&self, link: LinkId) -> &Record {
        &self.engine.log.links[&link]
    }

    pub fn info(&self, link: LinkId) -> &LinkInfo {
        &self.link(link).info
    }

    #[track_caller]
    pub fn await_closed(&mut self, link: LinkId) -> Fault {
        run_until([self], |[node]| node.link(link).closed.is_some());
        self.link(link).closed.clone().unwrap()
    }

    /// Does what is due, and returns when to come back.
    pub fn turn(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.engine.now = now;
        let due = self.transport.poll(now, &mut self.engine);
        self.engine.maintain();
        if self.engine.lane.arm() { due } else { Some(now) }
    }
}

/// Runs the nodes until `done`. In between it sleeps on their descriptors, so that a lost wake-up
/// fails the test.
#[track_caller]
pub fn run_until<const N: usize>(
    mut nodes: [&mut Node; N],
    mut done: impl FnMut(&mut [&mut Node; N]) -> bool,
) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let due = nodes.iter_mut().filter_map(|node| node.turn()).fold(deadline, Instant::min);
        if done(&mut nodes) {
            return;
        }
        let fds = nodes.iter().flat_map(|node| [node.transport.fd(), node.engine.lane.fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let wait = due.saturating_duration_since(Instant::now());
        _ = poll(&mut fds, Some(&wait.try_into().unwrap()));
        assert!(Instant::now() < deadline, "timed out");
    }
}

/// Returns the link's ids at the client and at the server.
pub fn try_connect(
    client: &mut Node,
    server: &mut Node,
    address: SocketAddr,
) -> Result<(LinkId, LinkId), Fault> {
    client.engine.log.opened.clear();
    server.engine.log.opened.clear();
    client.dial(address, 0, PATIENCE / 2);
    run_until([client, server], |nodes| {
        !nodes[0].engine.failures.is_empty()
            || nodes.iter().all(|node| !node.engine.log.opened.is_empty())
    });
    match client.engine.failures.pop() {
        Some(fault) => Err(fault),
        None => Ok((client.engine.log.opened[0], server.engine.log.opened[0])),
    }
}

#[track_caller]
pub fn connect(client: &mut Node, server: &mut Node, address: SocketAddr) -> (LinkId, LinkId) {
    try_connect(client, server, address).unwrap()
}

/// Two nodes on different devices, and the link between them.
pub struct Pair {
    pub client: Node,
    pub server: Node,
    pub address: SocketAddr,
    pub at_client: LinkId,
    pub at_server: LinkId,
}

impl Pair {
    pub fn new(address: &str, server_pool_bytes: Option<usize>) -> Self {
        Self::between(Node::client(), Node::server(address, server_pool_bytes))
    }

    pub fn between(mut client: Node, (mut server, address): (Node, SocketAddr)) -> Self {
        let (at_client, at_server) = connect(&mut client, &mut server, address);
        Self { client, server, address, at_client, at_server }
    }

    #[track_caller]
    pub fn reconnect(&mut self) {
        (self.at_client, self.at_server) =
            connect(&mut self.client, &mut self.server, self.address);
    }

    #[track_caller]
    pub fn exchange(&mut self) {
        exchange((&mut self.client, self.at_client), (&mut self.server, self.at_server));
    }
}

/// Differs from its neighbours in a stream at every byte.
pub fn packet(number: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (number * 7 + at + at / 251) as u8).collect()
}

/// Sends the packets, waiting for `writable` after each refusal, and checks what arrives.
#[track_caller]
pub fn transfer(from: (&mut Node, LinkId), to: (&mut Node, LinkId), packets: &[Vec<u8>]) {
    let ((sender, out), (receiver, into)) = (from, to);
    let mut sent = 0;
    run_until([sender, receiver], |[sender, receiver]| {
        assert!(sender.link(out).closed.is_none(), "{:?}", sender.link(out).closed);
        while sent < packets.len() && !sender.link(out).refused {
            let doorbell = if sent % 11 == 0 { Doorbell::Now } else { Doorbell::Later };
            sent += usize::from(sender.engine.send(out, &packets[sent], doorbell));
        }
        sender.engine.lane.flush();
        receiver.link(into).packets.len() >= packets.len()
    });
    let arrived = std::mem::take(&mut receiver.engine.log.links.get_mut(&into).unwrap().packets);
    assert!(arrived == packets, "the packets changed on the way");
}

/// Sends packets each way, of sizes around the inline limit and the MTU.
#[track_caller]
pub fn exchange(one: (&mut Node, LinkId), other: (&mut Node, LinkId)) {
    let sizes = [1, 8, 57, 220, 221, 1024, 1025, MIN_PACKET];
    let packets: Vec<_> = sizes.iter().enumerate().map(|(n, &len)| packet(n, len)).collect();
    transfer((one.0, one.1), (other.0, other.1), &packets);
    transfer(other, one, &packets);
}

/// Runs a command of the lab's guest, and returns its output.
#[track_caller]
pub fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-c", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fault(fault: &Fault, kind: FaultKind, phrases: &[&str]) {
    let says_all = phrases.iter().all(|phrase| fault.message.contains(phrase));
    assert!(fault.kind == kind && says_all, "{fault:?}");
}
