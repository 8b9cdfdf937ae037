//! All the state of one fabric. `verbs` and `cm` add its behaviour.

mod agenda;
mod audit;
mod events;
mod process;
mod topology;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    ops::RangeInclusive,
    sync::Weak,
    time::Duration,
};

pub(crate) use agenda::{Agenda, Clock, Timer};
pub use audit::{Audit, Counters};
pub(crate) use events::{EventQueue, Unacknowledged};
pub use process::Verb;
pub(crate) use process::{Failure, PAGE, Process};
use slab::Slab;
use slotmap::{SlotMap, new_key_type};
pub(crate) use topology::{Device, Host, device_of, lid_of};

use crate::{
    Breach, Config, Network, Rule,
    breach::Outcome,
    cm,
    handle::{Handle, Object, Origin},
    shared::Shared,
    verbs,
};

new_key_type! {
    pub(crate) struct ContextKey;
    pub(crate) struct PdKey;
    pub(crate) struct ChannelKey;
    pub(crate) struct CqKey;
    pub(crate) struct SrqKey;
    pub(crate) struct QpKey;
    pub(crate) struct CmChannelKey;
    pub(crate) struct IdKey;
    pub(crate) struct CmEventKey;
}

/// Counts registrations, and is never reused. A region's lkey and rkey derive from it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MrKey(pub u32);

/// The upper 24 bits of a window's rkey. The next window gets it as soon as it is free.
pub(crate) type MwKey = usize;

// Indexes: hosts, devices and processes are never forgotten.
pub(crate) type HostKey = usize;
pub(crate) type DeviceKey = usize;
pub(crate) type ProcessKey = usize;

/// Destroyed objects stay allocated this long, so that using one is a breach and not a crash.
const GRAVEYARD_SIZE: usize = 4096;
/// One mistake in a hot loop must not fill the memory with reports.
const MAX_BREACHES: usize = 64;

pub(crate) enum Work {
    Doorbell(QpKey),
    SendTimer(QpKey),
    Flush(QpKey),
    Packet(verbs::Packet),
    CmTimer(IdKey),
    CmMessage(Box<cm::Message>),
    Resolution(IdKey),
}

pub(crate) struct World {
    pub fabric: Weak<Shared>,
    pub config: Config,
    pub network: Network,
    pub agenda: Agenda<Work>,
    pub dice: Dice,
    pub counters: Counters,
    pub breaches: Vec<Breach>,
    graveyard: VecDeque<Box<dyn Send>>,

    pub hosts: Vec<Host>,
    pub devices: Vec<Device>,
    pub processes: Vec<Process>,
    pub addresses: BTreeMap<IpAddr, DeviceKey>,
    /// Holds each pair of hosts that cannot reach each other, both ways round.
    pub partitions: BTreeSet<(HostKey, HostKey)>,

    pub contexts: SlotMap<ContextKey, verbs::Context>,
    pub pds: SlotMap<PdKey, verbs::Pd>,
    pub regions: BTreeMap<MrKey, verbs::Region>,
    pub last_region: MrKey,
    pub windows: Slab<verbs::Window>,
    pub channels: SlotMap<ChannelKey, verbs::Channel>,
    pub cqs: SlotMap<CqKey, verbs::Cq>,
    pub srqs: SlotMap<SrqKey, verbs::Srq>,
    pub qps: SlotMap<QpKey, verbs::Qp>,

    pub cm_channels: SlotMap<CmChannelKey, cm::Channel>,
    pub ids: SlotMap<IdKey, cm::Id>,
    pub cm_events: SlotMap<CmEventKey, cm::HeldEvent>,
    /// The passive id that each active id's request made, to recognise a repeated request.
    pub requests: BTreeMap<IdKey, IdKey>,
}

impl World {
    pub fn new(fabric: Weak<Shared>, seed: u64, config: Config) -> Self {
        Self {
            fabric,
            config,
            network: Network::default(),
            agenda: Agenda::new(),
            dice: Dice(fastrand::Rng::with_seed(seed)),
            counters: Counters::default(),
            breaches: Vec::new(),
            graveyard: VecDeque::new(),
            hosts: Vec::new(),
            devices: Vec::new(),
            processes: Vec::new(),
            addresses: BTreeMap::new(),
            partitions: BTreeSet::new(),
            contexts: SlotMap::default(),
            pds: SlotMap::default(),
            regions: BTreeMap::new(),
            last_region: MrKey::default(),
            windows: Slab::new(),
            channels: SlotMap::default(),
            cqs: SlotMap::default(),
            srqs: SlotMap::default(),
            qps: SlotMap::default(),
            cm_channels: SlotMap::default(),
            ids: SlotMap::default(),
            cm_events: SlotMap::default(),
            requests: BTreeMap::new(),
        }
    }

    pub fn run_instant_work(&mut self) {
        while let Some(work) = self.agenda.pop_instant() {
            self.run(work);
        }
    }

    pub fn run_until(&mut self, limit: Duration) {
        while let Some(work) = self.agenda.pop_due(limit) {
            self.run(work);
            self.run_instant_work();
        }
    }

    fn run(&mut self, work: Work) {
        match work {
            Work::Doorbell(qp) => self.doorbell_rang(qp),
            Work::SendTimer(qp) => self.send_timer_expired(qp),
            Work::Flush(qp) => self.flush(qp),
            Work::Packet(packet) => self.packet_arrived(packet),
            Work::CmTimer(id) => self.cm_timer_expired(id),
            Work::CmMessage(message) => self.cm_message_arrived(*message),
            Work::Resolution(id) => self.finish_resolution(id),
        }
    }

    pub fn origin(&self, process: ProcessKey) -> Origin {
        Origin { fabric: self.fabric.clone(), process }
    }

    /// Records a breach, unless the process is dead: a test drops its remains in any order.
    pub fn breach(&mut self, process: ProcessKey, rule: Rule, detail: impl Into<String>) {
        if !self.processes[process].killed && self.breaches.len() < MAX_BREACHES {
            self.breaches.push(Breach { rule, process, detail: detail.into() });
        }
    }

    /// Records the breach in a call's outcome, and leaves the error number.
    pub fn judge<T>(&mut self, process: ProcessKey, outcome: Outcome<T>) -> Result<T, i32> {
        outcome.map_err(|refusal| {
            if let Some((rule, detail)) = refusal.breach {
                self.breach(process, rule, detail);
            }
            refusal.errno
        })
    }

    /// The real call would never return. The model goes on, so that the test can end.
    pub fn check_acknowledged(&mut self, process: ProcessKey, events: u32, object: &str) {
        if events > 0 {
            let detail = format!("destroying {object} blocks on {events} unacknowledged events");
            self.breach(process, Rule::UnacknowledgedEvent, detail);
        }
    }

    /// Retires a destroyed object's C struct, and what that points to.
    pub fn bury<T: Object>(&mut self, handle: Handle<T>, pointees: impl Send + 'static) {
        handle.mark_destroyed();
        if self.graveyard.len() == GRAVEYARD_SIZE {
            self.graveyard.pop_front();
        }
        self.graveyard.push_back(Box::new((handle, pointees)));
    }
}

/// The fabric's one source of chance.
pub(crate) struct Dice(fastrand::Rng);

impl Dice {
    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.0.f64() < probability
    }

    pub fn delay(&mut self, range: &RangeInclusive<Duration>) -> Duration {
        let nanos = |delay: &Duration| delay.as_nanos() as u64;
        Duration::from_nanos(self.0.u64(nanos(range.start())..=nanos(range.end())))
    }

    pub fn psn(&mut self) -> u32 {
        self.0.u32(..=verbs::PSN_MASK)
    }
}
