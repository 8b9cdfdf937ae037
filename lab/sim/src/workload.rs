//! What the users of the nodes ask for.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    clock::{Time, millis},
    dice::Dice,
    scenario::{Moments, NodePlan, Weather},
};

/// Outlasts every queue and every fault that a call is meant to survive.
pub(crate) const PATIENT: Duration = millis(20_000);
/// A payload up to this long travels as one frame, whatever its encoding adds.
pub(crate) const SMALL: usize = 8100;
/// A payload this far over `max_message_size` is beyond the allowance for framing.
const WELL_OVER: usize = 65;
/// Enough connections for their heartbeats to overrun a receive queue that is not watched.
const CROWD: usize = 400;
/// Replies of this many bytes at once make a server hold back the requests that follow.
const CONGESTING: usize = 3 << 19;

/// A user's dealings with one server: some calls, made at once.
#[derive(Clone, Debug)]
pub(crate) struct Visit {
    pub(crate) at: Time,
    pub(crate) client: usize,
    pub(crate) server: usize,
    /// Whether it runs as a task of an engine, and not on a thread of the user's.
    pub(crate) on_driver: bool,
    /// A connect that is dropped, ahead of the real one.
    pub(crate) false_start: Option<GiveUp>,
    /// Whether it takes a new connection, which replaces the one that the node keeps.
    pub(crate) reconnects: bool,
    /// Further connections, which it leaves idle for the rest of the run.
    pub(crate) idle_connections: usize,
    pub(crate) calls: Vec<CallPlan>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CallPlan {
    pub(crate) request_len: usize,
    pub(crate) reply_len: usize,
    pub(crate) handler: Behaviour,
    pub(crate) timeout: Duration,
    pub(crate) give_up: Option<GiveUp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Behaviour {
    Replies {
        after: Duration,
    },
    Panics {
        after: Duration,
    },
    Hangs,
    /// Replies once it has made a call of its own.
    Relays {
        to: usize,
    },
}

/// Drops a future after this many polls, each followed by a wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GiveUp {
    pub(crate) polls: u8,
    pub(crate) wait: Duration,
}

pub(crate) fn draw(
    rng: &mut Rng,
    weather: Weather,
    nodes: &[NodePlan],
    moments: &Moments,
) -> Vec<Visit> {
    let visit = |rng: &mut Rng| {
        // Most traffic shares one server, so that its limits are reached.
        let server = if rng.bool() { 0 } else { rng.usize(..nodes.len()) };
        let client = (server + rng.usize(1..nodes.len())) % nodes.len();
        let limit = size_limit(nodes, client, server);
        let count = if rng.one_in(12) { rng.u32(10..40) } else { rng.u32(..5) };
        let congests = count as usize * limit > CONGESTING;
        let call = |rng: &mut Rng| {
            let plan = CallPlan::draw(rng, weather, limit, nodes.len());
            CallPlan { reply_len: if congests { limit } else { plan.reply_len }, ..plan }
        };
        Visit {
            at: moments.draw(rng),
            client,
            server,
            on_driver: rng.bool(),
            false_start: rng.one_in(8).then(|| GiveUp::draw(rng)),
            reconnects: rng.one_in(8),
            idle_connections: if weather == Weather::Calm && rng.one_in(400) { CROWD } else { 0 },
            calls: (0..count).map(|_| call(rng)).collect(),
        }
    };
    (0..rng.u32(4..16)).map(|_| visit(rng)).collect()
}

pub(crate) fn size_limit(nodes: &[NodePlan], client: usize, server: usize) -> usize {
    nodes[client].settings.max_message_size.min(nodes[server].settings.max_message_size)
}

impl CallPlan {
    pub(crate) const PLAIN: Self = Self {
        request_len: 32,
        reply_len: 32,
        handler: Behaviour::Replies { after: Duration::ZERO },
        timeout: PATIENT,
        give_up: None,
    };

    fn draw(rng: &mut Rng, weather: Weather, limit: usize, nodes: usize) -> Self {
        let after = if rng.one_in(3) { rng.span(millis(200)) } else { Duration::ZERO };
        let handler = match rng.u8(..20) {
            0 | 1 => Behaviour::Hangs,
            2 => Behaviour::Panics { after },
            3 => Behaviour::Relays { to: rng.usize(..nodes) },
            _ => Behaviour::Replies { after },
        };
        let timeout = match handler {
            // Long enough that only the loss of the peer ends it sooner.
            Behaviour::Hangs if weather != Weather::Calm && rng.bool() => {
                millis(rng.u64(1200..2000))
            }
            Behaviour::Hangs => rng.span(millis(500)),
            _ if rng.one_in(6) => rng.span(millis(500)),
            _ => PATIENT,
        };
        Self {
            request_len: payload_len(rng, limit),
            reply_len: payload_len(rng, limit),
            handler,
            timeout,
            give_up: rng.one_in(6).then(|| GiveUp::draw(rng)),
        }
    }
}

impl GiveUp {
    fn draw(rng: &mut Rng) -> Self {
        let wait = if rng.one_in(4) { Duration::ZERO } else { rng.span(millis(4)) };
        Self { polls: rng.pick(&[0, 1, 1, 1, 2, 3, 5]), wait }
    }
}

fn payload_len(rng: &mut Rng, limit: usize) -> usize {
    let len = match rng.u8(..40) {
        0 => return limit + WELL_OVER + rng.usize(..200),
        1 => limit,
        2 | 3 => rng.usize(..=limit),
        // On either side of the longest frame.
        4 | 5 => rng.usize(8150..8200),
        6..10 => rng.usize(..SMALL),
        _ => rng.usize(..260),
    };
    len.min(limit)
}
