//! The built-in service that hands byte streams to the listener of their name.

use std::{
    collections::HashMap,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex, OnceLock, Weak},
    task::{self, Poll, ready},
};

use futures_util::Stream;
use tokio::sync::{mpsc, mpsc::error::TrySendError, oneshot};
use verbline_core::{Body, Context, Error, ErrorKind, Handler, Method, Pipe, Response, Service};

use super::{Accepted, ByteStream, GREETING, OPEN};
use crate::{Node, handler, lock};

/// Streams that are open and not yet accepted. Each holds at most its first window.
const BACKLOG: usize = 1024;

type Names = Mutex<HashMap<Vec<u8>, mpsc::Sender<Arrival>>>;

/// A node's listeners. The drivers own them, so they end when the node does.
pub(crate) type Listeners = OnceLock<Weak<Names>>;

/// Accepts the byte streams of one name, and keeps its node running. Dropping it frees the name.
///
/// As a [`Stream`] it ends when the node shuts down, and never yields an error.
#[derive(Debug)]
pub struct ByteListener {
    arrivals: mpsc::Receiver<Arrival>,
    node: verbline_core::Node,
}

#[derive(Debug)]
pub(crate) struct Arrival {
    pipe: Pipe,
    context: Context,
    done: oneshot::Sender<()>,
}

impl Node {
    /// Accepts the streams that peers [open](ByteStream::open) under this name. Once 1,024 are
    /// waiting to be accepted, further ones fail as [`Overloaded`](ErrorKind::Overloaded).
    pub fn accept_streams(&self, name: &str) -> Result<ByteListener, Error> {
        let names = self.listeners.get_or_init(|| {
            let names = Arc::default();
            let listeners = Arc::downgrade(&names);
            // A node that cannot serve has stopped, and drops the names.
            _ = self.serve(Switchboard(names));
            listeners
        });
        let names = names.upgrade().ok_or_else(closed)?;
        let mut names = lock(&names);
        names.retain(|_, listener| !listener.is_closed());
        if names.contains_key(name.as_bytes()) {
            let message = format!("this node already accepts streams named {name:?}");
            return Err(Error::new(ErrorKind::Config, message));
        }
        let (listener, arrivals) = mpsc::channel(BACKLOG);
        names.insert(name.into(), listener);
        Ok(ByteListener { arrivals, node: self.core.clone() })
    }
}

impl ByteListener {
    /// Waits for the next stream, and fails once the node has shut down. Dropping the future loses
    /// no stream.
    pub async fn accept(&mut self) -> Result<ByteStream, Error> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await.ok_or_else(closed)?
    }
}

impl Stream for ByteListener {
    type Item = Result<ByteStream, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(ready!(self.arrivals.poll_recv(cx)).map(|Arrival { pipe, context, done }| {
            Ok(ByteStream::new(pipe, Some(Accepted { context, done, _running: self.node.clone() })))
        }))
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "cannot accept streams: this node has shut down")
}

struct Switchboard(Arc<Names>);

impl Service for Switchboard {
    fn methods(&self) -> &'static [Method] {
        &OPEN
    }

    fn handler(&self, _: &Method) -> Box<dyn Handler + '_> {
        handler::from_fn(|name: Body, context| {
            Box::pin(carry(lock(&self.0).get(&name.head).cloned(), context))
        })
    }
}

/// Lasts as long as the stream.
async fn carry(
    listener: Option<mpsc::Sender<Arrival>>,
    context: Context,
) -> Result<Response, Error> {
    let nobody = || Error::new(ErrorKind::UnknownMethod, "no listener has that name");
    let place = listener.ok_or_else(nobody)?.try_reserve_owned().map_err(|why| match why {
        TrySendError::Closed(_) => nobody(),
        TrySendError::Full(_) => Error::new(
            ErrorKind::Overloaded,
            format!("{BACKLOG} streams are waiting to be accepted; open it later or elsewhere"),
        ),
    })?;
    let open = Open(context.accept_pipe()?);
    let carried = async {
        poll_fn(|cx| open.0.poll_write(cx, &GREETING)).await?;
        let (done, finished) = oneshot::channel();
        place.send(Arrival { pipe: open.0.clone(), context, done });
        let unwanted = "the listener was dropped before it accepted the stream";
        finished.await.map_err(|_| Error::new(ErrorKind::Aborted, unwanted))
    };
    carried.await.map_err(|error| error.with_may_have_run(true))?;
    Ok(Body::default().into())
}

/// Closes the pipe as the handler ends, however it does, and so before the call is answered.
struct Open(Pipe);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.close(Error::new(ErrorKind::Aborted, "the other end has closed the stream"));
    }
}
