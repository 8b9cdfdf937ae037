//! Registered buffers for the large messages that do not lie in a region.

use std::{
    mem,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::store::Store;
use crate::{
    Error, Region,
    transport::{Adapter, Pages},
};

/// A sender stages no more than this, and a receiver that holds as much copies its messages out.
const IN_USE_LIMIT: usize = 256 << 20;

/// One engine's buffers, whose sizes are powers of two.
#[derive(Default)]
pub(crate) struct Staging {
    /// Each with whether it has lain here since the last trim.
    spare: Mutex<Vec<(Arc<Store>, bool)>>,
    in_use: AtomicUsize,
}

/// A buffer that goes back when it is dropped. Whoever lets an adapter at it keeps it until then.
pub(crate) struct Staged {
    pub(crate) region: Region,
    home: Arc<Staging>,
}

impl Staging {
    pub(crate) fn is_strained(&self) -> bool {
        self.in_use.load(Relaxed) >= IN_USE_LIMIT
    }

    /// A spare buffer that needs no more work: one that `adapter` has pinned, or else has refused.
    pub(crate) fn take_ready(
        self: &Arc<Self>,
        len: usize,
        adapter: Option<&dyn Adapter>,
    ) -> Option<Staged> {
        let mut spare = self.spare.lock();
        let fits = |store: &Store| store.pages.size() == len.next_power_of_two();
        let is_pinned = |store: &Store| adapter.is_some_and(|it| store.registration(it).is_some());
        let is_tried = |store: &Store| adapter.is_none_or(|it| !store.wants_registering(it));
        let at = spare.iter().rposition(|(store, _)| fits(store) && is_pinned(store));
        let at =
            at.or_else(|| spare.iter().rposition(|(store, _)| fits(store) && is_tried(store)))?;
        Some(self.lend(spare.remove(at).0, len))
    }

    /// A buffer, pinned if `adapter` allows. It may take system calls.
    pub(crate) fn take(
        self: &Arc<Self>,
        len: usize,
        adapter: Option<&dyn Adapter>,
    ) -> Result<Staged, Error> {
        if let Some(ready) = self.take_ready(len, adapter) {
            return Ok(ready);
        }
        let size = len.next_power_of_two();
        let spare =
            self.spare.lock().extract_if(.., |(store, _)| store.pages.size() == size).next();
        let store =
            spare.map_or_else(|| Pages::private(size).map(Store::new), |(store, _)| Ok(store))?;
        if let Some(reason) = adapter.and_then(|adapter| store.register(adapter)) {
            tracing::debug!(bytes = size, reason, "a large message is not registered");
        }
        Ok(self.lend(store, len))
    }

    fn lend(self: &Arc<Self>, store: Arc<Store>, len: usize) -> Staged {
        self.in_use.fetch_add(store.pages.size(), Relaxed);
        Staged { region: Region { store, range: 0..len }, home: self.clone() }
    }

    /// Frees the buffers that were not needed since the last call.
    pub(crate) fn trim(&self) {
        let is_unused = |(_, unused): &mut (_, bool)| mem::replace(unused, true);
        let _freed_after_the_lock: Vec<_> = self.spare.lock().extract_if(.., is_unused).collect();
    }

    /// Frees every spare buffer, since locked memory is short.
    pub(crate) fn clear(&self) {
        let _freed_after_the_lock = mem::take(&mut *self.spare.lock());
    }
}

impl Staged {
    pub(crate) fn may_be_kept(&self) -> bool {
        !self.home.is_strained()
    }
}

impl Deref for Staged {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.region
    }
}

impl AsRef<[u8]> for Staged {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.home.in_use.fetch_sub(self.region.store.pages.size(), Relaxed);
        // A node that has shut down cannot tell when its peer stops reading.
        if !self.region.store.is_retired(&self.region.range) {
            self.home.spare.lock().push((self.region.store.clone(), false));
        }
    }
}
