//! Listening sockets, and the *strangers* that they have accepted but that have not said hello.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use rustix::io::Errno;
use verbline_core::transport::{Fault, Host};

use crate::{
    failed,
    lane::NewLink,
    link,
    preamble::{self, Answer, Failure, Preamble},
    socket::{Interest, Socket, Watcher},
};

/// An eighth of the usual limit on descriptors. A newcomer takes the place of an older one.
const MAX_STRANGERS: usize = 128;
/// A dialler says hello as soon as it is connected. This allows for a few lost segments.
const TIME_TO_SAY_HELLO: Duration = Duration::from_secs(5);
/// How long listeners rest when the process is out of descriptors.
const REST: Duration = Duration::from_millis(100);

pub(crate) struct Listeners {
    listening: Vec<(SocketAddr, Socket)>,
    /// When to watch the listeners again, if they are resting.
    rest_until: Option<Instant>,
    /// Oldest first.
    strangers: Vec<Stranger>,
    watcher: Watcher,
}

struct Stranger {
    socket: Socket,
    from: IpAddr,
    listener: SocketAddr,
    hello: Preamble,
    deadline: Instant,
}

impl Listeners {
    pub(crate) fn new(watcher: Watcher) -> Self {
        Self { listening: Vec::new(), rest_until: None, strangers: Vec::new(), watcher }
    }

    pub(crate) fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr, Fault> {
        let bound = Socket::listen(address).and_then(|socket| Ok((socket.local()?, socket)));
        let (address, mut socket) = bound.map_err(failed(&format!("listen on {address}")))?;
        socket.watch(&self.watcher, socket.key(), Interest::IN)?;
        self.listening.push((address, socket));
        Ok(address)
    }

    pub(crate) fn unlisten(&mut self, address: SocketAddr) {
        self.listening.retain(|(bound, _)| *bound != address);
        let unheard = self.strangers.extract_if(.., |stranger| stranger.listener == address);
        unheard.for_each(Stranger::refuse);
    }

    /// Serves the listener or the stranger with this key, if there is one.
    pub(crate) fn advance(
        &mut self,
        key: u64,
        now: Instant,
        host: &mut dyn Host,
    ) -> Option<NewLink> {
        let index = match self.listening.iter().position(|(_, socket)| socket.key() == key) {
            Some(listener) => self.accept(listener, now)?,
            None => self.strangers.iter().position(|stranger| stranger.socket.key() == key)?,
        };
        let Stranger { socket, hello, .. } = &mut self.strangers[index];
        let Some(hello) = hello.read_hello(socket).transpose() else {
            if socket.watch(&self.watcher, socket.key(), Interest::IN).is_err() {
                self.strangers.remove(index).refuse();
            } else if self.strangers.len() > MAX_STRANGERS {
                self.evict();
            }
            return None;
        };
        let stranger = self.strangers.remove(index);
        match hello {
            Ok(hint) => return stranger.admit(hint, host),
            Err(Failure::OtherVersion(_)) => stranger.refuse(),
            Err(Failure::Foreign | Failure::Ended(_)) => {}
        }
        None
    }

    /// Ends the rests and strangers whose time is up, and returns when the next one's is.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        if self.rest_until.take_if(|until| *until <= now).is_some() {
            for (_, socket) in &mut self.listening {
                if socket.watch(&self.watcher, socket.key(), Interest::IN).is_err() {
                    self.rest_until = Some(now + REST);
                }
            }
        }
        self.strangers
            .extract_if(.., |stranger| stranger.deadline <= now)
            .for_each(Stranger::refuse);
        self.strangers
            .first()
            .map(|oldest| oldest.deadline)
            .into_iter()
            .chain(self.rest_until)
            .min()
    }

    /// Returns the index of the new stranger.
    fn accept(&mut self, listener: usize, now: Instant) -> Option<usize> {
        let (listener, ref socket) = self.listening[listener];
        match socket.accept() {
            Ok(socket) => {
                let (from, deadline) = (socket.peer().ok()?.ip(), now + TIME_TO_SAY_HELLO);
                let hello = Preamble::default();
                self.strangers.push(Stranger { socket, from, listener, hello, deadline });
                return Some(self.strangers.len() - 1);
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(Errno::MFILE) if !self.strangers.is_empty() => self.evict(),
            Err(_) => {
                self.listening.iter_mut().for_each(|(_, socket)| socket.unwatch());
                self.rest_until = Some(now + REST);
            }
        }
        None
    }

    /// Refuses the oldest stranger of the address that has the most, so a flood displaces itself.
    fn evict(&mut self) {
        let mut counts = BTreeMap::<IpAddr, usize>::new();
        self.strangers.iter().for_each(|stranger| *counts.entry(stranger.from).or_default() += 1);
        let newest_first = self.strangers.iter().enumerate().rev();
        if let Some((index, _)) = newest_first.max_by_key(|(_, stranger)| counts[&stranger.from]) {
            self.strangers.remove(index).refuse();
        }
    }
}

impl Stranger {
    fn refuse(self) {
        preamble::send_answer(&self.socket, Answer::Refused);
    }

    fn admit(self, hint: u32, host: &mut dyn Host) -> Option<NewLink> {
        let Some(ticket) = host.admit(hint) else {
            self.refuse();
            return None;
        };
        let mut socket = self.socket;
        socket.unwatch();
        let info = socket.tune(ticket.tos()).and_then(|()| link::describe(&socket)).ok()?;
        preamble::send_answer(&socket, Answer::Welcome).then_some(NewLink { socket, ticket, info })
    }
}
