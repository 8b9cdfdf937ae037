//! Non-blocking sockets, and the epoll sets that watch them.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    process,
    sync::Arc,
    time::Duration,
};

use arrayvec::ArrayVec;
pub(crate) use rustix::event::epoll::EventFlags as Interest;
use rustix::{
    event::{Timespec, epoll},
    io::Errno,
    net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketFlags},
};
use socket2::{Domain, SockAddr, Type};
use verbline_core::transport::Fault;

use crate::failed;

const SOCKETS_PER_CHECK: usize = 64;
/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// The kernel takes no more while it has this much that it has not sent, so a small packet has
/// little to wait behind. What is in flight does not count, so long paths still fill. A quarter of
/// this costs a tenth of the throughput on loopback.
const UNSENT_IN_KERNEL: u32 = 512 * 1024;

/// An epoll set, level triggered.
#[derive(Clone)]
pub(crate) struct Watcher(Arc<OwnedFd>);

impl Watcher {
    pub(crate) fn new() -> Result<Self, Fault> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed("set up epoll"))?;
        Ok(Self(Arc::new(set)))
    }

    pub(crate) fn add(&self, fd: impl AsFd, key: u64, interest: Interest) -> Result<(), Fault> {
        epoll::add(&self.0, fd, epoll::EventData::new_u64(key), interest)
            .map_err(failed("watch a socket"))
    }

    /// The keys of a bounded number of descriptors that are ready, or become so within `patience`.
    pub(crate) fn ready(&self, patience: Duration) -> ArrayVec<u64, SOCKETS_PER_CHECK> {
        let mut room = [MaybeUninit::uninit(); SOCKETS_PER_CHECK];
        let patience = Timespec::try_from(patience).unwrap_or_default();
        let ready = epoll::wait(&self.0, &mut room, Some(&patience));
        ready.map_or(&[][..], |(ready, _)| ready).iter().map(|event| event.data.u64()).collect()
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Why a connection carries no more.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ended {
    Closed,
    Broken(Errno),
}

/// A forked child shares the socket, so closing the descriptor would neither end the connection
/// nor leave the epoll set. Dropping this does both, but only in the process that made it.
pub(crate) struct Socket {
    raw: socket2::Socket,
    owner: u32,
    watched: Option<(Watcher, Interest)>,
}

impl Socket {
    fn own(raw: socket2::Socket) -> Self {
        Self { raw, owner: process::id(), watched: None }
    }

    fn for_family_of(address: SocketAddr) -> io::Result<Self> {
        // socket2 adds SOCK_CLOEXEC.
        let raw =
            socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
        raw.map(Self::own)
    }

    pub(crate) fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::for_family_of(address)?;
        socket.raw.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.raw.set_only_v6(false)?;
        }
        socket.raw.bind(&address.into())?;
        socket.raw.listen(BACKLOG)?;
        Ok(socket)
    }

    pub(crate) fn accept(&self) -> Result<Self, Errno> {
        let accepted = net::accept_with(&self.raw, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        Ok(Self::own(accepted.into()))
    }

    /// Starts connecting. Until that is done, sends take nothing, and then they report a failure.
    pub(crate) fn connect(
        target: SocketAddr,
        source: Option<SocketAddr>,
        tos: Option<u8>,
    ) -> io::Result<Self> {
        let socket = Self::for_family_of(target)?;
        socket.tune(tos)?;
        if let Some(source) = source {
            socket.raw.bind(&source.into())?;
        }
        match net::connect(&socket.raw, &target) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Sets the options of a link.
    pub(crate) fn tune(&self, tos: Option<u8>) -> io::Result<()> {
        self.raw.set_tcp_nodelay(true)?;
        // Some sandboxes lack this option, and links work without it.
        _ = self.raw.set_tcp_notsent_lowat(UNSENT_IN_KERNEL);
        let Some(tos) = tos else { return Ok(()) };
        if self.raw.local_addr()?.is_ipv6() {
            self.raw.set_tclass_v6(tos.into())?;
        }
        // An IPv6 socket uses this one for an IPv4 peer.
        self.raw.set_tos_v4(tos.into())
    }

    pub(crate) fn local(&self) -> io::Result<SocketAddr> {
        self.raw.local_addr().map(canonical)
    }

    pub(crate) fn peer(&self) -> io::Result<SocketAddr> {
        self.raw.peer_addr().map(canonical)
    }

    /// Differs from the key of every other open socket.
    pub(crate) fn key(&self) -> u64 {
        self.raw.as_raw_fd() as u64
    }

    /// `watcher` must be the one that it has, if it has one.
    pub(crate) fn watch(
        &mut self,
        watcher: &Watcher,
        key: u64,
        interest: Interest,
    ) -> Result<(), Fault> {
        match &self.watched {
            Some((_, current)) if *current == interest => return Ok(()),
            Some(_) => {
                epoll::modify(&watcher.0, &self.raw, epoll::EventData::new_u64(key), interest)
                    .map_err(failed("watch a socket"))?
            }
            None => watcher.add(&self.raw, key, interest)?,
        }
        self.watched = Some((watcher.clone(), interest));
        Ok(())
    }

    pub(crate) fn unwatch(&mut self) {
        if let Some((watcher, _)) = self.watched.take() {
            _ = epoll::delete(&watcher.0, &self.raw);
        }
    }

    /// Returns how much the kernel took, which may be nothing.
    #[inline]
    pub(crate) fn send(&self, parts: &[IoSlice<'_>]) -> Result<usize, Errno> {
        let sent = match parts {
            [only] => net::send(&self.raw, only, SendFlags::NOSIGNAL),
            _ => net::sendmsg(
                &self.raw,
                parts,
                &mut SendAncillaryBuffer::default(),
                SendFlags::NOSIGNAL,
            ),
        };
        match sent {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            sent => sent,
        }
    }

    /// Returns how much had arrived, which may be nothing. `room` is not empty.
    #[inline]
    pub(crate) fn receive(&self, room: &mut [u8]) -> Result<usize, Ended> {
        match net::recv(&self.raw, room, RecvFlags::empty()) {
            Ok((0, _)) => Err(Ended::Closed),
            Ok((len, _)) => Ok(len),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(cause) => Err(Ended::Broken(cause)),
        }
    }

    pub(crate) fn shut_down(&self, how: Shutdown) {
        _ = net::shutdown(&self.raw, how);
    }

    /// Resets the connection, and discards what the kernel has not delivered.
    pub(crate) fn reset(self) {
        _ = net::connect_unspec(&self.raw);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.owner == process::id() {
            self.unwatch();
            self.shut_down(Shutdown::Both);
        }
    }
}

fn canonical(address: SockAddr) -> SocketAddr {
    unmapped(address.as_socket().expect("a TCP socket has an IP address"))
}

/// Spells an IPv4 address as one, also if it came through an IPv6 socket.
pub(crate) fn unmapped(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

#[cfg(test)]
mod tests {
    use std::{
        io::Read,
        net::{TcpListener, TcpStream},
    };

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn connected() -> (Socket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = Socket::connect(listener.local_addr().unwrap(), None, None).unwrap();
        let (peer, _) = listener.accept().unwrap();
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        (socket, peer)
    }

    /// A second descriptor is what a forked child has.
    #[test]
    fn a_second_descriptor_keeps_neither_the_connection_nor_the_watch() {
        for end in [drop, Socket::reset] {
            let ((mut socket, mut peer), watcher) = (connected(), Watcher::new().unwrap());
            socket.watch(&watcher, 0, Interest::IN).unwrap();
            let _held = socket.raw.try_clone().unwrap();
            end(socket);
            let read = peer.read(&mut [0]).map_err(|cause| cause.kind());
            assert!(matches!(read, Ok(0) | Err(io::ErrorKind::ConnectionReset)), "{read:?}");
            assert!(watcher.ready(Duration::ZERO).is_empty());
        }
    }

    #[test]
    fn another_process_drops_only_its_descriptor() {
        let (socket, mut peer) = connected();
        drop(Socket { raw: socket.raw.try_clone().unwrap(), owner: 0, watched: None });
        assert_eq!(socket.send(&[IoSlice::new(&[1])]), Ok(1));
        assert_eq!(peer.read(&mut [0]).unwrap(), 1);
    }
}
