//! Links in memory. A test can hold either end of one itself.

use std::{
    collections::{BTreeMap, VecDeque},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, mpsc},
    time::Instant,
};

use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;
use verbline_core::transport::*;

/// The packets that can be on their way in one direction.
const CAPACITY: usize = 16;
/// A driver that polls this often without sleeping is taken to hang.
const MOST_POLLS_AWAKE: u32 = 100_000;

type Queue<T> = Arc<Mutex<VecDeque<T>>>;

/// Dropping it closes the link.
pub struct End {
    incoming: Queue<Vec<u8>>,
    outgoing: Queue<Vec<u8>>,
}

impl End {
    pub fn send(&self, packet: Vec<u8>) {
        self.outgoing.lock().unwrap().push_back(packet);
    }

    pub fn receive(&self) -> Option<Vec<u8>> {
        self.incoming.lock().unwrap().pop_front()
    }

    pub fn is_full(&self) -> bool {
        self.outgoing.lock().unwrap().len() >= CAPACITY
    }

    pub fn is_closed(&self) -> bool {
        Arc::strong_count(&self.incoming) == 1
    }
}

/// The links that wait to be accepted, by the name that was dialled.
#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<BTreeMap<String, VecDeque<End>>>>);

impl Network {
    pub fn dial(&self, name: &str) -> End {
        let near = End { incoming: Queue::default(), outgoing: Queue::default() };
        let far = End { incoming: near.outgoing.clone(), outgoing: near.incoming.clone() };
        self.0.lock().unwrap().entry(name.into()).or_default().push_back(far);
        near
    }

    pub fn accept(&self, name: &str) -> Option<End> {
        self.0.lock().unwrap().get_mut(name)?.pop_front()
    }

    /// A transport for a node of one engine, which answers to `name`. If it `shares_buffers`, its
    /// sessions have credits and replay.
    pub fn transport(&self, name: &'static str, shares_buffers: bool) -> Box<dyn Transport> {
        let budget = shares_buffers.then(|| Arc::new(ReceiveBudget::new(64)));
        let (network, lane) = (self.clone(), mpsc::channel().0);
        Box::new(InMemory { network, name, budget, lane, silent: silent() })
    }
}

/// The test gives every thread its turn unasked.
fn silent() -> OwnedFd {
    eventfd(0, EventfdFlags::CLOEXEC).unwrap()
}

struct InMemory {
    network: Network,
    name: &'static str,
    budget: Option<Arc<ReceiveBudget>>,
    lane: mpsc::Sender<(End, Ticket, LinkInfo)>,
    silent: OwnedFd,
}

impl InMemory {
    fn hand_over(&self, end: End, ticket: Ticket, host: &mut dyn Host) {
        let (peer, path, budget) = ("a peer".into(), "memory".into(), self.budget.clone());
        let info = LinkInfo { budget, ..LinkInfo::new(peer, path, MIN_PACKET, 1024) };
        self.lane.send((end, ticket, info)).unwrap();
        host.rouse(0);
    }
}

impl Transport for InMemory {
    fn scheme(&self) -> &'static str {
        "memory"
    }

    fn add_lane(&mut self) -> Result<Box<dyn Lane>, Fault> {
        let arrivals;
        (self.lane, arrivals) = mpsc::channel();
        let (links, reserved, polls_awake) = Default::default();
        Ok(Box::new(MemoryLane { links, arrivals, reserved, polls_awake, silent: silent() }))
    }

    fn listen(&mut self, target: &Target) -> Result<Target, Fault> {
        Ok(target.clone())
    }

    fn dial(&mut self, target: &Target, _: u32, ticket: Ticket, host: &mut dyn Host) {
        self.hand_over(self.network.dial(&target.to_string()), ticket, host);
    }

    fn poll(&mut self, _: Instant, host: &mut dyn Host) -> Option<Instant> {
        while let Some(end) = self.network.accept(self.name) {
            if let Some(ticket) = host.admit(0) {
                self.hand_over(end, ticket, host);
            }
        }
        None
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.silent.as_fd()
    }
}

struct Link {
    end: End,
    refused: bool,
    ended: bool,
}

struct MemoryLane {
    links: Slab<Link>,
    arrivals: mpsc::Receiver<(End, Ticket, LinkInfo)>,
    reserved: Vec<u8>,
    polls_awake: u32,
    silent: OwnedFd,
}

impl Lane for MemoryLane {
    fn poll(&mut self, events: &mut dyn Events) {
        self.polls_awake += 1;
        assert!(self.polls_awake < MOST_POLLS_AWAKE, "the driver never sleeps");
        for (id, link) in self.links.iter_mut().filter(|(_, link)| !link.ended) {
            while let Some(packet) = link.end.receive() {
                events.packet(id as LinkId, &packet);
            }
            if link.end.is_closed() {
                link.ended = true;
                events.closed(id as LinkId, Fault::new(FaultKind::Lost, "the peer left"));
            } else if link.refused && !link.end.is_full() {
                link.refused = false;
                events.writable(id as LinkId);
            }
        }
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Option<&mut [u8]> {
        assert!((1..=MIN_PACKET).contains(&len), "a packet of {len} bytes");
        let link = &mut self.links[link as usize];
        link.refused = link.ended || link.end.is_full();
        self.reserved = vec![0; len];
        (!link.refused).then_some(&mut self.reserved)
    }

    fn commit(&mut self, link: LinkId, _: Doorbell) {
        self.links[link as usize].end.send(std::mem::take(&mut self.reserved));
    }

    fn flush(&mut self) {}

    fn arm(&mut self) -> bool {
        true
    }

    fn maintain(&mut self, _: Instant, events: &mut dyn Events) {
        self.polls_awake = 0;
        for (end, ticket, info) in self.arrivals.try_iter() {
            let id = self.links.insert(Link { end, refused: false, ended: false });
            events.opened(id as LinkId, ticket, info);
        }
    }

    fn close(&mut self, link: LinkId, _: Close) {
        self.links.remove(link as usize);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.silent.as_fd()
    }
}
