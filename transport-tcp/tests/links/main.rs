//! The transport at its seam, on loopback.

mod encryption;
mod strangers;

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    process,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
    time::Duration,
};

use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use verbline_core::transport::{Close, Doorbell, Exposure, FaultKind, LinkId, Target};
use verbline_seam_test::{
    Idle::{Sleep, Spin},
    Node, PATIENCE,
    cases::{exchange, fill, linked},
    link_cases, run_until,
};
use verbline_tcp::{Options, Tcp};

const HELLO: &[u8] = b"VERBLINE\r\n\r\n\x01\0\0\0\0";
const WELCOME: &[u8] = b"verbline\x01\0";

link_cases!(node);

/// A loopback address that no other test uses, so that a port stays free once it is.
fn own_ip() -> Ipv4Addr {
    static TAKEN: AtomicU32 = AtomicU32::new(1);
    Ipv4Addr::from_bits(127 << 24 | (process::id() % 4000 + 16) << 12 | TAKEN.fetch_add(1, Relaxed))
}

fn node_at(address: SocketAddr, options: Options) -> Node {
    Node::new(Tcp::new(options).unwrap(), &Target::Socket(address))
}

fn node() -> Node {
    node_at((own_ip(), 0).into(), Options::default())
}

fn address(node: &Node) -> SocketAddr {
    node.target.to_string().parse().unwrap()
}

/// A bare connection that has sent `bytes`.
fn bare(server: &Node, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address(server)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// A link whose other end is a bare connection.
fn bare_link(server: &mut Node) -> (TcpStream, LinkId) {
    let (mut stream, mut answer) = (bare(server, HELLO), [0; WELCOME.len()]);
    server.engine.log.opened.clear();
    run_until(Sleep, [server], |[server]| !server.engine.log.opened.is_empty());
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(answer, WELCOME);
    (stream, server.engine.log.opened[0])
}

fn frame(packet: &[u8]) -> Vec<u8> {
    [&(packet.len() as u32).to_le_bytes(), packet].concat()
}

/// This process's end of the connection that has this local address, if the sandbox allows looking.
fn socket_at(local: SocketAddr) -> Option<socket2::Socket> {
    let own = pidfd_open(getpid(), PidfdFlags::empty()).ok()?;
    pidfd_getfd(&own, 2, PidfdGetfdFlags::empty()).ok()?;
    let fds = (0..4096).filter_map(|fd| pidfd_getfd(&own, fd, PidfdGetfdFlags::empty()).ok());
    let is_it = |socket: &socket2::Socket| {
        socket.peer_addr().is_ok()
            && socket.local_addr().is_ok_and(|it| it.as_socket() == Some(local))
    };
    Some(fds.map(socket2::Socket::from).find(is_it).unwrap())
}

#[test]
fn each_end_marks_its_packets_as_its_ticket_says() {
    let (mut client, mut server) = (node(), node());
    (client.engine.tos, server.engine.tos) = (Some(0x20), Some(0xb8));
    let (_, far) = client.connect(&mut server);
    let ends = [server.link(far).info.peer.parse().unwrap(), address(&server)].map(socket_at);
    let [Some(near), Some(far)] = ends else { return eprintln!("skipped: no pidfd_getfd") };
    let ends = [near, far];
    assert_eq!(ends.each_ref().map(|end| end.tos_v4().unwrap()), [0x20, 0xb8]);
    assert!(ends.iter().all(|end| end.tcp_nodelay().unwrap()));
}

#[test]
fn a_wildcard_listener_serves_both_families() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this host has no IPv6");
    }
    let (mut client, mut server) = (node(), node_at("[::]:0".parse().unwrap(), Options::default()));
    (client.engine.tos, server.engine.tos) = (Some(0x20), Some(0x20));
    for ip in ["127.0.0.1", "[::1]"] {
        let target = Target::Socket(format!("{ip}:{}", address(&server).port()).parse().unwrap());
        let (near, far) = client.try_connect(&mut server, &target, 0).unwrap();
        assert!(server.link(far).info.peer.starts_with(ip));
        assert_eq!(
            [client.link(near), server.link(far)].map(|it| it.info.exposure),
            [Exposure::Loopback; 2]
        );
        exchange(Sleep, [&mut client, &mut server], &[(near, far)], 3);
    }
}

#[test]
fn a_dial_starts_from_its_source() {
    let (source, mut server) = (own_ip(), node());
    let mut client = node_at((own_ip(), 0).into(), Options { sources: vec![source.into()] });
    let (near, far) = client.connect(&mut server);
    assert_eq!(client.link(near).info.path, format!("tcp from {source}"));
    assert!(server.link(far).info.peer.starts_with(&format!("{source}:")));
}

#[test]
fn frames_are_put_together_however_the_stream_is_cut() {
    let (mut server, mut rng) = (node(), fastrand::Rng::with_seed(1));
    let (mut stream, link) = bare_link(&mut server);
    let lengths = (0..150).map(|_| [1, rng.usize(1..20_000), 65_535, 65_536][rng.usize(..4)]);
    let packets: Vec<_> = lengths.zip(0..).map(|(len, byte)| vec![byte; len]).collect();
    let bytes: Vec<_> = packets.iter().flat_map(|packet| frame(packet)).collect();
    let mut rest = &bytes[..];
    stream.set_nonblocking(true).unwrap();
    run_until(Spin, [&mut server], |[server]| {
        let len = rest.len().min(rng.usize(1..4) << rng.usize(..18));
        rest = &rest[stream.write(&rest[..len]).unwrap_or(0)..];
        if rng.u8(..4) == 0 {
            server.engine.lane.arm();
        }
        server.link(link).packets.len() == packets.len()
    });
    assert!(server.link(link).packets == packets);
}

#[test]
fn an_impossible_length_ends_the_link_after_the_packets_before_it() {
    let mut server = node();
    for len in [0, 65_537, u32::MAX] {
        let (mut stream, link) = bare_link(&mut server);
        stream.write_all(&[frame(&[1]), len.to_le_bytes().into()].concat()).unwrap();
        assert_eq!(server.await_closed(link).kind, FaultKind::Garbage);
        assert_eq!(server.link(link).packets, [[1]]);
    }
}

#[test]
fn a_closed_link_delivers_to_a_slow_peer_that_is_heard_from_even_as_the_transport_is_dropped() {
    let mut server = node();
    let (mut stream, link) = bare_link(&mut server);
    let sent: Vec<_> = fill(&mut server.engine, link).iter().flat_map(|it| frame(it)).collect();
    server.engine.close(link, Close::Drain);
    for _ in 0..10 {
        stream.write_all(&frame(b"heartbeat")).unwrap();
        let patience = server.control().expect("the link lingers");
        server.ahead += patience / 2;
    }
    server.ahead = Duration::ZERO;
    stream.write_all(&frame(b"never read")).unwrap();
    let dropping = thread::spawn(move || drop(server));
    let mut arrived = Vec::new();
    stream.read_to_end(&mut arrived).unwrap();
    assert!(arrived == sent);
    drop(stream);
    dropping.join().unwrap();
}

#[test]
fn a_peer_that_never_closes_is_not_waited_for_long() {
    let mut server = node();
    let (_stream, link) = bare_link(&mut server);
    server.engine.close(link, Close::Drain);
    server.ahead = server.control().expect("the link lingers");
    assert_eq!(server.control(), None);
}

#[test]
fn a_link_that_left_the_epoll_set_while_busy_still_wakes_its_engine() {
    let (mut client, mut server, links) = linked(node, 1);
    let (near, far) = links[0];
    for count in 1..=100 {
        let idle = if count % 50 == 0 { Sleep } else { Spin };
        let mut packet = Some([count as u8]);
        run_until(idle, [&mut server], |[server]| {
            packet
                .take()
                .inspect(|packet| assert!(client.engine.send(near, packet, Doorbell::Now)));
            server.link(far).packets.len() == count
        });
    }
}
