//! Runs user code: starts handlers, resumes tasks and hands the answers to the engine.

use std::{
    borrow::Cow,
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
};

use rustc_hash::FxHashMap;

use super::{
    methods::{Methods, Services},
    tasks::{Running, Tasks},
};
use crate::{
    DecodeError, EncodeError, Handler, HandlerError, Writer,
    engine::{Caller, Engine, Inbox, Notice, PeerKey, Spawned, State},
    session::Pace,
    wire::{FailureCode, Frame, FrameKind, LONGEST_WHOLE, METHOD_ID},
    writer::Room,
};

pub(super) struct Dispatcher<'s> {
    engine: &'s Engine,
    methods: Methods<'s>,
    tasks: Tasks<Work<'s>>,
    /// The tasks of the handlers that wait, by their caller.
    waiting: FxHashMap<(PeerKey, u32), u32>,
    /// The requests of clients that are not reading their replies. A cancelled one is empty.
    held: FxHashMap<PeerKey, VecDeque<(Caller, Vec<u8>)>>,
    /// Where handlers write.
    reply: Writer<'s>,
}

/// What a poll of a handler gave, or `None` if it panicked.
type Polled = Option<Poll<Result<(), Box<HandlerError>>>>;

enum Work<'s> {
    Spawned(Spawned),
    Serving(Serving<'s>),
}

struct Serving<'s> {
    handler: Box<dyn Handler + 's>,
    method: usize,
    caller: Caller,
}

impl Work<'_> {
    fn serves(&self, peer: PeerKey) -> bool {
        matches!(self, Self::Serving(serving) if serving.caller.peer == peer)
    }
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
            methods: Methods::new(services),
            tasks: Tasks::new(engine),
            waiting: FxHashMap::default(),
            held: FxHashMap::default(),
            reply: Writer::new(room, &engine.pool),
        }
    }

    /// Adds the tasks that other threads woke or spawned to `ready`.
    pub(super) fn collect_mail(&mut self, ready: &mut Vec<u32>) {
        let before = ready.len();
        let spawned = self.engine.mailbox.collect(ready);
        ready[before..].iter().for_each(|&task| self.tasks.rearm(task));
        ready.extend(spawned.into_iter().map(|future| self.tasks.insert(Work::Spawned(future))));
    }

    /// Empties the notices and ready tasks of `inbox`, and returns how many jobs that made.
    #[inline]
    pub(super) fn run(&mut self, inbox: &mut Inbox) -> usize {
        // An answer that nothing follows is sent at once, and the others share packets.
        let (mut left, mut jobs) = (inbox.notices.len() + inbox.ready.len(), inbox.ready.len());
        let mut next_pace = || {
            left -= 1;
            if left == 0 { Pace::Alone } else { Pace::Batched }
        };
        for notice in &mut inbox.notices {
            let pace = next_pace();
            jobs += match notice {
                Notice::Requests(peer, run) => {
                    self.start_all(*peer, &inbox.bytes[run.clone()], pace)
                }
                other => {
                    self.handle_notice(other);
                    1
                }
            };
        }
        inbox.notices.clear();
        inbox.bytes.clear();
        for &task in &inbox.ready {
            self.resume(task, next_pace());
        }
        inbox.ready.clear();
        Running::clear();
        jobs
    }

    /// Starts a run of requests, and returns their number. `pace` is for the last answer.
    #[inline(always)]
    fn start_all(&mut self, peer: PeerKey, mut frames: &[u8], pace: Pace) -> usize {
        let mut count = 0;
        while !frames.is_empty() {
            let request;
            (request, frames) = Frame::split(frames).expect("checked on arrival");
            let caller = Caller::of_small_request(peer, request.call);
            if self.held.is_empty() {
                self.start(
                    caller,
                    request.body,
                    if frames.is_empty() { pace } else { Pace::Batched },
                );
            } else {
                self.start_or_hold(caller, Cow::Borrowed(request.body));
            }
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn handle_notice(&mut self, notice: &mut Notice) {
        match *notice {
            Notice::Requests(..) => unreachable!("these are started in place"),
            Notice::LargeRequest(caller, ref mut body) => {
                self.start_or_hold(caller, mem::take(body).into())
            }
            Notice::Cancel(peer, call) => self.cancel(peer, call),
            Notice::Drained(peer) => {
                let mut held = self.held.remove(&peer).unwrap_or_default();
                while let Some((caller, body)) = held.pop_front() {
                    self.start_or_hold(caller, body.into());
                    if let Some(held_again) = self.held.get_mut(&peer) {
                        *held_again = held;
                        break;
                    }
                }
            }
            Notice::Ended(peer) => {
                self.held.remove(&peer);
                self.waiting.retain(|(caller, _), _| *caller != peer);
                let tasks = self.tasks.iter().filter(|(_, work)| work.serves(peer));
                for task in tasks.map(|(task, _)| task).collect::<Vec<_>>() {
                    discard(self.tasks.remove(task));
                }
            }
        }
    }

    #[inline(never)]
    fn start_or_hold(&mut self, caller: Caller, body: Cow<'_, [u8]>) {
        if let Some(held) = self.held.get_mut(&caller.peer) {
            return held.push_back((caller, body.into_owned()));
        }
        if body.is_empty() {
            return self.fail(caller, FailureCode::Cancelled, "");
        }
        self.start(caller, &body, Pace::Batched);
        self.engine.pool.recycle(body);
    }

    fn cancel(&mut self, peer: PeerKey, call: u32) {
        let waiting = self.waiting.remove(&(peer, call)).and_then(|task| self.tasks.remove(task));
        if let Some(Work::Serving(serving)) = waiting {
            let caller = serving.caller;
            discard(serving);
            self.fail(caller, FailureCode::Cancelled, "");
        } else if let Some(held) = self.held.get_mut(&peer)
            && let Some((_, body)) = held.iter_mut().find(|(caller, _)| caller.call == call)
        {
            // It keeps its place in the window. Answering now would let a client that reads
            // nothing pile up failures without end.
            *body = Vec::new();
        }
    }

    #[inline(always)]
    fn start(&mut self, caller: Caller, body: &[u8], pace: Pace) {
        let (id, arguments) = body.split_first_chunk::<METHOD_ID>().expect("checked on arrival");
        let Some(method) = self.methods.find(u64::from_le_bytes(*id)) else {
            return self.fail(caller, FailureCode::UnknownMethod, "");
        };
        let (handler, task) = (self.methods.next_handler(method), self.tasks.vacant());
        let (_, mut cx) = self.tasks.enter(task);
        match guarded(|| handler.start(arguments, &mut cx, &mut self.reply)) {
            Some(Poll::Ready(Ok(()))) => self.reply(caller, pace),
            polled => self.set_aside(caller, method, polled),
        }
    }

    /// Deals with a handler that did not reply at once.
    #[inline(never)]
    fn set_aside(&mut self, caller: Caller, method: usize, polled: Polled) {
        let serving = Serving { handler: self.methods.take_handler(method), method, caller };
        if matches!(polled, Some(Poll::Pending)) {
            let task = self.tasks.insert(Work::Serving(serving));
            self.waiting.insert((caller.peer, caller.call), task);
        } else {
            self.finish(serving, polled, Pace::Batched);
        }
    }

    #[inline(always)]
    fn resume(&mut self, task: u32, pace: Pace) {
        match self.tasks.enter(task) {
            (Some(Work::Spawned(future)), mut cx) => {
                if guarded(|| future.as_mut().poll(&mut cx)) != Some(Poll::Pending) {
                    discard(self.tasks.remove(task));
                }
            }
            _ => self.resume_handler(task, pace),
        }
    }

    #[inline(never)]
    fn resume_handler(&mut self, task: u32, pace: Pace) {
        let (Some(Work::Serving(serving)), mut cx) = self.tasks.enter(task) else { return };
        let polled = guarded(|| serving.handler.resume(&mut cx, &mut self.reply));
        if !matches!(polled, Some(Poll::Pending))
            && let Some(Work::Serving(serving)) = self.tasks.remove(task)
        {
            self.waiting.remove(&(serving.caller.peer, serving.caller.call));
            self.finish(serving, polled, pace);
        }
    }

    fn finish(
        &mut self,
        Serving { handler, method, caller }: Serving<'s>,
        polled: Polled,
        pace: Pace,
    ) {
        let Some(Poll::Ready(result)) = polled else {
            discard(handler);
            return self.fail(caller, FailureCode::Panicked, "");
        };
        self.methods.return_handler(method, handler);
        match result {
            Ok(()) => self.reply(caller, pace),
            Err(error) => self.fail_handler(caller, *error),
        }
    }

    /// Sends what the handler wrote.
    #[inline(always)]
    fn reply(&mut self, caller: Caller, pace: Pace) {
        let Some(reply) = self.reply.short() else { return self.reply_at_length(caller, pace) };
        let congested = self.engine.state.lock().answer(caller, FrameKind::Reply, reply, pace);
        self.reply.restart();
        if congested {
            self.hold(caller.peer);
        }
    }

    #[inline(never)]
    fn reply_at_length(&mut self, caller: Caller, pace: Pace) {
        match self.reply.finish().map(Cow::into_owned) {
            Ok(reply) if reply.len() <= LONGEST_WHOLE => {
                self.answer_with(caller, |state| {
                    state.answer(caller, FrameKind::Reply, &reply, pace)
                });
                self.engine.pool.give(reply);
            }
            Ok(reply) => self.answer_with(caller, |state| state.reply_large(caller, reply)),
            Err(overflow) => self.fail_handler(caller, HandlerError::Reply(overflow.into())),
        }
    }

    #[cold]
    fn fail_handler(&mut self, caller: Caller, error: HandlerError) {
        match error {
            HandlerError::Request(DecodeError(why)) => {
                self.fail(caller, FailureCode::BadRequest, &why)
            }
            HandlerError::Reply(EncodeError::Invalid(why)) => {
                self.fail(caller, FailureCode::BadReply, &why)
            }
            HandlerError::Reply(EncodeError::TooLarge) => {
                let longest_body = self.engine.pool.longest_body();
                self.answer_with(caller, |state| state.refuse_reply(caller, longest_body));
            }
        }
    }

    #[cold]
    fn fail(&mut self, caller: Caller, code: FailureCode, detail: &str) {
        self.answer_with(caller, |state| state.fail(caller, code, detail));
    }

    fn answer_with(&mut self, caller: Caller, answer: impl FnOnce(&mut State) -> bool) {
        self.reply.discard();
        if answer(&mut self.engine.state.lock()) {
            self.hold(caller.peer);
        }
    }

    #[cold]
    fn hold(&mut self, peer: PeerKey) {
        self.held.entry(peer).or_default();
    }
}

/// Runs user code so that a panic, which gives `None`, ends only its own task.
#[inline(always)]
fn guarded<T>(run: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(run)).ok()
}

/// Drops user code, which may panic too.
fn discard<T>(value: T) {
    guarded(|| drop(value));
}
