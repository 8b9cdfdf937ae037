//! Uses a lane as an engine does, and checks each packet that arrives.

use std::time::Instant;

use verbline_core::transport::{Doorbell, Events, Fault, Lane, LinkId, LinkInfo, Ticket};

use crate::{
    lane::{NewLink, ShmLane},
    link::{Bell, Link},
    ring::{Memory, Reader, Writer},
    system::Socket,
};

const LINK: LinkId = 0;

/// What an engine does while it waits.
#[derive(Clone, Copy)]
pub(crate) enum Idle {
    /// Polls, with its link hot.
    Spin,
    /// Lets its link cool and goes on polling, so that only the bell can warm it.
    SpinCold,
    /// Arms its lane and sleeps, so that only the socket can wake it.
    Sleep,
}

pub(crate) struct Engine {
    lane: ShmLane,
    socket: Socket,
    outgoing: Memory,
    sent: u32,
    inbox: Inbox,
    idle: Idle,
}

struct Inbox {
    incoming: Memory,
    lengths: Vec<usize>,
    writable: bool,
}

/// Every word of it would pass for the header of an empty packet on the second lap.
fn packet(number: u32, len: usize) -> Vec<u8> {
    let mut words = vec![2; len / 4];
    words[0] = number;
    words.into_iter().flat_map(u32::to_ne_bytes).collect()
}

impl Events for Inbox {
    fn opened(&mut self, _: LinkId, _: Ticket, _: LinkInfo) {}

    fn packet(&mut self, _: LinkId, bytes: &[u8]) {
        assert!(!bytes.is_empty(), "old payload was taken for a header");
        self.incoming.note_read(bytes);
        assert_eq!(bytes, packet(self.lengths.len() as u32, bytes.len()));
        self.lengths.push(bytes.len());
    }

    fn writable(&mut self, _: LinkId) {
        self.writable = true;
    }

    fn closed(&mut self, _: LinkId, fault: Fault) {
        panic!("the link closed: {fault}");
    }
}

impl Engine {
    pub(crate) fn pair(idle: [Idle; 2]) -> [Self; 2] {
        let (rings, bells) = ([Memory::new(), Memory::new()], [Bell::new(), Bell::new()]);
        let sockets = Socket::pair();
        [0, 1].map(|own| {
            let (incoming, outgoing) = (rings[own].clone(), rings[1 - own].clone());
            let (reader, writer) = (Reader::new(incoming.clone()), Writer::new(outgoing.clone()));
            let link = Link::new(sockets[own].clone(), reader, writer, bells[1 - own].clone());
            let (now, (arrivals, new_links)) = (Instant::now(), crossbeam_channel::bounded(1));
            _ = arrivals.send(NewLink {
                link,
                ticket: Ticket::detached(0, now),
                peer: String::new(),
            });
            let mut lane = ShmLane::new(bells[own].clone(), new_links).unwrap();
            let mut inbox = Inbox { incoming, lengths: Vec::new(), writable: true };
            lane.maintain(now, &mut inbox);
            Self { lane, socket: sockets[own].clone(), outgoing, sent: 0, inbox, idle: idle[own] }
        })
    }

    pub(crate) fn send(&mut self, len: usize) {
        loop {
            if let Some(place) = self.lane.reserve(LINK, len) {
                place.copy_from_slice(&packet(self.sent, len));
                self.outgoing.note_write(place);
                self.sent += 1;
                return self.lane.commit(LINK, Doorbell::Now);
            }
            self.inbox.writable = false;
            self.wait_until(|inbox| inbox.writable);
        }
    }

    /// Waits until the packets that have ever arrived are of these lengths.
    pub(crate) fn expect(&mut self, lengths: &[usize]) {
        self.wait_until(|inbox| inbox.lengths.len() >= lengths.len());
        assert_eq!(self.inbox.lengths, lengths);
    }

    /// The next turn of an engine that stays awake, which owes its peer the fence it put off.
    pub(crate) fn poll(&mut self) {
        self.lane.poll(&mut self.inbox);
    }

    fn wait_until(&mut self, done: impl Fn(&Inbox) -> bool) {
        if let Idle::SpinCold = self.idle {
            self.lane.arm();
        }
        while !done(&self.inbox) {
            if matches!(self.idle, Idle::Sleep) && self.lane.arm() {
                self.socket.sleep();
                self.lane.maintain(Instant::now(), &mut self.inbox);
            }
            self.poll();
            if !done(&self.inbox) {
                loom::thread::yield_now();
            }
        }
    }
}
