//! Packs a session's messages into packets: small ones together, large ones in pieces.

use std::{collections::VecDeque, hint, mem, sync::Arc};

use arrayvec::ArrayVec;

use super::{
    assembly::announce,
    channel::{Channel, Lanes},
};
use crate::{
    Blob, Body,
    body::{Data, Pooled},
    buffer::Pool,
    transport::{Doorbell, LinkInfo, MIN_PACKET},
    wire::{Frame, FrameKind, HEADER},
};

/// A longer head is worth an allocation to share with the lane, instead of being copied.
const LONGEST_COPIED_HEAD: usize = 64 * 1024;

/// With fewer bytes, a second packet costs more than working at once gains.
const WORTH_HALVING: usize = 1024;

struct Staged {
    len: u16,
    bytes: [u8; MIN_PACKET - HEADER],
}

impl Staged {
    #[inline]
    fn frames(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

#[derive(Default)]
pub(super) struct Outbound {
    /// Frames that will share the next packet. An idle session has no room for them.
    staged: Option<Box<Staged>>,
    /// Packets that the link has not taken. They go before `staged`.
    refused: VecDeque<Vec<u8>>,
    /// Sent in order, and only when no small message waits.
    large: VecDeque<Large>,
    /// Bytes in `refused` and `large`.
    backlog: usize,
    burst: usize,
    /// What the packet that is being staged may hold: usually a burst.
    packet_limit: usize,
    /// Staged bytes that were sent since the peer last had nothing to do.
    sent_this_round: usize,
    pub(super) piece: usize,
}

struct Large {
    call: u32,
    /// The part that is being sent: at first the head.
    part: Data,
    /// The blobs that follow it.
    rest: VecDeque<Blob>,
    /// The bytes of `part` that are sent, once the message has been announced.
    sent: Option<usize>,
    /// A cancellation that must not overtake its request.
    cancel_after: bool,
}

impl Outbound {
    /// Adopts a link's sizes. Packets that may be replayed must fit whichever link comes next.
    pub(super) fn fit(&mut self, info: &LinkInfo) {
        let max_packet = if info.budget.is_some() { MIN_PACKET } else { info.max_packet };
        self.burst = info.burst.min(MIN_PACKET) - HEADER;
        self.packet_limit = self.burst;
        self.piece = max_packet - 2 * HEADER;
    }

    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.backlog
    }

    #[inline]
    fn staged(&self) -> &[u8] {
        self.staged.as_ref().map_or(&[], |staged| staged.frames())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.staged().is_empty() && self.backlog == 0
    }

    /// Sends a frame in a packet of its own, unless it would overtake another.
    #[inline(never)]
    pub(super) fn send_alone(
        &mut self,
        channel: &mut Channel,
        lanes: &mut Lanes,
        header: [u8; HEADER],
        body: &[u8],
    ) -> bool {
        self.staged().is_empty()
            && self.refused.is_empty()
            && channel.send(lanes, &header, body, Doorbell::Now)
    }

    /// Adds a frame to the next packet, sending that first if it is full.
    #[inline(always)]
    pub(super) fn stage(&mut self, channel: &mut Channel, lanes: &mut Lanes, frame: Frame<'_>) {
        let staged = match &mut self.staged {
            Some(staged)
                if usize::from(staged.len) + HEADER + frame.body.len() <= self.packet_limit =>
            {
                staged
            }
            _ => {
                hint::cold_path();
                self.start_packet(channel, lanes)
            }
        };
        let (start, end) =
            (usize::from(staged.len), usize::from(staged.len) + HEADER + frame.body.len());
        let (header, body) = staged.bytes[start..end].split_at_mut(HEADER);
        staged.len = end as u16;
        header.copy_from_slice(&frame.header());
        body.copy_from_slice(frame.body);
    }

    /// Stages a note, which goes only after other notes in a packet.
    pub(super) fn stage_ahead(
        &mut self,
        channel: &mut Channel,
        lanes: &mut Lanes,
        frame: Frame<'_>,
    ) {
        let mut staged = self.staged();
        while let Ok((Frame { kind: FrameKind::Note, .. }, rest)) = Frame::split(staged) {
            staged = rest;
        }
        if !staged.is_empty() {
            self.start_packet(channel, lanes);
        }
        self.stage(channel, lanes, frame);
    }

    #[inline(never)]
    fn start_packet(&mut self, channel: &mut Channel, lanes: &mut Lanes) -> &mut Staged {
        if !self.send_staged(channel, lanes, Doorbell::Now) {
            self.backlog += self.staged().len();
            self.refused.push_back(self.staged().to_vec());
        }
        self.packet_limit = self.burst;
        let staged = self.staged.get_or_insert_with(|| Box::new(Staged { len: 0, bytes: [0; _] }));
        staged.len = 0;
        staged
    }

    /// Returns whether nothing is left staged.
    fn send_staged(&mut self, channel: &mut Channel, lanes: &mut Lanes, bell: Doorbell) -> bool {
        let Some(staged) = self.staged.as_mut().filter(|staged| staged.len > 0) else {
            return true;
        };
        let sent = self.refused.is_empty() && channel.send(lanes, &[], staged.frames(), bell);
        if sent {
            self.sent_this_round += usize::from(mem::take(&mut staged.len));
        }
        sent
    }

    pub(super) fn queue_large(&mut self, call: u32, body: Body, pool: &Arc<Pool>) {
        self.backlog += body.size() - body.lent_size();
        let mut part = Data::Pooled(Pooled::new(body.head, pool));
        if part.len() > LONGEST_COPIED_HEAD {
            part = Data::Shared(part.into_bytes());
        }
        let rest = body.blobs.into();
        self.large.push_back(Large { call, part, rest, sent: None, cancel_after: false });
    }

    pub(super) fn is_sending(&self, call: u32) -> bool {
        self.large.iter().any(|large| large.call == call)
    }

    /// Notes that the peer has answered everything. If that was one packet of calls, the two ends
    /// are taking turns, so the next such packet goes as two and they work at once.
    #[inline]
    pub(super) fn handle_idle_peer(&mut self) {
        let round = mem::take(&mut self.sent_this_round);
        if (WORTH_HALVING..=self.burst).contains(&round) {
            self.packet_limit = round / 2;
        }
    }

    pub(super) fn cancel(&mut self, channel: &mut Channel, lanes: &mut Lanes, call: u32) {
        match self.large.iter_mut().find(|large| large.call == call) {
            Some(large) => large.cancel_after = true,
            None => self.stage(channel, lanes, Frame { kind: FrameKind::Cancel, call, body: &[] }),
        }
    }

    /// Sends the small messages, and returns whether the link took them all.
    #[inline]
    pub(super) fn flush_small(&mut self, channel: &mut Channel, lanes: &mut Lanes) -> bool {
        while let Some(packet) = self.refused.front() {
            if !channel.send(lanes, &[], packet, Doorbell::Later) {
                return false;
            }
            self.backlog -= packet.len();
            self.refused.pop_front();
        }
        self.send_staged(channel, lanes, Doorbell::Later)
    }

    /// Returns whether there may be more to send at once.
    pub(super) fn send_piece(
        &mut self,
        channel: &mut Channel,
        lanes: &mut Lanes,
        longest: usize,
    ) -> bool {
        let Some(large) = self.large.front_mut() else { return false };
        let (call, start) = (large.call, large.sent.unwrap_or(0));
        let mut head = ArrayVec::<u8, 512>::new();
        if large.sent.is_none() {
            // The announcement shares a packet with the first piece.
            let mut parts = ArrayVec::<u8, 512>::new();
            announce(&large.part, large.rest.make_contiguous(), &mut parts);
            head.extend(Frame { kind: FrameKind::Begin, call, body: &parts }.header());
            head.extend(parts);
        }
        let end = large.part.len().min(start + self.piece.min(longest) - head.len());
        let piece = Frame { kind: FrameKind::Piece, call, body: &large.part[start..end] };
        head.extend(piece.header());
        let sent = match &large.part {
            Data::Shared(bytes) => channel.send_shared(lanes, &head, bytes, start..end),
            _ => channel.send(lanes, &head, piece.body, Doorbell::Later),
        };
        if !sent {
            return false;
        }
        self.backlog -= end - start;
        large.sent = Some(end);
        if end < large.part.len() {
            return true;
        }
        large.rest.retain(|blob| blob.loan().is_none());
        if let Some(blob) = large.rest.pop_front() {
            (large.part, large.sent) = (blob.data, Some(0));
        } else if mem::take(&mut large.cancel_after) {
            self.large.pop_front();
            self.cancel(channel, lanes, call);
            return self.send_staged(channel, lanes, Doorbell::Later);
        } else {
            self.large.pop_front();
        }
        true
    }

    pub(super) fn release_memory(&mut self) {
        self.staged.take_if(|staged| staged.len == 0);
        self.refused.shrink_to_fit();
        self.large.shrink_to_fit();
    }
}
