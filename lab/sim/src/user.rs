//! Connects and calls as a program would, and records what comes of it.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
};

use futures::future::join_all;
use verbline_core::{
    Error, Grant, Node,
    transport::{Address, Target},
};

use crate::{
    clock::{Time, millis},
    memory,
    record::{CallRecord, ConnectRecord, Outcome, Recorder, Rule},
    scenario::Weather,
    service::{ScriptedClient, payload},
    workload::{CallPlan, GiveUp, Visit},
};

pub(crate) fn ip_of(node: usize) -> IpAddr {
    [10, 0, 0, node as u8 + 1].into()
}

pub(crate) fn address_of(node: usize) -> Address {
    Address { scheme: "rdma", target: Target::Socket(SocketAddr::new(ip_of(node), 7400)) }
}

pub(crate) struct User {
    pub(crate) recorder: Arc<Recorder>,
    node: Node,
    index: usize,
    /// By server.
    kept: Mutex<BTreeMap<usize, Line>>,
    idle: Mutex<Vec<Line>>,
}

#[derive(Clone)]
struct Line {
    /// Its place in the record.
    connection: usize,
    client: ScriptedClient,
}

impl User {
    pub(crate) fn new(node: Node, index: usize, recorder: Arc<Recorder>) -> Arc<Self> {
        Arc::new(Self { recorder, node, index, kept: Mutex::default(), idle: Mutex::default() })
    }

    pub(crate) async fn visit(self: Arc<Self>, visit: Visit) {
        if visit.false_start.is_some() {
            self.connect(visit.server, visit.false_start).await;
        }
        if visit.reconnects {
            self.kept.lock().unwrap().remove(&visit.server);
        }
        if let Some(line) = self.line_to(visit.server).await {
            join_all(visit.calls.iter().map(|&plan| self.call(&line, plan, visit.on_driver))).await;
        }
        for _ in 0..visit.idle_connections {
            let line = self.connect(visit.server, None).await;
            self.idle.lock().unwrap().extend(line);
        }
        if visit.idle_connections > 0 {
            self.recorder.clock.sleep(self.node.settings().peer_timeout).await;
        }
    }

    /// Calls `server` until it answers. A call that is begun after `deadline` must not fail.
    pub(crate) async fn reach(self: Arc<Self>, server: usize, deadline: Time) {
        loop {
            let is_last = self.recorder.clock.now() > deadline;
            if self.call_server(server, false).await {
                return;
            } else if is_last {
                let detail = format!("node {} cannot reach node {server}", self.index);
                return self.recorder.report(Rule::ClientsRecover, detail);
            }
            self.recorder.clock.sleep(millis(100)).await;
        }
    }

    /// Makes one plain call, and returns whether it succeeded.
    pub(crate) async fn call_server(&self, server: usize, on_driver: bool) -> bool {
        let Some(line) = self.line_to(server).await else { return false };
        self.call(&line, CallPlan::PLAIN, on_driver).await
    }

    pub(crate) fn servers(&self) -> Vec<usize> {
        self.kept.lock().unwrap().keys().copied().collect()
    }

    pub(crate) fn connections(&self) -> usize {
        self.kept.lock().unwrap().len() + self.idle.lock().unwrap().len()
    }

    pub(crate) fn break_links(&self) {
        self.kept.lock().unwrap().values().for_each(|line| line.client.as_ref().break_link());
    }

    pub(crate) fn hang_up(&self) {
        self.kept.lock().unwrap().clear();
        self.idle.lock().unwrap().clear();
    }

    async fn line_to(&self, server: usize) -> Option<Line> {
        let kept = self.kept.lock().unwrap().get(&server).cloned();
        if kept.is_some() {
            return kept;
        }
        let line = self.connect(server, None).await?;
        self.kept.lock().unwrap().insert(server, line.clone());
        Some(line)
    }

    async fn connect(&self, server: usize, give_up: Option<GiveUp>) -> Option<Line> {
        let (clock, name) = (&self.recorder.clock, format!("node {server}"));
        let began = clock.now();
        let result =
            self.await_or_drop(self.node.connect(&name, vec![address_of(server)]), give_up).await;
        let (during, outcome) = (began..clock.now(), outcome_of(&result));
        let connection = {
            let connects = &mut self.recorder.record().connects;
            connects.push(ConnectRecord { client: self.index, server, during, outcome });
            connects.len() - 1
        };
        Some(Line { connection, client: ScriptedClient::new(result?.ok()?) })
    }

    async fn call(&self, line: &Line, mut plan: CallPlan, on_driver: bool) -> bool {
        let timeout = plan.timeout;
        if let Some(inherited) = verbline::Context::current().and_then(|it| it.deadline()) {
            let left = inherited.saturating_duration_since(self.recorder.clock.read());
            plan.timeout = timeout.min(left);
        }
        let mut waiting = Waiting::begin(&self.recorder, line.connection, plan, on_driver);
        let call = waiting.call;
        // A revocation can cost the link, which milder weather must not.
        let grants =
            call.is_multiple_of(3) && self.recorder.record().scenario.weather == Weather::Harsh;
        let grant = grants.then(|| memory::grant(&line.client.as_ref().peer())).flatten();
        let request = memory::place(call, payload(call, false, plan.request_len));
        let future = line.client.perform(call, request, grant.as_ref().map(Grant::handle));
        let result = self.await_or_drop(future.timeout(timeout), plan.give_up).await;
        waiting.outcome = outcome_of(&result);
        let Some(Ok(reply)) = result else { return false };
        if reply != payload(call, true, plan.reply_len) {
            self.recorder.report(Rule::BytesAreIntact, format_args!("reply {call} is corrupt"));
        }
        true
    }

    async fn await_or_drop<F: Future>(
        &self,
        future: F,
        give_up: Option<GiveUp>,
    ) -> Option<F::Output> {
        let Some(GiveUp { polls, wait }) = give_up else { return Some(future.await) };
        let mut future = pin!(future);
        for _ in 0..polls {
            if let Poll::Ready(output) = futures::poll!(&mut future) {
                return Some(output);
            }
            self.recorder.clock.sleep(wait).await;
        }
        None
    }
}

fn outcome_of<T>(result: &Option<Result<T, Error>>) -> Outcome {
    match result {
        Some(Ok(_)) => Outcome::Succeeded,
        Some(Err(error)) => Outcome::Failed(error.clone()),
        None => Outcome::Dropped,
    }
}

/// Records the end of a call, also when its task is dropped.
struct Waiting<'a> {
    recorder: &'a Recorder,
    call: usize,
    outcome: Outcome,
}

impl<'a> Waiting<'a> {
    fn begin(recorder: &'a Recorder, connection: usize, plan: CallPlan, on_driver: bool) -> Self {
        let (calls, made) = (&mut recorder.record().calls, recorder.clock.now());
        calls.push(CallRecord {
            plan,
            connection,
            on_driver,
            made,
            ended: None,
            handlers: Vec::new(),
        });
        Self { recorder, call: calls.len() - 1, outcome: Outcome::Dropped }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let ended = (self.recorder.clock.now(), self.outcome.clone());
        self.recorder.record().calls[self.call].ended = Some(ended);
        // A driver would swallow the panic.
        if std::thread::panicking() {
            self.recorder.report(Rule::EndsInTime, format_args!("call {} panicked", self.call));
        }
    }
}
