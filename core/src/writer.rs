//! Where a message is encoded.

use std::{borrow::Cow, mem};

use arrayvec::ArrayVec;

use crate::{buffer::Pool, wire::LONGEST_WHOLE};

/// Room for any message that travels as one frame. It is not initialised, so it is free to make.
pub(crate) type Whole = ArrayVec<u8, LONGEST_WHOLE>;

/// Collects the bytes of a message. A small one never leaves the stack.
pub struct Writer<'a> {
    /// The latest bytes.
    tail: &'a mut Whole,
    /// The bytes before those, once the message has proved to be large.
    large: Option<Vec<u8>>,
    pool: &'a Pool,
}

/// The message is over the size limit.
#[derive(Clone, Copy, Debug)]
pub struct Overflow;

impl<'a> Writer<'a> {
    /// `room` must be empty.
    #[inline(always)]
    pub(crate) fn new(room: &'a mut Whole, pool: &'a Pool) -> Self {
        Self { tail: room, large: None, pool }
    }

    /// Appends bytes.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Overflow> {
        self.tail.try_extend_from_slice(bytes).or_else(|_| self.spill(bytes))
    }

    #[cold]
    fn spill(&mut self, bytes: &[u8]) -> Result<(), Overflow> {
        let large = self.large.get_or_insert_default();
        let len = large.len() + self.tail.len() + bytes.len();
        if len > self.pool.longest_body() {
            return Err(Overflow);
        }
        if len > large.capacity() {
            let mut larger = self.pool.take(len);
            larger.extend_from_slice(large);
            self.pool.give(mem::replace(large, larger));
        }
        large.extend_from_slice(self.tail);
        large.extend_from_slice(bytes);
        self.tail.clear();
        Ok(())
    }

    /// The message, if it is small.
    #[inline(always)]
    pub(crate) fn small(&self) -> Option<&[u8]> {
        self.large.is_none().then_some(self.tail)
    }

    /// Starts again after a small message.
    #[inline(always)]
    pub(crate) fn restart(&mut self) {
        self.tail.clear();
    }

    /// Starts again after any message.
    pub(crate) fn discard(&mut self) {
        self.large = None;
        self.restart();
    }

    /// The message, of any size.
    pub(crate) fn finish(&mut self) -> Result<Cow<'_, [u8]>, Overflow> {
        if self.large.is_some() {
            self.spill(&[])?;
        }
        Ok(self.large.take().map_or(Cow::Borrowed(self.tail), Cow::Owned))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_bytes_however_it_is_written_and_stops_at_the_limit() {
        const LIMIT: usize = 40_000;
        let (pool, mut room) = (Pool::new(LIMIT), Whole::new());
        let mut writer = Writer::new(&mut room, &pool);
        let bytes: Vec<u8> = (0..=LIMIT).map(|at| (at % 251) as u8).collect();
        for len in [0, LONGEST_WHOLE, LONGEST_WHOLE + 1, LIMIT, LIMIT + 1] {
            for step in [1, 999, LIMIT] {
                writer.discard();
                let written = bytes[..len].chunks(step).try_for_each(|chunk| writer.write(chunk));
                assert_eq!(writer.small().is_some(), len <= LONGEST_WHOLE);
                let message = written.and_then(|()| writer.finish()).ok();
                assert_eq!(message.as_deref(), (len <= LIMIT).then_some(&bytes[..len]));
            }
        }
    }
}
