//! What an engine does with the events of its lanes.

use std::mem;

use super::{
    inbox::{Caller, Inbox, Notice},
    peers::{Chore, Hub, LinkSlot, Owner, Peer},
};
use crate::{
    Body, Error, ErrorKind,
    control::{Command, LinkEvent},
    error::peer_text,
    session::{Link, Packet, Weight},
    transport::{Events, Fault, FaultKind, LinkId, LinkInfo, Ticket},
    wire::{Frame, FrameKind, HEADER, LONGEST_WHOLE, METHOD_ID, Violation, read_failure},
};

/// Each end of a handshake sends two packets.
const HANDSHAKE_PACKETS: u8 = 2;
pub(super) const NOT_CALLED: Violation = "it answered a call that was not made";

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
        self.hub.chores.push(Chore::RankLanes);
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

    fn completed(&mut self, token: u64, outcome: Result<u64, Fault>) {
        self.any_data = true;
        self.hub.handle_completion(token, outcome);
    }
}

impl Hub {
    /// Returns whether the packet held frames.
    #[inline(always)]
    fn handle_packet(&mut self, index: u32, bytes: &[u8]) -> Result<bool, Violation> {
        let peer = &mut self.peers[index as usize];
        let frames = match peer.session.channel.handle_packet(bytes)? {
            Packet::Frames(frames) => frames,
            Packet::Goodbye(reason) => {
                self.handle_goodbye(index, Some(reason));
                return Ok(false);
            }
            Packet::Drained => {
                self.handle_goodbye(index, None);
                return Ok(false);
            }
        };
        if peer.needs_flush() {
            peer.flush_later(index, &mut self.unflushed);
        }
        match (peer.is_client, Frame::travel_apart(frames)) {
            (true, false) => self.handle_requests(index, frames)?,
            (false, false) => self.handle_answers(index, frames)?,
            (_, true) => self.handle_frames_apart(index, frames)?,
        }
        Ok(!frames.is_empty())
    }

    #[cold]
    fn handle_goodbye(&mut self, index: u32, reason: Option<&[u8]>) {
        let error = reason.map_or_else(Error::draining, |reason| {
            let message = format!("the peer closed the connection: {}", peer_text(reason));
            Error::new(ErrorKind::PeerLost, message)
        });
        self.drop_link(index, Vec::new());
        self.end_session(index, &error, "");
    }

    #[cold]
    pub(super) fn handle_violation(&mut self, index: u32, violation: Violation) {
        let reason = format!("it found this node breaking the protocol: {violation}");
        self.end_session(index, &Error::garbage(violation), &reason);
    }

    /// Copies the packet to the inbox and checks the copy, which the driver then reads.
    #[inline(always)]
    fn handle_requests(&mut self, index: u32, packet: &[u8]) -> Result<(), Violation> {
        let (start, notices) = (self.inbox.bytes.len(), self.inbox.notices.len());
        self.inbox.bytes.extend_from_slice(packet);
        let checked = self.announce_requests(index, start);
        if self.inbox.notices.len() == notices {
            // The driver would not come for these bytes, so they could pile up.
            self.inbox.bytes.truncate(start);
        }
        checked
    }

    #[inline(always)]
    fn announce_requests(&mut self, index: u32, mut run_start: usize) -> Result<(), Violation> {
        let (peer, Inbox { bytes, notices, .. }) =
            (&mut self.peers[index as usize], &mut *self.inbox);
        let (key, mut frames, end) = (peer.key(index), &bytes[run_start..], bytes.len());
        let sizes = METHOD_ID..=peer.session.longest_body().min(LONGEST_WHOLE);
        while !frames.is_empty() {
            if let Some((request, rest)) = Frame::split_if(FrameKind::Request, frames) {
                if !sizes.contains(&request.body.len()) {
                    return Err("a request is outside the agreed sizes");
                }
                peer.admit_request(Weight::SMALL)?;
                frames = rest;
                continue;
            }
            let frame;
            (frame, frames) = Frame::split(frames)?;
            if frame.kind == FrameKind::Cancel && frame.body.is_empty() {
                let run = mem::replace(&mut run_start, end - frames.len())..run_start - HEADER;
                notices.extend((!run.is_empty()).then_some(Notice::Requests(key, run)));
                if let Some(left) = peer.cancels_allowed.checked_sub(1) {
                    peer.cancels_allowed = left;
                    notices.push(Notice::Cancel(key, frame.call));
                    peer.memory().into_iter().for_each(|memory| memory.cancel_pull(frame.call));
                }
            } else {
                return Err("a client sent a frame that is not for a server");
            }
        }
        if run_start < end {
            notices.push(Notice::Requests(key, run_start..end));
        }
        Ok(())
    }

    #[inline(always)]
    fn handle_answers(&mut self, index: u32, mut frames: &[u8]) -> Result<(), Violation> {
        loop {
            let window = &mut self.peers[index as usize].session.window;
            while let Some((reply, rest)) = Frame::split_if(FrameKind::Reply, frames) {
                let weight =
                    self.calls.handle_reply(index, reply.call, &mut self.inbox, reply.body);
                window.leave(weight.ok_or(NOT_CALLED)?);
                frames = rest;
            }
            if frames.is_empty() {
                self.peers[index as usize].session.handle_answered();
                return Ok(());
            }
            frames = self.handle_failure(index, frames)?;
        }
    }

    /// Returns the frames that follow it.
    #[cold]
    fn handle_failure<'f>(&mut self, index: u32, frames: &'f [u8]) -> Result<&'f [u8], Violation> {
        let (Frame { kind, call, body }, rest) = Frame::split(frames)?;
        if kind != FrameKind::Failure {
            return Err("a server sent a frame that is not for a client");
        }
        let error = read_failure(body)?;
        self.calls.sent_to(index, call).ok_or(NOT_CALLED)?;
        self.note_unheard(call, &error);
        self.conclude_call(index, call, Err(error)).map(|()| rest)
    }

    fn conclude_call(
        &mut self,
        index: u32,
        call: u32,
        answer: Result<Body, Error>,
    ) -> Result<(), Violation> {
        let weight = self.calls.handle_answer(index, call, &mut self.inbox, answer);
        self.peers[index as usize].session.window.leave(weight.ok_or(NOT_CALLED)?);
        Ok(())
    }

    #[inline(never)]
    fn handle_frames_apart(&mut self, index: u32, mut frames: &[u8]) -> Result<(), Violation> {
        while !frames.is_empty() {
            let frame;
            (frame, frames) = Frame::split(frames)?;
            match frame.kind {
                FrameKind::Data | FrameKind::Credit => self.handle_pipe_frame(index, frame)?,
                FrameKind::Note if !frames.is_empty() && !Frame::travel_apart(frames) => {
                    self.handle_memory_frame(index, frame)?;
                    return match self.peers[index as usize].is_client {
                        true => self.handle_requests(index, frames),
                        false => self.handle_answers(index, frames),
                    };
                }
                FrameKind::Note | FrameKind::Written | FrameKind::Fetched => {
                    self.handle_memory_frame(index, frame)?;
                }
                _ => self.handle_piece(index, frame)?,
            }
        }
        Ok(())
    }

    fn handle_piece(&mut self, index: u32, frame: Frame<'_>) -> Result<(), Violation> {
        let peer = &mut self.peers[index as usize];
        let Some(body) = peer.session.assemble(frame, &self.pool)? else { return Ok(()) };
        let weight = peer.is_client.then(|| Weight::of(body.size()));
        weight.map(|weight| peer.admit_request(weight)).transpose()?;
        if body.lent_size() > 0 {
            return self.pull(index, frame.call, weight, body);
        }
        self.deliver_large(index, frame.call, weight, body)
    }

    /// Hands on a whole request, which has a `weight`, or a whole reply.
    pub(super) fn deliver_large(
        &mut self,
        index: u32,
        call: u32,
        weight: Option<Weight>,
        body: Body,
    ) -> Result<(), Violation> {
        let Some(weight) = weight else { return self.conclude_call(index, call, Ok(body)) };
        let peer = self.peers[index as usize].key(index);
        self.inbox.notices.push(Notice::LargeRequest(Caller { peer, call, weight }, body));
        Ok(())
    }
}

impl Peer {
    #[inline(always)]
    fn admit_request(&mut self, weight: Weight) -> Result<(), Violation> {
        if !self.session.window.try_enter(weight) {
            return Err("it sent more requests than the window allows");
        }
        self.cancels_allowed = self.session.window.size().min(self.cancels_allowed + 1);
        Ok(())
    }
}
