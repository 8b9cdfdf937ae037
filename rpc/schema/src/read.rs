//! A deserializer that plays a sample to a type, and notes in the graph what the type asks for.

mod parts;
mod variant;

use serde::de::{Deserializer, Visitor};

use self::parts::{Parts, Peek};
use crate::{
    graph::{Branch, FILLED, Id, Kind, Names, Value},
    leaf::{self, Leaf, NUMBERS},
    tracer::{Failure, Stop, Tracer},
};

type Result<T> = std::result::Result<T, Failure>;

pub(crate) struct Reader<'a> {
    pub tracer: &'a mut Tracer,
    pub node: Id,
    pub value: &'a Value,
}

impl<'a> Reader<'a> {
    /// Notes what the type is, and returns the sample's branch.
    fn learn(&mut self, kind: Kind, branches: usize, name: &'static str) -> Result<usize> {
        let node = &mut self.tracer.graph[self.node];
        match node.kind {
            None => {
                node.kind = Some(kind);
                node.tag = name.contains('@').then_some(name);
                node.branches.resize_with(branches, Branch::default);
            }
            Some(Kind::Enum(known)) if matches!(kind, Kind::Enum(_)) && known.len() == branches => {
            }
            Some(known) if known == kind => {}
            Some(_) => return Err(self.tracer.varies(self.node)),
        }
        Ok(self.value.branch)
    }

    fn leaf(mut self, leaf: Leaf) -> Result<usize> {
        self.learn(Kind::Leaf(leaf), leaf.samples(), "")
    }

    fn self_describing<T>(self, request: &'static str) -> Result<T> {
        Err(self.tracer.stop(Stop::SelfDescribing(self.node, request)))
    }

    /// The elements of a sequence or map, each of `width` parts.
    fn elements<V>(mut self, width: usize) -> Result<Parts<'a>> {
        let filled = self.learn(Kind::Seq, 2, "")? == FILLED;
        let len = if filled { self.value.parts.len().max(width) } else { 0 };
        Ok(Parts::new::<V>(self, len, width))
    }

    fn fields<V: Visitor<'static>>(self, len: usize, names: Names, visitor: V) -> Result<V::Value> {
        let Self { tracer, node, value } = self;
        tracer.graph[node].branches[value.branch].fields = names;
        if let Some(field) = tracer.peek.filter(|_| tracer.is_goal(value)) {
            return visitor.visit_map(Peek::new(Reader { tracer, node, value }, field));
        }
        let mut parts = Parts::new::<V>(Reader { tracer, node, value }, len, len);
        match visitor.visit_seq(&mut parts) {
            Err(failure) if failure.refuses_seq => parts.reader.self_describing("fields by name"),
            result => result.and_then(|read| parts.finish().map(|()| read)),
        }
    }
}

macro_rules! numbers {
    ($($method:ident $visit:ident $number:ident,)*) => {$(
        fn $method<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(NUMBERS[self.leaf(Leaf::Number(stringify!($number)))?] as $number)
        }
    )*};
}

macro_rules! leaves {
    ($($method:ident $visit:ident $leaf:ident,)*) => {$(
        fn $method<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
            leaf::$visit(visitor, self.leaf(Leaf::$leaf)?)
        }
    )*};
}

macro_rules! self_describing {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'static>>(self, _: V) -> Result<V::Value> {
            self.self_describing(concat!("`", stringify!($method), "`"))
        }
    )*};
}

impl Deserializer<'static> for Reader<'_> {
    type Error = Failure;

    numbers! {
        deserialize_u8 visit_u8 u8, deserialize_i8 visit_i8 i8,
        deserialize_u16 visit_u16 u16, deserialize_i16 visit_i16 i16,
        deserialize_u32 visit_u32 u32, deserialize_i32 visit_i32 i32,
        deserialize_u64 visit_u64 u64, deserialize_i64 visit_i64 i64,
        deserialize_u128 visit_u128 u128, deserialize_i128 visit_i128 i128,
        deserialize_f32 visit_f32 f32, deserialize_f64 visit_f64 f64,
    }

    leaves! {
        deserialize_char visit_char Char,
        deserialize_str visit_str Str, deserialize_string visit_str Str,
        deserialize_bytes visit_bytes Bytes, deserialize_byte_buf visit_bytes Bytes,
    }

    self_describing! { deserialize_any deserialize_identifier deserialize_ignored_any }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_bool<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.leaf(Leaf::Bool)? == 1)
    }

    fn deserialize_option<V: Visitor<'static>>(mut self, visitor: V) -> Result<V::Value> {
        match self.learn(Kind::Option, 2, "")? {
            FILLED => Parts::new::<V>(self, 1, 1).hidden(|inner| visitor.visit_some(inner)),
            _ => visitor.visit_none(),
        }
    }

    fn deserialize_seq<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(self.elements::<V>(1)?)
    }

    fn deserialize_map<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(self.elements::<V>(2)?)
    }

    fn deserialize_unit<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_unit_struct("", visitor)
    }

    fn deserialize_unit_struct<V: Visitor<'static>>(
        mut self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        self.learn(Kind::Product, 1, name)?;
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'static>>(
        mut self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        self.learn(Kind::Product, 1, name)?;
        Parts::new::<V>(self, 1, 1).hidden(|inner| visitor.visit_newtype_struct(inner))
    }

    fn deserialize_tuple<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple_struct("", len, visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'static>>(
        mut self,
        name: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.learn(Kind::Product, 1, name)?;
        self.fields(len, &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'static>>(
        mut self,
        name: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.learn(Kind::Product, 1, name)?;
        self.fields(fields.len(), fields, visitor)
    }

    fn deserialize_enum<V: Visitor<'static>>(
        mut self,
        name: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value> {
        let is_new = self.tracer.graph[self.node].kind.is_none();
        self.learn(Kind::Enum(variants), variants.len(), name)?;
        visitor.visit_enum(variant::Variant::new::<V>(self, is_new))
    }
}
