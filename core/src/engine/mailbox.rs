//! How other threads reach an engine's driver.

use std::{
    mem,
    pin::Pin,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    task::{Context, Poll},
};

use atomic_waker::AtomicWaker;

use super::PeerKey;
use crate::{fork::Birthplace, memory::protocol::GrantId};

pub(crate) type Spawned = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Wakes a driver, and holds the tasks that it should poll or adopt.
#[derive(Default)]
pub struct Mailbox {
    raised: AtomicBool,
    sleeper: AtomicWaker,
    mail: Mutex<Mail>,
    birthplace: Birthplace,
}

#[derive(Default)]
struct Mail {
    ready: Vec<u32>,
    spawned: Vec<Spawned>,
    returned: Vec<(PeerKey, GrantId)>,
    closed: bool,
}

impl Mailbox {
    /// Ready once the driver has something to do. Until then `cx` is woken when it does.
    pub fn poll_raised(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.sleeper.register(cx.waker());
        if self.is_raised() { Poll::Ready(()) } else { Poll::Pending }
    }

    #[inline]
    pub(crate) fn is_raised(&self) -> bool {
        self.raised.load(Relaxed)
    }

    pub(crate) fn raise(&self) {
        self.raised.store(true, Release);
        self.sleeper.wake();
    }

    /// Saves the next `raise` from waking a driver that is awake.
    pub(crate) fn forget_sleeper(&self) {
        self.sleeper.take();
    }

    pub(crate) fn wake_task(&self, task: u32) {
        self.mail().ready.push(task);
        self.raise();
    }

    /// Hands `task` to the driver, or drops it if the driver has gone.
    pub(crate) fn spawn(&self, task: Spawned) {
        let mut mail = self.mail();
        if !mail.closed {
            mail.spawned.push(task);
        }
        drop(mail);
        self.raise();
    }

    /// Has the driver drop `value`.
    pub(crate) fn discard(&self, value: impl Send + 'static) {
        if !self.birthplace.is_elsewhere() {
            self.spawn(Box::pin(async move { drop(value) }));
        }
    }

    /// Has the driver give a peer its bytes back.
    pub(crate) fn return_loan(&self, lender: PeerKey, id: GrantId) {
        if !self.birthplace.is_elsewhere() {
            self.mail().returned.push((lender, id));
            self.raise();
        }
    }

    /// Adds the woken tasks to `ready`, and returns the new ones and the loans to return.
    pub(crate) fn collect(&self, ready: &mut Vec<u32>) -> (Vec<Spawned>, Vec<(PeerKey, GrantId)>) {
        // Pairs with the release store in `raise`.
        self.raised.swap(false, Acquire);
        let mut mail = self.mail();
        ready.append(&mut mail.ready);
        (mem::take(&mut mail.spawned), mem::take(&mut mail.returned))
    }

    /// Refuses further tasks, and returns those that never started.
    pub(crate) fn close(&self) -> Vec<Spawned> {
        let mut mail = self.mail();
        mail.closed = true;
        mem::take(&mut mail.spawned)
    }

    fn mail(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
