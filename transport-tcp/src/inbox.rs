//! Reads a link's stream into a buffer of its lane, and lends the packets where they land.
//!
//! A read can end inside a frame. A hot link then keeps the buffer and reads on behind that *tail*.
//! Any other link keeps a copy of the tail alone.

use std::{mem, ops::Range};

use verbline_core::transport::Fault;

use crate::{
    frame::{Framing, MAX_FRAME, MAX_PACKET},
    socket::{Ended, Socket},
};

/// Enough to spread the cost of a read, and still within a core's second-level cache.
pub(crate) const FRAMES_PER_READ: usize = 4;
/// One more, so that a frame can be finished wherever it started.
const BUFFER: usize = (FRAMES_PER_READ + 1) * MAX_FRAME;
/// Copying a tail up to this long costs less than the shorter read behind it would.
const SHORT_TAIL: usize = 8 * 1024;

/// The buffers that no link holds. There is at most one more in all than there are hot links.
#[derive(Default)]
pub(crate) struct Buffers(Vec<Box<[u8]>>);

pub(crate) enum Stop {
    Ended(Ended),
    Garbage(Fault),
}

#[derive(Default)]
pub(crate) struct Inbox {
    pub(crate) framing: Framing,
    copied_tail: Vec<u8>,
    /// A buffer, and where the tail is in it.
    held: Option<(Box<[u8]>, Range<usize>)>,
}

impl Inbox {
    /// Makes one read of up to `frames` full frames, and returns its length.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        socket: &Socket,
        buffers: &mut Buffers,
        frames: usize,
        mut deliver: impl FnMut(&[u8]),
    ) -> Result<usize, Stop> {
        let (buffer, tail) = self.held.get_or_insert_with(|| {
            let buffer = buffers.0.pop().unwrap_or_else(|| vec![0; BUFFER].into());
            (buffer, 0..self.copied_tail.len())
        });
        // A whole number of full frames, so that a stream of them leaves no tail.
        let full = self.framing.frame_len(MAX_PACKET);
        let end = tail.start + full * ((BUFFER - tail.start) / full - 1).clamp(1, frames);
        let len = socket.receive(&mut buffer[tail.end..end]).map_err(Stop::Ended)?;
        if len == 0 {
            return Ok(0);
        }
        if !self.copied_tail.is_empty() {
            buffer[tail.clone()].copy_from_slice(&mem::take(&mut self.copied_tail));
        }
        tail.end += len;
        while let Some(packet) =
            self.framing.open(&mut buffer[tail.clone()]).map_err(Stop::Garbage)?
        {
            deliver(packet);
            tail.start += self.framing.frame_len(packet.len());
        }
        if tail.len() <= SHORT_TAIL || tail.start + MAX_FRAME > BUFFER {
            buffer.copy_within(tail.clone(), 0);
            *tail = 0..tail.len();
        }
        Ok(len)
    }

    /// Gives the buffer back, if it holds one.
    pub(crate) fn release(&mut self, buffers: &mut Buffers) {
        if let Some((buffer, tail)) = self.held.take() {
            // Otherwise nothing has arrived since the tail was copied.
            if self.copied_tail.is_empty() {
                self.copied_tail = buffer[tail].to_vec();
            }
            buffers.0.push(buffer);
        }
    }
}
