//! The pages behind a region, with what adapters and peers have made of them.

use std::{
    mem,
    ops::{Deref, Range},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::{
    Mailbox,
    transport::{Adapter, Pages, Registration},
};

pub(crate) struct Store {
    pub(crate) pages: Arc<Pages>,
    /// Names the pages to peers that map them. Never 0, and never used again.
    pub(crate) name: u64,
    /// One for each adapter. They last no longer than the pages, so none can go stale.
    pins: Mutex<Vec<Pin>>,
    /// What a peer on this host may still write, or has borrowed and not returned. Disjoint.
    retired: Mutex<Vec<Range<usize>>>,
}

struct Pin {
    adapter: Arc<Pins>,
    /// After a refusal, what the adapter had unpinned by then.
    registration: Result<Arc<dyn Registration>, u64>,
}

/// Core's record of the memory that one adapter has pinned.
#[derive(Default)]
pub struct Pins {
    holders: Mutex<Holders>,
    /// Counts the stores that were dropped. A registration that failed is tried again after one.
    unpinned: AtomicU64,
}

#[derive(Default)]
struct Holders {
    stores: Vec<Weak<Store>>,
    released: bool,
}

impl Pins {
    /// Drops every registration that core keeps, since each holds the device open. Call it once the
    /// adapter's last link has gone for good.
    pub fn release(self: &Arc<Self>) {
        let released = Holders { stores: Vec::new(), released: true };
        let stores = mem::replace(&mut *self.holders.lock(), released).stores;
        stores.iter().filter_map(Weak::upgrade).for_each(|store| drop(store.unpin(self)));
    }

    /// Returns `false` after the release.
    fn add(&self, store: &Arc<Store>) -> bool {
        let Holders { stores, released } = &mut *self.holders.lock();
        if stores.len() == stores.capacity() {
            stores.retain(|store| store.strong_count() > 0);
            stores.reserve(stores.len());
        }
        stores.extend((!*released).then(|| Arc::downgrade(store)));
        !*released
    }
}

impl Pin {
    fn is_of(&self, adapter: &Arc<Pins>) -> bool {
        Arc::ptr_eq(&self.adapter, adapter)
    }
}

impl Store {
    pub(crate) fn new(pages: Pages) -> Arc<Self> {
        static NAMES: AtomicU64 = AtomicU64::new(1);
        let (pins, retired) = Default::default();
        Arc::new(Self { pages: Arc::new(pages), name: NAMES.fetch_add(1, Relaxed), pins, retired })
    }

    pub(crate) fn registration(&self, adapter: &dyn Adapter) -> Option<Arc<dyn Registration>> {
        self.pins.lock().iter().find(|pin| pin.is_of(adapter.pins()))?.registration.clone().ok()
    }

    /// Whether [`register`](Self::register) has anything to try.
    pub(crate) fn wants_registering(&self, adapter: &dyn Adapter) -> bool {
        let (adapter, pins) = (adapter.pins(), self.pins.lock());
        pins.iter().find(|pin| pin.is_of(adapter)).is_none_or(
            |pin| matches!(pin.registration, Err(then) if then != adapter.unpinned.load(Relaxed)),
        )
    }

    /// Pins the pages, and returns why that failed if it has not failed before. It is slow.
    pub(crate) fn register(self: &Arc<Self>, adapter: &dyn Adapter) -> Option<String> {
        if !self.wants_registering(adapter) {
            return None;
        }
        let is_first = self.pins.lock().is_empty();
        if let Some(node) = adapter.numa_node().filter(|_| is_first) {
            self.pages.prefer_node(node);
        }
        let (record, unpinned) = (adapter.pins(), adapter.pins().unpinned.load(Relaxed));
        let outcome = adapter.register(self.pages.clone());
        let mut registration = outcome.clone().map_err(|_| unpinned);
        let mut pins = self.pins.lock();
        if let Some(pin) = pins.iter_mut().find(|pin| pin.is_of(record)) {
            // Another thread may have succeeded meanwhile.
            if pin.registration.is_err() {
                mem::swap(&mut pin.registration, &mut registration);
            }
            return None;
        }
        pins.push(Pin { adapter: record.clone(), registration });
        drop(pins);
        if !record.add(self) {
            self.unpin(record);
        }
        outcome.err().map(|fault| fault.message)
    }

    fn unpin(&self, adapter: &Arc<Pins>) -> Option<Pin> {
        self.pins.lock().extract_if(.., |pin| pin.is_of(adapter)).next()
    }

    pub(crate) fn retire(&self, mut range: Range<usize>) {
        let mut retired = self.retired.lock();
        let lost = range.clone();
        for old in retired.extract_if(.., |old| overlap(old, &lost)) {
            range = range.start.min(old.start)..range.end.max(old.end);
        }
        retired.extend((!range.is_empty()).then_some(range));
    }

    pub(crate) fn is_retired(&self, range: &Range<usize>) -> bool {
        self.retired.lock().iter().any(|old| overlap(old, range))
    }
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Drop for Store {
    fn drop(&mut self) {
        for Pin { adapter, registration } in self.pins.get_mut().drain(..) {
            if registration.map(drop).is_ok() {
                adapter.unpinned.fetch_add(1, Relaxed);
            }
        }
    }
}

/// An engine's hold on a value that is too slow to free under its lock.
pub(crate) struct Held<T: Send + Sync + 'static>(Option<Arc<T>>, Arc<Mailbox>);

impl<T: Send + Sync> Held<T> {
    pub(crate) fn new(value: Arc<T>, mailbox: &Arc<Mailbox>) -> Self {
        Self(Some(value), mailbox.clone())
    }
}

impl<T: Send + Sync> Deref for Held<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl<T: Send + Sync> Drop for Held<T> {
    fn drop(&mut self) {
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            self.1.discard(last);
        }
    }
}
