//! Keeps the SRQ stocked.
#![allow(unsafe_code)]

use std::{io, ptr, slice, sync::Arc};

use verbline_ib_sys::{ibv_recv_wr, ibv_sge};

use super::{MAX_PACKET, Shape, WorkId};
use crate::verbs::Queues;

/// More than this in one post saves nothing measurable.
const MAX_BATCH: usize = 32;

/// The receive buffers. Each is either posted or spent: completed, and not yet posted again.
pub(crate) struct Receiver {
    queues: Arc<Queues>,
    buffers: usize,
    spent: Vec<u16>,
    requests: Box<[(ibv_recv_wr, ibv_sge); MAX_BATCH]>,
    /// How many spent buffers are posted at once while there is more to do. It is at most half of
    /// the reserve that `ReceiveBudget` keeps.
    batch: usize,
}

// SAFETY: the pointers in `requests` are set before each use, and point into `requests`.
unsafe impl Send for Receiver {}

impl Receiver {
    /// Posts every buffer. `queues` must have been made for `shape`.
    pub(super) fn new(queues: Arc<Queues>, shape: Shape) -> io::Result<Self> {
        let buffers = shape.receive_buffers;
        let request = ibv_recv_wr { num_sge: 1, ..Default::default() };
        let scatter =
            ibv_sge { addr: 0, length: MAX_PACKET as u32, lkey: queues.memory().local_key() };
        let mut receiver = Self {
            queues,
            buffers,
            spent: (0..buffers as u16).collect(),
            requests: Box::new([(request, scatter); MAX_BATCH]),
            batch: (buffers / 8).clamp(2, MAX_BATCH),
        };
        receiver.post_spent()?;
        Ok(receiver)
    }

    /// Takes a buffer back from the adapter, and lends the `len` bytes that it received.
    ///
    /// # Safety
    ///
    /// The buffer is posted, and the adapter is done with it.
    #[inline]
    pub(super) unsafe fn take(&mut self, buffer: u16, len: usize) -> &[u8] {
        self.spent.push(buffer);
        // SAFETY: the range is within the buffer, which is posted again only through `&mut self`.
        unsafe {
            let start = self.queues.memory().start().add(Shape::receive_offset(buffer));
            slice::from_raw_parts(start, len.min(MAX_PACKET))
        }
    }

    /// Whether each buffer is posted.
    pub(super) fn posted(&self) -> Vec<bool> {
        let mut posted = vec![true; self.buffers];
        self.spent.iter().for_each(|&buffer| posted[usize::from(buffer)] = false);
        posted
    }

    /// Posts the spent buffers if there is a batch. When `idle`, half of one will do: so a
    /// ping-pong refills while it waits, and not between a request and its reply.
    #[inline]
    pub(super) fn refill(&mut self, idle: bool) -> io::Result<()> {
        if self.spent.len() < self.batch >> u8::from(idle) { Ok(()) } else { self.post_spent() }
    }

    #[inline(never)]
    fn post_spent(&mut self) -> io::Result<()> {
        let memory = self.queues.memory().start().expose_provenance();
        let posted = self.spent.chunks(MAX_BATCH).try_for_each(|batch| {
            let mut next = ptr::null_mut();
            for ((request, scatter), &buffer) in self.requests.iter_mut().zip(batch).rev() {
                scatter.addr = (memory + Shape::receive_offset(buffer)) as u64;
                request.wr_id = WorkId::Receive { buffer }.pack();
                request.sg_list = scatter;
                request.next = next;
                next = request;
            }
            // SAFETY: the chain was just built, from buffers that are no longer lent.
            unsafe { self.queues.post_receives(next) }
        });
        // Even after a failure: part of the chain may be live, and must not be posted twice.
        self.spent.clear();
        posted
    }
}
