//! Reads postcard's format, within bounds on depth and on the lengths of sequences and maps.
//!
//! Postcard believes any length, so ten bytes could ask for 2^64 empty elements, or for room to be
//! reserved at every level of a recursive type. It has no hook for that, so values are taken apart
//! here, and only the rare ones are left to it.

use std::ptr;

use postcard::Error;
use serde::de::{
    self, Deserialize, DeserializeSeed, EnumAccess, IntoDeserializer, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

use super::varint;

/// Any other element has a byte of its own, so no message has more elements than this beyond its
/// length.
pub(super) const EMPTY_ELEMENTS: usize = 1 << 16;
/// The stack that decoding may take: a quarter of a default thread's, and thousands of levels of a
/// recursive type. Without a bound, a peer could overflow the stack and end the process.
pub(super) const STACK: usize = 512 * 1024;
/// Postcard itself raises these only in framings that are not used here.
pub(super) const TOO_MANY: Error = Error::DeserializeBadEncoding;
pub(super) const TOO_DEEP: Error = Error::DeserializeBadCrc;

/// Boxed, so that it is a word. With postcard's one byte beside it, each decoded struct would be
/// moved in misaligned pieces, which stall the processor.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) struct Flaw(pub(super) Box<Error>);

type Result<T> = std::result::Result<T, Flaw>;

impl From<Error> for Flaw {
    #[cold]
    fn from(error: Error) -> Self {
        Self(Box::new(error))
    }
}

impl de::Error for Flaw {
    fn custom<T>(_: T) -> Self {
        Error::SerdeDeCustom.into()
    }
}

pub(super) struct Decoder<'de> {
    pub(super) rest: &'de [u8],
    elements_left: usize,
    stack_floor: usize,
}

impl<'de> Decoder<'de> {
    #[inline(always)]
    pub(super) fn new(rest: &'de [u8]) -> Self {
        let stack_floor = stack_position().saturating_sub(STACK);
        Self { rest, elements_left: rest.len() + EMPTY_ELEMENTS, stack_floor }
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let array;
        (array, self.rest) =
            self.rest.split_first_chunk().ok_or(Error::DeserializeUnexpectedEnd)?;
        Ok(*array)
    }

    #[inline(always)]
    fn number<T: TryFrom<u64> + From<u8> + Deserialize<'de>>(&mut self) -> Result<T> {
        let value;
        (value, self.rest) = match self.rest {
            [byte @ ..0x80, rest @ ..] => (T::from(*byte), rest),
            bytes => long_number(bytes)?,
        };
        Ok(value)
    }

    #[inline(always)]
    fn bytes(&mut self) -> Result<&'de [u8]> {
        let len: usize = self.number()?;
        Ok(self.rest.split_off(..len).ok_or(Error::DeserializeUnexpectedEnd)?)
    }

    #[inline(always)]
    fn text(&mut self) -> Result<&'de str> {
        str::from_utf8(self.bytes()?).map_err(|_| Error::DeserializeBadUtf8.into())
    }

    #[inline(always)]
    fn flag(&mut self, otherwise: Error) -> Result<bool> {
        self.array().and_then(|[byte]| if byte < 2 { Ok(byte == 1) } else { Err(otherwise.into()) })
    }

    fn by_postcard<T: Deserialize<'de>>(&mut self) -> Result<T> {
        let value;
        (value, self.rest) = postcard::take_from_bytes(self.rest)?;
        Ok(value)
    }

    /// A type can hold itself only through an option, an enum, a sequence or a map.
    #[inline(always)]
    fn descend(&self) -> Result<()> {
        if stack_position() < self.stack_floor { Err(TOO_DEEP.into()) } else { Ok(()) }
    }

    #[inline]
    fn counted_elements(&mut self) -> Result<Elements<'_, 'de>> {
        self.descend()?;
        let left = self.number()?;
        self.elements_left = self.elements_left.checked_sub(left).ok_or(TOO_MANY)?;
        Ok(Elements { from: self, left })
    }
}

/// Takes the bytes by value, so that a decoder of flat values can stay in registers.
fn long_number<'de, T: TryFrom<u64> + Deserialize<'de>>(
    bytes: &'de [u8],
) -> Result<(T, &'de [u8])> {
    let longest = (8 * size_of::<T>()).div_ceil(7);
    let quick = varint::decode(bytes).filter(|&(_, len)| len <= longest);
    let quick = quick.and_then(|(value, len)| Some((value.try_into().ok()?, &bytes[len..])));
    quick.map_or_else(|| Ok(postcard::take_from_bytes(bytes)?), Ok)
}

#[inline(always)]
fn unzigzag(number: impl Into<u64>) -> i64 {
    let number = number.into();
    (number >> 1).cast_signed() ^ -(number & 1).cast_signed()
}

/// Stacks grow downwards on every target that Linux and Rust share.
#[inline(always)]
fn stack_position() -> usize {
    let marker = std::mem::MaybeUninit::<u8>::uninit();
    ptr::from_ref(&marker).addr()
}

macro_rules! scalars {
    ($($method:ident => |$decoder:ident| $visit:ident($value:expr);)*) => {$(
        #[inline(always)]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            let $decoder = self;
            visitor.$visit($value)
        }
    )*};
}

macro_rules! not_in_the_format {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
            Err(Error::WontImplement.into())
        }
    )*};
}

type Names = &'static [&'static str];

impl<'de> de::Deserializer<'de> for &mut Decoder<'de> {
    type Error = Flaw;

    scalars! {
        deserialize_bool => |from| visit_bool(from.flag(Error::DeserializeBadBool)?);
        deserialize_u8 => |from| visit_u8(u8::from_le_bytes(from.array()?));
        deserialize_i8 => |from| visit_i8(i8::from_le_bytes(from.array()?));
        deserialize_f32 => |from| visit_f32(f32::from_le_bytes(from.array()?));
        deserialize_f64 => |from| visit_f64(f64::from_le_bytes(from.array()?));
        deserialize_u16 => |from| visit_u16(from.number()?);
        deserialize_u32 => |from| visit_u32(from.number()?);
        deserialize_u64 => |from| visit_u64(from.number()?);
        deserialize_i16 => |from| visit_i16(unzigzag(from.number::<u16>()?) as i16);
        deserialize_i32 => |from| visit_i32(unzigzag(from.number::<u32>()?) as i32);
        deserialize_i64 => |from| visit_i64(unzigzag(from.number::<u64>()?));
        deserialize_u128 => |from| visit_u128(from.by_postcard()?);
        deserialize_i128 => |from| visit_i128(from.by_postcard()?);
        deserialize_char => |from| visit_char(from.by_postcard()?);
        deserialize_str => |from| visit_borrowed_str(from.text()?);
        deserialize_string => |from| visit_borrowed_str(from.text()?);
        deserialize_bytes => |from| visit_borrowed_bytes(from.bytes()?);
        deserialize_byte_buf => |from| visit_borrowed_bytes(from.bytes()?);
    }

    not_in_the_format!(deserialize_any deserialize_identifier deserialize_ignored_any);

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(self.counted_elements()?)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(self.counted_elements()?)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.descend()?;
        if self.flag(Error::DeserializeBadOption)? {
            visitor.visit_some(self)
        } else {
            visitor.visit_none()
        }
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Elements { from: self, left: len })
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: Names, visitor: V) -> Result<V::Value> {
        visitor.visit_enum(self)
    }
}

impl<'de> EnumAccess<'de> for &mut Decoder<'de> {
    type Error = Flaw;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        self.descend()?;
        let index: u32 = self.number()?;
        Ok((seed.deserialize(IntoDeserializer::<Flaw>::into_deserializer(index))?, self))
    }
}

impl<'de> VariantAccess<'de> for &mut Decoder<'de> {
    type Error = Flaw;

    #[inline]
    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        de::Deserializer::deserialize_tuple(self, len, visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        self.tuple_variant(fields.len(), visitor)
    }
}

struct Elements<'a, 'de> {
    from: &'a mut Decoder<'de>,
    left: usize,
}

impl<'de> SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Flaw;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        Ok(Some(seed.deserialize(&mut *self.from)?))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de> MapAccess<'de> for Elements<'_, 'de> {
    type Error = Flaw;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next_element_seed(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.from)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}
