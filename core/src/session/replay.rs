//! The packets that the peer has not acknowledged, kept to be sent again on a new link.

use std::collections::VecDeque;

use crate::wire::Violation;

/// Bounded by the peer's window.
#[derive(Default)]
pub(super) struct Replay {
    /// The number of the oldest packet kept.
    first: u32,
    lengths: VecDeque<usize>,
    bytes: VecDeque<u8>,
}

impl Replay {
    /// The number of the oldest packet that is not acknowledged.
    #[inline]
    pub(super) fn first(&self) -> u32 {
        self.first
    }

    /// The number that the next new packet gets.
    #[inline]
    pub(super) fn end(&self) -> u32 {
        self.first.wrapping_add(self.lengths.len() as u32)
    }

    #[inline]
    pub(super) fn keep(&mut self, head: &[u8], body: &[u8]) {
        self.lengths.push_back(head.len() + body.len());
        self.bytes.extend(head);
        self.bytes.extend(body);
    }

    /// Forgets the packets before number `received`. The peer cannot have any from `sent` on.
    #[inline]
    pub(super) fn acknowledge(&mut self, received: u32, sent: u32) -> Result<(), Violation> {
        let count = received.wrapping_sub(self.first);
        if count > sent.wrapping_sub(self.first) {
            return Err("it acknowledged a packet that was never sent");
        }
        let len: usize = self.lengths.drain(..count as usize).sum();
        self.bytes.drain(..len);
        self.first = received;
        Ok(())
    }

    pub(super) fn packet(&mut self, number: u32) -> &[u8] {
        let index = number.wrapping_sub(self.first) as usize;
        let start: usize = self.lengths.range(..index).sum();
        &self.bytes.make_contiguous()[start..][..self.lengths[index]]
    }

    pub(super) fn release_memory(&mut self) {
        self.lengths.shrink_to_fit();
        self.bytes.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_keep_their_numbers_across_the_wrap() {
        let mut replay = Replay { first: u32::MAX - 1, ..Replay::default() };
        for body in ["a", "bb", "ccc", "dddd"] {
            replay.keep(b">", body.as_bytes());
        }
        assert_eq!(replay.end(), 2);
        assert!(replay.acknowledge(2, 1).is_err());
        replay.acknowledge(0, 2).unwrap();
        assert!(replay.acknowledge(u32::MAX, 2).is_err());
        assert_eq!(replay.packet(0), b">ccc");
        assert_eq!(replay.packet(1), b">dddd");
    }
}
