//! All of a node of one lane but its transport.

use std::time::Instant;

use bytes::Bytes;
use verbline_core::transport::{Close, Doorbell, Fault, Host, Lane, LinkId, Ticket, Transport};

use crate::{Log, PATIENCE};

/// A lane with its log, and the host of its transport.
pub struct Engine {
    /// The lane under test.
    pub lane: Box<dyn Lane>,
    /// What the lane has reported.
    pub log: Log,
    /// The time that the lane is told, and that tickets count from.
    pub now: Instant,
    /// The hints of the links that asked to be admitted.
    pub hints: Vec<u32>,
    /// Why tickets came back without a link.
    pub failures: Vec<Fault>,
    /// Whether it admits nobody.
    pub busy: bool,
    /// The type of service on its tickets.
    pub tos: Option<u8>,
}

impl Engine {
    /// Makes the first lane of `transport`.
    pub fn new(transport: &mut dyn Transport, now: Instant) -> Self {
        let (log, hints, failures, busy, tos) = Default::default();
        Self { lane: transport.add_lane().unwrap(), log, now, hints, failures, busy, tos }
    }

    /// A ticket for this lane that lasts [`PATIENCE`].
    pub fn ticket(&self) -> Ticket {
        let ticket = Ticket::detached(0, self.now + PATIENCE);
        self.tos.into_iter().fold(ticket, Ticket::with_tos)
    }

    /// Polls the lane once.
    pub fn poll(&mut self) {
        self.lane.poll(&mut self.log);
    }

    /// Maintains the lane once.
    pub fn maintain(&mut self) {
        self.lane.maintain(self.now, &mut self.log);
    }

    /// Returns whether the lane took the packet.
    pub fn send(&mut self, link: LinkId, packet: &[u8], doorbell: Doorbell) -> bool {
        let taken = self.lane.reserve(link, packet.len()).map(|room| room.copy_from_slice(packet));
        taken.inspect(|()| self.lane.commit(link, doorbell));
        self.note(link, taken.is_some())
    }

    /// Returns whether the lane took the packet, all but the first `head` bytes of which it may keep.
    pub fn send_shared(&mut self, link: LinkId, packet: &[u8], head: usize) -> bool {
        let (head, body) = packet.split_at(head);
        let taken = self.lane.commit_shared(link, head, Bytes::copy_from_slice(body));
        self.note(link, taken)
    }

    /// Closes a link, after which any event of it panics.
    pub fn close(&mut self, link: LinkId, how: Close) {
        self.log.links.remove(&link);
        self.lane.close(link, how);
    }

    fn note(&mut self, link: LinkId, taken: bool) -> bool {
        let record = self.log.links.get_mut(&link).expect("an open link");
        assert!(!taken || record.closed.is_none(), "a link took a packet after `closed`");
        record.refused |= !taken;
        taken
    }
}

impl Host for Engine {
    fn admit(&mut self, hint: u32) -> Option<Ticket> {
        self.hints.push(hint);
        (!self.busy).then(|| self.ticket())
    }

    fn failed(&mut self, _: Ticket, fault: Fault) {
        self.failures.push(fault);
    }

    fn rouse(&mut self, _: usize) {
        self.maintain();
    }
}
