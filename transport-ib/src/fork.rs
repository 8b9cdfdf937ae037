//! Keeps a forked child away from its parent's adapter.
//!
//! The child inherits the descriptors and the mapped queues. If it polled a queue or destroyed an
//! object, it would do so to the parent's, so in a child nothing touches them.
#![allow(unsafe_code)]

use std::sync::{
    Mutex, Once,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use verbline_ib_sys::{Api, IBV_FORK_DISABLED};

static IN_CHILD: AtomicBool = AtomicBool::new(false);

/// Whether this process was forked from one that had opened the libraries.
#[inline]
pub(crate) fn in_child() -> bool {
    IN_CHILD.load(Relaxed)
}

/// Call before making any verbs object.
pub(crate) fn prepare(api: &Api) {
    extern "C" fn note_child() {
        IN_CHILD.store(true, Relaxed);
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handler only stores to an atomic, which is async-signal-safe.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(note_child)) });

    // `ibv_fork_init` is not thread-safe, and two nodes may start at once.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    // SAFETY: neither function has preconditions.
    if unsafe { (api.ibv_is_fork_initialized)() == IBV_FORK_DISABLED && (api.ibv_fork_init)() != 0 }
    {
        tracing::warn!(
            "other code registered RDMA memory before fork support was enabled: \
             set RDMAV_FORK_SAFE=1 if this process forks"
        );
    }
}
