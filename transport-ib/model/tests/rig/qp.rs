//! A queue pair and its requests. Its node destroys it, and tests use it only until then.

use std::{ffi::c_int, ptr};

use verbline_ib_sys::*;

use super::{Id, status_of};

/// How both QPs of a connection are made.
#[derive(Clone, Copy)]
pub struct Terms {
    pub send_depth: u32,
    pub inline: u32,
    /// Zero takes the node's SRQ.
    pub receive_depth: u32,
    pub access: ibv_access_flags,
    pub reads: u8,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub rnr_timer: u8,
    /// The state of the server's QP when it accepts.
    pub accept_in: ibv_qp_state,
}

impl Terms {
    pub const USUAL: Self = Self {
        send_depth: 16,
        inline: 64,
        receive_depth: 0,
        access: IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        reads: 4,
        timeout: 14,
        retries: 6,
        rnr_retries: 7,
        rnr_timer: 12,
        accept_in: IBV_QPS_RTS,
    };

    pub fn param(self, qp: Qp) -> rdma_conn_param {
        rdma_conn_param {
            responder_resources: self.reads,
            initiator_depth: self.reads,
            retry_count: self.retries,
            rnr_retry_count: self.rnr_retries,
            srq: (self.receive_depth == 0).into(),
            qp_num: qp.number(),
            ..Default::default()
        }
    }
}

/// A send request, signalled unless changed.
#[derive(Clone)]
pub struct Wr {
    pub raw: ibv_send_wr,
    pub list: Vec<ibv_sge>,
}

impl Wr {
    pub fn send(wr_id: u64, local: ibv_sge) -> Self {
        let send_flags = IBV_SEND_SIGNALED;
        let raw = ibv_send_wr { wr_id, opcode: IBV_WR_SEND, send_flags, ..Default::default() };
        Self { raw, list: if local.length == 0 { vec![] } else { vec![local] } }
    }

    pub fn rdma(wr_id: u64, opcode: ibv_wr_opcode, local: ibv_sge, remote: (u64, u32)) -> Self {
        let mut wr = Self::send(wr_id, local);
        wr.raw.opcode = opcode;
        (wr.raw.wr.rdma.remote_addr, wr.raw.wr.rdma.rkey) = remote;
        wr
    }

    /// Compares and swaps if there is a `swap`, and else adds.
    pub fn atomic(result: ibv_sge, remote: (u64, u32), operand: u64, swap: Option<u64>) -> Self {
        let mut wr = Self::send(0, result);
        wr.raw.opcode = swap.map_or(IBV_WR_ATOMIC_FETCH_AND_ADD, |_| IBV_WR_ATOMIC_CMP_AND_SWP);
        let any = &mut wr.raw.wr;
        (any.atomic.remote_addr, any.atomic.rkey) = remote;
        (any.atomic.compare_add, any.atomic.swap) = (operand, swap.unwrap_or(0));
        wr
    }

    pub fn flags(mut self, flags: u32) -> Self {
        self.raw.send_flags = flags;
        self
    }

    pub fn immediate(mut self, value: u32) -> Self {
        // Each opcode is followed by its twin with immediate data.
        self.raw.opcode += 1;
        self.raw.__bindgen_anon_1.imm_data = value;
        self
    }
}

#[derive(Clone, Copy)]
pub struct Qp {
    pub api: &'static Api,
    pub raw: *mut ibv_qp,
}

impl Qp {
    pub fn number(self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.raw).qp_num }
    }

    pub fn modify(self, mut attr: ibv_qp_attr, mask: u32) -> Result<(), c_int> {
        // SAFETY: the QP is live.
        status_of(unsafe { (self.api.ibv_modify_qp)(self.raw, &mut attr, mask as c_int) })
    }

    pub fn enter(self, qp_state: ibv_qp_state) -> Result<(), c_int> {
        self.modify(ibv_qp_attr { qp_state, ..Default::default() }, IBV_QP_STATE)
    }

    /// Moves to a state with rdma_cm's attributes, except where the terms differ.
    pub fn prepare(self, id: Id, state: ibv_qp_state, terms: Terms) {
        let (mut attr, mask) = id.qp_attr(state).unwrap();
        attr.qp_access_flags = terms.access;
        (attr.timeout, attr.min_rnr_timer) = (terms.timeout, terms.rnr_timer);
        self.modify(attr, mask).unwrap();
    }

    /// Posts one chain. The error has the index of the request that `bad_wr` names.
    pub fn post(self, requests: &[Wr]) -> Result<(), (Option<usize>, c_int)> {
        let mut chain: Vec<ibv_send_wr> = requests.iter().map(|wr| wr.raw).collect();
        let (first, mut bad) = (chain.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the QP is live, and the chain outlives the call.
        unsafe {
            for (index, wr) in requests.iter().enumerate() {
                let link = &mut *first.add(index);
                (link.sg_list, link.num_sge) = (wr.list.as_ptr().cast_mut(), wr.list.len() as _);
                if index + 1 < requests.len() {
                    link.next = first.add(index + 1);
                }
            }
            let post = (*(*self.raw).context).ops.post_send.unwrap();
            let result = status_of(post(self.raw, first, &mut bad));
            result.map_err(|errno| {
                ((0..requests.len()).find(|&index| first.add(index) == bad), errno)
            })
        }
    }

    pub fn receive(self, wr_id: u64, mut buffer: ibv_sge) -> Result<(), c_int> {
        let mut wr = ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &mut buffer, num_sge: 1 };
        // SAFETY: the QP is live, and the request outlives the call.
        status_of(unsafe {
            (*(*self.raw).context).ops.post_recv.unwrap()(self.raw, &mut wr, &mut ptr::null_mut())
        })
    }
}
