//! The frames of one link that the kernel has not taken yet.

use std::{collections::VecDeque, io::IoSlice};

use arrayvec::ArrayVec;
use bytes::{Buf, Bytes};
use rustix::io::Errno;

use crate::{
    frame::MAX_FRAME,
    socket::{Interest, Socket},
};

/// An outbox takes this much, and then no more until it is empty. A message of 1 MiB is one write.
const CAPACITY: usize = 18 * MAX_FRAME;
/// Once a write has left some behind, more would only be in the way of small packets.
const CAPACITY_WHEN_STALLED: usize = 4 * MAX_FRAME;
/// The most bodies that are kept instead of copied.
const MAX_SHARED: usize = 32;

#[derive(Default)]
pub(crate) struct Outbox {
    /// Frames and the starts of frames. Its length only grows, so that nothing is zeroed twice.
    pub(crate) own: Vec<u8>,
    sent: usize,
    filled: usize,
    /// Bodies, each with the place in `own` that it goes before.
    shared: VecDeque<(usize, Bytes)>,
    /// What was put in since it was last empty.
    taken: usize,
    stalled: bool,
}

impl Outbox {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.taken == 0
    }

    #[inline]
    pub(crate) fn has_room(&self, frame: usize) -> bool {
        let capacity = if self.stalled { CAPACITY_WHEN_STALLED } else { CAPACITY };
        self.taken + frame <= capacity && self.shared.len() < MAX_SHARED
    }

    /// What its socket waits for.
    pub(crate) fn interest(&self) -> Interest {
        if self.is_empty() { Interest::IN } else { Interest::IN | Interest::OUT }
    }

    /// The next `len` bytes, which count once they are [appended](Self::append).
    #[inline]
    pub(crate) fn room(&mut self, len: usize) -> &mut [u8] {
        if self.own.len() < self.filled + len {
            self.own.resize(self.filled + len, 0);
        }
        &mut self.own[self.filled..][..len]
    }

    #[inline]
    pub(crate) fn append(&mut self, len: usize) {
        self.filled += len;
        self.taken += len;
    }

    pub(crate) fn append_shared(&mut self, body: Bytes) {
        self.taken += body.len();
        self.shared.push_back((self.filled, body));
    }

    /// Makes one write, which ends with the part that reaches `enough`. Returns its length.
    #[inline]
    pub(crate) fn send(&mut self, socket: &Socket, enough: usize) -> Result<usize, Errno> {
        if self.is_empty() {
            return Ok(0);
        }
        let len = if self.shared.is_empty() {
            socket.send(&[self.own_part(self.sent, enough)])?
        } else {
            socket.send(&self.parts(enough))?
        };
        self.consume(len);
        self.stalled = !self.is_empty();
        Ok(len)
    }

    pub(crate) fn clear(&mut self) {
        self.shared.clear();
        (self.sent, self.filled, self.taken) = (0, 0, 0);
    }

    #[inline]
    fn own_part(&self, from: usize, enough: usize) -> IoSlice<'_> {
        IoSlice::new(&self.own[from..][..enough.min(self.filled - from)])
    }

    fn parts(&self, mut enough: usize) -> ArrayVec<IoSlice<'_>, { 2 * MAX_SHARED + 1 }> {
        let (mut parts, mut from) = (ArrayVec::new(), self.sent);
        for (place, body) in &self.shared {
            parts.extend([&self.own[from..*place], body].map(IoSlice::new));
            enough = enough.saturating_sub(place - from + body.len());
            if enough == 0 {
                return parts;
            }
            from = *place;
        }
        parts.push(self.own_part(from, enough));
        parts
    }

    #[inline]
    fn consume(&mut self, mut len: usize) {
        while let Some((place, body)) = self.shared.front_mut()
            && let Some(of_body) = len.checked_sub(*place - self.sent)
        {
            self.sent = *place;
            if of_body < body.len() {
                return body.advance(of_body);
            }
            len = of_body - body.len();
            self.shared.pop_front();
        }
        self.sent += len;
        if self.sent == self.filled && self.shared.is_empty() {
            self.clear();
        }
    }
}
