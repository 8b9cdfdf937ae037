//! Writes postcard's format. Postcard itself builds each integer a byte at a time and then copies
//! it, which stalls the processor on every integer of a nested struct.

use postcard::{Error, Result};
use serde::{Serialize, ser};
use verbline_core::Writer;

use super::varint;

/// Where bytes go.
pub(crate) trait Sink {
    fn put(&mut self, bytes: &[u8]) -> Result<()>;

    /// Appends the low `len` bytes of `block`, by a copy of fixed size.
    fn put_low(&mut self, block: u128, len: usize) -> Result<()>;
}

impl Sink for Writer<'_> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.write(bytes).map_err(|_| Error::SerializeBufferFull)
    }

    #[inline(always)]
    fn put_low(&mut self, block: u128, len: usize) -> Result<()> {
        self.write_low(block, len).map_err(|_| Error::SerializeBufferFull)
    }
}

impl Sink for Vec<u8> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.extend_from_slice(bytes);
        Ok(())
    }

    #[inline(always)]
    fn put_low(&mut self, block: u128, len: usize) -> Result<()> {
        let end = self.len() + len;
        self.extend_from_slice(&block.to_le_bytes());
        self.truncate(end);
        Ok(())
    }
}

pub(super) struct Encoder<'s, S>(pub(super) &'s mut S);

impl<S: Sink> Encoder<'_, S> {
    #[inline(always)]
    fn number(&mut self, value: u64) -> Result<()> {
        if value < 0x80 { self.0.put(&[value as u8]) } else { self.long_number(value) }
    }

    fn long_number(&mut self, value: u64) -> Result<()> {
        let (block, len) = varint::encode(value);
        self.0.put_low(block, len)
    }

    #[inline(always)]
    fn counted(mut self, count: Option<usize>) -> Result<Self> {
        self.number(count.ok_or(Error::SerializeSeqLengthUnknown)? as u64).map(|()| self)
    }

    #[inline(always)]
    fn variant(self, index: u32) -> Result<Self> {
        self.counted(Some(index as usize))
    }

    #[inline(always)]
    fn part(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        value.serialize(Encoder(&mut *self.0))
    }

    fn by_postcard(self, value: impl Serialize) -> Result<()> {
        self.0.put(postcard::to_slice(&value, &mut [0; 32])?)
    }
}

macro_rules! scalars {
    ($($method:ident($value:ident: $ty:ty) => |$encoder:ident| $write:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_mut)]
        fn $method(self, $value: $ty) -> Result<()> {
            let mut $encoder = self;
            $write
        }
    )*};
}

type Name = &'static str;

impl<S: Sink> ser::Serializer for Encoder<'_, S> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    scalars! {
        serialize_bool(value: bool) => |to| to.0.put(&[value.into()]);
        serialize_u8(value: u8) => |to| to.0.put(&[value]);
        serialize_i8(value: i8) => |to| to.0.put(&value.to_le_bytes());
        serialize_f32(value: f32) => |to| to.0.put(&value.to_le_bytes());
        serialize_f64(value: f64) => |to| to.0.put(&value.to_le_bytes());
        serialize_u16(value: u16) => |to| to.number(value.into());
        serialize_u32(value: u32) => |to| to.number(value.into());
        serialize_u64(value: u64) => |to| to.number(value);
        serialize_i16(value: i16) => |to| to.serialize_i64(value.into());
        serialize_i32(value: i32) => |to| to.serialize_i64(value.into());
        serialize_i64(value: i64) => |to| to.number((value << 1 ^ value >> 63).cast_unsigned());
        serialize_u128(value: u128) => |to| to.by_postcard(value);
        serialize_i128(value: i128) => |to| to.by_postcard(value);
        serialize_char(value: char) => |to| to.by_postcard(value);
        serialize_str(value: &str) => |to| to.serialize_bytes(value.as_bytes());
        serialize_bytes(value: &[u8]) => |to| to.counted(Some(value.len()))?.0.put(value);
        serialize_unit_struct(_name: Name) => |to| to.serialize_unit();
    }

    #[inline(always)]
    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline(always)]
    fn serialize_unit(self) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn serialize_none(self) -> Result<()> {
        self.0.put(&[0])
    }

    #[inline(always)]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        self.variant(1)?.part(value)
    }

    #[inline(always)]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Result<()> {
        value.serialize(self)
    }

    #[inline(always)]
    fn serialize_unit_variant(self, _: Name, index: u32, _: Name) -> Result<()> {
        self.variant(index).map(drop)
    }

    #[inline(always)]
    fn serialize_newtype_variant<T>(self, _: Name, index: u32, _: Name, value: &T) -> Result<()>
    where
        T: Serialize + ?Sized,
    {
        self.variant(index)?.part(value)
    }

    #[inline(always)]
    fn serialize_tuple_variant(self, _: Name, index: u32, _: Name, _: usize) -> Result<Self> {
        self.variant(index)
    }

    #[inline(always)]
    fn serialize_struct_variant(self, _: Name, index: u32, _: Name, _: usize) -> Result<Self> {
        self.variant(index)
    }

    #[inline(always)]
    fn serialize_seq(self, len: Option<usize>) -> Result<Self> {
        self.counted(len)
    }

    #[inline(always)]
    fn serialize_map(self, len: Option<usize>) -> Result<Self> {
        self.counted(len)
    }

    #[inline(always)]
    fn serialize_tuple(self, _: usize) -> Result<Self> {
        Ok(self)
    }

    #[inline(always)]
    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Self> {
        Ok(self)
    }

    #[inline(always)]
    fn serialize_struct(self, _: Name, _: usize) -> Result<Self> {
        Ok(self)
    }
}

macro_rules! compounds {
    ($($compound:ident { $($method:ident($($name:ident)?))* $(; $other:item)? })*) => {$(
        impl<S: Sink> ser::$compound for Encoder<'_, S> {
            type Ok = ();
            type Error = Error;

            $(#[inline(always)]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Result<()> {
                self.part(value)
            })*

            $($other)?

            #[inline(always)]
            fn end(self) -> Result<()> {
                Ok(())
            }
        }
    )*};
}

/// The reader would take the next field for the one that was left out.
pub(super) const SKIPPED: Error = Error::NotYetImplemented;

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct {
        serialize_field(_name);
        fn skip_field(&mut self, _: Name) -> Result<()> { Err(SKIPPED) }
    }
    SerializeStructVariant {
        serialize_field(_name);
        fn skip_field(&mut self, _: Name) -> Result<()> { Err(SKIPPED) }
    }
}
