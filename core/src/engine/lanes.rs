//! Which of an engine's lanes are served first, and how much at a time.

use super::{State, peers::LinkSlot, receive::Arrivals};
use crate::{Class, Traffic, session::Ration, transport::MIN_PACKET};

/// How much of a large message one flush sends, which bounds how long it holds the engine. On TCP
/// this is 1 MiB with its head, in one system call.
const FULL_RATION: Ration = Ration { pieces: 18, longest: usize::MAX };
/// The same beside a more urgent class. Where a packet costs a system call, it is a whole one.
const COURTEOUS_PIECE: usize = MIN_PACKET;
/// An urgent lane that has data can keep the others from being polled this many times in a row.
const POLLS_DEFERRED: u32 = 8;
/// A poll that makes a system call takes as long as this many that do not.
const KERNEL_POLL_COST: usize = 32;

/// The engine's side of one lane.
pub(super) struct Links {
    pub(super) open: usize,
    pub(super) slots: Vec<LinkSlot>,
    pub(super) scheme: &'static str,
    priority: i8,
    /// Whether a more urgent class has a link on this engine.
    courteous: bool,
    pub(super) ration: Ration,
    /// Of the sessions that have ended or been counted.
    pub(super) traffic: Traffic,
}

impl Links {
    pub(super) fn new(scheme: &'static str, class: &Class) -> Self {
        let (open, slots, courteous, traffic) = Default::default();
        Self {
            open,
            slots,
            scheme,
            priority: class.priority,
            courteous,
            ration: FULL_RATION,
            traffic,
        }
    }
}

impl State {
    /// Takes in a bounded batch of packets, and returns whether any of them was data.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        let mut arrivals = Arrivals { hub: &mut self.hub, lane: 0, any_data: false };
        for &lane in &self.live_lanes {
            if arrivals.any_data && arrivals.hub.links[lane].courteous {
                self.polls_deferred = (self.polls_deferred + 1) % POLLS_DEFERRED;
                if self.polls_deferred != 0 {
                    break;
                }
            }
            arrivals.lane = lane;
            self.lanes[lane].poll(&mut arrivals);
        }
        arrivals.any_data
    }

    /// Follows a change in which lanes have links.
    pub(super) fn rank_lanes(&mut self) {
        let links = &mut self.hub.links;
        self.live_lanes.clear();
        self.live_lanes.extend((0..self.lanes.len()).filter(|&lane| links[lane].open > 0));
        let most_urgent = self.live_lanes.first().map(|&lane| links[lane].priority);
        for (lane, links) in self.lanes.iter_mut().zip(links) {
            links.courteous = most_urgent.is_some_and(|priority| priority > links.priority);
            lane.set_courteous(links.courteous);
            let longest = if lane.polls_the_kernel() { usize::MAX } else { COURTEOUS_PIECE };
            links.ration =
                if links.courteous { Ration { pieces: 1, longest } } else { FULL_RATION };
        }
        let costly = self.live_lanes.iter().any(|&lane| self.lanes[lane].polls_the_kernel());
        self.poll_cost = if costly { KERNEL_POLL_COST } else { 1 };
    }

    pub(super) fn open_links(&self) -> usize {
        self.hub.links.iter().map(|links| links.open).sum()
    }
}
