//! Runs user code: takes each notice and ready task of an inbox to its handler or future.

use std::{
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
};

use rustc_hash::FxHashMap;

use super::{
    gate::Gate,
    handlers::Serving,
    methods::{Methods, Services},
    tasks::{Running, Tasks},
};
use crate::{
    Blob, Body, Writer,
    context::Scope,
    engine::{Caller, Engine, Inbox, Notice, PeerKey, Spawned},
    session::Pace,
    wire::{Frame, FrameKind},
    writer::Room,
};

pub(super) struct Dispatcher<'s> {
    pub(super) engine: &'s Engine,
    pub(super) gate: &'s Gate,
    pub(super) methods: Methods<'s>,
    pub(super) tasks: Tasks<Work<'s>>,
    /// The tasks of the handlers that wait and can be cancelled, by their caller.
    pub(super) waiting: FxHashMap<(PeerKey, u32), u32>,
    /// The requests of clients that are not reading their replies. A cancelled one is empty.
    pub(super) held: FxHashMap<PeerKey, VecDeque<(Caller, Body)>>,
    /// Those of the request that is being started.
    pub(super) blobs: Vec<Blob>,
    /// Where handlers write.
    pub(super) reply: Writer<'s>,
}

pub(super) enum Work<'s> {
    Spawned(Spawned),
    Serving(Serving<'s>),
}

/// The engine stops before the tasks are dropped, so whoever awaits one learns why it ended.
impl Drop for Dispatcher<'_> {
    fn drop(&mut self) {
        Running::clear();
        self.engine.stop();
    }
}

impl<'s> Dispatcher<'s> {
    pub(super) fn new(engine: &'s Engine, services: &'s Services, room: &'s mut Room) -> Self {
        Self {
            engine,
            gate: &services.gate,
            methods: Methods::new(services),
            tasks: Tasks::new(engine),
            waiting: FxHashMap::default(),
            held: FxHashMap::default(),
            blobs: Vec::new(),
            reply: Writer::new(room, &engine.pool),
        }
    }

    /// Adds the tasks that other threads woke or spawned to `ready`.
    pub(super) fn collect_mail(&mut self, ready: &mut Vec<u32>) {
        let before = ready.len();
        let (spawned, returned) = self.engine.mailbox.collect(ready);
        returned
            .into_iter()
            .for_each(|(lender, id)| self.engine.state.lock().return_loan(lender, id));
        ready[before..].iter().for_each(|&task| self.tasks.rearm(task));
        ready.extend(spawned.into_iter().map(|future| self.tasks.insert(Work::Spawned(future))));
    }

    /// Empties the notices and ready tasks of `inbox`, and returns how many jobs that made.
    #[inline]
    pub(super) fn run(&mut self, inbox: &mut Inbox, scope: &Scope) -> usize {
        // An answer that nothing follows is sent at once, and the others share packets.
        let (mut left, mut jobs) = (inbox.notices.len() + inbox.ready.len(), inbox.ready.len());
        let mut next_pace = || {
            left -= 1;
            if left == 0 { Pace::Alone } else { Pace::Batched }
        };
        for notice in &mut inbox.notices {
            let pace = next_pace();
            jobs += scope.enter(|| match notice {
                Notice::Requests(peer, run) => {
                    self.start_all(*peer, &inbox.bytes[run.clone()], pace, scope)
                }
                other => {
                    self.handle_notice(other, pace, scope);
                    1
                }
            });
        }
        inbox.notices.clear();
        inbox.bytes.clear();
        for &task in &inbox.ready {
            self.resume(task, next_pace(), scope);
        }
        inbox.ready.clear();
        Running::clear();
        jobs
    }

    /// Starts a run of requests, and returns their number. `pace` is for the last answer.
    #[inline(always)]
    fn start_all(&mut self, peer: PeerKey, mut frames: &[u8], pace: Pace, scope: &Scope) -> usize {
        let mut count = 0;
        scope.begin_run(peer);
        while let Some((request, rest)) = Frame::split_if(FrameKind::Request, frames) {
            frames = rest;
            let caller = Caller::of_small_request(peer, request.call);
            if self.held.is_empty() || !self.held.contains_key(&peer) {
                let pace = if frames.is_empty() { pace } else { Pace::Batched };
                self.start(caller, request.body, pace, scope);
            } else {
                self.start_or_hold(caller, request.body.to_vec().into(), Pace::Batched, scope);
            }
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn handle_notice(&mut self, notice: &mut Notice, pace: Pace, scope: &Scope) {
        match *notice {
            Notice::Requests(..) => unreachable!("these are started in place"),
            Notice::LargeRequest(caller, ref mut body) => {
                self.start_or_hold(caller, mem::take(body), pace, scope)
            }
            Notice::Cancel(peer, call) => self.cancel(peer, call, scope),
            Notice::Drained(peer) => {
                let mut held = self.held.remove(&peer).unwrap_or_default();
                while let Some((caller, body)) = held.pop_front() {
                    self.start_or_hold(caller, body, Pace::Batched, scope);
                    if let Some(held_again) = self.held.get_mut(&peer) {
                        *held_again = held;
                        break;
                    }
                }
            }
            Notice::Ended(peer) => {
                for (caller, body) in self.held.remove(&peer).unwrap_or_default() {
                    if self.is_notification(&body.head) {
                        self.start_or_hold(caller, body, Pace::Batched, scope);
                    }
                }
                let tasks = self.waiting.extract_if(|(caller, _), _| *caller == peer);
                let mut tasks: Vec<_> = tasks.map(|(_, task)| task).collect();
                // The map's order depends on its history.
                tasks.sort_unstable();
                tasks.into_iter().for_each(|task| self.drop_handler(task, scope));
                self.engine.state.lock().forget_departed(peer);
            }
        }
    }

    #[inline(never)]
    fn start_or_hold(&mut self, caller: Caller, mut body: Body, pace: Pace, scope: &Scope) {
        if let Some(held) = self.held.get_mut(&caller.peer) {
            return held.push_back((caller, body));
        }
        if body.head.is_empty() {
            return self.answer_cancelled(caller);
        }
        body.rejoin(&self.engine.pool);
        self.blobs = body.blobs;
        self.start_any(caller, &body.head, pace, scope);
        self.blobs.clear();
        self.engine.pool.give(body.head);
    }

    fn cancel(&mut self, peer: PeerKey, call: u32, scope: &Scope) {
        if let Some(task) = self.waiting.remove(&(peer, call)) {
            self.drop_handler(task, scope);
        } else if let Some(held) = self.held.get_mut(&peer)
            && let Some((_, body)) = held.iter_mut().find(|(caller, _)| caller.call == call)
        {
            // It keeps its place in the window. Answering now would let a client that reads
            // nothing pile up failures without end.
            *body = Body::default();
        }
    }

    #[inline(always)]
    fn resume(&mut self, task: u32, pace: Pace, scope: &Scope) {
        match self.tasks.enter(task) {
            (Some(Work::Spawned(future)), mut cx) => {
                if guarded(|| future.as_mut().poll(&mut cx)) != Some(Poll::Pending) {
                    discard(self.tasks.remove(task));
                }
            }
            _ => self.resume_handler(task, pace, scope),
        }
    }
}

/// Runs user code so that a panic, which gives `None`, ends only its own task.
#[inline(always)]
pub(super) fn guarded<T>(run: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(run)).ok()
}

/// Drops user code, which may panic too.
pub(super) fn discard<T>(value: T) {
    guarded(|| drop(value));
}
