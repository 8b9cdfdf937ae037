//! A session's numbered packets, carried by one link after another.

use std::{mem, ops::Range};

use bytes::Bytes;

use super::{
    credit::{BASE_WINDOW, Credit, LARGEST_WINDOW},
    replay::Replay,
};
use crate::{
    Traffic,
    transport::{Doorbell, Lane, LinkId, LinkInfo},
    wire::{HEADER, PacketHeader, PacketKind, Violation},
};

/// An engine's lanes, in the order of the node's transports.
pub(crate) type Lanes = [Box<dyn Lane>];

/// Names a link within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Link {
    pub(crate) lane: usize,
    pub(crate) id: LinkId,
}

#[derive(Default)]
pub(crate) struct Channel {
    link: Option<Link>,
    /// The link, while it is worth offering it a packet.
    writable: Option<Link>,
    /// Set until the dialling end, which binds the link last, has spoken on it.
    muted: bool,
    /// The number of the next data packet on this link.
    sent: u32,
    received: u32,
    owes_ack: bool,
    /// Whether anything left or arrived since the last tick.
    spoke: bool,
    heard: bool,
    guarded: Option<Guarded>,
    /// Since the engine last collected it.
    pub(crate) traffic: Traffic,
}

/// What a link that shares receive buffers, and can fail, needs on top.
struct Guarded {
    credit: Credit,
    peer_window: u32,
    replay: Replay,
}

/// A packet that arrived.
pub(crate) enum Packet<'a> {
    Frames(&'a [u8]),
    Goodbye(&'a [u8]),
    Drained,
}

impl Channel {
    /// Moves to `link`, from where the peer says that it had got to.
    pub(super) fn attach(
        &mut self,
        link: Link,
        info: &LinkInfo,
        peer_received: u32,
        speak_first: bool,
    ) -> Result<(), Violation> {
        let mut replay = match (self.guarded.take(), &info.budget) {
            (Some(_), None) => return Err("it resumed on a link that cannot replay"),
            (guarded, _) => guarded.map(|guarded| guarded.replay).unwrap_or_default(),
        };
        replay.acknowledge(peer_received, replay.end())?;
        self.guarded = info.budget.clone().map(|budget| Guarded {
            credit: Credit::new(budget),
            peer_window: BASE_WINDOW,
            replay,
        });
        self.sent = peer_received;
        self.link = Some(link);
        self.writable = speak_first.then_some(link);
        self.muted = !speak_first;
        self.owes_ack = speak_first;
        self.heard = true;
        Ok(())
    }

    pub(crate) fn detach(&mut self) -> Option<Link> {
        self.writable = None;
        self.link.take()
    }

    pub(crate) fn link(&self) -> Option<Link> {
        self.link
    }

    pub(crate) fn received(&self) -> u32 {
        self.received
    }

    /// Whether the session can move to another link.
    pub(crate) fn can_resume(&self) -> bool {
        self.guarded.is_some()
    }

    pub(crate) fn handle_writable(&mut self) {
        self.writable = self.link.filter(|_| !self.muted);
    }

    pub(super) fn request_ack(&mut self) {
        self.owes_ack = true;
    }

    #[inline]
    pub(super) fn has_housekeeping(&self) -> bool {
        self.owes_ack || self.is_replaying()
    }

    #[inline]
    fn is_replaying(&self) -> bool {
        self.guarded.as_ref().is_some_and(|guarded| guarded.replay.end() != self.sent)
    }

    #[inline]
    fn has_credit(&self) -> bool {
        self.guarded.as_ref().is_none_or(|guarded| {
            self.sent.wrapping_sub(guarded.replay.first()) < guarded.peer_window
        })
    }

    #[inline(always)]
    pub(crate) fn handle_packet<'a>(&mut self, bytes: &'a [u8]) -> Result<Packet<'a>, Violation> {
        let (header, body) = PacketHeader::split(bytes)?;
        self.heard = true;
        if self.muted {
            self.muted = false;
            self.handle_writable();
        }
        self.traffic.received += bytes.len() as u64;
        match header.kind {
            PacketKind::Goodbye => return Ok(Packet::Goodbye(body)),
            PacketKind::Drained => return Ok(Packet::Drained),
            PacketKind::Data | PacketKind::Ack => {}
        }
        if header.number != self.received as u16 {
            return Err("a packet is out of sequence");
        }
        let is_data = header.kind == PacketKind::Data;
        self.received = self.received.wrapping_add(u32::from(is_data));
        if let Some(guarded) = &mut self.guarded {
            guarded.replay.acknowledge(header.received, self.sent)?;
            guarded.peer_window = u32::from(header.window).min(LARGEST_WINDOW);
            self.owes_ack |= is_data && guarded.credit.handle_data();
        }
        Ok(Packet::Frames(if is_data { body } else { &[] }))
    }

    /// Sends `head` and `body` as one new data packet, if there is credit and room.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        lanes: &mut Lanes,
        head: &[u8],
        body: &[u8],
        doorbell: Doorbell,
    ) -> bool {
        let sent = !self.is_replaying()
            && self.has_credit()
            && self.transmit(
                lanes,
                PacketKind::Data,
                head.len() + body.len(),
                doorbell,
                |_, to| {
                    let (to_head, to_body) = to.split_at_mut(head.len());
                    // The body first. It was just written, so loading it waits for all earlier stores,
                    // and one to the packet would miss the cache.
                    crate::buffer::copy(to_body, body);
                    to_head.copy_from_slice(head);
                },
            );
        if !sent {
            self.traffic.stalls += 1;
        } else if let Some(guarded) = &mut self.guarded {
            guarded.replay.keep(head, body);
        }
        sent
    }

    /// As [`send`](Self::send), with a part of `body` that the lane may keep instead of copying.
    pub(super) fn send_shared(
        &mut self,
        lanes: &mut Lanes,
        head: &[u8],
        body: &Bytes,
        part: Range<usize>,
    ) -> bool {
        let (None, Some(link)) = (&self.guarded, self.writable) else {
            return self.send(lanes, head, &body[part], Doorbell::Later);
        };
        let mut front = arrayvec::ArrayVec::<u8, { HEADER + 512 }>::new();
        front.extend(self.header(PacketKind::Data).to_bytes());
        front.extend(head.iter().copied());
        let len = front.len() + part.len();
        let sent = lanes[link.lane].commit_shared(link.id, &front, body.slice(part));
        if sent {
            self.note_sent(PacketKind::Data, len);
        } else {
            self.writable = None;
            self.traffic.stalls += 1;
        }
        sent
    }

    /// Sends again what the last link may have lost, as far as credit and room allow.
    #[inline]
    pub(super) fn replay(&mut self, lanes: &mut Lanes) {
        fn next(channel: &mut Channel) -> &[u8] {
            let guarded = channel.guarded.as_mut().expect("only a guarded channel replays");
            guarded.replay.packet(channel.sent)
        }
        while self.is_replaying() && self.has_credit() {
            let len = next(self).len();
            let fill = |channel: &mut Self, to: &mut [u8]| to.copy_from_slice(next(channel));
            if !self.transmit(lanes, PacketKind::Data, len, Doorbell::Later, fill) {
                break;
            }
        }
    }

    /// Sends the acknowledgement that no data packet has carried. It needs no credit, so two ends
    /// that wait for each other's cannot deadlock.
    #[inline]
    pub(super) fn settle_ack(&mut self, lanes: &mut Lanes) {
        if self.owes_ack {
            self.transmit(lanes, PacketKind::Ack, 0, Doorbell::Later, |_, _| {});
        }
    }

    /// Tells the client that no unanswered call has run, and returns whether the link had room.
    pub(crate) fn send_drained(&mut self, lanes: &mut Lanes) -> bool {
        self.transmit(lanes, PacketKind::Drained, 0, Doorbell::Now, |_, _| {})
    }

    #[inline(always)]
    fn transmit(
        &mut self,
        lanes: &mut Lanes,
        kind: PacketKind,
        len: usize,
        doorbell: Doorbell,
        fill: impl FnOnce(&mut Self, &mut [u8]),
    ) -> bool {
        let Some(link) = self.writable else { return false };
        let lane = &mut lanes[link.lane];
        let Some(packet) = lane.reserve(link.id, HEADER + len) else {
            self.writable = None;
            return false;
        };
        let header = self.header(kind);
        let (to_header, to_body) = packet.split_at_mut(HEADER);
        fill(self, to_body);
        to_header.copy_from_slice(&header.to_bytes());
        lane.commit(link.id, doorbell);
        self.note_sent(kind, HEADER + len);
        true
    }

    #[inline(always)]
    fn header(&mut self, kind: PacketKind) -> PacketHeader {
        let window = self.guarded.as_mut().map_or(0, |guarded| guarded.credit.advertise());
        PacketHeader { kind, window, number: self.sent as u16, received: self.received }
    }

    #[inline(always)]
    fn note_sent(&mut self, kind: PacketKind, len: usize) {
        self.sent = self.sent.wrapping_add(u32::from(kind == PacketKind::Data));
        self.traffic.sent += len as u64;
        self.owes_ack = false;
        self.spoke = true;
    }

    /// Returns whether anything was sent, and whether anything arrived, since the last tick.
    pub(super) fn handle_tick(&mut self) -> (bool, bool) {
        if let Some(guarded) = &mut self.guarded {
            self.owes_ack |= guarded.credit.handle_tick();
        }
        (mem::take(&mut self.spoke), mem::take(&mut self.heard))
    }

    pub(super) fn release_memory(&mut self) {
        if let Some(guarded) = &mut self.guarded {
            guarded.replay.release_memory();
        }
    }
}

/// The last packet of a session.
pub(crate) fn goodbye(reason: &str) -> Vec<u8> {
    let header = PacketHeader { kind: PacketKind::Goodbye, window: 0, number: 0, received: 0 };
    [&header.to_bytes(), crate::wire::clipped(reason)].concat()
}
