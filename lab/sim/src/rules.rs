//! Holds the record of a run against what users are promised.

use std::{collections::BTreeMap, time::Duration};

use verbline_core::ErrorKind;

use crate::{
    clock::{Time, millis},
    faults::{Episode, Fault},
    pauses::Thread,
    record::{CallRecord, ConnectRecord, Outcome, Record, Rule, Violation},
    scenario::{Scenario, Weather},
    scheduler::LONGEST_STEP,
    workload::{Behaviour, PATIENT, SMALL, size_limit},
};

/// For a driver to start a call's timeout, and again for the caller to hear of its end. Nearly all
/// of it is the scheduler's own delay.
const TIMER_SLACK: Duration = LONGEST_STEP.saturating_add(millis(1));
/// The same while the driver is stalled: the control thread steps in 20 ms after a missed tick.
const STAND_IN_SLACK: Duration = TIMER_SLACK.saturating_add(millis(120));
/// The control thread looks at handshakes once a tick.
const CONNECT_SLACK: Duration = TIMER_SLACK.saturating_add(millis(100));
/// How long the adapter of a stopped process goes on repeating what was lost.
const ADAPTER_RETRIES: Duration = millis(500);
/// What a call may take beyond its handler when nothing is wrong. A lost wake-up costs up to a
/// tick, which is 100 ms.
const PROMPT: Duration = millis(20);

/// Every rule that the run broke.
pub fn violations(record: &Record) -> Vec<Violation> {
    let (scenario, mut found) = (&record.scenario, record.seen.clone());
    let mut latest_turns = BTreeMap::new();
    for (id, call) in record.calls.iter().enumerate() {
        let ConnectRecord { client, server, .. } = record.connects[call.connection];
        let Some((ended, outcome)) = &call.ended else {
            let detail = format!("call {id} never ended: {call:?}");
            found.push(Violation { rule: Rule::EndsInTime, detail });
            continue;
        };
        let case = Case { scenario, call, client, server, ended: *ended, outcome };
        let verdicts = [
            (Rule::EndsInTime, case.ends_in_time()),
            (Rule::RunsAtMostOnce, call.handlers.len() <= 1),
            (Rule::OutcomeIsTrue, case.outcome_is_true()),
            (
                Rule::SmallCallsKeepOrder,
                case.keeps_order(latest_turns.entry(call.connection).or_default()),
            ),
            (Rule::SilenceIsNoticed, scenario.episodes.iter().all(|it| case.notices(it))),
            (Rule::MildFaultsAreHidden, scenario.weather == Weather::Harsh || case.is_unharmed()),
            (Rule::NoWakeUpIsLost, scenario.weather != Weather::Calm || case.is_prompt()),
        ];
        collect(&mut found, verdicts, || format!("call {id}, node {client} to {server}: {call:?}"));
    }
    for connect in &record.connects {
        collect(&mut found, judge_connect(scenario, connect), || format!("{connect:?}"));
    }
    found
}

fn collect<const N: usize>(
    found: &mut Vec<Violation>,
    verdicts: [(Rule, bool); N],
    detail: impl Fn() -> String,
) {
    let broken = verdicts.into_iter().filter(|(_, holds)| !holds);
    found.extend(broken.map(|(rule, _)| Violation { rule, detail: detail() }));
}

/// The latest that a timeout may be seen to end. Only the slack is stretched by pauses.
fn time_limit(
    scenario: &Scenario,
    node: usize,
    thread: Thread,
    slack: Duration,
    began: Time,
    timeout: Duration,
) -> Time {
    let pauses = &scenario.pauses[node];
    pauses.after_running(thread, pauses.after_running(thread, began, slack) + timeout, slack)
}

fn judge_connect(scenario: &Scenario, connect: &ConnectRecord) -> [(Rule, bool); 2] {
    let ConnectRecord { client, server, during, outcome } = connect;
    let timeout = scenario.nodes[*client].settings.connect_timeout;
    let limit =
        time_limit(scenario, *client, Thread::EveryDriver, CONNECT_SLACK, during.start, timeout);
    // A connect is one attempt: it has no session yet that could outlive its link.
    let lost_its_link = scenario.episodes.iter().any(|it| {
        matches!(it.fault, Fault::PortDown | Fault::QueuePairFails)
            && [*client, *server].contains(&it.node)
            && it.overlaps(during)
    });
    // A handshake that was cut without a word keeps its place at the server for `connect_timeout`.
    let settings = &scenario.nodes[*server].settings;
    let recently = during.start.saturating_sub(settings.connect_timeout)..during.end;
    let found_no_place = matches!(outcome, Outcome::Failed(it) if it.to_string().contains("half-open"))
        && scenario
            .episodes
            .iter()
            .any(|it| matches!(it.fault, Fault::PortDown) && it.overlaps(&recently));
    let may_fail = scenario.weather == Weather::Harsh || lost_its_link || found_no_place;
    [
        (Rule::EndsInTime, during.end <= limit),
        (Rule::MildFaultsAreHidden, may_fail || !matches!(outcome, Outcome::Failed(_))),
    ]
}

/// A call that has ended.
struct Case<'a> {
    scenario: &'a Scenario,
    call: &'a CallRecord,
    client: usize,
    server: usize,
    ended: Time,
    outcome: &'a Outcome,
}

impl Case<'_> {
    /// A caller that gives up looks at its call only now and then.
    fn is_awaited(&self) -> bool {
        self.call.plan.give_up.is_none()
    }

    fn ends_in_time(&self) -> bool {
        let CallRecord { plan, made, on_driver, .. } = *self.call;
        let within = |thread, slack| {
            self.ended <= time_limit(self.scenario, self.client, thread, slack, made, plan.timeout)
        };
        !self.is_awaited()
            || within(Thread::EveryDriver, TIMER_SLACK)
                && (on_driver || within(Thread::Control, STAND_IN_SLACK))
    }

    fn outcome_is_true(&self) -> bool {
        let CallRecord { plan, made, handlers, .. } = self.call;
        let replied = handlers.iter().any(|handler| handler.replied);
        let limit = size_limit(&self.scenario.nodes, self.client, self.server);
        let error = match self.outcome {
            Outcome::Dropped => return true,
            Outcome::Succeeded => return replied && plan.request_len.max(plan.reply_len) <= limit,
            Outcome::Failed(error) => error,
        };
        let kind_fits = match error.kind() {
            ErrorKind::DeadlineExceeded => self.ended >= *made + plan.timeout,
            ErrorKind::TooLarge if error.may_have_run() => replied && plan.reply_len > limit,
            ErrorKind::TooLarge => plan.request_len > limit,
            ErrorKind::Panicked => {
                matches!(plan.handler, Behaviour::Panics { .. }) && !handlers.is_empty()
            }
            ErrorKind::Closed => self.scenario.episodes.iter().any(|it| {
                matches!(it.fault, Fault::ShutDown)
                    && it.node == self.client
                    && it.during.contains(&self.ended)
            }),
            ErrorKind::PeerLost
            | ErrorKind::Unreachable
            | ErrorKind::Unavailable
            | ErrorKind::Resources => true,
            _ => false,
        };
        kind_fits && (error.may_have_run() || handlers.is_empty())
    }

    /// `latest_turn` is that of the connection's last call that later ones must follow.
    fn keeps_order(&self, latest_turn: &mut usize) -> bool {
        let Some(handler) =
            self.call.handlers.first().filter(|_| self.call.plan.request_len <= SMALL)
        else {
            return true;
        };
        let in_order = handler.turn >= *latest_turn;
        // A call that was lost with its session has no place among those of the next.
        if self.scenario.weather != Weather::Harsh || matches!(self.outcome, Outcome::Succeeded) {
            *latest_turn = handler.turn;
        }
        in_order
    }

    /// Whether each end let go of a running call in time, if `episode` silenced the other.
    fn notices(&self, episode: &Episode) -> bool {
        let Episode { node, fault, during } = episode;
        let Some(handler) = self.call.handlers.first().filter(|it| it.started < during.start)
        else {
            return true;
        };
        let notices = |watcher: usize, peer: usize, let_go: Option<Time>| {
            let (silent_from, silent_until) = match *fault {
                Fault::Killed | Fault::HostCrashed if *node == peer => (during.start, Time::MAX),
                Fault::Stopped if *node == peer => {
                    (during.start + self.retries_before(during.start), during.end)
                }
                Fault::PortDown | Fault::DeviceRemoved if [watcher, peer].contains(node) => {
                    (during.start, during.end)
                }
                Fault::Partition { from }
                    if [(watcher, peer), (peer, watcher)].contains(&(*node, from)) =>
                {
                    (during.start, during.end)
                }
                _ => return true,
            };
            let timeout = self.scenario.nodes[watcher].settings.peer_timeout;
            let limit = self.scenario.pauses[watcher].after_running(
                Thread::EveryDriver,
                silent_from,
                timeout,
            );
            silent_until < limit || let_go.is_some_and(|time| time <= limit)
        };
        self.client == self.server
            || notices(self.server, self.client, handler.ended)
                && (!self.is_awaited() || notices(self.client, self.server, Some(self.ended)))
    }

    /// How long after `time` a packet that was posted before it can still arrive.
    fn retries_before(&self, time: Time) -> Duration {
        let recently = time.saturating_sub(ADAPTER_RETRIES)..time + millis(10);
        let loses = |it: &Episode| {
            matches!(it.fault, Fault::Network(_) | Fault::Partition { .. } | Fault::PortDown)
        };
        let lossy = self.scenario.episodes.iter().any(|it| loses(it) && it.overlaps(&recently));
        if lossy { ADAPTER_RETRIES } else { Duration::ZERO }
    }

    /// Whether any error is one that the call itself asked for.
    fn is_unharmed(&self) -> bool {
        let Outcome::Failed(error) = self.outcome else { return true };
        match error.kind() {
            ErrorKind::TooLarge | ErrorKind::Panicked => true,
            ErrorKind::DeadlineExceeded => self.call.plan.timeout < PATIENT,
            _ => false,
        }
    }

    /// Large requests are left out: they wait for each other by design.
    fn is_prompt(&self) -> bool {
        let CallRecord { plan, made, .. } = self.call;
        match plan.handler {
            Behaviour::Replies { after } | Behaviour::Panics { after } => {
                !self.is_awaited()
                    || plan.request_len > SMALL
                    || self.ended <= *made + after + PROMPT
            }
            Behaviour::Hangs | Behaviour::Relays { .. } => true,
        }
    }
}
