//! Version tags, and the types that need one.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, SeqAccess, Visitor},
};
use verbline_schema::Versioned;

use crate::{assert_distinct, assert_refused, print, text};

serde! {
    /// No sample is one.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    #[serde(try_from = "String")]
    struct Isin(String);
}

impl TryFrom<String> for Isin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.starts_with("XS").then_some(Self(text)).ok_or("not an ISIN")
    }
}

/// Its first byte says how to read the rest.
#[derive(Serialize)]
pub struct ByKind(u8, u32);

impl<'de> Deserialize<'de> for ByKind {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_tuple(2, ByKind(0, 0))
    }
}

impl<'de> Visitor<'de> for ByKind {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a kind and a number")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<Self, A::Error> {
        let number = match parts.next_element::<u8>()? {
            Some(0) => parts.next_element()?,
            _ => parts.next_element::<u16>()?.map(u32::from),
        };
        number.map(|number| Self(0, number)).ok_or(Error::custom("too short"))
    }
}

#[test]
fn a_tag_adds_to_the_derived_shape() {
    serde! {
        struct Plain { price: u32 }
        #[serde(rename = "Order@1")]
        struct First { price: u32 }
        #[serde(rename = "Order@2")]
        struct Bumped { price: u32 }
        #[serde(rename = "Order@1")]
        struct Forgotten { price: u64 }
        #[serde(rename = "Side@3")]
        enum Side { Buy, Sell }
    }
    assert_distinct(&[print::<Plain>(), print::<First>(), print::<Bumped>(), print::<Forgotten>()]);
    assert_eq!(text::<(Bumped, Side)>(), "(Order@2({price: u32}), Side@3(Buy | Sell))");
    assert_eq!(text::<Versioned<Versioned<u8, 0>, { u32::MAX }>>(), "@4294967295(@0(u8))");
}

#[test]
fn the_wrapper_is_not_on_the_wire() {
    let bytes = postcard::to_stdvec(&Versioned::<_, 7>((300_u32, "a"))).unwrap();
    assert_eq!(bytes, postcard::to_stdvec(&(300_u32, "a")).unwrap());
    assert_eq!(postcard::from_bytes(&bytes), Ok(Versioned::<u32, 7>(300)));
}

#[test]
fn a_type_with_no_sample_needs_a_tag_on_or_around_it() {
    serde! {
        struct Bond { coupon: u8, isin: Option<Isin> }
        #[serde(rename = "Bond@1")]
        struct Tagged { isin: Isin, coupon: u8 }
    }
    assert_refused::<Bond>(&["`.isin`", "not an ISIN", "Versioned<_, 1>"]);
    assert_eq!(text::<Versioned<Isin, 1>>(), "@1(str)");
    assert_eq!(text::<Tagged>(), "Bond@1({isin: str, coupon: u8})");
    assert_refused::<(Option<Tagged>, Isin)>(&["Isin` at `.1`"]);
}

#[test]
fn tracing_gets_past_a_tagged_type_with_no_sample() {
    type Id = Versioned<Isin, 1>;
    serde! {
        struct Swap { from: Id, to: Id, legs: Vec<Leg>, last: (u8, Id) }
        enum Leg { Fixed { id: Id, rate: f32 }, Basket(BTreeMap<Id, bool>) }
        struct Behind { id: Id, other: Isin }
        #[serde(untagged)]
        enum Loose { A(u8) }
        struct BeforeLoose { id: Id, loose: Loose }
    }
    assert_eq!(
        text::<Swap>(),
        "{from: @1(str), to: @1(str), legs: [Fixed{id: @1(str), rate: f32} | \
         Basket([(@1(str), bool)])], last: (u8, @1(str))}"
    );
    assert_refused::<Behind>(&["`.other`", "not an ISIN"]);
    assert_refused::<BeforeLoose>(&["`.loose`", "self-describing"]);
    assert_refused::<(Id, u8)>(&["hides those after it"]);
    assert_eq!(text::<Versioned<(Id, u8), 2>>(), "@2((@1(str), ?))");
}

#[test]
fn a_type_whose_layout_depends_on_its_values_needs_a_tag() {
    assert_refused::<ByKind>(&["depends on the values"]);
    assert_eq!(text::<(Versioned<ByKind, 1>, u8)>(), "(@1(?), u8)");
}
