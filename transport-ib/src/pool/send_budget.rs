//! Shares a pool's send slots and send buffers among its links, and chooses what to signal.
//!
//! A link may take a slot or a buffer only while it holds fewer than are free. So a stalled link
//! keeps at most half, and one that holds none can have the last.

use std::collections::VecDeque;

use verbline_core::transport::LinkId;

use super::{SendId, Shape};
use crate::verbs::SEND_DEPTH;

/// Half of the queue drains while the other half fills.
const SIGNAL_EVERY: u8 = SEND_DEPTH / 2;

/// What one link holds of its pool's budget.
#[derive(Default)]
pub(crate) struct Account {
    slots: u8,
    /// Those of `slots` that no signalled send follows yet.
    unsignalled: u8,
    buffers: u8,
    /// The period of its last signalled send.
    period: u8,
    wait: Wait,
    /// It waits, or waited, to send a packet, and not only for its one-sided work.
    pub(crate) refused_a_packet: bool,
}

#[derive(Default, PartialEq)]
enum Wait {
    #[default]
    None,
    /// It joins the queue with its next completion, so that a stalled link is never in the way.
    OwnCompletion,
    Queued,
}

impl Account {
    /// Whether every send is known to have reached the peer.
    pub(crate) fn is_settled(&self) -> bool {
        self.slots == 0
    }

    /// Whether it takes another send to learn the fate of the last.
    pub(crate) fn ends_unsignalled(&self) -> bool {
        self.unsignalled > 0
    }

    /// Call on a link that [`SendBudget::next_waiter`] named. False if it no longer waits.
    pub(crate) fn stop_waiting(&mut self) -> bool {
        std::mem::take(&mut self.wait) != Wait::None
    }
}

/// What a send needs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    Inline,
    Buffer,
    /// An empty send that is there to be signalled.
    Marker,
}

pub(crate) struct SendBudget {
    free_slots: usize,
    /// How many more sends may be left unsignalled. Their slots come back only when the link
    /// sends again, so they get half of the pool and no more.
    unsignalled_allowance: usize,
    /// A stack, to reuse the warmest.
    free_buffers: Vec<u16>,
    holders: Box<[Option<LinkId>]>,
    waiters: VecDeque<LinkId>,
    period: u8,
}

impl SendBudget {
    pub(crate) fn new(shape: Shape) -> Self {
        Self {
            free_slots: shape.send_slots,
            unsignalled_allowance: shape.send_slots / 2,
            free_buffers: (0..shape.send_buffers as u16).rev().collect(),
            holders: vec![None; shape.send_buffers].into(),
            waiters: VecDeque::new(),
            period: 1,
        }
    }

    /// A link's first send in a period is signalled. That way the heartbeats of idle links return
    /// their slots, and the allowance goes to the busy ones.
    pub(crate) fn start_period(&mut self) {
        self.period = self.period.wrapping_add(1);
    }

    /// Makes room for every link to wait without allocating.
    pub(crate) fn expect_links(&mut self, links: usize) {
        self.waiters.reserve(links.saturating_sub(self.waiters.len()));
    }

    /// Books one send. After `None`, the link comes out of `next_waiter` in due course.
    #[inline]
    pub(crate) fn take(
        &mut self,
        link: LinkId,
        account: &mut Account,
        need: Need,
    ) -> Option<SendId> {
        let has_slot = account.slots < SEND_DEPTH && usize::from(account.slots) < self.free_slots;
        let has_buffer =
            need != Need::Buffer || usize::from(account.buffers) < self.free_buffers.len();
        if !(has_slot && has_buffer) {
            self.refuse(link, account);
            return None;
        }
        self.book(account);

        if need == Need::Inline
            && account.unsignalled + 1 < SIGNAL_EVERY
            && account.period == self.period
            && self.unsignalled_allowance > 0
        {
            account.unsignalled += 1;
            self.unsignalled_allowance -= 1;
            return Some(SendId { link, buffer: None, slots: 0 });
        }
        let buffer = if need == Need::Buffer { self.free_buffers.pop() } else { None };
        if let Some(buffer) = buffer {
            account.buffers += 1;
            self.holders[usize::from(buffer)] = Some(link);
        }
        Some(SendId { link, buffer, slots: self.cover(account) + 1 })
    }

    /// Books a one-sided request, if the pool would then still let the link send `spare` packets.
    /// A signalled request must follow it, or be it, in the same post.
    #[inline]
    pub(crate) fn take_slot(&mut self, account: &mut Account, spare: u8) -> bool {
        let has_slot =
            account.slots < SEND_DEPTH && usize::from(account.slots + 2 * spare) < self.free_slots;
        if has_slot {
            self.book(account);
        }
        has_slot
    }

    #[inline]
    fn book(&mut self, account: &mut Account) {
        account.slots += 1;
        self.free_slots -= 1;
    }

    /// Call for each signalled request. Returns the unsignalled packets whose slots it will free.
    #[inline]
    pub(crate) fn cover(&mut self, account: &mut Account) -> u8 {
        let covered = std::mem::take(&mut account.unsignalled);
        self.unsignalled_allowance += usize::from(covered);
        account.period = self.period;
        covered
    }

    #[cold]
    fn refuse(&mut self, link: LinkId, account: &mut Account) {
        account.refused_a_packet = true;
        self.wait(link, account);
    }

    /// Has the link come out of [`next_waiter`](Self::next_waiter) in due course.
    pub(crate) fn wait(&mut self, link: LinkId, account: &mut Account) {
        match account.wait {
            Wait::None if account.slots > account.unsignalled => account.wait = Wait::OwnCompletion,
            Wait::None => self.enqueue(link, account),
            Wait::OwnCompletion | Wait::Queued => {}
        }
    }

    fn enqueue(&mut self, link: LinkId, account: &mut Account) {
        account.wait = Wait::Queued;
        self.waiters.push_back(link);
    }

    #[inline]
    pub(crate) fn succeeded(&mut self, send: SendId, account: &mut Account) {
        account.slots -= send.slots;
        self.free_slots += usize::from(send.slots);
        self.return_buffer(send.buffer, account);
        if account.wait == Wait::OwnCompletion {
            self.enqueue(send.link, account);
        }
    }

    /// The slots stay booked until [`close`](Self::close): which of the sends before this one
    /// will still be flushed into the CQ is unknown.
    pub(crate) fn failed(&mut self, send: SendId, account: &mut Account) {
        self.return_buffer(send.buffer, account);
    }

    #[inline]
    fn return_buffer(&mut self, buffer: Option<u16>, account: &mut Account) {
        if let Some(buffer) = buffer {
            account.buffers -= 1;
            self.holders[usize::from(buffer)] = None;
            self.free_buffers.push(buffer);
        }
    }

    /// Takes back all that a link holds, once its QP is destroyed and the CQ has been emptied.
    pub(crate) fn close(&mut self, link: LinkId, mut account: Account) {
        self.free_slots += usize::from(account.slots);
        self.unsignalled_allowance += usize::from(account.unsignalled);
        for buffer in 0..self.holders.len() {
            if account.buffers == 0 {
                break;
            }
            if self.holders[buffer] == Some(link) {
                self.return_buffer(Some(buffer as u16), &mut account);
            }
        }
    }

    /// How many waiters could send now.
    #[inline]
    pub(crate) fn servable_waiters(&self) -> usize {
        if self.waiters.is_empty() {
            return 0;
        }
        // A waiter may hold this many unsignalled slots, and needs more than that to be free.
        let slots = self.free_slots.saturating_sub(usize::from(SIGNAL_EVERY) - 1);
        self.waiters.len().min(self.free_buffers.len()).min(slots)
    }

    /// The link that has waited longest. It may have ended since.
    pub(crate) fn next_waiter(&mut self) -> Option<LinkId> {
        self.waiters.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    const SHAPE: Shape = Shape { receive_buffers: 24, send_buffers: 8, send_slots: 200 };

    fn take_all(budget: &mut SendBudget, link: LinkId, need: Need) -> (Account, Vec<SendId>) {
        let mut account = Account::default();
        let sends = iter::from_fn(|| budget.take(link, &mut account, need)).collect();
        (account, sends)
    }

    #[test]
    fn a_full_queue_has_signalled_sends_that_free_it() {
        let mut budget = SendBudget::new(SHAPE);
        let (mut account, sends) = take_all(&mut budget, 7, Need::Inline);
        assert_eq!(sends.len(), SEND_DEPTH.into());
        let signalled: Vec<_> = sends.into_iter().filter(|send| send.slots > 0).collect();
        assert_eq!(signalled.iter().map(|send| send.slots).collect::<Vec<_>>(), [1, SIGNAL_EVERY]);

        assert_eq!(budget.servable_waiters(), 0);
        budget.succeeded(signalled[0], &mut account);
        assert_eq!((budget.servable_waiters(), budget.next_waiter()), (1, Some(7)));
    }

    #[test]
    fn stalled_links_leave_buffers_and_the_refused_wait_in_order() {
        let mut budget = SendBudget::new(SHAPE);
        let mut links: Vec<_> =
            (0..6).map(|link| take_all(&mut budget, link, Need::Buffer)).collect();
        let taken: Vec<_> = links.iter().map(|(_, sends)| sends.len()).collect();
        assert_eq!(taken, [4, 2, 1, 1, 0, 0]);
        assert_eq!(budget.servable_waiters(), 0);

        budget.close(0, links.swap_remove(0).0);
        assert_eq!(budget.servable_waiters(), 2);
        assert_eq!([budget.next_waiter(), budget.next_waiter()], [Some(4), Some(5)]);
        assert_eq!(take_all(&mut budget, 9, Need::Buffer).1.len(), 2);
    }

    #[test]
    fn idle_links_keep_half_of_the_slots_at_most_and_a_heartbeat_returns_them() {
        let mut budget = SendBudget::new(SHAPE);
        let mut accounts: Vec<_> = iter::repeat_with(Account::default).take(5000).collect();
        let mut send_on_each = |budget: &mut SendBudget| {
            for (link, account) in (0..).zip(&mut accounts) {
                let send = budget.take(link, account, Need::Inline).expect("a slot");
                budget.succeeded(send, account);
            }
        };
        (0..3).for_each(|_| send_on_each(&mut budget));
        assert_eq!(budget.free_slots, SHAPE.send_slots / 2);
        budget.start_period();
        send_on_each(&mut budget);
        assert_eq!(budget.free_slots, SHAPE.send_slots);
    }
}
