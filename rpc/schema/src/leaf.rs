//! Values without parts, and the samples that are offered for them.

use serde::de::{Error, Visitor};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Leaf {
    Bool,
    Char,
    Str,
    Bytes,
    /// Named as in Rust.
    Number(&'static str),
}

// Each list starts with the empty sample and a full one. The rest are for types that validate.

pub(crate) const NUMBERS: [u16; 6] = [0, 1, 2, 10, 100, 2001];
const CHARS: [char; 4] = ['\0', 'a', 'A', '1'];
/// Addresses, ids, hashes and keys.
const BYTE_LENGTHS: [usize; 10] = [0, 1, 4, 6, 8, 12, 16, 20, 32, 64];
const STRINGS: [&str; 23] = [
    "",
    "a",
    "1",
    "USD",
    "sample",
    "/",
    "1.0.0",
    "1s",
    "PT1S",
    "UTC",
    "Mon",
    "Jan",
    "2001-01-01",
    "01:01:01",
    "2001-01-01T01:01:01",
    "2001-01-01T01:01:01Z",
    "2001-01-01T01:01:01+00:00[UTC]",
    "https://example.com/",
    "a@example.com",
    "127.0.0.1",
    "127.0.0.1:1",
    "01010101-0101-4101-8101-010101010101",
    "0101010101010101010101010101010101010101010101010101010101010101",
];

impl Leaf {
    pub(crate) const BYTE: Self = Self::Number("u8");

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::Char => "char",
            Self::Str => "str",
            Self::Bytes => "[u8]",
            Self::Number(name) => name,
        }
    }

    pub(crate) fn samples(self) -> usize {
        match self {
            Self::Bool => 2,
            Self::Char => CHARS.len(),
            Self::Str => STRINGS.len(),
            Self::Bytes => BYTE_LENGTHS.len(),
            Self::Number(_) => NUMBERS.len(),
        }
    }
}

pub(crate) fn visit_char<V: Visitor<'static>, E: Error>(to: V, n: usize) -> Result<V::Value, E> {
    to.visit_char(CHARS[n])
}

pub(crate) fn visit_str<V: Visitor<'static>, E: Error>(to: V, n: usize) -> Result<V::Value, E> {
    to.visit_borrowed_str(STRINGS[n])
}

pub(crate) fn visit_bytes<V: Visitor<'static>, E: Error>(to: V, n: usize) -> Result<V::Value, E> {
    static ONES: [u8; 64] = [1; 64];
    to.visit_borrowed_bytes(&ONES[..BYTE_LENGTHS[n]])
}
