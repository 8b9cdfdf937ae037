//! Reads, writes and atomics as messages, for links and memory that have nothing better.
//!
//! The engines touch the memory only under their locks, so a revocation or a dropped future takes
//! effect at once.

use std::{collections::VecDeque, mem};

use slab::Slab;

use super::{
    grants::{Owned, Purpose},
    ops::Job,
};
use crate::{
    Error, ErrorKind,
    engine::{State, peers::Hub},
    memory::{
        WORD,
        grant::News,
        protocol::{GrantId, MOST_PARTS, Note, Refusal, SPANS_PER_PART},
        revoked,
        transfer::Direction,
    },
    transport::{Atomic, Rights, Span},
    wire::{Frame, FrameKind, HEADER, Violation},
};

/// What one request to read asks for, and all of them together. A dropped read soon stops.
const BYTES_PER_PART: usize = 1 << 20;
const BYTES_ASKED: usize = 8 * BYTES_PER_PART;
/// The grant and the offset that begin a written frame.
const DESTINATION: usize = 16;
/// With less room than this, a packet may not hold the next note.
const LONGEST_NOTE: usize = HEADER + 32 + SPANS_PER_PART * 13;
const OUTSIDE: Violation = "it reached outside a grant or its rights";

#[derive(Default)]
pub(super) struct Emulation {
    /// This end's operations with more to send, which take turns.
    sending: VecDeque<Sending>,
    parts: Slab<Part>,
    bytes_asked: usize,
    /// The peer's requests, which take turns to be answered.
    answering: VecDeque<Answer>,
    /// A packet that the link has not taken.
    unsent: Vec<u8>,
}

struct Sending {
    op: u32,
    /// The next span, and the bytes of it that are done.
    next: usize,
    done: usize,
}

/// An unanswered request.
struct Part {
    op: u32,
    /// Where the bytes still to come go.
    spans: VecDeque<Span>,
}

enum Answer {
    Read { part: u32, id: GrantId, spans: VecDeque<(u64, u32)> },
    Done { part: u32, result: Result<u64, Refusal> },
}

impl Emulation {
    pub(super) fn enqueue(&mut self, op: u32) {
        self.sending.push_back(Sending { op, next: 0, done: 0 });
    }

    pub(super) fn has_output(&self) -> bool {
        !self.unsent.is_empty() || !self.answering.is_empty() || self.may_ask()
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.has_output() && self.parts.is_empty()
    }

    fn may_ask(&self) -> bool {
        !self.sending.is_empty() && self.parts.len() < MOST_PARTS && self.bytes_asked < BYTES_ASKED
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
            // Requests get half the room that is left, so that answers cannot starve them.
            let emulation = &mut self.memory_of(index).emulation;
            let (asks, answers) = (emulation.may_ask(), !emulation.answering.is_empty());
            if asks {
                self.put_request(
                    index,
                    packet,
                    if answers { room.midpoint(packet.len()) } else { room },
                );
            }
            if answers && room - packet.len() >= HEADER + 32 {
                self.put_answer(index, packet, room);
            } else if !asks {
                break;
            }
        }
    }

    fn put_request(&mut self, index: u32, packet: &mut Vec<u8>, room: usize) {
        let mut sending = self.memory_of(index).emulation.sending.pop_front().expect("it may ask");
        let (number, is_wanted) = (sending.op, self.is_wanted(sending.op));
        let op = &mut self.memory.ops[number as usize];
        let emulation =
            &mut self.peers[index as usize].memory().expect("it has an operation").emulation;
        if !is_wanted {
            return self.settle_emulated(index, number, Ok(0));
        }
        let (id, part) = (op.grant, emulation.parts.vacant_key() as u32);
        let mut landing = VecDeque::new();
        op.began = true;
        let note = match &op.job {
            &Job::Atomic { offset, atomic } => Note::Atomic { part, id, offset, atomic },
            Job::Transfer { direction: Direction::Read, spans } => {
                let mut left = BYTES_PER_PART;
                while let Some(span) = sending.take(spans, left).filter(|_| left > 0) {
                    left -= span.len;
                    landing.push_back(span);
                    if landing.len() == SPANS_PER_PART {
                        break;
                    }
                }
                emulation.bytes_asked += BYTES_PER_PART - left;
                if sending.next < spans.len() {
                    emulation.sending.push_back(sending);
                }
                Note::Read {
                    part,
                    id,
                    spans: landing.iter().map(|span| (span.remote, span.len as u32)).collect(),
                }
            }
            Job::Transfer { direction: Direction::Write { notify }, spans } => {
                // Enough stays free for the note that ends the write.
                while let Some(left) =
                    room.checked_sub(packet.len() + 2 * HEADER + DESTINATION + 40)
                    && let Some(span) = sending.take(spans, left).filter(|_| left > 0)
                {
                    packet.extend(Frame::header_of(FrameKind::Written, 0, DESTINATION + span.len));
                    packet.extend([id.0, span.remote].map(u64::to_le_bytes).as_flattened());
                    let local = op.local.as_ref().expect("it is wanted");
                    local.pages.append_to(span.local..span.local + span.len, packet);
                }
                if sending.next < spans.len() {
                    return emulation.sending.push_back(sending);
                }
                Note::Sync { part, id, notify: *notify }
            }
        };
        emulation.parts.insert(Part { op: number, spans: landing });
        put_note(packet, &note);
    }

    fn put_answer(&mut self, index: u32, packet: &mut Vec<u8>, room: usize) {
        let answer = self.memory_of(index).emulation.answering.pop_front().expect("it has one");
        let (part, id, mut spans) = match answer {
            Answer::Done { part, result } => return put_note(packet, &Note::Done { part, result }),
            Answer::Read { part, id, spans } => (part, id, spans),
        };
        let Some(Owned { store, range, .. }) = self.granted_to(index, id) else {
            return put_note(packet, &Note::Done { part, result: Err(Refusal::Revoked) });
        };
        let frame = packet.len();
        packet.extend([0; HEADER]);
        while let Some((offset, len)) = spans.front_mut().filter(|_| packet.len() < room) {
            let (start, taken) =
                (range.start + *offset as usize, (room - packet.len()).min(*len as usize));
            store.pages.append_to(start..start + taken, packet);
            (*offset, *len) = (*offset + taken as u64, *len - taken as u32);
            spans.pop_front_if(|(_, len)| *len == 0);
        }
        let fetched = Frame::header_of(FrameKind::Fetched, part, packet.len() - frame - HEADER);
        packet[frame..][..HEADER].copy_from_slice(&fetched);
        if !spans.is_empty() {
            self.memory_of(index).emulation.answering.push_back(Answer::Read { part, id, spans });
        }
    }

    /// The last bytes of a part end it.
    pub(super) fn handle_fetched(
        &mut self,
        index: u32,
        part: u32,
        mut bytes: &[u8],
    ) -> Result<(), Violation> {
        const UNASKED: Violation = "it sent bytes that were not asked for";
        let emulation = &mut self.memory_of(index).emulation;
        let number =
            emulation.parts.get(part as usize).filter(|it| !it.spans.is_empty()).ok_or(UNASKED)?.op;
        let is_wanted = self.is_wanted(number);
        let local = self.memory.ops[number as usize].local.as_ref().filter(|_| is_wanted);
        let emulation = &mut self.peers[index as usize].memory().expect("it has a part").emulation;
        let spans = &mut emulation.parts[part as usize].spans;
        while !bytes.is_empty() {
            let span = spans.front_mut().ok_or(UNASKED)?;
            let piece = bytes.split_off(..span.len.min(bytes.len())).expect("it is within bounds");
            local.inspect(|local| local.pages.write(span.local, piece));
            (span.local, span.len) = (span.local + piece.len(), span.len - piece.len());
            emulation.bytes_asked -= piece.len();
            spans.pop_front_if(|span| span.len == 0);
        }
        if spans.is_empty() { self.handle_done(index, part, Ok(0)) } else { Ok(()) }
    }

    pub(super) fn handle_done(
        &mut self,
        index: u32,
        part: u32,
        result: Result<u64, Refusal>,
    ) -> Result<(), Violation> {
        let emulation = &mut self.memory_of(index).emulation;
        let Part { op, spans } = emulation
            .parts
            .try_remove(part as usize)
            .ok_or("it answered a request that was not made")?;
        emulation.bytes_asked -= spans.iter().map(|span| span.len).sum::<usize>();
        if result.is_ok() && !spans.is_empty() {
            return Err("it cut a read short");
        }
        self.settle_emulated(index, op, result.map_err(Error::from));
        Ok(())
    }

    /// Ends an operation once nothing of it is left to send or to be answered.
    fn settle_emulated(&mut self, index: u32, op: u32, result: Result<u64, Error>) {
        let (is_split, failure) = {
            let op = &mut self.memory.ops[op as usize];
            let is_read = matches!(op.job, Job::Transfer { direction: Direction::Read, .. });
            (is_read, op.failure.take())
        };
        let result = failure.map_or(result, Err);
        let emulation = &mut self.memory_of(index).emulation;
        let is_open = is_split
            && (emulation.parts.iter().any(|(_, part)| part.op == op)
                || emulation.sending.iter().any(|sending| sending.op == op));
        if is_open {
            self.memory.ops[op as usize].failure = result.err();
        } else {
            self.finish_op(op, result);
        }
    }

    pub(super) fn handle_written(&mut self, index: u32, body: &[u8]) -> Result<(), Violation> {
        let (destination, bytes) = body.split_first_chunk::<DESTINATION>().ok_or(OUTSIDE)?;
        let destination = u128::from_le_bytes(*destination);
        let (id, offset) = (GrantId(destination as u64), (destination >> 64) as u64);
        // The note that follows tells the writer of a revocation.
        if let Some(grant) = self.granted_to(index, id) {
            grant.store.pages.write(grant.locate(offset, bytes.len(), Rights::WRITE)?, bytes);
        }
        Ok(())
    }

    pub(super) fn handle_read(
        &mut self,
        index: u32,
        part: u32,
        id: GrantId,
        spans: Vec<(u64, u32)>,
    ) -> Result<(), Violation> {
        if !(1..=SPANS_PER_PART).contains(&spans.len()) {
            return Err(OUTSIDE);
        }
        if let Some(grant) = self.granted_to(index, id) {
            spans.iter().try_for_each(|&(offset, len)| {
                grant.locate(offset, len as usize, Rights::READ).map(drop)
            })?;
            return self.answer(index, Answer::Read { part, id, spans: spans.into() });
        }
        self.answer(index, Answer::Done { part, result: Err(Refusal::Revoked) })
    }

    pub(super) fn handle_sync(
        &mut self,
        index: u32,
        part: u32,
        id: GrantId,
        notify: Option<u64>,
    ) -> Result<(), Violation> {
        let news = self.granted_to(index, id).map(|grant| match &grant.purpose {
            Purpose::Shared { news, .. } if grant.rights.allow(Rights::WRITE) => Ok(news.clone()),
            _ => Err(OUTSIDE),
        });
        let result = match (news.transpose()?, notify) {
            (None, _) => Err(Refusal::Revoked),
            (Some(news), Some(value)) if !news.notify(value, &mut self.inbox.wakers) => {
                Err(Refusal::TooManyNotifications)
            }
            _ => Ok(0),
        };
        self.answer(index, Answer::Done { part, result })
    }

    pub(super) fn handle_atomic(
        &mut self,
        index: u32,
        part: u32,
        id: GrantId,
        offset: u64,
        atomic: Atomic,
    ) -> Result<(), Violation> {
        let result = match self.granted_to(index, id) {
            Some(grant) => {
                let word = grant.locate(offset, WORD, Rights::ATOMIC)?;
                let (Purpose::Shared { sharing, .. }, 0) = (&grant.purpose, offset % WORD as u64)
                else {
                    return Err(OUTSIDE);
                };
                sharing.apply(&grant.store, word, atomic).map_err(|_| Refusal::AdapterFailed)
            }
            None => Err(Refusal::Revoked),
        };
        self.answer(index, Answer::Done { part, result })
    }

    fn answer(&mut self, index: u32, answer: Answer) -> Result<(), Violation> {
        let answering = &mut self.memory_of(index).emulation.answering;
        answering.push_back(answer);
        (answering.len() <= MOST_PARTS).then_some(()).ok_or("it has too many requests unanswered")
    }
}

impl Sending {
    /// Takes the next bytes of `spans`, at most `most` of them.
    fn take(&mut self, spans: &[Span], most: usize) -> Option<Span> {
        let (span, done) = (spans.get(self.next)?, self.done);
        let len = most.min(span.len - done);
        (self.next, self.done) =
            if done + len == span.len { (self.next + 1, 0) } else { (self.next, done + len) };
        Some(Span { local: span.local + done, remote: span.remote + done as u64, len })
    }
}

impl Owned {
    /// Where in the store a peer's access starts, if the grant allows it.
    fn locate(&self, offset: u64, len: usize, right: Rights) -> Result<usize, Violation> {
        let fits = offset.checked_add(len as u64).is_some_and(|end| end <= self.range.len() as u64);
        (fits && self.rights.allow(right))
            .then(|| self.range.start + offset as usize)
            .ok_or(OUTSIDE)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Revoked => revoked(),
            Refusal::TooManyNotifications => {
                let most = News::MOST_NOTIFICATIONS;
                let message =
                    format!("the bytes are written, and the owner has {most} notifications unread");
                Self::new(ErrorKind::Overloaded, message)
            }
            Refusal::AdapterFailed => {
                Self::new(ErrorKind::OutcomeUnknown, "the owner's adapter failed")
            }
        }
    }
}

fn put_note(packet: &mut Vec<u8>, note: &Note) {
    let frame = packet.len();
    packet.extend([0; HEADER]);
    postcard::to_io(note, &mut *packet).expect("a vector takes any note");
    let header = Frame::header_of(FrameKind::Note, 0, packet.len() - frame - HEADER);
    packet[frame..][..HEADER].copy_from_slice(&header);
}
