//! Seeded inputs for each of core's parsers. The targets in `fuzz/` run the same checks.
//!
//! No input may cause a panic or a hang, take unbounded memory, or harm an honest peer.

mod at_client;
mod at_server;
mod dice;
mod extras;
mod handshake;
mod key_file;
mod network;
mod rogue;
mod service;
mod world;

use std::ops::Range;

/// The last seed that a failed test prints is the one that failed it.
fn inputs(seeds: Range<u64>, len: usize) -> impl Iterator<Item = Vec<u8>> {
    seeds.map(move |seed| {
        println!("seed {seed}");
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    })
}

/// Shows that the inputs get as far as each check.
fn assert_provoked(goodbyes: &rogue::Goodbyes, own_violations: &[&str]) {
    let common = [
        "a packet has no header",
        "a packet is of an unknown kind",
        "a packet is out of sequence",
        "it acknowledged a packet that was never sent",
        "a frame has no header",
        "a frame has an unknown kind or flag",
        "a frame overruns its packet",
        "a large message's list of parts is malformed",
        "a large message began inside another",
        "a large message is outside the agreed sizes",
        "a piece belongs to no message",
        "a piece overruns its message",
        "a small message shares a packet with a large one",
        "a note on memory is malformed",
        "it reached outside a grant or its rights",
        "it sent bytes that were not asked for",
        "it answered a request that was not made",
        "it cut a read short",
        "it did not lend the bytes that its message names",
    ];
    let is_missing =
        |violation: &&&str| !goodbyes.iter().any(|reason| reason.ends_with(**violation));
    let missing: Vec<_> = common.iter().chain(own_violations).filter(is_missing).collect();
    assert!(missing.is_empty(), "never provoked: {missing:#?}");
}

#[test]
fn a_server_outlasts_any_client() {
    let goodbyes = inputs(0..400, 3000).flat_map(|bytes| at_server::check(&bytes)).collect();
    let own_violations = [
        "a request is outside the agreed sizes",
        "a client sent a frame that is not for a server",
        "it sent more requests than the window allows",
        "a stream's credit has no amount",
        "a stream went beyond its credit or its end",
    ];
    assert_provoked(&goodbyes, &own_violations);
}

#[test]
fn a_client_outlasts_any_server() {
    let goodbyes = inputs(0..400, 3000).flat_map(|bytes| at_client::check(&bytes)).collect();
    let own_violations = [
        "it answered a call that was not made",
        "a server sent a frame that is not for a client",
        "a failure has no code",
        "a failure has an unknown code",
    ];
    assert_provoked(&goodbyes, &own_violations);
}

#[test]
fn a_damaged_handshake_harms_nobody_else_and_never_passes_for_a_keyed_one() {
    let admitted = inputs(0..300, 100).filter(|bytes| handshake::check(bytes)).count();
    assert!((20..200).contains(&admitted), "{admitted} were admitted");
}

#[test]
fn a_damaged_key_file_is_read_exactly_or_refused_without_being_quoted() {
    let loads = |bytes: &Vec<u8>| {
        let mut file = format!("\u{feff} {}\r\n", hex::encode(&bytes[..32])).into_bytes();
        dice::Dice::new(&bytes[32..]).damage(&mut file);
        key_file::check(&file)
    };
    let loaded = inputs(0..1000, 64).filter(loads).count();
    assert!((20..500).contains(&loaded), "{loaded} were loaded");
}
