//! Reading an enum.

use std::{marker::PhantomData, mem::discriminant};

use serde::de::{
    Deserialize, DeserializeSeed, EnumAccess, IntoDeserializer, VariantAccess, Visitor,
};

use super::{Parts, Reader, Result};
use crate::{graph::Names, tracer::Failure};

pub(super) struct Variant<'a> {
    /// Set up for a newtype variant.
    parts: Parts<'a>,
    is_new: bool,
}

impl<'a> Variant<'a> {
    pub(super) fn new<V>(reader: Reader<'a>, is_new: bool) -> Self {
        Self { parts: Parts::new::<V>(reader, 1, 1), is_new }
    }

    fn choose<S: DeserializeSeed<'static>>(self, seed: S) -> Result<(S::Value, Self)> {
        let Reader { tracer, node, value } = &self.parts.reader;
        if value.branch >= tracer.graph[*node].branches.len() {
            return Err(Failure::default());
        }
        Ok((seed.deserialize((value.branch as u32).into_deserializer())?, self))
    }
}

/// How many variants the identifier `I` tells apart. Serde's list of names includes aliases.
fn count_variants<I: Deserialize<'static>>(names: usize) -> usize {
    let identify = |index: u32| {
        let identified: Result<I> = I::deserialize(index.into_deserializer());
        identified.ok().map(|variant| discriminant(&variant))
    };
    let mut variants = (0..names as u32).map(identify);
    match identify(u32::MAX) {
        None => variants.rposition(|variant| variant.is_some()).map_or(0, |last| last + 1),
        // `#[serde(other)]` marks the last variant. If the first matches, `I` is a plain number.
        other => match variants.position(|variant| variant == other) {
            None | Some(0) => names,
            Some(last) => last + 1,
        },
    }
}

impl EnumAccess<'static> for Variant<'_> {
    type Error = Failure;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'static>>(mut self, seed: S) -> Result<(S::Value, Self)> {
        let Reader { tracer, node, .. } = &mut self.parts.reader;
        // Only a derived reader shows that an enum without names has no values.
        tracer.graph[*node].varies |= tracer.graph[*node].branches.is_empty();
        self.choose(seed)
    }

    fn variant<I: Deserialize<'static>>(mut self) -> Result<(I, Self)> {
        if self.is_new {
            let Reader { tracer, node, .. } = &mut self.parts.reader;
            let node = &mut tracer.graph[*node];
            let (names, variants) = (node.branches.len(), count_variants::<I>(node.branches.len()));
            node.branches.truncate(variants);
            // Its indices are not the positions of its names, so it only seems to have no values.
            node.varies |= variants == 0 && (names > 0 || count_variants::<I>(256) > 0);
        }
        self.choose(PhantomData)
    }
}

impl VariantAccess<'static> for Variant<'_> {
    type Error = Failure;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(mut self, seed: S) -> Result<S::Value> {
        self.parts.hidden(|reader| seed.deserialize(reader))
    }

    fn newtype_variant<T: Deserialize<'static>>(mut self) -> Result<T> {
        self.parts.typed()
    }

    fn tuple_variant<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.parts.reader.fields(len, &[], visitor)
    }

    fn struct_variant<V: Visitor<'static>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        self.parts.reader.fields(fields.len(), fields, visitor)
    }
}
