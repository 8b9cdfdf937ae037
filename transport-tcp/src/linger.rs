//! Links that were closed with something to deliver.
//!
//! Closing a socket that has unread input, or that gets more, resets the connection and discards
//! what was not delivered. So this end sends the rest, closes its sending half, and discards input
//! until the peer closes too.

use std::{
    collections::BTreeMap,
    os::fd::{BorrowedFd, OwnedFd},
    process,
    sync::Arc,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, Sender};
use rustix::{
    event::{EventfdFlags, eventfd},
    net::Shutdown,
};
use verbline_core::transport::Fault;

use crate::{
    failed,
    frame::MAX_FRAME,
    outbox::Outbox,
    socket::{Interest, Socket, Watcher},
};

/// How long a link may go without taking bytes or hearing from its peer: while all is with the
/// kernel, and while bytes would be lost.
const LINGER: Duration = Duration::from_secs(1);
const LINGER_WITH_BYTES: Duration = Duration::from_secs(3);
/// However lively its peer.
const LONGEST_LINGER: Duration = Duration::from_secs(30);
/// Beyond this many the oldest is given up, first among those that the kernel can finish alone.
const MAX_LINGERING: usize = 512;
/// The bell's key. Those of sockets count up from the next.
const BELL: u64 = 0;

/// How a lane hands a link over.
#[derive(Clone)]
pub(crate) struct Entrance {
    links: Sender<(Socket, Outbox)>,
    bell: Arc<OwnedFd>,
}

impl Entrance {
    pub(crate) fn send(&self, socket: Socket, outbox: Outbox) {
        _ = self.links.send((socket, outbox));
        _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

pub(crate) struct Lingering {
    /// Oldest first.
    links: BTreeMap<u64, Closing>,
    newest: u64,
    entrance: Entrance,
    arrivals: Receiver<(Socket, Outbox)>,
    watcher: Watcher,
    owner: u32,
}

struct Closing {
    socket: Socket,
    outbox: Outbox,
    since: Instant,
    last_event: Instant,
}

impl Lingering {
    pub(crate) fn new() -> Result<Self, Fault> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let (bell, watcher) = (bell.map_err(failed("make an eventfd"))?, Watcher::new()?);
        watcher.add(&bell, BELL, Interest::IN)?;
        let (links, arrivals) = crossbeam_channel::unbounded();
        let (entrance, owner) = (Entrance { links, bell: Arc::new(bell) }, process::id());
        Ok(Self { links: BTreeMap::new(), newest: BELL, entrance, arrivals, watcher, owner })
    }

    pub(crate) fn entrance(&self) -> Entrance {
        self.entrance.clone()
    }

    /// Readable while [`advance`](Self::advance) has work.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.watcher.fd()
    }

    pub(crate) fn advance(&mut self, now: Instant, patience: Duration) {
        for key in self.watcher.ready(patience) {
            if key == BELL {
                self.take_arrivals(now);
            } else {
                self.advance_link(key, now);
            }
        }
    }

    /// Gives up on the links whose time is up, and returns when the next one's is.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.links.retain(|_, link| link.deadline() > now);
        self.links.values().map(Closing::deadline).min()
    }

    fn take_arrivals(&mut self, now: Instant) {
        _ = rustix::io::read(&self.entrance.bell, &mut [0; 8]);
        while let Ok((socket, outbox)) = self.arrivals.try_recv() {
            self.newest += 1;
            self.links.insert(self.newest, Closing { socket, outbox, since: now, last_event: now });
            self.advance_link(self.newest, now);
            if self.links.len() > MAX_LINGERING {
                let least_harm = self.links.iter().min_by_key(|(_, link)| !link.outbox.is_empty());
                least_harm.map(|(&key, _)| key).and_then(|key| self.links.remove(&key));
            }
        }
    }

    fn advance_link(&mut self, key: u64, now: Instant) {
        if self.links.get_mut(&key).and_then(|link| link.advance(&self.watcher, key, now)).is_none()
        {
            self.links.remove(&key);
        }
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if self.owner != process::id() {
            return;
        }
        let mut now = Instant::now();
        self.take_arrivals(now);
        while let Some(deadline) = self.expire(now) {
            self.advance(now, (deadline - now).min(LINGER));
            now = Instant::now();
        }
    }
}

impl Closing {
    fn deadline(&self) -> Instant {
        let patience = if self.outbox.is_empty() { LINGER } else { LINGER_WITH_BYTES };
        (self.last_event + patience).min(self.since + LONGEST_LINGER)
    }

    /// Returns `None` once there is nothing to wait for.
    fn advance(&mut self, watcher: &Watcher, key: u64, now: Instant) -> Option<()> {
        self.last_event = now;
        self.socket.receive(&mut [0; MAX_FRAME]).ok()?;
        self.outbox.send(&self.socket, usize::MAX).ok()?;
        if self.outbox.is_empty() {
            self.socket.shut_down(Shutdown::Write);
        }
        self.socket.watch(watcher, key, self.outbox.interest()).ok()
    }
}
