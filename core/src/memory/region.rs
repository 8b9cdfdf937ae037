//! Memory that its holder alone can reach.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut, Range},
    slice,
    sync::{Arc, LazyLock},
};

use super::store::Store;
use crate::{Error, transport::Pages};

/// Bytes that transfers can use in place. It is a slice to its holder, and nobody else can reach it.
///
/// To let others at it, [`share`](Self::share) it and make grants, or [`freeze`](Self::freeze) it
/// and send it in calls. It is registered with an adapter when it is first used there, and stays so
/// until it is dropped.
pub struct Region {
    pub(crate) store: Arc<Store>,
    /// No other region, grant or transfer has any of these bytes.
    pub(crate) range: Range<usize>,
}

impl Region {
    /// Allocates zeroed memory that starts on a page, as `O_DIRECT` wants. It has huge pages where
    /// the system offers them, and moves to the NUMA node of the adapter that first uses it.
    ///
    /// This takes system calls and a descriptor, so keep regions, and [split](Self::split_off) a
    /// large one to get many.
    pub fn new(len: usize) -> Result<Self, Error> {
        Ok(Self { store: Store::new(Pages::allocate(len)?), range: 0..len })
    }

    /// Splits off the bytes from `at` on, without copying. The parts share one registration.
    ///
    /// # Panics
    ///
    /// If `at` is beyond the end.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(at <= self.range.len(), "cannot split {} bytes at {at}", self.range.len());
        let rest = self.range.start + at..self.range.end;
        self.range.end = rest.start;
        Self { store: self.store.clone(), range: rest }
    }

    /// Takes back bytes that others could reach. If one of them still may, the region moves.
    pub(crate) fn reclaim(
        store: Arc<Store>,
        range: Range<usize>,
        in_use: bool,
    ) -> Result<Self, Error> {
        if !in_use && !store.is_retired(&range) {
            return Ok(Self { store, range });
        }
        let len = range.len();
        let pages = Pages::allocate(len).or_else(|_| Pages::private(len))?;
        let mut fresh = Self { store: Store::new(pages), range: 0..len };
        store.pages.read(range.start, &mut fresh);
        Ok(fresh)
    }
}

/// Takes over a buffer without copying it. Peers on this host cannot map such memory, so their
/// operations on it go through messages.
impl From<Vec<u8>> for Region {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), store: Store::new(Pages::adopt(bytes)) }
    }
}

/// An empty region.
impl Default for Region {
    fn default() -> Self {
        static EMPTY: LazyLock<Arc<Store>> = LazyLock::new(|| Store::new(Pages::adopt(Vec::new())));
        Self { store: EMPTY.clone(), range: 0..0 }
    }
}

impl Deref for Region {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped and initialised, and only this region can change it.
        unsafe { slice::from_raw_parts(self.store.pages.at(&self.range), self.range.len()) }
    }
}

impl DerefMut for Region {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped and initialised, and only this region can reach it.
        unsafe { slice::from_raw_parts_mut(self.store.pages.at(&self.range), self.range.len()) }
    }
}

impl AsRef<[u8]> for Region {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region of {} bytes", self.range.len())
    }
}
