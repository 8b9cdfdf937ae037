//! The grants that an engine has made: opening the way to them, and making sure that it is shut.

use std::{
    mem,
    ops::Range,
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
    time::Duration,
};

use bytes::Bytes;

use super::{Memory, WINDOW_TOKEN};
use crate::{
    Error, ErrorKind,
    engine::{
        PeerKey, State,
        peers::{Chore, Hub},
    },
    memory::{
        grant::News,
        ledger::{self, Entry},
        protocol::{Access, GrantId, LEDGER, MOST_FILES, MOST_GRANTS, Note},
        shared::Sharing,
        store::{Held, Store},
    },
    transport::{Pages, Reach, Rights, View, WindowId},
};

pub(super) struct Owned {
    pub(super) id: GrantId,
    pub(super) peer: PeerKey,
    pub(super) store: Held<Store>,
    pub(super) range: Range<usize>,
    pub(super) rights: Rights,
    pub(super) purpose: Purpose,
    stands: bool,
    window: Window,
    ledger: Option<Arc<Pages>>,
    /// How long a writer has outlasted the revocation.
    waited: Duration,
}

pub(crate) enum Purpose {
    Shared {
        sharing: Arc<Sharing>,
        news: Arc<News>,
    },
    /// Part of a large message, which stays frozen while its bytes are held.
    Loan {
        bytes: Bytes,
        taken: bool,
        returned: bool,
    },
    /// Its holder has been told that the revocation failed.
    Abandoned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Window {
    None,
    Open { lane: usize, id: WindowId, epoch: u32 },
    Closing,
}

impl State {
    pub(crate) fn grant(
        &mut self,
        key: PeerKey,
        store: &Arc<Store>,
        range: Range<usize>,
        rights: Rights,
        purpose: Purpose,
    ) -> Result<GrantId, Error> {
        self.hub.check_session(key)?;
        let is_full = self.hub.memory_of(key.index).owned.len() >= MOST_GRANTS;
        let memory = &mut self.hub.memory;
        let slot = memory.grants.vacant_key();
        if is_full || slot >= GrantId::SLOTS {
            let limit = format!(
                "a connection holds {MOST_GRANTS} grants, and an engine {}",
                GrantId::SLOTS
            );
            return Err(Error::new(ErrorKind::Resources, limit));
        }
        let next_id = |_| {
            memory.generation = memory.generation.wrapping_add(1);
            GrantId::new(slot, memory.generation)
        };
        let id = (0..2).find_map(next_id).expect("two generations in a row are not both 0");
        if let Purpose::Shared { sharing, .. } = &purpose {
            sharing.open_grants.fetch_add(1, Relaxed);
        }
        memory.engaged = 1;
        let (store, window) = (memory.hold(store.clone()), Window::None);
        let (stands, ledger, waited) = (true, None, Duration::ZERO);
        memory.grants.insert(Owned {
            id,
            peer: key,
            store,
            range,
            rights,
            purpose,
            stands,
            window,
            ledger,
            waited,
        });
        self.hub.memory_of(key.index).owned.insert(slot as u32);
        self.announce(slot);
        Ok(id)
    }

    /// Opens the quickest way that the link has, and tells the peer of it.
    fn announce(&mut self, slot: usize) {
        let access = self.open_window(slot).or_else(|| self.open_mapping(slot));
        let Owned { id, peer, ref range, rights, .. } = self.hub.memory.grants[slot];
        let (len, access) = (range.len() as u64, access.unwrap_or(Access::Messages));
        self.tell(peer.index, Note::Granted { id, len, rights, access });
    }

    fn open_window(&mut self, slot: usize) -> Option<Access> {
        let grant = &mut self.hub.memory.grants[slot];
        let peer = &self.hub.peers[grant.peer.index as usize];
        let adapter = peer.adapter().filter(|adapter| adapter.has_windows())?;
        let (link, memory) = (peer.session.channel.link()?, grant.store.registration(&**adapter)?);
        let atomics = grant.rights.allow(Rights::ATOMIC)
            && matches!(&grant.purpose, Purpose::Shared { sharing, .. } if sharing.yields_to(&**adapter));
        let rights = if atomics { grant.rights } else { grant.rights.without_atomics() };
        if rights == Rights::default() || grant.range.is_empty() {
            return None;
        }
        let view = View { memory, range: grant.range.clone(), rights };
        let (id, key) = self.lanes[link.lane].open_window(link.id, view)?;
        grant.window = Window::Open { lane: link.lane, id, epoch: peer.epoch };
        Some(Access::Window { key, epoch: peer.epoch, atomics })
    }

    fn open_mapping(&mut self, slot: usize) -> Option<Access> {
        let grant = &mut self.hub.memory.grants[slot];
        let peer = &mut self.hub.peers[grant.peer.index as usize];
        let link = peer.session.channel.link().filter(|_| matches!(peer.reach, Reach::Mapping))?;
        let (lane, memory, file) =
            (&mut self.lanes[link.lane], peer.memory()?, grant.store.pages.file()?);
        if memory.ledger.is_none() {
            let ledger = Pages::allocate_plain(ledger::SIZE).ok()?;
            memory.ledger =
                lane.send_file(link.id, LEDGER, ledger.file()?).then(|| Arc::new(ledger));
        }
        let ledger = memory.ledger.clone()?;
        if !memory.files_sent.contains_key(&grant.store.name) {
            let has_room = memory.files_sent.len() + 1 < MOST_FILES;
            (has_room && lane.send_file(link.id, grant.store.name, file)).then_some(())?;
            memory.files_sent.insert(grant.store.name, Arc::downgrade(&grant.store));
        }
        Entry::of(&ledger, grant.id).open();
        grant.ledger = Some(ledger);
        Some(Access::Mapped { file: grant.store.name, offset: grant.range.start as u64 })
    }

    /// Follows the session to a new link. A grant gets its new window only once the old one is
    /// shut, so no write from the old link can land after the peer has repeated it.
    pub(super) fn move_windows(&mut self, index: u32) {
        let epoch = self.hub.peers[index as usize].epoch;
        let memory = self.hub.memory_of(index);
        let mut due = mem::take(&mut memory.to_reopen);
        if mem::take(&mut memory.relinked) {
            due = memory.owned.iter().copied().collect();
        }
        for slot in due.into_iter().map(|slot| slot as usize) {
            let Some(grant) = self.hub.memory.grants.get(slot) else { continue };
            match grant.window {
                _ if !grant.stands || grant.peer.index != index => {}
                Window::None => self.announce(slot),
                Window::Open { epoch: opened, .. } if opened != epoch => {
                    self.hub.close_window(slot)
                }
                Window::Open { .. } | Window::Closing => {}
            }
        }
    }

    pub(crate) fn revoke(&mut self, id: GrantId) {
        let grant = self.hub.memory.grants.get(id.slot());
        if let Some(peer) =
            grant.filter(|grant| grant.id == id && grant.stands).map(|grant| grant.peer)
        {
            self.hub.withdraw(peer.index, id);
            // At once, so that the peer's adapter is not sent to a window that is shut.
            self.advance_memory(peer.index);
        }
    }

    pub(in crate::engine) fn close_window(&mut self, lane: usize, window: WindowId, slot: u32) {
        if let Some(lane) = self.lanes.get_mut(lane) {
            lane.close_window(window, WINDOW_TOKEN | u64::from(slot));
        }
    }
}

impl Hub {
    pub(super) fn check_session(&mut self, key: PeerKey) -> Result<(), Error> {
        match self.peer(key) {
            Some(peer) if peer.session.is_established() => Ok(()),
            _ if key == PeerKey::NOBODY => {
                let why = "remote memory needs a connection straight to one server";
                Err(Error::new(ErrorKind::Config, why))
            }
            _ => Err(Error::new(
                ErrorKind::PeerLost,
                "the session has ended, and its grants with it",
            )),
        }
    }

    /// The grant, if it stands and was made to this peer.
    pub(super) fn granted_to(&mut self, index: u32, id: GrantId) -> Option<&mut Owned> {
        let grant = self.memory.grants.get_mut(id.slot())?;
        (grant.id == id && grant.stands && grant.peer.index == index).then_some(grant)
    }

    /// Ends a grant that stands, in a session that goes on.
    pub(super) fn withdraw(&mut self, index: u32, id: GrantId) {
        let memory = self.memory_of(index);
        memory.owned.remove(&(id.slot() as u32));
        memory.notes.push(Note::Revoked(id));
        self.end_grant(id.slot() as u32);
    }

    pub(super) fn end_grant(&mut self, slot: u32) {
        let grant = &mut self.memory.grants[slot as usize];
        grant.stands = false;
        if let Some(ledger) = &grant.ledger {
            Entry::of(ledger, grant.id).revoke();
            if matches!(grant.purpose, Purpose::Loan { returned: false, .. }) {
                grant.store.retire(grant.range.clone());
            }
        }
        self.close_window(slot as usize);
        self.settle_grant(slot as usize);
    }

    fn close_window(&mut self, slot: usize) {
        let grant = &mut self.memory.grants[slot];
        if let Window::Open { lane, id, .. } = grant.window {
            grant.window = Window::Closing;
            self.chores.push(Chore::CloseWindow { lane, window: id, slot: slot as u32 });
        }
    }

    pub(super) fn handle_window_closed(&mut self, slot: u32) {
        let grant = &mut self.memory.grants[slot as usize];
        grant.window = Window::None;
        if let Some(peer) = grant.stands.then_some(grant.peer) {
            self.memory_of(peer.index).to_reopen.push(slot);
        }
        self.settle_grant(slot as usize);
    }

    /// Lets go of a grant that is revoked, if no access can be under way.
    pub(super) fn settle_grant(&mut self, slot: usize) {
        let Memory { grants, draining, .. } = &mut self.memory;
        let is_shut = |grant: &&Owned| !grant.stands && grant.window == Window::None;
        let Some(grant) = grants.get(slot).filter(is_shut) else { return };
        if grant.ledger.as_ref().is_some_and(|it| Entry::of(it, grant.id).has_writers()) {
            draining.insert(slot);
        } else {
            draining.remove(&slot);
            let purpose = grants.remove(slot).purpose;
            self.conclude_grant(purpose, Ok(()));
        }
    }

    fn conclude_grant(&mut self, purpose: Purpose, ending: Result<(), Error>) {
        if let Purpose::Shared { sharing, news } = purpose {
            // Pairs with the acquire load in `into_region`.
            sharing.open_grants.fetch_sub(1, Release);
            news.end(ending, &mut self.inbox.wakers);
        }
    }

    /// Retires the bytes of the grants whose writers have not left within the peer timeout.
    pub(super) fn age_revocations(&mut self, elapsed: Duration) {
        for slot in self.memory.draining.clone() {
            self.settle_grant(slot);
            let Some(grant) = self.memory.grants.get_mut(slot) else { continue };
            grant.waited += elapsed;
            if grant.waited < self.terms.peer_timeout {
                continue;
            }
            let (peer, ledger) = (grant.peer, grant.ledger.as_ref().map(Arc::as_ptr));
            self.abandon_grant(slot, "the peer stopped in the middle of a write");
            // The slot stays taken while its ledger is in use, where the writer still counts.
            let in_use = self.peer(peer).and_then(|peer| peer.memory()?.ledger.as_ref());
            if in_use.map(Arc::as_ptr) != ledger {
                self.memory.draining.remove(&slot);
                self.memory.grants.remove(slot);
            }
        }
    }

    /// Gives up waiting for the end of a revoked grant.
    fn abandon_grant(&mut self, slot: usize, why: &str) {
        let grant = &mut self.memory.grants[slot];
        grant.store.retire(grant.range.clone());
        let purpose = mem::replace(&mut grant.purpose, Purpose::Abandoned);
        let message =
            format!("the revocation was not acknowledged, so the range is retired: {why}");
        self.conclude_grant(purpose, Err(Error::new(ErrorKind::PeerLost, message)));
    }

    /// For an engine that will hear nothing more from its lanes.
    pub(in crate::engine) fn abandon_grants(&mut self) {
        for slot in self.memory.grants.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.abandon_grant(slot, "this node has shut down");
        }
    }
}
