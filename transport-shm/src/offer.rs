//! What each end sends first on a new socket: the ring that it reads, and its lane's bell.

use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::Errno,
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    },
};
use verbline_core::transport::{Fault, FaultKind};

use crate::{
    failed,
    link::Bell,
    ring::{Memory, Reader, Writer},
};

/// Changes with the layout of the rings.
const OFFER: &[u8] = b"verbline rings 1";
const SPACE: usize = rustix::cmsg_space!(ScmRights(2));

pub(crate) fn send(socket: &OwnedFd, bell: BorrowedFd<'_>) -> Result<Reader, Fault> {
    let (memory, ring) = Memory::create()?;
    let reader = Reader::new(memory);
    let (fds, mut space) = ([ring.as_fd(), bell], [MaybeUninit::uninit(); SPACE]);
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&fds));
    match net::sendmsg(socket, &[IoSlice::new(OFFER)], &mut rights, SendFlags::NOSIGNAL) {
        Ok(_) => Ok(reader),
        Err(Errno::PIPE | Errno::CONNRESET) => Err(turned_away()),
        Err(cause) => Err(failed("pass shared memory")(cause)),
    }
}

/// Returns `None` if the peer's offer has not come yet.
pub(crate) fn receive(socket: &OwnedFd) -> Result<Option<(Writer, Bell)>, Fault> {
    let (mut text, mut space) = ([0; 2 * OFFER.len()], [MaybeUninit::uninit(); SPACE]);
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut text)];
    let message = match net::recvmsg(socket, buffers, &mut rights, RecvFlags::CMSG_CLOEXEC) {
        Ok(message) if message.bytes > 0 => message,
        Ok(_) | Err(Errno::CONNRESET) => return Err(turned_away()),
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Err(cause) => return Err(failed("receive shared memory")(cause)),
    };
    if text[..message.bytes] != *OFFER {
        return Err(Fault::new(
            FaultKind::Garbage,
            "it is not verbline, or has another ring layout",
        ));
    }
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(failed("receive shared memory")(Errno::MFILE));
    }
    let fds = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next().zip(fds.next()),
        _ => None,
    });
    let (ring, bell) = fds.ok_or_else(|| Fault::new(FaultKind::Garbage, "it passed no memory"))?;
    Ok(Some((Writer::new(Memory::open(ring)?), Bell::open(bell)?)))
}

/// A server that has too many half-open links just closes the socket.
pub(crate) fn turned_away() -> Fault {
    Fault::new(FaultKind::Busy, "the server takes no more connections for now")
}
