//! Decides whether a node starts another handler.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::{Error, ErrorKind};

/// More than any limit, so that a draining node never has room.
const DRAINING: i64 = 1 << 40;

/// Counts the handlers that wait. One that ends on its first poll only reads this.
pub(crate) struct Gate {
    room: AtomicI64,
    limit: i64,
}

impl Gate {
    pub(crate) fn new(limit: usize) -> Self {
        Self { room: AtomicI64::new(limit as i64), limit: limit as i64 }
    }

    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        self.room.load(Relaxed) > 0
    }

    pub(super) fn enter(&self) {
        self.room.fetch_sub(1, Relaxed);
    }

    pub(super) fn leave(&self) {
        self.room.fetch_add(1, Relaxed);
    }

    /// Only the control thread calls this.
    pub(crate) fn close_for_good(&self) {
        if !self.is_draining() {
            self.room.fetch_sub(DRAINING, Relaxed);
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.room.load(Relaxed) < -DRAINING / 2
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.room.load(Relaxed) == self.limit - DRAINING
    }

    pub(super) fn refusal(&self) -> Error {
        if self.is_draining() {
            return Error::draining();
        }
        let message = format!(
            "the server is at its max_running_calls of {}; call again later or elsewhere",
            self.limit
        );
        Error::new(ErrorKind::Overloaded, message)
    }
}
