//! Reading the parts of a branch.
//!
//! Serde's methods that take no seed are overridden, because they reveal the type of a part.

use std::any::TypeId;

use serde::de::{Deserialize, DeserializeSeed, IgnoredAny, IntoDeserializer, MapAccess, SeqAccess};

use super::{Reader, Result};
use crate::{
    graph::{Id, Place},
    tracer::{Failure, Stop},
};

pub(super) struct Parts<'a> {
    pub reader: Reader<'a>,
    visitor: TypeId,
    next: usize,
    len: usize,
    /// After this many parts, their types repeat.
    width: usize,
}

impl<'a> Parts<'a> {
    pub(super) fn new<V>(reader: Reader<'a>, len: usize, width: usize) -> Self {
        Self { reader, visitor: typeid::of::<V>(), next: 0, len, width }
    }

    pub(super) fn typed<T: Deserialize<'static>>(&mut self) -> Result<T> {
        let node = self.announce::<T>(0)?;
        self.read(node, |reader| T::deserialize(reader))
    }

    pub(super) fn hidden<T>(&mut self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        let place = self.place(0)?;
        let node = self.reader.tracer.node_within(self.visitor, place);
        self.link(place, node)?;
        self.read(node, read)
    }

    /// Fails if another sample made the type read more.
    pub(super) fn finish(self) -> Result<()> {
        let Reader { tracer, node, value } = self.reader;
        let known = tracer.graph[node].branches[value.branch].parts.len();
        if self.next == known { Ok(()) } else { Err(tracer.varies(node)) }
    }

    fn place(&mut self, ahead: usize) -> Result<Place> {
        let Reader { node, value, .. } = self.reader;
        if self.next + ahead >= self.len {
            return Err(self.reader.tracer.varies(node));
        }
        Ok(Place { node, branch: value.branch, part: (self.next + ahead) % self.width })
    }

    fn announce<T: Deserialize<'static>>(&mut self, ahead: usize) -> Result<Id> {
        let place = self.place(ahead)?;
        let node = self.reader.tracer.node_of::<T>(Some(place));
        self.link(place, node).map(|()| node)
    }

    fn link(&mut self, at: Place, child: Id) -> Result<()> {
        let branch = &mut self.reader.tracer.graph[at.node].branches[at.branch];
        if at.part == branch.parts.len() && !branch.complete {
            branch.parts.push(child);
            branch.complete = branch.parts.len() == self.width;
        }
        match branch.parts.get(at.part) {
            Some(&known) if known == child => Ok(()),
            _ => Err(self.reader.tracer.varies(at.node)),
        }
    }

    fn read<T>(&mut self, node: Id, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        let Reader { tracer, value, .. } = &mut self.reader;
        let part = value.parts.get(self.next).or(tracer.graph[node].smallest.as_ref()).cloned();
        self.next += 1;
        match part {
            Some(part) => tracer.enter(node, &part, read),
            None => Err(tracer.stop(Stop::Blocked(node))),
        }
    }

    fn unless_done<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        (self.next < self.len).then(|| read(self)).transpose()
    }
}

impl SeqAccess<'static> for Parts<'_> {
    type Error = Failure;

    fn next_element_seed<S: DeserializeSeed<'static>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>> {
        self.unless_done(|parts| parts.hidden(|reader| seed.deserialize(reader)))
    }

    fn next_element<T: Deserialize<'static>>(&mut self) -> Result<Option<T>> {
        self.unless_done(Self::typed)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.len - self.next)
    }
}

impl MapAccess<'static> for Parts<'_> {
    type Error = Failure;

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value> {
        self.hidden(|reader| seed.deserialize(reader))
    }

    fn next_key<K: Deserialize<'static>>(&mut self) -> Result<Option<K>> {
        self.next_element()
    }

    fn next_value<V: Deserialize<'static>>(&mut self) -> Result<V> {
        self.typed()
    }

    /// Learns the value's type even if no key can be built.
    fn next_entry<K: Deserialize<'static>, V: Deserialize<'static>>(
        &mut self,
    ) -> Result<Option<(K, V)>> {
        self.unless_done(|parts| {
            parts.announce::<K>(0)?;
            parts.announce::<V>(1)?;
            Ok((parts.typed()?, parts.typed()?))
        })
    }

    fn size_hint(&self) -> Option<usize> {
        Some((self.len - self.next) / 2)
    }
}

/// Offers a struct one field by its number, to learn that field's type without building the others.
pub(super) struct Peek<'a> {
    reader: Reader<'a>,
    field: usize,
    offered: bool,
}

impl<'a> Peek<'a> {
    pub(super) fn new(reader: Reader<'a>, field: usize) -> Self {
        Self { reader, field, offered: false }
    }
}

impl MapAccess<'static> for Peek<'_> {
    type Error = Failure;

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if std::mem::replace(&mut self.offered, true) {
            return Err(Failure::default());
        }
        seed.deserialize((self.field as u64).into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, _: S) -> Result<S::Value> {
        Err(self.reader.tracer.varies(self.reader.node))
    }

    fn next_value<V: Deserialize<'static>>(&mut self) -> Result<V> {
        if typeid::of::<V>() == TypeId::of::<IgnoredAny>() {
            return Err(Failure::default());
        }
        let Reader { tracer, node, value } = &mut self.reader;
        let place = Place { node: *node, branch: value.branch, part: self.field };
        let field = tracer.node_of::<V>(Some(place));
        Err(tracer.stop(Stop::Peeked(field)))
    }
}
