//! What must hold of any bytes that are decoded. The fuzz target `decoder` runs this too.

use std::{
    collections::{BTreeMap, HashMap},
    hint::black_box,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use verbline_core::{DecodeError, Exchange};
use verbline_rpc::generated::{Message, Plain};

/// Serde may reserve room for an element for each byte, and for the empty ones that are allowed.
/// A hash table takes up to 16/7 of what it holds.
const HEAP_PER_ELEMENT: usize = 3 * size_of::<(u8, Value)>();
const EMPTY_ELEMENTS: usize = 1 << 16;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Unit;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Named(String);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Pair(i8, u16);

/// Every shape that serde has.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Value {
    Nothing,
    List(Vec<Value>),
    Table(HashMap<u8, Value>),
    Maybe(Option<Box<Value>>),
    Empties(Vec<Unit>, BTreeMap<(), ()>),
    Fields { name: Named, pair: Pair, flag: bool },
    Wide(Box<(i128, u64, char, [i32; 2])>),
    Time(Duration),
    Bytes(serde_bytes::ByteBuf),
}

pub fn decode<T: Message>(bytes: &[u8]) -> Result<T, DecodeError> {
    Plain::<(), T>::decode(bytes).map(|reply| reply.expect("a decoded reply is no failure"))
}

/// Returns whether the bytes were a value.
pub fn check(bytes: &[u8]) -> bool {
    let mut decoded = None;
    let heap = allocation_counter::measure(|| decoded = black_box(decode::<Value>(bytes)).ok());
    // A tree of boxes or a B-tree's first node takes more than its one element.
    let most = (4 * bytes.len() + EMPTY_ELEMENTS) * HEAP_PER_ELEMENT;
    assert!(heap.bytes_max < most as u64, "{} bytes took {}", bytes.len(), heap.bytes_max);
    let Some(decoded) = decoded else { return false };
    assert_eq!(postcard::take_from_bytes::<Value>(bytes).ok(), Some((decoded, &[][..])));
    true
}
