//! An engine's sessions, and which link belongs to which.

use std::{
    collections::{BTreeMap, VecDeque},
    hint, mem,
    sync::Arc,
    time::Instant,
};

use slab::Slab;

use super::{
    calls::Calls,
    inbox::{Inbox, Notice},
};
use crate::{
    Error, ErrorKind,
    buffer::Pool,
    control::{Command, Postbox},
    session::{Link, Session, Terms, goodbye},
    transport::{Close, Fault, FaultKind},
};

/// Names a peer, and never the one that later takes its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeerKey {
    pub(super) index: u32,
    generation: u32,
}

/// The other end of a connection. One that we dialled lives as long as its handle, through any
/// number of sessions. One that dialled us ends with its session.
#[derive(Default)]
pub(super) struct Peer {
    pub(super) session: Session,
    generation: u32,
    /// Whether it dialled us, and so makes the calls.
    pub(super) is_client: bool,
    /// Whether it is in [`Hub::unflushed`].
    pub(super) unflushed: bool,
    pub(super) session_id: u128,
    /// Counts the attempts to join a link to the session, so that a stale one is refused.
    pub(super) epoch: u32,
    /// The far end and the local path of the latest link.
    pub(super) address: Box<str>,
    pub(super) path: Box<str>,
    pub(super) lane: usize,
    /// Why there is no link.
    pub(super) fault: Option<Box<Fault>>,

    /// Towards a server: the calls that wait for a session or for room in its window.
    pub(super) queued_small: VecDeque<u32>,
    pub(super) queued_large: VecDeque<u32>,
    /// Towards a server: the control thread's name for it, and whether that is dialling it.
    pub(super) dial: u64,
    pub(super) dialling: bool,
    /// Towards a server: which of its engines holds the session.
    pub(super) hint: u32,

    /// From a client: whether its new requests wait for its replies to drain.
    pub(super) congested: bool,
    /// From a client: one for each request, so that cancellations cannot flood the inbox.
    pub(super) cancels_allowed: u32,
}

#[derive(Default)]
pub(super) struct LinkSlot {
    pub(super) owner: Owner,
    /// A handshake packet or goodbye that the link has not taken.
    pub(super) unsent: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Owner {
    /// The link is closed or about to be, and its events mean nothing.
    #[default]
    Nobody,
    /// The control thread, which has been passed this many handshake packets.
    Control(u8),
    Peer(u32),
}

#[derive(Default)]
pub(super) struct Links {
    pub(super) slots: Vec<LinkSlot>,
    pub(super) open: usize,
}

/// Something to do to a link once its lane is no longer being polled.
pub(super) enum Chore {
    SendUnsent(Link),
    Close(Link, Close),
}

/// All of an engine's state but its lanes, so that a lane can report into it.
pub(super) struct Hub {
    pub(super) engine: usize,
    pub(super) terms: Terms,
    pub(super) peers: Slab<Peer>,
    generation: u32,
    /// The peers that dialled us, by session id.
    pub(super) clients: BTreeMap<u128, u32>,
    /// By lane.
    pub(super) links: Vec<Links>,
    /// Links that the control thread owns.
    pub(super) greeting: usize,
    pub(super) calls: Calls,
    /// Boxed, so that the driver takes it by swapping one word.
    pub(super) inbox: Box<Inbox>,
    pub(super) unflushed: Vec<u32>,
    pub(super) chores: Vec<Chore>,
    pub(super) resumed: u64,
    pub(super) pool: Arc<Pool>,
    pub(super) control: Postbox,
}

impl PeerKey {
    #[inline(always)]
    pub(super) fn find(self, peers: &mut Slab<Peer>) -> Option<&mut Peer> {
        peers.get_mut(self.index as usize).filter(|peer| peer.generation == self.generation)
    }
}

impl Peer {
    #[inline]
    pub(super) fn key(&self, index: u32) -> PeerKey {
        PeerKey { index, generation: self.generation }
    }

    #[inline]
    pub(super) fn flush_later(&mut self, index: u32, unflushed: &mut Vec<u32>) {
        if !self.unflushed {
            hint::cold_path();
            self.unflushed = true;
            unflushed.push(index);
        }
    }

    #[inline]
    pub(super) fn has_queued_calls(&self) -> bool {
        !self.queued_small.is_empty() || !self.queued_large.is_empty()
    }

    pub(super) fn ask_for_link(&mut self, control: &Postbox) {
        if !mem::replace(&mut self.dialling, true) {
            control.post(Command::Redial(self.dial));
        }
    }
}

impl Hub {
    pub(super) fn new(
        engine: usize,
        lanes: usize,
        terms: Terms,
        pool: Arc<Pool>,
        control: Postbox,
        now: Instant,
    ) -> Self {
        Self {
            engine,
            terms,
            peers: Slab::new(),
            generation: 0,
            clients: BTreeMap::new(),
            links: (0..lanes).map(|_| Links::default()).collect(),
            greeting: 0,
            calls: Calls::new(now),
            inbox: Box::default(),
            unflushed: Vec::new(),
            chores: Vec::new(),
            resumed: 0,
            pool,
            control,
        }
    }

    pub(super) fn add_peer(&mut self) -> (PeerKey, &mut Peer) {
        self.generation = self.generation.wrapping_add(1);
        let entry = self.peers.vacant_entry();
        let key = PeerKey { index: entry.key() as u32, generation: self.generation };
        (key, entry.insert(Peer { generation: key.generation, ..Peer::default() }))
    }

    pub(super) fn peer(&mut self, key: PeerKey) -> Option<&mut Peer> {
        key.find(&mut self.peers)
    }

    #[inline]
    pub(super) fn link(&mut self, link: Link) -> &mut LinkSlot {
        &mut self.links[link.lane].slots[link.id as usize]
    }

    pub(super) fn set_owner(&mut self, link: Link, owner: Owner) {
        let old = mem::replace(&mut self.link(link).owner, owner);
        self.greeting += usize::from(matches!(owner, Owner::Control(_)));
        self.greeting -= usize::from(matches!(old, Owner::Control(_)));
    }

    /// Closes `link` after sending `last`, or at once if that is empty.
    pub(super) fn close_link(&mut self, link: Link, last: Vec<u8>) {
        let how = if last.is_empty() { Close::Abort } else { Close::Drain };
        self.set_owner(link, Owner::Nobody);
        self.link(link).unsent = last;
        self.chores.push(Chore::Close(link, how));
    }

    /// Closes the peer's link, if it has one, and leaves the session as it is.
    pub(super) fn drop_link(&mut self, index: u32, last: Vec<u8>) {
        if let Some(link) = self.peers[index as usize].session.channel.detach() {
            self.close_link(link, last);
        }
    }

    /// Keeps the session for a new link if it can resume, and ends it otherwise.
    pub(super) fn handle_link_failure(&mut self, index: u32, fault: Fault) {
        self.drop_link(index, Vec::new());
        let peer = &mut self.peers[index as usize];
        if fault.kind == FaultKind::Garbage {
            self.end_session(index, &Error::garbage(fault), "");
        } else if peer.session.channel.can_resume() {
            peer.fault = Some(Box::new(fault));
            if !peer.is_client {
                peer.ask_for_link(&self.control);
            }
        } else {
            self.end_session(index, &Error::new(ErrorKind::PeerLost, fault.message), "");
        }
    }

    /// Fails the peer's calls with `error`, and tells it `reason` if there is still a link.
    pub(super) fn end_session(&mut self, index: u32, error: &Error, reason: &str) {
        self.drop_link(index, goodbye(reason));
        let peer = &mut self.peers[index as usize];
        let session = mem::take(&mut peer.session);
        let unanswered = session.window.unanswered() > 0;
        if session.is_established() {
            let peer = peer.address.clone();
            self.control.post(Command::Ended { peer, error: error.clone() });
        }
        if peer.is_client {
            if unanswered || peer.congested {
                self.inbox.notices.push(Notice::Ended(peer.key(index)));
            }
            self.clients.remove(&peer.session_id);
            self.peers.remove(index as usize);
            return;
        }
        if unanswered || peer.has_queued_calls() {
            self.calls.fail_all(index, error, &mut self.inbox);
        }
        (peer.queued_small, peer.queued_large) = Default::default();
        peer.epoch = peer.epoch.wrapping_add(1);
        peer.fault = None;
    }
}
