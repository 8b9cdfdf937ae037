//! Gets each connection a link: at first, after a link fails, and after the server is lost.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{
    Command, Control,
    host::{Hint, TransportHost},
    itinerary::{Destination, Itinerary},
    messages::Wish,
};
use crate::{
    Error, ErrorKind, Settings,
    engine::{PeerKey, Plan},
    transport::{Address, Exposure, Fault, FaultKind, LinkInfo, Purpose, Target, Ticket},
};

const FIRST_BACK_OFF: Duration = Duration::from_millis(10);
/// Short enough that a session has several chances to resume within the peer timeout.
const LONGEST_BACK_OFF: Duration = Duration::from_millis(500);
/// An attempt to resume gets this share of the peer timeout, since a lost request to connect is
/// only sent again after seconds.
const RESUME_ATTEMPTS: u32 = 3;

/// Lives as long as its connection, and has at most one attempt under way.
pub(crate) struct Dialler {
    engine: usize,
    class: usize,
    pub(super) peer: PeerKey,
    destination: Destination,
    itinerary: Itinerary,
    /// Why the session has its transport.
    reason: String,
    plan: Plan,
    deadline: Instant,
    failures: u32,
    not_before: Instant,
    /// Whoever waits for the first attempt.
    first: Option<oneshot::Sender<Result<(), Error>>>,
}

impl Dialler {
    pub(crate) fn new(
        (engine, class): (usize, usize),
        peer: PeerKey,
        destination: Destination,
        first: oneshot::Sender<Result<(), Error>>,
        now: Instant,
    ) -> Self {
        Self {
            engine,
            class,
            peer,
            destination,
            itinerary: Itinerary::default(),
            reason: String::new(),
            plan: Plan::NewSession,
            deadline: now,
            failures: 0,
            not_before: now,
            first: Some(first),
        }
    }

    pub(super) fn wish(&self, settings: &Settings, exposure: Exposure) -> Wish {
        let may_do_better = self.destination.automatic
            && self.plan == Plan::NewSession
            && matches!(exposure, Exposure::Loopback | Exposure::Network)
            && !settings.require_encryption
            && !self.itinerary.enquired;
        match (may_do_better, settings.tcp_fallback) {
            (false, _) => Wish::ThisLink,
            (true, true) => Wish::FabricIfAny,
            (true, false) => Wish::FabricOnly,
        }
    }

    pub(super) fn expected_node(&self) -> Option<u128> {
        self.itinerary.named_by()
    }

    pub(super) fn reason(&self) -> String {
        match self.itinerary.to_string() {
            _ if self.plan != Plan::NewSession => self.reason.clone(),
            _ if !self.destination.automatic => "the address names it".into(),
            failures if failures.is_empty() => "it is the fastest".into(),
            failures if self.expected_node().is_some() => {
                format!("the server named this address, after {failures}")
            }
            failures => failures,
        }
    }
}

/// What a scheduled dial does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Retry {
    NewAttempt,
    SameAddress,
}

impl Control {
    pub(super) fn dialler(&self, dial: u64) -> Result<&Dialler, Error> {
        self.diallers.get(&dial).ok_or_else(Error::closed)
    }

    pub(super) fn schedule_attempt(&mut self, dial: u64) {
        if let Some(dialler) = self.diallers.get(&dial) {
            self.scheduled.insert((dialler.not_before, dial, Retry::NewAttempt));
        }
    }

    pub(super) fn start_due_dials(&mut self) {
        while let Some(&(at, dial, retry)) = self.scheduled.first()
            && at <= self.now
        {
            self.scheduled.pop_first();
            if retry == Retry::SameAddress || self.plan_attempt(dial).is_some() {
                self.dial_current_address(dial);
            }
        }
    }

    /// Returns whether the attempt has an address yet.
    fn plan_attempt(&mut self, dial: u64) -> Option<()> {
        let dialler = self.diallers.get_mut(&dial)?;
        let engine = &self.engines[dialler.engine];
        dialler.plan = engine.update(|state| state.plan_dial(dialler.peer))?;
        let time = attempt_time(&self.settings, dialler.plan != Plan::NewSession);
        dialler.deadline = self.now + time;
        if dialler.plan != Plan::NewSession {
            dialler.itinerary.stay();
            return Some(());
        }
        dialler.itinerary = Itinerary::new(&dialler.destination.addresses);
        let Some(resolver) = &dialler.destination.resolver else { return Some(()) };
        let (look_up, mut report) = (resolver(), Report { dial, to: Some(self.postbox.clone()) });
        engine.mailbox.spawn(Box::pin(async move {
            let late = || Error::new(ErrorKind::Unreachable, "the name was not resolved in time");
            report.send(tokio::time::timeout(time, look_up).await.unwrap_or_else(|_| Err(late())));
        }));
        None
    }

    pub(super) fn handle_resolved(&mut self, dial: u64, addresses: Result<Vec<Address>, Error>) {
        let Some(dialler) = self.diallers.get_mut(&dial) else { return };
        match addresses {
            Ok(addresses) => {
                dialler.itinerary = Itinerary::new(&addresses);
                self.dial_current_address(dial);
            }
            Err(error) => self.dial_failed(dial, error, false),
        }
    }

    fn dial_current_address(&mut self, dial: u64) {
        let Some(dialler) = self.diallers.get(&dial) else { return };
        let Some(Address { scheme, target }) = dialler.itinerary.address().cloned() else {
            return self.dial_failed(
                dial,
                Error::new(ErrorKind::Config, "it has no address"),
                true,
            );
        };
        let class = &self.settings.classes[dialler.class];
        let engine = if let Plan::Resume { hint } = dialler.plan { hint as u16 } else { 0 };
        let hint = Hint { engine, class: class.tag() };
        let ticket = Ticket {
            lane: self.layout.in_transport(dialler.engine, dialler.class),
            tos: class.tos,
            deadline: dialler.itinerary.share(self.now, dialler.deadline),
            purpose: Purpose::Dial(dial),
        };
        match self.transport_of(scheme) {
            Ok(transport) => {
                let (transport, mut host) = TransportHost::split(self, transport);
                transport.dial(&target, hint.into(), ticket, &mut host);
            }
            Err(fault) => self.handle_dial_fault(dial, fault),
        }
    }

    /// Takes a transport's word that it made no link.
    pub(super) fn handle_dial_fault(&mut self, dial: u64, fault: Fault) {
        let Some(dialler) = self.diallers.get_mut(&dial) else { return };
        if fault.kind == FaultKind::Busy {
            let again = self.now + back_off(dialler.failures, &mut self.jitter);
            dialler.failures += 1;
            if again < dialler.deadline {
                self.scheduled.insert((again, dial, Retry::SameAddress));
                return;
            }
        }
        let conclusive = fault.kind == FaultKind::NoListener;
        self.address_failed(dial, fault.into(), false, conclusive);
    }

    /// Goes on to the next address, unless the server itself has given its verdict. An error that
    /// is `conclusive` shows that the server has no session for us.
    pub(super) fn address_failed(
        &mut self,
        dial: u64,
        error: Error,
        is_verdict: bool,
        conclusive: bool,
    ) {
        let Some(dialler) = self.diallers.get_mut(&dial) else { return };
        // At an address that it named, a stranger may have answered in its place.
        let goes_on = !is_verdict || dialler.itinerary.named_by().is_some();
        if dialler.itinerary.fail(error, goes_on) {
            return self.dial_current_address(dial);
        }
        let error = dialler.itinerary.summary();
        self.dial_failed(dial, error, conclusive);
    }

    /// Takes the addresses at which the server would rather be reached.
    pub(super) fn redirect(&mut self, dial: u64, node: u128, named: Vec<(String, SocketAddr)>) {
        let address = |(scheme, socket): (String, _)| {
            let scheme = self.transports[self.transport_of(&scheme).ok()?].scheme();
            Some(Address { scheme, target: Target::Socket(socket) })
        };
        let named = named.into_iter().filter_map(address).collect();
        let Some(Dialler { itinerary, .. }) = self.diallers.get_mut(&dial) else { return };
        if !self.settings.tcp_fallback {
            let why = "the server answers over TCP, which tcp_fallback forbids";
            itinerary.note(Error::new(ErrorKind::Unreachable, why));
        }
        if itinerary.detour(node, named, self.settings.tcp_fallback) {
            return self.dial_current_address(dial);
        }
        let error = itinerary.summary();
        self.dial_failed(dial, error, false);
    }

    /// Ends an attempt.
    fn dial_failed(&mut self, dial: u64, error: Error, conclusive: bool) {
        let Some(dialler) = self.diallers.get_mut(&dial) else { return };
        dialler.not_before = self.now + back_off(dialler.failures, &mut self.jitter);
        dialler.failures += 1;
        let again = self.engines[dialler.engine].update(|state| {
            state.handle_dial_failure(dialler.peer, dialler.plan, &error, conclusive)
        });
        tracing::debug!(%error, "could not connect");
        if let Some(first) = dialler.first.take() {
            _ = first.send(Err(error));
        }
        if again {
            self.schedule_attempt(dial);
        }
    }

    pub(super) fn dial_succeeded(&mut self, dial: u64, info: &LinkInfo) {
        let Some(dialler) = self.diallers.get_mut(&dial) else { return };
        dialler.reason = dialler.reason();
        let (LinkInfo { peer, path, .. }, reason) = (info, &dialler.reason);
        let fell_back = dialler.destination.automatic
            && matches!(info.exposure, Exposure::Loopback | Exposure::Network);
        if dialler.plan != Plan::NewSession {
            tracing::warn!(peer, path, "replaced a failed link");
        } else if fell_back && dialler.itinerary.missed_a_chance() {
            tracing::warn!(peer, path, reason, "fell back to TCP, though the server has RDMA");
        } else if fell_back {
            tracing::info!(peer, path, reason, "fell back to TCP");
        } else {
            tracing::debug!(peer, path, reason, "connected");
        }
        (dialler.failures, dialler.not_before) = (0, self.now);
        if let Some(first) = dialler.first.take() {
            _ = first.send(Ok(()));
        }
    }
}

/// Reports a look-up exactly once, even if its driver has gone.
struct Report {
    dial: u64,
    to: Option<super::Postbox>,
}

impl Report {
    fn send(&mut self, addresses: Result<Vec<Address>, Error>) {
        if let Some(postbox) = self.to.take() {
            postbox.post(Command::Resolved(self.dial, addresses));
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.send(Err(Error::closed()));
    }
}

/// How long either end gives a link to be made and admitted.
pub(super) fn attempt_time(settings: &Settings, resumes: bool) -> Duration {
    let Settings { connect_timeout, peer_timeout, .. } = *settings;
    if resumes { connect_timeout.min(peer_timeout / RESUME_ATTEMPTS) } else { connect_timeout }
}

/// Doubles with each failure, less up to half at random so that clients do not move in step.
fn back_off(failures: u32, jitter: &mut fastrand::Rng) -> Duration {
    let full = LONGEST_BACK_OFF.min(FIRST_BACK_OFF * (1 << failures.min(16)));
    full.mul_f64(1.0 - jitter.f64() / 2.0)
}
