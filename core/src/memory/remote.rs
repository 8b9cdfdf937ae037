//! The operations on a peer's memory.

use std::time::Duration;

use super::transfer::{Direction, Transfer, run_atomic};
use crate::{
    Error, MemoryHandle, Peer, Region,
    transport::{Atomic, Span},
};

/// Memory that a peer has granted. Offsets count from the start of the grant.
///
/// An operation has taken effect when its future returns: a write is in the owner's memory, and
/// later operations and calls see it. Operations that are in flight together take effect in any
/// order, as do the bytes of one. Each ends within the timeout, and survives the loss of an RDMA
/// link.
///
/// Dropping a future is always safe, and the operation may then have happened in part or in full.
/// If the adapter still has the local region, its contents move to new pages, so nothing that the
/// adapter does later can be seen or can see later changes. The region is left empty if the future
/// is forgotten, or if there is no memory to move to.
#[derive(Clone, Debug)]
pub struct RemoteMemory {
    pub(crate) peer: Peer,
    pub(crate) handle: MemoryHandle,
}

impl RemoteMemory {
    /// The number of bytes granted.
    pub fn len(&self) -> u64 {
        self.handle.len()
    }

    /// Whether no bytes were granted.
    pub fn is_empty(&self) -> bool {
        self.handle.is_empty()
    }

    /// The same memory, with this timeout in place of the connection's or the node's.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.peer.timeout = timeout;
        self
    }

    /// Fills `into` with the bytes at `offset`.
    pub async fn read(&self, offset: u64, into: &mut Region) -> Result<(), Error> {
        self.read_batch(&[whole(offset, into)], into).await
    }

    /// Copies `from` to `offset`. It is borrowed mutably because it may have to move.
    pub async fn write(&self, offset: u64, from: &mut Region) -> Result<(), Error> {
        self.write_batch(&[whole(offset, from)], from).await
    }

    /// Writes, and then gives `value` to the owner's [`Grant::notified`](crate::Grant::notified),
    /// exactly once.
    pub async fn write_and_notify(
        &self,
        offset: u64,
        from: &mut Region,
        value: u64,
    ) -> Result<(), Error> {
        let spans = [whole(offset, from)];
        self.transfer(Direction::Write { notify: Some(value) }, &spans, from).await
    }

    /// Copies each span from the grant to `into`. If any is out of bounds, none is copied.
    pub async fn read_batch(&self, spans: &[Span], into: &mut Region) -> Result<(), Error> {
        self.transfer(Direction::Read, spans, into).await
    }

    /// Copies each span from `from` to the grant. If any is out of bounds, none is copied.
    pub async fn write_batch(&self, spans: &[Span], from: &mut Region) -> Result<(), Error> {
        self.transfer(Direction::Write { notify: None }, spans, from).await
    }

    /// Adds to the 64-bit word at `offset`, wrapping around, and returns its old value.
    pub async fn fetch_add(&self, offset: u64, amount: u64) -> Result<u64, Error> {
        self.atomic(offset, Atomic::FetchAdd(amount)).await
    }

    /// Stores `new` in the 64-bit word at `offset` if it is `expected`, and returns its old value.
    pub async fn compare_swap(&self, offset: u64, expected: u64, new: u64) -> Result<u64, Error> {
        self.atomic(offset, Atomic::CompareSwap { expected, new }).await
    }

    async fn transfer(
        &self,
        direction: Direction,
        spans: &[Span],
        local: &mut Region,
    ) -> Result<(), Error> {
        let doing = if direction == Direction::Read { "read from" } else { "write to" };
        let result = Transfer { remote: self, direction, spans }.run(local).await;
        result.map_err(|error| self.peer.blame(error, doing))
    }

    async fn atomic(&self, offset: u64, atomic: Atomic) -> Result<u64, Error> {
        let result = run_atomic(self, offset, atomic).await;
        result.map_err(|error| self.peer.blame(error, "apply an atomic at"))
    }
}

fn whole(offset: u64, local: &Region) -> Span {
    Span { local: 0, remote: offset, len: local.len() }
}
