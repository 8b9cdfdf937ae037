//! The futures that a driver polls: handlers that had to wait, and what users spawn.

use std::{
    cell::Cell,
    ptr,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
    task::{Context, Wake, Waker},
};

use crate::engine::{Engine, Mailbox};

/// Slots with wakers that last, so that a task costs no allocation. A waker that outlives its task
/// only gives the next one a spurious poll.
pub(super) struct Tasks<W> {
    slots: Vec<Task<W>>,
    free: Vec<u32>,
    mailbox: Arc<Mailbox>,
    engine: usize,
}

struct Task<W> {
    work: Option<W>,
    waker: Waker,
    alarm: Arc<Alarm>,
}

struct Alarm {
    task: u32,
    /// Whether the task is in the mailbox, which keeps that bounded.
    posted: AtomicBool,
    mailbox: Arc<Mailbox>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.posted.swap(true, AcqRel) {
            self.mailbox.wake_task(self.task);
        }
    }
}

/// The task that this thread is polling for a driver.
#[derive(Clone, Copy)]
pub(crate) struct Running {
    engine: usize,
    waker: *const (),
    task: u32,
}

thread_local! {
    static RUNNING: Cell<Running> = const { Cell::new(Running::NOTHING) };
}

impl Running {
    const NOTHING: Self = Self { engine: 0, waker: ptr::null(), task: 0 };

    #[inline]
    pub(crate) fn now() -> Self {
        RUNNING.get()
    }

    #[inline]
    pub(crate) fn is_nothing(self) -> bool {
        self.engine == 0
    }

    pub(super) fn clear() {
        RUNNING.set(Self::NOTHING);
    }

    #[inline]
    pub(crate) fn is_on(self, engine: &Engine) -> bool {
        self.engine == ptr::from_ref(engine).addr()
    }

    /// The task's number, if it runs on `engine` and no combinator has put its own waker between.
    #[inline]
    pub(crate) fn task_of(self, engine: &Engine, waker: &Waker) -> Option<u32> {
        (self.is_on(engine) & (self.waker == waker.data())).then_some(self.task)
    }
}

impl<W> Tasks<W> {
    pub(super) fn new(engine: &Engine) -> Self {
        let (mailbox, engine) = (engine.mailbox.clone(), ptr::from_ref(engine).addr());
        Self { slots: Vec::new(), free: Vec::new(), mailbox, engine }
    }

    /// The slot that [`insert`](Self::insert) fills next. A future can be polled with its waker
    /// before it is known to need it.
    #[inline]
    pub(super) fn vacant(&mut self) -> u32 {
        self.free.last().copied().unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let task = self.slots.len() as u32;
        let alarm = Arc::new(Alarm { task, posted: false.into(), mailbox: self.mailbox.clone() });
        self.slots.push(Task { work: None, waker: alarm.clone().into(), alarm });
        self.free.push(task);
        task
    }

    pub(super) fn insert(&mut self, work: W) -> u32 {
        let task = self.vacant();
        self.free.pop();
        self.slots[task as usize].work = Some(work);
        task
    }

    pub(super) fn remove(&mut self, task: u32) -> Option<W> {
        let work = self.slots[task as usize].work.take()?;
        self.free.push(task);
        Some(work)
    }

    /// Marks `task` as running until [`Running::clear`], and returns what polls it.
    #[inline]
    pub(super) fn enter(&mut self, task: u32) -> (Option<&mut W>, Context<'_>) {
        let Task { work, waker, .. } = &mut self.slots[task as usize];
        RUNNING.set(Running { engine: self.engine, waker: waker.data(), task });
        (work.as_mut(), Context::from_waker(waker))
    }

    /// Lets the waker of a task that has left the mailbox post it again.
    pub(super) fn rearm(&self, task: u32) {
        let posted = &self.slots[task as usize].alarm.posted;
        // Pairs with the swap in `wake_by_ref`: a wake that it absorbed is seen by the next poll.
        if posted.load(Relaxed) {
            posted.swap(false, Acquire);
        }
    }
}
