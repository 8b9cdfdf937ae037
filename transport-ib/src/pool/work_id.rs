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

impl WorkId {
    const SEND: u64 = 1 << 24;

    #[inline]
    pub(crate) fn pack(self) -> u64 {
        match self {
            Self::Receive { buffer } => buffer.into(),
            Self::Send(SendId { link, buffer, slots }) => {
                let buffer = buffer.unwrap_or(NO_BUFFER);
                u64::from(link) << 32 | Self::SEND | u64::from(slots) << 16 | u64::from(buffer)
            }
        }
    }

    #[inline]
    pub(crate) fn unpack(bits: u64) -> Self {
        let buffer = bits as u16;
        if bits & Self::SEND == 0 {
            return Self::Receive { buffer };
        }
        let buffer = (buffer != NO_BUFFER).then_some(buffer);
        Self::Send(SendId { link: (bits >> 32) as LinkId, buffer, slots: (bits >> 16) as u8 })
    }
}
