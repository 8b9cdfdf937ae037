//! Runs user code: starts handlers, resumes tasks and hands the answers to the engine.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
    thread,
};

use rustc_hash::FxHashMap;

use super::{
    methods::{Methods, Services},
    tasks::{Running, Tasks},
};
use crate::{
    DecodeError, EncodeError, Handler, HandlerError, Writer,
    engine::{Caller, Engine, Inbox, Notice, PeerKey, Spawned},
    session::Pace,
    wire::{FailureCode, FrameKind, METHOD_ID, too_large},
};

pub(super) struct Dispatcher<'s> {
    engine: &'s Engine,
    methods: Methods<'s>,
    tasks: Tasks<Work<'s>>,
    /// The tasks of the handlers that wait, by their caller.
    waiting: FxHashMap<(PeerKey, u32), u32>,
    /// The requests of clients that are not reading their replies.
    held: FxHashMap<PeerKey, VecDeque<(Caller, Vec<u8>)>>,
    reply: Vec<u8>,
}

enum Work<'s> {
    Spawned(Spawned),
    Serving(Serving<'s>),
}

struct Serving<'s> {
    handler: Box<dyn Handler + 's>,
    method: usize,
    caller: Caller,
}

impl<'s> Dispatcher<'s> {
    pub(super) fn new(engine: &'s Engine, services: &'s Services) -> Self {
        Self {
            engine,
            methods: Methods::new(services),
            tasks: Tasks::new(engine),
            waiting: FxHashMap::default(),
            held: FxHashMap::default(),
            reply: Vec::new(),
        }
    }

    /// Adds the tasks that other threads woke or spawned to `ready`.
    pub(super) fn collect_mail(&mut self, ready: &mut Vec<u32>) {
        let before = ready.len();
        let spawned = self.engine.mailbox.collect(ready);
        ready[before..].iter().for_each(|&task| self.tasks.rearm(task));
        ready.extend(spawned.into_iter().map(|future| self.tasks.insert(Work::Spawned(future))));
    }

    /// Empties the notices and ready tasks of `inbox`.
    #[inline]
    pub(super) fn run(&mut self, inbox: &mut Inbox) {
        // An answer that nothing follows is sent at once, and the others share packets.
        let mut left = inbox.notices.len() + inbox.ready.len();
        let mut next_pace = || {
            left -= 1;
            if left == 0 { Pace::Alone } else { Pace::Batched }
        };
        for notice in inbox.notices.drain(..) {
            let pace = next_pace();
            match notice {
                Notice::Request(caller, body) if self.held.is_empty() => {
                    self.start(caller, &inbox.bytes[body], pace);
                }
                notice => self.handle_notice(notice, &inbox.bytes, pace),
            }
        }
        inbox.bytes.clear();
        for task in inbox.ready.drain(..) {
            self.resume(task, next_pace());
        }
        Running::clear();
    }

    #[inline(never)]
    fn handle_notice(&mut self, notice: Notice, bytes: &[u8], pace: Pace) {
        match notice {
            Notice::Request(caller, body) => match self.held.get_mut(&caller.peer) {
                Some(held) => held.push_back((caller, bytes[body].to_vec())),
                None => self.start(caller, &bytes[body], pace),
            },
            Notice::LargeRequest(caller, body) => self.start_or_hold(caller, body),
            Notice::Cancel(peer, call) => self.cancel(peer, call),
            Notice::Drained(peer) => {
                let mut held = self.held.remove(&peer).unwrap_or_default();
                while let Some((caller, body)) = held.pop_front() {
                    self.start_or_hold(caller, body);
                    if let Some(held_again) = self.held.get_mut(&peer) {
                        *held_again = held;
                        break;
                    }
                }
            }
            Notice::Ended(peer) => {
                self.held.remove(&peer);
                self.waiting.retain(|(caller, _), _| *caller != peer);
                let serves = |work: &Work<'_>| matches!(work, Work::Serving(serving) if serving.caller.peer == peer);
                let tasks = self.tasks.iter().filter(|(_, work)| serves(work));
                for task in tasks.map(|(task, _)| task).collect::<Vec<_>>() {
                    discard(self.tasks.remove(task));
                }
            }
        }
    }

    fn start_or_hold(&mut self, caller: Caller, body: Vec<u8>) {
        if let Some(held) = self.held.get_mut(&caller.peer) {
            held.push_back((caller, body));
        } else {
            self.start(caller, &body, Pace::Batched);
            self.engine.pool.give(body);
        }
    }

    fn cancel(&mut self, peer: PeerKey, call: u32) {
        let waiting = self.waiting.remove(&(peer, call)).and_then(|task| self.tasks.remove(task));
        let caller = if let Some(Work::Serving(serving)) = waiting {
            let caller = serving.caller;
            discard(serving);
            Some(caller)
        } else {
            self.held.get_mut(&peer).and_then(|held| {
                let at = held.iter().position(|(caller, _)| caller.call == call)?;
                held.remove(at).map(|(caller, _)| caller)
            })
        };
        if let Some(caller) = caller {
            self.fail(caller, FailureCode::Cancelled, "");
        }
    }

    #[inline]
    fn start(&mut self, caller: Caller, body: &[u8], pace: Pace) {
        let (id, arguments) = body.split_first_chunk::<METHOD_ID>().expect("checked on arrival");
        let Some(method) = self.methods.find(u64::from_le_bytes(*id)) else {
            return self.fail(caller, FailureCode::UnknownMethod, "");
        };
        let mut handler = self.methods.take_handler(method);
        let task = self.tasks.vacant();
        let (_, mut cx) = self.tasks.enter(task);
        let mut reply = Writer::new(&mut self.reply, &self.engine.pool, self.engine.longest_body);
        let polled = guarded(|| handler.start(arguments, &mut cx, &mut reply));
        let serving = Serving { handler, method, caller };
        match polled {
            Poll::Ready(result) => self.finish(serving, result, pace),
            Poll::Pending => {
                self.tasks.insert(Work::Serving(serving));
                self.waiting.insert((caller.peer, caller.call), task);
            }
        }
    }

    #[inline]
    fn resume(&mut self, task: u32, pace: Pace) {
        match self.tasks.enter(task) {
            (None, _) => {}
            (Some(Work::Spawned(future)), mut cx) => {
                if guarded(|| future.as_mut().poll(&mut cx)).is_ready() {
                    discard(self.tasks.remove(task));
                }
            }
            (Some(Work::Serving(serving)), mut cx) => {
                let (pool, limit) = (&self.engine.pool, self.engine.longest_body);
                let mut reply = Writer::new(&mut self.reply, pool, limit);
                if let Poll::Ready(result) = guarded(|| serving.handler.resume(&mut cx, &mut reply))
                    && let Some(Work::Serving(serving)) = self.tasks.remove(task)
                {
                    self.waiting.remove(&(serving.caller.peer, serving.caller.call));
                    self.finish(serving, result, pace);
                }
            }
        }
    }

    #[inline(always)]
    fn finish(
        &mut self,
        Serving { handler, method, caller }: Serving<'s>,
        result: thread::Result<Result<(), HandlerError>>,
        pace: Pace,
    ) {
        let Ok(result) = result else {
            discard(handler);
            return self.fail(caller, FailureCode::Panicked, "");
        };
        self.methods.return_handler(method, handler);
        match result {
            Ok(()) => self.answer(caller, FrameKind::Reply, pace),
            Err(error) => self.fail_handler(caller, error),
        }
    }

    #[cold]
    fn fail_handler(&mut self, caller: Caller, error: HandlerError) {
        let (code, detail) = match error {
            HandlerError::Request(DecodeError(why)) => (FailureCode::BadRequest, why),
            HandlerError::Reply(EncodeError::Invalid(why)) => (FailureCode::BadReply, why),
            HandlerError::Reply(EncodeError::TooLarge) => {
                (FailureCode::ReplyTooLarge, too_large("reply", self.engine.longest_body).into())
            }
        };
        self.fail(caller, code, &detail);
    }

    #[cold]
    fn fail(&mut self, caller: Caller, code: FailureCode, detail: &str) {
        code.write(detail, &mut self.reply);
        self.answer(caller, FrameKind::Failure, Pace::Batched);
    }

    #[inline(always)]
    fn answer(&mut self, caller: Caller, kind: FrameKind, pace: Pace) {
        let congested = self.engine.state.lock().answer(caller, kind, &mut self.reply, pace);
        self.engine.pool.clear(&mut self.reply);
        if congested {
            self.held.entry(caller.peer).or_default();
        }
    }
}

/// Polls user code so that its panic ends only its own task.
#[inline]
fn guarded<T>(poll: impl FnOnce() -> Poll<T>) -> Poll<thread::Result<T>> {
    match catch_unwind(AssertUnwindSafe(poll)) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    }
}

/// Drops user code, which may panic too.
fn discard<T>(value: T) {
    _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
}
