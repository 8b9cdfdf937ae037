//! What happened in a run.

use std::{
    fmt,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use verbline_core::Error;

use crate::{
    clock::{Clock, Time},
    scenario::Scenario,
    workload::CallPlan,
};

/// Everything that the rules need to judge a run.
#[derive(Clone, Debug)]
pub struct Record {
    pub(crate) scenario: Scenario,
    /// In the order that they were made.
    pub(crate) calls: Vec<CallRecord>,
    pub(crate) connects: Vec<ConnectRecord>,
    pub(crate) handlers_started: usize,
    /// Which thread ran when.
    pub(crate) steps: Vec<(Time, usize)>,
    /// What was seen to be wrong while the run went on.
    pub(crate) seen: Vec<Violation>,
}

#[derive(Clone, Debug)]
pub(crate) struct CallRecord {
    pub(crate) plan: CallPlan,
    /// Its connection's place in [`Record::connects`].
    pub(crate) connection: usize,
    /// Whether a task of an engine made it, and so stalls with that engine's driver.
    pub(crate) on_driver: bool,
    pub(crate) made: Time,
    pub(crate) ended: Option<(Time, Outcome)>,
    pub(crate) handlers: Vec<HandlerRecord>,
}

#[derive(Clone, Debug)]
pub(crate) struct ConnectRecord {
    pub(crate) client: usize,
    pub(crate) server: usize,
    pub(crate) during: Range<Time>,
    pub(crate) outcome: Outcome,
}

#[derive(Clone)]
pub(crate) enum Outcome {
    Succeeded,
    Failed(Error),
    /// By its user, or with its task.
    Dropped,
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Succeeded => f.write_str("Succeeded"),
            Self::Dropped => f.write_str("Dropped"),
            Self::Failed(error) => {
                // The advice after the cause can quote the real process, and would not repeat.
                let text = format!("{error:?}");
                let cause = text.split(';').next().unwrap_or_default();
                write!(f, "Failed({cause}, may_have_run: {})", error.may_have_run())
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct HandlerRecord {
    /// How many handlers started before it.
    pub(crate) turn: usize,
    pub(crate) started: Time,
    /// When it returned or was dropped.
    pub(crate) ended: Option<Time>,
    pub(crate) replied: bool,
}

/// What a run is held to. `README.md` states each rule in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Rule {
    EndsInTime,
    RunsAtMostOnce,
    OutcomeIsTrue,
    BytesAreIntact,
    SmallCallsKeepOrder,
    SilenceIsNoticed,
    MildFaultsAreHidden,
    NoWakeUpIsLost,
    ClientsRecover,
    AllIsReturned,
    VerbsContractHolds,
}

/// A broken rule.
#[derive(Clone, Debug)]
pub struct Violation {
    /// Which.
    pub rule: Rule,
    /// The evidence.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.rule, self.detail)
    }
}

impl Record {
    /// The run as text: a line for each step of a thread, each connect and each call.
    pub fn trace(&self) -> String {
        let steps = self.steps.iter().map(|step| format!("{step:?}\n"));
        let connects = self.connects.iter().map(|connect| format!("{connect:?}\n"));
        let calls = self.calls.iter().map(|call| format!("{call:?}\n"));
        steps.chain(connects).chain(calls).collect()
    }
}

/// The record while it is being written, and the clock to stamp it with.
pub(crate) struct Recorder {
    pub(crate) clock: Arc<Clock>,
    record: Mutex<Record>,
}

impl Recorder {
    pub(crate) fn new(scenario: Scenario, clock: Arc<Clock>) -> Self {
        let (calls, connects, handlers_started, steps, seen) = Default::default();
        let record = Record { scenario, calls, connects, handlers_started, steps, seen };
        Self { clock, record: Mutex::new(record) }
    }

    pub(crate) fn record(&self) -> MutexGuard<'_, Record> {
        // Handlers write to it as they unwind.
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn report(&self, rule: Rule, detail: impl fmt::Display) {
        let detail = format!("at {:?}, {detail}", self.clock.now());
        self.record().seen.push(Violation { rule, detail });
    }
}
