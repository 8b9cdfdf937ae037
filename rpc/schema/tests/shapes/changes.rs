//! What counts as a change.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use verbline_schema::Versioned;

use crate::{assert_distinct, print, text};

serde! {
    struct Order { symbol: String, sizes: Vec<u32>, side: Side }
    enum Side { Buy, Sell }
    enum Tree { Node(Box<Tree>, Box<Tree>), Named { children: Vec<Tree> }, Leaf(u8) }
    enum Never {}
}

/// Nodes that were built long ago compare these numbers.
#[test]
fn fingerprints_are_pinned() {
    type Leaves =
        (bool, char, String, f32, f64, (u8, u16, u32, u64, u128), (i8, i16, i32, i64, i128));
    let prints = [
        print::<()>(),
        print::<Leaves>(),
        print::<Order>(),
        print::<Tree>(),
        print::<HashMap<String, Option<Vec<u8>>>>(),
        print::<Result<Versioned<u8, 12>, Never>>(),
        print::<Versioned<crate::tags::ByKind, 1>>(),
    ];
    let pinned = [
        "49ab347a77de9d46",
        "2ca49307167bde2e",
        "2c57a47cc0645c84",
        "a0ab9767fde4a33f",
        "a0b27121edb1fecc",
        "982e24f73d3e5d01",
        "6a89e98f44749fa4",
    ];
    assert_eq!(prints.map(|print| format!("{print:016x}")), pinned);
}

#[test]
fn shapes_read_like_types() {
    assert_eq!(text::<Order>(), "{symbol: str, sizes: [u32], side: Buy | Sell}");
    assert_eq!(text::<Tree>(), "#1=Node(#1, #1) | Named{children: [#1]} | Leaf(u8)");
    assert_eq!(text::<HashMap<char, [i8; 32]>>(), "[(char, [i8; 32])]");
    assert_eq!(text::<Result<(), Option<bool>>>(), "Ok | Err(Option<bool>)");
}

#[test]
fn different_encodings_names_and_orders_differ() {
    serde! {
        struct Ab { a: u32, b: u32 }
        struct Ba { b: u32, a: u32 }
        struct A { a: u32 }
        struct Wider { a: u32, b: u64 }
        #[serde(rename_all = "UPPERCASE")]
        struct Upper { a: u32, b: u32 }
        enum Reversed { Sell, Buy }
        enum Longer { Buy, Sell, Hold }
        enum Loaded { Buy, Sell(u8) }
        enum Deeper { Node(Box<Deeper>, Box<Tree>), Named { children: Vec<Tree> }, Leaf(u16) }
    }
    macro_rules! prints {
        ($($type:ty),*) => { [$(print::<$type>()),*] };
    }
    assert_distinct(&prints! {
        Ab, Ba, A, Wider, Upper, Side, Reversed, Longer, Loaded, Tree, Deeper, Never, (), bool,
        u8, i8, u32, i32, f32, char, String, Vec<u8>, Vec<u32>, Vec<Vec<u8>>, Option<u8>,
        Option<Option<u8>>, [u8; 2], [u8; 3], (u32, u32), (u8, u32), (u32, u8), HashMap<u8, u32>,
        HashMap<u32, u8>, Result<u8, u32>, Result<u32, u8>
    });
}

#[test]
fn type_names_wrappers_and_containers_do_not_count() {
    serde! {
        struct Trade { symbol: Arc<str>, sizes: VecDeque<Size>, side: Box<Direction> }
        struct Size(u32);
        #[serde(transparent)]
        struct Direction { inner: Side }
    }
    assert_eq!(print::<Trade>(), print::<Order>());
    assert_eq!(print::<Box<Tree>>(), print::<Tree>());
    assert_eq!(print::<BTreeSet<u8>>(), print::<Vec<u8>>());
    assert_eq!(print::<bytes::Bytes>(), print::<Vec<u8>>());
    assert_eq!(print::<serde_bytes::ByteBuf>(), print::<Vec<u8>>());
    assert_eq!(print::<BTreeMap<u8, Side>>(), print::<HashMap<u8, Side>>());
    assert_eq!(print::<BTreeMap<u8, Side>>(), print::<Vec<(u8, Side)>>());
}

#[test]
fn what_is_skipped_both_ways_is_not_in_the_shape() {
    serde! {
        struct Cached { a: u32, #[serde(skip)] _cache: u32, c: u8 }
        struct Pair(u8, #[serde(skip)] (), bool);
        enum Last { Buy, Sell, #[serde(skip)] _Local }
    }
    assert_eq!(text::<Cached>(), "{a: u32, c: u8}");
    assert_eq!(text::<Pair>(), "(u8, bool)");
    assert_eq!(print::<Last>(), print::<Side>());
}

#[test]
fn aliases_and_defaults_do_not_count() {
    serde! {
        #[serde(deny_unknown_fields)]
        struct Lenient {
            #[serde(alias = "a", alias = "z")] symbol: String,
            #[serde(default, rename = "sizes")] lots: Vec<u32>,
            #[serde(alias = "b")] side: Aliased,
        }
        enum Aliased { #[serde(alias = "Bid", alias = "Long")] Buy, #[serde(alias = "Ask")] Sell }
        enum Open { #[serde(alias = "Bid")] Buy, #[serde(other)] Sell }
        #[serde(rename_all(serialize = "camelCase"))]
        struct ForJson { last_price: u8 }
    }
    assert_eq!(print::<Lenient>(), print::<Order>());
    assert_eq!(print::<Open>(), print::<Side>());
    assert_eq!(text::<ForJson>(), "{last_price: u8}");
}

#[test]
fn types_that_share_a_name_are_told_apart() {
    serde! {
        struct Boxed<T> { item: T }
    }
    assert_eq!(text::<(Boxed<u8>, Boxed<Boxed<bool>>)>(), "({item: u8}, {item: {item: bool}})");

    type First = Local;
    serde! { struct Local(u8); }
    {
        serde! { struct Local(First, bool); }
        assert_eq!(text::<Local>(), "(u8, bool)");
    }
}

#[test]
fn recursion_of_every_kind_ends() {
    serde! {
        struct List(Option<Box<List>>);
        #[serde(transparent)]
        struct Rose(Vec<Rose>);
        struct Folder { entries: BTreeMap<String, Entry>, mode: u16 }
        enum Entry { Folder(Folder), File(u64) }
        struct Even(Option<Box<Odd>>);
        struct Odd(Option<Box<Even>>);
    }
    assert_eq!(text::<List>(), "#1=Option<#1>");
    assert_eq!(text::<Rose>(), "#1=[#1]");
    assert_eq!(text::<Folder>(), "#1={entries: [(str, Folder(#1) | File(u64))], mode: u16}");
    assert_eq!(print::<Even>(), print::<List>());
}

#[test]
fn types_without_values_have_a_shape() {
    serde! {
        struct Endless(Box<Endless>);
        struct Holds { a: u8, never: Never, b: u8 }
    }
    assert_eq!(text::<Never>(), "!");
    assert_eq!(text::<Endless>(), "!");
    assert_eq!(text::<(Option<Holds>, Vec<(Never, u8)>, u8)>(), "(Option<!>, [!], u8)");
    assert_eq!(text::<(Result<Never, u8>, bool)>(), "(Ok(!) | Err(u8), bool)");
}
