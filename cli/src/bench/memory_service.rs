//! The owner's side of the memory benchmarks, and the reader of their grants.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use verbline::{Atomics, Context, MemoryHandle, Peer, Region, Rights, SharedRegion};

use super::load::{MOST_BYTES_IN_FLIGHT, MOST_IN_FLIGHT};
use crate::{
    payload::{LARGEST, Stretch, scramble},
    units,
};

pub const WORD: usize = size_of::<u64>();
/// What is kept of the regions that grants were read into, beyond the last one.
const MOST_SPARE_BYTES: usize = 64 << 20;
const MOST_SPARE_REGIONS: usize = 1024;

/// Slots of one size that lie end to end, one for each task.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Slots {
    pub count: usize,
    pub size: usize,
}

impl Slots {
    /// What a slot holds until it is written.
    pub fn contents(self, slot: usize) -> Stretch {
        Stretch::new(scramble(slot as u64), self.size)
    }

    pub fn filled(self) -> Result<Region> {
        let mut region = Region::new(self.count * self.size)?;
        for slot in 0..self.count {
            region[slot * self.size..][..self.size].copy_from_slice(self.contents(slot).bytes());
        }
        Ok(region)
    }
}

#[verbline::service]
pub trait MemoryBenchmark {
    /// Grants reads and writes of new memory, for as long as the connection lasts.
    async fn lend_slots(&self, slots: Slots) -> Result<MemoryHandle, String>;

    /// The same for atomics on one word, which starts at 0.
    async fn lend_counter(&self, by_adapter: bool) -> Result<MemoryHandle, String>;

    /// Fails unless the owner sees `expected` at `offset` of what it has lent.
    async fn check(
        &self,
        lent: MemoryHandle,
        offset: usize,
        expected: Stretch,
    ) -> Result<(), String>;

    /// The value of a counter, as its owner sees it.
    async fn total(&self, lent: MemoryHandle) -> Result<u64, String>;

    /// Reads all of the caller's grant, and checks it.
    async fn fetch(
        &self,
        granted: MemoryHandle,
        expected: Stretch,
        every_byte: bool,
    ) -> Result<(), String>;
}

#[derive(Default)]
pub struct Lender {
    lent: Arc<Mutex<HashMap<MemoryHandle, SharedRegion>>>,
    /// All of one size. They are kept because each is registered on its first use.
    spare: Mutex<Vec<Region>>,
}

impl MemoryBenchmark for Lender {
    async fn lend_slots(&self, slots: Slots) -> Result<MemoryHandle, String> {
        let lend = |region: Region| self.lend(region.share(), Rights::READ | Rights::WRITE);
        self.allocate(slots).and_then(lend).map_err(text)
    }

    async fn lend_counter(&self, by_adapter: bool) -> Result<MemoryHandle, String> {
        let atomics = if by_adapter { Atomics::Adapter } else { Atomics::Owner };
        let counter = Region::new(WORD).map_err(text)?.share_with(atomics);
        self.lend(counter, Rights::ATOMIC).map_err(text)
    }

    async fn check(
        &self,
        lent: MemoryHandle,
        offset: usize,
        expected: Stretch,
    ) -> Result<(), String> {
        self.find(lent).and_then(|region| compare(&region, offset, expected)).map_err(text)
    }

    async fn total(&self, lent: MemoryHandle) -> Result<u64, String> {
        self.find(lent).map_err(text)?.load(0).map_err(text)
    }

    async fn fetch(
        &self,
        granted: MemoryHandle,
        expected: Stretch,
        every_byte: bool,
    ) -> Result<(), String> {
        let mut landing = self.take_spare(expected.len).map_err(text)?;
        caller().open(granted).read(0, &mut landing).await.map_err(text)?;
        if !expected.matches(&landing, every_byte) {
            return Err("the server read other bytes than were granted".into());
        }
        self.keep_spare(landing);
        Ok(())
    }
}

impl Lender {
    fn allocate(&self, slots: Slots) -> Result<Region> {
        let Slots { count, size } = slots;
        check_size(size)?;
        ensure!(count as u64 <= MOST_IN_FLIGHT, "a loan has at most {MOST_IN_FLIGHT} slots");
        let lent: usize = lock(&self.lent).values().map(SharedRegion::len).sum();
        ensure!(
            lent + count * size <= MOST_BYTES_IN_FLIGHT,
            "the server lends {} to all its clients together; lower --in-flight or the size",
            units::size(MOST_BYTES_IN_FLIGHT)
        );
        slots.filled()
    }

    fn lend(&self, region: SharedRegion, rights: Rights) -> Result<MemoryHandle> {
        let mut grant = region.grant(&caller(), .., rights)?;
        let (handle, lent) = (grant.handle(), self.lent.clone());
        lock(&lent).insert(handle, region);
        tokio::spawn(async move {
            // This fails when the client has gone.
            while grant.notified().await.is_ok() {}
            lock(&lent).remove(&handle);
        });
        Ok(handle)
    }

    fn find(&self, lent: MemoryHandle) -> Result<SharedRegion> {
        lock(&self.lent).get(&lent).cloned().context("the server has not lent that memory")
    }

    fn take_spare(&self, len: usize) -> Result<Region> {
        check_size(len)?;
        let spare = lock(&self.spare).pop().filter(|region| region.len() == len);
        // From the heap, since a region of the library's own takes a descriptor.
        Ok(spare.unwrap_or_else(|| vec![0; len].into()))
    }

    fn keep_spare(&self, region: Region) {
        let mut spare = lock(&self.spare);
        if spare.last().is_some_and(|other| other.len() != region.len()) {
            spare.clear();
        }
        if spare.len() < MOST_SPARE_REGIONS && spare.len() * region.len() < MOST_SPARE_BYTES {
            spare.push(region);
        }
    }
}

fn compare(region: &SharedRegion, mut offset: usize, expected: Stretch) -> Result<()> {
    check_size(expected.len)?;
    let mut buffer = [0; 16 << 10];
    for part in expected.bytes().chunks(buffer.len()) {
        let seen = &mut buffer[..part.len()];
        region.read(offset, seen)?;
        ensure!(seen == part, "the server holds other bytes than were written");
        offset += part.len();
    }
    Ok(())
}

fn check_size(size: usize) -> Result<()> {
    ensure!(size <= LARGEST, "a transfer has at most {LARGEST} bytes");
    Ok(())
}

fn caller() -> Peer {
    Context::current().expect("only handlers ask").peer()
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds the lock")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_owner_notices_one_wrong_byte_and_a_write_to_the_wrong_slot() {
        let slots = Slots { count: 2, size: 40_001 };
        let region = Lender::default().allocate(slots).unwrap().share();
        let second = slots.contents(1);
        compare(&region, slots.size, second).unwrap();
        assert!(compare(&region, 0, second).is_err());
        region.write(region.len() - 1, &[!second.bytes()[slots.size - 1]]).unwrap();
        assert!(compare(&region, slots.size, second).is_err());
    }

    #[test]
    fn a_loan_beyond_the_limits_is_refused() {
        for (count, size) in [(1, LARGEST + 1), (usize::MAX, 2), (17, LARGEST)] {
            assert!(Lender::default().allocate(Slots { count, size }).is_err());
        }
    }
}
