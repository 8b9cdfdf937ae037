//! Encrypted links, with the test as the network between their ends.

use std::io::{Read, Write};

use verbline_core::transport::{Doorbell, FaultKind, LinkKeys};
use verbline_seam_test::{
    Idle::Sleep,
    cases::{exchange, linked},
};

use crate::{bare_link, frame, node};

const DIALLER: LinkKeys = LinkKeys { send: [1; 32], receive: [2; 32] };
const LISTENER: LinkKeys = LinkKeys { send: [2; 32], receive: [1; 32] };
const PACKETS: [&[u8]; 3] = [b"secret one", b"secret two", b"secret 333"];
const FRAME: usize = 4 + PACKETS[0].len() + 16;

/// The frames of `PACKETS`, which follow one that was committed before the keys came.
fn recorded() -> [Vec<u8>; 3] {
    let mut sender = node();
    let (mut tap, link) = bare_link(&mut sender);
    assert!(sender.engine.send(link, b"plain", Doorbell::Later));
    sender.engine.lane.encrypt(link, &DIALLER);
    assert!(PACKETS.iter().all(|packet| sender.engine.send(link, packet, Doorbell::Now)));
    let mut read = |len| {
        let mut bytes = vec![0; len];
        tap.read_exact(&mut bytes).unwrap();
        bytes
    };
    assert_eq!(read(4 + 5), frame(b"plain"));
    [FRAME; 3].map(read)
}

/// How many packets of `stream` a link with `keys` delivers, and how it ends.
fn play(stream: &[&[u8]], keys: &LinkKeys) -> (usize, FaultKind) {
    let mut receiver = node();
    let (mut tap, link) = bare_link(&mut receiver);
    receiver.engine.lane.encrypt(link, keys);
    tap.write_all(&stream.concat()).unwrap();
    drop(tap);
    let (fault, packets) = (receiver.await_closed(link), &receiver.link(link).packets);
    assert_eq!(packets[..], PACKETS[..packets.len()]);
    (packets.len(), fault.kind)
}

#[test]
fn encrypted_packets_of_every_size_cross_both_ways() {
    let (mut client, mut server, links) = linked(node, 1);
    client.engine.lane.encrypt(links[0].0, &DIALLER);
    server.engine.lane.encrypt(links[0].1, &LISTENER);
    exchange(Sleep, [&mut client, &mut server], &links, 100);
}

#[test]
fn the_stream_hides_its_packets_and_opens_only_as_it_was_sent() {
    let [a, b, c] = &recorded();
    assert!(![&a[..], b, c].concat().windows(6).any(|bytes| bytes == b"secret"));
    assert_eq!(play(&[a, b, c], &LISTENER), (3, FaultKind::Lost));
    assert_eq!(play(&[a, b, c], &DIALLER), (0, FaultKind::Garbage), "reflected");
    for (change, rest) in [
        ("replayed", [&a[..], b]),
        ("reordered", [c, b]),
        ("dropped", [c, &[]]),
        ("truncated", [&b[..FRAME - 1], c]),
        ("in plain", [&frame(PACKETS[1]), c]),
    ] {
        assert_eq!(play(&[a, rest[0], rest[1]], &LISTENER), (1, FaultKind::Garbage), "{change}");
    }
    // A peer that dies in the middle of a write looks the same.
    assert_eq!(play(&[a, &b[..FRAME - 1]], &LISTENER), (1, FaultKind::Lost));
}

#[test]
fn a_change_to_any_byte_ends_the_link() {
    let [a, b, _] = &recorded();
    for index in 0..FRAME {
        let mut changed = b.clone();
        changed[index] ^= 1;
        // The zeroes complete a frame whose length has grown.
        assert_eq!(play(&[a, &changed, &[0; 256]], &LISTENER), (1, FaultKind::Garbage), "{index}");
    }
}
