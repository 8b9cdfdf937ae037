//! Receive queues, shared or not.

use std::collections::VecDeque;

use verbline_ib_sys::*;

use super::{
    MAX_SEGMENTS,
    memory::{Loan, Role},
};
use crate::{
    Rule, Verb,
    breach::{Outcome, require},
    handle::Handle,
    world::*,
};

/// A scatter entry, or the header of a request, in a queue's memory.
pub(super) const SEGMENT_BYTES: usize = 16;

pub(super) struct Receive {
    pub wr_id: u64,
    pub loan: Loan,
}

#[derive(Default)]
pub(crate) struct ReceiveQueue {
    depth: usize,
    max_segments: usize,
    pub(super) posted: VecDeque<Receive>,
    /// Posted, or taken and not yet polled: a slot is freed only by the poll.
    pub outstanding: usize,
}

impl ReceiveQueue {
    pub(super) fn new(depth: u32, max_segments: u32) -> Self {
        Self { depth: depth as usize, max_segments: max_segments as usize, ..Self::default() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.depth * (self.max_segments + 1) * SEGMENT_BYTES
    }
}

pub(crate) struct Srq {
    pub handle: Handle<ibv_srq>,
    pub context: ContextKey,
    pd: PdKey,
    pub receives: ReceiveQueue,
    locked_bytes: usize,
    pub(super) qps: usize,
}

/// Where a receive is posted.
#[derive(Clone, Copy)]
pub(crate) enum ReceiveTarget {
    Qp(QpKey),
    Srq(SrqKey),
}

impl World {
    pub fn create_srq(&mut self, pd: PdKey, init: &ibv_srq_init_attr) -> Outcome<*mut ibv_srq> {
        let context = self.pds[pd].context;
        let process = self.attempt_on(context, Verb::CreateSrq)?;
        let ibv_srq_attr { max_wr, max_sge, .. } = init.attr;
        require((1..=self.config.max_queue_depth).contains(&max_wr), "an SRQ depth out of range")?;
        require(max_sge <= MAX_SEGMENTS, "an SRQ with too many scatter entries")?;
        let receives = ReceiveQueue::new(max_wr, max_sge);
        let locked_bytes = self.processes[process].lock_memory(receives.bytes())?;
        let public = ibv_srq {
            context: self.contexts[context].handle.pointer(),
            srq_context: init.srq_context,
            pd: self.pds[pd].handle.pointer(),
            ..Default::default()
        };
        self.pds[pd].children += 1;
        let origin = self.origin(process);
        let srq = self.srqs.insert_with_key(|key| Srq {
            handle: Handle::new(public, origin, key),
            context,
            pd,
            receives,
            locked_bytes,
            qps: 0,
        });
        Ok(self.srqs[srq].handle.pointer())
    }

    pub fn destroy_srq(&mut self, key: SrqKey) -> Outcome {
        if self.srqs[key].qps > 0 {
            return Rule::TeardownOrder.refuse(libc::EBUSY, "an SRQ still has QPs");
        }
        let srq = self.srqs.remove(key).expect("indexed above");
        for receive in srq.receives.posted {
            self.give_back(receive.loan);
        }
        self.pds[srq.pd].children -= 1;
        self.processes[self.contexts[srq.context].process].locked_bytes -= srq.locked_bytes;
        self.bury(srq.handle, ());
        Ok(())
    }

    fn receive_queue(&mut self, target: ReceiveTarget) -> &mut ReceiveQueue {
        match target {
            ReceiveTarget::Qp(qp) => &mut self.qps[qp].receives,
            ReceiveTarget::Srq(srq) => &mut self.srqs[srq].receives,
        }
    }

    /// The queue that a QP takes its receives from.
    pub(super) fn receives_of(&mut self, qp: QpKey) -> &mut ReceiveQueue {
        self.receive_queue(self.qps[qp].srq.map_or(ReceiveTarget::Qp(qp), ReceiveTarget::Srq))
    }

    pub fn post_recv(&mut self, target: ReceiveTarget, wr_id: u64, list: &[ibv_sge]) -> Outcome {
        let pd = match target {
            ReceiveTarget::Srq(srq) => self.srqs[srq].pd,
            ReceiveTarget::Qp(qp) => {
                let qp = &self.qps[qp];
                require(qp.srq.is_none(), "a receive was posted to a QP that has an SRQ")?;
                if qp.state == IBV_QPS_RESET {
                    return Rule::QpState.refuse(libc::EINVAL, "a receive was posted in RESET");
                }
                qp.pd
            }
        };
        self.inject_failure(self.contexts[self.pds[pd].context].process, Verb::PostRecv)?;
        let queue = self.receive_queue(target);
        require(list.len() <= queue.max_segments, "a receive with too many scatter entries")?;
        if queue.outstanding == queue.depth {
            let detail = format!("all {} slots of a receive queue are taken", queue.depth);
            return Rule::QueueFull.refuse(libc::ENOMEM, detail);
        }
        queue.outstanding += 1;
        let loan = self.borrow(pd, Role::Receive, list);
        self.receive_queue(target).posted.push_back(Receive { wr_id, loan });
        if let ReceiveTarget::Qp(qp) = target {
            self.count_posted(qp, self.qps[qp].recv_cq);
        }
        Ok(())
    }

    /// Frees the slot and the buffer of a receive that `qp` took.
    pub(super) fn retire_receive(&mut self, qp: QpKey, receive: Receive) {
        self.give_back(receive.loan);
        self.receives_of(qp).outstanding -= 1;
        if self.qps[qp].srq.is_none() {
            self.cqs[self.qps[qp].recv_cq].outstanding -= 1;
        }
    }
}
