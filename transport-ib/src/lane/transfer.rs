//! Cuts a piece of core's one-sided work into requests.

use std::sync::Arc;

use verbline_core::transport::{Atomic, Span, WindowKey, Work};

use crate::{
    adapter::Region,
    verbs::{Device, Direction},
};

pub(super) struct Transfer {
    pub(super) token: u64,
    pub(super) window: WindowKey,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Copy { direction: Direction, local: Arc<Region>, spans: Spans },
    Atomic { offset: u64, atomic: Atomic },
}

impl Transfer {
    /// `None` if there is nothing to do.
    #[inline]
    pub(super) fn new(token: u64, work: Work, device: &Device) -> Option<Self> {
        let (direction, window, local, spans) = match work {
            Work::Read { window, local, spans } => (Direction::Read, window, local, spans),
            Work::Write { window, local, spans } => (Direction::Write, window, local, spans),
            Work::Atomic { window, offset, atomic } => {
                return Some(Self { token, window, kind: Kind::Atomic { offset, atomic } });
            }
        };
        let (local, spans) = (Region::of(local, device), Spans::new(spans)?);
        Some(Self { token, window, kind: Kind::Copy { direction, local, spans } })
    }
}

/// The spans that are left to post, last first.
pub(super) struct Spans(Vec<Span>);

impl Spans {
    /// Merges the neighbours that are adjacent at both ends.
    #[inline]
    fn new(mut spans: Vec<Span>) -> Option<Self> {
        spans.retain(|span| span.len > 0);
        spans.dedup_by(|next, span| {
            let remote_end = span.remote.wrapping_add(span.len as u64);
            let is_adjacent = (span.local + span.len, remote_end) == (next.local, next.remote);
            span.len += if is_adjacent { next.len } else { 0 };
            is_adjacent
        });
        spans.reverse();
        (!spans.is_empty()).then_some(Self(spans))
    }

    /// The next piece of at most `max_len` bytes, if any is left.
    #[inline]
    pub(super) fn peek(&self, max_len: usize) -> Option<Span> {
        self.0.last().map(|span| Span { len: span.len.min(max_len), ..*span })
    }

    /// Passes over the piece that [`peek`](Self::peek) gave. Returns whether it was the last.
    #[inline]
    pub(super) fn advance(&mut self, len: usize) -> bool {
        self.0.pop_if(|span| {
            let remote = span.remote.wrapping_add(len as u64);
            *span = Span { local: span.local + len, remote, len: span.len - len };
            span.len == 0
        });
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_merged_only_where_both_ends_meet_and_are_cut_in_order() {
        let span = |(local, remote, len)| Span { local, remote, len };
        let given = [(0, 50, 4), (4, 54, 3), (7, 57, 3), (10, 0, 1), (3, 3, 0), (20, 1, 2)];
        let mut spans = Spans::new(given.map(span).into()).unwrap();
        let mut pieces = Vec::new();
        while let Some(piece) = spans.peek(6) {
            pieces.push(piece);
            assert_eq!(spans.advance(piece.len), pieces.len() == 4);
        }
        assert_eq!(pieces, [(0, 50, 6), (6, 56, 4), (10, 0, 1), (20, 1, 2)].map(span));
    }
}
