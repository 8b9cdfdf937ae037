//! One run: plays a scenario, lets the nodes recover, and takes them apart.

use std::{mem, sync::Arc, time::Duration};

use fastrand::Rng;
use verbline_ib_model::{Fabric, Host, Network};

use crate::{
    clock::{Clock, Time, millis},
    faults::{Episode, Fault},
    member::Member,
    observer::Sabotage,
    record::{Record, Recorder, Rule},
    scenario::{Scenario, Weather},
    scheduler::Scheduler,
    user::{User, ip_of},
    workload::{PATIENT, Visit},
};

/// On top of a node's own timeouts: a listener rebinds and a client backs off for 0.5 s each, and a
/// closed link drains for 1 s and is flushed for 0.1 s.
const RECOVERY_SLACK: Duration = millis(1200);
/// How often a run looks whether what it waits for has happened.
const LOOK_PERIOD: Duration = millis(50);

/// Runs the scenario of `seed`, with a planted defect if one is given.
pub fn simulate(seed: u64, sabotage: Option<Sabotage>) -> Record {
    let mut rng = Rng::with_seed(seed);
    let scenario = Scenario::draw(&mut rng);
    let mut world = World::new(&scenario, rng, sabotage);
    world.play(&scenario);
    // Each stage assumes that the one before it left nothing behind.
    _ = world.wind_down(scenario.longest_timeouts() + RECOVERY_SLACK);
    for breach in world.fabric.take_breaches() {
        world.recorder.report(Rule::VerbsContractHolds, breach);
    }
    let mut record = world.recorder.record().clone();
    record.steps = mem::take(&mut world.scheduler.steps);
    record
}

struct World {
    scheduler: Scheduler,
    /// `None` while a node is down.
    members: Vec<Option<Member>>,
    hosts: Vec<Host>,
    fabric: Fabric,
    recorder: Arc<Recorder>,
    rng: Rng,
    sabotage: Option<Sabotage>,
}

enum Cue<'a> {
    Boot(usize),
    Visit(&'a Visit),
    Begin(&'a Episode),
    End(&'a Episode),
}

impl World {
    fn new(scenario: &Scenario, mut rng: Rng, sabotage: Option<Sabotage>) -> Self {
        let fabric = Fabric::simulated(rng.u64(..), scenario.adapters.clone());
        let clock = Arc::new(Clock::new(fabric.now()));
        Self {
            scheduler: Scheduler::new(scenario, clock.clone(), rng.fork()),
            members: scenario.nodes.iter().map(|_| None).collect(),
            hosts: (0..scenario.nodes.len()).map(|node| fabric.add_host(ip_of(node))).collect(),
            fabric,
            recorder: Arc::new(Recorder::new(scenario.clone(), clock)),
            rng,
            sabotage,
        }
    }

    fn play(&mut self, scenario: &Scenario) {
        let boots = scenario.nodes.iter().enumerate().map(|(node, it)| (it.boots, Cue::Boot(node)));
        let visits = scenario.visits.iter().map(|visit| (visit.at, Cue::Visit(visit)));
        let episodes = scenario.episodes.iter();
        let faults = episodes
            .flat_map(|it| [(it.during.start, Cue::Begin(it)), (it.during.end, Cue::End(it))]);
        let mut cues: Vec<_> = boots.chain(visits).chain(faults).collect();
        cues.sort_by_key(|(time, _)| *time);
        for (time, cue) in cues {
            self.run_until(time);
            match cue {
                Cue::Boot(node) => self.boot(node),
                Cue::Visit(visit) => {
                    if let Some(member) = &self.members[visit.client] {
                        member.visit(visit, &mut self.scheduler);
                    }
                }
                Cue::Begin(episode) => self.begin(episode),
                Cue::End(episode) => self.end(episode),
            }
        }
    }

    fn begin(&mut self, &Episode { node, ref fault, .. }: &Episode) {
        let host = &self.hosts[node];
        match (fault, &self.members[node]) {
            (Fault::Network(network), _) => self.fabric.set_network(network.clone()),
            (Fault::Partition { from }, _) => self.fabric.partition(host, &self.hosts[*from]),
            (Fault::PortDown, _) => host.device(0).port_down(),
            (Fault::DeviceRemoved, _) => host.device(0).remove(),
            (Fault::Killed, _) => self.kill(node),
            (Fault::HostCrashed, _) => {
                host.crash();
                self.kill(node);
            }
            (Fault::ShutDown, Some(member)) => member.node.shutdown(),
            (Fault::QueuePairFails, Some(member)) => {
                self.rng.choice(member.process.queue_pairs()).inspect(|qp| qp.fail());
            }
            (Fault::LinksBroken, Some(member)) => {
                let users = member.users.clone();
                self.scheduler.spawn_user(node, async move {
                    users.iter().for_each(|user| user.break_links())
                });
            }
            (Fault::VerbFails { verb, chance }, Some(member)) => {
                member.process.fail_at_random(*verb, *chance, libc::ENOMEM);
            }
            (Fault::LockedMemoryLimited { bytes }, Some(member)) => {
                member.process.limit_locked_memory(*bytes);
            }
            // The scheduler sees to these.
            (Fault::Stopped | Fault::DriverStalled { .. } | Fault::Throttled, _) | (_, None) => {}
        }
    }

    fn end(&mut self, &Episode { node, ref fault, .. }: &Episode) {
        let host = &self.hosts[node];
        match (fault, &self.members[node]) {
            (Fault::Network(_), _) => self.fabric.set_network(Network::default()),
            (Fault::Partition { .. }, _) => self.fabric.heal(),
            (Fault::PortDown, _) => host.device(0).port_up(),
            (Fault::DeviceRemoved, _) => host.device(0).restore(),
            (Fault::Killed | Fault::HostCrashed | Fault::ShutDown, _) => {
                self.kill(node);
                self.boot(node);
            }
            (Fault::VerbFails { verb, .. }, Some(member)) => {
                member.process.fail_at_random(*verb, 0.0, 0)
            }
            (Fault::LockedMemoryLimited { .. }, Some(member)) => {
                member.process.limit_locked_memory(usize::MAX);
            }
            _ => {}
        }
    }

    fn boot(&mut self, node: usize) {
        self.hosts[node].boot();
        let (process, seed) = (self.hosts[node].spawn(), self.rng.u64(..));
        let Self { scheduler, recorder, sabotage, .. } = self;
        self.members[node] =
            Some(Member::start(node, process, scheduler, recorder, seed, *sabotage));
    }

    fn kill(&mut self, node: usize) {
        if let Some(member) = self.members[node].take() {
            member.kill(&mut self.scheduler);
        }
    }

    /// Checks that the nodes recover from the faults, which are over, and hold on to nothing.
    fn wind_down(&mut self, recovery: Duration) -> Option<()> {
        self.start_probes(self.recorder.clock.now() + recovery);
        self.wait_for(Rule::EndsInTime, recovery * 2 + PATIENT, |world| {
            world.scheduler.has_users().then(|| "a user still waits".into())
        })?;
        self.wait_for(Rule::AllIsReturned, recovery, |world| {
            world.live().find_map(Member::held_for_calls)
        })?;

        self.check_idle_sessions();
        self.users().for_each(|user| user.hang_up());
        self.wait_for(Rule::AllIsReturned, recovery, |world| {
            world.live().find_map(Member::held_for_connections)
        })?;

        (0..self.members.len()).for_each(|node| self.scheduler.remove(node));
        self.members.clear();
        let audit = self.fabric.audit();
        if !audit.is_empty() {
            self.recorder.report(Rule::AllIsReturned, format_args!("the nodes left {audit:?}"));
        }
        Some(())
    }

    /// Has each node reach the servers that it has connections to, or else the next node.
    fn start_probes(&mut self, deadline: Time) {
        for (node, member) in self.members.iter().flatten().enumerate() {
            let mut servers = member.users[0].servers();
            if servers.is_empty() {
                servers.push((node + 1) % self.members.len());
            }
            for server in servers {
                self.scheduler.spawn_user(node, member.users[0].clone().reach(server, deadline));
            }
        }
    }

    /// No call would show the loss of an idle session, since the next one makes another.
    fn check_idle_sessions(&self) {
        let connections: usize = self.users().map(|user| user.connections()).sum();
        let sessions: usize = self.live().map(|member| member.node.stats().clients).sum();
        if sessions < connections && self.recorder.record().scenario.weather != Weather::Harsh {
            let detail = format_args!("{connections} connections have {sessions} sessions");
            self.recorder.report(Rule::MildFaultsAreHidden, detail);
        }
    }

    fn users(&self) -> impl Iterator<Item = &Arc<User>> {
        self.live().flat_map(|member| &member.users)
    }

    fn live(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().flatten()
    }

    /// Runs until there is no `complaint`. One that outlasts `limit` breaks `rule`.
    fn wait_for(
        &mut self,
        rule: Rule,
        limit: Duration,
        complaint: impl Fn(&Self) -> Option<String>,
    ) -> Option<()> {
        let deadline = self.recorder.clock.now() + limit;
        while let Some(complaint) = complaint(self) {
            let now = self.recorder.clock.now();
            if now >= deadline {
                self.recorder.report(rule, complaint);
                return None;
            }
            self.run_until(now + LOOK_PERIOD);
        }
        Some(())
    }

    fn run_until(&mut self, time: Time) {
        while self.recorder.clock.now() < time {
            self.scheduler.step(&self.fabric, time);
        }
    }
}

impl Drop for World {
    /// A node that still has links would wait for them on the real clock.
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|node| self.kill(node));
    }
}
