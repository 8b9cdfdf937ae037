//! A version tag for a type that cannot be given one of its own.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Visitor};

/// Encodes as `T` does, and adds `VERSION` to its shape.
///
/// It lets a type be sent whose shape cannot be fully derived. Raise `VERSION` whenever the
/// encoding or the meaning of `T` changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Versioned<T, const VERSION: u32>(pub T);

impl<T, const VERSION: u32> Versioned<T, VERSION> {
    /// `@` and the version in decimal, then padding.
    const PADDED_TAG: &'static [u8; 11] = &{
        let (mut text, mut rest, mut end) = ([b'@'; 11], VERSION, digits(VERSION));
        while end > 0 {
            text[end] = b'0' + (rest % 10) as u8;
            (rest, end) = (rest / 10, end - 1);
        }
        text
    };

    const TAG: &'static str = match str::from_utf8(Self::PADDED_TAG.split_at(1 + digits(VERSION)).0)
    {
        Ok(tag) => tag,
        Err(_) => unreachable!(),
    };
}

const fn digits(number: u32) -> usize {
    if number == 0 { 1 } else { number.ilog10() as usize + 1 }
}

impl<T, const VERSION: u32> From<T> for Versioned<T, VERSION> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

impl<T, const VERSION: u32> Deref for Versioned<T, VERSION> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T, const VERSION: u32> DerefMut for Versioned<T, VERSION> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Serialize, const VERSION: u32> Serialize for Versioned<T, VERSION> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(Self::TAG, &self.0)
    }
}

impl<'de, T: Deserialize<'de>, const VERSION: u32> Deserialize<'de> for Versioned<T, VERSION> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(Self::TAG, Inner(PhantomData)).map(Self)
    }
}

struct Inner<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Inner<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a versioned value")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<T, D::Error> {
        T::deserialize(inner)
    }
}
