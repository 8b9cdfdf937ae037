//! The half of the transport that runs under an engine's lock. It only posts and polls.

mod chain;
mod links;
mod outbox;
mod transfer;
mod windows;

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use slab::Slab;
use verbline_core::transport::{
    Close, Doorbell, Events, Lane, LinkId, View, WindowId, WindowKey, Work,
};

use self::links::Links;
pub(crate) use self::windows::BoundWindow;
use crate::{
    fork,
    mail::{Notifier, Order, PoolKey, QpName},
    pool::{BATCH, Pool},
};

/// Shorter than the time between heartbeats: see `SendBudget::start_period`.
const PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct RdmaLane {
    links: Links,
    pools: Slab<Box<Pool>>,
    orders: mpsc::Receiver<Order>,
    /// Watches the pools' completion channels.
    epoll: Arc<OwnedFd>,
    next_period: Option<Instant>,
    notifier: Notifier,
    /// Where the lane's contents go when its engine drops it, so that closed links can drain.
    heir: Option<mpsc::Sender<Self>>,
}

impl RdmaLane {
    pub(crate) fn new(
        orders: mpsc::Receiver<Order>,
        epoll: Arc<OwnedFd>,
        notifier: Notifier,
        heir: Option<mpsc::Sender<Self>>,
    ) -> Self {
        let links = Links::new(notifier.clone());
        Self { links, pools: Slab::new(), orders, epoll, next_period: None, notifier, heir }
    }

    /// Ends every link that is not draining.
    pub(crate) fn abandon(&mut self) {
        self.links.abandon();
    }

    /// Handles everything that had completed when it was called.
    #[cold]
    fn sweep(&mut self, events: &mut dyn Events) {
        for (_, pool) in &mut self.pools {
            // The bound matters under load, when the CQ never empties.
            for _ in 0..pool.shape.completions() / BATCH + 2 {
                if self.links.poll(pool, events) == 0 {
                    break;
                }
            }
        }
        self.links.report_overdue(events);
    }

    fn place_of(&self, key: PoolKey) -> usize {
        let found = self.pools.iter().find(|(_, pool)| pool.key == key);
        found.expect("a pool is added before its first link and removed after its last").0
    }

    fn link_of(&self, name: QpName) -> LinkId {
        let pool = &self.pools[self.place_of(name.pool)];
        pool.link_of(name.number).expect("a link is adopted first and forgotten last")
    }

    fn obey(&mut self, order: Order, events: &mut dyn Events) {
        match order {
            Order::AddPool(pool) => _ = self.pools.insert(pool),
            Order::RemovePool(key) => drop(self.pools.remove(self.place_of(key))),
            Order::Adopt { name, connection, qp, max_message, opening } => {
                let place = self.place_of(name.pool);
                let link = self.links.adopt(place, connection, qp, max_message, opening);
                self.pools[place].add_link(name.number, link);
            }
            Order::Open(name) => self.links.open(self.link_of(name), events),
            Order::Fail(name, fault) => self.links.fail(self.link_of(name), || fault, events),
            Order::Sweep => {}
            Order::Forget(name) => {
                let (place, link) = (self.place_of(name.pool), self.link_of(name));
                let account = self.links.forget(&mut self.pools[place], link, events);
                self.pools[place].remove_link(name.number, account);
            }
        }
    }
}

impl Lane for RdmaLane {
    fn poll(&mut self, events: &mut dyn Events) {
        if fork::in_child() {
            return;
        }
        for (place, pool) in &mut self.pools {
            self.links.poll(pool, events);
            if pool.budget.servable_waiters() > 0 {
                self.links.serve_waiters(place, pool, events);
            }
        }
        if self.links.has_overdue() {
            self.sweep(events);
        }
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Option<&mut [u8]> {
        if fork::in_child() {
            return None;
        }
        self.links.reserve(&mut self.pools, link, len)
    }

    fn commit(&mut self, _link: LinkId, doorbell: Doorbell) {
        self.links.commit(doorbell);
    }

    fn flush(&mut self) {
        if !fork::in_child() {
            self.links.flush();
        }
    }

    fn arm(&mut self) -> bool {
        fork::in_child() || !self.links.has_overdue() && self.pools.iter_mut().all(|(_, p)| p.arm())
    }

    fn maintain(&mut self, now: Instant, events: &mut dyn Events) {
        if fork::in_child() {
            return;
        }
        let new_period = self.next_period.is_none_or(|next| next <= now);
        if new_period {
            self.next_period = Some(now + PERIOD);
        }
        for (_, pool) in &mut self.pools {
            pool.take_notification();
            if new_period {
                pool.budget.start_period();
            }
        }
        let orders: Vec<_> = self.orders.try_iter().collect();
        if !orders.is_empty() {
            self.sweep(events);
            orders.into_iter().for_each(|order| self.obey(order, events));
        }
        // Core does not poll for the links that it has closed, or has yet to hear of.
        self.poll(events);
    }

    fn close(&mut self, link: LinkId, how: Close) {
        if !fork::in_child() {
            self.links.close(&mut self.pools, link, how);
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn open_window(&mut self, link: LinkId, view: View) -> Option<(WindowId, WindowKey)> {
        if fork::in_child() {
            return None;
        }
        self.links.open_window(&mut self.pools, link, view)
    }

    fn close_window(&mut self, window: WindowId, token: u64) {
        if !fork::in_child() {
            self.links.close_window(&mut self.pools, window, token);
        }
    }

    /// Posts at once, so that `flush` has only packets to think of.
    fn submit(&mut self, link: LinkId, token: u64, work: Work) {
        if !fork::in_child() {
            self.links.submit(&mut self.pools, link, token, work);
        }
    }
}

impl Drop for RdmaLane {
    fn drop(&mut self) {
        if let Some(heir) = self.heir.take().filter(|_| !fork::in_child()) {
            let empty =
                Self::new(mpsc::channel().1, self.epoll.clone(), self.notifier.clone(), None);
            // If the transport has gone first, the QPs are destroyed right here.
            _ = heir.send(std::mem::replace(self, empty));
        }
    }
}
