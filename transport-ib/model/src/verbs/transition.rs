//! The state machine of an RC queue pair.

use verbline_ib_sys::*;

use super::{MAX_READS, PORT, PSN_MASK};
use crate::{
    Rule, Verb,
    breach::{Outcome, fail, require},
    world::*,
};

pub(crate) const TO_INIT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
pub(crate) const TO_RTR: u32 = IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
pub(crate) const TO_RTS: u32 =
    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;

#[derive(Clone, Copy, Default)]
pub(super) struct Attributes {
    pub access: ibv_access_flags,
    pub peer_lid: u16,
    pub peer_qp: u32,
    pub mtu: usize,
    pub first_psn: u32,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub rnr_timer: u8,
    pub reads_issued: u8,
    pub reads_served: u8,
}

/// The attributes that a transition requires, and those that it allows besides.
fn attribute_masks(from: ibv_qp_state, to: ibv_qp_state) -> Option<(u32, u32)> {
    const WHILE_SENDING: u32 = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_ERR) => None,
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => Some((0, 0)),
        (IBV_QPS_RESET, IBV_QPS_INIT) => Some((TO_INIT, 0)),
        (IBV_QPS_INIT, IBV_QPS_INIT) => Some((0, TO_INIT)),
        (IBV_QPS_INIT, IBV_QPS_RTR) => Some((TO_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX)),
        (IBV_QPS_RTR, IBV_QPS_RTS) => Some((TO_RTS, WHILE_SENDING)),
        (IBV_QPS_RTS, IBV_QPS_RTS) => Some((0, WHILE_SENDING)),
        _ => None,
    }
}

fn check_transition(from: ibv_qp_state, to: ibv_qp_state, mask: u32) -> Outcome {
    if to == IBV_QPS_SQD || mask & (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE) != 0 {
        return Rule::NotModelled.refuse(libc::EINVAL, "the SQD state and alternate paths");
    }
    let Some((required, allowed)) = attribute_masks(from, to) else {
        return Rule::QpState.refuse(libc::EINVAL, format!("no way from state {from} to {to}"));
    };
    let (missing, extra) = (required & !mask, mask & !(required | allowed | IBV_QP_STATE));
    if missing | extra != 0 {
        let detail = format!("state {from} to {to}: {missing:#x} missing, {extra:#x} not allowed");
        return Rule::QpState.refuse(libc::EINVAL, detail);
    }
    Ok(())
}

impl Attributes {
    fn updated(mut self, attr: &ibv_qp_attr, mask: u32) -> Outcome<Self> {
        let has = |attribute| mask & attribute != 0;
        require(!has(IBV_QP_PORT) || attr.port_num == PORT, "the device has only port 1")?;
        require(!has(IBV_QP_PKEY_INDEX) || attr.pkey_index == 0, "the port has one P_Key")?;
        if has(IBV_QP_AV) {
            require(attr.ah_attr.port_num == PORT, "the address is not on the QP's port")?;
            require((IBV_MTU_256..=IBV_MTU_4096).contains(&attr.path_mtu), "no such MTU")?;
            (self.peer_lid, self.peer_qp) = (attr.ah_attr.dlid, attr.dest_qp_num);
            self.mtu = 128 << attr.path_mtu;
        }
        if has(IBV_QP_ACCESS_FLAGS) {
            self.access = attr.qp_access_flags;
        }
        if has(IBV_QP_SQ_PSN) {
            self.first_psn = attr.sq_psn & PSN_MASK;
        }
        for (attribute, field, value, max) in [
            (IBV_QP_TIMEOUT, &mut self.timeout, attr.timeout, 31),
            (IBV_QP_RETRY_CNT, &mut self.retries, attr.retry_cnt, 7),
            (IBV_QP_RNR_RETRY, &mut self.rnr_retries, attr.rnr_retry, 7),
            (IBV_QP_MIN_RNR_TIMER, &mut self.rnr_timer, attr.min_rnr_timer, 31),
            (IBV_QP_MAX_QP_RD_ATOMIC, &mut self.reads_issued, attr.max_rd_atomic, MAX_READS),
            (IBV_QP_MAX_DEST_RD_ATOMIC, &mut self.reads_served, attr.max_dest_rd_atomic, MAX_READS),
        ] {
            if has(attribute) && value > max {
                let detail =
                    format!("attribute {attribute:#x} is {value}, over its limit of {max}");
                return Rule::InvalidArgument.refuse(libc::EINVAL, detail);
            } else if has(attribute) {
                *field = value;
            }
        }
        Ok(self)
    }
}

impl World {
    /// Returns the new state.
    pub fn modify_qp(&mut self, key: QpKey, attr: &ibv_qp_attr, mask: u32) -> Outcome<u32> {
        let super::Qp { context, process, state, known_state, attributes, .. } = self.qps[key];
        let to = if mask & IBV_QP_STATE != 0 { attr.qp_state } else { known_state };
        if self.contexts[context].dead {
            return fail(libc::EIO);
        }
        check_transition(known_state, to, mask)?;
        let attributes = attributes.updated(attr, mask)?;
        match to {
            IBV_QPS_ERR => self.enter_error(key),
            IBV_QPS_RESET => self.empty_qp(key),
            // The adapter failed the QP first, which the user may not have heard yet.
            _ if state == IBV_QPS_ERR => return fail(libc::EINVAL),
            _ => {
                self.attempt(process, Verb::ModifyQp)?;
                let qp = &mut self.qps[key];
                qp.attributes = attributes;
                if to == IBV_QPS_RTR {
                    qp.responder.start(attr.rq_psn);
                }
            }
        }
        (self.qps[key].state, self.qps[key].known_state) = (to, to);
        Ok(to)
    }
}
