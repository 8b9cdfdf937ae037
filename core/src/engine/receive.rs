//! What an engine does with the events of its lanes.

use super::{
    inbox::{Caller, Notice},
    peers::{Chore, Hub, LinkSlot, Owner},
};
use crate::{
    Error, ErrorKind,
    control::{Command, LinkEvent},
    error::peer_text,
    session::{Link, Packet, Weight},
    transport::{Events, Fault, FaultKind, LinkId, LinkInfo, Ticket},
    wire::{FailureCode, Frame, FrameKind, LONGEST_WHOLE, METHOD_ID, Violation},
};

/// Each end of a handshake sends two packets.
const HANDSHAKE_PACKETS: u8 = 2;

pub(super) struct Arrivals<'a> {
    pub(super) hub: &'a mut Hub,
    pub(super) lane: usize,
    pub(super) any_data: bool,
}

impl Arrivals<'_> {
    #[inline]
    fn link(&self, id: LinkId) -> Link {
        Link { lane: self.lane, id }
    }

    fn tell_control(&self, link: Link, event: LinkEvent) {
        self.hub.control.post(Command::Link { engine: self.hub.engine, link, event });
    }

    #[cold]
    fn handshake_packet(&mut self, link: Link, seen: u8, bytes: &[u8]) {
        if seen < HANDSHAKE_PACKETS {
            self.hub.set_owner(link, Owner::Control(seen + 1));
            self.tell_control(link, LinkEvent::Packet(bytes.to_vec()));
        } else {
            self.closed(link.id, Fault::new(FaultKind::Garbage, "it spoke before it was admitted"));
        }
    }
}

impl Events for Arrivals<'_> {
    fn opened(&mut self, id: LinkId, ticket: Ticket, info: LinkInfo) {
        let (link, links) = (self.link(id), &mut self.hub.links[self.lane]);
        if links.slots.len() <= id as usize {
            links.slots.resize_with(id as usize + 1, LinkSlot::default);
        }
        links.open += 1;
        self.hub.set_owner(link, Owner::Control(0));
        self.tell_control(link, LinkEvent::Opened(ticket, info));
    }

    fn packet(&mut self, id: LinkId, bytes: &[u8]) {
        let link = self.link(id);
        match self.hub.link(link).owner {
            Owner::Peer(index) => match self.hub.handle_packet(index, bytes) {
                Ok(data) => self.any_data |= data,
                Err(violation) => self.hub.handle_violation(index, violation),
            },
            Owner::Control(seen) => self.handshake_packet(link, seen, bytes),
            Owner::Nobody => {}
        }
    }

    fn writable(&mut self, id: LinkId) {
        let (link, hub) = (self.link(id), &mut *self.hub);
        if !hub.link(link).unsent.is_empty() {
            hub.chores.push(Chore::SendUnsent(link));
        }
        if let Owner::Peer(index) = hub.link(link).owner {
            let peer = &mut hub.peers[index as usize];
            peer.session.channel.handle_writable();
            peer.flush_later(index, &mut hub.unflushed);
            self.any_data = true;
        }
    }

    fn closed(&mut self, id: LinkId, fault: Fault) {
        let link = self.link(id);
        match self.hub.link(link).owner {
            Owner::Peer(index) => self.hub.handle_link_failure(index, fault),
            Owner::Control(_) => {
                self.hub.set_owner(link, Owner::Nobody);
                self.tell_control(link, LinkEvent::Closed(fault));
            }
            Owner::Nobody => {}
        }
    }
}

impl Hub {
    /// Returns whether the packet held frames.
    #[inline]
    fn handle_packet(&mut self, index: u32, bytes: &[u8]) -> Result<bool, Violation> {
        let peer = &mut self.peers[index as usize];
        let frames = match peer.session.channel.handle_packet(bytes)? {
            Packet::Frames(frames) => frames,
            Packet::Goodbye(reason) => {
                self.handle_goodbye(index, reason);
                return Ok(false);
            }
        };
        if peer.session.needs_flush() || peer.has_queued_calls() {
            peer.flush_later(index, &mut self.unflushed);
        }
        if peer.is_client {
            self.handle_client_frames(index, frames)?;
        } else {
            self.handle_server_frames(index, frames)?;
        }
        Ok(!frames.is_empty())
    }

    #[cold]
    fn handle_goodbye(&mut self, index: u32, reason: &[u8]) {
        let message = format!("the peer closed the connection: {}", peer_text(reason));
        self.drop_link(index, Vec::new());
        self.end_session(index, &Error::new(ErrorKind::PeerLost, message), "");
    }

    #[cold]
    fn handle_violation(&mut self, index: u32, violation: Violation) {
        let reason = format!("it found this node breaking the protocol: {violation}");
        self.end_session(index, &Error::garbage(violation), &reason);
    }

    #[inline]
    fn handle_client_frames(&mut self, index: u32, mut frames: &[u8]) -> Result<(), Violation> {
        let (peer, inbox) = (&mut self.peers[index as usize], &mut self.inbox);
        let (key, session) = (peer.key(index), &mut peer.session);
        let longest_whole = session.longest_body().min(LONGEST_WHOLE);
        while !frames.is_empty() {
            let frame;
            (frame, frames) = Frame::split(frames)?;
            let mut admit = |weight| {
                if !session.window.try_enter(weight) {
                    return Err("it sent more requests than the window allows");
                }
                peer.cancels_allowed = session.window.size().min(peer.cancels_allowed + 1);
                Ok(Caller { peer: key, call: frame.call, weight })
            };
            match frame.kind {
                FrameKind::Request if (METHOD_ID..=longest_whole).contains(&frame.body.len()) => {
                    let (caller, start) = (admit(Weight::default())?, inbox.bytes.len());
                    inbox.bytes.extend_from_slice(frame.body);
                    inbox.notices.push(Notice::Request(caller, start..inbox.bytes.len()));
                }
                FrameKind::Request => return Err("a request is outside the agreed sizes"),
                FrameKind::Piece => {
                    if let Some(body) = session.assembly.add(frame)? {
                        inbox.notices.push(Notice::LargeRequest(admit(Weight::of(&body))?, body));
                    }
                }
                FrameKind::Begin => session.begin_assembly(frame, &self.pool)?,
                FrameKind::Cancel if peer.cancels_allowed > 0 => {
                    peer.cancels_allowed -= 1;
                    inbox.notices.push(Notice::Cancel(key, frame.call));
                }
                FrameKind::Cancel => {}
                FrameKind::Reply | FrameKind::Failure => return Err("a client sent an answer"),
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_server_frames(&mut self, index: u32, mut frames: &[u8]) -> Result<(), Violation> {
        let session = &mut self.peers[index as usize].session;
        while !frames.is_empty() {
            let frame;
            (frame, frames) = Frame::split(frames)?;
            let slot = self.calls.sent_to(index, frame.call);
            let slot = slot.ok_or("it answered a call that was not made")?;
            match frame.kind {
                FrameKind::Reply if slot.is_pending() => {
                    slot.body.extend_from_slice(frame.body);
                    slot.reply(&mut self.inbox);
                }
                FrameKind::Reply => {}
                FrameKind::Failure => slot.fail(failure(frame.body)?, &mut self.inbox),
                FrameKind::Begin => {
                    session.begin_assembly(frame, &self.pool)?;
                    continue;
                }
                FrameKind::Piece => match session.assembly.add(frame)? {
                    None => continue,
                    Some(body) if slot.is_pending() => {
                        slot.body = body;
                        slot.reply(&mut self.inbox);
                    }
                    Some(unwanted) => self.pool.give(unwanted),
                },
                FrameKind::Request | FrameKind::Cancel => return Err("a server made a call"),
            }
            session.window.leave(slot.weight);
            self.calls.settle(frame.call);
        }
        Ok(())
    }
}

#[cold]
fn failure(body: &[u8]) -> Result<Error, Violation> {
    let (code, text) = FailureCode::split(body)?;
    let text = peer_text(text);
    let (kind, may_have_run, message) = match code {
        FailureCode::UnknownMethod => {
            (ErrorKind::UnknownMethod, false, "the server serves no method of that name".into())
        }
        FailureCode::BadRequest => (
            ErrorKind::Codec,
            false,
            format!(
                "the server cannot read the arguments ({text}); do both ends use the same types?"
            ),
        ),
        FailureCode::BadReply => {
            (ErrorKind::Codec, true, format!("the server cannot encode the result: {text}"))
        }
        FailureCode::ReplyTooLarge => (ErrorKind::TooLarge, true, text),
        FailureCode::Panicked => {
            (ErrorKind::Panicked, true, "the handler panicked; see the server's output".into())
        }
        FailureCode::Cancelled => {
            (ErrorKind::PeerLost, true, "the server cancelled the call unasked".into())
        }
    };
    Ok(Error::new(kind, message).with_may_have_run(may_have_run))
}
