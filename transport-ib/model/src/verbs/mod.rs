//! The adapter: verbs objects, and the reliable-connection protocol between QPs.

mod context;
mod cq;
mod memory;
mod qp;
mod receive;
mod request;
mod requester;
mod responder;
mod send;
mod transition;
mod window;
mod wire;

pub(crate) use context::{Context, MAX_READS, MAX_SEGMENTS, PORT, Pd, Subject, gid_of};
pub(crate) use cq::{Channel, Cq};
pub(crate) use memory::{POISON, Region};
pub(crate) use qp::{Qp, QpLinks};
pub(crate) use receive::{ReceiveTarget, Srq};
pub(crate) use transition::{TO_INIT, TO_RTR, TO_RTS};
pub(crate) use window::Window;
pub(crate) use wire::{PSN_MASK, Packet, timeout_of};
