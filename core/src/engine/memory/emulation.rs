//! Reads, writes and atomics as messages, for links and memory that have nothing better.
//!
//! The engines touch the memory only under their locks, so a revocation or a dropped future takes
//! effect at once.

use std::{collections::VecDeque, mem};

use super::{answering::Answer, asking::Asking};
use crate::{
    engine::{State, peers::Hub},
    memory::protocol::{Note, SPANS_PER_PART},
    wire::{Frame, FrameKind, HEADER},
};

/// The frame of any note of emulation but a request to read.
pub(super) const SHORT_NOTE: usize = HEADER + 56;
/// With less room than this, a packet may not hold the next note.
const LONGEST_NOTE: usize = SHORT_NOTE + SPANS_PER_PART * 13;

#[derive(Default)]
pub(super) struct Emulation {
    pub(super) asking: Asking,
    /// The peer's requests, which take turns to be answered.
    pub(super) answering: VecDeque<Answer>,
    /// A packet that the link has not taken.
    unsent: Vec<u8>,
}

impl Emulation {
    pub(super) fn has_output(&self) -> bool {
        !self.unsent.is_empty() || !self.answering.is_empty() || self.asking.may_ask()
    }
}

impl State {
    /// Sends up to `packets`, and returns whether the link would take more that is ready.
    pub(in crate::engine) fn flush_emulation(&mut self, index: u32, packets: usize) -> bool {
        for _ in 0..packets {
            let peer = &mut self.hub.peers[index as usize];
            let room = peer.session.piece() + HEADER;
            let Some(memory) = peer.memory().filter(|it| it.emulation.has_output()) else {
                return false;
            };
            let mut packet = mem::take(&mut memory.emulation.unsent);
            if packet.is_empty() {
                packet = self.hub.pool.take(room);
                self.hub.fill_packet(index, &mut packet, room);
            }
            let session = &mut self.hub.peers[index as usize].session;
            if let Err(unsent) = session.send_packet(&mut self.lanes, packet, &self.hub.pool) {
                self.hub.memory_of(index).emulation.unsent = unsent;
                return false;
            }
        }
        true
    }
}

impl Hub {
    fn fill_packet(&mut self, index: u32, packet: &mut Vec<u8>, room: usize) {
        while room - packet.len() >= LONGEST_NOTE {
            let emulation = &mut self.memory_of(index).emulation;
            let (asks, answers) = (emulation.asking.may_ask(), !emulation.answering.is_empty());
            if asks {
                // Each gets half of the room that is left, so that neither starves.
                let end = if answers { room.midpoint(packet.len()) } else { room };
                self.put_request(index, packet, end);
            }
            if answers && room - packet.len() >= SHORT_NOTE {
                self.put_answer(index, packet, room);
            } else if !asks {
                break;
            }
        }
    }
}

pub(super) fn put_note(packet: &mut Vec<u8>, note: &Note) {
    put_frame(packet, FrameKind::Note, 0, |packet| {
        postcard::to_io(note, packet).expect("a vector takes any note");
    });
}

pub(super) fn put_frame(
    packet: &mut Vec<u8>,
    kind: FrameKind,
    call: u32,
    put_body: impl FnOnce(&mut Vec<u8>),
) {
    let start = packet.len();
    packet.extend([0; HEADER]);
    put_body(packet);
    let header = Frame::header_of(kind, call, packet.len() - start - HEADER);
    packet[start..][..HEADER].copy_from_slice(&header);
}
