//! Listens, dials, and turns sockets into links.

use std::{
    collections::BTreeMap,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    time::{Duration, Instant},
};

use crossbeam_channel::Sender;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::{
    event::{Timespec, epoll},
    io::Errno,
    net::{self, AddressFamily, Shutdown, SocketFlags, SocketType},
    process::geteuid,
};
use verbline_core::transport::{Fault, FaultKind, Host, Lane, Target, Ticket, Transport};

use crate::{
    failed,
    lane::{NewLink, ShmLane},
    link::{Bell, Link},
    names, offer,
    ring::Reader,
    socket::Socket,
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;
const SOCKETS_PER_POLL: usize = 64;
/// How long a listener rests when the process is out of descriptors.
const REST: Duration = Duration::from_millis(100);

/// The transport behind `shm://`.
pub struct SharedMemory {
    lanes: Vec<LaneHandle>,
    listeners: Vec<(Target, OwnedFd)>,
    /// When to watch the listeners again, if they are resting.
    rest_until: Option<Instant>,
    pending: BTreeMap<RawFd, Pending>,
    sockets: OwnedFd,
}

struct LaneHandle {
    bell: OwnedFd,
    arrivals: Sender<NewLink>,
}

/// A socket that has sent its offer, and waits for the peer's.
struct Pending {
    socket: OwnedFd,
    reader: Reader,
    peer: String,
    ticket: Ticket,
}

impl SharedMemory {
    /// A transport that listens on nothing yet.
    pub fn new() -> Result<Self, Fault> {
        let sockets = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed("set up epoll"))?;
        let (lanes, listeners, rest_until, pending) = Default::default();
        Ok(Self { lanes, listeners, rest_until, pending, sockets })
    }

    fn watch(&self, socket: &OwnedFd) -> Result<(), Fault> {
        let data = epoll::EventData::new_u64(socket.as_raw_fd() as u64);
        epoll::add(&self.sockets, socket, data, epoll::EventFlags::IN)
            .map_err(failed("watch a socket"))
    }

    fn make_offer(&mut self, socket: OwnedFd, peer: String, ticket: Ticket, host: &mut dyn Host) {
        let reader = offer::send(&socket, self.lanes[ticket.lane()].bell.as_fd());
        match reader.and_then(|reader| self.watch(&socket).map(|()| reader)) {
            Ok(reader) => {
                _ = self
                    .pending
                    .insert(socket.as_raw_fd(), Pending { socket, reader, peer, ticket })
            }
            Err(fault) => host.failed(ticket, fault),
        }
    }

    fn take_offer(&mut self, fd: RawFd, host: &mut dyn Host) {
        let offer =
            self.pending.get(&fd).and_then(|pending| offer::receive(&pending.socket).transpose());
        let Some(offer) = offer else { return };
        let Pending { socket, reader, peer, ticket } = self.take_pending(fd);
        match offer {
            Ok((writer, bell)) => {
                let (engine, link) =
                    (ticket.lane(), Link::new(Socket::new(socket), reader, writer, bell));
                _ = self.lanes[engine].arrivals.send(NewLink { link, ticket, peer });
                host.rouse(engine);
            }
            Err(fault) => host.failed(ticket, fault),
        }
    }

    fn take_pending(&mut self, fd: RawFd) -> Pending {
        let pending = self.pending.remove(&fd).expect("the socket is pending");
        _ = epoll::delete(&self.sockets, &pending.socket);
        pending
    }

    fn accept(&mut self, listener: usize, now: Instant, host: &mut dyn Host) {
        match net::acceptfrom_with(&self.listeners[listener].1, FLAGS) {
            // Another user's client has made the same check, and reports it.
            Ok((socket, dialler)) => {
                if let Ok(peer) = identify(&socket)
                    && let Some(ticket) = host.admit(dialler.and_then(names::hint).unwrap_or(0))
                {
                    self.make_offer(socket, peer, ticket, host);
                }
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(_) => {
                self.listeners
                    .iter()
                    .for_each(|(_, socket)| _ = epoll::delete(&self.sockets, socket));
                self.rest_until = Some(now + REST);
            }
        }
    }
}

impl Transport for SharedMemory {
    fn scheme(&self) -> &'static str {
        "shm"
    }

    fn add_lane(&mut self) -> Result<Box<dyn Lane>, Fault> {
        let ((mapped, bell), (arrivals, new_links)) =
            (Bell::create()?, crossbeam_channel::unbounded());
        self.lanes.push(LaneHandle { bell, arrivals });
        Ok(Box::new(ShmLane::new(mapped, new_links)?))
    }

    fn listen(&mut self, target: &Target) -> Result<Target, Fault> {
        let socket = new_socket()?;
        for target in names::to_listen_on(target)? {
            match net::bind(&socket, &names::socket_address(&target)?) {
                Err(Errno::ADDRINUSE) => continue,
                bound => {
                    bound.and_then(|()| net::listen(&socket, BACKLOG)).map_err(failed("listen"))?
                }
            }
            self.watch(&socket)?;
            self.listeners.push((target.clone(), socket));
            return Ok(target);
        }
        Err(Fault::new(FaultKind::Resources, "the address is in use by another node on this host"))
    }

    fn unlisten(&mut self, target: &Target) {
        for (_, socket) in self.listeners.extract_if(.., |(bound, _)| bound == target) {
            // A forked child may hold the socket too, so closing it would do neither.
            _ = epoll::delete(&self.sockets, &socket);
            _ = net::shutdown(&socket, Shutdown::Both);
        }
    }

    fn dial(&mut self, target: &Target, hint: u32, ticket: Ticket, host: &mut dyn Host) {
        match connect(target, hint).and_then(|socket| Ok((identify(&socket)?, socket))) {
            Ok((peer, socket)) => self.make_offer(socket, peer, ticket, host),
            Err(fault) => host.failed(ticket, fault),
        }
    }

    fn poll(&mut self, now: Instant, host: &mut dyn Host) -> Option<Instant> {
        if self.rest_until.take_if(|until| *until <= now).is_some() {
            self.listeners.iter().for_each(|(_, socket)| _ = self.watch(socket));
        }
        let mut ready = [MaybeUninit::uninit(); SOCKETS_PER_POLL];
        let ready = epoll::wait(&self.sockets, &mut ready, Some(&Timespec::default()));
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            let fd = event.data.u64() as RawFd;
            match self.listeners.iter().position(|(_, listener)| listener.as_raw_fd() == fd) {
                Some(listener) => self.accept(listener, now, host),
                None => self.take_offer(fd, host),
            }
        }
        let late = self.pending.iter().filter(|(_, pending)| pending.ticket.deadline() <= now);
        for fd in late.map(|(&fd, _)| fd).collect::<Vec<_>>() {
            let Pending { peer, ticket, .. } = self.take_pending(fd);
            let message = format!("{peer} did not answer in time; is it stopped?");
            host.failed(ticket, Fault::new(FaultKind::Lost, message));
        }
        self.pending.values().map(|pending| pending.ticket.deadline()).chain(self.rest_until).min()
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.sockets.as_fd()
    }
}

fn new_socket() -> Result<OwnedFd, Fault> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        .map_err(failed("make a Unix socket"))
}

fn connect(target: &Target, hint: u32) -> Result<OwnedFd, Fault> {
    let socket = new_socket()?;
    net::bind(&socket, &names::dialler(hint)).map_err(failed("name a Unix socket"))?;
    for target in names::to_dial(target)? {
        match net::connect(&socket, &names::socket_address(&target)?) {
            Err(Errno::CONNREFUSED) => {}
            Err(Errno::AGAIN) => return Err(offer::turned_away()),
            connected => return connected.map(|()| socket).map_err(failed("connect")),
        }
    }
    Err(Fault::new(
        FaultKind::NoListener,
        "no node on this host listens there; is the server running?",
    ))
}

/// Names the process at the other end, if it belongs to the same user.
fn identify(socket: &OwnedFd) -> Result<String, Fault> {
    // Not rustix: a peer in another PID namespace has process id 0, which its type cannot hold.
    let peer =
        getsockopt(socket, PeerCredentials).map_err(|cause| Errno::from_raw_os_error(cause as i32));
    let peer = peer.map_err(failed("identify the peer"))?;
    let (theirs, ours) = (peer.uid(), geteuid().as_raw());
    if theirs != ours {
        let message = format!(
            "the server runs as user {theirs} and this process as {ours}; shared memory is for one user"
        );
        return Err(Fault::new(FaultKind::Denied, message));
    }
    Ok(format!("process {}", peer.pid()))
}
