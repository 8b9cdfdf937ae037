//! Calls as values, which middleware can inspect, delay, repeat and send elsewhere.

use std::{
    any::Any,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use crate::{
    Body, Connection, Error, ErrorKind, HandlerError, Metadata, Method, MethodKind, Overflow, Pipe,
    Service, TraceContext, Writer,
    buffer::Pool,
    engine::{Engine, Timeout, request_too_large},
    envelope::Envelope,
    settings::LONGEST_TIMEOUT,
    writer::Room,
};

/// A future that borrows nothing.
pub type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A call with its arguments encoded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What is called.
    pub method: &'static Method,
    /// When the caller stops waiting. A stream may have none.
    pub deadline: Option<Instant>,
    /// The caller's place in a trace.
    pub trace: Option<TraceContext>,
    /// Text for the handler.
    pub metadata: Metadata,
    /// The arguments.
    pub body: Body,
    /// State of middleware that follows the request and its clones. It is not sent.
    #[doc(hidden)]
    pub attachment: Option<Arc<dyn Any + Send + Sync>>,
}

/// The outcome of a [`Request`]: the encoded result, or the stream that the server has accepted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Response {
    /// The result. Empty for a notification, and at the client of a stream.
    pub body: Body,
    /// The client's end of a streaming call.
    #[doc(hidden)]
    pub pipe: Option<Pipe>,
}

/// Stands between a [`Connection`] and its servers.
pub trait Route: Send + Sync + 'static {
    /// Carries out a call by its deadline. Dropping the future cancels it.
    fn call(&self, request: Request) -> Boxed<Result<Response, Error>>;
}

impl From<Body> for Response {
    fn from(body: Body) -> Self {
        Self { body, pipe: None }
    }
}

impl Request {
    /// A request with no deadline of its own, and so its connection's timeout.
    pub fn new(method: &'static Method, body: Body) -> Self {
        Self {
            method,
            deadline: None,
            trace: None,
            metadata: Metadata::default(),
            body,
            attachment: None,
        }
    }

    /// Runs the request's handler in `service`, as a node would.
    pub async fn answer(mut self, service: &impl Service) -> Result<Response, Error> {
        let id = self.method.id()?;
        let method = service.methods().iter().find(|own| own.id().is_ok_and(|own| own == id));
        let unknown = || Error::new(ErrorKind::UnknownMethod, format!("no method {}", self.method));
        let mut handler = service.handler(method.ok_or_else(unknown)?);
        let pool = crate::Context::current()
            .map_or_else(|| Arc::new(Pool::unlimited()), |context| context.engine.pool.clone());
        let mut started = false;
        let reply = poll_fn(|cx| {
            let mut room = Room::new();
            let mut reply = Writer::new(&mut room, &pool);
            let Body { head, blobs } = &mut self.body;
            std::task::ready!(match std::mem::replace(&mut started, true) {
                false => handler.start(head, blobs, cx, &mut reply),
                true => handler.resume(cx, &mut reply),
            })?;
            Poll::Ready(reply.take().map_err(|full| Box::new(HandlerError::Reply(full.into()))))
        });
        reply.await.map(Response::from).map_err(|error| error.into_error(pool.longest_body()))
    }
}

impl Connection {
    /// Carries out a request that is already encoded.
    pub fn send(&self, request: Request) -> Boxed<Result<Response, Error>> {
        if let Some(route) = self.route() {
            return route.call(request);
        }
        let (connection, method) = (self.clone(), request.method);
        Box::pin(async move {
            let response = connection.send_directly(request).await;
            response.map_err(|error| connection.blame(error, method))
        })
    }

    async fn send_directly(&self, request: Request) -> Result<Response, Error> {
        let (engine, method) = (&self.engine, request.method);
        let stated = request.deadline.map(|at| time_left(at, (engine.clock)())).transpose()?;
        let timeout = stated.unwrap_or(self.timeout());
        let stated = match method.kind() {
            MethodKind::Unary => Some(timeout),
            MethodKind::Notification => None,
            MethodKind::Streaming => stated,
        };
        let envelope =
            Envelope { timeout: stated, trace: request.trace, metadata: request.metadata };
        envelope.check()?;
        let id = method.id()?;
        let write = |writer: &mut Writer<'_>| -> Result<(), Overflow> {
            envelope.write(writer)?;
            writer.write(&id.to_le_bytes())?;
            writer.append(request.body)
        };
        if method.kind() == MethodKind::Streaming {
            let pipe = {
                let mut room = Room::new();
                let mut writer = encoded(Writer::new(&mut room, &engine.pool), engine, write)?;
                Pipe::open(self, method, stated, &mut writer)?
            };
            poll_fn(|cx| pipe.poll_accepted(cx)).await?;
            return Ok(Response { body: Body::default(), pipe: Some(pipe) });
        }
        let (mut call, mut write) = (InFlight { engine, number: None }, Some(write));
        poll_fn(|cx| {
            if let Some(write) = write.take() {
                let mut room = Room::new();
                let mut writer = encoded(Writer::new(&mut room, &engine.pool), engine, write)?;
                let (timeout, number) = (Timeout::from(timeout), &mut call.number);
                if !engine.start_call(self.peer, method, timeout, &mut writer, cx, number)? {
                    return Poll::Pending;
                }
            }
            let reply = std::task::ready!(engine.poll_call(call.number.expect("started"), cx));
            call.number = None;
            Poll::Ready(reply.map(|reply| reply.into_body().into()))
        })
        .await
    }
}

/// Abandons its call when it is dropped.
struct InFlight<'e> {
    engine: &'e Engine,
    number: Option<u32>,
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.number.inspect(|&number| self.engine.abandon_call(number));
    }
}

fn encoded<'w>(
    mut writer: Writer<'w>,
    engine: &Engine,
    write: impl FnOnce(&mut Writer<'_>) -> Result<(), Overflow>,
) -> Result<Writer<'w>, Error> {
    write(&mut writer).map_err(|_| request_too_large(engine.pool.longest_body()))?;
    Ok(writer)
}

pub(crate) fn time_left(deadline: Instant, now: Instant) -> Result<Duration, Error> {
    let left = deadline.checked_duration_since(now).filter(|left| !left.is_zero());
    left.map(|left| left.min(LONGEST_TIMEOUT)).ok_or_else(|| {
        Error::new(ErrorKind::DeadlineExceeded, "its deadline had passed before it was sent")
    })
}
