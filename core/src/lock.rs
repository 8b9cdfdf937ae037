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
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::{
        LazyLock,
        atomic::{
            AtomicBool, AtomicU32, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            compiler_fence,
        },
    },
    thread,
};

use parking_lot::{RawMutex, lock_api::RawMutex as _};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::fork::Birthplace;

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
    /// The seat that holds the bias. Changed under `mutex`, and set only by that seat's thread.
    favoured: AtomicUsize,
    /// Threads that are waiting to enter.
    waiting: AtomicU32,
    /// One flag for each seat, so that a thread that has just lost the bias disturbs no other.
    inside: [AtomicBool; SEATS],
    mutex: RawMutex,
    /// The last thread to take the mutex, and how many times in a row it did.
    streak: Cell<(usize, u32)>,
    birthplace: Birthplace,
    value: UnsafeCell<T>,
}

// SAFETY: a `Guard` is the only way to the value, and at most one exists at a time.
// The streak is used only under the mutex.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Two words, so that it travels in registers.
pub(crate) struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// This thread's flag if it entered by its bias. Otherwise it holds the mutex.
    inside: Option<&'a AtomicBool>,
    _stays_on_its_thread: PhantomData<*mut T>,
}

impl<T> BiasedLock<T> {
    pub(crate) fn new(value: T) -> Self {
        // Registering waits for a grace period of the kernel, which must not fall on a call.
        LazyLock::force(&HAS_MEMBARRIER);
        Self {
            favoured: AtomicUsize::new(NOBODY),
            waiting: AtomicU32::new(0),
            inside: [const { AtomicBool::new(false) }; SEATS],
            mutex: RawMutex::INIT,
            streak: Cell::default(),
            birthplace: Birthplace::here(),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.lock_by_bias().unwrap_or_else(|| self.lock_by_mutex())
    }

    #[inline(always)]
    pub(crate) fn lock_by_bias(&self) -> Option<Guard<'_, T>> {
        let seat = SEAT.get();
        let inside = &self.inside[seat % SEATS];
        if self.favoured.load(Relaxed) == seat && !inside.load(Relaxed) {
            inside.store(true, Relaxed);
            // The `membarrier` in `withdraw_bias` makes this a full fence when it matters.
            compiler_fence(SeqCst);
            if self.favoured.load(Relaxed) == seat {
                return Some(Guard {
                    lock: self,
                    inside: Some(inside),
                    _stays_on_its_thread: PhantomData,
                });
            }
            inside.store(false, Release);
        }
        None
    }

    #[inline(always)]
    pub(crate) fn lock_by_mutex(&self) -> Guard<'_, T> {
        Guard { lock: self, inside: self.enter_by_mutex(), _stays_on_its_thread: PhantomData }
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

    /// Returns this thread's flag if it has just earned the bias, and so let go of the mutex.
    #[cold]
    fn enter_by_mutex(&self) -> Option<&AtomicBool> {
        // Handles check before they lock. This stops a driver whose handler has forked.
        assert!(!self.birthplace.is_elsewhere(), "a forked child went on with its parent's node");
        let seat = SEAT.get();
        assert!(!self.inside[seat].load(Relaxed), "an engine was entered from inside itself");
        if !self.mutex.try_lock() {
            self.while_waiting(|| self.mutex.lock());
        }
        let favoured = self.favoured.load(Relaxed);
        if favoured != NOBODY {
            self.while_waiting(|| self.withdraw_bias(favoured));
        }

        let (thread, (last, streak)) = (SEAT.with(|seat| seat.as_ptr().addr()), self.streak.get());
        let streak = if thread == last { streak + 1 } else { 1 };
        self.streak.set((thread, streak % STREAK_FOR_BIAS));
        let seat = (streak == STREAK_FOR_BIAS).then(claim_seat)??;
        self.inside[seat].store(true, Relaxed);
        self.favoured.store(seat, Relaxed);
        // SAFETY: it was locked above. Unlocking publishes both stores to the next thread.
        unsafe { self.mutex.unlock() };
        Some(&self.inside[seat])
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

/// Gives up this thread's bias on every lock. For a forked child, which holds none of them.
pub(crate) fn leave_seat() {
    SEAT.set(0);
}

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
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.inside {
            Some(inside) => inside.store(false, Release),
            // SAFETY: a guard without a flag holds the mutex, on the thread that locked it.
            None => unsafe { self.lock.mutex.unlock() },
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
        assert_eq!(held.inside.is_some(), *HAS_MEMBARRIER);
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
