//! The send queue: slots, from the post to the poll that frees them.

use std::collections::VecDeque;

use verbline_ib_sys::*;

use super::{
    Qp,
    cq::{Completion, OnPoll, failed_wc},
    memory::Role,
    request::{Payload, Request, copy_inline, header_of, local_of},
    requester::Progress,
    wire::{Header, Operation},
};
use crate::{
    Rule, Verb,
    breach::{Outcome, require},
    world::*,
};

#[derive(Default)]
pub(crate) struct SendQueue {
    /// The requests that hold a slot. The first `finished` of them only wait for a poll.
    pub requests: VecDeque<Request>,
    pub(super) finished: usize,
    retired: u64,
    pub(super) progress: Progress,
    pub timer: Option<Timer>,
    doorbell_scheduled: bool,
}

impl SendQueue {
    pub(super) fn oldest_unfinished(&self) -> Option<&Request> {
        self.requests.get(self.finished)
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = &Request> {
        self.requests.range(self.finished..)
    }
}

impl World {
    fn check_send(&self, qp: &Qp, header: &Header, segments: usize, inline: bool) -> Outcome {
        let Qp { number, cap, attributes, .. } = *qp;
        let is_read = header.operation.is_read();
        if !matches!(qp.known_state, IBV_QPS_RTS | IBV_QPS_ERR) && qp.state != IBV_QPS_ERR {
            return Rule::QpState.refuse(libc::EINVAL, "a send was posted before RTS");
        }
        if qp.sends.requests.len() == cap.max_send_wr as usize {
            let detail = format!(
                "all {} send slots of QP {number:#x} are taken; {} wait for a polled completion",
                cap.max_send_wr, qp.sends.finished
            );
            return Rule::QueueFull.refuse(libc::ENOMEM, detail);
        }
        require(segments <= cap.max_send_sge as usize, "a send with too many gather entries")?;
        if inline && is_read {
            return Rule::Inline.refuse(libc::EINVAL, "a read or an atomic cannot be inline");
        }
        if inline && header.len > cap.max_inline_data as usize {
            let detail = format!("{} bytes inline, over {}", header.len, cap.max_inline_data);
            return Rule::Inline.refuse(libc::ENOMEM, detail);
        }
        if is_read && qp.state == IBV_QPS_RTS {
            let device = self.devices.get(device_of(attributes.peer_lid));
            let peer = device.and_then(|device| device.qps.get(&attributes.peer_qp));
            let peer = peer.map(|&peer| &self.qps[peer]).filter(|peer| peer.responder.started);
            let served = peer.map_or(super::MAX_READS, |peer| peer.attributes.reads_served);
            if !(1..=served).contains(&attributes.reads_issued) {
                let detail = format!("a depth of {}, against {served}", attributes.reads_issued);
                return Rule::ReadDepth.refuse(libc::EINVAL, detail);
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `wr` is as `ibv_post_send` requires, and `list` is its gather list.
    pub unsafe fn post_send(&mut self, key: QpKey, wr: &ibv_send_wr, list: &[ibv_sge]) -> Outcome {
        let Qp { process, pd, send_cq, signal_all, attributes, .. } = self.qps[key];
        self.inject_failure(process, Verb::PostSend)?;
        let len = list.iter().map(|it| it.length as usize).sum();
        // SAFETY: the caller vouches for the request.
        let (header, local) = unsafe { (header_of(wr, len, &self.config)?, local_of(wr, key)?) };
        let inline = wr.send_flags & IBV_SEND_INLINE != 0;
        self.check_send(&self.qps[key], &header, list.len(), inline)?;
        // A QP that failed before RTR has no MTU, and sends nothing.
        let packets = if local.is_some() { 0 } else { len.div_ceil(attributes.mtu.max(1)).max(1) };
        let payload = match local {
            Some(local) => Payload::Local(local),
            // SAFETY: the caller vouches for the request.
            None if inline => Payload::Inline(unsafe { copy_inline(list) }),
            None if header.operation.is_read() => {
                Payload::Lent(self.borrow(pd, Role::ReadTarget, list))
            }
            None => Payload::Lent(self.borrow(pd, Role::Source, list)),
        };
        let sends = &mut self.qps[key].sends;
        let first = sends.progress.posted;
        sends.progress.posted += packets as u64;
        sends.requests.push_back(Request {
            wr_id: wr.wr_id,
            signalled: signal_all || wr.send_flags & IBV_SEND_SIGNALED != 0,
            fenced: wr.send_flags & IBV_SEND_FENCE != 0,
            header,
            payload,
            packets: first..sends.progress.posted,
        });
        if !std::mem::replace(&mut sends.doorbell_scheduled, true) {
            self.after_adapter_delay(key, Work::Doorbell(key));
        }
        self.counters.send_requests += 1;
        self.counters.one_sided_requests += u64::from(!matches!(header.operation, Operation::Send));
        self.count_posted(key, send_cq);
        Ok(())
    }

    pub fn doorbell_rang(&mut self, key: QpKey) {
        if let Some(qp) = self.qps.get_mut(key) {
            qp.sends.doorbell_scheduled = false;
            self.transmit(key);
        }
    }

    /// Ends the oldest unfinished request. A failed one completes even if it is not signalled.
    pub(super) fn finish_send(&mut self, key: QpKey, status: ibv_wc_status) {
        let Qp { send_cq, number: qp_num, ref mut sends, .. } = self.qps[key];
        let Request { wr_id, signalled, .. } = sends.requests[sends.finished];
        let (opcode, byte_len) = sends.requests[sends.finished].outcome();
        sends.finished += 1;
        let on_poll = OnPoll::Sends(sends.retired + sends.finished as u64);
        let wc = match status {
            IBV_WC_SUCCESS if !signalled => return,
            IBV_WC_SUCCESS => ibv_wc { wr_id, qp_num, opcode, byte_len, ..Default::default() },
            _ => failed_wc(wr_id, qp_num, status, false),
        };
        self.complete(send_cq, Completion { qp: key, wc, solicited: false, on_poll });
    }

    /// Frees slots until `total` have been freed in all.
    pub(super) fn retire_sends(&mut self, key: QpKey, total: u64) {
        while self.qps[key].sends.retired < total {
            let Qp { send_cq, ref mut sends, .. } = self.qps[key];
            let request = sends.requests.pop_front().expect("a completion follows its request");
            sends.retired += 1;
            sends.finished -= 1;
            self.cqs[send_cq].outstanding -= 1;
            if let Payload::Lent(loan) = request.payload {
                self.check_untouched(&loan, request.wr_id);
                self.give_back(loan);
            }
        }
    }

    pub(super) fn discard_sends(&mut self, key: QpKey) {
        let sends = std::mem::take(&mut self.qps[key].sends);
        self.agenda.cancel(sends.timer);
        self.cqs[self.qps[key].send_cq].outstanding -= sends.requests.len();
        for request in sends.requests {
            if let Payload::Lent(loan) = request.payload {
                self.give_back(loan);
            }
        }
    }
}
