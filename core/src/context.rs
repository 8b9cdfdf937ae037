//! What a handler can learn of its call, and what the calls that it makes inherit.

use std::{
    cell::{Cell, RefCell},
    fmt,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Error, Metadata, Pipe, Request, TraceContext,
    engine::{Caller, Engine, LinkFacts, PeerKey, SLOW_PATH},
    envelope::Envelope,
    settings::LONGEST_TIMEOUT,
};

scoped_tls::scoped_thread_local!(static SCOPE: Scope);

thread_local! {
    /// [`SLOW_PATH`] while a handler runs. A word, so that a call tests it with its other flags.
    static AMBIENT: Cell<u64> = const { Cell::new(0) };
}

/// The call that a handler is answering.
#[derive(Clone)]
pub struct Context {
    pub(crate) engine: Arc<Engine>,
    pub(crate) caller: Caller,
    details: Details,
}

#[derive(Clone)]
pub(crate) struct Details {
    began: Instant,
    timeout: Allowance,
    trace: Option<TraceContext>,
    metadata: Metadata,
    link: Option<Arc<LinkFacts>>,
}

#[derive(Clone, Copy)]
enum Allowance {
    /// The caller's `call_timeout`.
    Usual,
    Stated(Option<Duration>),
}

/// Where a handler's thread finds its call. Most handlers never look, so the details of a plain
/// request are made only when one does.
pub(crate) struct Scope {
    engine: Arc<Engine>,
    peer: Cell<PeerKey>,
    call: Cell<u32>,
    details: RefCell<Option<Details>>,
    /// Whether there are any, in a word that is cheap to test.
    has_details: Cell<bool>,
}

impl Context {
    /// The call that this code is answering, inside a handler or a [`scope`](Self::scope).
    pub fn current() -> Option<Self> {
        Scope::with_current(|scope| Self {
            engine: scope.engine.clone(),
            caller: scope.caller(),
            details: scope.completed(Details::clone),
        })
    }

    /// Runs `future` as part of this call, on any task. The calls that it makes inherit the
    /// deadline and the trace context, as those of the handler do.
    pub async fn scope<F: Future>(self, future: F) -> F::Output {
        let mut scope = Scope::new(self.engine);
        scope.begin(self.caller);
        scope.restore(self.details);
        let mut future = pin!(future);
        // Borrowed mutably, since a shared borrow could not be sent to another thread.
        let scope = &mut scope;
        poll_fn(move |cx| scope.enter(|| future.as_mut().poll(cx))).await
    }

    /// When the caller stops waiting. Notifications have no deadline, nor streams unless given one.
    pub fn deadline(&self) -> Option<Instant> {
        self.details.deadline()
    }

    /// What the caller attached to the call.
    pub fn metadata(&self) -> &Metadata {
        &self.details.metadata
    }

    /// The caller's place in a trace.
    pub fn trace(&self) -> Option<TraceContext> {
        self.details.trace
    }

    /// The name of the key that the caller proved. `None` on a node that has no keys.
    pub fn key_name(&self) -> Option<&str> {
        self.link().key_name.as_deref()
    }

    /// The caller's address, or its process on shared memory.
    pub fn peer_address(&self) -> &str {
        &self.link().address
    }

    /// The transport that carried the call: `shm`, `rdma` or `tcp`.
    pub fn transport(&self) -> &'static str {
        self.link().scheme
    }

    /// The name of the call's traffic class.
    pub fn class(&self) -> &str {
        &self.link().class
    }

    /// Whether the call was encrypted on its way.
    pub fn is_encrypted(&self) -> bool {
        self.link().encrypted
    }

    /// The same call, with what middleware has made of its request.
    #[doc(hidden)]
    #[must_use]
    pub fn amended(mut self, request: &Request) -> Self {
        let details = &mut self.details;
        let timeout = request.deadline.map(|at| at.saturating_duration_since(details.began));
        details.timeout = Allowance::Stated(timeout);
        (details.trace, details.metadata) = (request.trace, request.metadata.clone());
        self
    }

    /// Takes this end of a streaming call's pipe. It must be closed before the handler ends.
    #[doc(hidden)]
    pub fn accept_pipe(&self) -> Result<Pipe, Error> {
        Pipe::accept(&self.engine, self.caller)
    }

    fn link(&self) -> &LinkFacts {
        self.details.link.as_ref().expect("a context is made from completed details")
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context of a call from {}", self.peer_address())
    }
}

impl Details {
    pub(crate) fn plain(began: Instant) -> Self {
        Self { timeout: Allowance::Usual, ..Self::of(Envelope::default(), began) }
    }

    pub(crate) fn of(Envelope { timeout, trace, metadata }: Envelope, began: Instant) -> Self {
        Self { began, timeout: Allowance::Stated(timeout), trace, metadata, link: None }
    }

    pub(crate) fn began(&self) -> Instant {
        self.began
    }

    pub(crate) fn trace(&self) -> Option<TraceContext> {
        self.trace
    }

    /// Looks up who is calling, which can be done only while the session is remembered.
    pub(crate) fn complete(&mut self, engine: &Engine, caller: Caller) {
        self.link.get_or_insert_with(|| engine.state.lock().link_facts(caller.peer));
    }

    fn deadline(&self) -> Option<Instant> {
        let timeout = match self.timeout {
            Allowance::Usual => self.link.as_ref().map(|link| link.call_timeout),
            Allowance::Stated(timeout) => timeout,
        };
        Some(self.began + timeout?.min(LONGEST_TIMEOUT))
    }
}

impl Scope {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        let (details, has_details) = Default::default();
        Self { engine, peer: Cell::new(PeerKey::NOBODY), call: Cell::new(0), details, has_details }
    }

    /// [`SLOW_PATH`] if this thread is in a handler, and otherwise 0.
    #[inline(always)]
    pub(crate) fn ambient() -> u64 {
        AMBIENT.get()
    }

    /// The deadline and trace context that a call made now inherits.
    pub(crate) fn inheritance() -> (Option<Instant>, Option<TraceContext>) {
        let inherit = |details: &Details| (details.deadline(), details.trace);
        Self::with_current(|scope| scope.completed(inherit)).unwrap_or_default()
    }

    /// Makes this the thread's scope while `run` runs.
    #[inline(always)]
    pub(crate) fn enter<R>(&self, run: impl FnOnce() -> R) -> R {
        struct Restore(u64);
        impl Drop for Restore {
            #[inline(always)]
            fn drop(&mut self) {
                AMBIENT.set(self.0);
            }
        }
        let _restore = Restore(AMBIENT.replace(SLOW_PATH));
        SCOPE.set(self, run)
    }

    pub(crate) fn begin(&self, caller: Caller) {
        self.begin_run(caller.peer);
        self.begin_next(caller.call);
    }

    /// Begins a run of one peer's calls. Copying a whole caller for each would stall the processor.
    #[inline(always)]
    pub(crate) fn begin_run(&self, peer: PeerKey) {
        self.peer.set(peer);
    }

    #[inline(always)]
    pub(crate) fn begin_next(&self, call: u32) {
        self.call.set(call);
        if self.has_details.get() {
            self.forget();
        }
    }

    #[cold]
    fn forget(&self) {
        self.end();
    }

    pub(crate) fn restore(&self, details: Details) {
        self.has_details.set(true);
        self.details.replace(Some(details));
    }

    /// Takes away the details of the call that has just been polled, if any were made.
    pub(crate) fn end(&self) -> Option<Details> {
        self.has_details.set(false);
        self.details.take()
    }

    /// Runs `run` as part of a call whose details were set aside.
    pub(crate) fn resume<R>(
        &self,
        caller: Caller,
        details: &mut Option<Details>,
        run: impl FnOnce() -> R,
    ) -> R {
        self.begin(caller);
        details.take().into_iter().for_each(|details| self.restore(details));
        let result = self.enter(run);
        *details = self.end();
        result
    }

    fn caller(&self) -> Caller {
        Caller::of_small_request(self.peer.get(), self.call.get())
    }

    fn with_current<R>(read: impl FnOnce(&Self) -> R) -> Option<R> {
        (Self::ambient() != 0).then(|| SCOPE.with(read))
    }

    fn completed<R>(&self, read: impl FnOnce(&Details) -> R) -> R {
        self.has_details.set(true);
        let mut details = self.details.borrow_mut();
        let details = details.get_or_insert_with(|| Details::plain((self.engine.clock)()));
        details.complete(&self.engine, self.caller());
        read(details)
    }
}
