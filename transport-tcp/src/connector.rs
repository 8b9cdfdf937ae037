//! The half that runs on the control thread.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use crossbeam_channel::Sender;
use verbline_core::transport::{Fault, FaultKind, Host, Lane, Target, Ticket, Transport};

use crate::{
    dials::Dials,
    lane::{NewLink, TcpLane},
    linger::Lingering,
    listeners::Listeners,
    socket::{Interest, Watcher, unmapped},
};

/// The key of the lingering sockets' own epoll set. Every other key is a descriptor.
const LINGERING: u64 = u64::MAX;

/// The settings of [`Tcp`].
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The local addresses to dial from. A dial uses the one that shares the longest prefix with its
    /// target. If none is of its family, and loopback only if it is, the kernel's routes decide.
    pub sources: Vec<IpAddr>,
}

/// The transport behind `tcp://`. Dropping it waits up to a second for closed links to drain.
pub struct Tcp {
    lanes: Vec<Sender<NewLink>>,
    listeners: Listeners,
    dials: Dials,
    lingering: Lingering,
    watcher: Watcher,
}

impl Tcp {
    /// A transport that listens on nothing yet.
    pub fn new(options: Options) -> Result<Self, Fault> {
        let (watcher, lingering) = (Watcher::new()?, Lingering::new()?);
        watcher.add(lingering.fd(), LINGERING, Interest::IN)?;
        let listeners = Listeners::new(watcher.clone());
        let dials = Dials::new(watcher.clone(), options.sources);
        Ok(Self { lanes: Vec::new(), listeners, dials, lingering, watcher })
    }
}

impl Transport for Tcp {
    fn scheme(&self) -> &'static str {
        "tcp"
    }

    fn add_lane(&mut self) -> Result<Box<dyn Lane>, Fault> {
        let (arrivals, new_links) = crossbeam_channel::unbounded();
        let lane = TcpLane::new(new_links, self.lingering.entrance())?;
        self.lanes.push(arrivals);
        Ok(Box::new(lane))
    }

    fn listen(&mut self, target: &Target) -> Result<Target, Fault> {
        self.listeners.listen(socket_address(target)?).map(Target::Socket)
    }

    fn unlisten(&mut self, target: &Target) {
        if let Ok(address) = socket_address(target) {
            self.listeners.unlisten(address);
        }
    }

    fn dial(&mut self, target: &Target, hint: u32, ticket: Ticket, host: &mut dyn Host) {
        match socket_address(target) {
            Ok(target) => self.dials.start(target, hint, ticket, host),
            Err(fault) => host.failed(ticket, fault),
        }
    }

    fn poll(&mut self, now: Instant, host: &mut dyn Host) -> Option<Instant> {
        for key in self.watcher.ready(Duration::ZERO) {
            if key == LINGERING {
                self.lingering.advance(now, Duration::ZERO);
            } else if let Some(new) =
                self.dials.advance(key, host).or_else(|| self.listeners.advance(key, now, host))
            {
                let lane = new.ticket.lane();
                _ = self.lanes[lane].send(new);
                host.rouse(lane);
            }
        }
        let due =
            [self.dials.expire(now, host), self.listeners.expire(now), self.lingering.expire(now)];
        due.into_iter().flatten().min()
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.watcher.fd()
    }
}

fn socket_address(target: &Target) -> Result<SocketAddr, Fault> {
    match target {
        Target::Socket(address) => Ok(unmapped(*address)),
        Target::Name(name) => {
            let message = format!("TCP needs an address and a port, and `{name}` is a name");
            Err(Fault::new(FaultKind::Unavailable, message))
        }
    }
}
