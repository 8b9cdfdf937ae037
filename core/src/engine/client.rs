//! The life of a call at the end that makes it.

use std::{task::Waker, time::Instant};

use super::{
    Parking, State, Timeout,
    calls::Calls,
    peers::Peer,
    slot::{Outcome, Stage},
};
use crate::{
    Error, ErrorKind, Method, Writer,
    session::{Pace, Weight},
    wire::{Frame, FrameKind, too_large},
};

impl State {
    /// Sends a small request if nothing stands in its way, and returns the call's number.
    #[inline(always)]
    pub(super) fn try_send_call(
        &mut self,
        index: u32,
        request: &[u8],
        timeout: Timeout,
        task: Option<u32>,
        alone: bool,
    ) -> Option<u32> {
        let hub = &mut self.hub;
        let peer = &mut hub.peers[index as usize];
        if request.len() > peer.fast_limit || !peer.session.window.try_enter(Weight::SMALL) {
            return None;
        }
        self.solitude.count_call(alone);
        let call = hub.calls.open(index, Stage::Sent, Weight::SMALL, timeout, task);
        let pace =
            if alone || self.parking == Parking::Armed { Pace::Alone } else { Pace::Batched };
        let frame = Frame { kind: FrameKind::Request, call, body: request };
        if !peer.session.send_whole(&mut self.lanes, frame, pace) {
            peer.flush_later(index, &mut hub.unflushed);
        }
        Some(call)
    }

    /// Takes any sealed request, and returns the call's number. A run of notifications shares a
    /// doorbell, since none waits for the one before.
    pub(super) fn send_or_queue_call(
        &mut self,
        index: u32,
        request: &mut Writer<'_>,
        timeout: Timeout,
        notifies: bool,
    ) -> Result<u32, Error> {
        self.hub.calls.expect(timeout);
        let alone = !notifies && self.hub.calls.wanted == 0;
        let sent =
            request.whole().and_then(|it| self.try_send_call(index, it, timeout, None, alone));
        sent.map_or_else(|| self.queue_call(index, request, timeout), Ok)
    }

    /// Takes a call that is large or cannot go yet.
    fn queue_call(
        &mut self,
        index: u32,
        request: &mut Writer<'_>,
        timeout: Timeout,
    ) -> Result<u32, Error> {
        if self.stopped {
            return Err(Error::closed());
        }
        let large = request.whole().is_none().then(|| request.take().expect("it is sealed"));
        let len = large.as_ref().map_or(request.whole().map_or(0, <[u8]>::len), |body| body.size());
        let hub = &mut self.hub;
        let peer = &mut hub.peers[index as usize];
        if !peer.session.is_established() {
            peer.ask_for_link(&hub.control);
        } else if !peer.session.allows(len) {
            return Err(request_too_large(peer.session.longest_body()));
        }
        self.solitude.count_call(hub.calls.wanted == 0);
        let call = hub.calls.open(index, Stage::Queued, Weight::of(len), timeout, None);
        if let Some(body) = large {
            hub.calls.slot(call).put_body(body);
            peer.queued_large.push_back(call);
        } else {
            hub.calls.slot(call).body.extend_from_slice(request.whole().unwrap_or_default());
            peer.queued_small.push_back(call);
        }
        peer.reconsider_fast_path();
        peer.flush_later(index, &mut hub.unflushed);
        Ok(call)
    }

    /// Makes `call` a notification, which ends as soon as the link has taken it.
    pub(super) fn note_notification(&mut self, call: u32, method: &'static Method) {
        let hub = &mut self.hub;
        hub.calls.watches.note_notification(call, method);
        let slot = hub.calls.slot(call);
        let peer = &mut hub.peers[slot.peer as usize];
        if slot.stage == Stage::Sent && peer.session.flush_small(&mut self.lanes) {
            slot.outcome = Outcome::Ended;
        } else {
            slot.outcome = Outcome::Watched;
            peer.extras.get_or_insert_default().notifications.push(call);
        }
    }

    /// Ends the notifications that the link has taken.
    pub(super) fn release_notifications(&mut self, index: u32) {
        let hub = &mut self.hub;
        let Peer { session, extras: Some(extras), .. } = &mut hub.peers[index as usize] else {
            return;
        };
        if extras.notifications.is_empty() || !session.flush_small(&mut self.lanes) {
            return;
        }
        extras.notifications.retain(|&call| {
            // One that has been answered meanwhile may have left its slot to another call.
            let Some(_) = hub.calls.watches.notification(call) else { return false };
            let slot = hub.calls.slot(call);
            let waits = slot.is_pending() && slot.peer == index;
            if waits && slot.stage == Stage::Sent && !session.is_sending(call) {
                slot.conclude(Outcome::Ended, &mut hub.inbox);
                return false;
            }
            waits
        });
    }

    /// Moves queued calls into the window. Large ones go first, since small ones could otherwise
    /// take every place; small ones still pass a large one that waits for bytes.
    pub(super) fn send_queued_calls(&mut self, index: u32) {
        let hub = &mut self.hub;
        let Peer { session, queued_small, queued_large, .. } = &mut hub.peers[index as usize];
        if !session.is_established() {
            return;
        }
        let mut large = Vec::new();
        for queue in [queued_large, queued_small] {
            while let Some(&call) = queue.front() {
                let slot = hub.calls.slot(call);
                if !session.allows(slot.body.len().max(slot.weight.bytes())) {
                    slot.fail(request_too_large(session.longest_body()), &mut hub.inbox);
                }
                if !slot.is_pending() {
                    hub.calls.settle(call);
                } else if session.window.try_enter(slot.weight) {
                    slot.stage = Stage::Sent;
                    if slot.weight.is_large() {
                        large.push((call, slot.take_body()));
                    } else {
                        let frame = Frame { kind: FrameKind::Request, call, body: &slot.body };
                        session.send_whole(&mut self.lanes, frame, Pace::Batched);
                        slot.body.clear();
                    }
                } else {
                    break;
                }
                queue.pop_front();
            }
        }
        hub.peers[index as usize].reconsider_fast_path();
        large.into_iter().for_each(|(call, body)| self.send_large(index, call, body));
    }

    /// Lets go of a call whose future was dropped, and returns its waker.
    pub(super) fn abandon_call(&mut self, call: u32) -> Option<Waker> {
        let slot = self.hub.calls.slot(call);
        let waker = slot.forget_waiter();
        if slot.is_pending() {
            self.cancel(call);
        }
        self.hub.calls.release(call, Vec::new());
        waker
    }

    /// Ends a call with `why`, unless it has ended.
    pub(super) fn give_up_call(&mut self, call: u32, why: Error) {
        if self.hub.calls.slot(call).is_pending() {
            self.cancel(call);
            let slot = self.hub.calls.slot(call);
            slot.fail(why.with_may_have_run(slot.stage == Stage::Sent), &mut self.hub.inbox);
        }
    }

    fn cancel(&mut self, call: u32) {
        let slot = self.hub.calls.slot(call);
        let (index, stage) = (slot.peer, slot.stage);
        let peer = &mut self.hub.peers[index as usize];
        if stage == Stage::Sent {
            peer.session.cancel(&mut self.lanes, call);
        }
        peer.flush_later(index, &mut self.hub.unflushed);
    }

    pub(super) fn expire_calls(&mut self, now: Instant) {
        for (call, timeout) in self.hub.calls.sweep(now) {
            let slot = self.hub.calls.slot(call);
            let cause = match self.hub.peers[slot.peer as usize].session.is_established() {
                _ if slot.stage != Stage::Queued => "the peer is slow, stopped or cut off",
                true => {
                    "it was never sent, since the server is at max_concurrent_calls or the \
                         limit of large requests"
                }
                false => "it was never sent, since the connection was being made again",
            };
            let message = format!("no reply within the call's timeout ({timeout:?}): {cause}");
            self.give_up_call(call, Error::new(ErrorKind::DeadlineExceeded, message));
        }
    }
}

impl Peer {
    /// Frees the slots of queued calls that have timed out or been dropped.
    pub(super) fn forget_unwanted_calls(&mut self, calls: &mut Calls) {
        for queue in [&mut self.queued_small, &mut self.queued_large] {
            queue.retain(|&call| {
                let wanted = calls.slot(call).is_pending();
                if !wanted {
                    calls.settle(call);
                }
                wanted
            });
        }
        self.reconsider_fast_path();
    }
}

pub(crate) fn request_too_large(longest_body: usize) -> Error {
    Error::new(ErrorKind::TooLarge, too_large("request", longest_body))
}
