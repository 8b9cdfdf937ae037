//! What a lane has reported, checked against the seam's promises.

use std::collections::BTreeMap;

use verbline_core::transport::{Events, Fault, LinkId, LinkInfo, Ticket};

/// The events of one link.
pub struct Record {
    /// What it was opened with.
    pub info: LinkInfo,
    /// The packets that have arrived.
    pub packets: Vec<Vec<u8>>,
    /// Whether it has refused a packet, and has not been reported writable since.
    pub refused: bool,
    /// Why it ended.
    pub closed: Option<Fault>,
}

/// The events of one lane. One that is out of order panics.
#[derive(Default)]
pub struct Log {
    /// The links that are open, or ended but not closed.
    pub links: BTreeMap<LinkId, Record>,
    /// The links in the order in which they opened.
    pub opened: Vec<LinkId>,
    /// The outcomes of one-sided work, by token.
    pub completed: BTreeMap<u64, Result<u64, Fault>>,
}

impl Log {
    fn live(&mut self, link: LinkId) -> &mut Record {
        let record = self.links.get_mut(&link).expect("an event before `opened` or after `close`");
        assert!(record.closed.is_none(), "an event after `closed`");
        record
    }
}

impl Events for Log {
    fn opened(&mut self, link: LinkId, _: Ticket, info: LinkInfo) {
        let record = Record { info, packets: Vec::new(), refused: false, closed: None };
        assert!(self.links.insert(link, record).is_none(), "an id was reused before `close`");
        self.opened.push(link);
    }

    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        let record = self.live(link);
        assert!(bytes.len() <= record.info.max_packet, "a packet of {} bytes", bytes.len());
        record.packets.push(bytes.to_vec());
    }

    fn writable(&mut self, link: LinkId) {
        self.live(link).refused = false;
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        self.live(link).closed = Some(fault);
    }

    fn completed(&mut self, token: u64, outcome: Result<u64, Fault>) {
        assert!(self.completed.insert(token, outcome).is_none(), "token {token} completed twice");
    }
}
