//! The life of a call at the end that answers it.

use super::{
    State,
    inbox::{Caller, Inbox, Notice},
    peers::Peer,
};
use crate::{
    session::Pace,
    wire::{FailureCode, FrameKind, too_large},
};

/// Replies may pile up to this, or to one of the largest size, before new requests wait.
const SMALLEST_BACKLOG_LIMIT: usize = 1 << 20;

impl State {
    /// Sends the answer to a call, and returns whether the caller's further requests should wait
    /// for [`Notice::Drained`].
    #[inline]
    pub(crate) fn answer(
        &mut self,
        caller: Caller,
        mut kind: FrameKind,
        body: &mut Vec<u8>,
        pace: Pace,
    ) -> bool {
        let (hub, index) = (&mut self.hub, caller.peer.index);
        let Some(peer) = hub.peers.get_mut(index as usize).filter(|peer| peer.is(caller.peer))
        else {
            return false;
        };
        if body.len() > peer.session.longest_body() && kind == FrameKind::Reply {
            kind = FrameKind::Failure;
            FailureCode::ReplyTooLarge
                .write(&too_large("reply", peer.session.longest_body()), body);
        }
        peer.session.window.leave(caller.weight);
        if !peer.session.send(&mut self.lanes, kind, caller.call, body, pace) {
            peer.flush_later(index, &mut hub.unflushed);
            peer.congested |= peer.is_over_backlog_limit();
        }
        peer.congested
    }
}

impl Peer {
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
