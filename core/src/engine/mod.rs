//! One core's links, sessions, timers and pending calls, behind one lock.
//!
//! An engine has no thread. Its driver usually moves it, but a lone caller polls it too, and the
//! control thread does when the driver is held up. Nobody runs user code under the lock: what
//! needs that goes to the [`Inbox`].

mod admit;
mod calls;
mod client;
mod counts;
mod endings;
mod facts;
mod inbox;
mod lanes;
mod mailbox;
mod memory;
mod peers;
mod pipes;
mod receive;
mod sealing;
mod server;
mod slot;
mod state;
mod waiting;
mod watches;

use std::{
    mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Waker,
    time::{Duration, Instant},
};

pub use self::mailbox::Mailbox;
pub(crate) use self::{
    admit::{Binding, Plan},
    client::request_too_large,
    facts::LinkFacts,
    inbox::{Caller, Inbox, Notice},
    mailbox::Spawned,
    memory::{Job, Purpose, Way},
    peers::PeerKey,
    slot::{SLOW_PATH, Timeout},
    state::{Parking, State},
    waiting::TIME_SLICE,
};
use self::{lanes::Links, memory::Memory};
use crate::{
    Clock, Error, Idle, Settings,
    buffer::Pool,
    control::Postbox,
    fork::Birthplace,
    key::random_bytes,
    lock::BiasedLock,
    memory::{staging::Staging, store::Store},
    readiness,
    session::TICK,
    transport::{Adapter, Lane},
    wire::FRAMING_ALLOWANCE,
};

pub(crate) struct Engine {
    pub(crate) state: BiasedLock<State>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) staging: Arc<Staging>,
    pub(crate) call_timeout: Duration,
    pub(crate) birthplace: Birthplace,
    pub(crate) idle: Idle,
    pub(crate) clock: Clock,
    born: Instant,
    /// When the driver has promised to run the timers by, in nanoseconds from `born`.
    due: AtomicU64,
    readiness: OwnedFd,
}

impl Engine {
    pub(crate) fn new(
        index: usize,
        lanes: Vec<Box<dyn Lane>>,
        schemes: &[&'static str],
        settings: &Settings,
        control: Postbox,
        clock: Clock,
    ) -> Result<Self, Error> {
        let (born, pool) =
            (clock(), Arc::new(Pool::new(settings.max_message_size + FRAMING_ALLOWANCE)));
        let of_class = |class| schemes.iter().map(move |scheme| Links::new(scheme, class));
        let links = settings.classes.iter().flat_map(of_class).collect();
        let (mailbox, staging) = (Arc::<Mailbox>::default(), Arc::<Staging>::default());
        let memory =
            Memory::new(u64::from_le_bytes(random_bytes()?), mailbox.clone(), staging.clone());
        Ok(Self {
            readiness: readiness::any_of(lanes.iter().map(|lane| lane.fd()))?,
            state: BiasedLock::new(State::new(
                index,
                (lanes, links),
                settings,
                (pool.clone(), memory),
                control,
                clock.clone(),
            )),
            pool,
            mailbox,
            staging,
            call_timeout: settings.call_timeout,
            birthplace: Birthplace::here(),
            idle: settings.idle,
            clock,
            born,
            due: AtomicU64::new(TICK.as_nanos() as u64),
        })
    }

    /// Readable when an armed lane has something to report.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }

    /// Changes the state from outside the driver, and sees to what follows from the change.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.flush();
        let wakers = mem::take(&mut state.inbox().wakers);
        let was_parked = state.unpark();
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        if was_parked {
            self.mailbox.raise();
        }
        result
    }

    pub(crate) fn update_unless_forked<R>(
        &self,
        change: impl FnOnce(&mut State) -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.check_process().and_then(|()| self.update(change))
    }

    pub(crate) fn check_process(&self) -> Result<(), Error> {
        if self.birthplace.is_elsewhere() { Err(Error::forked()) } else { Ok(()) }
    }

    /// Pins a user's region. If that fails, it moves in messages.
    pub(crate) fn register(&self, store: &Arc<Store>, adapter: &dyn Adapter) {
        let Some(reason) = store.register(adapter) else { return };
        self.staging.clear();
        store.register(adapter);
        if store.registration(adapter).is_none() {
            let bytes = store.pages.size();
            tracing::warn!(bytes, reason, "a region is not registered, so it moves in messages");
        }
    }

    /// Ends every session, for want of a driver.
    pub(crate) fn stop(&self) {
        if !self.birthplace.is_elsewhere() {
            self.update(State::stop);
            self.mailbox.close();
        }
    }

    pub(crate) fn due(&self) -> Instant {
        self.born + Duration::from_nanos(self.due.load(Relaxed))
    }

    pub(crate) fn promise(&self, due: Instant) {
        self.due.store((due - self.born).as_nanos() as u64, Relaxed);
    }
}
