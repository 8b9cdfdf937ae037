//! The one-sided operations that benchmarks repeat.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Result, ensure};
use verbline::{Connection, MemoryHandle, Peer, Region, RemoteMemory, Rights, SharedRegion, Span};

use super::{
    calls::ALWAYS_CHECKED,
    measure::Operation,
    memory_service::{MemoryBenchmarkClient, Slots, WORD, lock},
};
use crate::payload::Stretch;

#[derive(Clone, Copy)]
pub enum Direction {
    Read,
    Write,
}

/// Memory of the server's that this client may reach.
#[derive(Clone)]
struct Loan {
    owner: MemoryBenchmarkClient,
    handle: MemoryHandle,
    memory: RemoteMemory,
}

/// Reads or writes a whole slot. Each task has its own, so that it knows what must be there.
#[derive(Clone)]
pub struct Transfer {
    loan: Loan,
    direction: Direction,
    slots: Slots,
    seat: Seat<Lane>,
    is_checked: bool,
}

/// One of the server's slots, and the local memory that faces it.
struct Lane {
    slot: usize,
    local: Region,
    spans: Vec<Span>,
}

/// A task's hold on its local memory. Lanes pass from phase to phase, so the warm-up pays for their page
/// faults and their registration.
struct Seat<L> {
    lane: Option<L>,
    free: Arc<Mutex<Vec<L>>>,
}

impl Transfer {
    /// With `piece`, a slot moves as a batch of pieces of that size, in shuffled order.
    pub async fn new(
        connection: &Connection,
        direction: Direction,
        slots: Slots,
        piece: Option<usize>,
    ) -> Result<Self> {
        let owner = MemoryBenchmarkClient::new(connection.clone());
        let handle = owner.lend_slots(slots).await?;
        let loan = Loan { owner, handle, memory: connection.peer().open(handle) };
        let lanes = split(slots.filled()?, slots).map(|(slot, local)| Lane {
            slot,
            local,
            spans: spans(slot * slots.size, slots.size, piece),
        });
        let seat = Seat::among(lanes);
        Ok(Self { loan, direction, slots, seat, is_checked: false })
    }

    async fn perform_and_check(&mut self, stamp: u64) -> Result<()> {
        let (Loan { owner, handle, memory }, size) = (&self.loan, self.slots.size);
        let Lane { slot, local, spans } = self.seat.lane();
        let start = *slot * size;
        let pieces = spans.iter().map(|span| {
            (range(span.local, span.len), range(span.remote as usize - start, span.len))
        });
        match self.direction {
            Direction::Read => {
                local.fill(0);
                memory.read_batch(spans, local).await?;
                let expected = self.slots.contents(*slot).bytes();
                let is_intact = { pieces }.all(|(here, there)| local[here] == expected[there]);
                ensure!(is_intact, "the client read other bytes than the server holds");
            }
            Direction::Write => {
                let stretch = Stretch::new(stamp, size);
                let bytes = stretch.bytes();
                pieces.for_each(|(here, there)| local[here].copy_from_slice(&bytes[there]));
                memory.write_batch(spans, local).await?;
                owner.check(*handle, start, stretch).await?;
            }
        }
        Ok(())
    }
}

impl Operation for Transfer {
    fn bytes(&self) -> usize {
        self.slots.size
    }

    fn thorough(&self) -> Self {
        Self { is_checked: true, ..self.clone() }
    }

    async fn perform(&mut self, stamp: u64) -> Result<()> {
        if self.is_checked {
            return self.perform_and_check(stamp).await;
        }
        let Lane { local, spans, .. } = self.seat.lane();
        match self.direction {
            Direction::Read => self.loan.memory.read_batch(spans, local).await?,
            Direction::Write => self.loan.memory.write_batch(spans, local).await?,
        }
        Ok(())
    }
}

fn split(mut region: Region, slots: Slots) -> impl Iterator<Item = (usize, Region)> {
    (0..slots.count).rev().map(move |slot| (slot, region.split_off(slot * slots.size)))
}

/// Covers the `size` bytes at `start` of the grant, filling the local memory from front to back.
fn spans(start: usize, size: usize, piece: Option<usize>) -> Vec<Span> {
    let Some(len) = piece else { return vec![Span { local: 0, remote: start as u64, len: size }] };
    let mut offsets = Vec::from_iter(range(start, size).step_by(len));
    fastrand::Rng::with_seed(start as u64).shuffle(&mut offsets);
    let span = |(index, offset)| Span { local: index * len, remote: offset as u64, len };
    offsets.into_iter().enumerate().map(span).collect()
}

fn range(start: usize, len: usize) -> Range<usize> {
    start..start + len
}

impl<L> Seat<L> {
    fn among(lanes: impl Iterator<Item = L>) -> Self {
        Self { lane: None, free: Arc::new(Mutex::new(lanes.collect())) }
    }

    fn lane(&mut self) -> &mut L {
        self.lane.get_or_insert_with(|| lock(&self.free).pop().expect("each task has a lane"))
    }
}

impl<L> Clone for Seat<L> {
    fn clone(&self) -> Self {
        Self { lane: None, free: self.free.clone() }
    }
}

impl<L> Drop for Seat<L> {
    fn drop(&mut self) {
        lock(&self.free).extend(self.lane.take());
    }
}

/// Adds 1 to a word that all tasks share.
#[derive(Clone)]
pub struct Increment {
    loan: Loan,
    performed: Arc<AtomicU64>,
    /// The least that this task may find there next.
    least: u64,
}

impl Increment {
    pub async fn new(connection: &Connection, by_adapter: bool) -> Result<Self> {
        let owner = MemoryBenchmarkClient::new(connection.clone());
        let handle = owner.lend_counter(by_adapter).await?;
        let loan = Loan { owner, handle, memory: connection.peer().open(handle) };
        Ok(Self { loan, performed: Arc::default(), least: 0 })
    }

    pub async fn check_total(&self) -> Result<()> {
        let total = self.loan.owner.total(self.loan.handle).await?;
        let performed = self.performed.load(Relaxed);
        ensure!(total == performed, "{performed} increments left the server's word at {total}");
        Ok(())
    }
}

impl Operation for Increment {
    fn bytes(&self) -> usize {
        WORD
    }

    async fn perform(&mut self, _stamp: u64) -> Result<()> {
        let old = self.loan.memory.fetch_add(0, 1).await?;
        ensure!(old >= self.least, "the word went back from {} to {old}", self.least);
        self.least = old.saturating_add(1);
        self.performed.fetch_add(1, Relaxed);
        Ok(())
    }
}

/// Grants a buffer, has the server read it during a call, and awaits the revocation.
#[derive(Clone)]
pub struct GrantCycle {
    reader: MemoryBenchmarkClient,
    peer: Peer,
    /// A buffer, and what it holds.
    seat: Seat<(SharedRegion, Stretch)>,
    size: usize,
    /// Whether each cycle has new bytes, which are all compared.
    is_thorough: bool,
}

impl GrantCycle {
    pub fn new(connection: &Connection, slots: Slots) -> Result<Self> {
        let buffers = split(slots.filled()?, slots);
        Ok(Self {
            reader: MemoryBenchmarkClient::new(connection.clone()),
            peer: connection.peer(),
            seat: Seat::among(buffers.map(|(slot, it)| (it.share(), slots.contents(slot)))),
            size: slots.size,
            is_thorough: slots.size <= ALWAYS_CHECKED,
        })
    }
}

impl Operation for GrantCycle {
    fn bytes(&self) -> usize {
        self.size
    }

    fn thorough(&self) -> Self {
        Self { is_thorough: true, ..self.clone() }
    }

    async fn perform(&mut self, stamp: u64) -> Result<()> {
        let (buffer, contents) = self.seat.lane();
        if self.is_thorough {
            *contents = Stretch::new(stamp, self.size);
            buffer.write(0, contents.bytes())?;
        }
        let grant = buffer.grant(&self.peer, .., Rights::READ)?;
        self.reader.fetch(grant.handle(), *contents, self.is_thorough).await?;
        Ok(grant.revoke().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_pieces_cover_the_slot_once_and_out_of_order() {
        let mut offsets = Vec::from_iter(spans(640, 640, Some(10)).iter().map(|span| span.remote));
        assert!(!offsets.is_sorted());
        offsets.sort_unstable();
        assert_eq!(offsets, Vec::from_iter((640..1280).step_by(10)));
    }
}
