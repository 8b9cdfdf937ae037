//! A request on a send queue, and how it is read from its C struct.

use std::ops::Range;

use verbline_ib_sys::*;

use super::{
    memory::Loan,
    window::{Binding, Local, MAX_WINDOW},
    wire::{Change, Header, Operation},
};
use crate::{
    Config, Rule,
    breach::{Outcome, require},
    handle::tag_of,
    world::*,
};

pub(super) enum Payload {
    Inline(Vec<u8>),
    Lent(Loan),
    Local(Local),
}

pub(crate) struct Request {
    pub(super) wr_id: u64,
    pub(super) signalled: bool,
    pub(super) fenced: bool,
    pub(super) header: Header,
    pub(super) payload: Payload,
    /// Its packets, counting all that the QP has been given to send.
    pub(super) packets: Range<u64>,
}

impl Request {
    pub(super) fn is_read(&self) -> bool {
        self.header.operation.is_read()
    }

    pub(super) fn is_local(&self) -> bool {
        matches!(self.payload, Payload::Local(_))
    }

    /// The opcode and the length that its completion has.
    pub(super) fn outcome(&self) -> (ibv_wc_opcode, u32) {
        match (&self.payload, self.header.operation) {
            (Payload::Local(Local::Bind { .. }), _) => (IBV_WC_BIND_MW, 0),
            (Payload::Local(Local::Invalidate { .. }), _) => (IBV_WC_LOCAL_INV, 0),
            (_, Operation::Send) => (IBV_WC_SEND, 0),
            (_, Operation::Write(_)) => (IBV_WC_RDMA_WRITE, 0),
            (_, Operation::Read(remote)) => (IBV_WC_RDMA_READ, remote.length),
            (_, Operation::Atomic(_, Change::Add(_))) => (IBV_WC_FETCH_ADD, 8),
            (_, Operation::Atomic(..)) => (IBV_WC_COMP_SWAP, 8),
        }
    }
}

/// A local request reads as an empty send.
///
/// # Safety
///
/// The fields of the unions that the opcode names are initialised.
pub(super) unsafe fn header_of(wr: &ibv_send_wr, len: usize, config: &Config) -> Outcome<Header> {
    require(len <= config.max_message as usize, "a message is longer than max_msg_sz")?;
    let range = |addr, lkey| ibv_sge { addr, length: len as u32, lkey };
    // SAFETY: called only for the opcodes that use this field.
    let remote = || unsafe { range(wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) };
    let operation = match wr.opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_BIND_MW | IBV_WR_LOCAL_INV => Operation::Send,
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => Operation::Write(remote()),
        IBV_WR_RDMA_READ => Operation::Read(remote()),
        IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP => {
            require(config.atomics, "the device has no atomics")?;
            require(len == 8, "the result of an atomic has 8 bytes")?;
            // SAFETY: these opcodes use this field.
            let atomic = unsafe { wr.wr.atomic };
            let change = match wr.opcode {
                IBV_WR_ATOMIC_FETCH_AND_ADD => Change::Add(atomic.compare_add),
                _ => Change::Swap { expected: atomic.compare_add, new: atomic.swap },
            };
            Operation::Atomic(range(atomic.remote_addr, atomic.rkey), change)
        }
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
/// As for [`header_of`], and the model made the window and the region of a bind.
pub(super) unsafe fn local_of(wr: &ibv_send_wr, qp: QpKey) -> Outcome<Option<Local>> {
    // SAFETY: each opcode uses the field that is read for it, and the caller vouches for the rest.
    unsafe {
        Ok(match wr.opcode {
            IBV_WR_LOCAL_INV => {
                Some(Local::Invalidate { rkey: wr.__bindgen_anon_1.invalidate_rkey })
            }
            IBV_WR_BIND_MW => {
                let bind = wr.__bindgen_anon_2.bind_mw;
                let ibv_mw_bind_info { mr, addr, length, mw_access_flags: access } = bind.bind_info;
                tag_of(bind.mw).key()?;
                require((1..=MAX_WINDOW).contains(&length), "a window is empty or over 2 GiB")?;
                if access & IBV_ACCESS_ZERO_BASED != 0 {
                    return Rule::NotModelled.refuse(libc::EINVAL, "zero-based windows");
                }
                let bytes = addr as usize..addr.saturating_add(length) as usize;
                let binding = Binding { qp, region: tag_of(mr).key()?, bytes, access };
                // The providers name the window by this field, which its user must keep current.
                Some(Local::Bind { old_rkey: (*bind.mw).rkey, new_rkey: bind.rkey, binding })
            }
            _ => None,
        })
    }
}

/// # Safety
///
/// The entries point to readable memory, which need not be registered.
pub(super) unsafe fn copy_inline(list: &[ibv_sge]) -> Vec<u8> {
    let mut data = Vec::new();
    for segment in list.iter().filter(|segment| segment.length > 0) {
        let start = std::ptr::with_exposed_provenance(segment.addr as usize);
        // SAFETY: the caller vouches for the memory.
        data.extend_from_slice(unsafe { std::slice::from_raw_parts(start, segment.length as _) });
    }
    data
}
