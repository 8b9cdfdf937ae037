//! Nodes of one engine each, which run only when their descriptors or deadlines say so. A lost
//! wake-up therefore stalls the test.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline_core::transport::*;
use verbline_ib::{Options, Rdma};
use verbline_ib_model::{Config, Fabric, Process};
use verbline_seam_test::{Engine, Log, Record};

use crate::memory::adapter_of;

/// Of the smallest pool.
pub const RECEIVE_BUFFERS: usize = 18;
pub const DIAL_TIME: Duration = Duration::from_secs(2);
const PORT: u16 = 7400;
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

/// The numbered packets of one link.
#[derive(Default)]
struct Stream {
    /// How many the test wants sent in all.
    wanted: usize,
    sent: usize,
    /// How many of those that arrived have been checked.
    checked: usize,
}

/// Gives up on a half-open link sooner than the engine would.
struct Impatient<'a>(&'a mut Engine);

impl Host for Impatient<'_> {
    fn admit(&mut self, _hint: u32) -> Option<Ticket> {
        Some(Ticket::detached(0, self.0.now + DIAL_TIME * 2))
    }

    fn failed(&mut self, ticket: Ticket, fault: Fault) {
        self.0.failed(ticket, fault);
    }

    fn rouse(&mut self, lane: usize) {
        self.0.rouse(lane);
    }
}

pub struct Node {
    pub engine: Engine,
    pub transport: Rdma,
    pub address: SocketAddr,
    pub host: verbline_ib_model::Host,
    pub process: Process,
    /// As under SIGSTOP: the adapter goes on, and the node does not.
    pub stopped: bool,
    streams: BTreeMap<LinkId, Stream>,
    /// The deadline of each dial so far, and how many of the dials made a link.
    dials: (Vec<Instant>, usize),
    tokens: u64,
    due: Option<Instant>,
    /// The test has given it work.
    prodded: bool,
}

impl Node {
    pub fn log(&self) -> &Log {
        &self.engine.log
    }

    pub fn link(&self, link: LinkId) -> &Record {
        &self.engine.log.links[&link]
    }

    pub fn adapter(&self, link: LinkId) -> Arc<dyn Adapter> {
        adapter_of(&self.link(link).info)
    }

    pub fn sent(&self, link: LinkId) -> usize {
        self.streams[&link].sent
    }

    /// Whether all that it was given has completed, and has been sent where the link lives.
    pub fn is_done(&self) -> bool {
        let is_done =
            |(&id, it): (_, &Stream)| it.sent == it.wanted || self.link(id).closed.is_some();
        self.streams.iter().all(is_done) && self.log().completed.len() as u64 == self.tokens
    }

    /// Sends this many more packets, as fast as the lane takes them.
    pub fn send(&mut self, link: LinkId, packets: usize) {
        self.streams.entry(link).and_modify(|stream| stream.wanted += packets);
        self.send_wanted();
        self.prodded = true;
    }

    pub fn close(&mut self, link: LinkId, how: Close) {
        self.streams.remove(&link);
        self.engine.close(link, how);
    }

    pub fn open_window(&mut self, link: LinkId, view: View) -> Option<(WindowId, WindowKey)> {
        self.prodded = true;
        self.engine.lane.open_window(link, view)
    }

    /// Returns the token.
    pub fn close_window(&mut self, window: WindowId) -> u64 {
        self.start(|lane, token| lane.close_window(window, token))
    }

    /// Returns the token.
    pub fn submit(&mut self, link: LinkId, work: Work) -> u64 {
        self.start(|lane, token| lane.submit(link, token, work))
    }

    fn start(&mut self, call: impl FnOnce(&mut dyn Lane, u64)) -> u64 {
        (self.tokens, self.prodded) = (self.tokens + 1, true);
        call(&mut *self.engine.lane, self.tokens);
        self.engine.lane.flush();
        self.tokens
    }

    fn send_wanted(&mut self) {
        for (&id, stream) in &mut self.streams {
            while stream.sent < stream.wanted && !self.engine.log.links[&id].refused {
                let doorbell = if stream.sent % 11 == 10 { Doorbell::Now } else { Doorbell::Later };
                stream.sent += usize::from(self.engine.send(id, &packet(stream.sent), doorbell));
            }
        }
        self.engine.lane.flush();
    }

    /// Checks the new packets, and counts the new links that were dialled.
    fn check(&mut self) {
        let (deadlines, linked) = &mut self.dials;
        for (&id, link) in &self.engine.log.links {
            let stream = self.streams.entry(id).or_insert_with(|| {
                *linked += usize::from(link.info.peer.ends_with(&format!(":{PORT}")));
                Stream::default()
            });
            for (number, bytes) in link.packets.iter().enumerate().skip(stream.checked) {
                assert!(*bytes == packet(number), "packet {number} is wrong");
            }
            stream.checked = link.packets.len();
        }
        let ended = *linked + self.engine.failures.len();
        assert!(ended <= deadlines.len(), "a dial ended twice");
    }

    fn has_a_late_dial(&self, now: Instant) -> bool {
        let (deadlines, linked) = &self.dials;
        linked + self.engine.failures.len() < deadlines.partition_point(|&due| due < now)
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
        self.due = self.transport.poll(now, &mut Impatient(&mut self.engine));
        self.engine.maintain();
        self.check();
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
            let address = (Ipv4Addr::from_bits(0x0a00_0001 + index), PORT).into();
            let host = fabric.add_host(SocketAddr::ip(&address));
            let process = host.spawn();
            let options = Options { pool_bytes: Some(0), ..Options::default() };
            let mut transport = Rdma::with_api(process.api(), options).unwrap();
            let engine = Engine::new(&mut transport, fabric.now());
            transport.listen(&Target::Socket(address)).unwrap();
            let (stopped, streams, dials, tokens, due) = Default::default();
            Node {
                engine,
                transport,
                address,
                host,
                process,
                stopped,
                streams,
                dials,
                tokens,
                due,
                prodded: true,
            }
        };
        Self { nodes: (0..nodes).map(node).collect(), fabric }
    }

    pub fn dial(&mut self, from: usize, to: usize) {
        let (deadline, target) = (self.fabric.now() + DIAL_TIME, self.nodes[to].address);
        let Node { engine, transport, dials, .. } = &mut self.nodes[from];
        dials.0.push(deadline);
        let ticket = engine.tos.into_iter().fold(Ticket::detached(0, deadline), Ticket::with_tos);
        transport.dial(&Target::Socket(target), 0, ticket, engine);
    }

    /// Returns the new link's id at both ends.
    #[track_caller]
    pub fn connect(&mut self, from: usize, to: usize) -> (LinkId, LinkId) {
        let before = [from, to].map(|node| self.nodes[node].log().links.len());
        self.dial(from, to);
        self.run_until(|it| {
            [from, to].map(|node| it[node].log().links.len()) == before.map(|links| links + 1)
        });
        [from, to].map(|node| *self.nodes[node].log().opened.last().unwrap()).into()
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
            assert!(
                !running().any(|node| node.has_a_late_dial(now)),
                "a dial outlived its deadline"
            );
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
        let faults: Vec<_> = self.nodes.iter().filter_map(|it| it.engine.failures.last()).collect();
        assert!(finished, "it never happened; the last dials to fail: {faults:#?}");
        self.fabric.now() - start
    }

    /// Waits for what a node was given under `token`.
    #[track_caller]
    pub fn outcome(&mut self, node: usize, token: u64) -> Result<u64, Fault> {
        self.run_until(|nodes| nodes[node].log().completed.contains_key(&token));
        self.nodes[node].log().completed[&token].clone()
    }

    /// Moves packets both ways on a new link.
    #[track_caller]
    pub fn exchange(&mut self, from: usize, to: usize, packets: usize) -> (LinkId, LinkId) {
        let (out, into) = self.connect(from, to);
        self.nodes[from].send(out, packets);
        self.nodes[to].send(into, packets);
        self.run_until(|it| {
            it[from].link(out).packets.len() + it[to].link(into).packets.len() == 2 * packets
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
