//! One link's one-sided requests, from core's call to their completion.
//!
//! Transfers go in order, and keep only a bounded *load* on the send queue, which is all that a
//! packet can find ahead of it. A request weighs 1 for each 32 KiB or part of that.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, mem, sync::Arc};

use rustc_hash::FxHashSet;
use slab::Slab;
use verbline_core::transport::{Events, WindowKey};

use super::{
    transfer::{Kind, Transfer},
    windows::OpenWindow,
};
use crate::{
    adapter::Region,
    explain,
    pool::{Account, Checkpoint, Pool},
    verbs::{QueuePair, Requests, SEND_DEPTH},
};

const BYTES_PER_LOAD: usize = 32 * 1024;
/// The slots of a link that transfers leave to its packets.
const PACKET_SLOTS: u8 = 8;
/// At most 768 KiB, or 63 us at 100 Gbit/s.
const MAX_LOAD: u8 = SEND_DEPTH - PACKET_SLOTS;
/// The adapter works on two thirds of the load while one third is replaced.
const SIGNAL_EVERY: u8 = MAX_LOAD / 3;
const MAX_REQUEST: usize = SIGNAL_EVERY as usize * BYTES_PER_LOAD;

/// What happens to a window, by its place in the lane.
#[derive(Clone, Copy)]
pub(super) enum Change {
    Bind(usize),
    Invalidate(usize),
}

/// What core waits for, once its last request is posted.
enum Awaited {
    Copy { token: u64, local: Arc<Region> },
    Atomic { token: u64, word: usize },
    Invalidation(usize),
}

#[derive(Default)]
pub(super) struct Outbox {
    /// They go ahead of the transfers that wait.
    pub(super) changes: VecDeque<Change>,
    /// The first may be partly posted.
    pub(super) transfers: VecDeque<Transfer>,
    /// Those of the lane's windows that are on this link.
    pub(super) windows: FxHashSet<usize>,
    awaited: VecDeque<Awaited>,
    load: u8,
    /// A request has failed, so completions no longer match `awaited`.
    pub(super) has_failed: bool,
}

/// One link's turn at its send queue. No packet of that link may be waiting for its doorbell.
pub(super) struct Turn<'a> {
    pub(super) pool: &'a mut Pool,
    pub(super) account: &'a mut Account,
    pub(super) requests: &'a mut Requests,
    pub(super) qp: &'a QueuePair,
    pub(super) max_message: usize,
    /// The requests since the last signalled one.
    pub(super) run: Checkpoint,
}

impl Turn<'_> {
    /// The id of a request that is not signalled.
    #[inline]
    fn id(&self) -> u64 {
        Checkpoint { link: self.run.link, ..Checkpoint::default() }.work_id()
    }

    /// Call after adding each request.
    #[inline]
    fn count(&mut self, load: u8, is_last: bool) {
        let Checkpoint { link, slots, load: before, .. } = self.run;
        self.run = Checkpoint { link, slots: slots + 1, load: before + load, is_last };
        if is_last || self.run.load >= SIGNAL_EVERY {
            self.signal();
        }
    }

    #[inline]
    fn signal(&mut self) {
        let next = Checkpoint { link: self.run.link, ..Checkpoint::default() };
        let mut run = mem::replace(&mut self.run, next);
        if run.slots > 0 {
            run.slots += self.pool.budget.cover(self.account);
            self.requests.signal_last(run.work_id());
        }
    }
}

impl Outbox {
    /// Posts what there is room for with one doorbell, and has the link wait if more is left.
    #[inline]
    pub(super) fn post(&mut self, mut turn: Turn, windows: &Slab<OpenWindow>) -> io::Result<()> {
        if !self.changes.is_empty() && (turn.account.is_settled() || !self.awaits_quiet(turn.pool))
        {
            self.add_changes(&mut turn, windows);
        }
        while self.changes.is_empty() && self.add_piece(&mut turn).is_some() {}
        turn.signal();
        if !(self.changes.is_empty() && self.transfers.is_empty()) {
            turn.pool.budget.wait(turn.run.link, turn.account);
        }
        // SAFETY: this outbox holds each region, and the lane or the control side each window,
        // until the completion or until the QP is destroyed. The QP holds the result words.
        unsafe { turn.requests.post(turn.qp) }
    }

    /// Whether the next change must wait until all that was posted has completed.
    ///
    /// When Soft-RoCE sends a packet again it repeats the binds after it, which fail the QP or
    /// stall it. It holds an invalidation back by itself, and so whatever follows one.
    pub(super) fn awaits_quiet(&self, pool: &Pool) -> bool {
        matches!(self.changes.front(), Some(Change::Bind(_))) && pool.queues.device().is_soft_roce()
    }

    fn add_changes(&mut self, turn: &mut Turn, windows: &Slab<OpenWindow>) {
        let bound = |place: usize| windows[place].bound.as_ref().expect("the link is not released");
        while let Some(change) =
            self.changes.pop_front_if(|_| turn.pool.budget.take_slot(turn.account, 0))
        {
            match change {
                Change::Bind(place) => {
                    bound(place).bind(turn.id(), turn.requests);
                    turn.count(0, false);
                }
                Change::Invalidate(place) => {
                    turn.requests.invalidate(turn.id(), &bound(place).window);
                    self.awaited.push_back(Awaited::Invalidation(place));
                    turn.count(0, true);
                }
            }
        }
    }

    /// Adds the next request of the first transfer. `None` if there is none, or no room for it.
    #[inline]
    fn add_piece(&mut self, turn: &mut Turn) -> Option<()> {
        let Transfer { token, window, kind } = self.transfers.front_mut()?;
        let (token, WindowKey { key, address }) = (*token, *window);
        let remote = |offset| WindowKey { key, address: address.wrapping_add(offset) };
        match kind {
            Kind::Copy { direction, local, spans } => {
                let piece = spans.peek(turn.max_message.min(MAX_REQUEST))?;
                let segment = local.memory().segment(piece.local, piece.len as u32);
                let load = piece.len.div_ceil(BYTES_PER_LOAD) as u8;
                take_load(&mut self.load, load, turn)?;
                let (id, max_inline) = (turn.id(), turn.qp.max_inline());
                turn.requests.copy(id, *direction, segment, remote(piece.remote), max_inline);
                let is_last = spans.advance(piece.len);
                turn.count(load, is_last);
                if is_last && let Kind::Copy { local, .. } = self.transfers.pop_front()?.kind {
                    self.awaited.push_back(Awaited::Copy { token, local });
                }
            }
            &mut Kind::Atomic { offset, atomic } => {
                take_load(&mut self.load, 1, turn)?;
                let (word, result) = turn.pool.lend_result();
                turn.requests.atomic(turn.id(), atomic, result, remote(offset));
                turn.count(1, true);
                self.transfers.pop_front();
                self.awaited.push_back(Awaited::Atomic { token, word });
            }
        }
        Some(())
    }

    /// Reports what a request's success has ended. Core gets its memory back before it hears.
    #[inline]
    pub(super) fn reached(
        &mut self,
        checkpoint: Checkpoint,
        pool: &mut Pool,
        windows: &mut Slab<OpenWindow>,
        events: &mut dyn Events,
    ) {
        self.load -= checkpoint.load;
        match self.awaited.pop_front_if(|_| checkpoint.is_last && !self.has_failed) {
            Some(Awaited::Copy { token, local }) => {
                drop(local);
                events.completed(token, Ok(0));
            }
            Some(Awaited::Atomic { token, word }) => {
                // SAFETY: requests complete in order, so this was the atomic.
                events.completed(token, Ok(unsafe { pool.take_result(word) }));
            }
            Some(Awaited::Invalidation(place)) => {
                self.windows.remove(&place);
                let OpenWindow { bound, closing, .. } = windows.remove(place);
                if let Some(bound) = bound {
                    pool.spare_windows.put(bound.window);
                }
                events.completed(closing.expect("only a closing window is invalidated"), Ok(0));
            }
            None => {}
        }
    }

    /// Ends all that is left. Call once the QP is destroyed and the CQ has been emptied.
    pub(super) fn end(
        self,
        pool: &mut Pool,
        windows: &mut Slab<OpenWindow>,
        events: &mut dyn Events,
    ) {
        let posted = self.awaited.into_iter().filter_map(|awaited| match awaited {
            Awaited::Copy { token, .. } => Some(token),
            Awaited::Atomic { token, word } => {
                // SAFETY: the QP is destroyed.
                unsafe { pool.take_result(word) };
                Some(token)
            }
            Awaited::Invalidation(_) => None,
        });
        for token in posted.chain(self.transfers.into_iter().map(|transfer| transfer.token)) {
            events.completed(token, Err(explain::interrupted()));
        }
        for place in self.windows {
            windows[place].link = None;
            if let Some(token) = windows[place].closing {
                windows.remove(place);
                events.completed(token, Ok(0));
            }
        }
    }
}

/// Books a request of this weight. A link's first may take the pool's last slot, as a packet may.
#[inline]
fn take_load(load: &mut u8, weight: u8, turn: &mut Turn) -> Option<()> {
    let spare = if *load == 0 { 0 } else { PACKET_SLOTS };
    let has_room = *load + weight <= MAX_LOAD && turn.pool.budget.take_slot(turn.account, spare);
    has_room.then(|| *load += weight)
}
