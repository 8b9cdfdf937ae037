//! A peer's memory that this process has mapped.
#![allow(unsafe_code)]

use std::{ops::Range, slice, sync::Arc};

use super::{ledger::Entry, protocol::GrantId, store::Held};
use crate::{
    Mailbox,
    engine::PeerKey,
    transport::{Pages, Span},
};

/// One grant's bytes.
pub(crate) struct Mapped {
    pub(crate) pages: Held<Pages>,
    pub(crate) range: Range<usize>,
    pub(crate) ledger: Held<Pages>,
    pub(crate) id: GrantId,
}

impl Mapped {
    /// Returns whether the grant stood. If not, nothing that was there afterwards is left in `local`.
    pub(crate) fn read(&self, spans: impl Iterator<Item = Span> + Clone, local: &mut [u8]) -> bool {
        let entry = Entry::of(&self.ledger, self.id);
        if !entry.is_open() {
            return false;
        }
        for span in spans.clone() {
            self.pages.read(self.start_of(span), &mut local[span.local..][..span.len]);
        }
        let stood = entry.is_open();
        if !stood {
            spans.for_each(|span| local[span.local..][..span.len].fill(0));
        }
        stood
    }

    /// `None` if the grant is revoked, and otherwise whether the owner waits to hear of the end.
    pub(crate) fn write(&self, spans: impl Iterator<Item = Span>, local: &[u8]) -> Option<bool> {
        let entry = Entry::of(&self.ledger, self.id);
        entry.begin_write().then(|| {
            spans.for_each(|span| {
                self.pages.write(self.start_of(span), &local[span.local..][..span.len])
            });
            entry.end_write()
        })
    }

    fn start_of(&self, span: Span) -> usize {
        self.range.start + span.remote as usize
    }
}

/// The frozen bytes of a peer's message, which go back to it when this is dropped.
pub(crate) struct Borrowed {
    pub(crate) mapped: Arc<Mapped>,
    pub(crate) lender: PeerKey,
    pub(crate) mailbox: Arc<Mailbox>,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        let Mapped { pages, range, .. } = &*self.mapped;
        // SAFETY: the range is mapped while `self` lives. The lender, a process of the same user,
        // writes it only after it is returned, and never again if the session ends first.
        unsafe { slice::from_raw_parts(pages.at(range), range.len()) }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.mailbox.return_loan(self.lender, self.mapped.id);
    }
}
