//! What the control thread does to an engine: adds peers, and binds admitted links to them.

use std::sync::Arc;

use super::{LinkFacts, PeerKey, State, peers::Owner};
use crate::{
    Error, ErrorKind,
    control::messages::{Resume, Seat, Welcome},
    session::{Link, Session},
    transport::{Fault, FaultKind, LinkInfo, LinkKeys},
};

/// What a dial is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Plan {
    NewSession,
    /// A new link for the session that this engine of the server holds.
    Resume {
        hint: u32,
    },
}

/// An admitted link.
pub(crate) struct Binding<'a> {
    pub(crate) link: Link,
    pub(crate) info: &'a LinkInfo,
    pub(crate) facts: LinkFacts,
}

impl State {
    /// Adds a server that the control thread is about to dial under the name `dial`.
    pub(crate) fn add_server(&mut self, dial: u64) -> PeerKey {
        let (key, peer) = self.hub.add_peer();
        (peer.dial, peer.dialling) = (dial, true);
        key
    }

    pub(crate) fn remove_server(&mut self, key: PeerKey) {
        self.hub.end_session(key.index, &Error::closed(), "its handle was dropped");
        self.hub.peers.remove(key.index as usize);
    }

    pub(crate) fn break_link(&mut self, key: PeerKey) {
        if self.hub.peer(key).is_some_and(|peer| peer.session.channel.link().is_some()) {
            let fault = Fault::new(FaultKind::Lost, "the link was broken on purpose");
            self.hub.handle_link_failure(key.index, fault);
        }
    }

    /// Sends a handshake packet, now or when the link has room.
    pub(crate) fn greet(&mut self, link: Link, packet: Vec<u8>) {
        self.hub.link(link).unsent = packet;
        self.send_unsent(link);
    }

    pub(crate) fn encrypt(&mut self, link: Link, keys: &LinkKeys) {
        self.lanes[link.lane].encrypt(link.id, keys);
    }

    /// Closes a link that was never bound, after sending `refusal` if that is not empty.
    pub(crate) fn dismiss(&mut self, link: Link, refusal: Vec<u8>) {
        self.hub.close_link(link, refusal);
    }

    pub(crate) fn plan_dial(&mut self, key: PeerKey) -> Option<Plan> {
        let peer = self.hub.peer(key)?;
        let resume = Plan::Resume { hint: peer.hint };
        Some(if peer.session.is_established() { resume } else { Plan::NewSession })
    }

    /// What to ask of the server on a new link.
    pub(crate) fn join(&mut self, key: PeerKey) -> Result<Seat, Error> {
        let terms = self.hub.terms;
        let peer = self.hub.peer(key).ok_or_else(Error::closed)?;
        peer.epoch = peer.epoch.wrapping_add(1);
        let resume = Resume { session: peer.session_id, received: peer.session.channel.received() };
        Ok(Seat {
            terms,
            epoch: peer.epoch,
            resume: peer.session.is_established().then_some(resume),
        })
    }

    /// Binds the link on which `join` was answered with `welcome`.
    pub(crate) fn bind_to_server(
        &mut self,
        key: PeerKey,
        binding: Binding<'_>,
        join: &Seat,
        welcome: &Welcome,
    ) -> Result<(), Error> {
        self.check_bindable(binding.link)?;
        let terms = self.hub.terms;
        let peer = key.find(&mut self.hub.peers).filter(|peer| peer.epoch == join.epoch);
        let peer =
            peer.ok_or_else(|| Error::new(ErrorKind::Unreachable, "the session timed out"))?;
        if join.resume.is_none() {
            peer.session = Session::new(terms, welcome.terms, false);
            (peer.session_id, peer.hint) = (welcome.session, welcome.hint);
        }
        self.hub.redialled += u64::from(join.resume.is_none() && peer.facts.is_some());
        self.bind(key.index, binding, welcome.received)?;
        self.hub.peers[key.index as usize].dialling = false;
        self.hub.resumed += u64::from(join.resume.is_some());
        Ok(())
    }

    /// Binds an admitted link to the session that it asks for, or to a new one named `new_id`.
    pub(crate) fn bind_to_client(
        &mut self,
        binding: Binding<'_>,
        join: &Seat,
        new_id: u128,
    ) -> Result<Welcome, Error> {
        self.check_bindable(binding.link)?;
        let (terms, hub) = (self.hub.terms, &mut self.hub);
        let index = if let Some(resume) = &join.resume {
            let index = hub.clients.get(&resume.session).copied();
            let is_newer = |index: &u32| {
                join.epoch.wrapping_sub(hub.peers[*index as usize].epoch).cast_signed() > 0
            };
            let unknown = "the server restarted or gave the session up";
            let index = index.filter(is_newer).ok_or(Error::new(ErrorKind::Refused, unknown))?;
            hub.drop_link(index, Vec::new());
            hub.resumed += 1;
            index
        } else {
            if hub.draining {
                return Err(Error::draining());
            }
            let (key, peer) = hub.add_peer();
            (peer.is_client, peer.session_id) = (true, new_id);
            peer.session = Session::new(terms, join.terms, true);
            hub.clients.insert(new_id, key.index);
            key.index
        };
        self.bind(index, binding, join.resume.as_ref().map_or(0, |resume| resume.received))?;
        let peer = &mut self.hub.peers[index as usize];
        peer.epoch = join.epoch;
        let received = peer.session.channel.received();
        Ok(Welcome { terms, session: peer.session_id, received, hint: self.hub.engine as u32 + 1 })
    }

    fn check_bindable(&mut self, link: Link) -> Result<(), Error> {
        match self.hub.link(link).owner {
            _ if self.stopped => Err(Error::closed()),
            Owner::Control(_) => Ok(()),
            _ => Err(Error::new(ErrorKind::Unreachable, "the link failed during the handshake")),
        }
    }

    fn bind(
        &mut self,
        index: u32,
        Binding { link, info, facts }: Binding<'_>,
        peer_received: u32,
    ) -> Result<(), Error> {
        let hub = &mut self.hub;
        let peer = &mut hub.peers[index as usize];
        (peer.facts, peer.lane, peer.fault) = (Some(Arc::new(facts)), link.lane, None);
        peer.reach = info.reach.clone();
        peer.memory().into_iter().for_each(|memory| memory.handle_new_link());
        peer.reconsider_fast_path();
        if let Err(violation) = peer.session.attach(link, info, peer_received, !peer.is_client) {
            let error = Error::garbage(violation);
            hub.end_session(index, &error, "");
            return Err(error);
        }
        peer.flush_later(index, &mut hub.unflushed);
        hub.set_owner(link, Owner::Peer(index));
        Ok(())
    }

    /// Takes the news that a dial failed, and returns whether to dial again. An error that is
    /// `conclusive` shows that the server no longer has the session.
    pub(crate) fn handle_dial_failure(
        &mut self,
        key: PeerKey,
        plan: Plan,
        error: &Error,
        conclusive: bool,
    ) -> bool {
        let Some(peer) = self.hub.peer(key) else { return false };
        let again = match (peer.session.is_established(), plan) {
            (true, _) if !conclusive => {
                peer.fault = Some(Box::new(Fault::new(FaultKind::Lost, error.to_string())));
                true
            }
            (true, _) => {
                let message = format!("the peer died or restarted: {error}");
                self.hub.end_session(key.index, &Error::new(ErrorKind::PeerLost, message), "");
                false
            }
            // Calls made since the session was given up deserve an attempt of their own.
            (false, Plan::Resume { .. }) => peer.has_queued_calls(),
            (false, Plan::NewSession) => {
                self.hub.end_session(key.index, error, "");
                false
            }
        };
        self.hub.peers[key.index as usize].dialling = again;
        again
    }
}
