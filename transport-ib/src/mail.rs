//! What the control side and the lanes tell each other.
//!
//! A link causes a handful of messages in its life and its packets cause none, so the number of
//! links bounds these queues.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
};

use rustix::event::{EventfdFlags, eventfd};
use verbline_core::transport::{Fault, LinkInfo, Ticket};

use crate::{
    lane::BoundWindow,
    pool::Pool,
    verbs::{AsyncEvent, ContextId, Moment, QueuePair},
};

/// Names a connection on the control side, until its lane has released it.
pub(crate) type ConnectionKey = usize;
/// Names a pool within its node.
pub(crate) type PoolKey = usize;

/// How the control side names a link to its lane.
#[derive(Clone, Copy)]
pub(crate) struct QpName {
    pub(crate) pool: PoolKey,
    pub(crate) number: u32,
}

/// The arguments of `Events::opened`.
pub(crate) struct Opening {
    pub(crate) ticket: Ticket,
    pub(crate) info: LinkInfo,
}

/// From the control side to a lane. The lane empties its CQs before it obeys, so whatever
/// completed before an order was sent is handled before it.
pub(crate) enum Order {
    AddPool(Box<Pool>),
    /// The pool has no links left.
    RemovePool(PoolKey),
    /// Take over a QP that can receive from now on. It opens on `Open` or with its first packet.
    Adopt {
        name: QpName,
        connection: ConnectionKey,
        qp: Arc<QueuePair>,
        max_message: u32,
        opening: Box<Opening>,
    },
    Open(QpName),
    Fail(QpName, Fault),
    /// Only empty the CQs: destroying a QP may discard its completions, and their buffers.
    Sweep,
    /// The QP is destroyed, so whatever its sends still held is free.
    Forget(QpName),
}

/// To the control side.
pub(crate) enum Notice {
    /// A packet arrived before the connection manager reported the connection as established.
    EarlyData(ConnectionKey),
    /// The link is closed, and has sends to finish.
    Draining(ConnectionKey),
    /// The lane will never post to this QP again. The last notice about a connection. With it
    /// come the QP's windows, which must go before it does.
    Released(ConnectionKey, Vec<BoundWindow>),
    PoolFailed(PoolKey, Fault),
    Device(ContextId, AsyncEvent, Moment),
}

/// Sends notices, and wakes the control thread for them.
#[derive(Clone)]
pub(crate) struct Notifier {
    notices: mpsc::Sender<Notice>,
    bell: Arc<OwnedFd>,
}

impl Notifier {
    pub(crate) fn new() -> io::Result<(Self, mpsc::Receiver<Notice>)> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (notices, inbox) = mpsc::channel();
        Ok((Self { notices, bell }, inbox))
    }

    pub(crate) fn send(&self, notice: Notice) {
        if self.notices.send(notice).is_ok() {
            self.ring();
        }
    }

    pub(crate) fn ring(&self) {
        // Fails only when the counter is full, and then the bell is ringing already.
        _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Call before reading the notices.
    pub(crate) fn silence(&self) {
        _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
