//! The sockets of open links, which wake a peer, pass it files and report its death.
//!
//! A message is a lone byte, or a file with its name.

use std::{
    collections::VecDeque,
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    event::{Timespec, epoll},
    io::Errno,
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, Shutdown,
    },
};
use verbline_core::transport::{Fault, LinkId};

use crate::failed;

const SOCKETS_PER_CHECK: usize = 64;
/// The most files that one link keeps untaken. A newer one displaces the oldest.
const KEPT_FILES: usize = 64;
/// Several times what a socket of the default size holds, so only a peer that floods it gets here.
const MESSAGES_PER_SEARCH: usize = 1024;
/// Room for the most descriptors that a message has.
const SPACE: usize = rustix::cmsg_space!(ScmRights(2));

/// Sends one message with up to two descriptors.
pub(crate) fn send(socket: &OwnedFd, text: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    assert!(rights.push(SendAncillaryMessage::ScmRights(fds)));
    net::sendmsg(socket, &[IoSlice::new(text)], &mut rights, SendFlags::NOSIGNAL).map(drop)
}

/// Receives one message with its first `N` descriptors, and closes any others.
pub(crate) fn receive<const N: usize>(
    socket: &OwnedFd,
    text: &mut [u8],
) -> Result<(RecvMsg, [Option<OwnedFd>; N]), Errno> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let message =
        net::recvmsg(socket, &mut [IoSliceMut::new(text)], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
    let fds = rights.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds),
        _ => None,
    });
    let mut fds = fds.flatten();
    Ok((message, std::array::from_fn(|_| fds.next())))
}

pub(crate) struct Socket {
    fd: OwnedFd,
    /// Oldest first.
    files: VecDeque<(u64, OwnedFd)>,
}

impl Socket {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        Self { fd, files: VecDeque::new() }
    }

    pub(crate) fn send_byte(&self) {
        // A full socket is already readable, and a closed one reports itself.
        _ = net::send(&self.fd, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    pub(crate) fn send_file(&self, name: u64, file: BorrowedFd<'_>) -> bool {
        send(&self.fd, &name.to_ne_bytes(), &[file]).is_ok()
    }

    /// Returns whether the peer is still there.
    pub(crate) fn take_message(&mut self) -> bool {
        matches!(self.receive(), Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// It may consume wake bytes on the way.
    pub(crate) fn take_file(&mut self, name: u64) -> Option<OwnedFd> {
        for _ in 0..MESSAGES_PER_SEARCH {
            if let Some(index) = self.files.iter().position(|&(kept, _)| kept == name) {
                return self.files.remove(index).map(|(_, file)| file);
            }
            // A reset is reported once, ahead of the messages that came before it.
            if !matches!(self.receive(), Ok(1..) | Err(Errno::CONNRESET)) {
                break;
            }
        }
        None
    }

    pub(crate) fn shut_down(&self) {
        _ = net::shutdown(&self.fd, Shutdown::Both);
    }

    /// Returns the message's length. If the process is out of descriptors, it comes without its file.
    fn receive(&mut self) -> Result<usize, Errno> {
        let mut name = [0; size_of::<u64>()];
        let (message, [file]) = receive(&self.fd, &mut name)?;
        if let Some(file) = file.filter(|_| message.bytes == name.len()) {
            if self.files.len() == KEPT_FILES {
                self.files.pop_front();
            }
            self.files.push_back((u64::from_ne_bytes(name), file));
        }
        Ok(message.bytes)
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
        epoll::add(&self.0, &socket.fd, data, epoll::EventFlags::IN)
            .map_err(failed("watch a socket"))
    }

    pub(crate) fn unwatch(&self, socket: &Socket) {
        _ = epoll::delete(&self.0, &socket.fd);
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
