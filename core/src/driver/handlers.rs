//! The life of a handler, from its request to its answer.

use std::task::Poll;

use tracing::Span;

use super::dispatch::{Dispatcher, Work, discard, guarded};
use crate::{
    EncodeError, Error, ErrorKind, Handled, Handler, HandlerError, MethodKind,
    context::{Details, Scope},
    engine::{Caller, State},
    envelope::Envelope,
    health,
    method::ENVELOPE_ID,
    session::Pace,
    wire::METHOD_ID,
};

/// What a poll of a handler gave, or `None` if it panicked.
type Polled = Option<Poll<Handled>>;

pub(super) struct Serving<'s> {
    handler: Box<dyn Handler + 's>,
    method: usize,
    caller: Caller,
    /// In the scope while the handler is polled.
    details: Option<Details>,
    span: Span,
}

impl<'s> Dispatcher<'s> {
    /// Starts a small request of the scope's run.
    #[inline(always)]
    pub(super) fn start(&mut self, caller: Caller, body: &[u8], pace: Pace, scope: &Scope) {
        let (id, arguments) = body.split_first_chunk::<METHOD_ID>().expect("checked on arrival");
        if let Some(method) = self.methods.find(u64::from_le_bytes(*id))
            && self.gate.is_open()
            && self.methods.entry(method).count_unless_sampled()
        {
            scope.begin_next(caller.call);
            match self.first_poll(method, arguments) {
                Some(Poll::Ready(Ok(()))) => self.reply(caller, method, pace),
                polled => self.set_aside(caller, method, polled, Span::none(), scope),
            }
        } else {
            self.start_any(caller, body, pace, scope);
        }
    }

    /// Starts a request that may have an envelope, be refused or be timed.
    #[inline(never)]
    pub(super) fn start_any(&mut self, caller: Caller, body: &[u8], pace: Pace, scope: &Scope) {
        let Some((envelope, id, arguments)) = unwrap(body) else {
            let why = Error::new(ErrorKind::Codec, "the request's envelope is malformed");
            return self.refuse(caller, None, &why);
        };
        let Some(method) = self.methods.find(id) else {
            let (namesake, why) = self.methods.explain_unknown(id);
            return self.refuse(caller, namesake, &why);
        };
        let is_exempt = id == health::CHECK[0].cached_id() && !self.gate.is_draining();
        if !self.gate.is_open() && !is_exempt {
            return self.refuse(caller, Some(method), &self.gate.refusal());
        }
        let (now, entry) = ((self.engine.clock)(), self.methods.entry(method));
        let weight = entry.count_or_sample(now);
        let details = envelope.map_or(Details::plain(now), |envelope| Details::of(envelope, now));
        let span = details.trace().map_or(
            Span::none(),
            |traceparent| tracing::info_span!("call", method = entry.method.name(), %traceparent),
        );
        scope.begin(caller);
        scope.restore(details);
        match span.in_scope(|| self.first_poll(method, arguments)) {
            Some(Poll::Ready(Ok(()))) => {
                let took = weight.map(|weight| ((self.engine.clock)() - now, weight));
                self.reply(caller, method, pace);
                if let Some((took, weight)) = took {
                    self.methods.entry(method).tally.rest.lock().latency.record(took, weight);
                }
            }
            polled => self.set_aside(caller, method, polled, span, scope),
        }
    }

    pub(super) fn is_notification(&mut self, request: &[u8]) -> bool {
        let method = unwrap(request).and_then(|(_, id, _)| self.methods.find(id));
        method.is_some_and(|it| self.methods.entry(it).method.kind() == MethodKind::Notification)
    }

    #[inline(always)]
    fn first_poll(&mut self, method: usize, arguments: &[u8]) -> Polled {
        let (handler, task) = (&mut self.methods.entry(method).next, self.tasks.vacant());
        let (_, mut cx) = self.tasks.enter(task);
        guarded(|| handler.start(arguments, &mut self.blobs, &mut cx, &mut self.reply))
    }

    /// Deals with a handler that did not reply at once.
    #[inline(never)]
    fn set_aside(
        &mut self,
        caller: Caller,
        method: usize,
        polled: Polled,
        span: Span,
        scope: &Scope,
    ) {
        let mut details = scope.end().unwrap_or_else(|| Details::plain((self.engine.clock)()));
        let entry = self.methods.entry(method);
        // The handler of a notification outlives its session.
        let is_notification = entry.method.kind() == MethodKind::Notification;
        if is_notification {
            details.complete(self.engine, caller);
        }
        let handler = entry.take_handler();
        let serving = Serving { handler, method, caller, details: Some(details), span };
        if !matches!(polled, Some(Poll::Pending)) {
            return self.finish(serving, polled, Pace::Batched);
        }
        self.gate.enter();
        let task = self.tasks.insert(Work::Serving(serving));
        // A client that reuses the number of a waiting call has given that one up.
        if !is_notification
            && let Some(ousted) = self.waiting.insert((caller.peer, caller.call), task)
        {
            self.drop_handler(ousted, scope);
        }
    }

    #[inline(never)]
    pub(super) fn resume_handler(&mut self, task: u32, pace: Pace, scope: &Scope) {
        let (Some(Work::Serving(serving)), mut cx) = self.tasks.enter(task) else { return };
        let Serving { handler, caller, details, span, .. } = serving;
        let polled = scope.resume(*caller, details, || {
            span.in_scope(|| guarded(|| handler.resume(&mut cx, &mut self.reply)))
        });
        if !matches!(polled, Some(Poll::Pending))
            && let Some(Work::Serving(serving)) = self.tasks.remove(task)
        {
            self.waiting.remove(&(serving.caller.peer, serving.caller.call));
            self.gate.leave();
            self.finish(serving, polled, pace);
        }
    }

    /// Ends a handler that waits, because its caller no longer does.
    pub(super) fn drop_handler(&mut self, task: u32, scope: &Scope) {
        if let Some(Work::Serving(mut serving)) = self.tasks.remove(task) {
            self.note_latency(&serving);
            scope.resume(serving.caller, &mut serving.details, || discard(serving.handler));
            self.gate.leave();
            self.fail(serving.caller, Some(serving.method), &cancelled());
        }
    }

    fn finish(&mut self, serving: Serving<'s>, polled: Polled, pace: Pace) {
        self.note_latency(&serving);
        let Serving { handler, method, caller, .. } = serving;
        let Some(Poll::Ready(result)) = polled else {
            discard(handler);
            let why =
                Error::new(ErrorKind::Panicked, "the handler panicked; see the server's output");
            return self.fail(caller, Some(method), &why.with_may_have_run(true));
        };
        self.methods.entry(method).spare.push(handler);
        match result {
            Ok(()) => self.reply(caller, method, pace),
            Err(error) => self.fail_handler(caller, method, *error),
        }
    }

    fn note_latency(&mut self, Serving { details, method, .. }: &Serving<'_>) {
        let Some(details) = details else { return };
        let took = (self.engine.clock)() - details.began();
        self.methods.entry(*method).tally.rest.lock().latency.record(took, 1);
    }

    /// Sends what the handler wrote.
    #[inline(always)]
    fn reply(&mut self, caller: Caller, method: usize, pace: Pace) {
        let Some(reply) = self.reply.short() else {
            return self.reply_at_length(caller, method, pace);
        };
        let congested = self.engine.state.lock().reply(caller, reply, pace);
        self.reply.restart();
        self.hold_if(congested, caller);
    }

    #[inline(never)]
    fn reply_at_length(&mut self, caller: Caller, method: usize, pace: Pace) {
        if self.engine.seal(Some(caller.peer), &mut self.reply).is_err() {
            return self.fail_handler(caller, method, HandlerError::Reply(EncodeError::TooLarge));
        }
        let congested = match self.reply.whole() {
            Some(reply) => self.engine.state.lock().reply(caller, reply, pace),
            None => {
                let reply = self.reply.take().expect("it is sealed");
                self.engine.state.lock().reply_large(caller, reply)
            }
        };
        self.reply.discard();
        self.hold_if(congested, caller);
    }

    #[cold]
    fn fail_handler(&mut self, caller: Caller, method: usize, error: HandlerError) {
        self.fail(caller, Some(method), &error.into_error(self.engine.pool.longest_body()));
    }

    pub(super) fn answer_cancelled(&mut self, caller: Caller) {
        self.refuse(caller, None, &cancelled());
    }

    /// Fails a call that no handler has seen.
    #[cold]
    fn refuse(&mut self, caller: Caller, method: Option<usize>, why: &Error) {
        self.methods.tally(method).count();
        self.fail(caller, method, why);
    }

    #[cold]
    fn fail(&mut self, caller: Caller, method: Option<usize>, why: &Error) {
        *self.methods.tally(method).rest.lock().failures.entry(why.kind()).or_default() += 1;
        let method = method.map(|method| self.methods.entry(method).method.name());
        tracing::debug!(method, error = %why, "failed a call");
        self.reply.discard();
        let congested = State::fail(&mut self.engine.state.lock(), caller, why);
        self.hold_if(congested, caller);
    }

    #[inline(always)]
    fn hold_if(&mut self, congested: bool, caller: Caller) {
        if congested {
            std::hint::cold_path();
            self.held.entry(caller.peer).or_default();
        }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Aborted, "the call was cancelled").with_may_have_run(true)
}

/// Splits a request into any envelope, the method's id and the arguments.
fn unwrap(body: &[u8]) -> Option<(Option<Envelope>, u64, &[u8])> {
    let split_id =
        |bytes| <[u8]>::split_first_chunk(bytes).map(|(id, rest)| (u64::from_le_bytes(*id), rest));
    let (id, rest) = split_id(body)?;
    if id != ENVELOPE_ID {
        return Some((None, id, rest));
    }
    let (envelope, rest) = Envelope::split(rest)?;
    split_id(rest).map(|(id, arguments)| (Some(envelope), id, arguments))
}
