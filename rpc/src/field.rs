//! One argument or result.

use std::any::Any;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_bytes::ByteBuf;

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
