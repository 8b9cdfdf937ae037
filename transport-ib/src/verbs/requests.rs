//! A chain of one-sided work requests.

use std::{io, ops::Range, ptr};

use verbline_core::transport::{Atomic, Rights, WindowKey};
use verbline_ib_sys::*;

use super::{MemoryRegion, QueuePair, Window};

/// Which way a copy goes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// Each request starts out unsignalled, with the id that it is given.
#[derive(Default)]
pub(crate) struct Requests(Vec<(ibv_send_wr, ibv_sge)>);

// SAFETY: the pointers in the requests are followed only by `post`, whose caller vouches for them.
unsafe impl Send for Requests {}

impl Requests {
    #[inline]
    fn push(&mut self, wr_id: u64, opcode: ibv_wr_opcode, local: ibv_sge) -> &mut ibv_send_wr {
        let num_sge = (local.length > 0).into();
        let request = ibv_send_wr { wr_id, opcode, num_sge, ..Default::default() };
        &mut self.0.push_mut((request, local)).0
    }

    /// `remote` has the address of the first byte to copy.
    #[inline]
    pub(crate) fn copy(
        &mut self,
        id: u64,
        direction: Direction,
        local: ibv_sge,
        remote: WindowKey,
        max_inline: usize,
    ) {
        let is_write = direction == Direction::Write;
        let request =
            self.push(id, if is_write { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_READ }, local);
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (remote.address, remote.key);
        if is_write && local.length as usize <= max_inline {
            request.send_flags = IBV_SEND_INLINE;
        }
    }

    /// `remote` has the address of the word. The operands go in the host's byte order.
    pub(crate) fn atomic(&mut self, id: u64, atomic: Atomic, result: ibv_sge, remote: WindowKey) {
        let (opcode, compare_add, swap) = match atomic {
            Atomic::FetchAdd(addend) => (IBV_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
            Atomic::CompareSwap { expected, new } => (IBV_WR_ATOMIC_CMP_AND_SWP, expected, new),
        };
        let wr = &mut self.push(id, opcode, result).wr;
        (wr.atomic.remote_addr, wr.atomic.rkey) = (remote.address, remote.key);
        (wr.atomic.compare_add, wr.atomic.swap) = (compare_add, swap);
    }

    pub(crate) fn bind(
        &mut self,
        id: u64,
        window: &Window,
        region: &MemoryRegion,
        range: &Range<usize>,
        rights: Rights,
    ) {
        let flag = |right, flag| if rights.allow(right) { flag } else { 0 };
        let bind_info = ibv_mw_bind_info {
            mr: region.raw.as_ptr(),
            addr: region.address_of(range),
            length: range.len() as u64,
            mw_access_flags: flag(Rights::READ, IBV_ACCESS_REMOTE_READ)
                | flag(Rights::WRITE, IBV_ACCESS_REMOTE_WRITE)
                | flag(Rights::ATOMIC, IBV_ACCESS_REMOTE_ATOMIC),
        };
        let any = &mut self.push(id, IBV_WR_BIND_MW, ibv_sge::default()).__bindgen_anon_2;
        (any.bind_mw.mw, any.bind_mw.rkey) = (window.raw.as_ptr(), window.key());
        any.bind_mw.bind_info = bind_info;
    }

    pub(crate) fn invalidate(&mut self, id: u64, window: &Window) {
        let request = self.push(id, IBV_WR_LOCAL_INV, ibv_sge::default());
        request.__bindgen_anon_1.invalidate_rkey = window.key();
    }

    /// Has the last request complete, with this id.
    #[inline]
    pub(crate) fn signal_last(&mut self, id: u64) {
        if let Some((request, _)) = self.0.last_mut() {
            request.wr_id = id;
            request.send_flags |= IBV_SEND_SIGNALED;
        }
    }

    /// Has the last request wait for the reads and atomics before it.
    pub(crate) fn fence_last(&mut self) {
        if let Some((request, _)) = self.0.last_mut() {
            request.send_flags |= IBV_SEND_FENCE;
        }
    }

    /// Posts the chain with one doorbell, and empties it. After an error, a part may be live.
    ///
    /// # Safety
    ///
    /// The memory, regions and windows that the requests name stay alive until those complete, or
    /// the QP is destroyed.
    #[inline]
    pub(crate) unsafe fn post(&mut self, qp: &QueuePair) -> io::Result<()> {
        let mut next = ptr::null_mut();
        for (request, local) in self.0.iter_mut().rev() {
            (request.sg_list, request.next) = (local, next);
            next = request;
        }
        // SAFETY: the chain was just linked, and the caller vouches for what it names.
        let posted = if next.is_null() { Ok(()) } else { unsafe { qp.post(next) } };
        self.0.clear();
        posted
    }
}
