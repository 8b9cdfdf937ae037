//! The life of a call at the end that makes it.

use std::{borrow::Cow, mem, task::Waker, time::Instant};

use super::{
    Parking, State, Timeout,
    calls::{Calls, Stage},
    peers::Peer,
};
use crate::{
    Error, ErrorKind,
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
    ) -> Option<u32> {
        let hub = &mut self.hub;
        let peer = &mut hub.peers[index as usize];
        if !peer.session.allows(request)
            || peer.has_queued_calls()
            || !peer.session.window.try_enter(Weight::SMALL)
        {
            return None;
        }
        let alone = hub.calls.wanted == 0;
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

    /// Takes a call that is large or cannot go yet, and returns its number.
    pub(super) fn queue_call(
        &mut self,
        index: u32,
        request: Cow<'_, [u8]>,
        timeout: Timeout,
    ) -> Result<u32, Error> {
        if self.stopped {
            return Err(Error::closed());
        }
        let (hub, weight) = (&mut self.hub, Weight::of(&request));
        let peer = &mut hub.peers[index as usize];
        if !peer.session.is_established() {
            peer.ask_for_link(&hub.control);
        } else if !peer.session.allows(&request) {
            return Err(request_too_large(peer.session.longest_body()));
        }
        self.solitude.count_call(hub.calls.wanted == 0);
        let call = hub.calls.open(index, Stage::Queued, weight, timeout, None);
        let body = &mut hub.calls.slot(call).body;
        if weight.is_large() {
            *body = request.into_owned();
        } else {
            body.extend_from_slice(&request);
            hub.pool.recycle(request);
        }
        let queue = if weight.is_large() { &mut peer.queued_large } else { &mut peer.queued_small };
        queue.push_back(call);
        peer.flush_later(index, &mut hub.unflushed);
        Ok(call)
    }

    /// Moves queued calls into the window. Large ones go first, since small ones could otherwise
    /// take every place; small ones still pass a large one that waits for bytes.
    pub(super) fn send_queued_calls(&mut self, index: u32) {
        let hub = &mut self.hub;
        let Peer { session, queued_small, queued_large, .. } = &mut hub.peers[index as usize];
        if !session.is_established() {
            return;
        }
        for queue in [queued_large, queued_small] {
            while let Some(&call) = queue.front() {
                let slot = hub.calls.slot(call);
                if !session.allows(&slot.body) {
                    slot.fail(request_too_large(session.longest_body()), &mut hub.inbox);
                }
                if !slot.is_pending() {
                    hub.calls.settle(call);
                } else if session.window.try_enter(slot.weight) {
                    slot.stage = Stage::Sent;
                    if slot.weight.is_large() {
                        session.send_large(call, mem::take(&mut slot.body));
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
            self.cancel(call);
            let slot = self.hub.calls.slot(call);
            let sent = slot.stage == Stage::Sent;
            let cause = match self.hub.peers[slot.peer as usize].session.is_established() {
                _ if sent => "the server is slow, stopped or cut off",
                true => {
                    "it was never sent, since the server is at max_concurrent_calls or the \
                         limit of large requests"
                }
                false => "it was never sent, since the connection was being made again",
            };
            let message = format!("no reply within the call's timeout ({timeout:?}): {cause}");
            let error = Error::new(ErrorKind::DeadlineExceeded, message).with_may_have_run(sent);
            slot.fail(error, &mut self.hub.inbox);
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
    }
}

pub(crate) fn request_too_large(longest_body: usize) -> Error {
    Error::new(ErrorKind::TooLarge, too_large("request", longest_body))
}
