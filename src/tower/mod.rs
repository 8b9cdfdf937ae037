//! Clients and servers as [tower](https://docs.rs/tower) services, with middleware around them.
//!
//! ```
//! use std::time::Duration;
//! use tower::{BoxError, ServiceBuilder};
//! use verbline::{ErrorKind, Node, tower::Request};
//!
//! #[verbline::service]
//! trait Prices {
//!     async fn quote(&self) -> u32;
//! }
//! # struct Book;
//! # impl Prices for Book { async fn quote(&self) -> u32 { 7 } }
//!
//! fn signed_in(request: Request) -> Result<Request, BoxError> {
//!     request.metadata.get("user").ok_or("sign in first")?;
//!     Ok(request)
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let node = Node::start().await?;
//! let layers = ServiceBuilder::new().filter(signed_in).load_shed().concurrency_limit(64);
//! node.serve(verbline::tower::server(PricesServer::new(Book), layers))?;
//!
//! let connection = node.connect(node.listen("127.0.0.1:0").await?).await?;
//! let layers = ServiceBuilder::new().timeout(Duration::from_secs(5));
//! let prices = PricesClient::new(verbline::tower::client(&connection, layers));
//! assert_eq!(prices.quote().metadata("user", "ada").await?, 7);
//! assert_eq!(prices.quote().await.unwrap_err().kind(), ErrorKind::Rejected);
//! # Ok(()) }
//! ```

mod attempts;
mod stack;

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
    time::Instant,
};

use tower_layer::Layer;
use tower_service::Service;
pub use verbline_core::{Blob, Body, Method, MethodKind, Request, Response};
use verbline_core::{Connection, Error, ErrorKind, Handler, Route};

use self::attempts::Tracker;
pub use self::stack::Stack;
use crate::{
    handler::{self, Answer},
    timer,
};

/// A connection whose calls pass through `layers` on their way to `connection`.
///
/// A call's deadline covers its time in the middleware. A streaming call leaves the middleware once
/// the server has accepted it.
///
/// # Panics
///
/// A call panics if it is polled on a tokio runtime that has its time driver turned off.
pub fn client(connection: &Connection, layers: impl Layer<Client, Service: Stack>) -> Connection {
    let client = Client::new(connection.clone());
    connection.through(Outgoing { stack: layers.layer(client.clone()), client })
}

/// A service for [`Node::serve`](crate::Node::serve) whose calls pass through `layers` on their way
/// to `service`.
///
/// The handler's [`Context`](crate::Context) shows the metadata, trace context and deadline as the middleware left
/// them. A streaming call stays in the middleware until it ends.
pub fn server<S: crate::Service, L: Layer<Server<S>, Service: Stack>>(
    service: S,
    layers: L,
) -> impl crate::Service {
    let (methods, server) = (service.methods(), Server::new(service));
    Incoming { methods, tracker: server.tracker.clone(), stack: layers.layer(server) }
}

/// A connection as a tower service. It is always ready, since calls queue in the connection.
#[derive(Clone, Debug)]
pub struct Client {
    connection: Connection,
    tracker: Tracker,
}

impl Client {
    /// Sends requests through `connection`.
    pub fn new(connection: Connection) -> Self {
        Self { connection, tracker: Tracker::default() }
    }
}

impl Service<Request> for Client {
    type Response = Response;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request) -> Answer {
        let (connection, attempts) = (self.connection.clone(), self.tracker.detach(&mut request));
        Box::pin(async move { attempts.make(async { connection.send(request).await }).await })
    }
}

/// A generated server as a tower service. It is always ready.
pub struct Server<S> {
    service: Arc<S>,
    tracker: Tracker,
}

impl<S: crate::Service> Server<S> {
    /// Answers requests with `service`.
    pub fn new(service: S) -> Self {
        Self { service: Arc::new(service), tracker: Tracker::default() }
    }
}

impl<S: crate::Service> Service<Request> for Server<S> {
    type Response = Response;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request) -> Answer {
        let (service, attempts) = (self.service.clone(), self.tracker.detach(&mut request));
        Box::pin(async move {
            let context = match request.method.kind() {
                MethodKind::Streaming => Some(attempts.claim_stream()?),
                _ => attempts.context(),
            };
            let context = context.map(|context| context.amended(&request));
            let answer = attempts.make(request.answer(&*service));
            match context {
                Some(context) => context.scope(answer).await,
                None => answer.await,
            }
        })
    }
}

impl<S> Clone for Server<S> {
    fn clone(&self) -> Self {
        Self { service: self.service.clone(), tracker: self.tracker.clone() }
    }
}

impl<S> fmt::Debug for Server<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Server")
    }
}

struct Outgoing<T> {
    stack: T,
    client: Client,
}

impl<T: Stack> Route for Outgoing<T> {
    fn call(&self, mut request: Request) -> Answer {
        let (connection, method) = (self.client.connection.clone(), request.method);
        let deadline = request.deadline.unwrap_or_else(|| Instant::now() + connection.timeout());
        let passage = self.client.tracker.attach(&mut request, None);
        let outcome = stack::run(self.stack.clone(), request);
        Box::pin(async move {
            let error = match timer::before(connection.node(), deadline, outcome).await {
                Ok(Some(Ok(response))) => return Ok(response),
                Ok(Some(Err(error))) => match error.downcast() {
                    // The connection has counted its own errors, and named the call in them.
                    Ok(error) => return Err(passage.fail(*error)),
                    Err(error) => stack::translate(&*error),
                },
                Ok(None) => {
                    let why =
                        "no reply within the call's timeout: its middleware or server is slow";
                    Error::new(ErrorKind::DeadlineExceeded, why)
                }
                Err(error) => error,
            };
            Err(passage.fail(connection.blame(error, method)))
        })
    }
}

struct Incoming<T> {
    stack: T,
    tracker: Tracker,
    methods: &'static [Method],
}

impl<T: Stack> crate::Service for Incoming<T> {
    fn methods(&self) -> &'static [Method] {
        self.methods
    }

    fn handler(&self, method: &Method) -> Box<dyn Handler + '_> {
        let own = self.methods.iter().find(|own| own.name() == method.name());
        let method = own.expect("a node asks only for the methods of a service");
        // It needs no timer: the caller cancels the call at its deadline, which drops this.
        handler::from_fn(move |body, context| {
            let mut request = Request::new(method, body);
            (request.deadline, request.trace) = (context.deadline(), context.trace());
            request.metadata = context.metadata().clone();
            let passage = self.tracker.attach(&mut request, Some(context));
            let outcome = stack::run(self.stack.clone(), request);
            Box::pin(async move {
                outcome.await.map_err(|error| passage.fail(stack::translate(&*error)))
            })
        })
    }
}
