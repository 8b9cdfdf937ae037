//! Applies atomics to this host's memory through the adapter, on a QP that is its own peer.
//!
//! A window is open on the one word for the one atomic, so no key ever works on another QP.

use std::{
    io,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use verbline_core::transport::{Atomic, Fault, Rights, WindowKey};
use verbline_ib_sys::{IBV_WC_SUCCESS, ibv_wc};

use super::lock;
use crate::{
    explain,
    verbs::{Device, Home, MemoryRegion, QueuePair, Queues, Requests, Window},
};

/// A bind, the atomic and an invalidation.
const REQUESTS: usize = 3;
/// Longer than the QP's retries, so it ends only the wait for a device that has gone.
const PATIENCE: Duration = Duration::from_secs(1);

/// The loopback of the regions on one device. It is made on first use, and again after a failure.
#[derive(Default)]
pub(super) struct SharedLoopback(Mutex<Option<Loopback>>);

impl SharedLoopback {
    pub(super) fn apply(
        &self,
        home: Home,
        memory: &MemoryRegion,
        offset: usize,
        atomic: Atomic,
    ) -> Result<u64, Fault> {
        let (mut place, device) = (lock(&self.0), memory.device());
        let loopback = place.take().map_or_else(|| Loopback::new(device, home), Ok);
        let mut loopback =
            loopback.map_err(|error| explain::cannot_make("a loopback QP", device, error))?;
        let outcome = loopback.apply(memory, offset, atomic);
        match outcome {
            Ok(_) => *place = Some(loopback),
            Err(_) => loopback.end(),
        }
        outcome
    }
}

struct Loopback {
    window: Window,
    qp: QueuePair,
    queues: Arc<Queues>,
    requests: Requests,
}

impl Loopback {
    fn new(device: &Arc<Device>, home: Home) -> io::Result<Self> {
        // One entry more, for the receive queue that is never used.
        let queues = Queues::new(device, 0, size_of::<u64>(), 0, REQUESTS + 1)?;
        let qp = QueuePair::new(&queues)?;
        qp.start_alone(home)?;
        Ok(Self { window: Window::new(device)?, qp, queues, requests: Requests::default() })
    }

    /// After a failure, call [`end`](Self::end) while `memory` lives.
    fn apply(
        &mut self,
        memory: &MemoryRegion,
        offset: usize,
        atomic: Atomic,
    ) -> Result<u64, Fault> {
        let Self { window, qp, queues, requests } = self;
        let word = offset..offset.wrapping_add(size_of::<u64>());
        window.take_next_key();
        let remote = WindowKey { key: window.key(), address: memory.address_of(&word) };
        requests.bind(0, window, memory, &word, Rights::ATOMIC);
        requests.atomic(0, atomic, queues.memory().word(0), remote);
        requests.invalidate(0, window);
        requests.fence_last();
        requests.signal_last(0);
        // SAFETY: the requests complete below, or else the caller destroys the QP.
        unsafe { requests.post(qp) }
            .map_err(|error| explain::lost(format!("the adapter refused an atomic: {error}")))?;

        let (mut completion, deadline) = ([ibv_wc::default()], Instant::now() + PATIENCE);
        while queues.poll(&mut completion) != Some(1) {
            if Instant::now() > deadline {
                return Err(explain::lost("the adapter did not finish an atomic"));
            }
            thread::yield_now();
        }
        match completion[0].status {
            // SAFETY: only the last request is signalled, so all have completed.
            IBV_WC_SUCCESS => Ok(unsafe { queues.memory().read_word(0) }),
            _ => Err(explain::failed_completion(&completion[0], queues.device())),
        }
    }

    fn end(self) {
        _ = self.qp.stop();
        self.queues.poll(&mut [ibv_wc::default(); REQUESTS]);
    }
}
