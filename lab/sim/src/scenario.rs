//! What a seed stands for: the nodes, what their users do and what goes wrong.

use std::time::Duration;

use fastrand::Rng;
use verbline_core::{ClusterKey, Engines, Idle, Settings};
use verbline_ib_model::Config;

use crate::{
    clock::{Time, micros, millis},
    dice::Dice,
    faults::{self, Episode},
    pauses::Pauses,
    workload::{self, Visit},
};

/// Nodes boot at different times before this, so that their timers are out of step.
const ALL_BOOTED: Time = millis(100);

/// How much goes wrong, which decides how much is promised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weather {
    /// No fault: calls are prompt.
    Calm,
    /// Drivers stall and processes are throttled: no call notices.
    Busy,
    /// Links also suffer, and recover well within the default `peer_timeout`: no call notices.
    Mild,
    /// Anything: calls may fail, by the rules.
    Harsh,
}

#[derive(Clone, Debug)]
pub(crate) struct NodePlan {
    pub(crate) boots: Time,
    pub(crate) settings: Settings,
    pub(crate) pool_bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub(crate) weather: Weather,
    pub(crate) adapters: Config,
    /// The most virtual time that one step of a thread takes.
    pub(crate) step_time: Duration,
    pub(crate) nodes: Vec<NodePlan>,
    pub(crate) visits: Vec<Visit>,
    pub(crate) episodes: Vec<Episode>,
    /// By node.
    pub(crate) pauses: Vec<Pauses>,
}

/// A few moments that both calls and faults cluster round. Spread evenly, a fault would hardly
/// ever meet a packet in flight.
pub(crate) struct Moments(Vec<Time>);

impl Moments {
    pub(crate) fn draw(&self, rng: &mut Rng) -> Time {
        let spread = rng.pick(&[micros(100), millis(1), millis(1), millis(200)]);
        rng.pick(&self.0) + rng.span(spread)
    }
}

impl Scenario {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        use Weather::*;
        let weather = rng.pick(&[Calm, Busy, Mild, Mild, Mild, Harsh, Harsh, Harsh, Harsh, Harsh]);
        let key = rng.one_in(30).then(|| "5a".repeat(32).parse().expect("64 digits"));
        let keys = key.map(ClusterKey::into).unwrap_or_default();
        let shared =
            Settings { keys, idle: Idle::SpinThenSleep(Duration::ZERO), ..Settings::default() };
        let count = rng.pick(&[2, 2, 2, 3, 3, 4]);
        let nodes: Vec<_> = (0..count).map(|_| NodePlan::draw(rng, weather, &shared)).collect();
        let moments = (0..rng.u32(2..6)).map(|_| ALL_BOOTED + millis(rng.u64(1..1200)));
        let moments = Moments(moments.collect());
        let episodes = faults::draw(rng, weather, &nodes, &moments);
        Self {
            weather,
            adapters: Config {
                max_inline: rng.pick(&[0, 60, 512, 512]),
                max_cqe: rng.pick(&[127, 4095, 4095]),
                last_wqe_reached: !rng.one_in(4),
                reuse_qp_numbers: rng.bool(),
                spurious_wakeups: rng.pick(&[0.0, 0.0, 0.2]),
                ..Config::default()
            },
            step_time: micros(rng.pick(&[0, 1, 4, 20])),
            visits: workload::draw(rng, weather, &nodes, &moments),
            pauses: (0..count).map(|node| Pauses::of(node, &episodes)).collect(),
            nodes,
            episodes,
        }
    }

    /// The longest that any node waits for a silent peer, and then for a new connection.
    pub(crate) fn longest_timeouts(&self) -> Duration {
        let longest = |of: fn(&Settings) -> Duration| {
            self.nodes.iter().map(|node| of(&node.settings)).max().unwrap_or_default()
        };
        longest(|settings| settings.peer_timeout) + longest(|settings| settings.connect_timeout)
    }
}

impl NodePlan {
    fn draw(rng: &mut Rng, weather: Weather, shared: &Settings) -> Self {
        let mut settings = Settings {
            engines: Engines::Tokio(rng.pick(&[1, 1, 2])),
            max_message_size: rng.pick(&[300, 9000, 30_000, 30_000, 70_000]),
            max_half_open: rng.pick(&[1, 2, 128]),
            ..shared.clone()
        };
        if weather != Weather::Calm {
            settings.max_concurrent_calls = rng.pick(&[1, 3, 8, 1000]);
        }
        if weather != Weather::Mild && !rng.one_in(8) {
            settings.peer_timeout = millis(1000);
        }
        if weather == Weather::Harsh {
            settings.connect_timeout = millis(rng.pick(&[300, 1000, 1000, 5000]));
        }
        let boots = micros(rng.u64(..ALL_BOOTED.as_micros() as u64));
        Self { boots, settings, pool_bytes: rng.pick(&[0, 0, 0, 512 << 10]) }
    }
}
