//! Large types. Their cost is counted in values read, not timed.

use std::{cell::Cell, fmt};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeOwned, SeqAccess, Visitor},
    ser::SerializeTuple,
};
use verbline_schema::shape;

use crate::{assert_refused, print, text};

thread_local!(static READS: Cell<usize> = const { Cell::new(0) });

#[derive(Serialize)]
struct Counted(bool);

impl<'de> Deserialize<'de> for Counted {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        READS.set(READS.get() + 1);
        bool::deserialize(from).map(Self)
    }
}

fn reads<T: Serialize + DeserializeOwned>() -> usize {
    READS.set(0);
    shape::<T>().unwrap();
    READS.get()
}

/// Encodes as `[T; N]` would, as in the crates for large arrays.
struct Array<T, const N: usize>(Vec<T>);

impl<T: Serialize, const N: usize> Serialize for Array<T, N> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut tuple = to.serialize_tuple(N)?;
        self.0.iter().try_for_each(|element| tuple.serialize_element(element))?;
        tuple.end()
    }
}

impl<'de, T: Deserialize<'de>, const N: usize> Deserialize<'de> for Array<T, N> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_tuple(N, Self(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>, const N: usize> Visitor<'de> for Array<T, N> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<Self, A::Error> {
        while let Some(element) = elements.next_element()? {
            self.0.push(element);
        }
        Ok(self)
    }
}

#[test]
fn a_large_array_is_read_a_few_times() {
    assert_eq!(text::<Array<u8, 10_000>>(), "[u8; 10000]");
    assert!(reads::<Array<Counted, 10_000>>() < 10 * 10_000);
}

#[test]
fn a_wide_enum_costs_a_few_reads_for_each_variant() {
    macro_rules! wide {
        ($($variant:ident)*) => { serde! { enum Wide<T> { $($variant(T)),* } } };
    }
    wide!(A B C D E F G H I J K L M N O P Q R S T U V W X Y Z);
    // 17,576 ways down, through 78 variants.
    assert!(reads::<Wide<Wide<Wide<Counted>>>>() < 78 * 30);
}

#[test]
fn repeated_nesting_is_not_unfolded() {
    serde! {
        struct Fork<T> { left: Vec<T>, right: Option<Box<T>> }
    }
    type Four<T> = Fork<Fork<Fork<Fork<T>>>>;
    type Deep<T> = Four<Four<Four<Four<Four<T>>>>>;
    // A million ways down.
    assert!(reads::<Deep<Counted>>() < 5000);

    let (shown, print) = (text::<Deep<Counted>>(), print::<Deep<Counted>>());
    assert!(shown.len() < 1100 && shown.ends_with(&format!("... ({print:016x})")), "{shown}");
}

#[test]
fn a_type_whose_smallest_value_is_huge_is_refused() {
    assert_refused::<Array<Array<Array<(), 1000>, 1000>, 1000>>(&["over 2097152 values"]);
}
