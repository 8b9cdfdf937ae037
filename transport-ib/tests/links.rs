//! Links between two Soft-RoCE devices, as any user can make them.
#![allow(unsafe_code)]

#[path = "links/locked_memory.rs"]
mod locked_memory;
#[path = "links/one_sided.rs"]
mod one_sided;
mod rig;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use rig::*;
use rustix::process::WaitOptions;
use verbline_core::transport::*;

const SERVER: &str = "10.77.0.1:0";

fn main() {
    let only_in_lab: &[Test] = tests![
        packets_cross_two_devices_both_ways,
        link_local_ipv6_works,
        a_wildcard_listener_serves_every_device,
        a_long_mixed_stream_arrives_in_order,
        chains_of_different_links_do_not_mix,
        a_packet_opens_a_link_before_its_confirmation,
        a_stalled_link_is_refused_while_its_neighbour_goes_on,
        the_peer_hears_of_a_close_after_the_packets,
        a_dropped_node_still_drains,
        many_idle_links_share_one_srq_and_cost_little,
        the_data_path_allocates_nothing,
        a_port_with_no_listener_refuses_at_once,
        a_busy_node_refuses_and_sees_the_hint,
        an_address_with_no_device_is_explained,
        a_forked_child_leaves_its_parents_links_alone,
    ];
    let can_run = |name: &str| in_lab() || one_sided::TESTS.iter().any(|test| test.0 == name);
    run(&[only_in_lab, locked_memory::TESTS, one_sided::TESTS].concat(), can_run, |_, _| {});
}

struct CountingAllocator;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn packets_cross_two_devices_both_ways() {
    let mut pair = Pair::new(SERVER, None);
    let (client, server) = (pair.client.info(pair.at_client), pair.server.info(pair.at_server));
    assert_eq!(client.path, "rdma rxe0b:1 from 10.77.0.2");
    assert_eq!(server.path, "rdma rxe0:1 from 10.77.0.1");
    assert_eq!(client.peer, pair.address.to_string());
    assert!(server.peer.starts_with("10.77.0.2:"), "{server:?}");
    pair.exchange();
}

fn link_local_ipv6_works() {
    let index = |interface| shell(&format!("cat /sys/class/net/{interface}/ifindex"));
    let near =
        |interface, port| format!("[fe80::5054:ff:fe77:1%{}]:{port}", index(interface).trim());
    let (mut server, address) = Node::server(&near("eth0", 0), None);
    let mut client = Node::new(&["10.77.0.2", "fe80::5054:ff:fe77:2"], None);
    let target = near("eth0b", address.port()).parse().unwrap();
    let (at_client, at_server) = connect(&mut client, &mut server, target);
    assert_eq!(client.info(at_client).path, "rdma rxe0b:1 from fe80::5054:ff:fe77:2");
    exchange((&mut client, at_client), (&mut server, at_server));
}

fn a_wildcard_listener_serves_every_device() {
    let (mut client, (mut server, address)) = (Node::client(), Node::server("0.0.0.0:0", None));
    for rail in 0..2 {
        let target = format!("10.77.{rail}.1:{}", address.port()).parse().unwrap();
        let (at_client, at_server) = connect(&mut client, &mut server, target);
        assert!(client.info(at_client).path.starts_with(&format!("rdma rxe{rail}b:")));
        assert!(server.info(at_server).path.starts_with(&format!("rdma rxe{rail}:")));
        exchange((&mut client, at_client), (&mut server, at_server));
    }
}

fn a_long_mixed_stream_arrives_in_order() {
    let Pair { mut client, mut server, at_client, at_server, .. } = Pair::new(SERVER, None);
    let len = |n: usize| if n % 100 < 70 { 1 + n % 220 } else { 1 + n * 613 % MIN_PACKET };
    let packets: Vec<_> = (0..3000).map(|n| packet(n, len(n))).collect();
    transfer((&mut client, at_client), (&mut server, at_server), &packets);
}

fn chains_of_different_links_do_not_mix() {
    let Pair { mut client, mut server, address, at_client, at_server } = Pair::new(SERVER, None);
    let links = [(at_client, at_server), connect(&mut client, &mut server, address)];
    let mut expected = [Vec::new(), Vec::new()];
    for n in 0..24 {
        let (which, bytes) = (n / 3 % 2, packet(n, 100 + n * 8));
        assert!(client.engine.send(links[which].0, &bytes, Doorbell::Later));
        expected[which].push(bytes);
    }
    client.engine.lane.flush();
    run_until([&mut server], |[server]| links.iter().all(|l| server.link(l.1).packets.len() == 12));
    assert_eq!(links.map(|(_, link)| server.link(link).packets.clone()), expected);
}

fn a_packet_opens_a_link_before_its_confirmation() {
    let (mut client, (mut server, address)) = (Node::client(), Node::server(SERVER, None));
    client.dial(address, 0, PATIENCE);
    run_until([&mut client, &mut server], |[_, server]| !server.engine.hints.is_empty());
    run_until([&mut client], |[client]| !client.engine.log.opened.is_empty());
    let at_client = client.engine.log.opened[0];
    assert!(client.engine.send(at_client, b"early", Doorbell::Now));

    // The server's control side is not polled, so it cannot have seen the confirmation.
    let (Engine { lane, log, .. }, deadline) = (&mut server.engine, Instant::now() + PATIENCE);
    while log.opened.is_empty() {
        assert!(Instant::now() < deadline);
        lane.poll(log);
    }
    let at_server = log.opened[0];
    assert_eq!(std::mem::take(&mut log.links.get_mut(&at_server).unwrap().packets), [b"early"]);
    exchange((&mut client, at_client), (&mut server, at_server));
}

fn a_stalled_link_is_refused_while_its_neighbour_goes_on() {
    let Pair { mut client, server: mut stalled, at_client, at_server, .. } =
        Pair::new(SERVER, SMALLEST_POOL);
    let (mut lively, address) = Node::server(SERVER, None);
    let (to_lively, at_lively) = connect(&mut client, &mut lively, address);

    // Nobody polls the stalled node, so it takes 18 packets and then no more.
    let mut sent = Vec::new();
    let mut fill = |client: &mut Node| {
        while client.engine.send(at_client, &packet(sent.len(), MIN_PACKET), Doorbell::Now) {
            sent.push(packet(sent.len(), MIN_PACKET));
            assert!(sent.len() <= 18 + 32, "the lane never refuses");
        }
        sent.len()
    };
    run_until([&mut client], |[client]| fill(client) > 18);
    let packets: Vec<_> = (0..100).map(|n| packet(n, MIN_PACKET)).collect();
    transfer((&mut client, to_lively), (&mut lively, at_lively), &packets);
    let count = fill(&mut client);

    run_until([&mut client, &mut stalled], |[client, stalled]| {
        !client.link(at_client).refused && stalled.link(at_server).packets.len() == count
    });
    assert!(stalled.link(at_server).packets == sent);
}

fn the_peer_hears_of_a_close_after_the_packets() {
    let Pair { mut client, mut server, address, at_client, at_server } = Pair::new(SERVER, None);
    assert!(server.engine.send(at_server, b"goodbye", Doorbell::Later));
    server.engine.close(at_server, Close::Drain);
    run_until([&mut client, &mut server], |[client, _]| client.link(at_client).closed.is_some());
    assert_eq!(client.link(at_client).packets, [b"goodbye"]);
    assert_fault(client.link(at_client).closed.as_ref().unwrap(), FaultKind::Lost, &["closed"]);
    assert!(!client.engine.send(at_client, b"too late", Doorbell::Now));
    client.engine.close(at_client, Close::Abort);

    let (at_client, at_server) = connect(&mut client, &mut server, address);
    exchange((&mut client, at_client), (&mut server, at_server));
    client.engine.close(at_client, Close::Abort);
    run_until([&mut client, &mut server], |[_, server]| server.link(at_server).closed.is_some());
}

fn a_dropped_node_still_drains() {
    let Pair { mut client, mut server, at_client, at_server, .. } =
        Pair::new(SERVER, SMALLEST_POOL);
    // More than the server has buffers for, and the last ones are unsignalled.
    let packets: Vec<_> = (0..30).map(|n| packet(n, 57)).collect();
    assert!(packets.iter().all(|packet| client.engine.send(at_client, packet, Doorbell::Later)));
    client.engine.close(at_client, Close::Drain);
    client.turn();
    let dropping = thread::spawn(|| drop(client));
    run_until([&mut server], |[server]| server.link(at_server).closed.is_some());
    assert_eq!(server.link(at_server).packets, packets);
    dropping.join().unwrap();

    drop(server);
    assert_eq!(shell("rdma resource show qp | grep -c 'type RC' || :").trim(), "0");
}

fn many_idle_links_share_one_srq_and_cost_little() {
    const LINKS: usize = 300;
    let Pair { mut client, mut server, address, .. } = Pair::new(SERVER, SMALLEST_POOL);
    let before = LIVE_BYTES.load(Relaxed);
    (1..LINKS).for_each(|_| client.dial(address, 0, PATIENCE));
    let all_open = |node: &&mut Node| node.engine.log.opened.len() == LINKS;
    run_until([&mut client, &mut server], |nodes| nodes.iter().all(all_open));
    // This includes the rig's own records.
    let per_link = (LIVE_BYTES.load(Relaxed) - before) / (2 * LINKS);
    assert!(per_link <= 1536, "{per_link} bytes per link");

    assert_eq!(shell("rdma resource show srq dev rxe0").lines().count(), 1);
    let links = server.engine.log.opened.clone();
    let budget = |link| server.info(link).budget.as_ref().unwrap();
    assert!(links.iter().all(|&link| Arc::ptr_eq(budget(link), budget(links[0]))));

    // Far more than the pool has slots and buffers for, so most links have to wait their turn.
    let mut left = vec![[57, 57, 57, 300].iter(); LINKS];
    run_until([&mut server, &mut client], |[server, client]| {
        for (&link, left) in links.iter().zip(&mut left) {
            while let Some(&len) = left.as_slice().first()
                && !server.link(link).refused
                && server.engine.send(link, &packet(0, len), Doorbell::Now)
            {
                left.next();
            }
        }
        client.engine.log.links.values().all(|link| link.packets.len() == 4)
    });
}

fn the_data_path_allocates_nothing() {
    struct Count(usize);
    impl Events for Count {
        fn opened(&mut self, _: LinkId, _: Ticket, _: LinkInfo) {}
        fn packet(&mut self, _: LinkId, _: &[u8]) {
            self.0 += 1;
        }
        fn writable(&mut self, _: LinkId) {}
        fn closed(&mut self, _: LinkId, fault: Fault) {
            panic!("{fault}");
        }
    }
    let Pair { mut client, mut server, at_client, .. } = Pair::new(SERVER, None);
    let (sender, receiver) = (&mut client.engine.lane, &mut server.engine.lane);
    let (mut count, mut sent, deadline) = (Count(0), 0, Instant::now() + PATIENCE);
    let before = ALLOCATIONS.load(Relaxed);
    while count.0 < 1000 {
        while sender.reserve(at_client, [57, 57, 500][sent % 3]).is_some() {
            sender.commit(at_client, Doorbell::Later);
            sent += 1;
        }
        sender.poll(&mut count);
        receiver.poll(&mut count);
        receiver.maintain(Instant::now(), &mut count);
        assert!(Instant::now() < deadline);
    }
    assert_eq!(ALLOCATIONS.load(Relaxed), before);
}

fn a_port_with_no_listener_refuses_at_once() {
    let Pair { mut client, mut server, mut address, .. } = Pair::new(SERVER, None);
    address.set_port(address.port() ^ 1);
    let start = Instant::now();
    let fault = try_connect(&mut client, &mut server, address).unwrap_err();
    assert_fault(&fault, FaultKind::NoListener, &["nothing listens"]);
    assert!(start.elapsed() < Duration::from_secs(2));
}

fn a_busy_node_refuses_and_sees_the_hint() {
    let (mut client, (mut server, address)) = (Node::client(), Node::server(SERVER, None));
    server.engine.busy = true;
    client.dial(address, 0xfeed_f00d, PATIENCE);
    run_until([&mut client, &mut server], |[client, _]| !client.engine.failures.is_empty());
    assert_fault(&client.engine.failures.remove(0), FaultKind::Busy, &["half-open"]);
    assert_eq!(server.engine.hints, [0xfeed_f00d]);

    server.engine.busy = false;
    connect(&mut client, &mut server, address);
}

fn an_address_with_no_device_is_explained() {
    let (mut server, address) = Node::server(SERVER, None);
    let taken = server.listen(&address.to_string()).unwrap_err();
    assert_fault(&taken, FaultKind::Resources, &["in use"]);
    let foreign = server.listen("10.77.9.1:0").unwrap_err();
    assert_fault(&foreign, FaultKind::Unavailable, &["no RDMA device has", "10.77.9.1"]);

    let (mut client, nowhere) = (Node::new(&[], None), "10.77.9.1:7400".parse().unwrap());
    let fault = try_connect(&mut client, &mut server, nowhere).unwrap_err();
    assert_fault(&fault, FaultKind::Unavailable, &["no RDMA route to 10.77.9.1", "ip route"]);
}

fn a_forked_child_leaves_its_parents_links_alone() {
    let mut pair = Pair::new(SERVER, None);
    assert!(pair.client.engine.send(pair.at_client, b"for the parent", Doorbell::Now));
    // SAFETY: this process has one thread.
    if unsafe { libc::fork() } == 0 {
        assert!(!pair.client.engine.send(pair.at_client, b"from the child", Doorbell::Now));
        assert_fault(&pair.server.listen(SERVER).unwrap_err(), FaultKind::Unavailable, &["forked"]);
        pair.server.turn();
        return pair.client.engine.close(pair.at_client, Close::Abort);
    }
    let (_, status) = rustix::process::wait(WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));

    let at_server = pair.at_server;
    run_until([&mut pair.server], |[server]| !server.link(at_server).packets.is_empty());
    let record = pair.server.engine.log.links.get_mut(&at_server).unwrap();
    assert_eq!(std::mem::take(&mut record.packets), [b"for the parent"]);
    pair.exchange();
}
