//! Postcard over the engine's buffers.

use std::ptr;

use postcard::{Error, de_flavors, ser_flavors};
use serde::{Serialize, de::DeserializeOwned};
use verbline_core::{Blob, DecodeError, EncodeError, Writer};

use crate::{
    bounded::{self, EMPTY_ELEMENTS, TOO_MANY},
    field::Fields,
};

/// The stack that decoding may take: a quarter of a default thread's, and thousands of levels of a
/// recursive type. Without a bound, a peer could overflow the stack and end the process.
const DECODE_STACK: usize = 512 * 1024;
/// Postcard itself raises this only in framings that are not used here.
const TOO_DEEP: Error = Error::DeserializeBadCrc;

#[inline]
pub(crate) fn encode(
    value: &mut (impl Fields + Serialize),
    to: &mut Writer<'_>,
) -> Result<(), EncodeError> {
    value.detach(0, to);
    let mut serializer = postcard::Serializer { output: Sink(to) };
    value.serialize(&mut serializer).map_err(unencodable)
}

#[inline(always)]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let source = Source { rest: bytes, stack_floor: stack_position().saturating_sub(DECODE_STACK) };
    let mut deserializer = postcard::Deserializer::from_flavor(source);
    let value = bounded::deserialize(&mut deserializer, bytes.len()).map_err(undecodable)?;
    match deserializer.finalize().map_err(undecodable)? {
        0 => Ok(value),
        spare => Err(left_over(spare)),
    }
}

/// Decodes fields, and puts their blobs back.
#[inline(always)]
pub(crate) fn decode_fields<T: Fields + DeserializeOwned>(
    bytes: &[u8],
    blobs: &mut Vec<Blob>,
) -> Result<T, DecodeError> {
    #[inline(never)]
    fn with_blobs<T: Fields + DeserializeOwned>(
        bytes: &[u8],
        blobs: &mut Vec<Blob>,
    ) -> Result<T, DecodeError> {
        let mut fields: T = decode(bytes)?;
        blobs.drain(..).try_for_each(|blob| fields.attach(blob.field(), blob))?;
        Ok(fields)
    }
    if blobs.is_empty() { decode(bytes) } else { with_blobs(bytes, blobs) }
}

#[cold]
pub(crate) fn unencodable(error: Error) -> EncodeError {
    match error {
        Error::SerializeBufferFull => EncodeError::TooLarge,
        error => EncodeError::Invalid(explain(&error)),
    }
}

#[cold]
fn undecodable(error: Error) -> DecodeError {
    DecodeError(explain(&error))
}

#[cold]
fn left_over(bytes: usize) -> DecodeError {
    DecodeError(format!("{bytes} bytes are left over").into())
}

fn explain(error: &Error) -> Box<str> {
    match *error {
        TOO_DEEP => {
            format!("it is nested too deeply for {} KiB of stack", DECODE_STACK / 1024).into()
        }
        TOO_MANY => {
            format!("it claims more elements than it holds, or over {EMPTY_ELEMENTS} empty ones")
                .into()
        }
        Error::WontImplement | Error::SerializeSeqLengthUnknown => {
            "the type needs a self-describing format, as serde's `untagged`, `tag` and `flatten` do"
                .into()
        }
        Error::SerdeSerCustom | Error::SerdeDeCustom => {
            "the type's own serde code refused it".into()
        }
        _ => error.to_string().into(),
    }
}

struct Sink<'a, 'w>(&'a mut Writer<'w>);

impl ser_flavors::Flavor for Sink<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.write(&[byte]).map_err(|_| Error::SerializeBufferFull)
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        // Most lengths and numbers take one byte, which is not worth a call to memcpy.
        match bytes {
            [byte] => self.try_push(*byte),
            _ => self.0.write(bytes).map_err(|_| Error::SerializeBufferFull),
        }
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

struct Source<'de> {
    rest: &'de [u8],
    stack_floor: usize,
}

impl<'de> de_flavors::Flavor<'de> for Source<'de> {
    /// How many bytes were not read.
    type Remainder = usize;
    type Source = &'de [u8];

    /// Every level of nesting reads a tag or a length through here.
    #[inline]
    fn pop(&mut self) -> postcard::Result<u8> {
        if stack_position() < self.stack_floor {
            return Err(TOO_DEEP);
        }
        self.rest.split_off_first().copied().ok_or(Error::DeserializeUnexpectedEnd)
    }

    #[inline]
    fn try_take_n(&mut self, len: usize) -> postcard::Result<&'de [u8]> {
        self.rest.split_off(..len).ok_or(Error::DeserializeUnexpectedEnd)
    }

    #[inline]
    fn finalize(self) -> postcard::Result<usize> {
        Ok(self.rest.len())
    }
}

/// Stacks grow downwards on every target that Linux and Rust share.
#[inline(always)]
fn stack_position() -> usize {
    let marker = std::mem::MaybeUninit::<u8>::uninit();
    ptr::from_ref(&marker).addr()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{prelude::*, test_runner::RngSeed};
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf(String),
        Link(Box<Tree>),
        List(Vec<Tree>),
        Map(BTreeMap<u16, Option<Tree>>),
    }

    #[test]
    fn every_kind_of_deep_nesting_is_refused_and_shallow_nesting_is_not() {
        for level in [&[1][..], &[2, 1], &[3, 1, 0, 1]] {
            let nested = |depth| [level.repeat(depth), vec![0, 0]].concat();
            assert!(decode::<Tree>(&nested(200)).is_ok());
            let DecodeError(why) = decode::<Tree>(&nested(1_000_000)).unwrap_err();
            assert!(why.contains("nested too deeply"), "{why}");
        }
    }

    #[test]
    fn a_longer_value_is_not_mistaken_for_a_shorter() {
        let DecodeError(why) = decode::<u8>(&[1, 2, 3]).unwrap_err();
        assert_eq!(&*why, "2 bytes are left over");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn any_bytes_decode_as_plain_postcard_does(bytes in prop::collection::vec(0_u8..5, 0..12)) {
            let whole = postcard::take_from_bytes::<Tree>(&bytes).ok().filter(|(_, rest)| rest.is_empty());
            prop_assert_eq!(decode::<Tree>(&bytes).ok(), whole.map(|(tree, _)| tree));
        }
    }
}
