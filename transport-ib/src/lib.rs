//! The InfiniBand and RoCE transport of verbline.
//!
//! A link is one reliable-connected queue pair (QP). A lane's links on one device share a
//! *pool*: a shared receive queue (SRQ), a completion queue (CQ) and registered buffers.
//!
//! [`Rdma`] runs the connection manager and every slow verb on the control thread. A lane, which
//! serves one traffic class of one engine, only posts and polls.
//! The two halves share no state: they exchange mail.

mod adapter;
mod address;
#[cfg(test)]
mod any_private_data;
mod control;
mod explain;
mod fork;
mod greeting;
mod lane;
mod mail;
mod pool;
mod verbs;

use std::net::IpAddr;

pub use control::Rdma;

/// The settings of an [`Rdma`] transport.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The local addresses, and so the ports, that a dial may start from. It takes the one that
    /// shares the longest prefix with its target. If there are none, the routing table decides.
    pub sources: Vec<IpAddr>,
    /// The memory to register per lane and device, kept between about 200 KiB and 5 MiB. By
    /// default it is a sixth of what the locked-memory limit has left.
    pub pool_bytes: Option<usize>,
}
