//! Tells a forked child from the process that made a node.
#![allow(unsafe_code)]

use std::sync::{
    Once,
    atomic::{AtomicU32, Ordering::Relaxed},
};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made a value. Cheaper to check than the process id, which is a system call.
#[derive(Clone, Copy)]
pub(crate) struct Birthplace(u32);

impl Default for Birthplace {
    fn default() -> Self {
        Self::here()
    }
}

impl Birthplace {
    pub(crate) fn here() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
            crate::lock::leave_seat();
        }
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handler only changes an atomic and a plain thread-local word, which is allowed after a fork.
            let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            assert_eq!(status, 0, "out of memory for a fork handler");
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether the value was inherited, and so shares its descriptors with the parent.
    #[inline]
    pub(crate) fn is_elsewhere(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}
