//! Core's pages, registered with one device.

use std::{
    any::Any,
    io,
    ops::Range,
    ptr,
    sync::{Arc, Mutex},
};

use verbline_core::transport::{Fault, Pages, Registration, Rights};

use super::{SharedLoopback, lock};
use crate::{
    explain,
    verbs::{Device, MemoryRegion, Registered, Windows, memlock_limit, registered_bytes},
};

/// The locked memory that a registration leaves: for the smallest pool, and some thirty QPs.
const SPARE_FOR_LINKS: usize = 512 * 1024;

pub(crate) struct Region {
    memory: MemoryRegion,
    pages: Arc<Pages>,
    /// What [`for_window`](Self::for_window) made last for reads, in case they are granted again.
    last_part: Mutex<Option<(Range<usize>, Arc<Self>)>>,
    loopback: Arc<SharedLoopback>,
}

impl Registration for Region {}

impl Region {
    pub(super) fn new(
        device: &Arc<Device>,
        pages: Arc<Pages>,
        loopback: Arc<SharedLoopback>,
    ) -> Result<Arc<Self>, Fault> {
        let (start, len) = (pages.start().addr().get(), pages.size());
        let shares_a_page = pages.is_adopted() && !is_whole_pages(start, len);
        if shares_a_page && device.fork_needs_whole_pages() {
            return Err(explain::cannot(
                "register a buffer that shares a page with other data",
                "a forked child would lose that page: use a region that verbline allocates, or \
                 Linux 5.13 and rdma-core 35 or later",
            ));
        }
        Self::on(device, pages, 0..len, loopback).map_err(|error| {
            let (len, spare) = (len.div_ceil(1024), SPARE_FOR_LINKS / 1024);
            let region = format!("a region of {len} KiB with {spare} KiB to spare for links");
            explain::cannot_make(&region, device, error)
        })
    }

    fn on(
        device: &Arc<Device>,
        pages: Arc<Pages>,
        range: Range<usize>,
        loopback: Arc<SharedLoopback>,
    ) -> io::Result<Arc<Self>> {
        assert!(range.end <= pages.size(), "a range outside its pages");
        let _spare = hold_spare(device, range.len())?;
        let windows = if device.has_windows() { Windows::Allowed } else { Windows::Never };
        let start = pages.start().as_ptr().wrapping_add(range.start);
        // SAFETY: the range lies in the pages, which are dropped after it and are there for DMA.
        let memory = unsafe { MemoryRegion::new(device, start, range.len(), windows) }?;
        Ok(Arc::new(Self { memory, pages, last_part: Mutex::default(), loopback }))
    }

    /// # Panics
    ///
    /// If another adapter made the registration.
    #[inline]
    pub(crate) fn of(registration: Arc<dyn Registration>, device: *const Device) -> Arc<Self> {
        let region = (registration as Arc<dyn Any + Send + Sync>).downcast::<Self>().ok();
        let region = region.filter(|region| ptr::eq(&**region.memory.device(), device));
        region.expect("a registration of another adapter")
    }

    #[inline]
    pub(crate) fn memory(&self) -> &MemoryRegion {
        &self.memory
    }

    pub(super) fn loopback(&self) -> &SharedLoopback {
        &self.loopback
    }

    /// The region and its range to bind a window to, so that a peer reaches only `range` of this.
    ///
    /// Soft-RoCE checks an access against the bounds of the region, and ignores those of the
    /// window. There a part is registered on its own. So is whatever a peer may change: an
    /// invalidation does not wait for a packet that is being copied, and a deregistration does.
    pub(crate) fn for_window(
        self: Arc<Self>,
        range: Range<usize>,
        rights: Rights,
    ) -> io::Result<(Arc<Self>, Range<usize>)> {
        let (device, whole) = (self.memory.device(), 0..range.len());
        let only_reads = Rights::READ.allow(rights);
        if !device.is_soft_roce() || only_reads && range == (0..self.memory.len()) {
            return Ok((self, range));
        }
        let register =
            || Self::on(device, self.pages.clone(), range.clone(), self.loopback.clone());
        if !only_reads {
            return Ok((register()?, whole));
        }
        let mut last_part = lock(&self.last_part);
        let part = match last_part.take().filter(|(last, _)| *last == range) {
            Some((_, part)) => part,
            None => register()?,
        };
        *last_part = Some((range, part.clone()));
        Ok((part, whole))
    }
}

/// Locks the spare memory, so that a registration succeeds only if it leaves that much. The kernel
/// alone knows what an adapter's queues have locked, and whether this process is exempt.
fn hold_spare(device: &Arc<Device>, len: usize) -> io::Result<Option<Registered>> {
    let is_far_below = |limit| registered_bytes() + len + 2 * SPARE_FOR_LINKS <= limit;
    // Soft-RoCE locks no queues.
    if device.is_soft_roce() && memlock_limit().is_none_or(is_far_below) {
        return Ok(None);
    }
    Registered::new(device, SPARE_FOR_LINKS).map(Some)
}

fn is_whole_pages(start: usize, len: usize) -> bool {
    (start | len).is_multiple_of(rustix::param::page_size())
}
