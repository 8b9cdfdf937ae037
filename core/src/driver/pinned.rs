//! Drives engines on threads of their own, each pinned to a core.

use std::{
    os::fd::BorrowedFd,
    pin::pin,
    sync::Arc,
    task::{Context, Waker},
    thread,
    time::Instant,
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{Driver, Runtime};
use crate::{Error, ErrorKind, engine::Mailbox, readiness::Bell};

struct Thread {
    bell: Arc<Bell>,
    waker: Waker,
}

impl Runtime for Thread {
    const SHARED: bool = false;

    async fn pause(&mut self) {}

    async fn sleep(&mut self, mailbox: &Mailbox, fd: BorrowedFd<'_>, until: Instant) -> bool {
        mailbox.poll_raised(&mut Context::from_waker(&self.waker)).is_pending()
            && self.bell.wait(fd, until.saturating_duration_since(Instant::now()))
    }
}

/// The runtime that serves the timers, I/O and `tokio::spawn` of handlers on pinned threads.
struct Helper(Option<tokio::runtime::Runtime>);

impl Drop for Helper {
    fn drop(&mut self) {
        // A plain drop would block, and panics inside another runtime.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

pub(crate) fn start_pinned(drivers: Vec<Driver>, cores: &[usize]) -> Result<(), Error> {
    let allowed =
        sched_getaffinity(None).map_err(|cause| Error::system("read the allowed cores", cause))?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("verbline-io")
        // A thread for `spawn_blocking` would otherwise inherit its engine's one core.
        .on_thread_start(move || _ = sched_setaffinity(None, &allowed))
        .enable_all()
        .build()
        .map_err(|cause| Error::system("start a tokio runtime", cause))?;
    let handle = runtime.handle().clone();
    let helper = Arc::new(Helper(Some(runtime)));

    for (driver, &core) in drivers.into_iter().zip(cores) {
        let (helper, handle, bell) = (helper.clone(), handle.clone(), Arc::new(Bell::new()?));
        let (report, pinned) = crossbeam_channel::bounded(1);
        let drive = move || {
            _ = report.send(pin_to(core));
            let (_helper, _context) = (helper, handle.enter());
            let run = pin!(driver.run(Thread { waker: bell.clone().into(), bell }));
            // This runtime blocks where others would be pending, so one poll runs to the end.
            _ = run.poll(&mut Context::from_waker(Waker::noop()));
        };
        let thread = thread::Builder::new().name(format!("verbline-{core}")).spawn(drive);
        thread.map_err(|cause| Error::system("start a thread", cause))?;
        pinned.recv().map_err(|_| Error::closed())??;
    }
    Ok(())
}

fn pin_to(core: usize) -> Result<(), Error> {
    let mut only = CpuSet::new();
    if core < CpuSet::MAX_CPU {
        only.set(core);
    }
    sched_setaffinity(None, &only).map_err(|cause| {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        let message =
            format!("cannot pin an engine to core {core} ({cause}); use one of {allowed:?}");
        Error::new(ErrorKind::Config, message)
    })
}
