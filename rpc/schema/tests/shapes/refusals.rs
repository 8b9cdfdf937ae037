//! Types that postcard cannot carry, with or without a version tag.

use std::collections::HashMap;

use serde::{Serialize, Serializer, de::DeserializeOwned};
use verbline_schema::{Versioned, shape};

#[track_caller]
fn assert_refused<T: Serialize + DeserializeOwned>(words: &str) {
    crate::assert_refused::<T>(&[words]);
    crate::assert_refused::<Option<Vec<Result<u8, Versioned<T, 1>>>>>(&[words]);
}

#[test]
fn the_error_names_the_type_the_place_the_cause_and_the_fix() {
    serde! {
        struct Order { id: u8, legs: Vec<Leg> }
        enum Leg { Plain, Priced(u8, Price) }
        #[serde(untagged)]
        enum Price { Whole(u64), Text(String) }
    }
    let why = shape::<Order>().unwrap_err().to_string();
    let module = "shapes::refusals::the_error_names_the_type_the_place_the_cause_and_the_fix::";
    assert_eq!(
        why.replace(module, ""),
        "`Order` cannot be sent because of `Price` at `.legs[]::Priced.1`: it asks for \
         `deserialize_any`, as serde's `untagged`, `tag` and `flatten` do, and that needs a \
         self-describing format. Use a plain enum or a nested struct, or send it as a string"
    );
}

#[test]
fn types_that_need_a_self_describing_format() {
    serde! {
        #[serde(tag = "type")]
        enum Internal { A { a: u8 } }
        #[serde(tag = "t", content = "c")]
        enum Adjacent { A(u8) }
        struct Flat { a: u8, #[serde(flatten)] rest: HashMap<String, u8> }
        #[serde(tag = "type")]
        struct Labelled { a: u8 }
    }
    assert_refused::<Internal>("self-describing");
    assert_refused::<Adjacent>("self-describing");
    assert_refused::<Flat>("self-describing");
    assert_refused::<Labelled>("it writes {type, a} and reads {a}");
}

#[test]
fn fields_that_go_one_way() {
    serde! {
        struct Unwritten { a: u8, #[serde(skip_serializing, rename = "b")] _b: u8 }
        struct Unread { a: u8, #[serde(skip_deserializing)] b: u8 }
        struct Crossed { #[serde(skip_serializing)] _a: u8, #[serde(skip_deserializing)] b: u8 }
        struct Tuple(u8, #[serde(skip_deserializing)] u8);
        struct Lone(Unread);
    }
    assert_refused::<Unwritten>("it writes {a} and reads {a, b}");
    assert_refused::<Unread>("it writes {a, b} and reads {a}");
    assert_refused::<Crossed>("it writes `b` where it reads `_a`");
    assert_refused::<Tuple>("it writes 2 fields and reads u8");
    assert_refused::<Lone>("it writes {a, b} and reads {a}");
}

#[test]
fn fields_that_are_sometimes_skipped() {
    macro_rules! skipped_if {
        ($type:ty, $test:expr) => {{
            fn test(value: &$type) -> bool {
                ($test as fn(&$type) -> bool)(value)
            }
            serde! {
                enum Holder { Unit, Full { a: u8, #[serde(skip_serializing_if = "test")] b: $type } }
            }
            assert_refused::<Holder>("`b` is not always written");
        }};
    }
    serde! { enum Level { Low, Usual, High } }
    skipped_if!(Option<u8>, Option::is_none);
    skipped_if!(Option<u8>, Option::is_some);
    skipped_if!(Vec<u8>, Vec::is_empty);
    skipped_if!(String, String::is_empty);
    skipped_if!(u32, |&n| n == 0);
    skipped_if!(u32, |&n| n == 1);
    skipped_if!(bool, |&flag| flag);
    skipped_if!(Level, |level| matches!(level, Level::High));
}

#[test]
fn variants_that_go_one_way_or_shift_the_others() {
    serde! {
        enum Shifted { A, #[serde(skip)] _B, C, D }
        enum Aliased { #[serde(alias = "X", alias = "Y")] A, #[serde(skip)] _B, C }
        enum Unread { #[serde(skip_deserializing)] _A, B }
        enum Unwritten { A, #[serde(skip_serializing)] B }
    }
    assert_refused::<Shifted>("`C` is written as variant 2 but not read as it");
    assert_refused::<Aliased>("`C` is written as variant 2");
    assert_refused::<Unread>("`B` is written as variant 1");
    assert_refused::<Unwritten>("Unwritten::B cannot be serialized");
}

#[test]
fn writers_that_disagree_with_their_readers() {
    fn as_text<S: Serializer>(number: &u32, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(number)
    }
    fn widened<S: Serializer>(rows: &[Vec<u8>], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(rows.iter().map(|row| Vec::from_iter(row.iter().map(|&n| u64::from(n)))))
    }
    fn filtered<S: Serializer>(numbers: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(numbers.iter().filter(|&&n| n != 7))
    }
    serde! {
        struct Text { plain: u32, #[serde(serialize_with = "as_text")] id: u32 }
        struct Rows { #[serde(serialize_with = "widened")] rows: Vec<Vec<u8>> }
        struct Lazy { #[serde(serialize_with = "filtered")] numbers: Vec<u8> }
        struct Agreeing { #[serde(serialize_with = "serde_bytes::serialize")] data: Vec<u8> }
    }
    crate::assert_refused::<Text>(&["`.id`", "it writes str and reads u32"]);
    assert_refused::<Rows>("it writes u64 and reads u8");
    assert_refused::<Lazy>("without its length");
    assert_eq!(crate::text::<Agreeing>(), "{data: [u8]}");
}

#[test]
fn an_enum_whose_indices_miss_its_names_is_not_taken_for_an_empty_one() {
    use serde::de::{self, EnumAccess, VariantAccess};

    #[derive(Serialize)]
    struct Sparse<const NAMES: usize>;

    impl<'de, const NAMES: usize> de::Deserialize<'de> for Sparse<NAMES> {
        fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_enum("Sparse", &["Ten"][..NAMES], Self)
        }
    }

    impl<'de, const NAMES: usize> de::Visitor<'de> for Sparse<NAMES> {
        type Value = Self;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("variant 10")
        }

        fn visit_enum<A: EnumAccess<'de>>(self, data: A) -> Result<Self, A::Error> {
            match data.variant::<u32>()? {
                (10, variant) => variant.unit_variant().map(|()| self),
                _ => Err(de::Error::custom("not 10")),
            }
        }
    }

    assert!(shape::<(Sparse<0>, u32)>().is_err() && shape::<(Sparse<1>, u32)>().is_err());
}
