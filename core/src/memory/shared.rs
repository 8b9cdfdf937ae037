//! Memory that peers may be reading and writing, and that its owner therefore only copies.

use std::{
    fmt,
    ops::{Bound, Range, RangeBounds},
    sync::{
        Arc,
        atomic::{
            AtomicUsize,
            Ordering::{Acquire, Release, SeqCst},
            fence,
        },
    },
};

use parking_lot::RwLock;

use super::{WORD, check_aligned, store::Store, within};
use crate::{
    Error, ErrorKind, Grant, Peer, Region,
    transport::{Adapter, Atomic, Rights},
};

/// A region that peers can be granted. Clones are handles to the same bytes.
///
/// Since others may change them at any time, they are copied in and out, and never lent. A copy
/// that races with a write sees any mix of old and new bytes. Words are in the host's byte order.
#[derive(Clone)]
pub struct SharedRegion(Arc<Share>);

struct Share {
    store: Arc<Store>,
    range: Range<usize>,
    terms: Arc<Sharing>,
}

/// What the grants of one shared region have in common.
pub(crate) struct Sharing {
    /// The grants through which an access may still be under way.
    pub(crate) open_grants: AtomicUsize,
    /// Set if an adapter is to apply the atomics. The first that is granted them does, for everyone.
    arbiter: Option<RwLock<Option<Arc<dyn Adapter>>>>,
}

/// What applies the atomics of a shared region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Atomics {
    /// The owner's processor, exactly once, for peers on any transport.
    #[default]
    Owner,
    /// The RDMA adapter through which atomics are first granted. Its peers then need no help from
    /// the owner, whose own atomics go through that adapter too, and so take microseconds. One that
    /// is in flight when its link fails ends as [`ErrorKind::OutcomeUnknown`].
    Adapter,
}

impl Region {
    /// Gives up sole use of the region, so that it can be granted to peers.
    pub fn share(self) -> SharedRegion {
        self.share_with(Atomics::Owner)
    }

    /// The same, with a choice of what applies its atomics.
    pub fn share_with(self, atomics: Atomics) -> SharedRegion {
        let arbiter = (atomics == Atomics::Adapter).then(RwLock::default);
        let terms = Arc::new(Sharing { open_grants: AtomicUsize::new(0), arbiter });
        SharedRegion(Arc::new(Share { store: self.store, range: self.range, terms }))
    }
}

impl SharedRegion {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.0.range.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.range.is_empty()
    }

    /// Lets `peer` reach `range` until the grant is revoked or dropped, or their session ends.
    pub fn grant(
        &self,
        peer: &Peer,
        range: impl RangeBounds<usize>,
        rights: Rights,
    ) -> Result<Grant, Error> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len().max(start),
        };
        let backwards = || Error::new(ErrorKind::OutOfBounds, "the range ends before it starts");
        let range = self.locate(start, end.checked_sub(start).ok_or_else(backwards)?)?;
        if rights.allow(Rights::ATOMIC) {
            check_aligned(self.0.store.pages.at(&range).addr() as u64)?;
        }
        if self.0.store.is_retired(&range) {
            let why =
                "the range is retired, since a lost peer may still write it; use `into_region`";
            return Err(Error::new(ErrorKind::Revoked, why));
        }
        Grant::new(peer, &self.0.store, range, rights, &self.0.terms)
    }

    /// Copies out the bytes at `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.0.store.pages.read(self.locate(offset, into.len())?.start, into);
        fence(Acquire);
        Ok(())
    }

    /// Copies `from` to `offset`, after this thread's earlier writes and atomics.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<(), Error> {
        fence(Release);
        self.0.store.pages.write(self.locate(offset, from.len())?.start, from);
        Ok(())
    }

    /// Reads the word at `offset` atomically.
    pub fn load(&self, offset: usize) -> Result<u64, Error> {
        self.fetch_add(offset, 0)
    }

    /// Adds to the word at `offset`, wrapping around, and returns its old value.
    pub fn fetch_add(&self, offset: usize, amount: u64) -> Result<u64, Error> {
        self.apply(offset, Atomic::FetchAdd(amount))
    }

    /// Stores `new` at `offset` if the word is `expected`, and returns its old value.
    pub fn compare_swap(&self, offset: usize, expected: u64, new: u64) -> Result<u64, Error> {
        self.apply(offset, Atomic::CompareSwap { expected, new })
    }

    /// Takes the region back for sole use. It stays shared while it has another handle, or a grant
    /// whose revocation is not complete.
    ///
    /// If a revocation was never acknowledged, the contents move to new pages.
    pub fn into_region(self) -> Result<Region, Self> {
        let share = Arc::try_unwrap(self.0).map_err(Self)?;
        // Pairs with the release decrement as a grant ends.
        let is_free = share.terms.open_grants.load(Acquire) == 0;
        let region =
            is_free.then(|| Region::reclaim(share.store.clone(), share.range.clone(), false));
        region.and_then(Result::ok).ok_or_else(|| Self(Arc::new(share)))
    }

    fn apply(&self, offset: usize, atomic: Atomic) -> Result<u64, Error> {
        let word = self.locate(offset, WORD)?;
        check_aligned(self.0.store.pages.at(&word).addr() as u64)?;
        self.0.terms.apply(&self.0.store, word.start, atomic)
    }

    fn locate(&self, offset: usize, len: usize) -> Result<Range<usize>, Error> {
        let range = within(offset as u64, len, self.len() as u64, "region")?;
        Ok(self.0.range.start + range.start..self.0.range.start + range.end)
    }
}

impl Sharing {
    /// Makes `adapter` the arbiter, if it can be one and no other is. It is slow the first time.
    pub(super) fn offer_atomics(&self, store: &Store, adapter: Arc<dyn Adapter>) {
        // An adapter that has gone has no registration.
        let serves = |adapter: &Arc<dyn Adapter>| store.registration(&**adapter).is_some();
        if let Some(arbiter) = &self.arbiter
            && !arbiter.read().as_ref().is_some_and(serves)
            && serves(&adapter)
            && adapter.has_atomics()
        {
            let mut arbiter = arbiter.write();
            *arbiter = arbiter.take().filter(serves).or(Some(adapter));
        }
    }

    /// Whether the peers of `adapter` may apply atomics through it.
    pub(crate) fn yields_to(&self, adapter: &dyn Adapter) -> bool {
        let arbiter = self.arbiter.as_ref().and_then(|it| Some(it.read().as_ref()?.id()));
        arbiter == Some(adapter.id())
    }

    pub(crate) fn apply(&self, store: &Store, offset: usize, atomic: Atomic) -> Result<u64, Error> {
        // Held throughout, so that no adapter takes over in the middle.
        let arbiter = self.arbiter.as_ref().map(RwLock::read);
        if let Some(adapter) = arbiter.as_deref().and_then(Option::as_ref)
            && let Some(memory) = &store.registration(&**adapter)
        {
            let unknown = |fault| {
                Error::new(ErrorKind::OutcomeUnknown, format!("the adapter failed: {fault}"))
            };
            return adapter
                .apply(memory, offset, atomic)
                .map_err(|fault| unknown(fault).with_may_have_run(true));
        }
        let word = store.pages.word(offset);
        Ok(match atomic {
            Atomic::FetchAdd(amount) => word.fetch_add(amount, SeqCst),
            Atomic::CompareSwap { expected, new } => {
                word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
        })
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedRegion of {} bytes", self.len())
    }
}
