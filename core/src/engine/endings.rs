//! The ways in which links and sessions end.

use std::mem;

use super::{
    State,
    inbox::Notice,
    peers::{Chore, Hub, Owner},
};
use crate::{
    Error, ErrorKind,
    control::Command,
    session::{Link, goodbye},
    transport::{Close, Fault, FaultKind, Reach},
};

impl Hub {
    /// Closes `link` after sending `last`, or at once if that is empty.
    pub(super) fn close_link(&mut self, link: Link, last: Vec<u8>) {
        let how = if last.is_empty() { Close::Abort } else { Close::Drain };
        self.set_owner(link, Owner::Nobody);
        self.link(link).unsent = last;
        self.chores.push(Chore::Close(link, how));
    }

    /// Closes the peer's link, if it has one, and leaves the session as it is.
    pub(super) fn drop_link(&mut self, index: u32, last: Vec<u8>) {
        let peer = &mut self.peers[index as usize];
        peer.reach = Reach::Messages;
        if let Some(link) = peer.session.channel.detach() {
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

    /// Fails the peer's calls with `error`, and tells it `reason` if there is still a link. An
    /// error of the kind `ShuttingDown` says that none of them ran.
    pub(super) fn end_session(&mut self, index: u32, error: &Error, reason: &str) {
        self.drop_link(index, goodbye(reason));
        let peer = &mut self.peers[index as usize];
        let session = mem::take(&mut peer.session);
        self.links[peer.lane].traffic += session.channel.traffic;
        let unanswered = session.window.unanswered() > 0;
        if let Some(facts) = peer.facts.clone().filter(|_| session.is_established()) {
            self.control.post(Command::Ended { facts, error: error.clone() });
        }
        if let Some(extras) = peer.extras.take() {
            self.close_pipes(extras.pipes, error);
            extras.memory.into_iter().for_each(|memory| self.end_memory(index, *memory, error));
        }
        let peer = &mut self.peers[index as usize];
        if peer.is_client {
            if unanswered || peer.congested {
                self.inbox.notices.push(Notice::Ended(peer.key(index)));
                self.departed.insert(peer.key(index), peer.facts.take());
            }
            self.clients.remove(&peer.session_id);
            self.peers.remove(index as usize);
            return;
        }
        let waits = unanswered || peer.has_queued_calls();
        (peer.queued_small, peer.queued_large) = Default::default();
        peer.reconsider_fast_path();
        peer.epoch = peer.epoch.wrapping_add(1);
        peer.fault = None;
        if unanswered && error.kind() != ErrorKind::Closed {
            self.calls
                .sent_to_peer(index)
                .into_iter()
                .for_each(|call| self.note_unheard(call, error));
        }
        if waits {
            self.calls.fail_all(index, error, &mut self.inbox);
        }
    }

    /// Counts and logs the failure of `call`, if it is a notification whose sender has gone on.
    pub(super) fn note_unheard(&mut self, call: u32, error: &Error) {
        let is_unheard = !self.calls.slot(call).is_pending();
        if let Some(method) = self.calls.watches.notification(call).filter(|_| is_unheard) {
            *self.failures.entry((method.name(), error.kind())).or_default() += 1;
            if !mem::replace(&mut self.complained, true) {
                self.control.post(Command::Unheard { method, error: error.clone() });
            }
        }
    }
}

impl State {
    /// Ends the session of a client that has all its answers, once its link has room to say so.
    pub(super) fn see_off_if_idle(&mut self, index: u32) {
        let peer = &mut self.hub.peers[index as usize];
        let has_loans = peer.memory().is_some_and(|memory| memory.has_loans());
        let is_idle = peer.session.window.unanswered() == 0 && !peer.needs_flush() && !has_loans;
        if peer.is_client && is_idle && peer.session.channel.send_drained(&mut self.lanes) {
            self.hub.end_session(index, &Error::closed(), "");
        }
    }

    /// Starts or goes on draining, and returns whether the engine has finished its calls. The
    /// streams that it opened itself could last for ever, and do not count.
    pub(crate) fn drain(&mut self) -> bool {
        self.hub.draining = true;
        for index in self.hub.clients.values().copied().collect::<Vec<_>>() {
            self.see_off_if_idle(index);
        }
        let streams = self.hub.open_streams();
        self.hub.clients.is_empty() && self.hub.calls.unsettled() <= streams as u64
    }

    /// Ends the sessions of the clients that proved the key of this name, and counts them.
    pub(crate) fn expel(&mut self, key_name: &str) -> usize {
        let hub = &mut self.hub;
        let proved_it = |index: &u32| {
            let facts = hub.peers[*index as usize].facts.as_ref();
            facts.is_some_and(|facts| facts.key_name.as_deref() == Some(key_name))
        };
        let clients: Vec<_> = hub.clients.values().copied().filter(proved_it).collect();
        let error = Error::new(ErrorKind::Refused, "its key was withdrawn");
        for &index in &clients {
            hub.end_session(index, &error, "it no longer accepts this node's key");
        }
        clients.len()
    }

    /// Sends what is staged, ends every session and refuses new ones.
    pub(crate) fn stop(&mut self) {
        self.flush();
        self.stopped = true;
        let peers: Vec<_> = self.hub.peers.iter().map(|(index, _)| index as u32).collect();
        for index in peers {
            self.hub.end_session(index, &Error::closed(), "its node shut down");
        }
        self.flush();
        self.hub.abandon_grants();
    }
}
