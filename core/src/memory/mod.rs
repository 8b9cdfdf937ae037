//! Regions, grants and one-sided operations: the handles that users hold, and the memory itself.
//! The engine's side of them is in `engine::memory`.

pub(crate) mod frozen;
pub(crate) mod grant;
pub(crate) mod ledger;
pub(crate) mod mapped;
pub(crate) mod pages;
pub(crate) mod peer;
pub(crate) mod protocol;
pub(crate) mod region;
pub(crate) mod remote;
pub(crate) mod shared;
pub(crate) mod staging;
pub(crate) mod store;
pub(crate) mod transfer;

use std::ops::Range;

use crate::{Error, ErrorKind};

/// The size and the alignment of the words that atomics change.
pub(crate) const WORD: usize = size_of::<u64>();

/// The range of `len` bytes at `offset`, if it lies within `size` bytes of `what`.
pub(crate) fn within(
    offset: u64,
    len: usize,
    size: u64,
    what: &str,
) -> Result<Range<usize>, Error> {
    match offset.checked_add(len as u64) {
        Some(end) if end <= size => Ok(offset as usize..end as usize),
        _ => {
            let message =
                format!("{len} bytes at offset {offset} lie outside the {what} of {size} bytes");
            Err(Error::new(ErrorKind::OutOfBounds, message))
        }
    }
}

pub(crate) fn check_aligned(position: u64) -> Result<(), Error> {
    if position.is_multiple_of(WORD as u64) {
        return Ok(());
    }
    let rule = "an atomic word, and a grant for atomics, must start at a multiple of 8 bytes";
    Err(Error::new(ErrorKind::Misaligned, rule))
}

pub(crate) fn revoked() -> Error {
    let why = "the grant was revoked, ended with its session, or was made to another connection";
    Error::new(ErrorKind::Revoked, why)
}
