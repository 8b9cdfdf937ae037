//! Registered memory.

use std::{
    ffi::c_int,
    io, ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rustix::{
    mm::{self, Advice, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};
use verbline_ib_sys::{IBV_ACCESS_LOCAL_WRITE, ibv_mr};

use super::{Device, Owned};
use crate::fork;

static REGISTERED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What all the nodes of this process have registered.
pub(crate) fn registered_bytes() -> usize {
    REGISTERED_BYTES.load(Relaxed)
}

/// The bytes that this process may lock, if there is a limit.
pub(crate) fn memlock_limit() -> Option<usize> {
    getrlimit(Resource::Memlock).current.and_then(|limit| limit.try_into().ok())
}

/// A mapping of our own, so that hiding its pages from a forked child hides nothing else.
struct Pages {
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and this type never touches its bytes.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    fn map(len: usize) -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping overlaps nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
        REGISTERED_BYTES.fetch_add(len, Relaxed);
        let pages = Self { start: start.cast(), len };
        // SAFETY: the range is ours, and a child never looks at it.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(pages)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !fork::in_child() {
            REGISTERED_BYTES.fetch_sub(self.len, Relaxed);
            // SAFETY: the range is ours, and nothing refers to it any more.
            _ = unsafe { mm::munmap(self.start.cast(), self.len) };
        }
    }
}

/// Zeroed memory that the local adapter may read and write, and no peer may name.
pub(crate) struct Registered {
    region: Owned<ibv_mr>,
    pages: Pages,
    _device: Arc<Device>,
}

impl Registered {
    pub(crate) fn new(device: &Arc<Device>, len: usize) -> io::Result<Self> {
        let (api, pages) = (device.api, Pages::map(len)?);
        let access = IBV_ACCESS_LOCAL_WRITE as c_int;
        // SAFETY: the pages and the domain are dropped after the region.
        let region = unsafe {
            let region =
                (api.ibv_reg_mr)(device.pd.as_ptr(), pages.start.cast(), pages.len, access);
            Owned::new(region, api.ibv_dereg_mr)?
        };
        Ok(Self { region, pages, _device: device.clone() })
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.pages.start
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.as_ptr()).lkey }
    }
}
