//! A transport with one lane, driven by hand through the seam.

use std::{
    collections::BTreeMap,
    process,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use verbline_core::transport::*;
use verbline_shm::SharedMemory;

#[derive(Default)]
pub struct Link {
    /// The first byte and the length of each packet.
    pub received: Vec<(u8, usize)>,
    pub writable: bool,
    pub closed: Option<Fault>,
}

#[derive(Default)]
pub struct Log {
    pub links: BTreeMap<LinkId, Link>,
    pub newest: Option<LinkId>,
    pub refusals: Vec<Fault>,
    max_packet: usize,
}

impl Log {
    fn live(&mut self, link: LinkId) -> &mut Link {
        let link = self.links.get_mut(&link).expect("an event before `opened` or after `close`");
        assert!(link.closed.is_none(), "an event after `closed`");
        link
    }
}

impl Events for Log {
    fn opened(&mut self, link: LinkId, _: Ticket, info: LinkInfo) {
        assert!(self.links.insert(link, Link::default()).is_none(), "an id in use");
        (self.newest, self.max_packet) = (Some(link), info.max_packet);
    }

    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        assert!(bytes.len() <= self.max_packet);
        // A packet that reached beyond the mapping would fault here.
        std::hint::black_box(bytes.last().copied());
        self.live(link).received.push((bytes.first().copied().unwrap_or(0), bytes.len()));
    }

    fn writable(&mut self, link: LinkId) {
        self.live(link).writable = true;
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        self.live(link).closed = Some(fault);
    }
}

pub struct Engine {
    pub lane: Box<dyn Lane>,
    pub log: Log,
}

fn ticket() -> Ticket {
    Ticket::detached(0, Instant::now() + Duration::from_secs(3600))
}

impl Host for Engine {
    fn admit(&mut self, _: u32) -> Option<Ticket> {
        Some(ticket())
    }

    fn failed(&mut self, _: Ticket, fault: Fault) {
        self.log.refusals.push(fault);
    }

    fn rouse(&mut self, _: usize) {
        self.maintain();
    }
}

impl Engine {
    pub fn poll(&mut self) {
        self.lane.poll(&mut self.log);
    }

    pub fn maintain(&mut self) {
        self.lane.maintain(Instant::now(), &mut self.log);
    }

    /// Returns whether the lane took the packet.
    pub fn send(&mut self, link: LinkId, (byte, len): (u8, usize)) -> bool {
        let Some(place) = self.lane.reserve(link, len) else { return false };
        place.fill(byte);
        self.lane.commit(link, Doorbell::Now);
        true
    }
}

pub struct Node {
    pub engine: Engine,
    pub name: String,
    transport: SharedMemory,
}

impl Node {
    /// It listens under a name of its own.
    pub fn new() -> Self {
        static NODES: AtomicU32 = AtomicU32::new(0);
        let (number, salt) = (NODES.fetch_add(1, Relaxed), fastrand::u64(..));
        let name = format!("links-test-{}-{number}-{salt:x}", process::id());
        let mut transport = SharedMemory::new().unwrap();
        let lane = transport.add_lane().unwrap();
        transport.listen(&Target::Name(name.clone())).unwrap();
        Self { engine: Engine { lane, log: Log::default() }, name, transport }
    }

    /// Accepts a peer, or takes its offer.
    pub fn control(&mut self) {
        self.transport.poll(Instant::now(), &mut self.engine);
    }

    /// Returns the new link's id here and at the `server`.
    pub fn connect(&mut self, server: &mut Self) -> (LinkId, LinkId) {
        self.transport.dial(&Target::Name(server.name.clone()), 0, ticket(), &mut self.engine);
        server.control();
        server.control();
        self.control();
        let [near, far] = [self, server].map(|node| node.engine.log.newest.take().unwrap());
        (near, far)
    }
}
