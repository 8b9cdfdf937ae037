//! A node's control thread: it listens, dials and shakes hands, and stands in for a driver that is
//! held up, so that a node in a long handler is not taken for dead.

mod dials;
mod greetings;
mod handshake;
mod host;
mod itinerary;
mod listeners;
pub(crate) mod messages;

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, Sender};
use tokio::sync::oneshot;

pub(crate) use self::dials::Dialler;
pub use self::itinerary::{Destination, Resolver};
use self::{dials::Retry, greetings::Greeting, host::TransportHost, listeners::Advertised};
use crate::{
    Error, ErrorKind, Keyring, Method, Settings,
    class::Layout,
    driver::Gate,
    engine::{Engine, LinkFacts, PeerKey},
    key::random_bytes,
    memory::protocol::GrantId,
    readiness::{self, Bell},
    session::{Link, TICK},
    transport::{Adapter, Address, Fault, FaultKind, HalfOpen, LinkInfo, Ticket, Transport},
};

/// How late a driver may be before the control thread moves its engine.
const GRACE: Duration = Duration::from_millis(20);
/// How often it does so until the driver is back.
const STAND_IN_PERIOD: Duration = Duration::from_millis(2);
/// Bounds one stand-in, and is enough for the heartbeats of thousands of peers.
const STAND_IN_POLLS: usize = 64;
/// Large buffers that nobody needed for this long are freed.
const TRIM_PERIOD: Duration = Duration::from_secs(2);
/// How often a node that drains looks whether it is done.
const DRAIN_PERIOD: Duration = Duration::from_millis(2);

pub(crate) enum Command {
    Listen(Address, oneshot::Sender<Result<Address, Error>>),
    Unlisten(Address, oneshot::Sender<()>),
    Connect(u64, Box<Dialler>),
    Resolved(u64, Result<Vec<Address>, Error>),
    Redial(u64),
    DialFault(u64, Fault),
    Forget(u64),
    Link {
        engine: usize,
        link: Link,
        event: LinkEvent,
    },
    /// For the log, which is user code and so is not written under an engine's lock.
    Ended {
        facts: Arc<LinkFacts>,
        error: Error,
    },
    /// A notification failed after its sender had stopped waiting.
    Unheard {
        method: &'static Method,
        error: Error,
    },
    /// Asks for a buffer into which to read a loan.
    Stage {
        engine: usize,
        peer: PeerKey,
        id: GrantId,
        len: usize,
        adapter: Option<Arc<dyn Adapter>>,
    },
    SetKeys(Keyring, oneshot::Sender<()>),
    /// Answered with whether the calls finished by the deadline.
    Drain(Instant, oneshot::Sender<bool>),
    Stop,
}

/// What happened to a link that is not admitted.
pub(crate) enum LinkEvent {
    Opened(Ticket, LinkInfo),
    Packet(Vec<u8>),
    Closed(Fault),
}

/// Takes commands to the control thread. Each link and handle posts a bounded number.
#[derive(Clone)]
pub(crate) struct Postbox {
    sender: Sender<Command>,
    bell: Arc<Bell>,
}

impl Postbox {
    pub(crate) fn new() -> Result<(Self, Receiver<Command>), Error> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Ok((Self { sender, bell: Arc::new(Bell::new()?) }, receiver))
    }

    /// Drops the command if the node has stopped, which tells whoever waits for its result.
    pub(crate) fn post(&self, command: Command) {
        if self.sender.send(command).is_ok() {
            self.bell.ring();
        }
    }
}

/// The slow work of one node. Dropping it shuts the node down.
pub struct Control {
    /// Tells this node from another at the same address.
    id: u128,
    settings: Settings,
    layout: Layout,
    gate: Arc<Gate>,
    drains: Vec<(Instant, oneshot::Sender<bool>)>,
    advertised: Option<Advertised>,
    engines: Vec<Arc<Engine>>,
    transports: Vec<Box<dyn Transport>>,
    readiness: OwnedFd,
    commands: Receiver<Command>,
    postbox: Postbox,
    now: Instant,
    /// For new sessions, and for those that resume.
    half_open: [HalfOpen; 2],
    accepted: usize,
    greetings: BTreeMap<(usize, Link), Greeting>,
    diallers: BTreeMap<u64, Dialler>,
    scheduled: BTreeSet<(Instant, u64, Retry)>,
    jitter: fastrand::Rng,
    next_tick: Instant,
    next_trim: Instant,
}

impl Control {
    pub(crate) fn new(
        settings: Settings,
        engines: Vec<Arc<Engine>>,
        transports: Vec<Box<dyn Transport>>,
        (postbox, commands): (Postbox, Receiver<Command>),
        gate: Arc<Gate>,
        seed: u64,
        now: Instant,
    ) -> Result<Self, Error> {
        Ok(Self {
            readiness: readiness::any_of(transports.iter().map(|transport| transport.fd()))?,
            id: u128::from_le_bytes(random_bytes()?),
            layout: Layout { transports: transports.len(), classes: settings.classes.len() },
            settings,
            gate,
            drains: Vec::new(),
            advertised: None,
            engines,
            transports,
            commands,
            postbox,
            now,
            half_open: Default::default(),
            accepted: 0,
            greetings: BTreeMap::new(),
            diallers: BTreeMap::new(),
            scheduled: BTreeSet::new(),
            jitter: fastrand::Rng::with_seed(seed),
            next_tick: now,
            next_trim: now,
        })
    }

    pub(crate) fn run(mut self) {
        while let Some(next) = self.step(Instant::now()) {
            let timeout = next.saturating_duration_since(Instant::now());
            self.postbox.bell.wait(self.readiness.as_fd(), timeout);
        }
    }

    /// Readable when a transport has work for [`step`](Self::step).
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }

    /// Whether a command waits for [`step`](Self::step).
    pub fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    /// Does what is due. Returns when to step again at the latest, or `None` once told to stop.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        self.now = now;
        // Only those that are there now: a stream of them must not starve the stand-in.
        for _ in 0..self.commands.len() {
            self.obey(self.commands.try_recv().ok()?)?;
        }
        self.start_due_dials();
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.expire_greetings(now);
        }
        if now >= self.next_trim {
            self.next_trim = now + TRIM_PERIOD;
            for engine in &self.engines {
                engine.pool.trim();
                engine.staging.trim();
            }
            self.advertised = None;
        }
        let mut next = if self.greetings.is_empty() { self.next_trim } else { self.next_tick };
        if !self.drains.is_empty() {
            self.drain();
            next = next.min(now + DRAIN_PERIOD);
        }
        for transport in 0..self.transports.len() {
            let (transport, mut host) = TransportHost::split(self, transport);
            next = next.min(transport.poll(now, &mut host).unwrap_or(next));
        }
        let dial = self.scheduled.first().map(|&(at, ..)| at);
        self.engines.iter().map(|engine| stand_in(engine, now)).chain(dial).chain([next]).min()
    }

    fn obey(&mut self, command: Command) -> Option<()> {
        match command {
            Command::Listen(address, reply) => _ = reply.send(self.listen(address)),
            Command::Unlisten(address, reply) => {
                self.unlisten(&address);
                _ = reply.send(());
            }
            Command::Connect(dial, dialler) => {
                self.diallers.insert(dial, *dialler);
                self.schedule_attempt(dial);
            }
            Command::Resolved(dial, addresses) => self.handle_resolved(dial, addresses),
            Command::Redial(dial) => self.schedule_attempt(dial),
            Command::DialFault(dial, fault) => self.handle_dial_fault(dial, fault),
            Command::Forget(dial) => _ = self.diallers.remove(&dial),
            Command::Link { engine, link, event } => self.handle_link_event(engine, link, event),
            Command::Ended { facts, error } if error.kind() == ErrorKind::Protocol => {
                tracing::warn!(peer = facts.address, %error, "session ended");
            }
            Command::Ended { facts, error } => {
                tracing::debug!(peer = facts.address, %error, "session ended");
            }
            Command::Unheard { method, error } => {
                tracing::warn!(%method, %error, "a notification failed");
            }
            Command::Stage { engine, peer, id, len, adapter } => {
                let landing = self.engines[engine].staging.take(len, adapter.as_deref());
                self.engines[engine].update(|state| state.supply_landing(peer, id, landing));
            }
            Command::SetKeys(keys, reply) => {
                self.settings.keys = keys;
                _ = reply.send(());
            }
            Command::Drain(deadline, reply) => {
                tracing::info!("draining");
                self.gate.close_for_good();
                self.drains.push((deadline, reply));
            }
            Command::Stop => return None,
        }
        Some(())
    }

    fn drain(&mut self) {
        let busy = self.engines.iter().filter(|engine| !engine.update(|state| state.drain()));
        let done = busy.count() == 0 && self.gate.is_drained();
        for (_, reply) in self.drains.extract_if(.., |(deadline, _)| done || *deadline <= self.now)
        {
            _ = reply.send(done);
        }
    }

    fn transport_of(&self, scheme: &str) -> Result<usize, Fault> {
        let found = self.transports.iter().position(|transport| transport.scheme() == scheme);
        found.ok_or_else(|| Fault::new(FaultKind::Unavailable, format!("no {scheme} transport")))
    }
}

/// Moves `engine` if its driver is late, and returns when to check again.
fn stand_in(engine: &Engine, now: Instant) -> Instant {
    let late = engine.due() + GRACE;
    if now < late {
        return late;
    }
    engine.update(|state| {
        // Afresh: a call may have been made since the step began.
        let now = (engine.clock)();
        state.maintain(now);
        for _ in 0..STAND_IN_POLLS {
            state.flush();
            state.poll();
        }
        state.run_timers(now);
        now + if state.is_stopped() { TICK } else { STAND_IN_PERIOD }
    })
}

impl Drop for Control {
    fn drop(&mut self) {
        for engine in &self.engines {
            let lanes = engine.update(|state| {
                state.stop();
                state.take_lanes()
            });
            drop(lanes);
            engine.staging.clear();
        }
    }
}
