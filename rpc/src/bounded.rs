//! Postcard's format, with the lengths of sequences and maps held to what a message could fill.
//!
//! Postcard believes any length, so ten bytes could ask for 2^64 empty elements, or for room to be
//! reserved at every level of a recursive type. It has no hook for that, so values that hold others
//! are taken apart here, and the rest are left to it.

use postcard::{Deserializer, Error, Result, de_flavors::Flavor};
use serde::de::{
    self, Deserialize, DeserializeSeed, EnumAccess, IntoDeserializer, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

/// Any other element has a byte of its own, so no message has more elements than this beyond its
/// length.
pub(crate) const EMPTY_ELEMENTS: usize = 1 << 16;
/// Postcard itself raises this only in framings that are not used here.
pub(crate) const TOO_MANY: Error = Error::DeserializeBadEncoding;

/// Two separate borrows, so that the count compiles to nothing for a type with no sequence.
struct Bounded<'a, 'de, F: Flavor<'de>> {
    postcard: &'a mut Deserializer<'de, F>,
    elements_left: &'a mut usize,
}

/// Reads a value from a message of `len` bytes.
#[inline(always)]
pub(crate) fn deserialize<'de, T: Deserialize<'de>>(
    postcard: &mut Deserializer<'de, impl Flavor<'de>>,
    len: usize,
) -> Result<T> {
    T::deserialize(Bounded { postcard, elements_left: &mut (len + EMPTY_ELEMENTS) })
}

impl<'a, 'de, F: Flavor<'de>> Bounded<'a, 'de, F> {
    #[inline(always)]
    fn reborrow(&mut self) -> Bounded<'_, 'de, F> {
        Bounded { postcard: self.postcard, elements_left: self.elements_left }
    }

    #[inline]
    fn counted_elements(self) -> Result<Elements<'a, 'de, F>> {
        let left = usize::deserialize(&mut *self.postcard)?;
        *self.elements_left = self.elements_left.checked_sub(left).ok_or(TOO_MANY)?;
        Ok(Elements { from: self, left })
    }
}

macro_rules! leave_to_postcard {
    ($($method:ident)*) => {$(
        #[inline(always)]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            self.postcard.$method(visitor)
        }
    )*};
}

type Names = &'static [&'static str];

impl<'de, F: Flavor<'de>> de::Deserializer<'de> for Bounded<'_, 'de, F> {
    type Error = Error;

    leave_to_postcard! {
        deserialize_bool deserialize_char deserialize_unit deserialize_f32 deserialize_f64
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
        deserialize_any deserialize_identifier deserialize_ignored_any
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
        match u8::deserialize(&mut *self.postcard)? {
            0 => visitor.visit_none(),
            1 => visitor.visit_some(self),
            _ => Err(Error::DeserializeBadOption),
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

impl<'de, F: Flavor<'de>> EnumAccess<'de> for Bounded<'_, 'de, F> {
    type Error = Error;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        let index = u32::deserialize(&mut *self.postcard)?;
        Ok((seed.deserialize(index.into_deserializer())?, self))
    }
}

impl<'de, F: Flavor<'de>> VariantAccess<'de> for Bounded<'_, 'de, F> {
    type Error = Error;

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

struct Elements<'a, 'de, F: Flavor<'de>> {
    from: Bounded<'a, 'de, F>,
    left: usize,
}

impl<'de, F: Flavor<'de>> SeqAccess<'de> for Elements<'_, 'de, F> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        Ok(Some(seed.deserialize(self.from.reborrow())?))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de, F: Flavor<'de>> MapAccess<'de> for Elements<'_, 'de, F> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next_element_seed(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.from.reborrow())
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}
