//! What core sees of a device: it registers memory, and applies atomics on this host.
#![allow(unsafe_code)]

mod loopback;
mod region;

use std::{
    fmt,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use verbline_core::transport::{Adapter, Atomic, Fault, Pages, Pins, Registration};

use self::loopback::SharedLoopback;
pub(crate) use self::region::Region;
use crate::{
    explain, fork,
    verbs::{Device, Home},
};

/// It holds nothing of the device, so that only pools and regions delay the device's release.
pub(crate) struct RdmaAdapter {
    id: u64,
    pins: Arc<Pins>,
    device: Weak<Device>,
    numa_node: Option<u32>,
    has_windows: bool,
    atomics_work: OnceLock<bool>,
    /// By the port of the latest link, which is the likeliest to be up.
    home: Mutex<Option<Home>>,
    loopback: Mutex<Weak<SharedLoopback>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RdmaAdapter {
    pub(crate) fn new(device: &Arc<Device>) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // `apply` needs a window too.
        let may_have_atomics = device.claims_atomics() && device.has_windows();
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            pins: Arc::default(),
            device: Arc::downgrade(device),
            numa_node: device.numa_node(),
            has_windows: device.has_windows(),
            atomics_work: if may_have_atomics { OnceLock::new() } else { false.into() },
            home: Mutex::default(),
            loopback: Mutex::default(),
        })
    }

    pub(crate) fn set_home(&self, home: Home) {
        *lock(&self.home) = Some(home);
    }

    fn region_of(&self, pages: Arc<Pages>) -> Result<Arc<Region>, Fault> {
        if fork::in_child() {
            return Err(explain::forked());
        }
        let device =
            self.device.upgrade().ok_or_else(|| explain::lost("the RDMA device is gone"))?;
        let loopback = {
            let mut shared = lock(&self.loopback);
            let loopback = shared.upgrade().unwrap_or_default();
            *shared = Arc::downgrade(&loopback);
            loopback
        };
        Region::new(&device, pages, loopback)
    }

    fn apply_to(&self, region: &Region, offset: usize, atomic: Atomic) -> Result<u64, Fault> {
        if fork::in_child() {
            return Err(explain::forked());
        }
        let home = lock(&self.home).expect("an adapter is handed out with a link");
        region.loopback().apply(home, region.memory(), offset, atomic)
    }

    /// Some adapters give results, or keep the word, in the other byte order.
    fn test_atomics(&self) -> Result<bool, Fault> {
        const WORD: u64 = 0x0102_0304_0506_07f8;
        const ADDEND: u64 = 0x1009;
        let pages = Pages::allocate(size_of::<u64>());
        let pages = Arc::new(pages.map_err(|error| explain::cannot("test atomics", error))?);
        let word = pages.start().cast::<u64>();
        // SAFETY: the pages are aligned and ours alone.
        unsafe { word.write_volatile(WORD) };
        let old = self.apply_to(&*self.region_of(pages.clone())?, 0, Atomic::FetchAdd(ADDEND))?;
        // SAFETY: as above, now that the atomic has completed.
        Ok((old, unsafe { word.read_volatile() }) == (WORD, WORD + ADDEND))
    }
}

impl Adapter for RdmaAdapter {
    fn id(&self) -> u64 {
        self.id
    }

    fn pins(&self) -> &Arc<Pins> {
        &self.pins
    }

    fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    fn has_windows(&self) -> bool {
        self.has_windows
    }

    /// Slow until it has tested the device once.
    fn has_atomics(&self) -> bool {
        if let Some(&known) = self.atomics_work.get() {
            return known;
        }
        let verdict = self.test_atomics();
        let verdict = verdict.inspect_err(|fault| tracing::warn!(%fault, "cannot test atomics"));
        verdict.is_ok_and(|work| *self.atomics_work.get_or_init(|| work))
    }

    fn register(&self, pages: Arc<Pages>) -> Result<Arc<dyn Registration>, Fault> {
        Ok(self.region_of(pages)?)
    }

    fn apply(
        &self,
        memory: &Arc<dyn Registration>,
        offset: usize,
        atomic: Atomic,
    ) -> Result<u64, Fault> {
        if self.atomics_work.get() == Some(&false) {
            return Err(explain::unavailable("this RDMA device has no usable atomics"));
        }
        self.apply_to(&Region::of(memory.clone(), self.device.as_ptr()), offset, atomic)
    }
}

impl fmt::Debug for RdmaAdapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RdmaAdapter").field("id", &self.id).finish_non_exhaustive()
    }
}
