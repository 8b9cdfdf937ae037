//! Rendezvous: the sender of a large message lends its blobs, and the receiver maps or reads them.

use std::{mem, sync::Arc};

use bytes::Bytes;

use super::{
    PeerMemory,
    grants::Purpose,
    ops::{Job, Owner},
};
use crate::{
    Body, Error,
    body::Data,
    control::Command,
    engine::{Notice, PeerKey, State, peers::Hub},
    memory::{
        mapped::Borrowed,
        protocol::{Access, GrantId, Note},
        staging::Staged,
        transfer::Direction,
    },
    session::Weight,
    transport::{Rights, Span},
    wire::Violation,
};

/// The messages of one peer that are read at once, which bounds the memory pinned for them.
const PULLS_AT_ONCE: usize = 4;
/// A peer that holds this many grants and loans gets copies instead.
const MOST_LOANS: usize = 4096;
const NOT_LENT: Violation = "it did not lend the bytes that its message names";

/// A large message that has come, but for the blobs that were lent.
pub(super) struct Pull {
    call: u32,
    /// At a server: the request's share of the window.
    weight: Option<Weight>,
    body: Body,
    /// Whether one of its blobs is being read, or is waiting for a buffer.
    busy: bool,
    cancelled: bool,
}

impl Pull {
    fn next_loan(&mut self) -> Option<(GrantId, usize, &mut Data)> {
        self.body.blobs.iter_mut().find_map(|blob| match blob.data {
            Data::Lent { id, len } => Some((id, len, &mut blob.data)),
            _ => None,
        })
    }
}

impl PeerMemory {
    /// A cancellation can overtake a request that is being read.
    pub(in crate::engine) fn cancel_pull(&mut self, call: u32) {
        self.pulls
            .iter_mut()
            .filter(|pull| pull.call == call)
            .for_each(|pull| pull.cancelled = true);
    }
}

impl State {
    /// Leaves a large message for the coming flushes, lending the blobs that are ready for that.
    pub(in crate::engine) fn send_large(&mut self, index: u32, call: u32, mut body: Body) {
        let key = self.hub.peers[index as usize].key(index);
        for blob in &mut body.blobs {
            let Data::Placed(placed) = &blob.data else { continue };
            let (len, limit) =
                (placed.bytes.len(), self.hub.peers[index as usize].session.longest_body());
            let memory = self.hub.memory_of(index);
            if memory.owned.len() >= MOST_LOANS || memory.loaned_bytes > limit {
                blob.data = Data::Shared(placed.bytes.clone());
                continue;
            }
            let purpose =
                Purpose::Loan { bytes: placed.bytes.clone(), taken: false, returned: false };
            blob.data =
                match self.grant(key, &placed.store, placed.range.clone(), Rights::READ, purpose) {
                    Ok(id) => {
                        let memory = self.hub.memory_of(index);
                        memory.loans_untaken += 1;
                        memory.loaned_bytes += len;
                        Data::Lent { id, len }
                    }
                    Err(_) => Data::Shared(placed.bytes.clone()),
                };
        }
        let session = &mut self.hub.peers[index as usize].session;
        session.channel.traffic.sent += body.lent_size() as u64;
        session.send_large(call, body, &self.hub.pool);
    }

    /// Gives back a mapped blob that its receiver has dropped.
    pub(crate) fn return_loan(&mut self, key: PeerKey, id: GrantId) {
        if self.hub.check_session(key).is_ok() {
            self.tell(key.index, Note::Returned(id));
        }
    }

    /// Takes the buffer that the control thread has made for a loan.
    pub(crate) fn supply_landing(
        &mut self,
        key: PeerKey,
        id: GrantId,
        landing: Result<Staged, Error>,
    ) {
        let Some(memory) = self.hub.peer(key).and_then(|peer| peer.memory()) else { return };
        if !memory
            .pulls
            .iter_mut()
            .any(|pull| pull.next_loan().is_some_and(|(next, ..)| next == id))
        {
            return;
        }
        match landing {
            Ok(landing) => self.hub.read_loan(key, id, landing),
            Err(error) => self.hub.end_session(key.index, &error, "it has no memory for a message"),
        }
    }

    pub(super) fn advance_pulls(&mut self, index: u32) {
        let mut at = 0;
        while at < self.hub.memory_of(index).pulls.len().min(PULLS_AT_ONCE) {
            match self.advance_pull(index, at) {
                Ok(delivered) => at += usize::from(!delivered),
                Err(violation) => return self.hub.memory_of(index).violation = Some(violation),
            }
        }
        // A reply that is delivered makes room in the window.
        if self.hub.peers[index as usize].has_queued_calls() {
            self.send_queued_calls(index);
        }
    }

    /// Returns whether the message is whole, and so has left the queue.
    fn advance_pull(&mut self, index: u32, at: usize) -> Result<bool, Violation> {
        let hub = &mut self.hub;
        let peer = &mut hub.peers[index as usize];
        let (key, adapter) = (peer.key(index), peer.adapter().cloned());
        let PeerMemory { pulls, given, notes, .. } = peer.memory().expect("it has a pull");
        while !pulls[at].busy {
            let Some((id, len, data)) = pulls[at].next_loan() else {
                let pull = pulls.remove(at).expect("it is there");
                return hub.deliver(index, pull).map(|()| true);
            };
            let remote = given
                .grants
                .get(&id)
                .filter(|it| it.len == len as u64 && it.rights == Rights::READ);
            let remote = remote.ok_or(NOT_LENT)?;
            if let Some(mapped) = remote.mapped.clone() {
                let mailbox = hub.memory.mailbox.clone();
                *data = Data::Shared(Bytes::from_owner(Borrowed { mapped, lender: key, mailbox }));
                notes.push(Note::Taken(id));
                continue;
            }
            pulls[at].busy = true;
            let adapter = adapter.filter(|_| matches!(remote.access, Access::Window { .. }));
            match hub.memory.staging.take_ready(len, adapter.as_deref()) {
                Some(landing) => hub.read_loan(key, id, landing),
                None => hub.control.post(Command::Stage {
                    engine: hub.engine,
                    peer: key,
                    id,
                    len,
                    adapter,
                }),
            }
            break;
        }
        Ok(false)
    }
}

impl Hub {
    /// Takes a large message of which some blobs are still the sender's.
    pub(in crate::engine) fn pull(
        &mut self,
        index: u32,
        call: u32,
        weight: Option<Weight>,
        body: Body,
    ) -> Result<(), Violation> {
        let is_owed = weight.is_some() || self.calls.sent_to(index, call).is_some();
        let session = &mut self.peers[index as usize].session;
        session.channel.traffic.received += body.lent_size() as u64;
        let most = session.window.unanswered() as usize;
        let pulls = &mut self.memory_of(index).pulls;
        pulls.push_back(Pull { call, weight, body, busy: false, cancelled: false });
        (is_owed && pulls.len() <= most).then_some(()).ok_or(crate::engine::receive::NOT_CALLED)
    }

    fn read_loan(&mut self, key: PeerKey, id: GrantId, landing: Staged) {
        let spans = vec![Span { local: 0, remote: 0, len: landing.len() }];
        let (job, store) = (
            Job::Transfer { direction: Direction::Read, spans },
            Arc::clone(&landing.region.store),
        );
        self.add_op(key, id, job, Some(store), Owner::Pull(landing));
    }

    pub(super) fn handle_pulled(&mut self, index: u32, id: GrantId, landed: Result<Staged, Error>) {
        let memory = self.memory_of(index);
        let waits = |pull: &&mut Pull| {
            pull.busy && pull.body.blobs.iter().any(|blob| blob.loan() == Some(id))
        };
        let (Some(pull), Ok(landed)) = (memory.pulls.iter_mut().find(waits), landed) else {
            return memory.violation = Some(NOT_LENT);
        };
        match pull.next_loan() {
            Some((next, len, data)) if next == id && len == landed.len() => {
                *data = Data::Staged(landed)
            }
            _ => return memory.violation = Some(NOT_LENT),
        }
        pull.busy = false;
        memory.notes.push(Note::Returned(id));
    }

    fn deliver(
        &mut self,
        index: u32,
        Pull { call, weight, body, cancelled, .. }: Pull,
    ) -> Result<(), Violation> {
        self.deliver_large(index, call, weight, body)?;
        let peer = self.peers[index as usize].key(index);
        self.inbox.notices.extend(cancelled.then_some(Notice::Cancel(peer, call)));
        Ok(())
    }

    pub(super) fn handle_taken(&mut self, index: u32, id: GrantId) {
        let Some(grant) = self.granted_to(index, id) else { return };
        if let Purpose::Loan { bytes, taken, .. } = &mut grant.purpose
            && !mem::replace(taken, true)
        {
            let len = bytes.len();
            let memory = self.memory_of(index);
            memory.loans_untaken -= 1;
            memory.loaned_bytes -= len;
        }
    }

    pub(super) fn handle_returned(&mut self, index: u32, id: GrantId) {
        self.handle_taken(index, id);
        if let Some(Purpose::Loan { returned, .. }) =
            self.granted_to(index, id).map(|it| &mut it.purpose)
        {
            *returned = true;
            self.withdraw(index, id);
        }
    }
}
