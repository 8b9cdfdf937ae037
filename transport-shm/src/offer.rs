//! What each end sends first on a new socket: the ring that it reads, and its lane's bell.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::{io::Errno, net::ReturnFlags};
use verbline_core::transport::{Fault, FaultKind};

use crate::{
    failed,
    link::Bell,
    ring::{Memory, Reader, Writer},
    socket,
};

/// Changes with the layout of the rings.
const OFFER: &[u8] = b"verbline rings 1";

pub(crate) fn send(socket: &OwnedFd, bell: BorrowedFd<'_>) -> Result<Reader, Fault> {
    let (memory, ring) = Memory::create()?;
    let reader = Reader::new(memory);
    match socket::send(socket, OFFER, &[ring.as_fd(), bell]) {
        Ok(()) => Ok(reader),
        Err(Errno::PIPE | Errno::CONNRESET) => Err(turned_away()),
        Err(cause) => Err(failed("pass shared memory")(cause)),
    }
}

/// Returns `None` if the peer's offer has not come yet.
pub(crate) fn receive(socket: &OwnedFd) -> Result<Option<(Writer, Bell)>, Fault> {
    let mut text = [0; 2 * OFFER.len()];
    let (message, [ring, bell]) = match socket::receive(socket, &mut text) {
        Ok((message, fds)) if message.bytes > 0 => (message, fds),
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
    let (ring, bell) =
        ring.zip(bell).ok_or_else(|| Fault::new(FaultKind::Garbage, "it passed no memory"))?;
    Ok(Some((Writer::new(Memory::open(ring)?), Bell::open(bell)?)))
}

/// A server that has too many half-open links just closes the socket.
pub(crate) fn turned_away() -> Fault {
    Fault::new(FaultKind::Busy, "the server takes no more connections for now")
}
