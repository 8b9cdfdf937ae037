//! Byte streams that behave as TCP sockets do, on any transport.
//!
//! Each is one streaming call, whose argument is the listener's name. The server's first byte is a
//! greeting, which stops the call's timeout for good. The user's bytes follow.

mod listener;

use std::{
    fmt,
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    task::{self, Poll, Waker, ready},
};

use tokio::{
    io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf},
    sync::oneshot,
};
use verbline_core::{
    Connection, Context, Error, ErrorKind, Method, MethodKind, Node, Pipe, Request, Signature,
};

pub use self::listener::ByteListener;
pub(crate) use self::listener::Listeners;

static OPEN: [Method; 1] =
    [Method::new("verbline.bytes", MethodKind::Streaming, false, || Ok(Signature::default()))];
const GREETING: [u8; 1] = [0];
/// The slices of a vectored write are copied together up to this size, so that they share a packet.
const GATHERED: usize = 8000;

/// An ordered stream of bytes each way, with tokio's I/O traits.
///
/// Shutting it down ends what this side writes, and the other direction goes on. Dropping it does
/// the same and stops reading; what was written is still delivered. A read gives end-of-file only
/// after one of those, and an error if the stream was cut off. No timeout applies once it is open.
///
/// ```
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
/// use verbline::{ByteStream, Node};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let server = Node::start().await?;
/// let mut listener = server.accept_streams("logs")?;
/// let address = server.listen("127.0.0.1:0").await?;
///
/// let connection = Node::start().await?.connect(address).await?;
/// ByteStream::open(&connection, "logs").await?.write_all(b"started").await?;
///
/// let mut line = String::new();
/// listener.accept().await?.read_to_string(&mut line).await?;
/// assert_eq!(line, "started");
/// # Ok(()) }
/// ```
pub struct ByteStream {
    pipe: Pipe,
    received: Vec<u8>,
    consumed: usize,
    gathered: Vec<u8>,
    /// Spares the engine's lock for protocols that flush whenever they are polled.
    needs_flush: bool,
    accepted: Option<Accepted>,
}

/// What the server's end holds until its last byte has gone.
struct Accepted {
    context: Context,
    /// Lets the handler end the call.
    done: oneshot::Sender<()>,
    _running: Node,
}

impl ByteStream {
    /// Opens a stream to the [listener](crate::Node::accept_streams) of this name, within the
    /// connection's timeout. It carries the connection's metadata and trace context.
    pub async fn open(connection: &Connection, name: &str) -> Result<Self, Error> {
        // Not `Connection::request`, by which it would end at the deadline of a handler that opens it.
        let mut request = Request::new(&OPEN[0], name.as_bytes().to_vec().into());
        let options = connection.options();
        (request.trace, request.metadata) = (options.trace, options.metadata);
        let response = connection.send(request).await.map_err(|error| match error.kind() {
            ErrorKind::UnknownMethod => Error::new(
                error.kind(),
                format!("{connection} accepts no streams named {name:?}; see Node::accept_streams"),
            ),
            _ => error,
        })?;
        let no_stream = || {
            let why = Error::new(ErrorKind::Rejected, "it was answered in place of a stream");
            connection.blame(why.with_may_have_run(true), &OPEN[0])
        };
        let mut stream = Self::new(response.pipe.ok_or_else(no_stream)?, None);
        let greeted = poll_fn(|cx| stream.pipe.poll_read(cx, &mut stream.received)).await;
        greeted.map_err(|error| stream.pipe.blame(error))?;
        stream.consumed = GREETING.len();
        if stream.received.starts_with(&GREETING) { Ok(stream) } else { Err(no_stream()) }
    }

    /// Who opened an accepted stream, and with what metadata. `None` at the end that opened it.
    pub fn context(&self) -> Option<&Context> {
        self.accepted.as_ref().map(|accepted| &accepted.context)
    }

    fn new(pipe: Pipe, accepted: Option<Accepted>) -> Self {
        let (received, gathered) = Default::default();
        Self { pipe, received, consumed: 0, gathered, needs_flush: false, accepted }
    }
}

/// `aborted` is the kind for a stream that an end has given up.
fn io_error(error: Error, aborted: io::ErrorKind) -> io::Error {
    let kind = match error.kind() {
        ErrorKind::Aborted => aborted,
        ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
        ErrorKind::DeadlineExceeded => io::ErrorKind::TimedOut,
        _ => io::ErrorKind::ConnectionAborted,
    };
    io::Error::new(kind, error)
}

fn write_error(error: Error) -> io::Error {
    io_error(error, io::ErrorKind::BrokenPipe)
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { pipe, received, consumed, .. } = self.get_mut();
        if *consumed >= received.len() {
            received.clear();
            *consumed = 0;
            ready!(pipe.poll_read(cx, received))
                .map_err(|error| io_error(pipe.blame(error), io::ErrorKind::ConnectionReset))?;
        }
        Poll::Ready(Ok(&received[*consumed..]))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.consumed += count;
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let bytes = ready!(self.as_mut().poll_fill_buf(cx))?;
        let count = bytes.len().min(into.remaining());
        into.put_slice(&bytes[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.needs_flush = true;
        self.pipe.poll_write(cx, bytes).map_err(write_error)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut slices = slices.iter().filter(|slice| !slice.is_empty()).peekable();
        let Some(first) = slices.next() else { return Poll::Ready(Ok(0)) };
        if first.len() >= GATHERED || slices.peek().is_none() {
            return self.poll_write(cx, first);
        }
        let Self { pipe, gathered, needs_flush, .. } = &mut *self;
        gathered.clear();
        for slice in [first].into_iter().chain(slices) {
            gathered.extend_from_slice(&slice[..slice.len().min(GATHERED - gathered.len())]);
        }
        *needs_flush = true;
        pipe.poll_write(cx, gathered).map_err(write_error)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        if self.needs_flush {
            ready!(self.pipe.poll_flush(cx)).map_err(write_error)?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        // A peer that has gone since the last byte left is the reader's news, as on a socket.
        self.pipe.poll_finish(cx).map(|_| Ok(()))
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        let (pipe, accepted) = (self.pipe.clone(), self.accepted.take());
        let mut close = Box::pin(async move {
            _ = poll_fn(|cx| pipe.poll_finish(cx)).await;
            _ = accepted.map(|accepted| accepted.done.send(()));
        });
        if close.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_pending() {
            self.pipe.spawn(close);
        }
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ByteStream").field("context", &self.context()).finish_non_exhaustive()
    }
}

/// Puts the caller's [`Context`] among the extensions of each gRPC request.
#[cfg(feature = "tonic")]
impl tonic::transport::server::Connected for ByteStream {
    type ConnectInfo = Option<Context>;

    fn connect_info(&self) -> Option<Context> {
        self.context().cloned()
    }
}
