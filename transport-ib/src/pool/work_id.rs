//! The 64 bits that come back with a completion.
//!
//! A failed completion has no valid opcode, so the id alone says what completed. It needs no
//! generation: a link's id is reused only after its QP is destroyed and the CQ has been emptied.

use verbline_core::transport::LinkId;

const NO_BUFFER: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkId {
    Receive { buffer: u16 },
    Send(SendId),
    OneSided(Checkpoint),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SendId {
    pub(crate) link: LinkId,
    /// `None` for an inline send.
    pub(crate) buffer: Option<u16>,
    /// The slots that its success frees: its own and those of the unsignalled sends before it.
    /// Zero if it is unsignalled itself.
    pub(crate) slots: u8,
}

/// What the success of a one-sided request means. An unsignalled one has only its link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub(crate) link: LinkId,
    /// As in [`SendId`].
    pub(crate) slots: u8,
    /// The part of the link's load that has passed.
    pub(crate) load: u8,
    /// It is the last request of something that core waits for.
    pub(crate) is_last: bool,
}

impl WorkId {
    const SEND: u64 = 1 << 24;
    /// Set together with `SEND`, so that one test still finds a receive.
    const ONE_SIDED: u64 = 1 << 25;
    const LAST: u64 = 1 << 8;

    #[inline]
    pub(crate) fn pack(self) -> u64 {
        match self {
            Self::Receive { buffer } => buffer.into(),
            Self::Send(SendId { link, buffer, slots }) => {
                let buffer = buffer.unwrap_or(NO_BUFFER);
                u64::from(link) << 32 | Self::SEND | u64::from(slots) << 16 | u64::from(buffer)
            }
            Self::OneSided(Checkpoint { link, slots, load, is_last }) => {
                let flags = Self::SEND | Self::ONE_SIDED | if is_last { Self::LAST } else { 0 };
                u64::from(link) << 32 | flags | u64::from(slots) << 16 | u64::from(load)
            }
        }
    }

    #[inline]
    pub(crate) fn unpack(bits: u64) -> Self {
        let buffer = bits as u16;
        if bits & Self::SEND == 0 {
            return Self::Receive { buffer };
        }
        let (link, slots) = ((bits >> 32) as LinkId, (bits >> 16) as u8);
        if bits & Self::ONE_SIDED != 0 {
            let (load, is_last) = (bits as u8, bits & Self::LAST != 0);
            return Self::OneSided(Checkpoint { link, slots, load, is_last });
        }
        Self::Send(SendId { link, buffer: (buffer != NO_BUFFER).then_some(buffer), slots })
    }
}
