//! The engine's turn: flush, poll, timers and sleep.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    inbox::Inbox,
    lanes::Links,
    memory::Memory,
    peers::{Chore, Hub},
    receive::Arrivals,
    waiting::Solitude,
};
use crate::{
    Clock, Error, ErrorKind, Settings,
    buffer::Pool,
    control::Postbox,
    session::{Link, Ration, TICK, Terms},
    transport::{Doorbell, Lane},
};

/// On standby only ticks and calls poll the lanes. Each does so often enough for the heartbeats of
/// this many links.
const LINKS_PER_STANDBY_POLL: usize = 8;

/// Some 15 us on TCP, where each packet saved is worth 5, and under 1 us elsewhere.
const GATHERING_POLLS: u32 = 32;

pub(crate) struct State {
    pub(super) lanes: Vec<Box<dyn Lane>>,
    /// Those that have links, the most urgent first.
    pub(super) live_lanes: Vec<usize>,
    pub(super) polls_deferred: u32,
    /// How many of the quickest polls an empty one is worth.
    pub(crate) poll_cost: usize,
    /// How many more of the driver's turns leave what is staged.
    gathering: u32,
    pub(super) hub: Hub,
    pub(super) parking: Parking,
    pub(super) solitude: Solitude,
    pub(super) stopped: bool,
    last_tick: Instant,
    /// The data packets that the sessions had received by the last tick, and since the one before.
    received: usize,
    received_lately: usize,
}

/// What the driver is doing, which tells others when it needs waking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Parking {
    Awake,
    /// Asleep with nothing expected, so a lone caller may use the lanes without waking it.
    Standby,
    /// Asleep on armed lanes. Whoever else touches them must wake it to arm them again.
    Armed,
}

impl State {
    pub(super) fn new(
        engine: usize,
        (lanes, links): (Vec<Box<dyn Lane>>, Vec<Links>),
        settings: &Settings,
        stores: (Arc<Pool>, Memory),
        control: Postbox,
        clock: Clock,
    ) -> Self {
        Self {
            last_tick: clock(),
            hub: Hub::new(engine, links, Terms::of(settings), stores, control, clock),
            lanes,
            live_lanes: Vec::new(),
            polls_deferred: 0,
            poll_cost: 1,
            gathering: 0,
            parking: Parking::Awake,
            solitude: Solitude::new(settings.idle),
            stopped: false,
            received: 0,
            received_lately: 0,
        }
    }

    #[inline]
    pub(crate) fn inbox(&mut self) -> &mut Box<Inbox> {
        &mut self.hub.inbox
    }

    #[inline]
    pub(crate) fn needs_flush(&self) -> bool {
        !self.hub.unflushed.is_empty() || !self.hub.chores.is_empty()
    }

    /// Sends what is waiting, as far as the links take it.
    #[inline]
    pub(crate) fn flush(&mut self) {
        if self.needs_flush() {
            self.flush_peers();
        }
    }

    /// Notes that the callers in the inbox are about to be woken, and will likely call again.
    #[inline]
    pub(crate) fn expect_calls(&mut self) {
        // Never renewed, so that a flush comes however busy the callers are.
        if self.gathering == 0 && self.hub.inbox.wakers.len() > 1 {
            self.gathering = GATHERING_POLLS;
        }
    }

    /// While other threads are still collecting replies, their next calls can share a packet.
    #[inline]
    pub(crate) fn is_gathering(&mut self) -> bool {
        if self.gathering > 0 {
            let has_uncollected = u64::from(self.hub.calls.wanted) > self.hub.calls.unsettled();
            self.gathering = if has_uncollected { self.gathering - 1 } else { 0 };
        }
        self.gathering > 0
    }

    #[inline(never)]
    fn flush_peers(&mut self) {
        let mut unflushed = mem::take(&mut self.hub.unflushed);
        unflushed.retain(|&index| self.flush_peer(index));
        debug_assert!(self.hub.unflushed.is_empty(), "a peer's flush concerns no other peer");
        self.hub.unflushed = unflushed;
        if !self.hub.chores.is_empty() {
            self.do_chores();
        }
        self.live_lanes.iter().for_each(|&lane| self.lanes[lane].flush());
    }

    /// Returns whether the peer has more to send at once.
    fn flush_peer(&mut self, index: u32) -> bool {
        let Some(peer) = self.hub.peers.get_mut(index as usize) else { return false };
        // A newcomer may have taken the place of the peer that was listed.
        peer.unflushed = true;
        if !peer.is_client && peer.has_queued_calls() {
            self.send_queued_calls(index);
        }
        let peer = &mut self.hub.peers[index as usize];
        let ration = self.hub.links[peer.lane].ration;
        let more = match peer.extras {
            None => peer.session.flush(&mut self.lanes, ration),
            Some(_) => self.flush_with_extras(index, ration),
        };
        // Its memory may have shown it to be breaking the protocol.
        let Some(peer) = self.hub.peers.get_mut(index as usize) else { return false };
        peer.unflushed = more;
        if peer.congested {
            peer.relieve_congestion(index, &mut self.hub.inbox);
        }
        if self.hub.draining {
            self.see_off_if_idle(index);
        }
        more
    }

    /// Large messages, streams and emulated operations take turns to go first, so that none starves.
    #[inline(never)]
    fn flush_with_extras(&mut self, index: u32, ration: Ration) -> bool {
        self.advance_memory(index);
        let extras = self.hub.peers.get_mut(index as usize).and_then(|peer| peer.extras.as_mut());
        let Some(extras) = extras else { return false };
        extras.turn = (extras.turn + 1) % 3;
        let mut more = false;
        for turn in extras.turn..extras.turn + 3 {
            more |= match turn % 3 {
                0 => self.hub.peers[index as usize].session.flush(&mut self.lanes, ration),
                1 => self.flush_pipes(index, ration.pieces),
                _ => self.flush_emulation(index, ration.pieces),
            };
        }
        self.release_notifications(index);
        more
    }

    #[cold]
    fn do_chores(&mut self) {
        let mut links_changed = false;
        for chore in mem::take(&mut self.hub.chores) {
            match chore {
                Chore::SendUnsent(link) => self.send_unsent(link),
                Chore::Close(link, how) => {
                    self.send_unsent(link);
                    self.hub.link(link).unsent = Vec::new();
                    self.hub.links[link.lane].open -= 1;
                    self.lanes[link.lane].close(link.id, how);
                }
                Chore::CloseWindow { lane, window, slot } => {
                    self.close_window(lane, window, slot);
                    continue;
                }
                Chore::RankLanes => {}
            }
            links_changed = true;
        }
        if links_changed {
            self.rank_lanes();
        }
    }

    pub(super) fn send_unsent(&mut self, link: Link) {
        let (lane, unsent) = (&mut self.lanes[link.lane], &mut self.hub.link(link).unsent);
        if !unsent.is_empty()
            && let Some(packet) = lane.reserve(link.id, unsent.len())
        {
            packet.copy_from_slice(&mem::take(unsent));
            lane.commit(link.id, Doorbell::Now);
        }
    }

    pub(crate) fn maintain_lane(&mut self, lane: usize, now: Instant) {
        if let Some(moving) = self.lanes.get_mut(lane) {
            moving.maintain(now, &mut Arrivals { hub: &mut self.hub, lane, any_data: false });
        }
        if !self.hub.chores.is_empty() {
            self.rank_lanes();
        }
    }

    pub(crate) fn maintain(&mut self, now: Instant) {
        (0..self.lanes.len()).for_each(|lane| self.maintain_lane(lane, now));
    }

    /// Runs the timers that are due, and returns when the next one is.
    pub(crate) fn run_timers(&mut self, now: Instant) -> Instant {
        if now >= self.last_tick + TICK {
            self.maintain(now);
            self.poll();
            let elapsed = now - mem::replace(&mut self.last_tick, now);
            self.tick(elapsed);
        }
        if self.hub.calls.next_sweep(now).is_some_and(|due| due <= now) {
            self.expire_calls(now);
        }
        let next_tick = self.last_tick + TICK;
        self.hub.calls.next_sweep(now).map_or(next_tick, |sweep| sweep.min(next_tick))
    }

    fn tick(&mut self, elapsed: Duration) {
        let hub = &mut self.hub;
        let (mut silent, mut received) = (Vec::new(), 0);
        for (index, peer) in &mut hub.peers {
            received += peer.session.channel.received() as usize;
            peer.forget_unwanted_calls(&mut hub.calls);
            if peer.session.is_established() && !peer.session.handle_tick(elapsed) {
                silent.push((index as u32, peer.fault.take()));
            } else if peer.needs_flush() {
                peer.flush_later(index as u32, &mut hub.unflushed);
            }
        }
        self.received_lately = received.saturating_sub(mem::replace(&mut self.received, received));
        let timeout = hub.terms.peer_timeout;
        for (index, fault) in silent {
            let cause =
                fault.map_or("it is stopped, dead or cut off".into(), |fault| fault.message);
            let message = format!("the peer was silent for peer_timeout ({timeout:?}): {cause}");
            let reason = format!("it heard nothing from this node for {timeout:?}");
            hub.end_session(index, &Error::new(ErrorKind::PeerLost, message), &reason);
        }
        if hub.pipes.is_empty() {
            hub.calls.shrink_if_idle();
        }
        hub.complained = false;
        hub.tick_memory(elapsed);
    }

    /// Whether anything can arrive that somebody is waiting for.
    #[inline]
    pub(crate) fn expects_traffic(&self) -> bool {
        let Hub { calls, clients, greeting, memory, .. } = &self.hub;
        calls.unsettled() > 0 || !clients.is_empty() || greeting + memory.engaged > 0
    }

    /// Records that the driver is about to sleep, unless there is work.
    pub(crate) fn park(&mut self) -> Parking {
        if !self.stand_by() && !self.has_work() && self.arm_lanes() {
            self.parking = Parking::Armed;
        }
        self.parking
    }

    /// Records that the driver stops polling, if nothing is expected.
    pub(crate) fn stand_by(&mut self) -> bool {
        let may = !self.has_work() && !self.expects_traffic() && self.polls_suffice();
        self.parking = if may { Parking::Standby } else { Parking::Awake };
        may
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.needs_flush() || !self.hub.inbox.is_empty()
    }

    /// A lane without links is not polled, so staying awake for it would only spin.
    fn arm_lanes(&mut self) -> bool {
        self.lanes
            .iter_mut()
            .zip(&self.hub.links)
            .all(|(lane, links)| lane.arm() || links.open == 0)
    }

    /// Whether the lanes, left unarmed, would still be polled as fast as heartbeats come.
    fn polls_suffice(&self) -> bool {
        self.open_links() <= LINKS_PER_STANDBY_POLL * (1 + self.received_lately)
    }

    /// Returns whether the driver was asleep, in which case the caller must raise its mailbox.
    #[inline]
    pub(crate) fn unpark(&mut self) -> bool {
        mem::replace(&mut self.parking, Parking::Awake) != Parking::Awake
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Gives up the lanes of a stopped engine.
    pub(crate) fn take_lanes(&mut self) -> Vec<Box<dyn Lane>> {
        self.live_lanes.clear();
        mem::take(&mut self.lanes)
    }
}
