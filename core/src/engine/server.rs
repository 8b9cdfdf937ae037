//! The life of a call at the end that answers it.

use super::{
    State,
    inbox::{Caller, Inbox, Notice},
    peers::Peer,
};
use crate::{
    Body, EncodeError, Error, HandlerError,
    session::Pace,
    wire::{Frame, FrameKind, failure},
};

/// Replies may pile up to this, or to one of the largest size, before new requests wait.
const SMALLEST_BACKLOG_LIMIT: usize = 1 << 20;

/// Each of these returns whether the caller's further requests should wait for
/// [`Notice::Drained`].
impl State {
    #[inline(always)]
    pub(crate) fn reply(&mut self, caller: Caller, body: &[u8], pace: Pace) -> bool {
        self.answer(caller, FrameKind::Reply, body, pace)
    }

    #[inline(always)]
    fn answer(&mut self, caller: Caller, kind: FrameKind, body: &[u8], pace: Pace) -> bool {
        let Some(peer) = caller.peer.find(&mut self.hub.peers) else { return false };
        if !peer.session.allows(body.len()) && kind == FrameKind::Reply {
            let longest_body = peer.session.longest_body();
            return self.refuse_reply(caller, longest_body);
        }
        peer.session.window.leave(caller.weight);
        if peer.session.send_whole(&mut self.lanes, Frame { kind, call: caller.call, body }, pace) {
            return peer.congested;
        }
        peer.note_backlog(caller.peer.index, &mut self.hub.unflushed)
    }

    pub(crate) fn reply_large(&mut self, caller: Caller, body: Body) -> bool {
        let Some(peer) = caller.peer.find(&mut self.hub.peers) else { return false };
        if !peer.session.allows(body.size()) {
            let longest_body = peer.session.longest_body();
            return self.refuse_reply(caller, longest_body);
        }
        peer.session.window.leave(caller.weight);
        self.send_large(caller.peer.index, caller.call, body);
        self.hub.peers[caller.peer.index as usize]
            .note_backlog(caller.peer.index, &mut self.hub.unflushed)
    }

    #[cold]
    pub(crate) fn fail(&mut self, caller: Caller, why: &Error) -> bool {
        self.answer(caller, FrameKind::Failure, &failure(why), Pace::Batched)
    }

    #[cold]
    fn refuse_reply(&mut self, caller: Caller, longest_body: usize) -> bool {
        self.fail(caller, &HandlerError::Reply(EncodeError::TooLarge).into_error(longest_body))
    }
}

impl Peer {
    #[inline(always)]
    fn note_backlog(&mut self, index: u32, unflushed: &mut Vec<u32>) -> bool {
        self.flush_later(index, unflushed);
        if self.is_over_backlog_limit() {
            self.congested = true;
        }
        self.congested
    }

    #[inline]
    fn is_over_backlog_limit(&self) -> bool {
        let backlog = self.session.backlog();
        backlog > SMALLEST_BACKLOG_LIMIT && backlog > self.session.longest_body()
    }

    pub(super) fn relieve_congestion(&mut self, index: u32, inbox: &mut Inbox) {
        if !self.is_over_backlog_limit() {
            self.congested = false;
            inbox.notices.push(Notice::Drained(self.key(index)));
        }
    }
}
