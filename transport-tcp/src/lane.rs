//! One engine's TCP links.
//!
//! A few *hot* links are read in every poll, as a bare busy-polled socket would be. The rest wait in
//! an epoll set, which is checked once in a while, and are *due* for one visit when it names them.

use std::{
    collections::VecDeque,
    mem,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use arrayvec::ArrayVec;
use bytes::Bytes;
use crossbeam_channel::Receiver;
use slab::Slab;
use verbline_core::transport::{
    Close, Doorbell, Events, Fault, Lane, LinkId, LinkInfo, LinkKeys, Ticket,
};

use crate::{
    frame::MAX_PACKET,
    linger::Entrance,
    link::{Commons, Link},
    socket::Socket,
};

/// Each costs a system call in every poll. With more, asking epoll is cheaper.
const MAX_HOT: usize = 4;
/// A hot link cools after this many visits without traffic: a few hundred microseconds.
const VISITS_TO_COOL: u32 = 1024;
/// After this many visits with traffic, a hot link leaves the epoll set, whose upkeep delays every
/// arrival. An engine that sleeps between calls never pays for leaving and coming back.
const VISITS_TO_UNWATCH: u32 = 16;
/// The epoll set is checked after this much work. A poll counts 1, and [`work`] prices a visit.
const WORK_PER_CHECK: usize = 128;
/// Once a poll has moved this many bytes, it leaves the other links to the next.
const BYTES_PER_POLL: usize = 16 * MAX_PACKET;

/// A link on its way from the control thread to its lane.
pub(crate) struct NewLink {
    pub(crate) socket: Socket,
    pub(crate) ticket: Ticket,
    pub(crate) info: LinkInfo,
}

pub(crate) struct TcpLane {
    links: Slab<Link>,
    hot: ArrayVec<LinkId, MAX_HOT>,
    due: VecDeque<LinkId>,
    unflushed: Vec<LinkId>,
    /// Since the epoll set was checked.
    work: usize,
    /// For this many more polls the set is checked in each, since a busy link could not be hot.
    crowded: u32,
    /// Whether the last poll left hot links out, so that due links wait in this one.
    hot_first: bool,
    commons: Commons,
    arrivals: Receiver<NewLink>,
    lingering: Entrance,
}

impl TcpLane {
    pub(crate) fn new(arrivals: Receiver<NewLink>, lingering: Entrance) -> Result<Self, Fault> {
        let (links, hot, due, unflushed, work, crowded, hot_first) = Default::default();
        let commons = Commons::new()?;
        Ok(Self {
            links,
            hot,
            due,
            unflushed,
            work,
            crowded,
            hot_first,
            commons,
            arrivals,
            lingering,
        })
    }

    fn check_cold_links(&mut self) {
        self.work = 0;
        if self.links.len() == self.hot.len() {
            return;
        }
        for key in self.commons.watcher.ready(Duration::ZERO) {
            if !self.warm(key as LinkId) {
                self.make_due(key as LinkId);
            }
        }
    }

    /// Notes traffic on a link, and returns whether it is hot.
    #[inline]
    fn warm(&mut self, id: LinkId) -> bool {
        let standing = &mut self.links[id as usize].standing;
        standing.idle = 0;
        if !standing.hot {
            standing.hot = !standing.due && self.hot.try_push(id).is_ok();
            if !standing.hot {
                self.crowded = VISITS_TO_COOL;
            }
        }
        standing.hot
    }

    fn make_due(&mut self, id: LinkId) {
        if !mem::replace(&mut self.links[id as usize].standing.due, true) {
            self.due.push_back(id);
        }
    }

    /// Leaves a link that is not hot to the epoll set.
    fn rest(&mut self, id: LinkId) {
        let link = &mut self.links[id as usize];
        (link.standing.hot, link.standing.streak) = (false, 0);
        link.rest(id, &mut self.commons);
        if link.has_news() {
            self.make_due(id);
        }
    }

    #[inline]
    fn send(&mut self, id: LinkId) {
        self.links[id as usize].send(&self.commons);
        if !self.warm(id) {
            self.rest(id);
        }
    }

    #[inline]
    fn send_later(&mut self, id: LinkId) {
        if !mem::replace(&mut self.links[id as usize].standing.unflushed, true) {
            self.unflushed.push(id);
        }
    }

    #[inline]
    fn visit_hot_links(&mut self, mut budget: usize, events: &mut dyn Events) {
        let mut visited = 0;
        while let Some(&id) = self.hot.get(visited) {
            if budget == 0 {
                self.hot.rotate_left(visited);
                break;
            }
            let link = &mut self.links[id as usize];
            let moved = link.visit(id, &mut self.commons, events);
            self.work += work(moved);
            budget = budget.saturating_sub(moved);
            visited += 1;
            if moved > 0 {
                (link.standing.idle, link.standing.streak) =
                    (0, link.standing.streak.saturating_add(1));
                if link.standing.streak == VISITS_TO_UNWATCH {
                    link.socket.unwatch();
                }
            } else if link.standing.idle < VISITS_TO_COOL && !link.ended {
                link.standing.idle += 1;
            } else {
                visited -= 1;
                self.hot.remove(visited);
                self.rest(id);
            }
        }
    }

    /// Returns what is left of `budget`.
    fn visit_due_links(&mut self, mut budget: usize, events: &mut dyn Events) -> usize {
        for _ in 0..self.due.len() {
            let Some(id) = self.due.pop_front_if(|_| budget > 0) else { break };
            let link = &mut self.links[id as usize];
            link.standing.due = false;
            budget = budget.saturating_sub(link.visit(id, &mut self.commons, events));
            self.rest(id);
        }
        budget
    }
}

/// About what a visit that moved `bytes` costs, with what it sets off, in polls that do nothing.
fn work(bytes: usize) -> usize {
    if bytes == 0 { 4 } else { 32 + bytes / 512 }
}

impl Lane for TcpLane {
    fn poll(&mut self, events: &mut dyn Events) {
        self.work += 1;
        if (self.work >= WORK_PER_CHECK || self.crowded > 0) && self.due.is_empty() {
            self.crowded = self.crowded.saturating_sub(1);
            self.check_cold_links();
        }
        let mut budget = if self.commons.courteous { MAX_PACKET } else { BYTES_PER_POLL };
        if !mem::take(&mut self.hot_first) && !self.due.is_empty() {
            budget = self.visit_due_links(budget, events);
            self.hot_first = budget == 0;
        }
        self.visit_hot_links(budget, events);
    }

    fn reserve(&mut self, id: LinkId, len: usize) -> Option<&mut [u8]> {
        let link = &mut self.links[id as usize];
        link.make_room(len, &mut self.commons).then(|| link.packet(len))
    }

    fn commit(&mut self, id: LinkId, doorbell: Doorbell) {
        self.links[id as usize].commit();
        match doorbell {
            Doorbell::Now => self.send(id),
            Doorbell::Later => self.send_later(id),
        }
    }

    fn commit_shared(&mut self, id: LinkId, head: &[u8], body: Bytes) -> bool {
        let link = &mut self.links[id as usize];
        let has_room = link.make_room(head.len() + body.len(), &mut self.commons);
        if has_room {
            link.commit_shared(head, body);
            self.send_later(id);
        }
        has_room
    }

    fn flush(&mut self) {
        for index in 0..self.unflushed.len() {
            let id = self.unflushed[index];
            self.links[id as usize].standing.unflushed = false;
            self.send(id);
        }
        self.unflushed.clear();
    }

    fn arm(&mut self) -> bool {
        self.flush();
        self.hot.take().into_iter().for_each(|id| self.rest(id));
        self.crowded = 0;
        // A socket that is ready already would not make the descriptor readable anew.
        self.check_cold_links();
        self.hot.is_empty() && self.due.is_empty()
    }

    fn maintain(&mut self, _: Instant, events: &mut dyn Events) {
        while let Ok(NewLink { socket, ticket, info }) = self.arrivals.try_recv() {
            let id = self.links.insert(Link::new(socket)) as LinkId;
            self.rest(id);
            events.opened(id, ticket, info);
        }
        self.check_cold_links();
    }

    fn close(&mut self, id: LinkId, how: Close) {
        let mut link = self.links.remove(id as usize);
        self.hot.retain(|other| *other != id);
        self.due.retain(|&other| other != id);
        self.unflushed.retain(|&other| other != id);
        if how == Close::Drain {
            link.send(&self.commons);
        }
        match (link.into_remains(&mut self.commons), how) {
            ((socket, Some(outbox)), Close::Drain) => self.lingering.send(socket, outbox),
            ((socket, _), _) => socket.reset(),
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.commons.watcher.fd()
    }

    fn polls_the_kernel(&self) -> bool {
        true
    }

    fn set_courteous(&mut self, courteous: bool) {
        self.commons.courteous = courteous;
    }

    fn encrypt(&mut self, id: LinkId, keys: &LinkKeys) {
        self.links[id as usize].encrypt(keys);
    }
}
