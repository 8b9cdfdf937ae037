//! Futures that users run on an engine's driver.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::sync::oneshot;

use crate::{Error, ErrorKind, engine::Engine};

/// The result of a spawned future. Dropping this leaves the future running.
pub struct Task<T> {
    output: oneshot::Receiver<T>,
    engine: Arc<Engine>,
}

impl<T: Send + 'static> Task<T> {
    pub(crate) fn spawn(
        engine: &Arc<Engine>,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Self {
        let (finish, output) = oneshot::channel();
        if !engine.birthplace.is_elsewhere() {
            engine.mailbox.spawn(Box::pin(Delivering { future, finish: Some(finish) }));
        }
        Self { output, engine: engine.clone() }
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.engine.birthplace.is_elsewhere() {
            return Poll::Ready(Err(Error::forked()));
        }
        Pin::new(&mut self.output).poll(cx).map_err(|_| {
            match self.engine.state.lock().is_stopped() {
                true => Error::closed(),
                false => Error::new(ErrorKind::Panicked, "the spawned task panicked"),
            }
        })
    }
}

pin_project_lite::pin_project! {
    /// Not an async block, which would add 25 instructions to every poll.
    struct Delivering<F: Future> {
        #[pin]
        future: F,
        finish: Option<oneshot::Sender<F::Output>>,
    }
}

impl<F: Future> Future for Delivering<F> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        #[cold]
        fn deliver<T>(output: T, finish: &mut Option<oneshot::Sender<T>>) {
            _ = finish.take().map(|finish| finish.send(output));
        }
        let this = self.project();
        this.future.poll(cx).map(|output| deliver(output, this.finish))
    }
}

/// Lets other tasks run. Not tokio's `yield_now`, which never wakes a future that a task blocks on.
pub async fn yield_once() {
    let mut yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
