//! The caller's side of a streaming method.

use std::{
    future::poll_fn,
    marker::PhantomData,
    panic::AssertUnwindSafe,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{Either, select},
};
use serde::Serialize;
use verbline_core::{
    Boxed, Connection, DecodeError, EncodeError, Error, ErrorKind, Exchange, Method, Options, Pipe,
    TraceContext, Writer,
};

use super::{
    Streaming,
    flow::{Inflow, pour},
};
use crate::{
    CallError,
    client::{Fallible, Plain},
    codec::{decode, encode},
    field::{Fields, Message},
};

/// A call that sends or receives a stream. It starts when it is first polled, and dropping it
/// cancels it.
///
/// Without a [`timeout`](Self::timeout) the streams may last for ever. The connection's timeout
/// then runs only while it is the server's turn: until it accepts the call, and from the end of
/// what the client sends until it returns its result.
#[must_use = "a call does nothing until it is awaited"]
pub struct StreamCall<T> {
    unsent: Option<(Options, Start<T>)>,
    running: Option<Boxed<T>>,
}

type Start<T> = Box<dyn FnOnce(Options) -> Boxed<T> + Send>;

impl<T> StreamCall<T> {
    /// Limits the whole call, streams included. It has no effect after the first poll.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.prepare(|options| options.timeout = Some(timeout))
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
        if let Some((options, _)) = &mut self.unsent {
            change(options);
        }
        self
    }
}

impl<T> Future for StreamCall<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        if let Some((options, start)) = self.unsent.take() {
            self.running = Some(start(options));
        }
        self.running.as_mut().expect("it has started").as_mut().poll(cx)
    }
}

/// An exchange whose result may be a stream.
pub trait StreamExchange: Exchange<Output: Send> + Send + 'static {
    /// Makes the output from the stream that the server returns, if it returns one.
    const DOWNLOAD: Option<fn(Inflow) -> Self::Output> = None;
}

/// A call of a method that returns a stream of `T`.
pub struct Download<A, T>(pub A, pub PhantomData<fn() -> T>);

/// A call of a method that returns a stream of `T` or an `E`, given as `(T, E)`.
pub struct FallibleDownload<A, R>(pub A, pub PhantomData<fn() -> R>);

impl<A: Fields + Serialize + Send + 'static, R: Message> StreamExchange for Plain<A, R> {}

impl<A, T: Message, E: Message> StreamExchange for Fallible<A, Result<T, E>> where
    A: Fields + Serialize + Send + 'static
{
}

impl<A: Fields + Serialize + Send + 'static, T: Message> StreamExchange for Download<A, T> {
    const DOWNLOAD: Option<fn(Inflow) -> Self::Output> = Some(|inflow| Ok(inflow.into_stream()));
}

impl<A, T: Message, E: Message> StreamExchange for FallibleDownload<A, (T, E)>
where
    A: Fields + Serialize + Send + 'static,
{
    const DOWNLOAD: Option<fn(Inflow) -> Self::Output> = Some(|inflow| Ok(inflow.into_stream()));
}

impl<A: Fields + Serialize, T> Exchange for Download<A, T> {
    type Output = Result<Streaming<T>, Error>;

    fn encode(&mut self, request: &mut Writer<'_>) -> Result<(), EncodeError> {
        encode(&mut self.0, request)
    }

    fn decode(_: &[u8]) -> Result<Self::Output, DecodeError> {
        Err(no_stream())
    }

    fn fail(error: Error) -> Self::Output {
        Err(error)
    }
}

impl<A: Fields + Serialize, T, E: Message> Exchange for FallibleDownload<A, (T, E)> {
    type Output = Result<Streaming<T>, CallError<E>>;

    fn encode(&mut self, request: &mut Writer<'_>) -> Result<(), EncodeError> {
        encode(&mut self.0, request)
    }

    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError> {
        let error = decode::<Option<E>>(reply)?.ok_or_else(no_stream)?;
        Ok(Err(CallError::Application(error)))
    }

    fn fail(error: Error) -> Self::Output {
        Err(CallError::Rpc(error))
    }
}

/// Calls a streaming method.
pub fn call<X: StreamExchange, U: Message>(
    connection: &Connection,
    method: &'static Method,
    mut exchange: X,
    upload: Option<Streaming<U>>,
) -> StreamCall<X::Output> {
    let (options, connection) = (connection.options(), connection.clone());
    let start = move |options| -> Boxed<X::Output> {
        let request = connection.request(method, options, |writer| exchange.encode(writer));
        let run = async move {
            let pipe = connection.send(request?).await?.pipe.ok_or_else(|| {
                let why =
                    Error::new(ErrorKind::Rejected, "middleware answered in place of a stream");
                connection.blame(why, method)
            })?;
            converse::<X, U>(&pipe, upload).await.map_err(|error| pipe.blame(error))
        };
        Box::pin(run.map(|output| output.unwrap_or_else(X::fail)))
    };
    StreamCall { unsent: Some((options, Box::new(start))), running: None }
}

async fn converse<X: StreamExchange, U: Message>(
    pipe: &Pipe,
    upload: Option<Streaming<U>>,
) -> Result<X::Output, Error> {
    let reply = poll_fn(|cx| pipe.poll_reply(cx));
    let mut reply = if let Some(download) = X::DOWNLOAD {
        let mut inflow = Inflow::new(pipe.clone(), true);
        match upload {
            // On a task of its own, so that it flows whether or not the result is being read.
            Some(_) => pipe.spawn(send(pipe.clone(), upload)),
            None => send(pipe.clone(), upload).await,
        }
        if inflow.begins().await? {
            return Ok(download(inflow));
        }
        reply.await?
    } else {
        match select(reply, pin!(send(pipe.clone(), upload))).await {
            Either::Left((reply, _)) => reply?,
            Either::Right(((), reply)) => reply.await?,
        }
    };
    Ok(X::decode_with_blobs(&reply.head, &mut reply.blobs)?)
}

/// A source that fails cancels the call, so that the server never takes a part for the whole.
async fn send<U: Message>(pipe: Pipe, upload: Option<Streaming<U>>) {
    let poured = async {
        let Some(items) = upload else { return Ok(()) };
        let panicked = Err(Error::new(ErrorKind::Panicked, "the stream's source panicked"));
        AssertUnwindSafe(pour(&pipe, items, Vec::new())).catch_unwind().await.unwrap_or(panicked)
    };
    match poured.await {
        // If the call has failed, its reader reports that.
        Ok(()) => _ = poll_fn(|cx| pipe.poll_finish(cx)).await,
        Err(error) => pipe.close(error.context("cannot send the stream")),
    }
}

fn no_stream() -> DecodeError {
    DecodeError("it has no stream".into())
}
