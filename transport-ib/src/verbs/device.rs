//! One node's hold on an adapter.

use std::{
    ffi::CStr,
    fs, io,
    num::NonZeroUsize,
    os::fd::BorrowedFd,
    sync::{Arc, Mutex},
};

use verbline_ib_sys::*;

use super::{CmId, Owned, check};

/// Tells open devices apart. librdmacm opens each once per process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ContextId(NonZeroUsize);

impl ContextId {
    pub(super) fn of(context: *mut ibv_context) -> Option<Self> {
        NonZeroUsize::new(context.addr()).map(Self)
    }
}

/// A protection domain on the context that librdmacm opened.
pub(crate) struct Device {
    pub(super) api: &'static Api,
    pub(super) pd: Owned<ibv_pd>,
    /// An id on this device, kept even after its connection ends. librdmacm may close a context
    /// that has no id, and only an id hears of the device's removal.
    anchor: Mutex<Arc<CmId>>,
    id: ContextId,
    name: String,
    attributes: ibv_device_attr,
}

impl Device {
    /// Opens the device that `id` is bound to.
    pub(crate) fn open(id: &Arc<CmId>) -> io::Result<Arc<Self>> {
        let (api, context) = (id.api(), id.fields().verbs);
        let context_id = ContextId::of(context).ok_or(rustix::io::Errno::NODEV)?;
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the id, and later the anchor, keeps the context and its device open.
        let (pd, name) = unsafe {
            let device = &*(*context).device;
            let name = CStr::from_ptr(device.name.as_ptr()).to_string_lossy().into_owned();
            check((api.ibv_query_device)(context, &mut attributes))?;
            if device.transport_type != IBV_TRANSPORT_IB || attributes.max_srq == 0 {
                let why = format!("{name} is not an InfiniBand or RoCE adapter with SRQs");
                return Err(io::Error::new(io::ErrorKind::Unsupported, why));
            }
            (Owned::new((api.ibv_alloc_pd)(context), api.ibv_dealloc_pd)?, name)
        };
        let anchor = Mutex::new(id.clone());
        Ok(Arc::new(Self { api, pd, anchor, id: context_id, name, attributes }))
    }

    /// Makes a connected id the anchor: the kernel reports nothing to one that was rejected.
    pub(crate) fn anchor_to(&self, id: &Arc<CmId>) {
        assert!(id.context() == Some(self.id), "the anchor is on another device");
        if let Ok(mut anchor) = self.anchor.lock() {
            *anchor = id.clone();
        }
    }

    pub(crate) fn anchor(&self) -> Option<Arc<CmId>> {
        Some(self.anchor.lock().ok()?.clone())
    }

    pub(super) fn context(&self) -> *mut ibv_context {
        // SAFETY: the domain is live.
        unsafe { (*self.pd.as_ptr()).context }
    }

    pub(super) fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.context()).ops }
    }

    pub(crate) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open while the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    pub(crate) fn id(&self) -> ContextId {
        self.id
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn attributes(&self) -> &ibv_device_attr {
        &self.attributes
    }

    pub(crate) fn is_soft_roce(&self) -> bool {
        const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
        self.attributes.vendor_id == SOFT_ROCE_VENDOR
    }

    /// Whether it has windows of type 2, which serve one QP each.
    pub(crate) fn has_windows(&self) -> bool {
        let type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        self.attributes.device_cap_flags & type_2 != 0 && self.operations().alloc_mw.is_some()
    }

    pub(crate) fn claims_atomics(&self) -> bool {
        self.attributes.atomic_cap != IBV_ATOMIC_NONE
    }

    /// Whether a registration hides whole pages from a forked child, or else needs them hidden.
    pub(crate) fn fork_needs_whole_pages(&self) -> bool {
        // SAFETY: no preconditions.
        unsafe { (self.api.ibv_is_fork_initialized)() != IBV_FORK_UNNEEDED }
    }

    pub(crate) fn numa_node(&self) -> Option<u32> {
        // SAFETY: the context keeps its device, whose path is a C string.
        let path = unsafe { CStr::from_ptr((*(*self.context()).device).ibdev_path.as_ptr()) };
        // A software device has no such file, and a host of one node says -1.
        let node = fs::read_to_string(format!("{}/device/numa_node", path.to_str().ok()?)).ok()?;
        node.trim().parse().ok()
    }

    pub(crate) fn port(&self, port: u8) -> io::Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is open, and the output is ours.
        check(unsafe { (self.api.ibv_query_port)(self.context(), port, &mut attributes) })?;
        Ok(attributes)
    }

    pub(crate) fn status_text(&self, status: ibv_wc_status) -> String {
        // SAFETY: the function returns a static string for every value.
        unsafe { CStr::from_ptr((self.api.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }
}
