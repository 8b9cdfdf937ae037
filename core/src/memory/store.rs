//! The pages behind a region, with what adapters and peers have made of them.

use std::{
    ops::{Deref, Range},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::{
    Mailbox,
    transport::{Adapter, Pages, Registration},
};

/// How many stores have been unpinned. A registration that failed is tried again after another.
static UNPINNED: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Store {
    pub(crate) pages: Arc<Pages>,
    /// Names the pages to peers that map them. Never 0, and never used again.
    pub(crate) name: u64,
    /// By adapter. They last exactly as long as the pages, so none can go stale.
    pins: Mutex<Vec<(u64, Pin)>>,
    /// What a peer on this host may still write, or has borrowed and not returned.
    retired: Mutex<Vec<Range<usize>>>,
}

enum Pin {
    Held(Arc<dyn Registration>),
    Refused { unpinned: u64 },
}

impl Store {
    pub(crate) fn new(pages: Pages) -> Arc<Self> {
        static NAMES: AtomicU64 = AtomicU64::new(1);
        let (pins, retired) = Default::default();
        Arc::new(Self { pages: Arc::new(pages), name: NAMES.fetch_add(1, Relaxed), pins, retired })
    }

    pub(crate) fn registration(&self, adapter: &dyn Adapter) -> Option<Arc<dyn Registration>> {
        self.pins.lock().iter().find_map(|(id, pin)| match pin {
            Pin::Held(registration) if *id == adapter.id() => Some(registration.clone()),
            _ => None,
        })
    }

    /// Whether [`register`](Self::register) has anything to try.
    pub(crate) fn wants_registering(&self, adapter: &dyn Adapter) -> bool {
        !self.pins.lock().iter().any(|(id, pin)| {
            let is_stale =
                matches!(pin, Pin::Refused { unpinned } if *unpinned != UNPINNED.load(Relaxed));
            *id == adapter.id() && !is_stale
        })
    }

    /// Pins the pages, and returns why that failed if it has not failed before. It is slow.
    pub(crate) fn register(&self, adapter: &dyn Adapter) -> Option<String> {
        if !self.wants_registering(adapter) {
            return None;
        }
        let is_first = self.pins.lock().is_empty();
        if let Some(node) = adapter.numa_node().filter(|_| is_first) {
            self.pages.prefer_node(node);
        }
        let unpinned = UNPINNED.load(Relaxed);
        let (pin, why) = match adapter.register(self.pages.clone()) {
            Ok(registration) => (Pin::Held(registration), None),
            Err(fault) => (Pin::Refused { unpinned }, Some(fault.message)),
        };
        let mut pins = self.pins.lock();
        pins.retain(|(id, pin)| *id != adapter.id() || matches!(pin, Pin::Held(_)));
        pins.push((adapter.id(), pin));
        why.filter(|_| is_first)
    }

    pub(crate) fn retire(&self, range: Range<usize>) {
        self.retired.lock().push(range);
    }

    pub(crate) fn is_retired(&self, range: &Range<usize>) -> bool {
        self.retired.lock().iter().any(|old| old.start < range.end && range.start < old.end)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.pins.get_mut().drain(..).filter(|(_, pin)| matches!(pin, Pin::Held(_))).count() > 0
        {
            UNPINNED.fetch_add(1, Relaxed);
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
