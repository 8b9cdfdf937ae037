//! The descriptors that threads sleep on.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    task::Wake,
    time::Duration,
};

use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd},
    io,
};

use crate::Error;

/// A descriptor that is readable while any of `fds` is.
pub(crate) fn any_of<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>) -> Result<OwnedFd, Error> {
    let failed = |cause| Error::system("set up epoll", cause);
    let all = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
    for fd in fds {
        epoll::add(&all, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(failed)?;
    }
    Ok(all)
}

/// Wakes one thread.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn new() -> Result<Self, Error> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|cause| Error::system("make an eventfd", cause))
    }

    pub(crate) fn ring(&self) {
        // Fails only if the counter is full, and then the bell is ringing.
        _ = io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Sleeps until the bell rings, `also` is readable, a signal comes or `timeout` passes.
    /// Returns whether `also` is readable.
    pub(crate) fn wait(&self, also: BorrowedFd<'_>, timeout: Duration) -> bool {
        let mut fds = [self.0.as_fd(), also].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        // The caller looks for work after any return, so an interruption needs no handling.
        _ = rustix::event::poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
        let [rang, readable] = fds.map(|fd| !fd.revents().is_empty());
        if rang {
            _ = io::read(&self.0, &mut [0; 8]);
        }
        readable
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
