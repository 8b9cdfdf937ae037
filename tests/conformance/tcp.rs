//! What can be seen of a TCP link and done to it, from the path or from our port.

use std::{
    io::{ErrorKind::WouldBlock, Read, Write},
    net::TcpStream,
};

use verbline::{Builder, ClusterKey, ErrorKind};

use crate::support::{
    PATIENCE, expect_error, logs,
    probe::ProbeClient,
    relay::Relay,
    rig::{Rig, Side},
    until,
    witness::WitnessClient,
};

const MARKER: &[u8] = b"buy 500 at the close";

pub async fn either_end_can_require_encryption(rig: &Rig) {
    let key = ClusterKey::generate().unwrap();
    for (keyed, by_server, by_client) in
        [(false, false, false), (true, false, false), (true, true, false), (true, false, true)]
    {
        let tune = |required| {
            let key = key.clone();
            move |node: Builder| {
                if keyed { node.key(key).require_encryption(required) } else { node }
            }
        };
        let server = rig.server(tune(by_server)).await;
        let relay = Relay::start("127.0.0.1", &server.address);
        let connection = rig.dial(&relay.address, tune(by_client)).await.unwrap();
        for message in [MARKER.to_vec(), MARKER.repeat(10_000)] {
            let echoed = ProbeClient::new(connection.clone()).echo(message.clone()).await;
            assert!(echoed.unwrap() == message);
        }
        let encrypted = by_server || by_client;
        assert_eq!(relay.saw(MARKER), [!encrypted; 2]);
        assert_eq!(connection.is_encrypted(), encrypted);
        assert_eq!(WitnessClient::new(connection).look().await.unwrap().encrypted, encrypted);
    }
    let keyless = rig.builder(Side::Client).require_encryption(true);
    expect_error(keyless.start().await, ErrorKind::Config, "needs a key");
}

pub async fn a_flipped_bit_ends_an_encrypted_link(rig: &Rig) {
    logs::capture();
    let key = ClusterKey::generate().unwrap();
    let server = rig.server(|node| node.key(key.clone()).require_encryption(true)).await;
    let relay = Relay::start("127.0.0.1", &server.address);
    let client = rig.connect(&relay.address, |node| node.key(key.clone())).await.unwrap();
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 1);
    relay.flip_a_bit();
    client.record(2, Vec::new()).await.unwrap_err();
    logs::until_logged(&["WARN", "failed authentication"]).await;
    until("the session has ended", || server.node.stats().clients == 0).await;
    let direct = rig.connect(&server.address, |node| node.key(key)).await.unwrap();
    assert_eq!(direct.record(2, Vec::new()).await.unwrap(), 1);
}

/// Says `opening`, and returns what the server says until it closes the connection.
async fn last_words(address: &str, opening: Vec<u8>) -> String {
    let mut stream = TcpStream::connect(address.trim_start_matches("tcp://")).unwrap();
    let listen = move || {
        let mut words = Vec::new();
        stream.set_read_timeout(Some(PATIENCE / 4)).unwrap();
        stream.write_all(&opening).unwrap();
        let end = stream.read_to_end(&mut words);
        assert!(!end.is_err_and(|cause| cause.kind() == WouldBlock), "{opening:?} was left open");
        String::from_utf8_lossy(&words).into_owned()
    };
    tokio::task::spawn_blocking(listen).await.unwrap()
}

pub async fn bad_input_on_our_port_is_refused_at_once(rig: &Rig) {
    // No refusal can then come from running out of time.
    let server = rig.server(|node| node.connect_timeout(PATIENCE)).await;
    let client = rig.connect(&server.address, |node| node).await.unwrap();
    let after_hello = |len: u32, packet: &[u8]| {
        [b"VERBLINE\r\n\r\n\x01\0\0\0\0", &len.to_le_bytes()[..], packet].concat()
    };
    let cases = [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(), ""),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), ""),
        (after_hello(10, b"verbline\x63\x01"), "wire version 99"),
        (after_hello(5, b"hello"), "does not speak verbline"),
        (after_hello(u32::MAX, b""), ""),
        (after_hello(0, b""), ""),
    ];
    for (opening, refusal) in cases {
        let words = last_words(&server.address, opening).await;
        assert!(words.contains(refusal), "{words:?}");
        assert_eq!(client.divide(6, 3).await.unwrap(), 2);
    }
    until("only the client's link is left", || server.node.stats().links == 1).await;
}
