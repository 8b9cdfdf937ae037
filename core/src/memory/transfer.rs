//! Carries out one operation: by copying through a mapping, or by handing it to the engine.

use std::{
    cell::Cell,
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use super::{WORD, check_aligned, mapped::Mapped, revoked, within};
use crate::{
    Error, Peer, Region, RemoteMemory,
    context::Scope,
    engine::{Job, Way},
    request::time_left,
    transport::{Atomic, Rights, Span},
};

/// The most that one poll copies through a mapping, which takes some milliseconds.
const BYTES_PER_POLL: usize = 64 << 20;
/// A thread whose copies never wait lets its other tasks run after this much, some 200 us.
const BYTES_PER_TURN: usize = 8 << 20;
/// What an operation counts as besides its bytes.
const BYTES_PER_OPERATION: usize = 2048;

thread_local! {
    static COPIED: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write { notify: Option<u64> },
}

pub(super) struct Transfer<'t> {
    pub(super) remote: &'t RemoteMemory,
    pub(super) direction: Direction,
    pub(super) spans: &'t [Span],
}

impl Transfer<'_> {
    pub(super) async fn run(self, local: &mut Region) -> Result<(), Error> {
        let Self { remote: RemoteMemory { peer, handle }, direction, spans } = self;
        let right = if direction == Direction::Read { Rights::READ } else { Rights::WRITE };
        let (len, way) = peer.engine.lock_here()?.find_way(peer.key, handle.id, right)?;
        for span in spans {
            within(span.remote, span.len, len, "grant")?;
            within(span.local as u64, span.len, local.len() as u64, "local region")?;
        }
        let copied = match way {
            Way::Mapped(mapped) => self.copy(&mapped, local).await.map(|()| true)?,
            Way::Adapter(adapter) if !local.is_empty() => {
                peer.engine.register(&local.store, &*adapter);
                false
            }
            Way::Adapter(_) | Way::Messages => false,
        };
        let placed = |span: &Span| Span { local: local.range.start + span.local, ..*span };
        let left = if copied { &[] } else { spans };
        let spans: Vec<_> = left.iter().filter(|span| span.len > 0).map(placed).collect();
        if spans.is_empty() && !matches!(direction, Direction::Write { notify: Some(_) }) {
            return Ok(());
        }
        let result = Running::run(self.remote, Job::Transfer { direction, spans }, Some(local));
        let result = result.await.map(drop);
        result.map_err(|error| if copied { error.with_may_have_run(true) } else { error })
    }

    async fn copy(&self, mapped: &Arc<Mapped>, local: &mut [u8]) -> Result<(), Error> {
        let (mut spans, mut skipped, mut began) = (self.spans, 0, false);
        loop {
            if COPIED.get() >= BYTES_PER_TURN {
                COPIED.set(0);
                crate::task::yield_once().await;
            }
            let (step, bytes) = next_step(&mut spans, &mut skipped);
            let stood = match self.direction {
                Direction::Read => mapped.read(step, local),
                Direction::Write { .. } => self.write(mapped, step, local),
            };
            if !stood {
                return Err(revoked().with_may_have_run(began));
            }
            COPIED.set(COPIED.get() + bytes + BYTES_PER_OPERATION);
            if spans.is_empty() {
                return Ok(());
            }
            began = true;
        }
    }

    fn write(&self, mapped: &Mapped, step: impl Iterator<Item = Span>, local: &[u8]) -> bool {
        let owner_waits = mapped.write(step, local);
        if owner_waits == Some(true) {
            let peer = &self.remote.peer;
            peer.engine.update(|state| state.leave_grant(peer.key, mapped.id));
        }
        owner_waits.is_some()
    }
}

/// Takes the spans for one poll, of which the first has `skipped` bytes done, and counts the bytes.
fn next_step<'s>(
    spans: &mut &'s [Span],
    skipped: &mut usize,
) -> (impl Iterator<Item = Span> + Clone + use<'s>, usize) {
    let (mut room, mut whole, all, before) = (BYTES_PER_POLL + *skipped, 0, *spans, *skipped);
    while let Some(left) = all.get(whole).and_then(|span| room.checked_sub(span.len)) {
        (room, whole) = (left, whole + 1);
    }
    *spans = &all[whole..];
    *skipped = if spans.is_empty() { 0 } else { room };
    let cut = spans.first().map(|span| Span { len: room, ..*span });
    let step = all[..whole].iter().copied().chain(cut).enumerate().map(move |(at, span)| {
        let done = if at == 0 { before } else { 0 };
        Span { local: span.local + done, remote: span.remote + done as u64, len: span.len - done }
    });
    (step, BYTES_PER_POLL + *skipped - room)
}

pub(super) async fn run_atomic(
    remote: &RemoteMemory,
    offset: u64,
    atomic: Atomic,
) -> Result<u64, Error> {
    let RemoteMemory { peer, handle } = remote;
    let (len, way) = peer.engine.lock_here()?.find_way(peer.key, handle.id, Rights::ATOMIC)?;
    within(offset, WORD, len, "grant")?;
    check_aligned(offset)?;
    let adapter = match way {
        Way::Adapter(adapter) if adapter.has_atomics() => Some(adapter.id()),
        _ => None,
    };
    Running::run(remote, Job::Atomic { offset, atomic, adapter }, None).await
}

/// An operation inherits the deadline of a handler, as a call does.
fn timeout(peer: &Peer) -> Result<Duration, Error> {
    let left = Scope::inheritance().0.map(|deadline| time_left(deadline, (peer.engine.clock)()));
    Ok(left.transpose()?.map_or(peer.timeout, |left| left.min(peer.timeout)))
}

/// An operation that the engine has. It puts the local region back, however it ends.
struct Running<'r> {
    peer: &'r Peer,
    op: Option<u32>,
    /// The region, and its place.
    local: Option<(Region, &'r mut Region)>,
    /// Whether the adapter may yet touch the region.
    in_use: bool,
}

impl<'r> Running<'r> {
    async fn run(
        RemoteMemory { peer, handle }: &'r RemoteMemory,
        job: Job,
        local: Option<&'r mut Region>,
    ) -> Result<u64, Error> {
        peer.engine.check_process()?;
        let (timeout, store) = (timeout(peer)?, local.as_ref().map(|local| local.store.clone()));
        // Away for as long as the engine has it, even if this future is forgotten.
        let local = local.map(|place| (mem::take(place), place));
        let mut running = Self { peer, op: None, local, in_use: false };
        let op = peer.engine.lock_here()?.start_op(peer.key, handle.id, job, store, timeout)?;
        running.op = Some(op);
        poll_fn(|cx| {
            let result;
            (result, running.in_use) = ready!(peer.engine.poll_op(op, cx));
            running.op = None;
            Poll::Ready(result)
        })
        .await
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let engine = &self.peer.engine;
        if engine.birthplace.is_elsewhere() {
            return;
        }
        if let Some(op) = self.op {
            let _waker;
            (_waker, self.in_use) = engine.update(|state| state.abandon_op(op));
        }
        if let Some((Region { store, range }, place)) = self.local.take() {
            // With no memory to move to, it stays empty.
            *place = Region::reclaim(store, range, self.in_use).unwrap_or_default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_cover_every_span_once_and_stay_within_a_poll() {
        let lens = [0, 1, BYTES_PER_POLL - 1, BYTES_PER_POLL, 2 * BYTES_PER_POLL + 5];
        for (first, second) in lens.iter().flat_map(|&first| lens.map(|second| (first, second))) {
            let all = [(0, first), (first, second)].map(|(at, len)| Span {
                local: at,
                remote: at as u64 + 9,
                len,
            });
            let (mut spans, mut skipped, mut done) = (&all[..], 0, 0);
            while !spans.is_empty() {
                let (step, bytes) = next_step(&mut spans, &mut skipped);
                let before = done;
                for span in step {
                    assert_eq!((span.local, span.remote), (done, done as u64 + 9));
                    done += span.len;
                }
                assert!(done - before == bytes && bytes <= BYTES_PER_POLL);
            }
            assert_eq!(done, first + second);
        }
    }
}
