//! One engine's shared-memory links.
//!
//! Only *hot* links are polled. A link that has gone cold asks its peer to wake it, which the peer
//! does by sending a byte on the link's socket and then setting the lane's bell. A sleeping engine
//! notices the first, and a spinning one the second.

use std::{
    mem::{self, MaybeUninit},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::{
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
    time::Instant,
};

use crossbeam_channel::Receiver;
use rustix::{
    event::{Timespec, epoll},
    io::Errno,
    net::{self, RecvFlags, SendFlags, Shutdown},
};
use slab::Slab;
use verbline_core::transport::{
    Close, Doorbell, Events, Fault, FaultKind, Lane, LinkId, LinkInfo, Ticket,
};

use crate::{
    failed,
    mapping::Mapping,
    ring::{MAX_PACKET, Reader, Scribbled, Writer},
};

/// About 32 small messages: enough to spread the cost of a transfer between cores, and few enough
/// that both ends work at once.
const BURST: usize = 1600;
/// Packets taken from one link in one poll.
const PACKETS_PER_POLL: usize = 8;
/// This many links stay hot while the engine is awake, however idle. Each adds 1 ns to a poll.
const ALWAYS_HOT: usize = 4;
/// A link cools after this many visits, summed over the hot links, without traffic: some 100 us.
const VISITS_PER_COOLING: usize = 32 * 1024;
const SOCKETS_PER_CHECK: usize = 64;

pub(crate) type Bell = Mapping<4096>;

pub(crate) struct Link {
    socket: OwnedFd,
    reader: Reader,
    writer: Writer,
    peer_bell: Bell,
    hot: bool,
    /// Whether there was traffic since the last cooling.
    used: bool,
    /// Whether the last poll found a packet.
    streaming: bool,
    /// Whether a ring has changed since the last fence.
    unfenced: bool,
    /// The length of the packet that did not fit.
    refused: Option<usize>,
    /// Why the link ends, once the packets that have arrived are read.
    ending: Option<Box<Fault>>,
    ended: bool,
}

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
    bell: Bell,
    sockets: OwnedFd,
    arrivals: Receiver<NewLink>,
}

impl Link {
    pub(crate) fn new(socket: OwnedFd, reader: Reader, writer: Writer, peer_bell: Bell) -> Self {
        let (hot, used, streaming, unfenced, ended) = Default::default();
        let (refused, ending) = (None, None);
        Self {
            socket,
            reader,
            writer,
            peer_bell,
            hot,
            used,
            streaming,
            unfenced,
            refused,
            ending,
            ended,
        }
    }

    #[inline]
    fn poll(&mut self, id: LinkId, events: &mut dyn Events) {
        if self.reader.peek().is_some() {
            self.receive(id, events);
        } else {
            self.streaming = false;
            if self.unfenced {
                self.fence_and_wake_peer();
            }
            if self.ending.is_some() {
                self.end(id, events);
            }
        }
        if self.refused.is_some_and(|len| self.writer.has_room(len)) {
            self.refused = None;
            events.writable(id);
        }
    }

    #[inline]
    fn receive(&mut self, id: LinkId, events: &mut dyn Events) {
        // Looking behind a lone packet could miss the cache, and its answer would wait for that.
        let budget = if mem::replace(&mut self.streaming, true) { PACKETS_PER_POLL } else { 1 };
        for _ in 0..budget {
            match self.reader.read(|packet| events.packet(id, packet)) {
                Ok(true) => {}
                Ok(false) => break,
                Err(Scribbled) => {
                    let fault =
                        Fault::new(FaultKind::Garbage, "its ring holds an impossible length");
                    self.ending = Some(Box::new(fault));
                    return self.end(id, events);
                }
            }
        }
        if budget == 1 {
            self.writer.expect_packet();
        }
        (self.used, self.unfenced) = (true, true);
        if self.reader.must_wake_writer() {
            self.wake_peer();
        }
    }

    #[cold]
    fn end(&mut self, id: LinkId, events: &mut dyn Events) {
        if let Some(fault) = self.ending.take() {
            (self.ended, self.refused) = (true, None);
            events.closed(id, *fault);
        }
    }

    /// The check after each change of a ring has no fence, which would wait for the other core. It
    /// misses a peer that fell asleep in that instant. This repeats it when there is time.
    fn fence_and_wake_peer(&mut self) {
        fence(SeqCst);
        self.unfenced = false;
        if self.writer.must_wake_reader() | self.reader.must_wake_writer() {
            self.wake_peer();
        }
    }

    #[cold]
    fn wake_peer(&self) {
        // A full socket is already readable, and a closed one reports itself.
        _ = net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        self.peer_bell.word(0).store(1, Release);
    }

    #[inline]
    fn warm(&mut self, id: LinkId, hot: &mut Vec<LinkId>) {
        self.used = true;
        if !self.hot {
            self.hot = true;
            self.reader.ask_to_be_woken(false);
            self.writer.ask_to_be_woken(false);
            hot.push(id);
        }
    }

    /// Returns whether the link can be left to its peer to wake.
    fn try_cool(&mut self) -> bool {
        self.reader.ask_to_be_woken(true);
        self.writer.ask_to_be_woken(self.refused.is_some());
        self.fence_and_wake_peer();
        let has_room = self.refused.is_some_and(|len| self.writer.has_room(len));
        self.hot =
            !self.ended && (self.reader.peek().is_some() || has_room || self.ending.is_some());
        !self.hot
    }
}

impl ShmLane {
    pub(crate) fn new(bell: Bell, arrivals: Receiver<NewLink>) -> Result<Self, Fault> {
        let sockets = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed("set up epoll"))?;
        Ok(Self { links: Slab::new(), hot: Vec::new(), visits: 0, bell, sockets, arrivals })
    }

    /// Warms the links whose peers have woken them or gone.
    #[cold]
    fn check_sockets(&mut self) {
        // Pairs with the release store in `wake_peer`, which follows the byte.
        self.bell.word(0).swap(0, Acquire);
        let mut ready = [MaybeUninit::uninit(); SOCKETS_PER_CHECK];
        let Ok((ready, room)) = epoll::wait(&self.sockets, &mut ready, Some(&Timespec::default()))
        else {
            return;
        };
        if room.is_empty() {
            self.bell.word(0).store(1, Relaxed);
        }
        for id in ready.iter().map(|event| event.data.u64() as LinkId) {
            let link = &mut self.links[id as usize];
            let received = net::recv(&link.socket, &mut [0], RecvFlags::DONTWAIT);
            if !matches!(received, Ok((_, 1..)) | Err(Errno::AGAIN | Errno::INTR)) {
                _ = epoll::delete(&self.sockets, &link.socket);
                let fault =
                    Fault::new(FaultKind::Lost, "the peer's process died or dropped the link");
                link.ending = Some(Box::new(fault));
            }
            link.warm(id, &mut self.hot);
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
        let (id, readable) = (entry.key() as LinkId, epoll::EventFlags::IN);
        let data = epoll::EventData::new_u64(id.into());
        let watched = epoll::add(&self.sockets, &link.socket, data, readable);
        link.ending = watched.map_err(failed("watch a socket")).err().map(Box::new);
        entry.insert(link).warm(id, &mut self.hot);
        let path = "shared memory".into();
        let info = LinkInfo { peer, path, max_packet: MAX_PACKET, burst: BURST, budget: None };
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
                link.poll(id, events);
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
        if !link.writer.has_room(len) {
            link.refused = Some(len);
            return None;
        }
        Some(link.writer.reserve(len))
    }

    fn commit(&mut self, id: LinkId, _: Doorbell) {
        let link = &mut self.links[id as usize];
        link.writer.commit();
        link.unfenced = true;
        if link.writer.must_wake_reader() {
            link.wake_peer();
        }
    }

    fn flush(&mut self) {}

    fn arm(&mut self) -> bool {
        self.hot.retain(|&id| !self.links[id as usize].try_cool());
        self.hot.is_empty()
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
        _ = epoll::delete(&self.sockets, &link.socket);
        _ = net::shutdown(&link.socket, Shutdown::Both);
        link.peer_bell.word(0).store(1, Release);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.sockets.as_fd()
    }
}
