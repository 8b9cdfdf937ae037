//! Clients and servers that do not speak verbline, or say nothing.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
};

use verbline_core::transport::{FaultKind, Target};
use verbline_seam_test::{Idle::Spin, Node, run_until};

use crate::{HELLO, address, bare, node, own_ip};

const REFUSED: &[u8] = b"verbline\x01\x01";
const MAX_STRANGERS: usize = 128;

/// Runs the server until it has closed `stream`, and returns what it said there.
fn last_words(server: &mut Node, mut stream: TcpStream) -> Vec<u8> {
    let mut words = Vec::new();
    stream.set_nonblocking(true).unwrap();
    run_until(Spin, [server], |_| {
        !stream.read_to_end(&mut words).is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock)
    });
    words
}

#[test]
fn a_foreign_client_is_closed_at_its_first_wrong_byte() {
    let mut server = node();
    for opening in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\x16\x03\x01", &[0xff; 4000], b"VERBx"] {
        let stream = bare(&server, opening);
        assert_eq!(last_words(&mut server, stream), b"");
    }
    let newer = bare(&server, b"VERBLINE\r\n\r\n\x02");
    assert_eq!(last_words(&mut server, newer), REFUSED);
    assert!(server.engine.hints.is_empty());
    node().connect(&mut server);
}

#[test]
fn a_stranger_has_a_limited_time() {
    let mut server = node();
    let stream = bare(&server, &HELLO[..5]);
    run_until(Spin, [&mut server], |[server]| server.control().is_some());
    server.ahead = server.control().unwrap();
    assert_eq!(last_words(&mut server, stream), REFUSED);
}

#[test]
fn silent_clients_displace_only_each_other() {
    let mut server = node();
    let slow = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    slow.bind(&SocketAddr::from((own_ip(), 0)).into()).unwrap();
    slow.connect(&address(&server).into()).unwrap();
    let mut slow = TcpStream::from(slow);
    slow.write_all(&HELLO[..5]).unwrap();
    let mut silent = Vec::new();
    for _ in 0..MAX_STRANGERS {
        silent.push(bare(&server, b""));
        server.control();
    }
    assert_eq!(last_words(&mut server, silent.remove(0)), REFUSED);
    slow.write_all(&HELLO[5..]).unwrap();
    run_until(Spin, [&mut server], |[server]| server.engine.log.opened.len() == 1);
    silent.push(bare(&server, b""));
    node().connect(&mut server);
}

#[test]
fn a_foreign_server_is_named_as_one() {
    let (mut client, foreign) = (node(), TcpListener::bind((own_ip(), 0)).unwrap());
    for (answer, cause) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], "does not speak verbline"),
        (b"\x15\x03", "does not speak verbline"),
        (HELLO, "does not speak verbline"),
        (b"", "does not speak verbline"),
        (b"verbline\x02\x01", "version 2"),
    ] {
        client.dial(&Target::Socket(foreign.local_addr().unwrap()), 0);
        let (mut stream, _) = foreign.accept().unwrap();
        client.control();
        stream.read_exact(&mut [0; HELLO.len()]).unwrap();
        stream.write_all(answer).unwrap();
        drop(stream);
        let fault = client.await_failure();
        assert!(fault.kind == FaultKind::Garbage && fault.message.contains(cause), "{fault}");
    }
}
