//! A serializer that records the structure of what it is given.

use serde::ser::{self, Serialize, Serializer};

use crate::{
    leaf::Leaf,
    tracer::{Failure, contain_panic},
};

type Result<T = Written> = std::result::Result<T, Failure>;
type Name = &'static str;
pub(crate) type Field = (Option<Name>, Written);

/// Wrappers that postcard does not encode are left out.
pub(crate) enum Written {
    Leaf(Leaf),
    Option(Option<Box<Written>>),
    Seq(Vec<Written>),
    Fields(Vec<Field>),
    Variant(u32, Name, Box<Written>),
    /// A struct that left out this field.
    Skipped(Name),
    UnknownLength,
    Failed(String),
}

/// A failure stays in its place, so that the values around it are still checked.
pub(crate) fn record<T: Serialize + ?Sized>(value: &T) -> Written {
    contain_panic(|| value.serialize(Recorder)).unwrap_or_else(|error| Written::Failed(error.why))
}

struct Recorder;

macro_rules! numbers {
    ($($method:ident $number:ident,)*) => {$(
        fn $method(self, _: $number) -> Result {
            Ok(Written::Leaf(Leaf::Number(stringify!($number))))
        }
    )*};
}

impl Serializer for Recorder {
    type Ok = Written;
    type Error = Failure;
    type SerializeSeq = Elements;
    type SerializeMap = Elements;
    type SerializeTuple = Fields;
    type SerializeTupleStruct = Fields;
    type SerializeTupleVariant = Fields;
    type SerializeStruct = Fields;
    type SerializeStructVariant = Fields;

    numbers! {
        serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64,
        serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64,
        serialize_u128 u128, serialize_i128 i128, serialize_f32 f32, serialize_f64 f64,
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn serialize_bool(self, _: bool) -> Result {
        Ok(Written::Leaf(Leaf::Bool))
    }

    fn serialize_char(self, _: char) -> Result {
        Ok(Written::Leaf(Leaf::Char))
    }

    fn serialize_str(self, _: &str) -> Result {
        Ok(Written::Leaf(Leaf::Str))
    }

    fn serialize_bytes(self, _: &[u8]) -> Result {
        Ok(Written::Seq(vec![Written::Leaf(Leaf::BYTE)]))
    }

    fn serialize_none(self) -> Result {
        Ok(Written::Option(None))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        Ok(Written::Option(Some(record(value).into())))
    }

    fn serialize_unit(self) -> Result {
        Ok(Written::Fields(Vec::new()))
    }

    fn serialize_unit_struct(self, _: Name) -> Result {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, of: Name, index: u32, name: Name) -> Result {
        self.serialize_newtype_variant(of, index, name, &())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Result {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        index: u32,
        name: Name,
        value: &T,
    ) -> Result {
        Ok(Written::Variant(index, name, record(value).into()))
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Elements> {
        Ok(Elements { has_length: len.is_some(), written: Vec::new() })
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Elements> {
        self.serialize_seq(len)
    }

    fn serialize_tuple(self, _: usize) -> Result<Fields> {
        Ok(Fields::default())
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Fields> {
        Ok(Fields::default())
    }

    fn serialize_struct(self, _: Name, _: usize) -> Result<Fields> {
        Ok(Fields::default())
    }

    fn serialize_tuple_variant(self, _: Name, index: u32, name: Name, _: usize) -> Result<Fields> {
        Ok(Fields { variant: Some((index, name)), ..Fields::default() })
    }

    fn serialize_struct_variant(
        self,
        of: Name,
        index: u32,
        name: Name,
        n: usize,
    ) -> Result<Fields> {
        self.serialize_tuple_variant(of, index, name, n)
    }
}

struct Elements {
    has_length: bool,
    written: Vec<Written>,
}

impl ser::SerializeSeq for Elements {
    type Ok = Written;
    type Error = Failure;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.written.push(record(value));
        Ok(())
    }

    fn end(self) -> Result {
        Ok(if self.has_length { Written::Seq(self.written) } else { Written::UnknownLength })
    }
}

impl ser::SerializeMap for Elements {
    type Ok = Written;
    type Error = Failure;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.written.push(Written::Fields(vec![(None, record(key))]));
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        if let Some(Written::Fields(entry)) = self.written.last_mut() {
            entry.push((None, record(value)));
        }
        Ok(())
    }

    fn end(self) -> Result {
        ser::SerializeSeq::end(self)
    }
}

#[derive(Default)]
struct Fields {
    variant: Option<(u32, Name)>,
    written: Vec<Field>,
    skipped: Option<Name>,
}

impl Fields {
    fn finish(self) -> Written {
        let fields = self.skipped.map_or(Written::Fields(self.written), Written::Skipped);
        match self.variant {
            Some((index, name)) => Written::Variant(index, name, fields.into()),
            None => fields,
        }
    }
}

macro_rules! fields {
    ($($trait:ident $method:ident $($name:ident)?,)*) => {$(
        impl ser::$trait for Fields {
            type Ok = Written;
            type Error = Failure;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Result<()> {
                self.written.push((None$(.or(Some($name)))?, record(value)));
                Ok(())
            }

            $(fn skip_field(&mut self, $name: Name) -> Result<()> {
                self.skipped = Some($name);
                Ok(())
            })?

            fn end(self) -> Result {
                Ok(self.finish())
            }
        }
    )*};
}

fields! {
    SerializeTuple serialize_element,
    SerializeTupleStruct serialize_field,
    SerializeTupleVariant serialize_field,
    SerializeStruct serialize_field name,
    SerializeStructVariant serialize_field name,
}
