//! Nodes of one engine each, which run only when their descriptors or deadlines say so. A lost
//! wake-up therefore stalls the test.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline_core::transport::*;
use verbline_ib::{Options, Rdma};
use verbline_ib_model::{Config, Fabric, Process};

use crate::memory::adapter_of;

/// Of the smallest pool.
pub const RECEIVE_BUFFERS: usize = 18;
pub const DIAL_TIME: Duration = Duration::from_secs(2);
/// How long a node may stay awake, with a removed device's descriptors readable, say.
const SPIN_LIMIT: Duration = Duration::from_millis(2);
/// Around the inline limits and the MTU.
const LENGTHS: [usize; 9] = [1, 32, 60, 61, 220, 221, 4096, 4097, MIN_PACKET];

/// The packet with this number on any link.
fn packet(number: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(number as u64);
    let mut bytes = vec![0; LENGTHS[rng.usize(..LENGTHS.len())]];
    rng.fill(&mut bytes);
    bytes
}

#[derive(Default)]
pub struct Link {
    /// How many packets the test wants sent in all.
    pub wanted: usize,
    pub sent: usize,
    pub received: usize,
    pub closed: Option<Fault>,
    pub info: Option<LinkInfo>,
    refused: bool,
}

/// Checks each event against the seam's promises.
#[derive(Default)]
pub struct Log {
    pub links: BTreeMap<LinkId, Link>,
    pub newest: LinkId,
    /// The deadlines of the dials that have not ended, which tell them apart.
    pub dials: BTreeSet<Instant>,
    pub failed_dials: Vec<Fault>,
    /// By token. `None` while it is under way.
    pub outcomes: Vec<Option<Result<u64, Fault>>>,
}

impl Log {
    fn live(&mut self, link: LinkId) -> &mut Link {
        let link = self.links.get_mut(&link).expect("an event before `opened` or after `close`");
        assert!(link.closed.is_none(), "an event after `closed`");
        link
    }
}

impl Events for Log {
    fn opened(&mut self, link: LinkId, ticket: Ticket, info: LinkInfo) {
        let record = Link { info: Some(info), ..Link::default() };
        assert!(self.links.insert(link, record).is_none(), "an id in use");
        self.dials.remove(&ticket.deadline());
        self.newest = link;
    }

    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        let link = self.live(link);
        assert!(bytes == packet(link.received), "packet {} is wrong", link.received);
        link.received += 1;
    }

    fn writable(&mut self, link: LinkId) {
        self.live(link).refused = false;
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        self.live(link).closed = Some(fault);
    }

    fn completed(&mut self, token: u64, outcome: Result<u64, Fault>) {
        assert!(self.outcomes[token as usize].replace(outcome).is_none(), "a second completion");
    }
}

struct Engine {
    lane: Box<dyn Lane>,
    log: Log,
    now: Instant,
}

impl Host for Engine {
    fn admit(&mut self, _hint: u32) -> Option<Ticket> {
        Some(Ticket::detached(0, self.now + DIAL_TIME * 2))
    }

    fn failed(&mut self, ticket: Ticket, fault: Fault) {
        assert!(self.log.dials.remove(&ticket.deadline()), "a dial ended twice");
        self.log.failed_dials.push(fault);
    }

    fn rouse(&mut self, _lane: usize) {
        self.lane.maintain(self.now, &mut self.log);
    }
}

pub struct Node {
    engine: Engine,
    pub transport: Rdma,
    pub address: SocketAddr,
    pub host: verbline_ib_model::Host,
    pub process: Process,
    /// As under SIGSTOP: the adapter goes on, and the node does not.
    pub stopped: bool,
    /// What its dials ask for.
    pub tos: u8,
    due: Option<Instant>,
    /// The test has given it work.
    prodded: bool,
}

impl Node {
    pub fn log(&self) -> &Log {
        &self.engine.log
    }

    pub fn link(&self, link: LinkId) -> &Link {
        &self.engine.log.links[&link]
    }

    /// Sends this many more packets, as fast as the lane takes them.
    pub fn send(&mut self, link: LinkId, packets: usize) {
        self.engine.log.links.entry(link).and_modify(|link| link.wanted += packets);
        self.send_wanted();
        self.prodded = true;
    }

    pub fn close(&mut self, link: LinkId, how: Close) {
        self.engine.log.links.remove(&link);
        self.engine.lane.close(link, how);
    }

    /// Takes completions with no system call.
    pub fn poll(&mut self) {
        self.engine.lane.poll(&mut self.engine.log);
    }

    pub fn adapter(&self, link: LinkId) -> Arc<dyn Adapter> {
        adapter_of(self.link(link).info.as_ref().unwrap())
    }

    pub fn open_window(&mut self, link: LinkId, view: View) -> Option<(WindowId, WindowKey)> {
        self.prodded = true;
        self.engine.lane.open_window(link, view)
    }

    /// Returns the token.
    pub fn close_window(&mut self, window: WindowId) -> usize {
        self.start(|lane, token| lane.close_window(window, token))
    }

    /// Returns the token.
    pub fn submit(&mut self, link: LinkId, work: Work) -> usize {
        self.start(|lane, token| lane.submit(link, token, work))
    }

    fn start(&mut self, call: impl FnOnce(&mut dyn Lane, u64)) -> usize {
        let Engine { lane, log, .. } = &mut self.engine;
        call(&mut **lane, log.outcomes.len() as u64);
        lane.flush();
        log.outcomes.push(None);
        self.prodded = true;
        log.outcomes.len() - 1
    }

    fn send_wanted(&mut self) {
        let Engine { lane, log, .. } = &mut self.engine;
        for (&id, link) in log.links.iter_mut().filter(|(_, link)| link.closed.is_none()) {
            while link.sent < link.wanted && !link.refused {
                let bytes = packet(link.sent);
                match lane.reserve(id, bytes.len()) {
                    Some(place) => place.copy_from_slice(&bytes),
                    None => link.refused = true,
                }
                if !link.refused {
                    link.sent += 1;
                    lane.commit(
                        id,
                        if link.sent % 11 == 0 { Doorbell::Now } else { Doorbell::Later },
                    );
                }
            }
        }
        lane.flush();
    }

    /// Works if there is a reason to, and returns whether there was.
    fn turn(&mut self, now: Instant) -> bool {
        let mut fds = [self.transport.fd(), self.engine.lane.fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let woken = poll(&mut fds, Some(&Timespec::default())).unwrap() > 0;
        if self.stopped || !(woken || self.prodded || self.due.is_some_and(|due| due <= now)) {
            return false;
        }
        self.engine.now = now;
        self.due = self.transport.poll(now, &mut self.engine);
        self.engine.rouse(0);
        self.send_wanted();
        self.prodded = !self.engine.lane.arm();
        true
    }
}

/// Dropping it drops the nodes as they are, and checks that they return every verbs object.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub fabric: Fabric,
}

impl Cluster {
    /// Nodes with the smallest pools, each listening on its own host.
    pub fn new(seed: u64, config: Config, nodes: u32) -> Self {
        let fabric = Fabric::simulated(seed, config);
        let node = |index: u32| {
            let address = (Ipv4Addr::from_bits(0x0a00_0001 + index), 7400).into();
            let host = fabric.add_host(SocketAddr::ip(&address));
            let process = host.spawn();
            let options = Options { pool_bytes: Some(0), ..Options::default() };
            let mut transport = Rdma::with_api(process.api(), options).unwrap();
            let lane = transport.add_lane().unwrap();
            transport.listen(&Target::Socket(address)).unwrap();
            let engine = Engine { lane, log: Log::default(), now: fabric.now() };
            let (stopped, due, prodded) = (false, None, true);
            Node { engine, transport, address, host, process, stopped, tos: 0, due, prodded }
        };
        Self { nodes: (0..nodes).map(node).collect(), fabric }
    }

    pub fn dial(&mut self, from: usize, to: usize) {
        let mut deadline = self.fabric.now() + DIAL_TIME;
        let target = Target::Socket(self.nodes[to].address);
        let Node { engine, transport, tos, .. } = &mut self.nodes[from];
        while !engine.log.dials.insert(deadline) {
            deadline -= Duration::from_nanos(1);
        }
        transport.dial(&target, 0, Ticket::detached(0, deadline).with_tos(*tos), engine);
    }

    /// Returns the new link's id at both ends.
    #[track_caller]
    pub fn connect(&mut self, from: usize, to: usize) -> (LinkId, LinkId) {
        let before = [from, to].map(|node| self.nodes[node].log().links.len());
        self.dial(from, to);
        self.run_until(|it| {
            [from, to].map(|node| it[node].log().links.len()) == before.map(|links| links + 1)
        });
        (self.nodes[from].log().newest, self.nodes[to].log().newest)
    }

    /// Runs for at most `limit`, and returns whether `done` ended the run.
    fn run(&mut self, limit: Duration, done: impl Fn(&[Node]) -> bool) -> bool {
        let (end, mut awake_since) = (self.fabric.now() + limit, None);
        loop {
            let now = self.fabric.now();
            let mut turn_all =
                || self.nodes.iter_mut().map(|it| it.turn(now)).filter(|&it| it).count();
            let asleep = (0..20).any(|_| turn_all() == 0);
            if asleep {
                awake_since = None;
            } else {
                assert!(now - *awake_since.get_or_insert(now) < SPIN_LIMIT, "a node never sleeps");
            }
            let running = || self.nodes.iter().filter(|node| !node.stopped);
            let late = running().any(|node| node.log().dials.first().is_some_and(|&due| due < now));
            assert!(!late, "a dial outlived its deadline");
            if done(&self.nodes) || now == end {
                return done(&self.nodes);
            }
            let due = running().filter_map(|node| node.due).chain(self.fabric.next_event());
            let due = due.chain((!asleep).then(|| now + Duration::from_millis(1)));
            self.fabric.advance_to(due.fold(end, Instant::min));
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run(time, |_| false);
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn run_until(&mut self, done: impl Fn(&[Node]) -> bool) -> Duration {
        let start = self.fabric.now();
        let finished = self.run(Duration::from_secs(10), done);
        let faults: Vec<_> =
            self.nodes.iter().filter_map(|it| it.log().failed_dials.last()).collect();
        assert!(finished, "it never happened; the last dials to fail: {faults:#?}");
        self.fabric.now() - start
    }

    /// Waits for what a node was given under `token`.
    #[track_caller]
    pub fn outcome(&mut self, node: usize, token: usize) -> Result<u64, Fault> {
        self.run_until(|nodes| nodes[node].log().outcomes[token].is_some());
        self.nodes[node].log().outcomes[token].clone().unwrap()
    }

    /// Moves packets both ways on a new link.
    #[track_caller]
    pub fn exchange(&mut self, from: usize, to: usize, packets: usize) -> (LinkId, LinkId) {
        let (out, into) = self.connect(from, to);
        self.nodes[from].send(out, packets);
        self.nodes[to].send(into, packets);
        self.run_until(|it| {
            it[from].link(out).received + it[to].link(into).received == 2 * packets
        });
        (out, into)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.fabric.make_immediate();
        self.nodes.clear();
        let audit = self.fabric.audit();
        assert!(audit.is_empty() || std::thread::panicking(), "{audit:?}");
    }
}
