//! The future of one call.

use std::{
    hint,
    mem::{self, ManuallyDrop},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use arrayvec::ArrayVec;

use crate::{
    Blob, Boxed, Connection, DecodeError, EncodeError, Error, ErrorKind, Exchange, Method,
    MethodKind, Options, Response, TraceContext, Writer,
    context::Scope,
    engine::{SLOW_PATH, Timeout},
    writer::Room,
};

/// A call, which is sent when it is first polled.
///
/// Dropping it is always safe. If the request has gone, the server is asked to drop the handler,
/// which may have run in part or in full, and any reply is discarded.
#[must_use = "a call does nothing until it is awaited"]
pub struct Call<'c, X: Exchange> {
    /// The arguments, until they are sent.
    exchange: Option<X>,
    /// Dropped by hand, so that the usual steps are plain stores.
    progress: ManuallyDrop<Progress>,
    timeout: Timeout,
    connection: &'c Connection,
    method: &'static Method,
}

enum Progress {
    /// Not sent, or ended.
    Idle,
    /// In flight under this number of the engine's.
    Sent(u32),
    Prepared(Box<Options>),
    Routed(Boxed<Result<Response, Error>>),
}

// The arguments are never pinned.
impl<X: Exchange> Unpin for Call<'_, X> {}

impl<'c, X: Exchange> Call<'c, X> {
    #[inline]
    pub(crate) fn new(connection: &'c Connection, method: &'static Method, exchange: X) -> Self {
        Self {
            exchange: Some(exchange),
            progress: ManuallyDrop::new(Progress::Idle),
            timeout: connection.timeout,
            connection,
            method,
        }
    }

    /// Replaces the connection's timeout for this call. It has no effect after the first poll.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Timeout::from(timeout).on_slow_path();
        self
    }

    /// Adds text for the handler to read. It has no effect after the first poll.
    pub fn metadata(self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.prepare(|options| options.metadata.insert(key, value))
    }

    /// Makes the call part of a trace. It has no effect after the first poll.
    pub fn trace(self, trace: TraceContext) -> Self {
        self.prepare(|options| options.trace = Some(trace))
    }

    fn prepare(mut self, change: impl FnOnce(&mut Options)) -> Self {
        if self.exchange.is_some() {
            let mut options = self.take_options();
            change(&mut options);
            *self.progress = Progress::Prepared(Box::new(options));
        }
        self
    }

    fn take_options(&mut self) -> Options {
        match mem::replace(&mut *self.progress, Progress::Idle) {
            Progress::Prepared(options) => *options,
            _ => self.connection.options(),
        }
    }

    /// The first poll of a call.
    #[inline(never)]
    fn begin(&mut self, cx: &mut Context<'_>) -> Poll<X::Output> {
        let id = self.method.cached_id();
        if X::NOTIFIES || (id | self.timeout.bits() | Scope::ambient()) & SLOW_PATH != 0 {
            hint::cold_path();
            return self.poll_unusual(cx);
        }
        let Connection { engine, peer, .. } = self.connection;
        let mut room = Room::new();
        let mut request = Writer::new(&mut room, &engine.pool);
        if let Err(error) = self.encode(id, &mut request) {
            return self.fail(error);
        }
        let number = &mut Numbered(&mut self.progress);
        let started = request
            .short()
            .and_then(|it| engine.try_start_call(*peer, self.timeout, it, cx, number));
        let Some(ended) = started else {
            hint::cold_path();
            let ended =
                engine.start_call(*peer, self.method, self.timeout, &mut request, cx, number);
            return self.go_on(ended, cx);
        };
        // It is all in its room, so there is nothing to drop.
        mem::forget(request);
        match *self.progress {
            Progress::Sent(number) if ended => self.collect(number, cx),
            _ => Poll::Pending,
        }
    }

    /// Follows a start, which tells whether there is more to poll.
    #[inline(never)]
    fn go_on(&mut self, started: Result<bool, Error>, cx: &mut Context<'_>) -> Poll<X::Output> {
        match started {
            Ok(true) => Pin::new(self).poll(cx),
            Ok(false) => Poll::Pending,
            Err(error) => self.fail(error),
        }
    }

    #[inline(always)]
    fn collect(&mut self, number: u32, cx: &mut Context<'_>) -> Poll<X::Output> {
        let mut reply = ArrayVec::new();
        if !self.connection.engine.take_short_reply(number, &mut reply) {
            hint::cold_path();
            return self.poll_at_length(number, cx);
        }
        self.progress = ManuallyDrop::new(Progress::Idle);
        match X::decode(&reply) {
            Ok(output) => Poll::Ready(output),
            Err(error) => self.fail(error.into()),
        }
    }

    #[inline(always)]
    fn encode(&mut self, id: u64, request: &mut Writer<'_>) -> Result<(), Error> {
        let exchange = self.exchange.as_mut().expect("a call was polled after it had finished");
        let encoded = request.write(&id.to_le_bytes());
        let encoded = encoded.map_err(EncodeError::from).and_then(|()| exchange.encode(request));
        self.exchange = None;
        encoded.map_err(|error| self.connection.unencodable(error))
    }

    /// Returns whether there is more to poll.
    #[inline(never)]
    fn send_with_options(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let (connection @ Connection { engine, peer, .. }, method) = (self.connection, self.method);
        let options = Options { timeout: Some(self.timeout.into()), ..self.take_options() };
        if connection.route().is_some() {
            let mut exchange = self.exchange.take().expect("a call was polled after it finished");
            let request = connection.request(method, options, |writer| exchange.encode(writer));
            *self.progress = Progress::Routed(match request {
                Ok(request) => connection.send(request),
                Err(error) => Box::pin(std::future::ready(Err(error))),
            });
            return Ok(true);
        }
        let id = method.id()?;
        let (mut envelope, timeout) = connection.envelope(method, options)?;
        envelope.timeout.take_if(|_| method.kind() == MethodKind::Notification);
        let mut room = Room::new();
        let mut request = Writer::new(&mut room, &engine.pool);
        envelope.write(&mut request).map_err(|full| connection.unencodable(full.into()))?;
        self.encode(id, &mut request)?;
        let mut number = Numbered(&mut self.progress);
        engine.start_call(*peer, method, timeout.into(), &mut request, cx, &mut number)
    }

    /// Deals with all but a call that is plain and new, or in flight.
    #[inline(never)]
    fn poll_unusual(&mut self, cx: &mut Context<'_>) -> Poll<X::Output> {
        let Progress::Routed(response) = &mut *self.progress else {
            let started = self.send_with_options(cx);
            return self.go_on(started, cx);
        };
        let response = ready!(response.as_mut().poll(cx));
        *self.progress = Progress::Idle;
        match response {
            Ok(Response { mut body, .. }) => self.decode_with_blobs(&body.head, &mut body.blobs),
            Err(error) => Poll::Ready(X::fail(error)),
        }
    }

    #[inline(never)]
    fn poll_at_length(&mut self, number: u32, cx: &mut Context<'_>) -> Poll<X::Output> {
        let reply = ready!(self.connection.engine.poll_call(number, cx));
        self.progress = ManuallyDrop::new(Progress::Idle);
        match reply {
            Ok(mut reply) => {
                let body = reply.body();
                self.decode_with_blobs(&body.head, &mut body.blobs)
            }
            Err(error) => self.fail(error),
        }
    }

    fn decode_with_blobs(&self, head: &[u8], blobs: &mut Vec<Blob>) -> Poll<X::Output> {
        X::decode_with_blobs(head, blobs).map_or_else(|why| self.fail(why.into()), Poll::Ready)
    }

    #[inline(always)]
    fn fail(&self, error: Error) -> Poll<X::Output> {
        Poll::Ready(X::fail(self.connection.blame(error, self.method)))
    }
}

impl<X: Exchange> Future for Call<'_, X> {
    type Output = X::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<X::Output> {
        let this = self.get_mut();
        match *this.progress {
            Progress::Idle => this.begin(cx),
            Progress::Sent(number) => this.collect(number, cx),
            _ => this.poll_unusual(cx),
        }
    }
}

impl<X: Exchange> Drop for Call<'_, X> {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn abandon(progress: &mut Progress, connection: &Connection) {
            if let Progress::Sent(number) = mem::replace(progress, Progress::Idle) {
                connection.engine.abandon_call(number);
            }
        }
        if !matches!(*self.progress, Progress::Idle) {
            abandon(&mut self.progress, self.connection);
        }
    }
}

/// Where the engine notes a call's number, before it runs anything that could panic.
pub(crate) trait Numbering {
    fn note(&mut self, number: u32);
}

struct Numbered<'p>(&'p mut ManuallyDrop<Progress>);

impl Numbering for Numbered<'_> {
    #[inline(always)]
    fn note(&mut self, number: u32) {
        *self.0 = ManuallyDrop::new(Progress::Sent(number));
    }
}

impl Numbering for Option<u32> {
    fn note(&mut self, number: u32) {
        *self = Some(number);
    }
}

impl From<DecodeError> for Error {
    #[cold]
    fn from(DecodeError(why): DecodeError) -> Self {
        Self::new(ErrorKind::Codec, format!("cannot read the reply: {why}")).with_may_have_run(true)
    }
}
