//! Follows a call through middleware that may copy, delay, repeat or abandon its request.

use std::{
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use verbline_core::{Context, Error, ErrorKind, Request, Response};

use crate::lock;

/// Shared by the top and the bottom of one stack.
#[derive(Clone, Debug, Default)]
pub(super) struct Tracker {
    /// Its middleware makes requests of its own, which could belong to any call.
    has_strays: Arc<AtomicBool>,
}

/// Shared by every copy of one request.
#[derive(Default)]
pub(super) struct Attempts {
    /// At the server.
    context: Option<Context>,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// The attempts that have begun, less those that are known not to have run.
    may_have_run: usize,
    /// The caller has been told how the call ended.
    failed: bool,
    stream_claimed: bool,
}

/// A call on its way through a stack.
pub(super) struct Passage(Tracker, Arc<Attempts>);

impl Tracker {
    /// For the top of the stack.
    pub(super) fn attach(&self, request: &mut Request, context: Option<Context>) -> Passage {
        let attempts = Arc::new(Attempts { context, ..Attempts::default() });
        request.attachment = Some(attempts.clone());
        Passage(self.clone(), attempts)
    }

    /// For the bottom.
    pub(super) fn detach(&self, request: &mut Request) -> Arc<Attempts> {
        request.attachment.take().and_then(|it| it.downcast().ok()).unwrap_or_else(|| {
            self.has_strays.store(true, SeqCst);
            Arc::default()
        })
    }
}

impl Passage {
    /// Makes `error` speak for all the attempts, and rules out further ones.
    pub(super) fn fail(self, error: Error) -> Error {
        let mut tally = lock(&self.1.tally);
        tally.failed = true;
        let may_have_run = tally.may_have_run > 0 || self.0.has_strays.load(SeqCst);
        let may_have_run = may_have_run || error.may_have_run();
        error.with_may_have_run(may_have_run)
    }
}

impl Attempts {
    /// An attempt that is dropped midway stays counted.
    pub(super) async fn make(
        &self,
        attempt: impl Future<Output = Result<Response, Error>>,
    ) -> Result<Response, Error> {
        match &mut *lock(&self.tally) {
            Tally { failed: true, .. } => {
                return Err(Error::new(ErrorKind::Aborted, "the call has already failed"));
            }
            Tally { may_have_run, .. } => *may_have_run += 1,
        }
        let outcome = attempt.await;
        if outcome.as_ref().is_err_and(|error| !error.may_have_run()) {
            lock(&self.tally).may_have_run -= 1;
        }
        outcome
    }

    /// The call that a unary handler is part of, on whatever task the middleware runs it.
    pub(super) fn context(&self) -> Option<Context> {
        self.context.clone().or_else(Context::current)
    }

    /// A stream cannot be replayed, and its handler must end before its call does.
    pub(super) fn claim_stream(&self) -> Result<Context, Error> {
        let is_first = !mem::replace(&mut lock(&self.tally).stream_claimed, true);
        Context::current().filter(|_| is_first).ok_or_else(|| {
            let rule = "a server's middleware must neither repeat nor spawn a streaming call";
            Error::new(ErrorKind::Rejected, rule)
        })
    }
}
