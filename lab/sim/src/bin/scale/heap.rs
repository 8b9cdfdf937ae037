//! Counts the heap of one node, in a process that also holds its clients and the model.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::OnceCell,
    sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed},
};

use verbline_ib_model::inside_model;

static COUNTS_NEW_THREADS: AtomicBool = AtomicBool::new(false);
static BYTES: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    /// Settled by the thread's first allocation.
    static IS_COUNTED: OnceCell<bool> = const { OnceCell::new() };
}

/// Counts, from now on, the heap of the threads that `start` starts.
pub async fn count_threads_of<T>(start: impl Future<Output = T>) -> T {
    COUNTS_NEW_THREADS.store(true, Relaxed);
    let started = start.await;
    COUNTS_NEW_THREADS.store(false, Relaxed);
    started
}

/// What the counted threads have asked for and not freed, outside the model.
pub fn bytes() -> isize {
    BYTES.load(Relaxed)
}

fn count(bytes: isize) {
    let is_counted = IS_COUNTED.with(|it| *it.get_or_init(|| COUNTS_NEW_THREADS.load(Relaxed)));
    if is_counted && !inside_model() {
        BYTES.fetch_add(bytes, Relaxed);
    }
}

pub struct Counting;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(start, layout) }
    }
}
