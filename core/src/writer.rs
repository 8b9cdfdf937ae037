//! Where a message is encoded.

use std::{io, mem};

use arrayvec::ArrayVec;
use bytes::Bytes;

use crate::{
    Blob, Body,
    body::Data,
    buffer::{Pool, append},
    wire::LONGEST_WHOLE,
};

/// Little enough to lie in the frame of every future that makes a call.
pub(crate) const ROOM: usize = 1024;
/// It is not initialised, so it is free to make.
pub(crate) type Room = ArrayVec<u8, ROOM>;

/// Collects the bytes of a message. A short one never leaves the stack.
pub struct Writer<'a> {
    /// The latest bytes.
    tail: &'a mut Room,
    /// The bytes before those, once the message has outgrown its room.
    spilled: Option<Body>,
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

    /// Appends the low `len` bytes of `block`, by a copy of fixed size.
    #[inline(always)]
    pub fn write_low(&mut self, block: u128, len: usize) -> Result<(), Overflow> {
        // By value, so that the block stays in registers. Reloading it would stall the processor.
        #[cold]
        #[inline(never)]
        fn spill(writer: &mut Writer<'_>, block: u128, len: usize) -> Result<(), Overflow> {
            writer.spill(&block.to_le_bytes()[..len])
        }
        let end = self.tail.len() + len;
        if self.tail.try_extend_from_slice(&block.to_le_bytes()).is_err() {
            return spill(self, block, len);
        }
        self.tail.truncate(end);
        Ok(())
    }

    /// Takes `bytes` as the value of a field, without copying them. At most [`Blob::MOST`] fields
    /// can go so, each with at least [`Blob::SHORTEST`] bytes.
    pub fn attach(&mut self, field: u32, bytes: Bytes) {
        let blob = Blob { field, data: Data::Shared(bytes) };
        self.spilled.get_or_insert_default().blobs.push(blob);
    }

    /// Appends a message that is already encoded.
    pub fn append(&mut self, Body { head, blobs }: Body) -> Result<(), Overflow> {
        blobs.into_iter().for_each(|blob| self.attach(blob.field, blob.into_bytes()));
        let written = self.write(&head);
        self.pool.give(head);
        written
    }

    #[cold]
    fn spill(&mut self, bytes: &[u8]) -> Result<(), Overflow> {
        let spilled = self.spilled.get_or_insert_default();
        let more = self.tail.len() + bytes.len();
        if spilled.size() + more > self.pool.longest_body() {
            return Err(Overflow);
        }
        let head = &mut spilled.head;
        if head.len() + more > head.capacity() {
            // Twice the room at least, which the pool keeps.
            let mut larger = self.pool.take((head.len() + more).max(2 * ROOM));
            append(&mut larger, head);
            self.pool.give(mem::replace(head, larger));
        }
        head.extend_from_slice(self.tail);
        append(head, bytes);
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
        if let Some(spilled) = self.spilled.take() {
            self.pool.give(spilled.head);
        }
        self.restart();
    }

    /// Ends the message, and lends it if it is large.
    pub(crate) fn seal(&mut self) -> Result<Option<&mut Body>, Overflow> {
        if self.spilled.is_some() {
            self.spill(&[])?;
        }
        Ok(self.spilled.as_mut().filter(|body| body.size() > LONGEST_WHOLE))
    }

    /// A sealed message, if it fits one frame.
    pub(crate) fn whole(&self) -> Option<&[u8]> {
        match &self.spilled {
            None => Some(self.tail),
            Some(body) => (body.size() <= LONGEST_WHOLE).then_some(&body.head),
        }
    }

    /// Ends the message, and takes it.
    pub(crate) fn take(&mut self) -> Result<Body, Overflow> {
        self.seal()?;
        Ok(self.spilled.take().unwrap_or_else(|| self.tail.take().to_vec().into()))
    }
}

impl io::Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Writer::write(self, bytes)
            .map(|()| bytes.len())
            .map_err(|_| io::ErrorKind::StorageFull.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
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
                let message = written.and_then(|()| writer.take()).ok().map(|body| body.head);
                assert_eq!(message.as_deref(), (len <= LIMIT).then_some(&bytes[..len]));
            }
        }
    }
}
