//! Gets each connection a link: at first, after a link fails, and after the server is lost.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::{Control, host::TransportHost};
use crate::{
    Error, ErrorKind, Settings,
    engine::{PeerKey, Plan},
    transport::{Address, Fault, FaultKind, LinkInfo, Purpose, Ticket},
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
    peer: PeerKey,
    /// The addresses to try, best first.
    route: Vec<Address>,
    /// The one being tried, or the last that worked.
    current: usize,
    plan: Plan,
    deadline: Instant,
    /// Why the addresses before `current` failed.
    faults: Vec<Fault>,
    failures: u32,
    not_before: Instant,
    /// Whoever waits for the first attempt.
    first: Option<oneshot::Sender<Result<(), Error>>>,
}

impl Dialler {
    pub(crate) fn new(
        engine: usize,
        peer: PeerKey,
        route: Vec<Address>,
        first: oneshot::Sender<Result<(), Error>>,
        now: Instant,
    ) -> Self {
        Self {
            engine,
            peer,
            route,
            current: 0,
            plan: Plan::NewSession,
            deadline: now,
            faults: Vec::new(),
            failures: 0,
            not_before: now,
            first: Some(first),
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
    pub(super) fn dialled_peer(&self, dial: u64) -> Result<PeerKey, Error> {
        self.diallers.get(&dial).map(|dialler| dialler.peer).ok_or_else(Error::closed)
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

    fn plan_attempt(&mut self, dial: u64) -> Option<()> {
        let dialler = self.diallers.get_mut(&dial)?;
        dialler.plan =
            self.engines[dialler.engine].update(|state| state.plan_dial(dialler.peer))?;
        let resumes = dialler.plan != Plan::NewSession;
        if !resumes {
            dialler.current = 0;
        }
        dialler.deadline = self.now + attempt_time(&self.settings, resumes);
        Some(())
    }

    fn dial_current_address(&mut self, dial: u64) {
        let Some(dialler) = self.diallers.get(&dial) else { return };
        let (engine, deadline) = (dialler.engine, dialler.deadline);
        let Address { scheme, target } = dialler.route[dialler.current].clone();
        let hint = if let Plan::Resume { hint } = dialler.plan { hint } else { 0 };
        match self.lane_of(scheme) {
            Ok(lane) => {
                let ticket =
                    Ticket { lane: engine, tos: None, deadline, purpose: Purpose::Dial(dial) };
                let (transport, mut host) = TransportHost::split(self, lane);
                transport.dial(&target, hint, ticket, &mut host);
            }
            Err(fault) => self.handle_dial_fault(dial, fault),
        }
    }

    /// Takes a transport's word that it made no link.
    pub(super) fn handle_dial_fault(&mut self, dial: u64, mut fault: Fault) {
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
        if dialler.route.len() > 1 {
            fault.message = format!("{}: {fault}", dialler.route[dialler.current]);
        }
        dialler.faults.push(fault);
        if dialler.plan == Plan::NewSession && dialler.current + 1 < dialler.route.len() {
            dialler.current += 1;
            return self.dial_current_address(dial);
        }
        let error = summarise(&dialler.faults);
        self.dial_failed(dial, error, conclusive);
    }

    /// Ends an attempt. An error that is `conclusive` shows that the server has no session for us.
    pub(super) fn dial_failed(&mut self, dial: u64, error: Error, conclusive: bool) {
        let Some(dialler) = self.diallers.get_mut(&dial) else { return };
        dialler.faults = Vec::new();
        dialler.not_before = self.now + back_off(dialler.failures, &mut self.jitter);
        dialler.failures += 1;
        let again = self.engines[dialler.engine].update(|state| {
            state.handle_dial_failure(dialler.peer, dialler.plan, &error, conclusive)
        });
        tracing::debug!(address = %dialler.route[dialler.current], %error, "could not connect");
        if let Some(first) = dialler.first.take() {
            _ = first.send(Err(error));
        }
        if again {
            self.schedule_attempt(dial);
        }
    }

    pub(super) fn dial_succeeded(&mut self, dial: u64, info: &LinkInfo) {
        let Some(dialler) = self.diallers.get_mut(&dial) else { return };
        for passed_over in std::mem::take(&mut dialler.faults) {
            tracing::info!(reason = %passed_over, path = info.path, "used another transport");
        }
        if dialler.plan != Plan::NewSession {
            tracing::warn!(peer = info.peer, path = info.path, "replaced a failed link");
        }
        (dialler.failures, dialler.not_before) = (0, self.now);
        if let Some(first) = dialler.first.take() {
            _ = first.send(Ok(()));
        }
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

/// One error for all the addresses, of the kind that got furthest.
fn summarise(faults: &[Fault]) -> Error {
    let kinds = faults.iter().map(|fault| Error::from(fault.clone()).kind());
    let kind = kinds.max_by_key(|kind| match kind {
        ErrorKind::Unavailable => 0,
        ErrorKind::Unreachable => 1,
        _ => 2,
    });
    let messages: Vec<_> = faults.iter().map(|fault| fault.message.as_str()).collect();
    Error::new(kind.unwrap_or(ErrorKind::Unreachable), messages.join("; "))
}
