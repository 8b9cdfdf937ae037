//! What the two ends of a session say about memory. `docs/protocol.md` specifies it.

use serde::{Deserialize, Serialize};

use super::{grant::News, revoked};
use crate::{
    Error, ErrorKind,
    transport::{Atomic, Rights, WindowKey},
};

/// The requests that one end may have unanswered.
pub(crate) const MOST_PARTS: usize = 256;
/// The ranges of one request to read.
pub(crate) const SPANS_PER_PART: usize = 256;
/// The grants and loans that one end of a session may have open.
pub(crate) const MOST_GRANTS: usize = 65_536;
/// The files that one end of a session may have the other map.
pub(crate) const MOST_FILES: usize = 1024;
/// The grant and the offset that begin a written frame.
pub(crate) const DESTINATION: usize = 16;
/// The name of the file that holds a session's ledger.
pub(crate) const LEDGER: u64 = 0;

/// A slot in the owner's engine, under a generation that no earlier grant of that engine had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct GrantId(#[serde(with = "postcard::fixint::le")] pub(crate) u64);

impl GrantId {
    pub(crate) const SLOTS: usize = 1 << 20;

    /// `None` for the one generation in 2^44 that is 0, which stands for no grant.
    pub(crate) fn new(slot: usize, generation: u64) -> Option<Self> {
        let generation = generation.wrapping_mul(Self::SLOTS as u64);
        (generation != 0).then_some(Self(generation | slot as u64))
    }

    pub(crate) fn slot(self) -> usize {
        self.0 as usize % Self::SLOTS
    }

    /// In the high bits, with the low ones clear.
    pub(crate) fn generation(self) -> u64 {
        self.0 - self.slot() as u64
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// Makes a grant known, or says how to reach it on a new link.
    Granted {
        id: GrantId,
        len: u64,
        rights: Rights,
        access: Access,
    },
    Revoked(GrantId),
    /// The file of this name will not be granted again.
    Forget(u64),
    /// The last writer of a revoked grant has finished.
    Left(GrantId),
    /// A loan's bytes are mapped, and no longer need the session.
    Taken(GrantId),
    Returned(GrantId),
    /// Asks for these offsets and lengths, as fetched frames.
    Read {
        part: u32,
        id: GrantId,
        spans: Vec<(u64, u32)>,
    },
    /// Asks whether the written frames before it took effect.
    Sync {
        part: u32,
        id: GrantId,
        notify: Option<u64>,
    },
    Atomic {
        part: u32,
        id: GrantId,
        offset: u64,
        atomic: Atomic,
    },
    Done {
        part: u32,
        result: Result<u64, Refusal>,
    },
}

/// The quickest way to a grant. Messages always work too.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Access {
    Messages,
    Mapped {
        file: u64,
        offset: u64,
    },
    /// Valid on the link of this epoch only.
    Window {
        key: WindowKey,
        epoch: u32,
        atomics: bool,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Refusal {
    Revoked,
    TooManyNotifications,
    AdapterFailed,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Revoked => revoked(),
            Refusal::TooManyNotifications => {
                let most = News::MOST_NOTIFICATIONS;
                let message =
                    format!("the bytes are written, and the owner has {most} notifications unread");
                Self::new(ErrorKind::Overloaded, message)
            }
            Refusal::AdapterFailed => {
                Self::new(ErrorKind::OutcomeUnknown, "the owner's adapter failed")
            }
        }
    }
}
