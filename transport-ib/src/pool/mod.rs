//! What one lane's links on one device share.
//!
//! Sends and receives complete on one CQ. An idle engine then polls a single queue, and a link's
//! failure comes after the packets that it received. The CQ has an entry for every receive buffer
//! and every send slot, so it cannot overrun.
#![allow(unsafe_code)]

mod audit;
mod receiver;
mod send_budget;
mod shape;
mod spare_windows;
mod work_id;

use std::{fmt::Display, io, sync::Arc};

use rustc_hash::FxHashMap;
use slab::Slab;
use verbline_core::transport::{Fault, LinkId};
use verbline_ib_sys::{IBV_WC_RECV, IBV_WC_SUCCESS, ibv_sge, ibv_wc};

use self::{audit::Audit, receiver::Receiver, spare_windows::SpareWindows, work_id::WorkId};
pub(crate) use self::{
    send_budget::{Account, Need, SendBudget},
    shape::{MAX_PACKET, Shape},
    work_id::{Checkpoint, SendId},
};
use crate::{
    explain,
    mail::{Notice, Notifier, PoolKey},
    verbs::{Device, Queues, memlock_limit, registered_bytes},
};

/// The completions fetched by one poll.
pub(crate) const BATCH: usize = 32;

/// What a completion means for a link.
pub(crate) enum Completion<'a> {
    Received(LinkId, &'a [u8]),
    Sent(SendId),
    Reached(Checkpoint),
    ReceiveFailed(LinkId),
    SendFailed(SendId),
    OneSidedFailed(LinkId),
    /// A receive on a QP that never became a link.
    Stray,
}

pub(crate) struct Pool {
    pub(crate) key: PoolKey,
    pub(crate) shape: Shape,
    pub(crate) queues: Arc<Queues>,
    pub(crate) budget: SendBudget,
    pub(crate) spare_windows: SpareWindows,
    /// The words that await the result of an atomic. Each of those holds a slot too.
    results: Slab<()>,
    receiver: Receiver,
    /// By QP number: on an SRQ, nothing else says whose a receive is.
    links: FxHashMap<u32, LinkId>,
    completions: [ibv_wc; BATCH],
    /// The part of `completions` that is fetched and not yet handled.
    unhandled: std::ops::Range<usize>,
    armed: bool,
    audit: Option<Box<Audit>>,
    /// Taken to report the pool's failure, once.
    notifier: Option<Notifier>,
}

impl Pool {
    /// Makes a pool of about `bytes`, or a smaller one if that much cannot be locked.
    pub(crate) fn new(
        key: PoolKey,
        device: &Arc<Device>,
        lane: usize,
        bytes: Option<usize>,
        notifier: &Notifier,
    ) -> Result<Box<Self>, Fault> {
        let lockable = memlock_limit().map(|limit| limit.saturating_sub(registered_bytes()));
        let bytes = bytes.unwrap_or(Shape::fair_bytes(lockable));
        let mut shape = Shape::within(bytes, device.attributes());
        loop {
            let error = match Self::with_shape(key, device, lane, shape, notifier) {
                Ok(pool) => return Ok(pool),
                Err(error) => error,
            };
            let smaller = Shape::within(shape.bytes() / 2, device.attributes());
            if smaller == shape || !explain::is_out_of_memory(&error) {
                let need = shape.bytes().div_ceil(1024);
                let pool = format!("a pool that needs {need} KiB of locked memory");
                return Err(explain::cannot_make(&pool, device, error));
            }
            shape = smaller;
        }
    }

    fn with_shape(
        key: PoolKey,
        device: &Arc<Device>,
        lane: usize,
        shape: Shape,
        notifier: &Notifier,
    ) -> io::Result<Box<Self>> {
        let queues =
            Queues::new(device, lane, shape.bytes(), shape.receive_buffers, shape.completions())?;
        Ok(Box::new(Self {
            key,
            shape,
            budget: SendBudget::new(shape),
            spare_windows: SpareWindows::default(),
            results: Slab::new(),
            receiver: Receiver::new(queues.clone(), shape)?,
            queues,
            links: FxHashMap::default(),
            completions: [ibv_wc::default(); BATCH],
            unhandled: 0..0,
            armed: false,
            audit: None,
            notifier: Some(notifier.clone()),
        }))
    }

    pub(crate) fn link_of(&self, qp: u32) -> Option<LinkId> {
        self.links.get(&qp).copied()
    }

    pub(crate) fn add_link(&mut self, qp: u32, link: LinkId) {
        self.links.insert(qp, link);
        self.budget.expect_links(self.links.len());
    }

    /// Call once the link's QP is destroyed and the CQ has been emptied.
    pub(crate) fn remove_link(&mut self, qp: u32, account: Account) {
        if let Some(link) = self.links.remove(&qp) {
            self.budget.close(link, account);
        }
        if let Some(audit) = &mut self.audit {
            audit.rule_out(qp);
            audit.repeat = true;
        } else if self.queues.device().is_soft_roce() {
            self.audit = Some(Box::new(Audit::new(self.receiver.posted())));
        }
    }

    /// Polls the CQ unless completions are waiting already, and returns how many wait.
    #[inline]
    pub(crate) fn fetch(&mut self) -> usize {
        if self.unhandled.is_empty() {
            match self.queues.poll(&mut self.completions) {
                Some(count) => self.unhandled = 0..count,
                None => self.fail("poll the completion queue", "it is broken"),
            }
        }
        self.unhandled.len()
    }

    /// The next of the fetched completions.
    #[inline]
    pub(crate) fn next_completion(&mut self) -> Option<Completion<'_>> {
        let completion = self.completions.get(self.unhandled.next()?)?;
        let &ibv_wc { wr_id, status, opcode, qp_num, byte_len, .. } = completion;
        Some(match (WorkId::unpack(wr_id), status) {
            (WorkId::Send(send), IBV_WC_SUCCESS) => Completion::Sent(send),
            (WorkId::Send(send), _) => Completion::SendFailed(send),
            (WorkId::OneSided(checkpoint), IBV_WC_SUCCESS) => Completion::Reached(checkpoint),
            (WorkId::OneSided(checkpoint), _) => Completion::OneSidedFailed(checkpoint.link),
            (WorkId::Receive { buffer }, _) => {
                if self.audit.is_some() {
                    self.audit_receive(buffer, qp_num);
                }
                // SAFETY: the buffer has just completed.
                let bytes = unsafe { self.receiver.take(buffer, byte_len as usize) };
                // A write with immediate data takes a buffer too, and leaves an older packet in it.
                let is_packet = (status, opcode) == (IBV_WC_SUCCESS, IBV_WC_RECV);
                match self.links.get(&qp_num) {
                    Some(&link) if is_packet => Completion::Received(link, bytes),
                    Some(&link) => Completion::ReceiveFailed(link),
                    None => Completion::Stray,
                }
            }
        })
    }

    /// Why the latest completion failed.
    pub(crate) fn completion_fault(&self) -> Fault {
        explain::failed_completion(
            &self.completions[self.unhandled.start - 1],
            self.queues.device(),
        )
    }

    #[cold]
    fn audit_receive(&mut self, buffer: u16, qp: u32) {
        let Some(audit) = &mut self.audit else { return };
        audit.completed(buffer, qp, self.links.keys().copied());
        let Some(lost) = audit.verdict() else { return };
        for buffer in lost {
            // SAFETY: the QP that took the buffer has been destroyed.
            unsafe { self.receiver.take(buffer, 0) };
        }
        self.audit = audit.repeat.then(|| {
            let mut posted = self.receiver.posted();
            posted[usize::from(buffer)] = false;
            Box::new(Audit::new(posted))
        });
    }

    #[inline]
    pub(crate) fn refill(&mut self, idle: bool) {
        if let Err(error) = self.receiver.refill(idle) {
            self.fail("post receive buffers", error);
        }
    }

    #[inline]
    pub(crate) fn send_buffer(&self, buffer: u16) -> *mut u8 {
        self.queues.memory().start().wrapping_add(self.shape.send_offset(buffer))
    }

    /// Lends a word to an atomic that has booked a slot.
    pub(crate) fn lend_result(&mut self) -> (usize, ibv_sge) {
        let word = self.results.insert(());
        (word, self.queues.memory().word(self.shape.result_offset(word)))
    }

    /// # Safety
    ///
    /// The atomic that was lent `word` has completed, or its QP is destroyed.
    pub(crate) unsafe fn take_result(&mut self, word: usize) -> u64 {
        self.results.remove(word);
        // SAFETY: the caller vouches that the adapter is done with it.
        unsafe { self.queues.memory().read_word(self.shape.result_offset(word)) }
    }

    /// Returns whether it is safe to sleep. A notification covers only later completions, so the
    /// CQ is polled once more after the request.
    pub(crate) fn arm(&mut self) -> bool {
        if !self.armed {
            match self.queues.request_notification() {
                Ok(()) => self.armed = true,
                Err(error) => self.fail("arm the completion queue", error),
            }
        }
        self.fetch() == 0 && self.budget.servable_waiters() == 0
    }

    pub(crate) fn take_notification(&mut self) {
        if self.armed && self.queues.take_notification() {
            self.armed = false;
        }
    }

    #[cold]
    fn fail(&mut self, action: &str, error: impl Display) {
        if let Some(notifier) = self.notifier.take() {
            let device = self.queues.device().name();
            let fault = explain::lost(format!("cannot {action} on {device}: {error}"));
            notifier.send(Notice::PoolFailed(self.key, fault));
        }
    }
}

impl SendId {
    #[inline]
    pub(crate) fn work_id(self) -> u64 {
        WorkId::Send(self).pack()
    }
}

impl Checkpoint {
    #[inline]
    pub(crate) fn work_id(self) -> u64 {
        WorkId::OneSided(self).pack()
    }
}
