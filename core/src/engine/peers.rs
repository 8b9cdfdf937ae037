//! An engine's sessions, and which link belongs to which.

use std::{
    collections::{BTreeMap, VecDeque},
    hint, mem,
    sync::Arc,
};

use slab::Slab;

use super::{
    LinkFacts,
    calls::Calls,
    inbox::Inbox,
    lanes::Links,
    memory::{Memory, PeerMemory},
    pipes::{PeerPipes, PipeState},
};
use crate::{
    Clock, ErrorKind,
    buffer::Pool,
    control::{Command, Postbox},
    session::{Link, Session, Terms},
    transport::{Close, Fault, Reach, WindowId},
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
    /// Of the latest link.
    pub(super) facts: Option<Arc<LinkFacts>>,
    pub(super) lane: usize,
    /// Of the link, while there is one.
    pub(super) reach: Reach,
    /// Why there is no link.
    pub(super) fault: Option<Box<Fault>>,
    pub(super) extras: Option<Box<Extras>>,

    /// Towards a server: the longest request that can go at once. 0 while calls are queued.
    pub(super) fast_limit: usize,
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

/// What a peer that only has plain calls does without.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) pipes: PeerPipes,
    pub(super) memory: Option<Box<PeerMemory>>,
    /// Which kind of traffic went first in the last flush.
    pub(super) turn: u8,
    /// The notifications that wait for the link to take them.
    pub(super) notifications: Vec<u32>,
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

/// Something to do to a link once its lane is no longer being polled.
pub(super) enum Chore {
    SendUnsent(Link),
    Close(Link, Close),
    CloseWindow { lane: usize, window: WindowId, slot: u32 },
    RankLanes,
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
    pub(super) pipes: Slab<PipeState>,
    pub(super) memory: Memory,
    /// Clients that have gone, whose requests may still be in the inbox.
    pub(super) departed: BTreeMap<PeerKey, Option<Arc<LinkFacts>>>,
    pub(super) draining: bool,
    pub(super) resumed: u64,
    pub(super) redialled: u64,
    pub(super) failures: BTreeMap<(&'static str, ErrorKind), u64>,
    /// Whether a failed notification has been logged since the last tick.
    pub(super) complained: bool,
    pub(super) pool: Arc<Pool>,
    pub(super) control: Postbox,
}

impl PeerKey {
    pub(crate) const NOBODY: Self = Self { index: u32::MAX, generation: 0 };

    #[inline(always)]
    pub(super) fn find(self, peers: &mut Slab<Peer>) -> Option<&mut Peer> {
        peers.get_mut(self.index as usize).filter(|peer| peer.generation == self.generation)
    }
}

impl Extras {
    fn needs_flush(&self) -> bool {
        self.pipes.are_waiting() || self.memory.as_ref().is_some_and(|memory| memory.needs_flush())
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

    #[inline]
    pub(super) fn needs_flush(&self) -> bool {
        self.session.needs_flush()
            || self.has_queued_calls()
            || self.extras.as_ref().is_some_and(|extras| extras.needs_flush())
    }

    pub(super) fn reconsider_fast_path(&mut self) {
        self.fast_limit = if self.has_queued_calls() { 0 } else { self.session.longest_body() };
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
        links: Vec<Links>,
        terms: Terms,
        (pool, memory): (Arc<Pool>, Memory),
        control: Postbox,
        clock: Clock,
    ) -> Self {
        Self {
            engine,
            terms,
            peers: Slab::new(),
            generation: 0,
            clients: BTreeMap::new(),
            links,
            greeting: 0,
            calls: Calls::new(clock, terms.call_timeout),
            inbox: Box::default(),
            unflushed: Vec::new(),
            chores: Vec::new(),
            pipes: Slab::new(),
            memory,
            departed: BTreeMap::new(),
            draining: false,
            resumed: 0,
            redialled: 0,
            failures: BTreeMap::new(),
            complained: false,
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
}
