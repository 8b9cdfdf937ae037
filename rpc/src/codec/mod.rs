//! Postcard's format over the engine's buffers.

mod decoder;
mod encoder;
mod varint;

use postcard::Error;
use serde::{Serialize, de::DeserializeOwned};
use verbline_core::{Blob, DecodeError, EncodeError, Writer};

use self::{
    decoder::{Decoder, EMPTY_ELEMENTS, Flaw, STACK, TOO_DEEP, TOO_MANY},
    encoder::{Encoder, SKIPPED, Sink},
};
use crate::field::Fields;

/// Encodes fields, and hands over their long byte strings.
#[inline]
pub(crate) fn encode(
    value: &mut (impl Fields + Serialize),
    to: &mut Writer<'_>,
) -> Result<(), EncodeError> {
    value.detach(0, to);
    append(value, to)
}

#[inline(always)]
pub(crate) fn append(value: &impl Serialize, to: &mut impl Sink) -> Result<(), EncodeError> {
    value.serialize(Encoder(to)).map_err(unencodable)
}

#[inline(always)]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let mut decoder = Decoder::new(bytes);
    let value = T::deserialize(&mut decoder).map_err(undecodable)?;
    if decoder.rest.is_empty() { Ok(value) } else { Err(left_over(decoder.rest.len())) }
}

/// Decodes fields, and puts their blobs back.
#[inline(never)]
pub(crate) fn decode_fields<T: Fields + DeserializeOwned>(
    bytes: &[u8],
    blobs: &mut Vec<Blob>,
) -> Result<T, DecodeError> {
    let mut fields: T = decode(bytes)?;
    blobs.drain(..).try_for_each(|blob| fields.attach(blob.field(), blob))?;
    Ok(fields)
}

#[cold]
fn unencodable(error: Error) -> EncodeError {
    match error {
        Error::SerializeBufferFull => EncodeError::TooLarge,
        error => EncodeError::Invalid(explain(&error)),
    }
}

#[cold]
fn undecodable(Flaw(error): Flaw) -> DecodeError {
    DecodeError(explain(&error))
}

#[cold]
fn left_over(bytes: usize) -> DecodeError {
    DecodeError(format!("{bytes} bytes are left over").into())
}

fn explain(error: &Error) -> Box<str> {
    match *error {
        TOO_DEEP => format!("it is nested too deeply for {} KiB of stack", STACK / 1024).into(),
        TOO_MANY => {
            format!("it claims more elements than it holds, or over {EMPTY_ELEMENTS} empty ones")
                .into()
        }
        SKIPPED => "`skip_serializing_if` left a field out, which the format cannot show".into(),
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

    /// Every kind of value, with numbers of every length.
    type Mixed = (
        (u16, u32, u64, u128, i8, i16, i32, i64, i128),
        (bool, char, f32, String, Option<u8>, Vec<i32>, BTreeMap<u16, Result<(), u64>>),
    );

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn any_value_is_written_as_postcard_does_and_read_back(mut value: Mixed, shift in 0..64_u32) {
            (value.0.1, value.0.2, value.0.7) = (value.0.1 >> (shift / 2), value.0.2 >> shift, value.0.7 >> shift);
            let mut bytes = Vec::new();
            append(&value, &mut bytes).unwrap();
            prop_assert_eq!(&bytes, &postcard::to_stdvec(&value).unwrap());
            prop_assert_eq!(decode::<Mixed>(&bytes).unwrap(), value);
        }

        #[test]
        fn any_number_is_taken_or_refused_as_postcard_does(
            bytes in prop::collection::vec(prop::sample::select(&[0, 1, 3, 4, 15, 16, 0x80, 0x81, 0xff, 0xff, 0xff][..]), 24),
        ) {
            fn agree<T: DeserializeOwned + PartialEq>(bytes: &[u8]) -> bool {
                let mut decoder = Decoder::new(bytes);
                let ours = T::deserialize(&mut decoder).map(|value| (value, decoder.rest));
                ours.map_err(|Flaw(error)| *error) == postcard::take_from_bytes(bytes)
            }
            prop_assert!(agree::<u16>(&bytes) && agree::<i32>(&bytes) && agree::<u64>(&bytes));
        }

        #[test]
        fn any_bytes_decode_as_plain_postcard_does(bytes in prop::collection::vec(0_u8..5, 0..12)) {
            let whole = postcard::take_from_bytes::<Tree>(&bytes).ok().filter(|(_, rest)| rest.is_empty());
            prop_assert_eq!(decode::<Tree>(&bytes).ok(), whole.map(|(tree, _)| tree));
        }
    }
}
