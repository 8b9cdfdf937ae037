//! Where a message is encoded.

use std::{borrow::Cow, mem};

use arrayvec::ArrayVec;

use crate::buffer::{Pool, append};

/// Little enough to lie in the frame of every future that makes a call.
pub(crate) const ROOM: usize = 1024;
/// It is not initialised, so it is free to make.
pub(crate) type Room = ArrayVec<u8, ROOM>;

/// Collects the bytes of a message. A short one never leaves the stack.
pub struct Writer<'a> {
    /// The latest bytes.
    tail: &'a mut Room,
    /// The bytes before those, once the message has outgrown its room.
    spilled: Option<Vec<u8>>,
    pool: &'a Pool,
}

/// The message is over the size limit.
#[derive(Clone, Copy, Debug)]
pub struct Overflow;

impl<'a> Writer<'a> {
    /// `room` must be empty.
    #[inline(always)]
    pub(crate) fn new(room: &'a mut Room, pool: &'a Pool) -> Self {
        Self { tail: room, spilled: None, pool }
    }

    /// Appends bytes.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Overflow> {
        self.tail.try_extend_from_slice(bytes).or_else(|_| self.spill(bytes))
    }

    #[cold]
    fn spill(&mut self, bytes: &[u8]) -> Result<(), Overflow> {
        let spilled = self.spilled.get_or_insert_default();
        let len = spilled.len() + self.tail.len() + bytes.len();
        if len > self.pool.longest_body() {
            return Err(Overflow);
        }
        if len > spilled.capacity() {
            let mut larger = self.pool.take(len);
            append(&mut larger, spilled);
            self.pool.give(mem::replace(spilled, larger));
        }
        spilled.extend_from_slice(self.tail);
        append(spilled, bytes);
        self.tail.clear();
        Ok(())
    }

    /// The message, if it is all in its room.
    #[inline(always)]
    pub(crate) fn short(&self) -> Option<&[u8]> {
        self.spilled.is_none().then_some(self.tail)
    }

    /// Starts again after a short message.
    #[inline(always)]
    pub(crate) fn restart(&mut self) {
        self.tail.clear();
    }

    /// Starts again after any message.
    pub(crate) fn discard(&mut self) {
        self.spilled = None;
        self.restart();
    }

    /// The message, of any size.
    pub(crate) fn finish(&mut self) -> Result<Cow<'_, [u8]>, Overflow> {
        if self.spilled.is_some() {
            self.spill(&[])?;
        }
        Ok(self.spilled.take().map_or(Cow::Borrowed(self.tail), Cow::Owned))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_bytes_however_it_is_written_and_stops_at_the_limit() {
        const LIMIT: usize = 40_000;
        let (pool, mut room) = (Pool::new(LIMIT), Room::new());
        let mut writer = Writer::new(&mut room, &pool);
        let bytes: Vec<u8> = (0..=LIMIT).map(|at| (at % 251) as u8).collect();
        for len in [0, ROOM, ROOM + 1, LIMIT, LIMIT + 1] {
            for step in [1, 999, LIMIT] {
                writer.discard();
                let written = bytes[..len].chunks(step).try_for_each(|chunk| writer.write(chunk));
                assert_eq!(writer.short().is_some(), len <= ROOM);
                let message = written.and_then(|()| writer.finish()).ok();
                assert_eq!(message.as_deref(), (len <= LIMIT).then_some(&bytes[..len]));
            }
        }
    }
}
