//! What goes wrong in a run, and for how long.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use verbline_ib_model::{Network, Verb};

use crate::{
    clock::{Time, micros, millis},
    dice::Dice,
    scenario::{Moments, NodePlan, Weather},
};

/// The longest outage of a port that counts as mild.
const SHORT_FLAP: Duration = millis(200);

const FALLIBLE: [Verb; 24] = {
    use Verb::*;
    [
        QueryDevice,
        QueryPort,
        AllocPd,
        RegMr,
        CreateCompChannel,
        CreateCq,
        ReqNotifyCq,
        CreateSrq,
        CreateQp,
        ModifyQp,
        PostSend,
        PostRecv,
        GetDevices,
        CreateEventChannel,
        CreateId,
        BindAddr,
        Listen,
        ResolveAddr,
        ResolveRoute,
        InitQpAttr,
        Connect,
        Accept,
        Establish,
        Reject,
    ]
};

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// Delay and loss, for every node.
    Network(Network),
    Partition {
        from: usize,
    },
    PortDown,
    DeviceRemoved,
    QueuePairFails,
    /// `Connection::break_link` on each of the node's connections.
    LinksBroken,
    VerbFails {
        verb: Verb,
        chance: f64,
    },
    LockedMemoryLimited {
        bytes: usize,
    },
    /// The node starts again when the episode ends, as it does after the next two.
    Killed,
    HostCrashed,
    ShutDown,
    /// As under SIGSTOP.
    Stopped,
    /// As in a handler that blocks: the control thread goes on.
    DriverStalled {
        engine: usize,
    },
    /// As under a CPU quota of a tenth.
    Throttled,
}

#[derive(Clone, Debug)]
pub(crate) struct Episode {
    pub(crate) node: usize,
    pub(crate) fault: Fault,
    pub(crate) during: Range<Time>,
}

impl Episode {
    /// Whether ending one would also end the other.
    fn collides_with(&self, other: &Self) -> bool {
        use Fault::*;
        let same_switch = match (&self.fault, &other.fault) {
            (Network(_), Network(_)) | (Partition { .. }, Partition { .. }) => true,
            (Killed | HostCrashed | ShutDown, Killed | HostCrashed | ShutDown)
            | (PortDown, PortDown)
            | (DeviceRemoved, DeviceRemoved) => self.node == other.node,
            _ => false,
        };
        same_switch && self.overlaps(&other.during)
    }

    pub(crate) fn overlaps(&self, times: &Range<Time>) -> bool {
        self.during.start <= times.end && times.start <= self.during.end
    }
}

pub(crate) fn draw(
    rng: &mut Rng,
    weather: Weather,
    nodes: &[NodePlan],
    moments: &Moments,
) -> Vec<Episode> {
    let mut episodes = Vec::<Episode>::new();
    for _ in 0..rng.u32(1..8) {
        let node = rng.usize(..nodes.len());
        let (fault, lasts) = match weather {
            Weather::Calm => break,
            Weather::Busy if episodes.len() == 2 => break,
            Weather::Busy => overload(rng, true),
            Weather::Harsh if !rng.one_in(4) => harsh(rng, nodes.len()),
            Weather::Mild | Weather::Harsh => mild(rng),
        };
        let start = moments.draw(rng);
        let episode = Episode { node, fault, during: start..start + lasts };
        // Each flap can cost an attempt to resume, so a series of them is not mild.
        let is_flap = |episode: &Episode| matches!(episode.fault, Fault::PortDown);
        let flaps_again =
            weather == Weather::Mild && is_flap(&episode) && episodes.iter().any(is_flap);
        if !flaps_again && !episodes.iter().any(|other| other.collides_with(&episode)) {
            episodes.push(episode);
        }
    }
    episodes
}

/// Longer than the shortest `peer_timeout`.
fn outlasting(rng: &mut Rng) -> Duration {
    millis(rng.u64(1000..1500))
}

fn overload(rng: &mut Rng, long: bool) -> (Fault, Duration) {
    let lasts = if long { outlasting(rng) } else { rng.span(millis(400)) };
    let engine = rng.pick(&[0, 0, 1]);
    (if rng.bool() { Fault::Throttled } else { Fault::DriverStalled { engine } }, lasts)
}

fn mild(rng: &mut Rng) -> (Fault, Duration) {
    match rng.u8(..8) {
        0 | 1 => {
            let loss = rng.pick(&[0.0, 0.002, 0.02]);
            (Fault::Network(Network { loss, ..slow_network(rng) }), millis(rng.u64(1..800)))
        }
        2..=4 => (Fault::QueuePairFails, Duration::ZERO),
        5 => (Fault::LinksBroken, Duration::ZERO),
        6 => (Fault::PortDown, rng.span(SHORT_FLAP)),
        _ => overload(rng, false),
    }
}

fn harsh(rng: &mut Rng, nodes: usize) -> (Fault, Duration) {
    let lasts = if rng.bool() { outlasting(rng) } else { rng.span(millis(1000)) };
    let fault = match rng.u8(..14) {
        0 => Fault::Network(Network {
            loss: rng.f64() / 4.0,
            management_loss: rng.f64() / 2.0,
            ..slow_network(rng)
        }),
        1 | 2 => Fault::Partition { from: rng.usize(..nodes) },
        3 => Fault::PortDown,
        4 => Fault::DeviceRemoved,
        5 => Fault::Killed,
        6 => Fault::HostCrashed,
        7 => return (Fault::ShutDown, rng.span(millis(20))),
        8 | 9 => Fault::Stopped,
        10 => Fault::LockedMemoryLimited { bytes: rng.usize(..1 << 20) },
        _ => {
            let likely = [Verb::RegMr, Verb::PostSend, Verb::PostRecv];
            let verb = if rng.bool() { rng.pick(&likely) } else { rng.pick(&FALLIBLE) };
            Fault::VerbFails { verb, chance: rng.pick(&[0.05, 0.3, 1.0]) }
        }
    };
    (fault, lasts)
}

fn slow_network(rng: &mut Rng) -> Network {
    Network {
        delay: micros(1)..=rng.span(millis(2)),
        management_delay: micros(1)..=rng.span(millis(10)),
        adapter_delay: Duration::ZERO..=rng.span(millis(1)),
        ..Network::default()
    }
}
