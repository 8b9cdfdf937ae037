//! Registered memory.

use std::{
    ffi::c_int,
    io,
    ops::Range,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rustix::{
    mm::{self, Advice, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};
use verbline_ib_sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND, ibv_mr, ibv_sge};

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
struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and this type never touches its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn map(len: usize) -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping overlaps nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
        let mapping = Self { start: start.cast(), len };
        // SAFETY: the range is ours, and a child never looks at it.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !fork::in_child() {
            // SAFETY: the range is ours, and nothing refers to it any more.
            _ = unsafe { mm::munmap(self.start.cast(), self.len) };
        }
    }
}

/// Whether windows can be opened on a memory region. None has remote access of its own, because
/// its key would work from every QP of the domain.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Windows {
    Allowed,
    Never,
}

/// Memory that the local adapter may read and write.
pub(crate) struct MemoryRegion {
    pub(super) raw: Owned<ibv_mr>,
    device: Arc<Device>,
    len: usize,
}

impl MemoryRegion {
    /// # Safety
    ///
    /// The bytes stay mapped while the result lives, and may be written by DMA.
    pub(crate) unsafe fn new(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
        windows: Windows,
    ) -> io::Result<Self> {
        let bind = if windows == Windows::Allowed { IBV_ACCESS_MW_BIND } else { 0 };
        let (api, access) = (device.api, (IBV_ACCESS_LOCAL_WRITE | bind) as c_int);
        // SAFETY: the domain is dropped after the region, and the caller vouches for the bytes.
        let raw = unsafe {
            let raw = (api.ibv_reg_mr)(device.pd.as_ptr(), start.cast(), len, access);
            Owned::new(raw, api.ibv_dereg_mr)?
        };
        REGISTERED_BYTES.fetch_add(len, Relaxed);
        Ok(Self { raw, device: device.clone(), len })
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The adapter's address for the first byte of `range`.
    ///
    /// # Panics
    ///
    /// If the range is not within the region.
    #[inline]
    pub(crate) fn address_of(&self, range: &Range<usize>) -> u64 {
        assert!(range.start <= range.end && range.end <= self.len, "a range outside its region");
        // SAFETY: the region is live.
        (unsafe { (*self.raw.as_ptr()).addr }.expose_provenance() + range.start) as u64
    }

    /// Names `len` bytes in a request.
    #[inline]
    pub(crate) fn segment(&self, offset: usize, len: u32) -> ibv_sge {
        let addr = self.address_of(&(offset..offset.wrapping_add(len as usize)));
        ibv_sge { addr, length: len, lkey: self.local_key() }
    }

    #[inline]
    fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.raw.as_ptr()).lkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        REGISTERED_BYTES.fetch_sub(self.len, Relaxed);
    }
}

/// Zeroed memory that the local adapter may read and write, and no peer may name.
pub(crate) struct Registered {
    region: MemoryRegion,
    mapping: Mapping,
}

impl Registered {
    pub(crate) fn new(device: &Arc<Device>, len: usize) -> io::Result<Self> {
        let mapping = Mapping::map(len)?;
        // SAFETY: the mapping is dropped after the region, and reached only by address.
        let region = unsafe { MemoryRegion::new(device, mapping.start, len, Windows::Never) }?;
        Ok(Self { region, mapping })
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.mapping.start
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.region.local_key()
    }

    /// Names the word at `offset`, for the result of an atomic.
    pub(crate) fn word(&self, offset: usize) -> ibv_sge {
        self.region.segment(offset, size_of::<u64>() as u32)
    }

    /// # Safety
    ///
    /// No request that names this word is outstanding.
    pub(crate) unsafe fn read_word(&self, offset: usize) -> u64 {
        assert!(offset + size_of::<u64>() <= self.mapping.len);
        // SAFETY: the word is within the mapping, and the caller vouches that nothing writes it.
        unsafe { self.start().add(offset).cast::<u64>().read_unaligned() }
    }
}
