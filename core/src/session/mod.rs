//! The conversation between two admitted nodes, which outlives the links that carry it.
//!
//! A session reads no clock and makes no system call. Packets and ticks go in through `handle_*`,
//! and packets come out into the lanes that it is handed.

mod assembly;
mod channel;
mod credit;
mod outbound;
mod replay;
mod window;

use std::{hint, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use self::{assembly::Assembly, channel::Channel, outbound::Outbound};
pub(crate) use self::{
    channel::{Lanes, Link, Packet, goodbye},
    window::{CallWindow, Weight},
};
use crate::{
    Body, Settings,
    buffer::Pool,
    transport::{Doorbell, LinkInfo},
    wire::{FRAMING_ALLOWANCE, Frame, FrameKind, Violation},
};

/// How often sessions are checked for silence.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// Three heartbeats in a row can be late before a peer gives up.
const HEARTBEATS_PER_TIMEOUT: u32 = 4;

/// The limits that each end states in the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) max_message_size: u32,
    pub(crate) max_concurrent_calls: u32,
    pub(crate) peer_timeout: Duration,
    /// The timeout of the calls that state none.
    pub(crate) call_timeout: Duration,
}

impl Terms {
    pub(crate) fn of(settings: &Settings) -> Self {
        Self {
            max_message_size: settings.max_message_size as u32,
            max_concurrent_calls: settings.max_concurrent_calls as u32,
            peer_timeout: settings.peer_timeout,
            call_timeout: settings.call_timeout,
        }
    }
}

/// Whether a message is expected to have company soon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    Alone,
    Batched,
}

/// How much of its large messages a session sends in one flush.
#[derive(Clone, Copy)]
pub(crate) struct Ration {
    pub(crate) pieces: usize,
    pub(crate) longest: usize,
}

/// The default is a session that is not established: its window admits no call.
#[derive(Default)]
pub(crate) struct Session {
    pub(crate) channel: Channel,
    pub(crate) window: CallWindow,
    assembly: Assembly,
    outbound: Outbound,
    /// The smaller of the two ends' size limits, with the framing allowance.
    longest_body: usize,
    heartbeat: Duration,
    timeout: Duration,
    quiet_for: Duration,
    unheard_for: Duration,
}

impl Session {
    pub(crate) fn new(ours: Terms, theirs: Terms, we_serve: bool) -> Self {
        let limit = ours.max_message_size.min(theirs.max_message_size);
        let longest_body = limit as usize + FRAMING_ALLOWANCE;
        let server = if we_serve { ours } else { theirs };
        Self {
            window: CallWindow::new(server.max_concurrent_calls, longest_body),
            longest_body,
            heartbeat: theirs.peer_timeout / HEARTBEATS_PER_TIMEOUT,
            timeout: ours.peer_timeout,
            ..Self::default()
        }
    }

    pub(crate) fn attach(
        &mut self,
        link: Link,
        info: &LinkInfo,
        peer_received: u32,
        speak_first: bool,
    ) -> Result<(), Violation> {
        self.outbound.fit(info);
        self.channel.attach(link, info, peer_received, speak_first)
    }

    #[inline]
    pub(crate) fn is_established(&self) -> bool {
        self.longest_body != 0
    }

    #[inline]
    pub(crate) fn longest_body(&self) -> usize {
        self.longest_body
    }

    /// Bytes that wait for credit or room on the link.
    #[inline]
    pub(crate) fn backlog(&self) -> usize {
        self.outbound.backlog()
    }

    #[inline]
    pub(crate) fn needs_flush(&self) -> bool {
        !self.outbound.is_empty() || self.channel.has_housekeeping()
    }

    /// Whether a body of `len` bytes is within the size limit.
    #[inline]
    pub(crate) fn allows(&self, len: usize) -> bool {
        len <= self.longest_body
    }

    /// The longest body of a frame that has a packet to itself.
    pub(crate) fn piece(&self) -> usize {
        self.outbound.piece
    }

    /// Commits the small messages, and returns whether the link took them all.
    pub(crate) fn flush_small(&mut self, lanes: &mut Lanes) -> bool {
        self.outbound.flush_small(&mut self.channel, lanes)
    }

    /// Whether pieces of a large message for `call` have yet to be sent.
    pub(crate) fn is_sending(&self, call: u32) -> bool {
        self.outbound.is_sending(call)
    }

    /// Follows a packet of answers.
    #[inline]
    pub(crate) fn handle_answered(&mut self) {
        if self.window.unanswered() == 0 {
            self.outbound.handle_idle_peer();
        }
    }

    /// Sends a frame in a packet of its own after any small messages, if the link has room.
    pub(crate) fn send_apart(&mut self, lanes: &mut Lanes, frame: Frame<'_>) -> bool {
        self.outbound.flush_small(&mut self.channel, lanes)
            && self.channel.send(lanes, &frame.header(), frame.body, Doorbell::Later)
    }

    /// Sends frames in a packet of their own after any small messages, or gives them back.
    pub(crate) fn send_packet(
        &mut self,
        lanes: &mut Lanes,
        frames: Vec<u8>,
        pool: &Arc<Pool>,
    ) -> Result<(), Vec<u8>> {
        let channel = &mut self.channel;
        let sent = frames.is_empty()
            || self.outbound.flush_small(channel, lanes)
                && channel.send(lanes, &[], &frames, Doorbell::Later);
        if !sent {
            return Err(frames);
        }
        pool.give(frames);
        Ok(())
    }

    pub(crate) fn stage_ahead(&mut self, lanes: &mut Lanes, note: Frame<'_>) {
        self.outbound.stage_ahead(&mut self.channel, lanes, note);
    }

    /// Sends or stages a frame, and returns whether it is on its way.
    #[inline(always)]
    pub(crate) fn send_whole(&mut self, lanes: &mut Lanes, frame: Frame<'_>, pace: Pace) -> bool {
        let (header, channel) = (frame.header(), &mut self.channel);
        if pace == Pace::Alone {
            // Not rare, but this keeps its spills out of the batched path, which counts instructions.
            hint::cold_path();
            if self.outbound.send_alone(channel, lanes, header, frame.body) {
                return true;
            }
        }
        self.outbound.stage(channel, lanes, frame);
        false
    }

    /// Leaves a large request or reply for the coming flushes.
    pub(crate) fn send_large(&mut self, call: u32, body: Body, pool: &Arc<Pool>) {
        self.outbound.queue_large(call, body, pool);
    }

    /// Takes a frame of a large message, and returns the body once it is whole.
    pub(crate) fn assemble(
        &mut self,
        frame: Frame<'_>,
        pool: &Arc<Pool>,
    ) -> Result<Option<Body>, Violation> {
        match frame.kind {
            FrameKind::Begin => self.assembly.begin(frame, self.longest_body, pool).map(|()| None),
            FrameKind::Piece => self.assembly.add(frame),
            _ => Err("a small message shares a packet with a large one"),
        }
    }

    pub(crate) fn cancel(&mut self, lanes: &mut Lanes, call: u32) {
        self.outbound.cancel(&mut self.channel, lanes, call);
    }

    /// Commits what the link will take, within `ration`, and returns whether
    /// it would take more. The lanes need a flush afterwards.
    pub(crate) fn flush(&mut self, lanes: &mut Lanes, ration: Ration) -> bool {
        let (outbound, channel) = (&mut self.outbound, &mut self.channel);
        channel.replay(lanes);
        let more = outbound.flush_small(channel, lanes)
            && (0..ration.pieces).all(|_| outbound.send_piece(channel, lanes, ration.longest));
        channel.settle_ack(lanes);
        more
    }

    /// Asks for a heartbeat if one is due, and returns whether the peer still counts as alive.
    pub(crate) fn handle_tick(&mut self, elapsed: Duration) -> bool {
        let (spoke, heard) = self.channel.handle_tick();
        self.quiet_for = if spoke { Duration::ZERO } else { self.quiet_for + elapsed };
        // Time in which this process did not run is not held against the peer.
        let unheard_for = self.unheard_for + elapsed.min(2 * TICK);
        self.unheard_for = if heard { Duration::ZERO } else { unheard_for };

        if self.quiet_for + TICK >= self.heartbeat {
            self.channel.request_ack();
            self.channel.release_memory();
            self.outbound.release_memory();
        }
        // The last packet can precede the tick that saw it by one tick, and this one can be late.
        self.unheard_for + 2 * TICK < self.timeout
    }
}
