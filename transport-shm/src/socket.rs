//! The sockets of open links, which only wake a peer and report its death.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    event::{Timespec, epoll},
    io::Errno,
    net::{self, RecvFlags, SendFlags, Shutdown},
};
use verbline_core::transport::{Fault, LinkId};

use crate::failed;

const SOCKETS_PER_CHECK: usize = 64;

pub(crate) struct Socket(pub(crate) OwnedFd);

impl Socket {
    pub(crate) fn send_byte(&self) {
        // A full socket is already readable, and a closed one reports itself.
        _ = net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Returns whether the peer is still there.
    pub(crate) fn take_byte(&self) -> bool {
        let received = net::recv(&self.0, &mut [0], RecvFlags::DONTWAIT);
        matches!(received, Ok((_, 1..)) | Err(Errno::AGAIN | Errno::INTR))
    }

    pub(crate) fn shut_down(&self) {
        _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

/// The sockets of one lane.
pub(crate) struct Sockets(OwnedFd);

impl Sockets {
    pub(crate) fn new() -> Result<Self, Fault> {
        epoll::create(epoll::CreateFlags::CLOEXEC).map(Self).map_err(failed("set up epoll"))
    }

    pub(crate) fn watch(&self, socket: &Socket, id: LinkId) -> Result<(), Fault> {
        let data = epoll::EventData::new_u64(id.into());
        epoll::add(&self.0, &socket.0, data, epoll::EventFlags::IN)
            .map_err(failed("watch a socket"))
    }

    pub(crate) fn unwatch(&self, socket: &Socket) {
        _ = epoll::delete(&self.0, &socket.0);
    }

    /// Visits a bounded number of readable sockets, and returns whether there may be more.
    pub(crate) fn visit_readable(&self, visit: impl FnMut(LinkId)) -> bool {
        let mut ready = [MaybeUninit::uninit(); SOCKETS_PER_CHECK];
        epoll::wait(&self.0, &mut ready, Some(&Timespec::default())).is_ok_and(|(ready, room)| {
            ready.iter().map(|event| event.data.u64() as LinkId).for_each(visit);
            room.is_empty()
        })
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
