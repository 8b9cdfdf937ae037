//! A type 2 memory window.

use std::{io, sync::Arc};

use verbline_ib_sys::{IBV_MW_TYPE_2, ibv_mw};

use super::{Device, Owned};

/// mlx5 binds no longer window.
pub(crate) const MAX_WINDOW: usize = 1 << 31;

/// While it is bound, drop it before its QP and its region: neither can be destroyed under it.
pub(crate) struct Window {
    pub(super) raw: Owned<ibv_mw>,
    _device: Arc<Device>,
    key: u32,
    /// Wraps around as the low byte of the key does, which is all that a bind can change.
    keys_used: u8,
}

impl Window {
    pub(crate) fn new(device: &Arc<Device>) -> io::Result<Self> {
        let operations = device.operations();
        let (alloc, dealloc) =
            operations.alloc_mw.zip(operations.dealloc_mw).ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the window is dropped before the domain, and is live when its key is read.
        let (key, raw) = unsafe {
            let raw = Owned::new(alloc(device.pd.as_ptr(), IBV_MW_TYPE_2), dealloc)?;
            ((*raw.as_ptr()).rkey, raw)
        };
        Ok(Self { raw, _device: device.clone(), key, keys_used: 0 })
    }

    /// The key of the latest bind.
    pub(crate) fn key(&self) -> u32 {
        self.key
    }

    /// Picks the key for the next bind. Call only while the window is not bound.
    pub(crate) fn take_next_key(&mut self) {
        // SAFETY: the window is live and ours. A provider names it to the adapter by this field,
        // and leaves it to the user of a type 2 window to keep it current.
        unsafe { (*self.raw.as_ptr()).rkey = self.key };
        self.key = self.key & !0xff | self.key.wrapping_add(1) & 0xff;
        self.keys_used = self.keys_used.wrapping_add(1);
    }

    /// Whether the keys of a window that has been used start over with the next bind.
    pub(crate) fn is_out_of_keys(&self) -> bool {
        self.keys_used == 0
    }
}
