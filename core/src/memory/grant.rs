//! The owner's side of a peer's right to some memory.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    ops::Range,
    sync::Arc,
    task::{Poll, Waker},
};

use atomic_waker::AtomicWaker;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{protocol::GrantId, revoked, shared::Sharing, store::Store};
use crate::{Error, Peer, engine::Purpose, transport::Rights};

/// Names a grant to the peer that it was made for. Send it as an argument or a result on the same
/// connection, and [open](Peer::open) it there. It is of no use to anybody else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MemoryHandle {
    pub(crate) id: GrantId,
    len: u64,
}

impl MemoryHandle {
    /// The number of bytes granted.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether no bytes were granted.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// One peer's right to a range of a [`SharedRegion`](crate::SharedRegion).
///
/// Dropping it revokes it in the background. The memory stays allocated and shared until that is
/// complete.
#[must_use = "dropping a grant revokes it"]
pub struct Grant {
    peer: Peer,
    handle: MemoryHandle,
    news: Arc<News>,
    revokes_on_drop: bool,
}

/// What the engine has to tell a grant's holder.
#[derive(Default)]
pub(crate) struct News {
    state: Mutex<Told>,
    waiter: AtomicWaker,
}

#[derive(Default)]
struct Told {
    notifications: VecDeque<u64>,
    /// Set once no access is possible, or it is clear that this cannot be known.
    ending: Option<Result<(), Error>>,
}

impl News {
    /// The notifications that a grant holds unread.
    pub(crate) const MOST_NOTIFICATIONS: usize = 4096;

    /// Returns whether there was room.
    pub(crate) fn notify(&self, value: u64, wakers: &mut Vec<Waker>) -> bool {
        let notifications = &mut self.state.lock().notifications;
        let has_room = notifications.len() < Self::MOST_NOTIFICATIONS;
        notifications.extend(has_room.then_some(value));
        wakers.extend(self.waiter.take());
        has_room
    }

    pub(crate) fn end(&self, ending: Result<(), Error>, wakers: &mut Vec<Waker>) {
        self.state.lock().ending.get_or_insert(ending);
        wakers.extend(self.waiter.take());
    }

    async fn wait<T>(&self, mut read: impl FnMut(&mut Told) -> Option<T>) -> T {
        poll_fn(|cx| {
            self.waiter.register(cx.waker());
            read(&mut self.state.lock()).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Grant {
    pub(super) fn new(
        peer: &Peer,
        store: &Arc<Store>,
        range: Range<usize>,
        rights: Rights,
        sharing: &Arc<Sharing>,
    ) -> Result<Self, Error> {
        let (len, news) = (range.len() as u64, Arc::<News>::default());
        let grant = || {
            let adapter = peer.engine.lock_here()?.adapter(peer.key);
            if let Some(adapter) = adapter {
                peer.engine.register(store, &*adapter);
                if rights.allow(Rights::ATOMIC) {
                    sharing.offer_atomics(store, adapter);
                }
            }
            let purpose = Purpose::Shared { sharing: sharing.clone(), news: news.clone() };
            peer.engine.stage(|state| state.grant(peer.key, store, range, rights, purpose))
        };
        let id = grant().map_err(|error| peer.blame(error, "grant memory to"))?;
        Ok(Self {
            peer: peer.clone(),
            handle: MemoryHandle { id, len },
            news,
            revokes_on_drop: true,
        })
    }

    /// What to send to the peer.
    pub fn handle(&self) -> MemoryHandle {
        self.handle
    }

    /// Lets the grant stand until its session ends, and returns what to send to the peer.
    pub fn detach(mut self) -> MemoryHandle {
        self.revokes_on_drop = false;
        self.handle
    }

    /// Waits for the peer's next [notification](crate::RemoteMemory::write_and_notify), whose bytes
    /// are then in the region. It fails once the session has ended. Dropping the future loses none.
    pub async fn notified(&mut self) -> Result<u64, Error> {
        self.peer.engine.check_process()?;
        let next = |told: &mut Told| {
            told.notifications.pop_front().map(Ok).or(told.ending.as_ref().map(|_| Err(revoked())))
        };
        self.news.wait(next).await
    }

    /// Ends the peer's access, and waits until none is under way.
    ///
    /// An error means that this could not be made sure, because a peer on this host was lost in the
    /// middle of a write or the node shut down. Those bytes are then never handed out again.
    pub async fn revoke(self) -> Result<(), Error> {
        self.peer.engine.check_process()?;
        let news = self.news.clone();
        let _keeps_the_connection = self.peer.clone();
        drop(self);
        news.wait(|told| told.ending.clone()).await
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if !self.revokes_on_drop {
            return;
        }
        _ = self.peer.engine.stage(|state| {
            state.revoke(self.handle.id);
            Ok(())
        });
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Grant of {} bytes", self.handle.len)
    }
}
