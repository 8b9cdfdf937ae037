//! The seam between the engine and whatever moves its bytes.
//!
//! A transport has two halves. The [`Transport`] lives on the node's control thread and does the
//! slow work of making links. It hands each finished link to a [`Lane`], which belongs to one
//! traffic class of one engine and moves packets on it. A link delivers whole packets, in order and once, until it
//! fails. Everything else (admission, credits, fragments, heartbeats, replay) is core's job.
//!
//! Neither half blocks, starts a thread or reads a clock: `now` is passed in.

mod address;
mod budget;
mod link;
mod memory;
mod ticket;

use std::{
    net::SocketAddr,
    os::fd::{BorrowedFd, OwnedFd},
    time::Instant,
};

pub use address::{Address, Target};
pub use budget::ReceiveBudget;
use bytes::Bytes;
pub use link::{Exposure, LinkInfo, LinkKeys};
pub use memory::{
    Adapter, Atomic, Reach, Registration, Rights, Span, View, WindowId, WindowKey, Work,
};
pub use ticket::Ticket;
pub(crate) use ticket::{HalfOpen, Purpose};

pub use crate::{
    buffer::copy,
    memory::{pages::Pages, store::Pins},
};

/// Every link carries packets of at least this size.
pub const MIN_PACKET: usize = 8 * 1024;

/// Names a link within its lane. Lanes keep ids small and dense, and reuse one only after
/// [`Lane::close`].
pub type LinkId = u32;

/// The half of a transport that makes links.
///
/// Core calls [`add_lane`](Self::add_lane) for every engine and traffic class first. It drops the lanes before the
/// transport, whose `Drop` may wait a bounded time for closed links to drain.
pub trait Transport: Send {
    /// The scheme of the addresses that this transport serves, such as `shm`.
    fn scheme(&self) -> &'static str;

    /// Makes the next lane, counting from 0. Must succeed on a host that lacks the
    /// transport's libraries or devices: `listen` and `dial` report those.
    fn add_lane(&mut self) -> Result<Box<dyn Lane>, Fault>;

    /// Starts accepting links, and returns the target with any port 0 filled in.
    fn listen(&mut self, target: &Target) -> Result<Target, Fault>;

    /// Stops accepting links at a target that `listen` returned.
    fn unlisten(&mut self, _target: &Target) {}

    /// Where other hosts can reach this transport's listeners, with wildcards spelled out.
    fn advertised(&mut self) -> Vec<SocketAddr> {
        Vec::new()
    }

    /// Starts making a link to `target`, whose [`Host::admit`] will be given `hint`.
    ///
    /// By the ticket's deadline, the ticket goes to [`Events::opened`] or [`Host::failed`].
    fn dial(&mut self, target: &Target, hint: u32, ticket: Ticket, host: &mut dyn Host);

    /// Does the work that is due, and returns when to be called again if `fd` stays quiet.
    fn poll(&mut self, now: Instant, host: &mut dyn Host) -> Option<Instant>;

    /// Readable while [`poll`](Self::poll) has work. The same descriptor for life.
    fn fd(&self) -> BorrowedFd<'_>;
}

/// What a [`Transport`] asks of the node.
pub trait Host {
    /// Asks whether to spend anything on an incoming link, and which lane it goes to. `None`
    /// means that too many are half open: refuse it as [`FaultKind::Busy`]. Drop the ticket if the
    /// link comes to nothing, at the latest by its deadline.
    fn admit(&mut self, hint: u32) -> Option<Ticket>;

    /// Ends a dial that made no link.
    fn failed(&mut self, ticket: Ticket, fault: Fault);

    /// Calls [`Lane::maintain`] on this transport's lane of that number, before returning.
    fn rouse(&mut self, lane: usize);
}

/// The half of a transport that moves one engine's packets. Called under the engine's lock, from
/// any thread.
pub trait Lane: Send {
    /// Reports a bounded batch of what has happened, without a system call in steady state and
    /// without scanning idle links. Core calls it only while the lane has a link.
    fn poll(&mut self, events: &mut dyn Events);

    /// Lends exactly `len` bytes, from 1 to the link's `max_packet`, for the next packet.
    /// [`commit`](Self::commit) is the next call on the lane.
    ///
    /// After `None`, the lane reports [`Events::writable`] or [`Events::closed`] for this link.
    fn reserve(&mut self, link: LinkId, len: usize) -> Option<&mut [u8]>;

    /// Sends the reserved packet. A failure is reported later, as [`Events::closed`].
    fn commit(&mut self, link: LinkId, doorbell: Doorbell);

    /// Commits, with [`Doorbell::Later`], a packet of `head` followed by `body`, which a lane may
    /// keep instead of copying. `false` is as `None` from [`reserve`](Self::reserve).
    fn commit_shared(&mut self, link: LinkId, head: &[u8], body: Bytes) -> bool {
        let Some(packet) = self.reserve(link, head.len() + body.len()) else { return false };
        let (to_head, to_body) = packet.split_at_mut(head.len());
        crate::buffer::copy(to_body, &body);
        to_head.copy_from_slice(head);
        self.commit(link, Doorbell::Later);
        true
    }

    /// Sends every packet that was committed with [`Doorbell::Later`].
    fn flush(&mut self);

    /// Prepares to sleep. After `true`, [`fd`](Self::fd) becomes readable as soon as there is
    /// something to report. `false` means that there already is, or may be: poll and try again.
    fn arm(&mut self) -> bool;

    /// Consumes what made [`fd`](Self::fd) readable, takes over new links and advances the
    /// teardown of closed ones. Called after each sleep, on [`Host::rouse`], and at least a few
    /// times a second. It may report any event, and may undo [`arm`](Self::arm).
    fn maintain(&mut self, now: Instant, events: &mut dyn Events);

    /// Ends a link, failed or not. Nothing more is reported for it, and its id is free.
    fn close(&mut self, link: LinkId, how: Close);

    /// What to sleep on. The same descriptor for life.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Whether a [`poll`](Self::poll) that finds nothing can still cost a system call.
    fn polls_the_kernel(&self) -> bool {
        false
    }

    /// While set, a more urgent class shares the engine, so a poll takes in about one full packet.
    fn set_courteous(&mut self, _courteous: bool) {}

    /// Encrypts and authenticates the packets that are committed, or arrive, from now on. Only for
    /// a link of [`Exposure::Loopback`] or [`Exposure::Network`], before its peer has sent one.
    fn encrypt(&mut self, _link: LinkId, _keys: &LinkKeys) {
        unreachable!("this lane's links cannot be encrypted");
    }

    /// With [`Reach::Mapping`]: passes `file` to the peer, which can take it by the time that it
    /// receives a later packet. Returns whether it went.
    fn send_file(&mut self, _link: LinkId, _name: u64, _file: BorrowedFd<'_>) -> bool {
        false
    }

    /// Takes a file that the peer passed. `None` means that it sent none of that name, or that
    /// this process had no descriptor for it.
    fn take_file(&mut self, _link: LinkId, _name: u64) -> Option<OwnedFd> {
        None
    }

    /// With [`Reach::Adapter`]: lets this link's peer, and no other, reach `view`. The key works by
    /// the time that the peer receives a later packet. `None` means that no window can be had.
    fn open_window(&mut self, _link: LinkId, _view: View) -> Option<(WindowId, WindowKey)> {
        None
    }

    /// Ends a window, also after its link is closed. [`Events::completed`] reports `token`, always
    /// with success, once no access through the window can begin or go on.
    fn close_window(&mut self, _window: WindowId, _token: u64) {
        unreachable!("this lane opens no windows");
    }

    /// With [`Reach::Adapter`]: starts `work` of any size, by the next [`flush`](Self::flush). The
    /// lane queues, splits and pipelines it, and packets do not wait for all of it.
    ///
    /// [`Events::completed`] reports `token` exactly once, when the adapter has let go of the local
    /// memory, also after the link is closed. A failure ends the link too.
    fn submit(&mut self, _link: LinkId, _token: u64, _work: Work) {
        unreachable!("this lane has no adapter");
    }
}

/// What a [`Lane`] reports to its engine.
pub trait Events {
    /// A link is ready to carry packets. Precedes every other event of that link.
    fn opened(&mut self, link: LinkId, ticket: Ticket, info: LinkInfo);

    /// Lends a packet that arrived. Its bytes come from the peer, unchecked.
    fn packet(&mut self, link: LinkId, bytes: &[u8]);

    /// A link that refused [`Lane::reserve`] is worth another try.
    fn writable(&mut self, link: LinkId);

    /// The link failed or the peer closed it. Follows the packets that did arrive, and is the
    /// link's last event. Until [`Lane::close`], it refuses every packet.
    fn closed(&mut self, link: LinkId, fault: Fault);

    /// One-sided work has ended. An atomic gives the word's old value, and other work 0. Once the
    /// lane has no link, this comes from [`Lane::maintain`].
    fn completed(&mut self, _token: u64, _outcome: Result<u64, Fault>) {}
}

/// Whether more packets follow at once, so that one doorbell can serve them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doorbell {
    /// Send this packet, and those held back for its link, now.
    Now,
    /// The packet may wait for [`Lane::flush`].
    Later,
}

/// What happens to the packets that a closing link has not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Close {
    /// Deliver them if that takes a short, bounded time.
    Drain,
    /// Discard them.
    Abort,
}

/// Why a transport could not make or keep a link.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    /// What the node should do about it.
    pub kind: FaultKind,
    /// The cause and, where there is one, the fix.
    pub message: String,
}

impl Fault {
    /// Describes a fault.
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// The kinds of [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// This host lacks the library, the device or a route for that address.
    Unavailable,
    /// A local limit or system call failed: locked memory, descriptors, an address in use.
    Resources,
    /// The peer's host answered that nothing listens there.
    NoListener,
    /// The peer has too many half-open links. Worth another try.
    Busy,
    /// The peer is not one that this transport may talk to.
    Denied,
    /// The peer did not answer, or the link broke. It may still be alive.
    Lost,
    /// The peer broke the transport's own protocol.
    Garbage,
}
