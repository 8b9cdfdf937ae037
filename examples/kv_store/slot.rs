//! The layout of the table, which both ends know.
//!
//! The bytes of one read arrive in any order, so a read that races with a put can see any mix of
//! the old slot and the new. A version at each end would miss a torn middle. A checksum of the whole
//! slot misses one mix in 2^64.

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

/// The bytes in a slot: a checksum, an encoded [`Slot`], and zeros.
pub const SIZE: usize = 1024;
/// The slots in the table.
pub const COUNT: usize = 1024;
/// A key that finds no room this near its first slot is served by calls.
const MOST_PROBES: usize = 8;

/// What a slot says. Once it has a key it keeps it, so a search can stop at an empty one.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Slot<'a> {
    /// No key has come here yet.
    Empty,
    /// A key and its value.
    Entry(&'a str, &'a [u8]),
    /// A key whose value does not fit, and has to be asked for.
    TooLong(&'a str),
}

impl<'a> Slot<'a> {
    /// `None` if it does not fit.
    pub fn encode(&self) -> Option<[u8; SIZE]> {
        let mut bytes = [0; SIZE];
        let (checksum, body) = bytes.split_first_chunk_mut()?;
        postcard::to_slice(self, body).ok()?;
        *checksum = XxHash3_64::oneshot(body).to_le_bytes();
        Some(bytes)
    }

    /// `None` if it is torn.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (checksum, body) = bytes.split_first_chunk()?;
        let is_whole = *checksum == XxHash3_64::oneshot(body).to_le_bytes();
        is_whole.then(|| postcard::from_bytes(body).ok())?
    }
}

/// The slots where `key` may lie, in the order to try them.
pub fn probes(key: &str) -> impl Iterator<Item = usize> + use<> {
    let first = XxHash3_64::oneshot(key.as_bytes()) as usize % COUNT;
    (first..first + MOST_PROBES).map(|index| index % COUNT)
}
