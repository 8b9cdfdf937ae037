//! The control side's end of each lane.

use std::{
    io,
    ops::{Index, IndexMut},
    os::fd::OwnedFd,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use rustix::event::epoll;
use verbline_core::transport::Host;

use crate::{
    lane::RdmaLane,
    mail::{Notifier, Order},
};

/// How often a lane with draining links is roused. Its engine may have no reason to poll it.
const DRAIN_POLL: Duration = Duration::from_millis(2);

pub(super) struct LaneEntry {
    orders: mpsc::Sender<Order>,
    has_mail: bool,
    /// What its engine sleeps on.
    pub(super) epoll: Arc<OwnedFd>,
    pub(super) draining_links: usize,
    /// Yields the lane once its engine has dropped it.
    orphan: mpsc::Receiver<RdmaLane>,
}

impl LaneEntry {
    /// The lane obeys by the end of the current poll.
    pub(super) fn send(&mut self, order: Order) {
        self.has_mail = self.orders.send(order).is_ok();
    }
}

#[derive(Default)]
pub(super) struct Lanes(Vec<LaneEntry>);

impl Lanes {
    pub(super) fn add(&mut self, notifier: Notifier) -> io::Result<RdmaLane> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let ((orders, inbox), (heir, orphan)) = (mpsc::channel(), mpsc::channel());
        let lane = RdmaLane::new(inbox, epoll.clone(), notifier, Some(heir));
        self.0.push(LaneEntry { orders, has_mail: false, epoll, draining_links: 0, orphan });
        Ok(lane)
    }

    /// Has every order obeyed before it returns.
    pub(super) fn deliver(&mut self, host: &mut dyn Host) {
        for (index, lane) in self.0.iter_mut().enumerate() {
            if std::mem::take(&mut lane.has_mail) {
                host.rouse(index);
            }
        }
    }

    /// Rouses the lanes that have orders or draining links, and returns when to do so again.
    pub(super) fn rouse_all_due(&mut self, now: Instant, host: &mut dyn Host) -> Option<Instant> {
        let mut next = None;
        for lane in self.0.iter_mut().filter(|lane| lane.draining_links > 0) {
            lane.has_mail = true;
            next = Some(now + DRAIN_POLL);
        }
        self.deliver(host);
        next
    }

    /// The lanes in their order, if all have been dropped.
    pub(super) fn take_orphans(&mut self) -> Option<Vec<RdmaLane>> {
        self.0.iter().map(|lane| lane.orphan.try_recv().ok()).collect()
    }
}

impl Index<usize> for Lanes {
    type Output = LaneEntry;

    fn index(&self, lane: usize) -> &LaneEntry {
        &self.0[lane]
    }
}

impl IndexMut<usize> for Lanes {
    fn index_mut(&mut self, lane: usize) -> &mut LaneEntry {
        &mut self.0[lane]
    }
}
