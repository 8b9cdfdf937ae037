//! The receiving half of a reliable connection.

use std::collections::VecDeque;

use verbline_ib_sys::*;

use super::{
    MAX_READS, PSN_MASK, Qp,
    cq::{Completion, OnPoll, failed_wc},
    memory::Span,
    receive::Receive,
    wire::{Answer, Body, Change, Fragment, Operation},
};
use crate::{Rule, world::*};

#[derive(Default)]
pub(crate) struct Responder {
    /// The QP has been ready to receive.
    pub started: bool,
    /// The peer has been told that it may send, or has sent.
    pub invited: bool,
    heard: bool,
    expected_psn: u32,
    /// The requester was told to go back. Until it does, its packets get no answer.
    gap_reported: bool,
    /// The receive that a message is filling, and the bytes so far.
    filling: Option<(Receive, Vec<u8>)>,
    /// The latest atomics by PSN, each with its result. A repeated one is not applied again.
    atomics: VecDeque<(u32, [u8; 8])>,
}

impl Responder {
    pub fn start(&mut self, psn: u32) {
        (self.started, self.expected_psn) = (true, psn & PSN_MASK);
    }
}

/// The answer to a packet that was executed, or else to one that was not.
type Verdict<T = Answer> = Result<T, Answer>;

impl World {
    pub(super) fn request_arrived(&mut self, key: QpKey, psn: u32, fragment: Fragment) {
        let qp = &mut self.qps[key];
        let expected = qp.responder.expected_psn;
        qp.responder.invited = true;
        if !std::mem::replace(&mut qp.responder.heard, true) && qp.state == IBV_QPS_RTR {
            self.raise_qp_event(key, IBV_EVENT_COMM_EST);
        }
        let ahead = psn.wrapping_sub(expected) & PSN_MASK;
        let (psn, answer) = if ahead == 0 {
            let verdict = self.execute(key, fragment);
            let responder = &mut self.qps[key].responder;
            responder.gap_reported = verdict.is_err();
            responder.expected_psn = (expected + u32::from(verdict.is_ok())) & PSN_MASK;
            (psn, verdict.unwrap_or_else(|refusal| refusal))
        } else if ahead <= PSN_MASK / 2 {
            if std::mem::replace(&mut self.qps[key].responder.gap_reported, true) {
                return;
            }
            (expected, Answer::Gap)
        } else if let Operation::Read(_) = fragment.header.operation {
            // A repeated read sees the memory as it is now.
            (psn, self.execute(key, fragment).unwrap_or_else(|refusal| refusal))
        } else if let Some((_, result)) =
            self.qps[key].responder.atomics.iter().find(|it| it.0 == psn)
            && fragment.header.operation.is_read()
        {
            (psn, Answer::ReadData(result.to_vec()))
        } else {
            (expected.wrapping_sub(1), Answer::Ack)
        };
        self.send_packet(key, psn, Body::Answer(answer));
    }

    fn execute(&mut self, key: QpKey, fragment: Fragment) -> Verdict {
        let Fragment { header, offset, len, data } = fragment;
        let last = offset + len == header.len;
        if len > self.qps[key].attributes.mtu {
            return Err(self.refuse(key, IBV_WC_REM_INV_REQ_ERR));
        }
        let (receive, received, opcode) = match header.operation {
            Operation::Read(remote) => {
                let mut data = Vec::new();
                let span = self.authorise(key, remote, IBV_ACCESS_REMOTE_READ)?;
                span.part(offset, len).read_into(&mut data);
                return Ok(Answer::ReadData(data));
            }
            Operation::Atomic(remote, change) => return self.apply(key, remote, change),
            Operation::Write(remote) => {
                let span = self.authorise(key, remote, IBV_ACCESS_REMOTE_WRITE)?;
                let notifies = last && header.immediate.is_some();
                let receive = notifies.then(|| self.take_receive(key)).transpose()?;
                span.part(offset, len).write(&data);
                let Some(receive) = receive else { return Ok(Answer::Ack) };
                (receive, Vec::new(), IBV_WC_RECV_RDMA_WITH_IMM)
            }
            Operation::Send => {
                let (receive, received) = self.fill_receive(key, data)?;
                if !last {
                    self.qps[key].responder.filling = Some((receive, received));
                    return Ok(Answer::Ack);
                }
                (receive, received, IBV_WC_RECV)
            }
        };
        let Qp { number, attributes, recv_cq, .. } = self.qps[key];
        let wc = ibv_wc {
            wr_id: receive.wr_id,
            opcode,
            byte_len: header.len as u32,
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: header.immediate.unwrap_or(0) },
            wc_flags: header.immediate.map_or(0, |_| IBV_WC_WITH_IMM),
            qp_num: number,
            slid: attributes.peer_lid,
            ..Default::default()
        };
        let on_poll = OnPoll::Receive(receive, received);
        self.complete(recv_cq, Completion { qp: key, wc, solicited: header.solicited, on_poll });
        Ok(Answer::Ack)
    }

    fn apply(&mut self, key: QpKey, remote: ibv_sge, change: Change) -> Verdict {
        let word = self.authorise(key, remote, IBV_ACCESS_REMOTE_ATOMIC)?;
        if !remote.addr.is_multiple_of(8) {
            return Err(self.refuse(key, IBV_WC_REM_INV_REQ_ERR));
        }
        let old = word.change(change);
        let result = if self.config.reversed_atomic_results { old.swap_bytes() } else { old };
        let Responder { atomics, expected_psn, .. } = &mut self.qps[key].responder;
        atomics.truncate(usize::from(MAX_READS) - 1);
        atomics.push_front((*expected_psn, result.to_ne_bytes()));
        Ok(Answer::ReadData(result.to_ne_bytes().to_vec()))
    }

    /// Fails both ends over a request that no receive can report.
    fn refuse(&mut self, key: QpKey, status: ibv_wc_status) -> Answer {
        let denied = status == IBV_WC_REM_ACCESS_ERR;
        let event = if denied { IBV_EVENT_QP_ACCESS_ERR } else { IBV_EVENT_QP_REQ_ERR };
        self.raise_qp_event(key, event);
        self.enter_error(key);
        Answer::Refused(status)
    }

    fn authorise(&mut self, key: QpKey, remote: ibv_sge, access: u32) -> Verdict<Span> {
        if self.qps[key].attributes.access & access == 0 {
            return Err(self.refuse(key, IBV_WC_REM_INV_REQ_ERR));
        }
        self.remote_span(key, remote, access).ok_or_else(|| self.refuse(key, IBV_WC_REM_ACCESS_ERR))
    }

    fn take_receive(&mut self, key: QpKey) -> Verdict<Receive> {
        if let Some(receive) = self.receives_of(key).posted.pop_front() {
            return Ok(receive);
        }
        self.counters.rnr_naks += 1;
        let Qp { process, number, attributes, .. } = self.qps[key];
        if self.config.forbid_rnr {
            let detail = format!("a message for QP {number:#x} found no receive posted");
            self.breach(process, Rule::ReceiverNotReady, detail);
        }
        if attributes.rnr_timer == 0 {
            let detail = format!("QP {number:#x} was not ready, and its RNR timer has code 0");
            self.breach(process, Rule::RnrTimer, detail);
        }
        Err(Answer::NotReady(attributes.rnr_timer))
    }

    /// Adds a packet to the message that is arriving, taking a receive if it is the first.
    fn fill_receive(&mut self, key: QpKey, data: Vec<u8>) -> Verdict<(Receive, Vec<u8>)> {
        let (receive, received) = match self.qps[key].responder.filling.take() {
            Some((receive, mut received)) => {
                received.extend(data);
                (receive, received)
            }
            None => (self.take_receive(key)?, data),
        };
        let (local, remote) = if received.len() > receive.loan.len {
            (IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR)
        } else if !self.is_accessible(&receive.loan) {
            (IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR)
        } else {
            return Ok((receive, received));
        };
        self.enter_error(key);
        self.fail_receive(key, receive, local);
        Err(Answer::Refused(remote))
    }

    pub(super) fn fail_receive(&mut self, key: QpKey, receive: Receive, status: ibv_wc_status) {
        let Qp { number, recv_cq, .. } = self.qps[key];
        let wc = failed_wc(receive.wr_id, number, status, true);
        let on_poll = OnPoll::Receive(receive, Vec::new());
        self.complete(recv_cq, Completion { qp: key, wc, solicited: false, on_poll });
    }

    /// The next receive that ends with the QP. An SRQ keeps those that the QP has not taken.
    pub(super) fn take_unfinished_receive(&mut self, key: QpKey) -> Option<Receive> {
        let qp = &mut self.qps[key];
        let filling = qp.responder.filling.take().map(|(receive, _)| receive);
        filling.or_else(|| qp.receives.posted.pop_front())
    }
}
