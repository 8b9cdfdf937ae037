//! The sends that wait for one doorbell.
#![allow(unsafe_code)]

use std::{io, ptr, slice};

use verbline_core::transport::LinkId;
use verbline_ib_sys::{IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WR_SEND, ibv_send_wr, ibv_sge};

use crate::{
    pool::{MAX_PACKET, Pool, SendId},
    verbs::{MAX_INLINE, QueuePair},
};

/// The adapter works on one chain while the next is written.
const CAPACITY: usize = 8;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Entry {
    inline: [u8; MAX_INLINE],
    gather: ibv_sge,
    request: ibv_send_wr,
}

/// Work requests for one link, prepared once and filled in place.
pub(super) struct Chain {
    entries: Box<[Entry; CAPACITY]>,
    len: usize,
    link: LinkId,
}

// SAFETY: the pointers in the requests are set before each use, and point into `entries`.
unsafe impl Send for Chain {}

impl Chain {
    pub(super) fn new() -> Self {
        let request = ibv_send_wr { opcode: IBV_WR_SEND, ..Default::default() };
        let entry = Entry { inline: [0; MAX_INLINE], gather: ibv_sge::default(), request };
        Self { entries: Box::new([entry; CAPACITY]), len: 0, link: 0 }
    }

    /// The link whose sends are waiting, if any are.
    #[inline]
    pub(super) fn link(&self) -> Option<LinkId> {
        (self.len > 0).then_some(self.link)
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len == CAPACITY
    }

    /// Appends a send that `pool` has just booked, and lends its bytes.
    #[inline]
    pub(super) fn push<'a>(&'a mut self, pool: &'a Pool, send: SendId, len: usize) -> &'a mut [u8] {
        let entry = &mut self.entries[self.len];
        self.len += 1;
        self.link = send.link;
        entry.request.wr_id = send.work_id();
        // Some adapters read a gather entry of no bytes as 2 GiB.
        entry.request.num_sge = (len > 0).into();
        entry.request.send_flags = if send.slots > 0 { IBV_SEND_SIGNALED } else { 0 };
        entry.gather.length = len as u32;
        let Some(buffer) = send.buffer else {
            entry.request.send_flags |= IBV_SEND_INLINE;
            return &mut entry.inline[..len];
        };
        assert!(len <= MAX_PACKET, "a packet of {len} bytes");
        let start = pool.send_buffer(buffer);
        entry.gather.addr = start.expose_provenance() as u64;
        entry.gather.lkey = pool.queues.memory().local_key();
        // SAFETY: the budget gave the buffer to this send alone, and the adapter sees it only
        // after `post`, which ends the loan.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    /// Posts the waiting sends to the QP of their link.
    #[inline]
    pub(super) fn post(&mut self, qp: &QueuePair) -> io::Result<()> {
        let mut next = ptr::null_mut();
        for Entry { inline, gather, request } in self.entries[..self.len].iter_mut().rev() {
            if request.send_flags & IBV_SEND_INLINE != 0 {
                gather.addr = inline.as_ptr().expose_provenance() as u64;
            }
            request.sg_list = gather;
            request.next = next;
            next = request;
        }
        self.len = 0;
        // SAFETY: the chain was just linked. The budget takes a buffer back only on its
        // completion, or when the QP is destroyed.
        unsafe { qp.post(next) }
    }

    /// Drops the waiting sends. Their bookings end with the link.
    pub(super) fn discard(&mut self) {
        self.len = 0;
    }
}
