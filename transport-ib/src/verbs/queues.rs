//! The SRQ, the CQ and the memory that a pool's QPs share.

use std::{ffi::c_int, io, os::fd::BorrowedFd, ptr, sync::Arc};

use verbline_ib_sys::*;

use super::{Device, Owned, Registered, check, set_nonblocking};

pub(crate) struct Queues {
    srq: Option<Owned<ibv_srq>>,
    pub(super) cq: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    memory: Registered,
    device: Arc<Device>,
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
}

impl Queues {
    /// The interrupts of different lanes go to different completion vectors. With no
    /// `receives` there is no SRQ.
    pub(crate) fn new(
        device: &Arc<Device>,
        lane: usize,
        bytes: usize,
        receives: usize,
        completions: usize,
    ) -> io::Result<Arc<Self>> {
        let (api, context) = (device.api, device.context());
        let poll_cq = device.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        let memory = Registered::new(device, bytes)?;
        let mut srq_attributes = ibv_srq_init_attr {
            srq_context: ptr::null_mut(),
            attr: ibv_srq_attr { max_wr: receives as u32, max_sge: 1, srq_limit: 0 },
        };
        // SAFETY: each object is dropped before the channel, domain and context that it is made on.
        let queues = unsafe {
            let channel = (api.ibv_create_comp_channel)(context);
            let channel = Owned::new(channel, api.ibv_destroy_comp_channel)?;
            let vector = lane as c_int % (*context).num_comp_vectors.max(1);
            let entries = completions as c_int;
            let cq =
                (api.ibv_create_cq)(context, entries, ptr::null_mut(), channel.as_ptr(), vector);
            let cq = Owned::new(cq, api.ibv_destroy_cq)?;
            let srq = (receives > 0).then(|| {
                let srq = (api.ibv_create_srq)(device.pd.as_ptr(), &mut srq_attributes);
                Owned::new(srq, api.ibv_destroy_srq)
            });
            let srq = srq.transpose()?;
            Self { srq, cq, channel, memory, device: device.clone(), poll_cq }
        };
        set_nonblocking(queues.fd())?;
        Ok(Arc::new(queues))
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.device
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Registered {
        &self.memory
    }

    /// Null if there is none.
    pub(super) fn srq(&self) -> *mut ibv_srq {
        self.srq.as_ref().map_or(ptr::null_mut(), Owned::as_ptr)
    }

    /// Whether the CQ or the SRQ is at `address`.
    pub(crate) fn has_queue_at(&self, address: usize) -> bool {
        [self.cq.as_ptr().addr(), self.srq().addr()].contains(&address)
    }

    /// Readable once a requested notification has fired.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open while the channel lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }

    /// Returns how many completions it wrote, or `None` if the CQ is broken.
    #[inline]
    pub(crate) fn poll(&self, into: &mut [ibv_wc]) -> Option<usize> {
        // SAFETY: the CQ is live, and the call writes no more entries than it is told.
        let count =
            unsafe { (self.poll_cq)(self.cq.as_ptr(), into.len() as c_int, into.as_mut_ptr()) };
        count.try_into().ok()
    }

    /// Asks for one notification, of the next completion to be added.
    pub(crate) fn request_notification(&self) -> io::Result<()> {
        let request = self.device.operations().req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the CQ is live.
        check(unsafe { request(self.cq.as_ptr(), 0) })
    }

    /// Consumes one notification, if there is one.
    pub(crate) fn take_notification(&self) -> bool {
        let (api, mut cq, mut context) = (self.device.api, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and so is the only CQ on it.
        unsafe {
            let fired = (api.ibv_get_cq_event)(self.channel.as_ptr(), &mut cq, &mut context) == 0;
            if fired {
                (api.ibv_ack_cq_events)(cq, 1);
            }
            fired
        }
    }

    /// # Safety
    ///
    /// There is an SRQ, and `first` starts a valid chain, whose buffers are the adapter's until
    /// they complete.
    pub(crate) unsafe fn post_receives(&self, first: *mut ibv_recv_wr) -> io::Result<()> {
        let post = self.device.operations().post_srq_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the SRQ is live, and the caller vouches for the chain.
        check(unsafe { post(self.srq(), first, &mut ptr::null_mut()) })
    }
}
