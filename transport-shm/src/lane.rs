//! One engine's shared-memory links.
//!
//! Only *hot* links are polled. A link that has gone cold asks its peer to wake it, which the peer
//! does by sending a byte on the link's socket and then setting the lane's bell. A sleeping engine
//! notices the first, and a spinning one the second.

use std::{
    mem,
    os::fd::{BorrowedFd, OwnedFd},
    sync::atomic::Ordering::{Acquire, Relaxed},
    time::Instant,
};

use crossbeam_channel::Receiver;
use slab::Slab;
use verbline_core::transport::{
    Close, Doorbell, Events, Fault, FaultKind, Lane, LinkId, LinkInfo, Reach, Ticket,
};

use crate::{
    link::{Bell, Link},
    ring::MAX_PACKET,
    system::Sockets,
};

/// About 32 small messages: enough to spread the cost of a transfer between cores, and few enough
/// that both ends work at once.
const BURST: usize = 1600;
/// Packets taken from one link in one poll, unless the lane is courteous.
const BATCH: usize = 8;
/// This many links stay hot while the engine is awake, however idle. Each adds 1 ns to a poll.
const ALWAYS_HOT: usize = 4;
/// A link cools after this many visits, summed over the hot links, without traffic: some 100 us.
const VISITS_PER_COOLING: usize = 32 * 1024;

/// A link on its way from the control thread to its lane.
pub(crate) struct NewLink {
    pub(crate) link: Link,
    pub(crate) ticket: Ticket,
    pub(crate) peer: String,
}

pub(crate) struct ShmLane {
    links: Slab<Link>,
    hot: Vec<LinkId>,
    visits: usize,
    batch: usize,
    bell: Bell,
    sockets: Sockets,
    arrivals: Receiver<NewLink>,
}

impl ShmLane {
    pub(crate) fn new(bell: Bell, arrivals: Receiver<NewLink>) -> Result<Self, Fault> {
        let sockets = Sockets::new()?;
        Ok(Self {
            links: Slab::new(),
            hot: Vec::new(),
            visits: 0,
            batch: BATCH,
            bell,
            sockets,
            arrivals,
        })
    }

    /// Warms the links whose peers have woken them or gone.
    #[cold]
    fn check_sockets(&mut self) {
        // Pairs with the release store in `wake_peer`, which follows the byte.
        self.bell.word(0).swap(0, Acquire);
        let more = self.sockets.visit_readable(|id| {
            let link = &mut self.links[id as usize];
            if !link.socket.take_message() {
                self.sockets.unwatch(&link.socket);
                let fault =
                    Fault::new(FaultKind::Lost, "the peer's process died or dropped the link");
                link.ending = Some(Box::new(fault));
            }
            link.warm(id, &mut self.hot);
        });
        if more {
            self.bell.word(0).store(1, Relaxed);
        }
    }

    #[cold]
    fn cool_unused(&mut self) {
        self.visits = 0;
        self.hot.retain(|&id| {
            let link = &mut self.links[id as usize];
            mem::take(&mut link.used) || !link.try_cool()
        });
    }

    fn adopt(&mut self, NewLink { mut link, ticket, peer }: NewLink, events: &mut dyn Events) {
        let entry = self.links.vacant_entry();
        let id = entry.key() as LinkId;
        link.ending = self.sockets.watch(&link.socket, id).err().map(Box::new);
        entry.insert(link).warm(id, &mut self.hot);
        let path = "shared memory".into();
        let info =
            LinkInfo { reach: Reach::Mapping, ..LinkInfo::new(peer, path, MAX_PACKET, BURST) };
        events.opened(id, ticket, info);
    }
}

impl Lane for ShmLane {
    fn poll(&mut self, events: &mut dyn Events) {
        if self.bell.word(0).load(Relaxed) != 0 {
            self.check_sockets();
        }
        for &id in &self.hot {
            let link = &mut self.links[id as usize];
            if !link.ended {
                link.poll(id, self.batch, events);
            }
        }
        if self.hot.len() > ALWAYS_HOT {
            self.visits += self.hot.len();
            if self.visits >= VISITS_PER_COOLING {
                self.cool_unused();
            }
        }
    }

    fn reserve(&mut self, id: LinkId, len: usize) -> Option<&mut [u8]> {
        let link = &mut self.links[id as usize];
        if link.ended {
            return None;
        }
        link.warm(id, &mut self.hot);
        link.reserve(len)
    }

    fn commit(&mut self, id: LinkId, _: Doorbell) {
        self.links[id as usize].commit();
    }

    fn flush(&mut self) {}

    fn arm(&mut self) -> bool {
        self.hot.retain(|&id| !self.links[id as usize].try_cool());
        // The bell also stands for sockets that the last check had no room for, and which will
        // not make the descriptor readable anew.
        self.hot.is_empty() && self.bell.word(0).load(Relaxed) == 0
    }

    fn maintain(&mut self, _: Instant, events: &mut dyn Events) {
        while let Ok(new) = self.arrivals.try_recv() {
            self.adopt(new, events);
        }
        if !self.links.is_empty() {
            self.check_sockets();
        }
    }

    /// What was committed stays readable in the peer's own mapping, so there is nothing to drain.
    fn close(&mut self, id: LinkId, _: Close) {
        let link = self.links.remove(id as usize);
        if link.hot {
            self.hot.retain(|&hot| hot != id);
        }
        // A forked child may hold the socket too, so closing it would do neither.
        self.sockets.unwatch(&link.socket);
        link.close();
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.sockets.fd()
    }

    fn set_courteous(&mut self, courteous: bool) {
        self.batch = if courteous { 1 } else { BATCH };
    }

    fn send_file(&mut self, id: LinkId, name: u64, file: BorrowedFd<'_>) -> bool {
        self.links[id as usize].socket.send_file(name, file)
    }

    fn take_file(&mut self, id: LinkId, name: u64) -> Option<OwnedFd> {
        let link = &mut self.links[id as usize];
        // The search may consume the byte that would have done this.
        link.warm(id, &mut self.hot);
        link.socket.take_file(name)
    }
}
