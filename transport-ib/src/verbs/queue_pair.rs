//! A reliable-connected QP.
//!
//! rdma_cm's own QPs wait 655 ms after an empty SRQ, and take seconds to fail. So we take only
//! the path from it, and choose the other attributes here.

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
    pub(crate) reads: ReadDepths,
    pub(crate) max_message: u32,
    pub(crate) home: Home,
}

/// How many reads and atomics may be in flight each way.
#[derive(Clone, Copy)]
pub(crate) struct ReadDepths {
    pub(crate) served: u8,
    pub(crate) issued: u8,
}

/// The way from a port to itself.
#[derive(Clone, Copy)]
pub(crate) struct Home {
    address: ibv_ah_attr,
    pkey_index: u16,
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
            srq: queues.srq(),
            cap: ibv_qp_cap {
                max_send_wr: SEND_DEPTH.into(),
                max_send_sge: 1,
                // Not every adapter makes an empty receive queue.
                max_recv_wr: queues.srq().is_null().into(),
                max_recv_sge: queues.srq().is_null().into(),
                max_inline_data,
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

    /// The most that the device allows, and that the send queue could use.
    pub(crate) fn read_depths(&self) -> ReadDepths {
        let device = self.queues.device().attributes();
        let usable = |limit: c_int| limit.clamp(0, SEND_DEPTH.into()) as u8;
        ReadDepths {
            served: usable(device.max_qp_rd_atom),
            issued: usable(device.max_qp_init_rd_atom),
        }
    }

    /// Takes a new QP to ready-to-send on the path of `id`. The MTU becomes the smallest of
    /// `max_mtu`, the port's and the path's.
    pub(crate) fn start(&self, id: &CmId, max_mtu: ibv_mtu) -> io::Result<Path> {
        let (port, most) = (self.queues.device().port(id.port())?, self.read_depths());
        let init = id.qp_attributes(IBV_QPS_INIT)?;
        let (mut rtr, mut rts) = (id.qp_attributes(IBV_QPS_RTR)?, id.qp_attributes(IBV_QPS_RTS)?);
        let mtu = max_mtu.min(port.active_mtu).min(rtr.0.path_mtu);
        // rdma_cm gives the depths that mirror the peer's.
        let served = rtr.0.max_dest_rd_atomic.min(most.served);
        let issued = rts.0.max_rd_atomic.min(most.issued);
        (rtr.0.path_mtu, rtr.0.max_dest_rd_atomic, rts.0.max_rd_atomic) = (mtu, served, issued);
        self.go_through([init, rtr, rts])?;

        let mut address = rtr.0.ah_attr;
        (address.dlid, address.grh.dgid) = (port.lid | u16::from(address.src_path_bits), id.gid());
        Ok(Path {
            mtu,
            service_level: address.sl,
            reads: ReadDepths { served, issued },
            max_message: port.max_msg_sz,
            home: Home { address, pkey_index: init.0.pkey_index },
        })
    }

    /// Takes a new QP to ready-to-send, as its own peer.
    pub(crate) fn start_alone(&self, home: Home) -> io::Result<()> {
        let attributes = ibv_qp_attr {
            port_num: home.address.port_num,
            pkey_index: home.pkey_index,
            ah_attr: home.address,
            path_mtu: IBV_MTU_256,
            dest_qp_num: self.number(),
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let step = |qp_state, mask| {
            (ibv_qp_attr { qp_state, ..attributes }, (IBV_QP_STATE | mask) as c_int)
        };
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.go_through([
            step(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            step(IBV_QPS_RTR, peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            step(IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
        ])
    }

    fn go_through(&self, steps: [(ibv_qp_attr, c_int); 3]) -> io::Result<()> {
        steps.into_iter().try_for_each(|(mut attributes, mask)| {
            // The mask picks those that belong to this step.
            attributes.qp_access_flags = self.remote_access();
            attributes.min_rnr_timer = RNR_TIMER;
            attributes.timeout = ACK_TIMEOUT;
            attributes.retry_cnt = RETRIES;
            attributes.rnr_retry = RNR_RETRIES;
            self.modify(attributes, mask)
        })
    }

    /// The flags alone give a peer nothing: it also needs a key, no region of the domain has one,
    /// and that of a window works only on the QP that it is bound to.
    fn remote_access(&self) -> ibv_access_flags {
        let device = self.queues.device();
        let copies = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        match (device.has_windows(), device.claims_atomics()) {
            (false, _) => 0,
            (true, false) => copies,
            (true, true) => copies | IBV_ACCESS_REMOTE_ATOMIC,
        }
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
