//! A ring of packets from one process to another.
//!
//! A packet starts on a cache line, with a header word that holds its length and the number of
//! the lap. The reader polls that word, so a small packet and its ready flag arrive in one
//! transfer. A packet that starts near the end runs on into an overhang instead of wrapping.
//!
//! Either end can ask to be woken: it sets its flag, fences, and looks at the ring again. The other
//! end changes the ring, fences, and looks at the flag. One of the two sees the other.
#![allow(unsafe_code)]

use std::{
    mem, slice,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use crate::system::{Mapping, PACKET_LINES, RING_LINES as LINES};

const LINE: usize = 64;
pub(crate) const MAX_PACKET: usize = PACKET_LINES * LINE - HEADER;
const HEADER: usize = size_of::<u32>();

// Each word has a pair of lines to itself, since processors fetch lines in pairs.
const READ_POSITION: usize = 0;
const READER_SLEEPS: usize = 2 * LINE;
const WRITER_SLEEPS: usize = 4 * LINE;
const FIRST_LINE: usize = 4096;

pub(crate) type Memory = Mapping<{ FIRST_LINE + LINES as usize * LINE + HEADER + MAX_PACKET }>;

/// A count of lines, which wraps. It starts on lap 1, so that zeroed memory holds no packet.
#[derive(Clone, Copy)]
struct Position(u32);

impl Position {
    const START: Self = Self(LINES);

    #[inline]
    fn line(self) -> usize {
        (self.0 % LINES) as usize
    }

    #[inline]
    fn offset(self) -> usize {
        FIRST_LINE + self.line() * LINE
    }

    #[inline]
    fn lap(self) -> u16 {
        (self.0 / LINES) as u16
    }

    /// Where the packet after one of `len` bytes here starts.
    #[inline]
    fn after(self, len: usize) -> Self {
        let lines = (HEADER + len).div_ceil(LINE) as u32;
        Self(self.0.wrapping_add(lines.min(LINES - self.0 % LINES)))
    }
}

/// Takes a request to be woken.
#[inline]
fn take(memory: &Memory, flag: usize) -> bool {
    let flag = memory.word(flag);
    flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0
}

/// The header word made no sense.
#[derive(Debug)]
pub(crate) struct Scribbled;

pub(crate) struct Reader {
    memory: Memory,
    position: Position,
}

impl Reader {
    pub(crate) fn new(memory: Memory) -> Self {
        memory.word(READ_POSITION).store(Position::START.0, Relaxed);
        Self { memory, position: Position::START }
    }

    /// The length in the next header, once it is there.
    #[inline]
    pub(crate) fn peek(&self) -> Option<usize> {
        // Pairs with the release store in `commit`.
        let header = self.memory.word(self.position.offset()).load(Acquire);
        (header as u16 == self.position.lap()).then_some((header >> 16) as usize)
    }

    /// Lends the next packet to `receive`, and returns whether there was one.
    #[inline]
    pub(crate) fn read(&mut self, receive: impl FnOnce(&[u8])) -> Result<bool, Scribbled> {
        let Some(len) = self.peek() else { return Ok(false) };
        if len > MAX_PACKET {
            return Err(Scribbled);
        }
        let start = self.memory.range(self.position.offset() + HEADER, len);
        for line in (LINE..HEADER + len).step_by(LINE).take(PREFETCHED_LINES) {
            prefetch::to_read(start.wrapping_add(line - HEADER));
        }
        // SAFETY: the bytes are mapped, and the writer leaves them alone until the store below.
        receive(unsafe { slice::from_raw_parts(start, len) });
        self.position = self.position.after(len);
        self.memory.word(READ_POSITION).store(self.position.0, Release);
        Ok(true)
    }

    pub(crate) fn ask_to_be_woken(&self, asks: bool) {
        self.memory.word(READER_SLEEPS).store(u32::from(asks), Relaxed);
    }

    #[inline]
    pub(crate) fn must_wake_writer(&self) -> bool {
        take(&self.memory, WRITER_SLEEPS)
    }
}

/// One burst of small messages.
const PREFETCHED_LINES: usize = 32;
const WORDS: usize = LINES.div_ceil(u64::BITS) as usize;

pub(crate) struct Writer {
    memory: Memory,
    position: Position,
    /// The reader's position, as last seen.
    read: Position,
    reserved: usize,
    /// Which lines start a packet, on the last lap and on this one. Any other line may hold old
    /// payload that looks like a header. Asking the ring itself would cost a cache miss.
    headers: Box<[[u64; WORDS]; 2]>,
}

impl Writer {
    pub(crate) fn new(memory: Memory) -> Self {
        let (position, read) = (Position::START, Position::START);
        Self { memory, position, read, reserved: 0, headers: Box::new([[!0; WORDS], [0; WORDS]]) }
    }

    /// Whether a packet of `len` bytes fits, with the line after it, which `commit` may clear.
    #[inline]
    pub(crate) fn has_room(&mut self, len: usize) -> bool {
        let end = self.position.after(len);
        let fits = |read: Position| end.0.wrapping_sub(read.0) < LINES;
        fits(self.read) || {
            // Pairs with the release store in `read`.
            self.read = Position(self.memory.word(READ_POSITION).load(Acquire));
            fits(self.read)
        }
    }

    /// Starts taking the next line from the reader, who is polling it, while the packet is made.
    #[inline]
    pub(crate) fn expect_packet(&self) {
        prefetch::to_write(self.memory.range(self.position.offset(), 0));
    }

    /// Lends the bytes of the next packet. There must be room for them.
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= MAX_PACKET && self.has_room(len));
        self.reserved = len;
        let start = self.memory.range(self.position.offset() + HEADER, len);
        // SAFETY: the bytes are mapped. The reader has passed them, and returns only after `commit`.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    #[inline]
    pub(crate) fn commit(&mut self) {
        let (here, len) = (self.position, self.reserved);
        let next = here.after(len);
        let [last_lap, this_lap] = &mut *self.headers;
        this_lap[here.line() / 64] |= 1 << (here.line() % 64);
        if next.line() == 0 {
            *last_lap = mem::replace(this_lap, [0; WORDS]);
        }
        if last_lap[next.line() / 64] & 1 << (next.line() % 64) == 0 {
            self.memory.word(next.offset()).store(u32::from(!next.lap()), Relaxed);
        }
        self.memory.word(here.offset()).store((len as u32) << 16 | u32::from(here.lap()), Release);
        self.position = next;

        // The next packet is likely as long. Its first line is left to the reader, who polls it.
        let free = LINES.saturating_sub(next.0.wrapping_sub(self.read.0)) as usize;
        for line in 1..(HEADER + len).div_ceil(LINE).min(PREFETCHED_LINES).min(free) {
            prefetch::to_write(self.memory.range(next.offset() + line * LINE, 0));
        }
    }

    pub(crate) fn ask_to_be_woken(&self, asks: bool) {
        self.memory.word(WRITER_SLEEPS).store(u32::from(asks), Relaxed);
    }

    #[inline]
    pub(crate) fn must_wake_reader(&self) -> bool {
        take(&self.memory, READER_SLEEPS)
    }
}

#[cfg(target_arch = "x86_64")]
mod prefetch {
    use std::arch::asm;

    #[inline]
    pub(super) fn to_read(address: *const u8) {
        // SAFETY: a prefetch never faults and changes no memory.
        unsafe {
            asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }

    #[inline]
    pub(super) fn to_write(address: *const u8) {
        // SAFETY: as above. Processors that lack this instruction treat it as a no-op.
        unsafe {
            asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod prefetch {
    pub(super) fn to_read(_: *const u8) {}
    pub(super) fn to_write(_: *const u8) {}
}
