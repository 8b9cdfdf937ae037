//! Owning wrappers of the verbs and rdma_cm objects.
//!
//! Each holds its parents alive and declares its fields in the order of their destruction.
#![allow(unsafe_code)]

mod async_events;
mod cm;
mod device;
mod interfaces;
mod memory;
mod moment;
mod queue_pair;
mod queues;
mod requests;
mod window;

use std::{ffi::c_int, io, os::fd::BorrowedFd, ptr::NonNull};

pub(crate) use async_events::{AsyncEvent, Subscription};
pub(crate) use cm::{CmEvent, CmId, EventChannel, IdAddress};
pub(crate) use device::{ContextId, Device};
pub(crate) use memory::{MemoryRegion, Registered, Windows, memlock_limit, registered_bytes};
pub(crate) use moment::Moment;
pub(crate) use queue_pair::{Home, MAX_INLINE, Path, QueuePair, ReadDepths, SEND_DEPTH};
pub(crate) use queues::Queues;
pub(crate) use requests::{Direction, Requests};
pub(crate) use window::{MAX_WINDOW, Window};

use crate::fork;

/// A C object, destroyed on drop.
struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: both libraries lock their objects, so any thread may use them.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `raw` was just returned by the constructor that matches `destroy`, and the object's parents
    /// outlive the result.
    unsafe fn new(raw: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        Ok(Self { raw: NonNull::new(raw).ok_or_else(io::Error::last_os_error)?, destroy })
    }

    #[inline]
    fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if fork::in_child() {
            return;
        }
        // SAFETY: the object is live, and every event is acknowledged as soon as it is read.
        if let Err(error) = check(unsafe { (self.destroy)(self.as_ptr()) }) {
            tracing::warn!(%error, object = std::any::type_name::<T>(), "cannot destroy");
        }
    }
}

/// Most verbs return the error number. The rest, and rdma_cm, return -1 and set `errno`.
#[inline]
fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}
