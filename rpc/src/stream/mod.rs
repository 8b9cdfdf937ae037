//! Streams of typed items, as arguments and results.
//!
//! On a call's pipe each item is its length, in four bytes, and then its encoding. A stream that is
//! a result begins with one byte, which says that the handler has returned it.

pub(crate) mod client;
mod flow;
pub(crate) mod server;

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::Stream;
use tokio::sync::mpsc;
use verbline_core::Error;

/// Items that arrive one after another: one argument of a method, its result, or both.
///
/// Each stream has its own back-pressure, so its source is polled only a bounded way ahead of the
/// reader. An error is the last item, and a stream that is cut short always ends with one.
/// Dropping a stream that is a call's result cancels the call.
#[must_use = "a stream does nothing until it is read or sent"]
pub struct Streaming<T>(Pin<Box<dyn Stream<Item = Result<T, Error>> + Send>>);

impl<T: Send + 'static> Streaming<T> {
    /// The items of `stream`.
    pub fn new(stream: impl Stream<Item = T> + Send + 'static) -> Self {
        let mut stream = Box::pin(stream);
        Self::from_fn(move |cx| stream.as_mut().poll_next(cx).map(|item| item.map(Ok)))
    }

    /// The items of `stream` up to its first error, which fails the call.
    pub fn fallible(stream: impl Stream<Item = Result<T, Error>> + Send + 'static) -> Self {
        Self(Box::pin(stream))
    }

    /// The items of an iterator that does not block.
    pub fn iter(items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Self {
        let mut items = items.into_iter();
        Self::from_fn(move |_| Poll::Ready(items.next().map(Ok)))
    }

    /// The items that are sent to a channel of this capacity. It ends when the senders are dropped,
    /// and sending fails once the call is over.
    pub fn channel(capacity: usize) -> (mpsc::Sender<T>, Self) {
        let (sender, mut receiver) = mpsc::channel(capacity);
        (sender, Self::from_fn(move |cx| receiver.poll_recv(cx).map(|item| item.map(Ok))))
    }

    /// Waits for the next item. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Result<T, Error>> {
        poll_fn(|cx| self.0.as_mut().poll_next(cx)).await
    }

    fn from_fn(
        poll: impl FnMut(&mut Context<'_>) -> Poll<Option<Result<T, Error>>> + Send + 'static,
    ) -> Self {
        Self::fallible(futures_util::stream::poll_fn(poll))
    }
}

impl<T> Stream for Streaming<T> {
    type Item = Result<T, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.as_mut().poll_next(cx)
    }
}

impl<T> fmt::Debug for Streaming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Streaming")
    }
}

/// Takes a [`Streaming`] apart by type.
#[diagnostic::on_unimplemented(message = "`{Self}` is named `Streaming` and is not verbline's")]
pub trait Items {
    /// The type of its items.
    type Item;
}

impl<T> Items for Streaming<T> {
    type Item = T;
}
