//! Bounds what one client can have a server hold.

use crate::wire::LONGEST_WHOLE;

/// The calls of a session that are not answered. The client keeps within it, and the server
/// checks. Replies take no part, so they never wait behind requests.
#[derive(Default)]
pub(crate) struct CallWindow {
    calls_left: u32,
    /// Only large requests count here; the number of calls bounds the small ones.
    bytes_left: u64,
    calls: u32,
}

/// What a request takes of a window's bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weight(u32);

impl Weight {
    pub(crate) const SMALL: Self = Self(0);

    #[inline]
    pub(crate) fn of(len: usize) -> Self {
        Self(if len > LONGEST_WHOLE { len as u32 } else { 0 })
    }

    pub(crate) fn bytes(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub(crate) fn is_large(self) -> bool {
        self.0 > 0
    }
}

impl CallWindow {
    /// Two messages of the largest size fit, so that one can travel while another is handled.
    pub(super) fn new(calls: u32, longest_body: usize) -> Self {
        Self { calls_left: calls, bytes_left: 2 * longest_body as u64, calls }
    }

    #[inline]
    pub(crate) fn try_enter(&mut self, weight: Weight) -> bool {
        let fits = self.calls_left > 0 && u64::from(weight.0) <= self.bytes_left;
        if fits {
            self.calls_left -= 1;
            self.bytes_left -= u64::from(weight.0);
        }
        fits
    }

    #[inline]
    pub(crate) fn leave(&mut self, weight: Weight) {
        self.calls_left += 1;
        self.bytes_left += u64::from(weight.0);
    }

    pub(crate) fn unanswered(&self) -> u32 {
        self.calls - self.calls_left
    }

    pub(crate) fn size(&self) -> u32 {
        self.calls
    }
}
