//! Drives engines as tasks of the user's tokio runtime.

use std::{
    future::poll_fn,
    io,
    os::fd::{BorrowedFd, OwnedFd},
    pin::Pin,
    task::Poll,
    time::{Duration, Instant},
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Handle,
    time::Sleep,
};

use super::{Driver, Runtime};
use crate::{Error, ErrorKind, engine::Mailbox};

struct Task {
    /// The engine's descriptor, registered with the runtime.
    readiness: AsyncFd<OwnedFd>,
    timer: Pin<Box<Sleep>>,
    timer_set_for: Option<Instant>,
}

impl Runtime for Task {
    const SHARED: bool = true;

    fn pause(&mut self) -> impl Future<Output = ()> + Send {
        tokio::task::yield_now()
    }

    async fn sleep(&mut self, mailbox: &Mailbox, _: BorrowedFd<'_>, until: Instant) -> bool {
        if self.timer_set_for.replace(until) != Some(until) || self.timer.is_elapsed() {
            // Relative, since a test may have paused tokio's clock.
            let left = until.saturating_duration_since(Instant::now());
            self.timer.as_mut().reset(tokio::time::Instant::now() + left);
        }
        poll_fn(|cx| {
            if let Poll::Ready(ready) = self.readiness.poll_read_ready(cx) {
                ready.into_iter().for_each(|mut ready| ready.clear_ready());
                return Poll::Ready(true);
            }
            let woken =
                mailbox.poll_raised(cx).is_ready() || self.timer.as_mut().poll(cx).is_ready();
            if woken { Poll::Ready(false) } else { Poll::Pending }
        })
        .await
    }
}

pub(crate) fn start_on_tokio(drivers: Vec<Driver>) -> Result<(), Error> {
    let runtime = Handle::try_current().map_err(|_| {
        Error::new(ErrorKind::Config, "start the node inside a tokio runtime, or give it cores")
    })?;
    for driver in drivers {
        let readiness = register(driver.engine.fd())
            .map_err(|cause| Error::system("register with tokio", cause))?;
        let timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        runtime.spawn(driver.run(Task { readiness, timer, timer_set_for: None }));
    }
    Ok(())
}

#[allow(unsafe_code)]
fn register(fd: BorrowedFd<'_>) -> io::Result<AsyncFd<OwnedFd>> {
    let fd = fd.try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns the descriptor and never lends it mutably, so it stays open and
    // the same.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}
