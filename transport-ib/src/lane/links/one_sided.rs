//! Core's windows and one-sided work, on links in every state.

use slab::Slab;
use verbline_core::transport::{Events, LinkId, View, WindowId, WindowKey, Work};

use super::{Links, Overdue, State};
use crate::{
    explain,
    lane::{
        outbox::{Change, Turn},
        transfer::Transfer,
        windows::{BoundWindow, OpenWindow},
    },
    pool::{Checkpoint, Pool, SendId},
};

impl Links {
    pub(in crate::lane) fn open_window(
        &mut self,
        pools: &mut Slab<Box<Pool>>,
        id: LinkId,
        view: View,
    ) -> Option<(WindowId, WindowKey)> {
        let link = self.links.get_mut(id as usize).filter(|link| link.state.is_working())?;
        let pool = &mut pools[link.pool as usize];
        let bound = BoundWindow::new(pool, link.qp.as_ref()?, view)?;
        let key = bound.key();
        let place =
            self.windows.insert(OpenWindow { link: Some(id), bound: Some(bound), closing: None });
        let outbox = link.outbox.get_or_insert_default();
        outbox.windows.insert(place);
        outbox.changes.push_back(Change::Bind(place));
        self.post_one_sided(pool, id);
        Some((WindowId(place as u32), key))
    }

    pub(in crate::lane) fn close_window(
        &mut self,
        pools: &mut Slab<Box<Pool>>,
        window: WindowId,
        token: u64,
    ) {
        let place = window.0 as usize;
        let window = &mut self.windows[place];
        assert!(window.closing.replace(token).is_none(), "a window was closed twice");
        let Some(id) = window.link else {
            self.windows.remove(place);
            return self.overdue.push(Overdue::Completed(token, Ok(0)));
        };
        let link = &mut self.links[id as usize];
        link.outbox.get_or_insert_default().changes.push_back(Change::Invalidate(place));
        let pool = link.pool as usize;
        self.post_one_sided(&mut pools[pool], id);
    }

    pub(in crate::lane) fn submit(
        &mut self,
        pools: &mut Slab<Box<Pool>>,
        id: LinkId,
        token: u64,
        work: Work,
    ) {
        let link = &mut self.links[id as usize];
        if link.state == State::Destroyed {
            return self.overdue.push(Overdue::Completed(token, Err(explain::interrupted())));
        }
        let pool = &mut pools[link.pool as usize];
        let Some(transfer) = Transfer::new(token, work, pool.queues.device()) else {
            return self.overdue.push(Overdue::Completed(token, Ok(0)));
        };
        link.outbox.get_or_insert_default().transfers.push_back(transfer);
        self.post_one_sided(pool, id);
    }

    /// Posts as much as there is room for. On a link that no longer works, all waits for its end.
    #[inline(never)]
    pub(super) fn post_one_sided(&mut self, pool: &mut Pool, id: LinkId) {
        // A completion frees the slots of all that was booked before it, so posts keep that order.
        if self.chain.link() == Some(id) {
            self.flush();
        }
        let link = &self.links[id as usize];
        if link.state.is_working() && link.outbox.as_ref().is_some_and(|it| it.awaits_quiet(pool)) {
            self.signal_last_send(pool, id);
        }
        let link = &mut self.links[id as usize];
        let (true, Some(qp), Some(outbox)) = (link.state.is_working(), &link.qp, &mut link.outbox)
        else {
            return;
        };
        let turn = Turn {
            pool,
            account: &mut link.account,
            requests: &mut self.requests,
            qp,
            max_message: link.max_message as usize,
            run: Checkpoint { link: id, ..Checkpoint::default() },
        };
        link.state = match outbox.post(turn, &self.windows) {
            Ok(()) if outbox.changes.is_empty() => State::Open,
            Ok(()) => {
                link.account.refused_a_packet = true;
                State::Fenced
            }
            Err(error) => {
                self.overdue.push(Overdue::Broken(id, error));
                State::Broken
            }
        };
    }

    #[inline(never)]
    pub(super) fn reached(&mut self, pool: &mut Pool, at: Checkpoint, events: &mut dyn Events) {
        if let Some(outbox) = &mut self.links[at.link as usize].outbox {
            outbox.reached(at, pool, &mut self.windows, events);
        }
        self.sent(pool, SendId { link: at.link, buffer: None, slots: at.slots });
    }

    #[cold]
    pub(super) fn one_sided_failed(&mut self, pool: &Pool, id: LinkId, events: &mut dyn Events) {
        if let Some(outbox) = &mut self.links[id as usize].outbox {
            outbox.has_failed = true;
        }
        self.fail(id, || pool.completion_fault(), events);
    }

    /// Takes the windows of a link that is being released.
    pub(super) fn take_windows(&mut self, id: LinkId) -> Vec<BoundWindow> {
        let places = self.links[id as usize].outbox.iter().flat_map(|outbox| &outbox.windows);
        places.filter_map(|&place| self.windows[place].bound.take()).collect()
    }
}
