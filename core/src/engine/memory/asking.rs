//! Emulation at the end that operates: it cuts operations into requests, and takes their answers.

use std::{collections::VecDeque, iter, mem};

use slab::Slab;

use super::{
    emulation::{SHORT_NOTE, put_frame, put_note},
    ops::Job,
};
use crate::{
    Error,
    engine::peers::Hub,
    memory::{
        protocol::{DESTINATION, MOST_PARTS, Note, Refusal, SPANS_PER_PART},
        transfer::Direction,
    },
    transport::Span,
    wire::{FrameKind, HEADER, Violation},
};

/// What one request to read asks for, and all of them together. A dropped read soon stops.
const BYTES_PER_PART: usize = 1 << 20;
const BYTES_ASKED: usize = 8 * BYTES_PER_PART;

#[derive(Default)]
pub(super) struct Asking {
    /// The operations with more to send, which take turns.
    sending: VecDeque<Sending>,
    parts: Slab<Part>,
    bytes_asked: usize,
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

impl Asking {
    pub(super) fn enqueue(&mut self, op: u32) {
        self.sending.push_back(Sending { op, next: 0, done: 0 });
    }

    pub(super) fn may_ask(&self) -> bool {
        !self.sending.is_empty() && self.parts.len() < MOST_PARTS && self.bytes_asked < BYTES_ASKED
    }
}

impl Sending {
    /// Takes the next bytes of `spans`, at most `most` of them.
    fn take(&mut self, spans: &[Span], most: usize) -> Option<Span> {
        let (span, done) = (spans.get(self.next).filter(|_| most > 0)?, self.done);
        let len = most.min(span.len - done);
        (self.next, self.done) =
            if done + len == span.len { (self.next + 1, 0) } else { (self.next, done + len) };
        Some(Span { local: span.local + done, remote: span.remote + done as u64, len })
    }
}

impl Hub {
    fn asking(&mut self, index: u32) -> &mut Asking {
        &mut self.memory_of(index).emulation.asking
    }

    /// Adds what comes next of the first operation. Written bytes stop at `end`.
    pub(super) fn put_request(&mut self, index: u32, packet: &mut Vec<u8>, end: usize) {
        let mut sending = self.asking(index).sending.pop_front().expect("it may ask");
        let number = sending.op;
        if !self.is_wanted(number) {
            return self.leave_emulated(number, Ok(0));
        }
        let op = &mut self.memory.ops[number as usize];
        let memory = self.peers[index as usize].memory().expect("it has an operation");
        let asking = &mut memory.emulation.asking;
        let (id, part, mut landing) = (op.grant, asking.parts.vacant_key() as u32, VecDeque::new());
        op.began = true;
        let note = match &op.job {
            &Job::Atomic { offset, atomic, .. } => Note::Atomic { part, id, offset, atomic },
            Job::Transfer { direction: Direction::Read, spans } => {
                let mut left = BYTES_PER_PART;
                let next = || sending.take(spans, left).inspect(|span| left -= span.len);
                landing.extend(iter::from_fn(next).take(SPANS_PER_PART));
                asking.bytes_asked += BYTES_PER_PART - left;
                if sending.next < spans.len() {
                    op.threads += 1;
                    asking.sending.push_back(sending);
                }
                let spans = landing.iter().map(|span| (span.remote, span.len as u32)).collect();
                Note::Read { part, id, spans }
            }
            Job::Transfer { direction: Direction::Write { notify }, spans } => {
                let pages = &op.local.as_ref().expect("it is wanted").pages;
                // Enough stays free for the note that ends the write.
                let end = end.saturating_sub(HEADER + DESTINATION + SHORT_NOTE);
                while let Some(span) = sending.take(spans, end.saturating_sub(packet.len())) {
                    put_frame(packet, FrameKind::Written, 0, |packet| {
                        packet.extend([id.0, span.remote].map(u64::to_le_bytes).as_flattened());
                        pages.append_to(span.local..span.local + span.len, packet);
                    });
                }
                if sending.next < spans.len() {
                    return asking.sending.push_back(sending);
                }
                Note::Sync { part, id, notify: *notify }
            }
        };
        asking.parts.insert(Part { op: number, spans: landing });
        put_note(packet, &note);
    }

    /// The last bytes of a part end it.
    pub(super) fn handle_fetched(
        &mut self,
        index: u32,
        part: u32,
        mut bytes: &[u8],
    ) -> Result<(), Violation> {
        const UNASKED: Violation = "it sent bytes that were not asked for";
        let asked = self.asking(index).parts.get(part as usize);
        let number = asked.filter(|it| !it.spans.is_empty()).ok_or(UNASKED)?.op;
        let is_wanted = self.is_wanted(number);
        let local = self.memory.ops[number as usize].local.as_ref().filter(|_| is_wanted);
        let memory = self.peers[index as usize].memory().expect("it has a part");
        let Asking { parts, bytes_asked, .. } = &mut memory.emulation.asking;
        let spans = &mut parts[part as usize].spans;
        while !bytes.is_empty() {
            let span = spans.front_mut().ok_or(UNASKED)?;
            let piece = bytes.split_off(..span.len.min(bytes.len())).expect("it is within bounds");
            local.inspect(|local| local.pages.write(span.local, piece));
            (span.local, span.len) = (span.local + piece.len(), span.len - piece.len());
            *bytes_asked -= piece.len();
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
        let asking = self.asking(index);
        let Part { op, spans } = asking
            .parts
            .try_remove(part as usize)
            .ok_or("it answered a request that was not made")?;
        asking.bytes_asked -= spans.iter().map(|span| span.len).sum::<usize>();
        if result.is_ok() && !spans.is_empty() {
            return Err("it cut a read short");
        }
        self.leave_emulated(op, result.map_err(Error::from));
        Ok(())
    }

    /// Frees the operations that timed out or were dropped while they waited for their turn.
    pub(super) fn forget_unwanted_requests(&mut self, index: u32) {
        for sending in mem::take(&mut self.asking(index).sending) {
            match self.is_wanted(sending.op) {
                true => self.asking(index).sending.push_back(sending),
                false => self.leave_emulated(sending.op, Ok(0)),
            }
        }
    }

    /// Ends one thread of an operation. A failure is reported at once, and stops the others.
    fn leave_emulated(&mut self, number: u32, result: Result<u64, Error>) {
        let op = &mut self.memory.ops[number as usize];
        op.threads -= 1;
        if op.threads == 0 {
            self.finish_op(number, result);
        } else if let Err(error) = result {
            self.conclude_op(number, Err(error));
        }
    }
}
