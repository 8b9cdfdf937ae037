//! The life of a lane's links, and the packets on them.

mod one_sided;

use std::{io, mem, sync::Arc};

use slab::Slab;
use verbline_core::transport::{Close, Doorbell, Events, Fault, LinkId};

use super::{chain::Chain, outbox::Outbox, windows::OpenWindow};
use crate::{
    explain,
    mail::{ConnectionKey, Notice, Notifier, Opening},
    pool::{Account, Completion, Need, Pool, SendId},
    verbs::{QueuePair, Requests},
};

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Core does not know of it yet.
    Adopted,
    Open,
    /// Open, but a change of a window is not posted yet, and no packet may overtake it.
    Fenced,
    /// A post failed. Core hears of it after the packets that are still in the CQ.
    Broken,
    /// Core has closed it, and its last sends are under way.
    Draining,
    /// The control side is tearing the QP down, and completions may still come.
    Released,
    /// Only the id is left, until core closes it.
    Destroyed,
}

impl State {
    fn is_working(self) -> bool {
        matches!(self, Self::Open | Self::Fenced)
    }
}

/// What came up in a call that had no events to report it to.
enum Overdue {
    Broken(LinkId, io::Error),
    Completed(u64, Result<u64, Fault>),
}

struct Link {
    state: State,
    /// Between `Events::opened` and `Lane::close`.
    held_by_core: bool,
    account: Account,
    max_inline: u16,
    max_message: u32,
    /// Its place in the lane's pools.
    pool: u32,
    /// Until it is released.
    qp: Option<Arc<QueuePair>>,
    /// From its first window or transfer. It is dropped after the QP, which may use its memory.
    outbox: Option<Box<Outbox>>,
    connection: ConnectionKey,
    opening: Option<Box<Opening>>,
}

pub(super) struct Links {
    /// They hold their QPs, and so are dropped first.
    windows: Slab<OpenWindow>,
    links: Slab<Link>,
    chain: Chain,
    requests: Requests,
    overdue: Vec<Overdue>,
    notifier: Notifier,
}

impl Links {
    pub(super) fn new(notifier: Notifier) -> Self {
        Self {
            windows: Slab::new(),
            links: Slab::new(),
            chain: Chain::new(),
            requests: Requests::default(),
            overdue: Vec::new(),
            notifier,
        }
    }

    #[inline]
    pub(super) fn reserve<'a>(
        &'a mut self,
        pools: &'a mut Slab<Box<Pool>>,
        id: LinkId,
        len: usize,
    ) -> Option<&'a mut [u8]> {
        if self.chain.link().is_some_and(|other| other != id) {
            self.flush();
        }
        let link = self.links.get_mut(id as usize).filter(|link| link.state == State::Open)?;
        let pool = &mut pools[link.pool as usize];
        let need = if len <= link.max_inline.into() { Need::Inline } else { Need::Buffer };
        let Some(send) = pool.budget.take(id, &mut link.account, need) else {
            // The completion that the link now waits for may be one of these.
            self.flush();
            return None;
        };
        Some(self.chain.push(pool, send, len))
    }

    #[inline]
    pub(super) fn commit(&mut self, doorbell: Doorbell) {
        if doorbell == Doorbell::Now || self.chain.is_full() {
            self.flush();
        }
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        let Some(id) = self.chain.link() else { return };
        let link = &mut self.links[id as usize];
        if let Some(qp) = &link.qp
            && let Err(error) = self.chain.post(qp)
        {
            link.state = State::Broken;
            self.overdue.push(Overdue::Broken(id, error));
        }
    }

    /// Handles one batch of completions, and returns how many there were.
    #[inline]
    pub(super) fn poll(&mut self, pool: &mut Pool, events: &mut dyn Events) -> usize {
        let count = pool.fetch();
        while let Some(completion) = pool.next_completion() {
            match completion {
                Completion::Received(id, bytes) => self.deliver(id, bytes, events),
                Completion::Sent(send) => self.sent(pool, send),
                Completion::Reached(checkpoint) => self.reached(pool, checkpoint, events),
                Completion::OneSidedFailed(id) => self.one_sided_failed(pool, id, events),
                Completion::ReceiveFailed(id) => self.fail(id, || pool.completion_fault(), events),
                Completion::SendFailed(send) => {
                    pool.budget.failed(send, &mut self.links[send.link as usize].account);
                    self.fail(send.link, || pool.completion_fault(), events);
                }
                Completion::Stray => {}
            }
        }
        pool.refill(count == 0);
        count
    }

    #[inline(always)]
    fn sent(&mut self, pool: &mut Pool, send: SendId) {
        let link = &mut self.links[send.link as usize];
        pool.budget.succeeded(send, &mut link.account);
        if link.state == State::Draining && link.account.is_settled() {
            self.release(send.link);
        }
    }

    #[inline]
    fn deliver(&mut self, id: LinkId, bytes: &[u8], events: &mut dyn Events) {
        let link = &self.links[id as usize];
        match link.state {
            State::Open | State::Fenced => {}
            State::Broken if link.held_by_core => {}
            State::Adopted => {
                self.notifier.send(Notice::EarlyData(link.connection));
                self.open(id, events);
            }
            _ => return,
        }
        // An empty packet is the marker of a peer that waits for its earlier ones to complete.
        if !bytes.is_empty() {
            events.packet(id, bytes);
        }
    }

    /// Gives the longest-waiting links of one pool their turn, as far as it has room.
    #[inline(never)]
    pub(super) fn serve_waiters(&mut self, place: usize, pool: &mut Pool, events: &mut dyn Events) {
        for _ in 0..pool.budget.servable_waiters() {
            let Some(id) = pool.budget.next_waiter() else { break };
            let Some(link) = self.links.get_mut(id as usize) else { continue };
            if link.pool as usize != place || !link.account.stop_waiting() {
                continue;
            }
            if link.outbox.is_some() {
                self.post_one_sided(pool, id);
            }
            let link = &mut self.links[id as usize];
            match link.state {
                State::Open if mem::take(&mut link.account.refused_a_packet) => events.writable(id),
                State::Draining => self.signal_last_send(pool, id),
                _ => {}
            }
        }
    }

    #[inline]
    pub(super) fn has_overdue(&self) -> bool {
        !self.overdue.is_empty()
    }

    /// Call after emptying the CQs.
    pub(super) fn report_overdue(&mut self, events: &mut dyn Events) {
        let refused = |error| explain::lost(format!("the adapter refused a send: {error}"));
        for overdue in mem::take(&mut self.overdue) {
            match overdue {
                Overdue::Broken(id, error) => self.fail(id, || refused(error), events),
                Overdue::Completed(token, outcome) => events.completed(token, outcome),
            }
        }
    }

    pub(super) fn adopt(
        &mut self,
        pool: usize,
        connection: ConnectionKey,
        qp: Arc<QueuePair>,
        max_message: u32,
        opening: Box<Opening>,
    ) -> LinkId {
        self.links.insert(Link {
            state: State::Adopted,
            held_by_core: false,
            account: Account::default(),
            max_inline: qp.max_inline() as u16,
            max_message,
            pool: pool as u32,
            qp: Some(qp),
            outbox: None,
            connection,
            opening: Some(opening),
        }) as LinkId
    }

    #[cold]
    pub(super) fn open(&mut self, id: LinkId, events: &mut dyn Events) {
        let link = &mut self.links[id as usize];
        if let Some(opening) = link.opening.take() {
            link.state = State::Open;
            link.held_by_core = true;
            events.opened(id, opening.ticket, opening.info);
        }
    }

    /// Ends a link. Of its faults only the first counts: the others follow from it.
    #[cold]
    pub(super) fn fail(
        &mut self,
        id: LinkId,
        fault: impl FnOnce() -> Fault,
        events: &mut dyn Events,
    ) {
        if self.release(id) && self.links[id as usize].held_by_core {
            events.closed(id, fault());
        }
    }

    /// Gives the QP back to the control side. False if that has happened before.
    fn release(&mut self, id: LinkId) -> bool {
        if self.chain.link() == Some(id) {
            self.chain.discard();
        }
        let link = &mut self.links[id as usize];
        if link.qp.take().is_none() {
            return false;
        }
        link.state = State::Released;
        link.opening = None;
        let (connection, windows) = (link.connection, self.take_windows(id));
        self.notifier.send(Notice::Released(connection, windows));
        true
    }

    pub(super) fn close(&mut self, pools: &mut Slab<Box<Pool>>, id: LinkId, how: Close) {
        if how == Close::Drain {
            self.flush();
        }
        let link = &mut self.links[id as usize];
        link.held_by_core = false;
        match link.state {
            State::Destroyed => drop(self.links.remove(id as usize)),
            State::Open | State::Fenced if how == Close::Drain && !link.account.is_settled() => {
                link.state = State::Draining;
                self.notifier.send(Notice::Draining(link.connection));
                let pool = link.pool as usize;
                self.signal_last_send(&mut pools[pool], id);
            }
            _ => _ = self.release(id),
        }
    }

    /// Only a completion shows that the peer has a packet, so one must follow the last.
    fn signal_last_send(&mut self, pool: &mut Pool, id: LinkId) {
        self.flush();
        let account = &mut self.links[id as usize].account;
        if account.ends_unsignalled()
            && let Some(marker) = pool.budget.take(id, account, Need::Marker)
        {
            self.chain.push(pool, marker, 0);
            self.flush();
        }
    }

    /// Call once the link's QP is destroyed. Returns what the link still held.
    pub(super) fn forget(
        &mut self,
        pool: &mut Pool,
        id: LinkId,
        events: &mut dyn Events,
    ) -> Account {
        let link = &mut self.links[id as usize];
        if let Some(outbox) = link.outbox.take() {
            outbox.end(pool, &mut self.windows, events);
        }
        link.state = State::Destroyed;
        let account = mem::take(&mut link.account);
        if !link.held_by_core {
            self.links.remove(id as usize);
        }
        account
    }

    /// Ends every link that is not draining: there is no engine to tell any more.
    pub(super) fn abandon(&mut self) {
        let abandoned = self.links.iter().filter(|(_, link)| link.state != State::Draining);
        for id in abandoned.map(|(id, _)| id as LinkId).collect::<Vec<_>>() {
            self.release(id);
        }
    }
}
