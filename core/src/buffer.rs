//! Message buffers, kept for reuse so that steady traffic neither allocates nor faults pages in.

use std::{
    cell::Cell,
    mem,
    sync::{Mutex, MutexGuard, PoisonError},
};

use crate::transport::MIN_PACKET;

/// Buffers up to this size stay with their owner. Larger ones go back to the [`Pool`].
const LARGEST_KEPT: usize = MIN_PACKET;
const SMALLEST: usize = 128;
/// The most that one engine keeps unused. Room for a request and a reply at the default limit.
const POOL_BYTES: usize = 1 << 30;

/// One engine's spare large buffers, by the power of two of their capacity.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Shelves>);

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
    /// An empty buffer with room for `len` bytes.
    pub(crate) fn take(&self, len: usize) -> Vec<u8> {
        let capacity = len.max(SMALLEST).next_power_of_two();
        let spare = (capacity > LARGEST_KEPT).then(|| self.shelves().take(capacity));
        spare.flatten().unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    pub(crate) fn give(&self, mut buffer: Vec<u8>) {
        if buffer.capacity() > LARGEST_KEPT {
            buffer.clear();
            self.shelves().give(buffer);
        }
    }

    /// Empties `buffer`, and takes its memory back if it is large.
    #[inline]
    pub(crate) fn clear(&self, buffer: &mut Vec<u8>) {
        buffer.clear();
        if buffer.capacity() > LARGEST_KEPT {
            self.give(mem::take(buffer));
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

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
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

/// Lends this thread's empty buffer, in which calls are encoded and decoded outside the lock.
#[inline]
pub(crate) fn with_scratch<R>(pool: &Pool, work: impl FnOnce(&mut Vec<u8>) -> R) -> R {
    thread_local! {
        static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    }
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    let result = work(&mut scratch);
    pool.clear(&mut scratch);
    _ = SCRATCH.try_with(|cell| cell.set(scratch));
    result
}

/// Where a message is encoded.
pub struct Writer<'a> {
    buffer: &'a mut Vec<u8>,
    pool: &'a Pool,
    limit: usize,
}

/// The message is over the size limit.
#[derive(Clone, Copy, Debug)]
pub struct Overflow;

impl<'a> Writer<'a> {
    /// A writer that stops growing at `limit`. The session checks the exact size.
    #[inline]
    pub(crate) fn new(buffer: &'a mut Vec<u8>, pool: &'a Pool, limit: usize) -> Self {
        Self { buffer, pool, limit }
    }

    /// Appends bytes.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Overflow> {
        if bytes.len() > self.buffer.capacity() - self.buffer.len() {
            return self.grow_and_write(bytes);
        }
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    #[cold]
    fn grow_and_write(&mut self, bytes: &[u8]) -> Result<(), Overflow> {
        let len = self.buffer.len() + bytes.len();
        if len > self.limit {
            return Err(Overflow);
        }
        let mut larger = self.pool.take(len);
        larger.extend_from_slice(self.buffer);
        larger.extend_from_slice(bytes);
        self.pool.give(mem::replace(self.buffer, larger));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_in_use_outlives_trims_and_an_idle_one_does_not() {
        let pool = Pool::default();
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

    #[test]
    fn a_writer_keeps_its_bytes_as_it_grows_and_stops_at_the_limit() {
        let (pool, mut buffer) = (Pool::default(), Vec::new());
        let mut writer = Writer::new(&mut buffer, &pool, 40_000);
        let expected: Vec<u8> = (0..40_000).map(|at| (at % 251) as u8).collect();
        expected.chunks(999).for_each(|chunk| writer.write(chunk).unwrap());
        assert!(writer.write(&expected).is_err());
        assert_eq!(buffer, expected);
    }
}
