//! The arguments and results of calls, one field at a time.

use std::{any::Any, mem};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use verbline_core::{Blob, DecodeError, Writer};

use crate::codec::decode;

/// What can be an argument or a result.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent in a call",
    note = "derive `serde::Serialize` and `serde::Deserialize`, and use owned types"
)]
pub trait Message: Serialize + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + 'static> Message for T {}

/// Encodes as `T` does. Serde would visit each byte of a `Vec<u8>`; this copies them at once,
/// which in postcard gives the same bytes. The type checks compile to nothing.
pub struct Field<T>(pub T);

impl<T: Message> Serialize for Field<T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (&self.0 as &dyn Any).downcast_ref::<Vec<u8>>() {
            Some(bytes) => serializer.serialize_bytes(bytes),
            None => self.0.serialize(serializer),
        }
    }
}

impl<'de, T: Message> Deserialize<'de> for Field<T> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut value = None::<T>;
        match (&mut value as &mut dyn Any).downcast_mut::<Option<Vec<u8>>>() {
            Some(bytes) => *bytes = Some(ByteBuf::deserialize(deserializer)?.into_vec()),
            None => return T::deserialize(deserializer).map(Field),
        }
        Ok(Field(value.expect("set just above")))
    }
}

/// Numbered fields whose long byte strings travel as blobs, with an empty one encoded in their
/// place. Arguments are nested pairs.
pub trait Fields {
    /// Hands the long byte strings to `message`. The first field has the number `first`.
    fn detach(&mut self, first: u32, message: &mut Writer<'_>);

    /// Puts `blob` back, in the field that is `skipped` after the first.
    fn attach(&mut self, skipped: u32, blob: Blob) -> Result<(), DecodeError>;
}

impl<T: Message> Fields for Field<T> {
    #[inline(always)]
    fn detach(&mut self, field: u32, message: &mut Writer<'_>) {
        let is_worth_it = |len: usize| len >= Blob::SHORTEST && (field as usize) < Blob::MOST;
        if let Some(bytes) = self.as_a::<Vec<u8>>().filter(|bytes| is_worth_it(bytes.len())) {
            message.attach(field, mem::take(bytes).into());
        } else if let Some(bytes) = self.as_a::<Bytes>().filter(|bytes| is_worth_it(bytes.len())) {
            message.attach(field, mem::take(bytes));
        }
    }

    fn attach(&mut self, skipped: u32, blob: Blob) -> Result<(), DecodeError> {
        if skipped > 0 {
            return Err(misplaced());
        } else if let Some(bytes) = self.as_a::<Vec<u8>>() {
            *bytes = blob.into_vec();
        } else if let Some(bytes) = self.as_a::<Bytes>() {
            *bytes = blob.into_bytes();
        } else {
            // Another type of the same shape, whose encoding ends with the empty string's length.
            let mut encoded = postcard::to_stdvec(self).map_err(|_| misplaced())?;
            encoded.pop_if(|length| *length == 0).ok_or_else(misplaced)?;
            let encoded = postcard::to_io(serde_bytes::Bytes::new(&blob), encoded);
            *self = decode(&encoded.map_err(|_| misplaced())?)?;
        }
        Ok(())
    }
}

impl<T: Message> Field<T> {
    /// The value, if it is a `B` or `Some` of one.
    #[inline(always)]
    fn as_a<B: 'static>(&mut self) -> Option<&mut B> {
        let value = &mut self.0 as &mut dyn Any;
        if value.is::<B>() {
            value.downcast_mut()
        } else {
            value.downcast_mut::<Option<B>>()?.as_mut()
        }
    }
}

impl Fields for () {
    #[inline(always)]
    fn detach(&mut self, _: u32, _: &mut Writer<'_>) {}

    fn attach(&mut self, _: u32, _: Blob) -> Result<(), DecodeError> {
        Err(misplaced())
    }
}

impl<T: Message, Rest: Fields> Fields for (Field<T>, Rest) {
    #[inline(always)]
    fn detach(&mut self, first: u32, message: &mut Writer<'_>) {
        self.0.detach(first, message);
        self.1.detach(first + 1, message);
    }

    fn attach(&mut self, skipped: u32, blob: Blob) -> Result<(), DecodeError> {
        match skipped.checked_sub(1) {
            None => self.0.attach(0, blob),
            Some(skipped) => self.1.attach(skipped, blob),
        }
    }
}

impl<T: Message, E> Fields for Result<Field<T>, E> {
    #[inline(always)]
    fn detach(&mut self, first: u32, message: &mut Writer<'_>) {
        if let Ok(value) = self {
            value.detach(first, message);
        }
    }

    fn attach(&mut self, skipped: u32, blob: Blob) -> Result<(), DecodeError> {
        self.as_mut().map_err(|_| misplaced())?.attach(skipped, blob)
    }
}

fn misplaced() -> DecodeError {
    DecodeError("a long byte string has no field to go in".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_copied_at_once_are_encoded_as_serde_would() {
        let bytes: Vec<u8> = (0..=255).collect();
        let encoded = postcard::to_stdvec(&Field(bytes.clone())).unwrap();
        assert_eq!(encoded, postcard::to_stdvec(&bytes).unwrap());
        assert_eq!(postcard::from_bytes::<Field<Vec<u8>>>(&encoded).unwrap().0, bytes);
    }
}
