//! Revocation between processes that map the same memory, without a round trip.
//!
//! Each grant has a word in a file that both ends of its session map. The high bits hold its
//! generation until it is revoked, and the low bits count the writes under way. A reader only
//! checks the word before and after copying. So an owner waits for nobody but a writer that is in
//! the middle of a copy, and a peer that is merely stopped holds nothing up.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed, Release},
    fence,
};

use super::protocol::GrantId;
use crate::transport::Pages;

const WRITERS: u64 = GrantId::SLOTS as u64 - 1;
/// Only the pages of the slots in use are ever touched.
pub(crate) const SIZE: usize = GrantId::SLOTS * size_of::<u64>();

pub(crate) struct Entry<'l> {
    word: &'l AtomicU64,
    generation: u64,
}

impl<'l> Entry<'l> {
    pub(crate) fn of(ledger: &'l Pages, id: GrantId) -> Self {
        Self { word: ledger.word(id.slot() * size_of::<u64>()), generation: id.generation() }
    }

    pub(crate) fn open(&self) {
        self.word.store(self.generation, Release);
    }

    pub(crate) fn revoke(&self) {
        self.word.fetch_and(WRITERS, AcqRel);
        // Pairs with the fence in `is_open`: a reader that saw a later write sees this too.
        fence(Release);
    }

    pub(crate) fn has_writers(&self) -> bool {
        // Pairs with the release in `end_write`.
        self.word.load(Acquire) & WRITERS != 0
    }

    /// After a copy, this shows that the grant stood throughout.
    pub(crate) fn is_open(&self) -> bool {
        fence(Acquire);
        self.word.load(Acquire) & !WRITERS == self.generation
    }

    /// Returns whether the grant stands. If so, [`end_write`](Self::end_write) must follow.
    pub(crate) fn begin_write(&self) -> bool {
        let count = |word: u64| (word & !WRITERS == self.generation).then(|| word.wrapping_add(1));
        self.word.fetch_update(Acquire, Relaxed, count).is_ok()
    }

    /// Returns whether the owner is waiting to be told.
    pub(crate) fn end_write(&self) -> bool {
        self.word.fetch_sub(1, AcqRel) == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revocation_stops_new_writers_and_waits_for_the_last_old_one() {
        let ledger = Pages::allocate(SIZE).unwrap();
        let [old, new] =
            [1, 2].map(|generation| Entry::of(&ledger, GrantId::new(7, generation).unwrap()));
        old.open();
        assert!(old.begin_write() && !old.end_write());
        assert!(old.begin_write() && old.begin_write() && old.is_open());
        old.revoke();
        assert!(!old.is_open() && !old.begin_write());
        assert!(!old.end_write() && old.has_writers());
        assert!(old.end_write() && !old.has_writers());
        new.open();
        assert!(new.is_open() && !old.is_open() && !old.begin_write());
    }
}
