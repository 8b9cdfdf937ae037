//! A reliable-connected QP on a shared receive queue.
//!
//! rdma_cm's own QPs start with remote writes enabled and wait 655 ms after an empty SRQ. So we
//! take only the path from it, and choose the other attributes here.

use std::{ffi::c_int, io, ptr, sync::Arc};

use verbline_ib_sys::*;

use super::{CmId, Owned, Queues, check};

/// The sends that one QP can have outstanding. Full packets cover 20 us at 100 Gbit/s, and the
/// queue, which an adapter keeps in locked memory for idle links too, stays small.
pub(crate) const SEND_DEPTH: u8 = 32;
/// The largest packet that travels inside its work request.
pub(crate) const MAX_INLINE: usize = 220;
/// No verb reports the inline limit: a QP that asks for too much is refused.
const INLINE_SIZES: [u32; 4] = [MAX_INLINE as u32, 96, 60, 0];

/// 4.096 us x 2^14 is 67 ms, so that seven tries on a dead path take about half a second.
const ACK_TIMEOUT: u8 = 14;
/// Soft-RoCE takes 7 to mean for ever.
pub(super) const RETRIES: u8 = 6;
/// For ever: an empty SRQ is back-pressure, and heartbeats find a peer that has stopped.
pub(super) const RNR_RETRIES: u8 = 7;
/// The code for 0.64 ms.
const RNR_TIMER: u8 = 12;

/// What a QP's path turned out to have.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) mtu: ibv_mtu,
    pub(crate) service_level: u8,
}

pub(crate) struct QueuePair {
    raw: Owned<ibv_qp>,
    queues: Arc<Queues>,
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    max_inline: usize,
}

impl QueuePair {
    pub(crate) fn new(queues: &Arc<Queues>) -> io::Result<Self> {
        let mut result = Err(io::ErrorKind::Unsupported.into());
        for inline in INLINE_SIZES {
            result = Self::with_inline(queues, inline);
            if !result.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::ENOMEM)) {
                break;
            }
        }
        result
    }

    fn with_inline(queues: &Arc<Queues>, max_inline_data: u32) -> io::Result<Self> {
        let device = queues.device();
        let post_send = device.operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        let mut attributes = ibv_qp_init_attr {
            send_cq: queues.cq.as_ptr(),
            recv_cq: queues.cq.as_ptr(),
            srq: queues.srq.as_ptr(),
            cap: ibv_qp_cap {
                max_send_wr: SEND_DEPTH.into(),
                max_send_sge: 1,
                max_inline_data,
                ..Default::default()
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the QP is dropped before its queues, which hold the domain.
        let raw = unsafe {
            let qp = (device.api.ibv_create_qp)(device.pd.as_ptr(), &mut attributes);
            Owned::new(qp, device.api.ibv_destroy_qp)?
        };
        let max_inline = MAX_INLINE.min(attributes.cap.max_inline_data as usize);
        Ok(Self { raw, queues: queues.clone(), post_send, max_inline })
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the QP is live, and its number never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub(crate) fn max_inline(&self) -> usize {
        self.max_inline
    }

    /// Takes a new QP to ready-to-send on the path of `id`.
    pub(crate) fn start(&self, id: &CmId, max_mtu: ibv_mtu) -> io::Result<Path> {
        let (mut mtu, mut service_level) = (max_mtu, 0);
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attributes, mask) = id.qp_attributes(state)?;
            if state == IBV_QPS_RTR {
                mtu = mtu.min(attributes.path_mtu);
                service_level = attributes.ah_attr.sl;
            }
            // The mask picks those that belong to this step.
            attributes.qp_access_flags = 0;
            attributes.max_dest_rd_atomic = 0;
            attributes.max_rd_atomic = 0;
            attributes.path_mtu = mtu;
            attributes.min_rnr_timer = RNR_TIMER;
            attributes.timeout = ACK_TIMEOUT;
            attributes.retry_cnt = RETRIES;
            attributes.rnr_retry = RNR_RETRIES;
            self.modify(attributes, mask)?;
        }
        Ok(Path { mtu, service_level })
    }

    /// Moves the QP to the error state, which flushes its sends.
    pub(crate) fn stop(&self) -> io::Result<()> {
        let attributes = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        self.modify(attributes, IBV_QP_STATE as c_int)
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> io::Result<()> {
        let api = self.queues.device().api;
        // SAFETY: the QP is live.
        check(unsafe { (api.ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, mask) })
    }

    /// After an error, some of the requests may be live all the same.
    ///
    /// # Safety
    ///
    /// `first` starts a valid chain. Unless inline, its buffers stay unchanged until they complete
    /// or the QP is destroyed.
    #[inline]
    pub(crate) unsafe fn post(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: the QP is live, and the caller vouches for the chain.
        check(unsafe { (self.post_send)(self.raw.as_ptr(), first, &mut ptr::null_mut()) })
    }
}
