//! The bytes that benchmark calls carry.

use std::{fmt, marker::PhantomData, ops::Range, sync::OnceLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The most bytes in a request or a reply.
pub const LARGEST: usize = 256 << 20;

/// The default payload. Its size is part of its type, as a small struct's is.
#[derive(Clone, Copy)]
#[repr(align(8))]
pub struct Fixed([u8; Self::SIZE]);

impl Fixed {
    pub const SIZE: usize = 32;

    /// Repeats `stamp`. Short stamps make the compiler store whole vectors, as the encoder loads.
    #[inline]
    pub fn stamped(stamp: u32) -> Self {
        let mut bytes = [0; Self::SIZE];
        bytes.as_chunks_mut().0.fill(stamp.to_le_bytes());
        Self(bytes)
    }

    #[inline]
    pub fn bears(&self, stamp: u32) -> bool {
        let pair = u64::from(stamp) << 32 | u64::from(stamp);
        self.0.as_chunks().0.iter().all(|word| u64::from_le_bytes(*word) == pair)
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A payload of another small size, which also lives in the value itself.
#[derive(Clone, Copy)]
pub struct Small {
    bytes: [u8; Self::CAPACITY],
    len: usize,
}

impl Small {
    pub const CAPACITY: usize = 64;

    /// Repeats `stamp` over `len` bytes.
    #[inline]
    pub fn stamped(stamp: u64, len: usize) -> Self {
        let mut bytes = [0; Self::CAPACITY];
        bytes.as_chunks_mut().0.fill(stamp.to_le_bytes());
        Self { bytes, len }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// A payload of any size: a stretch of a fixed pattern, which both ends compute. The pattern has no
/// short period, so that a misplaced fragment shows.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stretch {
    /// In cache lines. It differs from call to call, which ties a reply to its request.
    start: u8,
    pub len: usize,
}

impl Stretch {
    const LINE: usize = 64;
    /// The bytes at each end that are compared even when the others are not.
    const END: usize = 8;

    pub fn new(stamp: u64, len: usize) -> Self {
        Self { start: stamp.to_be_bytes()[0], len }
    }

    /// `len` must be at most [`LARGEST`].
    pub fn bytes(self) -> &'static [u8] {
        &Self::pattern(self.len)[self.range()]
    }

    /// Where it lies in its pattern.
    pub fn range(self) -> Range<usize> {
        let start = usize::from(self.start) * Self::LINE;
        start..start + self.len
    }

    /// The bytes that every stretch of `len` is cut from.
    pub fn pattern(len: usize) -> &'static [u8] {
        const POWERS: usize = LARGEST.ilog2() as usize + 1;
        static BY_POWER: [OnceLock<Vec<u8>>; POWERS] = [const { OnceLock::new() }; POWERS];
        let rounded = len.next_power_of_two();
        BY_POWER[rounded.ilog2() as usize].get_or_init(|| {
            let words = (rounded + usize::from(u8::MAX) * Self::LINE).div_ceil(8) as u64;
            (1..=words).flat_map(|index| scramble(index).to_le_bytes()).collect()
        })
    }

    /// Whether `received` is this stretch, judged by its length and its ends or by every byte.
    pub fn matches(self, received: &[u8], every_byte: bool) -> bool {
        if received.len() != self.len || self.len > LARGEST {
            return false;
        }
        let sent = self.bytes();
        if every_byte || self.len < Self::END {
            return received == sent;
        }
        received.starts_with(&sent[..Self::END])
            && received.ends_with(&sent[self.len - Self::END..])
    }
}

/// Maps each number to a different one, so that neighbours differ in nearly every byte.
#[inline]
pub fn scramble(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

trait FromBytes: Sized {
    /// `None` if they do not fit.
    fn from_bytes(bytes: &[u8]) -> Option<Self>;
}

impl FromBytes for Fixed {
    #[inline]
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }
}

impl FromBytes for Small {
    #[inline]
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut small = Self { bytes: [0; Self::CAPACITY], len: bytes.len() };
        small.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(small)
    }
}

struct BytesVisitor<T>(PhantomData<T>);

impl<T: FromBytes> de::Visitor<'_> for BytesVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a payload that fits its type")
    }

    #[inline]
    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<T, E> {
        T::from_bytes(bytes).ok_or_else(|| E::invalid_length(bytes.len(), &self))
    }
}

macro_rules! serde_as_bytes {
    ($payload:ty) => {
        impl Serialize for $payload {
            #[inline]
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_bytes(self.bytes())
            }
        }

        impl<'de> Deserialize<'de> for $payload {
            #[inline]
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_bytes(BytesVisitor(PhantomData))
            }
        }
    };
}

serde_as_bytes!(Fixed);
serde_as_bytes!(Small);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_or_a_misplaced_fragment_is_noticed() {
        let intact_after = |damage: fn(&mut [u8])| {
            let stretch = Stretch::new(u64::MAX, 70_001);
            let mut bytes = stretch.bytes().to_vec();
            damage(&mut bytes);
            stretch.matches(&bytes, true)
        };
        assert!(intact_after(|_| {}));
        assert!(!intact_after(|bytes| bytes[70_000] ^= 1));
        assert!(!intact_after(|bytes| bytes.copy_within(..4096, 65_536)));
    }

    #[test]
    fn the_payload_of_another_call_is_noticed_without_reading_all_of_it() {
        let [one, another] = [1, 2].map(|number| Stretch::new(scramble(number), 1 << 16));
        assert!(one.matches(one.bytes(), false) && !one.matches(another.bytes(), false));
    }

    #[test]
    fn a_small_payload_refuses_more_than_it_holds() {
        assert_eq!(Small::from_bytes(&[7; 64]).unwrap().bytes(), [7; 64]);
        assert!(Small::from_bytes(&[7; 65]).is_none());
    }
}
