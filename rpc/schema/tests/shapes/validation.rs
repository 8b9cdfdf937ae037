//! Types that refuse some of their input.

use std::{
    ffi::{CString, OsString},
    net::{IpAddr, SocketAddr},
    num::{NonZeroI8, NonZeroU64},
    ops::{Bound, Range},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use crate::{assert_refused, text};

/// Encodes as `$inner`, and reads only values that pass `$test`.
macro_rules! validated {
    ($name:ident($inner:ty), $test:expr) => {
        #[derive(Serialize)]
        struct $name($inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let (value, test): (_, fn(&$inner) -> bool) =
                    (Deserialize::deserialize(from)?, $test);
                test(&value).then_some(Self(value)).ok_or(Error::custom("invalid"))
            }
        }
    };
}

#[test]
fn standard_types_need_no_annotation() {
    assert_eq!(text::<(NonZeroU64, NonZeroI8, PathBuf, CString)>(), "(u64, i8, str, [u8])");
    assert_eq!(text::<OsString>(), "Unix([u8]) | Windows(?)");
    assert_eq!(text::<Duration>(), "{secs: u64, nanos: u32}");
    assert_eq!(text::<SystemTime>(), "{secs_since_epoch: u64, nanos_since_epoch: u32}");
    assert_eq!(text::<IpAddr>(), "V4([u8; 4]) | V6([u8; 16])");
    assert_eq!(text::<SocketAddr>(), "V4([u8; 4], u16) | V6([u8; 16], u16)");
    assert_eq!(text::<Range<char>>(), "{start: char, end: char}");
    assert_eq!(text::<Bound<NonZeroI8>>(), "Unbounded | Included(i8) | Excluded(i8)");
}

#[test]
fn ids_dates_and_addresses_find_their_sample() {
    validated!(Uuid(serde_bytes::ByteBuf), |bytes| bytes.len() == 16);
    validated!(Date(String), |text| text.len() == 10 && text.matches('-').count() == 2);
    validated!(Url(String), |text| text.contains("://"));
    validated!(Decimal(String), |text| text.parse::<f64>().is_ok());
    serde! {
        struct Row { id: Uuid, dates: Vec<Date>, link: Option<Url>, price: Price }
        struct Price(Decimal);
    }
    assert_eq!(text::<Row>(), "{id: [u8], dates: [str], link: Option<str>, price: str}");
}

#[test]
fn rules_over_several_values_find_their_sample() {
    validated!(Span(Range<u32>), |span| span.start < span.end);
    validated!(NonEmpty(Vec<Span>), |spans| !spans.is_empty());
    validated!(Hash(Vec<u8>), |bytes| bytes.len() == 32);
    validated!(Present(Option<bool>), |flag| *flag == Some(true));
    assert_eq!(
        text::<(NonEmpty, Hash, Present)>(),
        "([{start: u32, end: u32}], [u8], Option<bool>)"
    );
}

#[test]
fn a_reader_that_panics_has_refused_the_sample() {
    validated!(Divisor(u8), |n| 100 / n > 0);
    validated!(Broken(bool), |_| panic!("out of order"));
    assert_eq!(text::<(Divisor, u8)>(), "(u8, u8)");
    assert_refused::<(u8, Broken)>(&["Broken` at `.1`", "it panicked: out of order"]);
}

#[test]
fn a_writer_that_panics_hides_nothing_else() {
    fn divisor<S: Serializer>(number: &u8, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u8(100 / number)
    }
    fn broken<S: Serializer>(_: &bool, _: S) -> Result<S::Ok, S::Error> {
        panic!("out of order")
    }
    serde! {
        struct Sometimes { #[serde(serialize_with = "divisor")] a: u8 }
        struct Always { #[serde(serialize_with = "broken")] a: bool }
        struct Unread { a: u8, #[serde(skip_deserializing)] b: u8 }
    }
    assert_eq!(text::<Sometimes>(), "{a: u8}");
    assert_refused::<Always>(&["`.a`", "could be written (it panicked: out of order)"]);
    assert_refused::<(Always, Unread)>(&["disagree"]);
}

#[test]
fn a_reader_that_swallows_errors_is_still_traced() {
    fn or_default<'de, D: Deserializer<'de>>(from: D) -> Result<(u8, bool), D::Error> {
        Ok(Deserialize::deserialize(from).unwrap_or_default())
    }
    serde! {
        struct Lenient { #[serde(deserialize_with = "or_default")] pair: (u8, bool) }
    }
    assert_eq!(text::<Lenient>(), "{pair: (u8, bool)}");
}
