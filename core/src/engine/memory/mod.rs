//! An engine's side of remote memory: the grants that it has made and been given, its operations,
//! their emulation by messages, and the loans by which large messages move.

mod answering;
mod asking;
mod emulation;
mod given;
mod grants;
mod loans;
mod ops;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    sync::{Arc, Weak},
    time::Duration,
};

use arrayvec::ArrayVec;
use slab::Slab;

use self::{emulation::Emulation, given::Given, grants::Owned, loans::Pull, ops::Op};
pub(crate) use self::{given::Way, grants::Purpose, ops::Job};
use super::{
    PeerKey, State,
    peers::{Hub, Peer},
};
use crate::{
    Error, Mailbox,
    memory::{
        protocol::Note,
        staging::Staging,
        store::{Held, Store},
    },
    transport::{Adapter, Fault, Pages, Reach},
    wire::{Frame, FrameKind, Violation},
};

/// Marks the token of a window that is closing. Any other is the number of an operation.
const WINDOW_TOKEN: u64 = 1 << 32;

/// What can outlast a session, because an adapter or a peer is not done with it.
pub(super) struct Memory {
    grants: Slab<Owned>,
    generation: u64,
    ops: Slab<Op>,
    /// The operations ever started, which share the table of calls.
    pub(super) started: u64,
    /// The peers that have a [`PeerMemory`].
    peers: usize,
    /// 1 if a grant has stood in either direction since the last tick, so that notes are awaited.
    pub(super) engaged: usize,
    /// The revoked grants that wait for a writer on this host.
    draining: BTreeSet<usize>,
    mailbox: Arc<Mailbox>,
    staging: Arc<Staging>,
}

/// What ends with a session.
#[derive(Default)]
pub(super) struct PeerMemory {
    /// This end's grants that stand.
    owned: BTreeSet<u32>,
    ledger: Option<Arc<Pages>>,
    files_sent: BTreeMap<u64, Weak<Store>>,
    /// The loans that still need the session, and their bytes.
    loans_untaken: usize,
    loaned_bytes: usize,
    /// The grants whose windows are due to be opened on the current link.
    to_reopen: Vec<u32>,
    relinked: bool,

    given: Given,
    /// Operations to start, and those that wait for a key for the current link.
    fresh: VecDeque<u32>,
    stalled: Vec<u32>,
    ops: usize,
    emulation: Emulation,
    pulls: VecDeque<Pull>,
    /// Found while no lane was at hand.
    notes: Vec<Note>,
    violation: Option<Violation>,
}

impl Memory {
    /// `generation` should be random, so that the handle of another engine names no grant of this.
    pub(super) fn new(generation: u64, mailbox: Arc<Mailbox>, staging: Arc<Staging>) -> Self {
        let (grants, ops, started, peers, engaged, draining) = Default::default();
        Self { grants, generation, ops, started, peers, engaged, draining, mailbox, staging }
    }

    pub(super) fn grants(&self) -> usize {
        self.grants.len()
    }

    pub(super) fn ops(&self) -> usize {
        self.ops.len()
    }

    fn hold<T: Send + Sync>(&self, value: Arc<T>) -> Held<T> {
        Held::new(value, &self.mailbox)
    }
}

impl PeerMemory {
    pub(super) fn needs_flush(&self) -> bool {
        self.emulation.has_output() || self.relinked
    }

    /// Whether a message is on its way that the session must stay for.
    pub(super) fn has_loans(&self) -> bool {
        self.loans_untaken > 0 || !self.pulls.is_empty()
    }

    pub(super) fn handle_new_link(&mut self) {
        self.relinked = true;
    }

    fn is_unused(&self) -> bool {
        let has_files = !self.files_sent.is_empty() || self.ledger.is_some();
        self.owned.is_empty()
            && self.ops == 0
            && self.given.is_empty()
            && !has_files
            && !self.has_loans()
            && !self.emulation.has_output()
            && self.notes.is_empty()
    }
}

impl Peer {
    pub(super) fn memory(&mut self) -> Option<&mut PeerMemory> {
        self.extras.as_mut()?.memory.as_deref_mut()
    }

    fn adapter(&self) -> Option<&Arc<dyn Adapter>> {
        let Reach::Adapter(adapter) = &self.reach else { return None };
        Some(adapter)
    }
}

impl Hub {
    /// The state of a peer that has a session. The peer gets a flush, for whatever is added to it.
    fn memory_of(&mut self, index: u32) -> &mut PeerMemory {
        let peer = &mut self.peers[index as usize];
        peer.flush_later(index, &mut self.unflushed);
        peer.extras.get_or_insert_default().memory.get_or_insert_with(|| {
            self.memory.peers += 1;
            Box::default()
        })
    }

    pub(super) fn handle_memory_frame(
        &mut self,
        index: u32,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let note = match frame.kind {
            FrameKind::Written => return self.handle_written(index, frame.body),
            FrameKind::Fetched => return self.handle_fetched(index, frame.call, frame.body),
            _ => postcard::from_bytes(frame.body).map_err(|_| "a note on memory is malformed")?,
        };
        match note {
            Note::Granted { id, len, rights, access } => {
                self.handle_granted(index, id, len, rights, access)?
            }
            Note::Revoked(id) => self.handle_revoked(index, id),
            Note::Forget(file) => self.memory_of(index).given.forget_file(file),
            Note::Left(id) => self.settle_grant(id.slot()),
            Note::Taken(id) => self.handle_taken(index, id),
            Note::Returned(id) => self.handle_returned(index, id),
            Note::Read { part, id, spans } => self.handle_read(index, part, id, spans)?,
            Note::Sync { part, id, notify } => self.handle_sync(index, part, id, notify)?,
            Note::Atomic { part, id, offset, atomic } => {
                self.handle_atomic(index, part, id, offset, atomic)?
            }
            Note::Done { part, result } => self.handle_done(index, part, result)?,
        }
        Ok(())
    }

    pub(super) fn handle_completion(&mut self, token: u64, outcome: Result<u64, Fault>) {
        match token & WINDOW_TOKEN {
            0 => self.handle_op_completed(token as u32, outcome),
            _ => self.handle_window_closed(token as u32),
        }
    }

    pub(super) fn end_memory(&mut self, index: u32, memory: PeerMemory, why: &Error) {
        self.memory.peers -= 1;
        memory.owned.into_iter().for_each(|slot| self.end_grant(slot));
        if memory.ops > 0 {
            self.orphan_ops(self.peers[index as usize].key(index), why);
        }
    }

    pub(super) fn tick_memory(&mut self, elapsed: Duration) {
        self.age_revocations(elapsed);
        self.memory.engaged = usize::from(!self.memory.grants.is_empty());
        if self.memory.peers == 0 {
            return;
        }
        let mut operating = Vec::new();
        for (index, peer) in &mut self.peers {
            let Some(memory) = peer.memory() else { continue };
            self.memory.engaged |= usize::from(!memory.given.grants.is_empty());
            let dropped = memory.files_sent.extract_if(.., |_, store| store.strong_count() == 0);
            memory.notes.extend(dropped.map(|(name, _)| Note::Forget(name)));
            // Those that are still wanted stall again.
            memory.fresh.extend(memory.stalled.drain(..));
            operating.extend((memory.ops > 0).then_some(index as u32));
            if memory.is_unused() {
                peer.extras.as_mut().expect("it has memory").memory = None;
                self.memory.peers -= 1;
            } else if !memory.notes.is_empty() {
                peer.flush_later(index as u32, &mut self.unflushed);
            }
        }
        operating.into_iter().for_each(|index| self.forget_unwanted_requests(index));
    }
}

impl State {
    pub(crate) fn reach(&mut self, key: PeerKey) -> Reach {
        self.hub.peer(key).map(|peer| peer.reach.clone()).unwrap_or_default()
    }

    /// The adapter of the peer's link, if it can open windows.
    pub(crate) fn adapter(&mut self, key: PeerKey) -> Option<Arc<dyn Adapter>> {
        self.hub.peer(key)?.adapter().filter(|adapter| adapter.has_windows()).cloned()
    }

    /// Does what was waiting for the lanes, before the session's own flush.
    pub(super) fn advance_memory(&mut self, index: u32) {
        if self.hub.peers[index as usize].memory().is_none() {
            return;
        }
        self.map_files(index);
        self.move_windows(index);
        self.advance_pulls(index);
        self.start_fresh_ops(index);
        self.send_notes(index);
        if let Some(violation) = self.hub.memory_of(index).violation {
            self.hub.handle_violation(index, violation);
        }
    }

    /// Sends a note after the earlier ones, and ahead of every later message.
    fn tell(&mut self, index: u32, note: Note) {
        self.hub.memory_of(index).notes.push(note);
        self.send_notes(index);
    }

    fn send_notes(&mut self, index: u32) {
        let mut notes = mem::take(&mut self.hub.memory_of(index).notes);
        for note in notes.drain(..) {
            let mut body = ArrayVec::<u8, 96>::new();
            postcard::to_io(&note, &mut body).expect("only a request to read is longer");
            let frame = Frame { kind: FrameKind::Note, call: 0, body: &body };
            self.hub.peers[index as usize].session.stage_ahead(&mut self.lanes, frame);
        }
        self.hub.memory_of(index).notes = notes;
    }
}
