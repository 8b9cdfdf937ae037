//! The send queue: slots, from the post to the poll that frees them.

use std::collections::VecDeque;

use verbline_ib_sys::*;

use super::{
    Qp,
    context::MAX_MESSAGE,
    cq::{Completion, OnPoll, failed_wc},
    memory::{Loan, Role},
    requester::Progress,
    wire::{Header, Operation},
};
use crate::{
    Rule, Verb,
    breach::{Outcome, require},
    world::*,
};

pub(super) enum Payload {
    Inline(Vec<u8>),
    Lent(Loan),
}

pub(crate) struct Request {
    wr_id: u64,
    signalled: bool,
    pub(super) fenced: bool,
    pub(super) header: Header,
    pub(super) payload: Payload,
    /// Its packets, counting all that the QP has been given to send.
    pub(super) packets: std::ops::Range<u64>,
}

impl Request {
    pub(super) fn is_read(&self) -> bool {
        matches!(self.header.operation, Operation::Read(_))
    }
}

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
}

/// # Safety
///
/// The fields of the unions that the opcode names are initialised.
unsafe fn header_of(wr: &ibv_send_wr, len: usize) -> Outcome<Header> {
    require(len <= MAX_MESSAGE, "a message is longer than max_msg_sz")?;
    // SAFETY: called only for the opcodes that use this field.
    let remote = || unsafe {
        ibv_sge { addr: wr.wr.rdma.remote_addr, length: len as u32, lkey: wr.wr.rdma.rkey }
    };
    let operation = match wr.opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => Operation::Send,
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => Operation::Write(remote()),
        IBV_WR_RDMA_READ => Operation::Read(remote()),
        other => return Rule::NotModelled.refuse(libc::EINVAL, format!("send opcode {other}")),
    };
    let immediate = match wr.opcode {
        // SAFETY: these opcodes use this field.
        IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => unsafe {
            Some(wr.__bindgen_anon_1.imm_data)
        },
        _ => None,
    };
    Ok(Header { operation, len, immediate, solicited: wr.send_flags & IBV_SEND_SOLICITED != 0 })
}

/// # Safety
///
/// The entries point to readable memory, which need not be registered.
unsafe fn copy_inline(list: &[ibv_sge]) -> Vec<u8> {
    let mut data = Vec::new();
    for segment in list.iter().filter(|segment| segment.length > 0) {
        let start = std::ptr::with_exposed_provenance(segment.addr as usize);
        // SAFETY: the caller vouches for the memory.
        data.extend_from_slice(unsafe { std::slice::from_raw_parts(start, segment.length as _) });
    }
    data
}

impl World {
    fn check_send(&self, qp: &Qp, header: &Header, segments: usize, inline: bool) -> Outcome {
        let Qp { number, cap, attributes, .. } = *qp;
        let is_read = matches!(header.operation, Operation::Read(_));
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
            return Rule::Inline.refuse(libc::EINVAL, "a read cannot be inline");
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
        // SAFETY: the caller vouches for the request.
        let header = unsafe { header_of(wr, list.iter().map(|it| it.length as usize).sum()) }?;
        let inline = wr.send_flags & IBV_SEND_INLINE != 0;
        self.check_send(&self.qps[key], &header, list.len(), inline)?;
        let payload = match header.operation {
            // SAFETY: the caller vouches for the request.
            _ if inline => Payload::Inline(unsafe { copy_inline(list) }),
            Operation::Read(_) => Payload::Lent(self.borrow(pd, Role::ReadTarget, list)),
            _ => Payload::Lent(self.borrow(pd, Role::Source, list)),
        };
        let sends = &mut self.qps[key].sends;
        let first = sends.progress.posted;
        // A QP that failed before RTR has no MTU, and sends nothing.
        sends.progress.posted += header.len.div_ceil(attributes.mtu.max(1)).max(1) as u64;
        sends.requests.push_back(Request {
            wr_id: wr.wr_id,
            signalled: signal_all || wr.send_flags & IBV_SEND_SIGNALED != 0,
            fenced: wr.send_flags & IBV_SEND_FENCE != 0,
            header,
            payload,
            packets: first..sends.progress.posted,
        });
        if !std::mem::replace(&mut sends.doorbell_scheduled, true) {
            self.agenda.after(self.dice.delay(&self.network.adapter_delay), Work::Doorbell(key));
        }
        self.counters.send_requests += 1;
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
        let Request { wr_id, signalled, header, .. } = sends.requests[sends.finished];
        sends.finished += 1;
        let on_poll = OnPoll::Sends(sends.retired + sends.finished as u64);
        let (opcode, byte_len) = match header.operation {
            Operation::Send => (IBV_WC_SEND, 0),
            Operation::Write(_) => (IBV_WC_RDMA_WRITE, 0),
            Operation::Read(_) => (IBV_WC_RDMA_READ, header.len as u32),
        };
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
