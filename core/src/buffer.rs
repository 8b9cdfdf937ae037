//! Buffers for long messages, kept so that steady traffic neither allocates nor faults pages in.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{fork::Birthplace, writer::ROOM};

/// The most that one engine keeps unused. Room for a request and a reply at the default limit.
const POOL_BYTES: usize = 1 << 30;

/// One engine's spare buffers, by the power of two of their capacity.
pub(crate) struct Pool {
    shelves: Mutex<Shelves>,
    longest_body: usize,
    birthplace: Birthplace,
}

#[derive(Default)]
struct Shelves {
    by_power: Vec<Shelf>,
    bytes: usize,
}

#[derive(Default)]
struct Shelf {
    buffers: Vec<Vec<u8>>,
    /// How many buffers nobody has needed since the last trim.
    untouched: usize,
}

impl Pool {
    pub(crate) fn new(longest_body: usize) -> Self {
        Self { shelves: Mutex::default(), longest_body, birthplace: Birthplace::here() }
    }

    pub(crate) fn unlimited() -> Self {
        Self::new(usize::MAX)
    }

    /// What this node's own size limit lets a message grow to. Each session checks its own.
    pub(crate) fn longest_body(&self) -> usize {
        self.longest_body
    }

    /// An empty buffer with room for `len` bytes.
    pub(crate) fn take(&self, len: usize) -> Vec<u8> {
        let capacity = len.next_power_of_two();
        let spare = self.is_ours().then(|| self.shelves().take(capacity)).flatten();
        spare.unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    pub(crate) fn give(&self, mut buffer: Vec<u8>) {
        if buffer.capacity() > ROOM && self.is_ours() {
            buffer.clear();
            self.shelves().give(buffer);
        }
    }

    /// Frees the buffers that were not needed since the last call.
    pub(crate) fn trim(&self) {
        let mut unused = Vec::new();
        let mut shelves = self.shelves();
        for shelf in &mut shelves.by_power {
            unused.extend(shelf.buffers.drain(..shelf.untouched));
            shelf.untouched = shelf.buffers.len();
        }
        shelves.bytes -= unused.iter().map(Vec::capacity).sum::<usize>();
        // Unmapping is slow, so it happens after the unlock.
        drop(shelves);
    }

    /// In a forked child, the mutex may be held by a thread that no longer exists.
    fn is_ours(&self) -> bool {
        !self.birthplace.is_elsewhere()
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Above this glibc copies with `rep movsb`, which AMD's Zen 3 runs ten times slower between
/// addresses that nearly match within a page, as those of two long buffers do.
pub(crate) const COPY_STEP: usize = 2048;

/// Appends many bytes.
pub(crate) fn append(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer.reserve(bytes.len());
    bytes.chunks(COPY_STEP).for_each(|chunk| buffer.extend_from_slice(chunk));
}

/// Copies any number of bytes, as fast wherever they lie.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(never)]
    fn in_steps(to: &mut [u8], from: &[u8]) {
        assert_eq!(to.len(), from.len());
        let steps = to.chunks_mut(COPY_STEP).zip(from.chunks(COPY_STEP));
        steps.for_each(|(to, from)| to.copy_from_slice(from));
    }
    if from.len() <= COPY_STEP { to.copy_from_slice(from) } else { in_steps(to, from) }
}

impl Shelves {
    fn take(&mut self, capacity: usize) -> Option<Vec<u8>> {
        let shelf = self.by_power.get_mut(capacity.ilog2() as usize)?;
        let buffer = shelf.buffers.pop()?;
        shelf.untouched = shelf.untouched.min(shelf.buffers.len());
        self.bytes -= buffer.capacity();
        Some(buffer)
    }

    fn give(&mut self, buffer: Vec<u8>) {
        if self.bytes + buffer.capacity() <= POOL_BYTES {
            let power = buffer.capacity().ilog2() as usize;
            if self.by_power.len() <= power {
                self.by_power.resize_with(power + 1, Shelf::default);
            }
            self.bytes += buffer.capacity();
            self.by_power[power].buffers.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_in_use_outlives_trims_and_an_idle_one_does_not() {
        let pool = Pool::new(0);
        pool.give(pool.take(100_000));
        for _ in 0..3 {
            pool.trim();
            assert_eq!(pool.shelves().bytes, 1 << 17);
            let buffer = pool.take(70_000);
            assert_eq!(pool.shelves().bytes, 0);
            pool.give(buffer);
        }
        pool.trim();
        pool.trim();
        assert_eq!(pool.shelves().bytes, 0);
    }
}
