//! One open connection.

use std::{io, mem};

use bytes::Bytes;
use rustix::{io::Errno, net::Shutdown};
use verbline_core::transport::{Events, Exposure, Fault, FaultKind, LinkId, LinkInfo, LinkKeys};

use crate::{
    cipher::{Cipher, PACKETS_PER_KEY},
    frame::{self, Framing, HEADER, MAX_FRAME, MAX_PACKET},
    inbox::{Buffers, FRAMES_PER_READ, Inbox, Stop},
    outbox::Outbox,
    socket::{Ended, Socket, Watcher},
};

/// A system call costs as much as a hundred small messages, so packets are gathered for long.
const BURST: usize = 8 * 1024;
/// A shorter body is copied, which costs less than its own part in a write.
const WORTH_SHARING: usize = 4 * 1024;
/// How many send buffers a lane keeps for its links to borrow.
const SPARE_OUTBOXES: usize = 8;

pub(crate) fn describe(socket: &Socket) -> io::Result<LinkInfo> {
    let (local, peer) = (socket.local()?, socket.peer()?);
    let on_this_host =
        peer.ip().is_loopback() || local.ip().is_loopback() || peer.ip() == local.ip();
    let exposure = if on_this_host { Exposure::Loopback } else { Exposure::Network };
    let path = format!("tcp from {}", local.ip());
    Ok(LinkInfo { exposure, ..LinkInfo::new(peer.to_string(), path, MAX_PACKET, BURST) })
}

/// What the links of a lane have in common.
pub(crate) struct Commons {
    pub(crate) watcher: Watcher,
    pub(crate) courteous: bool,
    buffers: Buffers,
    outboxes: Vec<Vec<u8>>,
}

impl Commons {
    pub(crate) fn new() -> Result<Self, Fault> {
        let (courteous, buffers, outboxes) = Default::default();
        Ok(Self { watcher: Watcher::new()?, courteous, buffers, outboxes })
    }
}

/// Where a link stands with its lane.
#[derive(Default)]
pub(crate) struct Standing {
    pub(crate) hot: bool,
    pub(crate) due: bool,
    pub(crate) unflushed: bool,
    /// Visits since it last had traffic.
    pub(crate) idle: u32,
    /// Visits with traffic since it became hot.
    pub(crate) streak: u32,
}

pub(crate) struct Link {
    pub(crate) socket: Socket,
    pub(crate) standing: Standing,
    inbox: Inbox,
    outbox: Outbox,
    framing: Framing,
    /// The length of the frame that is reserved.
    reserved: usize,
    refused: bool,
    /// Why the link ends, once the packets that have arrived are read.
    ending: Option<Box<Fault>>,
    pub(crate) ended: bool,
}

impl Link {
    pub(crate) fn new(socket: Socket) -> Self {
        let (standing, inbox, outbox, framing, reserved, refused, ending, ended) =
            Default::default();
        Self { socket, standing, inbox, outbox, framing, reserved, refused, ending, ended }
    }

    pub(crate) fn encrypt(&mut self, keys: &LinkKeys) {
        [self.framing, self.inbox.framing] = [&keys.send, &keys.receive]
            .map(|secret| Framing::encrypted(Cipher::new(secret, PACKETS_PER_KEY)));
    }

    /// Sends and receives once, and returns how many bytes moved.
    #[inline]
    pub(crate) fn visit(
        &mut self,
        id: LinkId,
        commons: &mut Commons,
        events: &mut dyn Events,
    ) -> usize {
        if self.ended {
            return 0;
        }
        let sent = self.send(commons);
        if self.refused && self.outbox.is_empty() && self.ending.is_none() {
            self.refused = false;
            events.writable(id);
        }
        let frames = if commons.courteous { 1 } else { FRAMES_PER_READ };
        let deliver = |packet: &[u8]| events.packet(id, packet);
        match self.inbox.receive(&self.socket, &mut commons.buffers, frames, deliver) {
            Ok(received) => sent + received,
            Err(stop) => {
                events.closed(id, self.end(stop));
                sent
            }
        }
    }

    /// Whether it has something to report that its socket will not announce.
    pub(crate) fn has_news(&self) -> bool {
        !self.ended && (self.refused && self.outbox.is_empty() || self.ending.is_some())
    }

    /// Leaves it to the epoll set, with no buffer that it does not need.
    pub(crate) fn rest(&mut self, id: LinkId, commons: &mut Commons) {
        self.inbox.release(&mut commons.buffers);
        if self.outbox.is_empty() {
            let own = mem::take(&mut self.outbox).own;
            if !own.is_empty() && commons.outboxes.len() < SPARE_OUTBOXES {
                commons.outboxes.push(own);
            }
        }
        if !self.ended
            && let Err(fault) =
                self.socket.watch(&commons.watcher, id.into(), self.outbox.interest())
        {
            self.fail(fault);
        }
    }

    /// Returns whether it takes a packet of `len` bytes now.
    #[inline]
    pub(crate) fn make_room(&mut self, len: usize, commons: &mut Commons) -> bool {
        assert!((1..=MAX_PACKET).contains(&len));
        self.reserved = self.framing.frame_len(len);
        if self.ended || self.ending.is_some() || !self.outbox.has_room(self.reserved) {
            self.refused = true;
            return false;
        }
        if self.outbox.own.is_empty() {
            self.outbox.own = commons.outboxes.pop().unwrap_or_default();
        }
        true
    }

    /// Lends the packet that there is room for.
    #[inline]
    pub(crate) fn packet(&mut self, len: usize) -> &mut [u8] {
        &mut self.outbox.room(self.reserved)[HEADER..][..len]
    }

    #[inline]
    pub(crate) fn commit(&mut self) {
        self.framing.seal(self.outbox.room(self.reserved));
        self.outbox.append(self.reserved);
    }

    /// Commits the packet that there is room for.
    pub(crate) fn commit_shared(&mut self, head: &[u8], body: Bytes) {
        let len = head.len() + body.len();
        if self.framing.is_plain() && body.len() >= WORTH_SHARING {
            let (to_header, to_head) = self.outbox.room(HEADER + head.len()).split_at_mut(HEADER);
            to_header.copy_from_slice(&frame::header(len));
            to_head.copy_from_slice(head);
            self.outbox.append(HEADER + head.len());
            self.outbox.append_shared(body);
        } else {
            let (to_head, to_body) = self.packet(len).split_at_mut(head.len());
            to_head.copy_from_slice(head);
            verbline_core::transport::copy(to_body, &body);
            self.commit();
        }
    }

    /// Makes one write if anything waits, and returns its length.
    #[inline]
    pub(crate) fn send(&mut self, commons: &Commons) -> usize {
        let enough = if commons.courteous { MAX_FRAME } else { usize::MAX };
        self.outbox.send(&self.socket, enough).unwrap_or_else(|cause| {
            self.fail(lost(Ended::Broken(cause)));
            0
        })
    }

    /// Its socket and what it has not sent, unless those can no longer be delivered.
    pub(crate) fn into_remains(mut self, commons: &mut Commons) -> (Socket, Option<Outbox>) {
        self.socket.unwatch();
        self.inbox.release(&mut commons.buffers);
        (self.socket, (!self.ended && self.ending.is_none()).then_some(self.outbox))
    }

    #[cold]
    fn fail(&mut self, fault: Fault) {
        self.ending.get_or_insert(Box::new(fault));
        self.outbox.clear();
        // Reads now give what has arrived, and then the end.
        self.socket.shut_down(Shutdown::Both);
    }

    #[cold]
    fn end(&mut self, stop: Stop) -> Fault {
        self.ended = true;
        self.outbox.clear();
        self.socket.unwatch();
        match stop {
            Stop::Garbage(fault) => fault,
            Stop::Ended(ended) => self.ending.take().map_or_else(|| lost(ended), |fault| *fault),
        }
    }
}

fn lost(ended: Ended) -> Fault {
    let message = match ended {
        Ended::Closed | Ended::Broken(Errno::CONNRESET | Errno::PIPE) => {
            "the peer's process died or dropped the connection".into()
        }
        Ended::Broken(cause) => format!("the connection broke: {cause}"),
    };
    Fault::new(FaultKind::Lost, message)
}
