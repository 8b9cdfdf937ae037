//! A mutex that costs no atomic instruction while one thread alone uses it.
//!
//! A thread that takes the lock many times in a row earns a *bias*. It then enters by storing to a
//! flag of its own and checking that the bias still stands. Any other thread takes the mutex,
//! withdraws the bias and waits for that flag to clear. This is Dekker's protocol, with the two
//! fences replaced by one `membarrier` on the rare side.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, UnsafeCell},
    hint,
    ops::{Deref, DerefMut},
    sync::{
        LazyLock, Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicBool, AtomicU32, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            compiler_fence,
        },
    },
    thread,
};

use rustix::thread::{MembarrierCommand, membarrier};

/// Threads that can earn a bias in the life of a process. Later ones use the mutex.
const SEATS: usize = 1024;
const NOBODY: usize = usize::MAX;
/// Withdrawing a bias takes a few microseconds; this many uses spread that below 1 ns each.
const STREAK_FOR_BIAS: u32 = 8192;

thread_local! {
    /// This thread's index into every lock's flags. 0 until it first earns a bias.
    static SEAT: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct BiasedLock<T> {
    /// The seat that holds the bias. Changed under `streak`, and set only by that seat's thread.
    favoured: AtomicUsize,
    /// Threads that are waiting to enter.
    waiting: AtomicU32,
    /// One flag for each seat, so that a thread that has just lost the bias disturbs no other.
    inside: [AtomicBool; SEATS],
    streak: Mutex<Streak>,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct Streak {
    thread: usize,
    length: u32,
}

// SAFETY: a `Guard` is the only way to the value, and at most one exists at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

pub(crate) struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    entry: Entry<'a>,
}

enum Entry<'a> {
    Biased(&'a AtomicBool),
    Locked(#[expect(dead_code, reason = "held until the guard drops")] MutexGuard<'a, Streak>),
}

impl<T> BiasedLock<T> {
    pub(crate) fn new(value: T) -> Self {
        // Registering waits for a grace period of the kernel, which must not fall on a call.
        LazyLock::force(&HAS_MEMBARRIER);
        Self {
            favoured: AtomicUsize::new(NOBODY),
            waiting: AtomicU32::new(0),
            inside: [const { AtomicBool::new(false) }; SEATS],
            streak: Mutex::default(),
            value: UnsafeCell::new(value),
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let seat = SEAT.get();
        let inside = &self.inside[seat % SEATS];
        if self.favoured.load(Relaxed) == seat && !inside.load(Relaxed) {
            inside.store(true, Relaxed);
            // The `membarrier` in `withdraw_bias` makes this a full fence when it matters.
            compiler_fence(SeqCst);
            if self.favoured.load(Relaxed) == seat {
                return Guard { value: &self.value, entry: Entry::Biased(inside) };
            }
            inside.store(false, Release);
        }
        Guard { value: &self.value, entry: self.enter_by_mutex() }
    }

    /// Whether another thread is waiting, so that one that only polls should step aside.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    /// Locks after giving waiting threads a head start. A tight loop would starve them otherwise.
    #[inline]
    pub(crate) fn lock_last(&self) -> Guard<'_, T> {
        const HEAD_START_SPINS: u32 = 256;
        let mut spins = 0;
        while self.is_wanted() && spins < HEAD_START_SPINS {
            hint::spin_loop();
            spins += 1;
        }
        self.lock()
    }

    #[inline(never)]
    fn enter_by_mutex(&self) -> Entry<'_> {
        let seat = SEAT.get();
        assert!(!self.inside[seat].load(Relaxed), "an engine was entered from inside itself");
        let mut streak = self.streak.try_lock().unwrap_or_else(|_| {
            self.while_waiting(|| self.streak.lock().unwrap_or_else(PoisonError::into_inner))
        });
        let favoured = self.favoured.load(Relaxed);
        if favoured != NOBODY {
            self.while_waiting(|| self.withdraw_bias(favoured));
        }

        let thread = SEAT.with(|seat| seat.as_ptr().addr());
        let length = if streak.thread == thread { streak.length + 1 } else { 1 };
        *streak = Streak { thread, length: length % STREAK_FOR_BIAS };
        if length == STREAK_FOR_BIAS
            && let Some(seat) = claim_seat()
        {
            // Unlocking the mutex publishes both stores to the next thread that enters.
            self.inside[seat].store(true, Relaxed);
            self.favoured.store(seat, Relaxed);
            return Entry::Biased(&self.inside[seat]);
        }
        Entry::Locked(streak)
    }

    fn while_waiting<R>(&self, wait: impl FnOnce() -> R) -> R {
        self.waiting.fetch_add(1, Relaxed);
        let result = wait();
        self.waiting.fetch_sub(1, Relaxed);
        result
    }

    fn withdraw_bias(&self, seat: usize) {
        self.favoured.store(NOBODY, SeqCst);
        // After this, either the seat's flag is visible or its thread will see the store above.
        if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // Going on would let two threads in. Only a filter installed later can cause this.
            eprintln!("verbline: the membarrier system call was withdrawn from this process");
            std::process::abort();
        }
        // Pairs with the release store in `Guard::drop`.
        while self.inside[seat].load(Acquire) {
            thread::yield_now();
        }
    }
}

static HAS_MEMBARRIER: LazyLock<bool> =
    LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());

fn claim_seat() -> Option<usize> {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    if SEAT.get() == 0 && *HAS_MEMBARRIER {
        SEAT.set(
            NEXT.try_update(Relaxed, Relaxed, |seat| (seat < SEATS).then_some(seat + 1)).ok()?,
        );
    }
    Some(SEAT.get()).filter(|&seat| seat != 0)
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard: it holds the mutex with the bias withdrawn, or the bias.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let Entry::Biased(inside) = self.entry {
            inside.store(false, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn earn_bias(lock: &BiasedLock<u64>) {
        for _ in 0..STREAK_FOR_BIAS {
            *lock.lock() += 1;
        }
    }

    #[test]
    fn no_update_is_lost_while_the_bias_moves_between_threads() {
        const THREADS: u64 = 3;
        const ROUNDS: u64 = 100;
        let lock = BiasedLock::new(0);
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    for _ in 0..ROUNDS {
                        (0..4).for_each(|_| earn_bias(&lock));
                        thread::yield_now();
                    }
                });
            }
        });
        assert_eq!(*lock.lock(), THREADS * ROUNDS * 4 * u64::from(STREAK_FOR_BIAS));
    }

    #[test]
    fn a_visitor_waits_for_the_favoured_thread_to_leave() {
        let lock = BiasedLock::new(0);
        earn_bias(&lock);
        let mut held = lock.lock();
        assert_eq!(matches!(held.entry, Entry::Biased(_)), *HAS_MEMBARRIER);
        thread::scope(|scope| {
            let visitor = scope.spawn(|| *lock.lock());
            while !lock.is_wanted() {
                thread::yield_now();
            }
            *held = 7;
            drop(held);
            assert_eq!(visitor.join().unwrap(), 7);
        });
    }
}
