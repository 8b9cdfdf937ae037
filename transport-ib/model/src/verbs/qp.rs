//! The life of a queue pair: creation, failure, flush and destruction.

use std::time::Duration;

use verbline_ib_sys::*;

use super::{
    MAX_SEGMENTS, Subject,
    receive::{ReceiveQueue, SEGMENT_BYTES},
    responder::Responder,
    send::SendQueue,
    transition::Attributes,
};
use crate::{
    Rule, Verb,
    breach::{Outcome, fail, require},
    handle::Handle,
    world::*,
};

/// The control and remote-address segments of a send slot.
const SEND_HEADER_BYTES: usize = 36;
/// Whoever has waited this long may give up on `LAST_WQE_REACHED`, which some adapters never send.
const LAST_WQE_PATIENCE: Duration = Duration::from_millis(50);

pub(crate) struct Qp {
    pub handle: Handle<ibv_qp>,
    pub context: ContextKey,
    pub process: ProcessKey,
    pub(super) device: DeviceKey,
    pub(super) pd: PdKey,
    pub(super) send_cq: CqKey,
    pub(super) recv_cq: CqKey,
    pub(super) srq: Option<SrqKey>,
    pub number: u32,
    pub(super) cap: ibv_qp_cap,
    pub(super) signal_all: bool,
    locked_bytes: usize,

    pub state: ibv_qp_state,
    /// The state that the user last set. The adapter may have moved to the error state since.
    pub(super) known_state: ibv_qp_state,
    pub(super) attributes: Attributes,
    pub sends: SendQueue,
    pub receives: ReceiveQueue,
    pub responder: Responder,
    drain: Drain,
    /// When the last packet that this QP sent arrives. The next may not overtake it.
    pub(super) last_arrival: Duration,
    pub(super) unpolled: usize,
    /// The windows that are bound to it.
    pub(super) windows: usize,
    pub async_events: Unacknowledged,
    /// The rdma_cm connection that uses this QP, until its timewait is over.
    pub connection: Option<IdKey>,
}

impl Qp {
    /// A QP that is its own peer takes no time, because its user may spin on a stopped clock.
    pub(super) fn is_loopback(&self) -> bool {
        (device_of(self.attributes.peer_lid), self.attributes.peer_qp) == (self.device, self.number)
    }
}

/// How far a failed QP has drained.
#[derive(Default)]
struct Drain {
    failed_at: Duration,
    flush_scheduled: bool,
    flushed: bool,
}

/// The queues that a new QP is attached to.
pub(crate) struct QpLinks {
    pub send_cq: Option<CqKey>,
    pub recv_cq: Option<CqKey>,
    pub srq: Option<SrqKey>,
}

impl World {
    fn check_caps(&self, cap: &ibv_qp_cap, has_srq: bool) -> Outcome {
        let depth = cap.max_send_wr.max(cap.max_recv_wr);
        require(depth <= self.config.max_queue_depth, "a queue is deeper than max_qp_wr")?;
        require(cap.max_send_sge.max(cap.max_recv_sge) <= MAX_SEGMENTS, "more than max_sge")?;
        require(!has_srq || cap.max_recv_wr == 0, "max_recv_wr must be 0 with an SRQ")?;
        // No query gives this limit, so finding it by trial is fair.
        if cap.max_inline_data > self.config.max_inline { fail(libc::EINVAL) } else { Ok(()) }
    }

    pub fn create_qp(
        &mut self,
        pd: PdKey,
        init: &ibv_qp_init_attr,
        QpLinks { send_cq, recv_cq, srq }: QpLinks,
    ) -> Outcome<*mut ibv_qp> {
        let context = self.pds[pd].context;
        let process = self.attempt_on(context, Verb::CreateQp)?;
        if init.qp_type != IBV_QPT_RC {
            return Rule::NotModelled.refuse(libc::EOPNOTSUPP, "QP types other than RC");
        }
        let (Some(send_cq), Some(recv_cq)) = (send_cq, recv_cq) else {
            return Rule::InvalidArgument.refuse(libc::EINVAL, "a QP needs both its CQs");
        };
        let same_device = [send_cq, recv_cq].iter().all(|&cq| self.cqs[cq].context == context)
            && srq.is_none_or(|srq| self.srqs[srq].context == context);
        require(same_device, "a QP's queues are on another device")?;
        let cap = init.cap;
        self.check_caps(&cap, srq.is_some())?;

        let receives = ReceiveQueue::new(cap.max_recv_wr, cap.max_recv_sge);
        let payload = (cap.max_inline_data as usize).max(cap.max_send_sge as usize * SEGMENT_BYTES);
        let slot = (SEND_HEADER_BYTES + payload).next_multiple_of(64);
        let bytes = slot * cap.max_send_wr as usize + receives.bytes();
        let locked_bytes = self.processes[process].lock_memory(bytes)?;

        let device = self.contexts[context].device;
        let number = self.devices[device].freed_qp_nums.pop().unwrap_or_else(|| {
            self.devices[device].next_qp_num += 1;
            self.devices[device].next_qp_num
        });
        let public = ibv_qp {
            context: self.contexts[context].handle.pointer(),
            qp_context: init.qp_context,
            pd: self.pds[pd].handle.pointer(),
            send_cq: init.send_cq,
            recv_cq: init.recv_cq,
            srq: init.srq,
            qp_num: number,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        let origin = self.origin(process);
        let key = self.qps.insert_with_key(|key| Qp {
            handle: Handle::new(public, origin, key),
            context,
            process,
            device,
            pd,
            send_cq,
            recv_cq,
            srq,
            number,
            cap,
            signal_all: init.sq_sig_all != 0,
            locked_bytes,
            state: IBV_QPS_RESET,
            known_state: IBV_QPS_RESET,
            attributes: Attributes::default(),
            sends: SendQueue::default(),
            receives,
            responder: Responder::default(),
            drain: Drain::default(),
            last_arrival: Duration::ZERO,
            unpolled: 0,
            windows: 0,
            async_events: Unacknowledged::default(),
            connection: None,
        });
        self.devices[device].qps.insert(number, key);
        self.pds[pd].children += 1;
        self.cqs[send_cq].users += 1;
        self.cqs[recv_cq].users += 1;
        if let Some(srq) = srq {
            self.srqs[srq].qps += 1;
            *self.cqs[recv_cq].srqs.entry(srq).or_default() += 1;
            self.check_cq_budget(recv_cq);
        }
        Ok(self.qps[key].handle.pointer())
    }

    pub fn destroy_qp(&mut self, key: QpKey) -> Outcome {
        if self.qps[key].windows > 0 {
            return Rule::TeardownOrder.refuse(libc::EBUSY, "a QP still has windows bound to it");
        }
        self.empty_qp(key);
        let qp = self.qps.remove(key).expect("a live handle has an object");
        self.check_acknowledged(qp.process, qp.async_events.count, "a QP");
        let device = &mut self.devices[qp.device];
        if !self.contexts[qp.context].dead {
            device.qps.remove(&qp.number);
        }
        if self.config.reuse_qp_numbers {
            device.freed_qp_nums.push(qp.number);
        }
        self.pds[qp.pd].children -= 1;
        self.cqs[qp.send_cq].users -= 1;
        self.cqs[qp.recv_cq].users -= 1;
        if let Some(srq) = qp.srq {
            self.srqs[srq].qps -= 1;
            let feeders = &mut self.cqs[qp.recv_cq].srqs;
            feeders.entry(srq).and_modify(|qps| *qps -= 1);
            feeders.retain(|_, qps| *qps > 0);
        }
        self.processes[qp.process].locked_bytes -= qp.locked_bytes;
        self.bury(qp.handle, ());
        Ok(())
    }

    /// Discards all that a QP holds, as destroying or resetting it does.
    pub(super) fn empty_qp(&mut self, key: QpKey) {
        let Qp { context, send_cq, recv_cq, .. } = self.qps[key];
        let unread = self.contexts[context].events.withdraw(Subject::Qp(key));
        if !self.contexts[context].dead {
            self.check_drained(key, unread.contains(&IBV_EVENT_QP_LAST_WQE_REACHED));
        }
        if std::mem::take(&mut self.qps[key].unpolled) > 0 {
            self.delete_completions(send_cq, key);
            self.delete_completions(recv_cq, key);
        }
        self.discard_sends(key);
        while let Some(receive) = self.take_unfinished_receive(key) {
            self.retire_receive(key, receive);
        }
        let qp = &mut self.qps[key];
        (qp.responder, qp.drain, qp.attributes) = Default::default();
    }

    fn check_drained(&mut self, key: QpKey, last_wqe_unread: bool) {
        let qp = &self.qps[key];
        let Qp { process, number, unpolled, .. } = *qp;
        let impatient = last_wqe_unread && self.agenda.now < qp.drain.failed_at + LAST_WQE_PATIENCE;
        let may_hold_shared_buffer = qp.srq.is_some() && qp.responder.invited;
        if may_hold_shared_buffer && (!qp.drain.flushed || impatient) {
            let step = if qp.state == IBV_QPS_ERR { "LAST_WQE_REACHED" } else { "the error state" };
            let detail = format!("QP {number:#x} on an SRQ was destroyed or reset before {step}");
            self.breach(process, Rule::TeardownOrder, detail);
        }
        if unpolled > 0 {
            let detail = format!("QP {number:#x} lost {unpolled} completions that were not polled");
            self.breach(process, Rule::DroppedCompletions, detail);
        }
    }

    /// Accounts for a request that was just posted to one of the QP's own queues.
    pub(super) fn count_posted(&mut self, key: QpKey, cq: CqKey) {
        self.cqs[cq].outstanding += 1;
        self.check_cq_budget(cq);
        if self.qps[key].state == IBV_QPS_ERR {
            self.schedule_flush(key);
        }
    }

    pub(super) fn raise_qp_event(&mut self, key: QpKey, event: ibv_event_type) {
        self.contexts[self.qps[key].context].raise(Subject::Qp(key), event);
    }

    pub fn fail_fatally(&mut self, key: QpKey) {
        if self.qps.get(key).is_some_and(|qp| !matches!(qp.state, IBV_QPS_ERR | IBV_QPS_RESET)) {
            self.raise_qp_event(key, IBV_EVENT_QP_FATAL);
            self.enter_error(key);
        }
    }

    pub(super) fn enter_error(&mut self, key: QpKey) {
        let qp = &mut self.qps[key];
        if std::mem::replace(&mut qp.state, IBV_QPS_ERR) != IBV_QPS_ERR {
            qp.drain.failed_at = self.agenda.now;
            self.agenda.cancel(qp.sends.timer.take());
            self.schedule_flush(key);
        }
    }

    fn schedule_flush(&mut self, key: QpKey) {
        if !std::mem::replace(&mut self.qps[key].drain.flush_scheduled, true) {
            self.after_adapter_delay(key, Work::Flush(key));
        }
    }

    pub(super) fn after_adapter_delay(&mut self, key: QpKey, work: Work) {
        if self.qps[key].is_loopback() {
            self.agenda.at_once(work);
        } else {
            self.agenda.after(self.dice.delay(&self.network.adapter_delay), work);
        }
    }

    pub fn flush(&mut self, key: QpKey) {
        let Some(qp) = self.qps.get_mut(key) else { return };
        if !std::mem::take(&mut qp.drain.flush_scheduled) || self.contexts[qp.context].dead {
            return;
        }
        let first = !std::mem::replace(&mut qp.drain.flushed, true);
        let announce = first && qp.srq.is_some() && self.config.last_wqe_reached;
        while let Some(receive) = self.take_unfinished_receive(key) {
            self.fail_receive(key, receive, IBV_WC_WR_FLUSH_ERR);
        }
        while self.qps[key].sends.oldest_unfinished().is_some() {
            self.finish_send(key, IBV_WC_WR_FLUSH_ERR);
        }
        if announce {
            self.raise_qp_event(key, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }
}
