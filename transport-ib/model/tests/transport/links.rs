//! One situation at a time, each of which Soft-RoCE forgives or cannot produce.

use std::{net::Ipv4Addr, time::Duration};

use verbline_core::transport::{Close, FaultKind, Target, Transport};
use verbline_ib_model::{Config, Network, Verb};

use crate::cluster::{Cluster, DIAL_TIME, RECEIVE_BUFFERS};

const SECOND: Duration = Duration::from_secs(1);

fn cluster(nodes: u32) -> Cluster {
    Cluster::new(1, Config::default(), nodes)
}

#[test]
fn a_long_stream_keeps_within_its_send_slots_on_any_adapter() {
    for (max_inline, max_cqe) in [(512, 1 << 20), (100, 1 << 20), (60, 100), (0, 63)] {
        let config = Config { max_inline, max_cqe, spurious_wakeups: 0.1, ..Config::default() };
        let mut cluster = Cluster::new(1, config, 2);
        cluster.exchange(0, 1, 3000);
        let counters = cluster.fabric.counters();
        assert!(counters.doorbells < counters.send_requests);
    }
}

#[test]
fn a_packet_opens_a_link_whose_confirmation_was_lost() {
    let mut cluster = cluster(2);
    cluster.dial(0, 1);
    cluster.run_until(|nodes| nodes[1].process.audit().queue_pairs == 1);
    cluster.fabric.set_network(Network { management_loss: 1.0, ..Network::default() });
    cluster.run_for(SECOND);
    assert!(cluster.nodes[1].log().links.is_empty());
    cluster.nodes[0].send(0, 1);
    cluster.run_until(|nodes| {
        nodes[1].log().links.get(&0).is_some_and(|link| link.packets.len() == 1)
    });
    // Longer than the connection manager repeats its reply.
    cluster.run_for(100 * SECOND);
    assert!(cluster.nodes[1].link(0).closed.is_none());
}

#[test]
fn a_drained_close_delivers_every_packet_over_a_lossy_path() {
    for seed in 0..50 {
        let mut cluster = Cluster::new(seed, Config::default(), 2);
        let (out, into) = cluster.connect(0, 1);
        cluster.fabric.set_network(Network { loss: 0.02, ..Network::default() });
        cluster.nodes[0].send(out, seed as usize + 1);
        cluster.run_until(|nodes| nodes[0].sent(out) > seed as usize);
        cluster.nodes[0].close(out, Close::Drain);
        cluster.run_until(|nodes| nodes[1].link(into).closed.is_some());
        assert_eq!(cluster.nodes[1].link(into).packets.len(), seed as usize + 1);
    }
}

#[test]
fn a_stopped_receiver_is_back_pressure_and_no_failure() {
    let mut cluster = cluster(3);
    let (out, into) = cluster.connect(0, 1);
    cluster.nodes[1].stopped = true;
    cluster.nodes[0].send(out, 200);
    cluster.run_for(SECOND);
    assert!(cluster.fabric.counters().rnr_naks > 1000);
    cluster.exchange(0, 2, 200);
    cluster.nodes[1].stopped = false;
    let resumed = cluster.run_until(|nodes| nodes[1].link(into).packets.len() == 200);
    assert!(resumed < Duration::from_millis(10), "{resumed:?}");
}

#[test]
fn many_peers_flood_one_srq_and_all_get_through() {
    let mut cluster = cluster(65);
    let links: Vec<_> = (1..65).map(|peer| (peer, cluster.connect(peer, 0).0)).collect();
    cluster.nodes[0].stopped = true;
    links.iter().for_each(|&(peer, link)| cluster.nodes[peer].send(link, 10));
    cluster.run_for(Duration::from_millis(1));
    cluster.nodes[0].stopped = false;
    cluster.run_until(|nodes| nodes[0].log().links.values().all(|link| link.packets.len() == 10));
    assert!(cluster.fabric.counters().rnr_naks > 0);
}

#[test]
fn a_crashed_host_fails_a_send_in_half_a_second() {
    let mut cluster = cluster(2);
    let (out, _) = cluster.exchange(0, 1, 5);
    cluster.nodes[1].host.crash();
    cluster.nodes[1].stopped = true;
    cluster.nodes[0].send(out, 100);
    assert_eq!(cluster.run_until(|nodes| nodes[0].link(out).closed.is_some()).as_millis(), 469);
    assert_eq!(cluster.nodes[0].link(out).closed.as_ref().unwrap().kind, FaultKind::Lost);
    cluster.dial(0, 1);
    let waited = cluster.run_until(|nodes| nodes[0].engine.failures.len() == 1);
    assert!(waited > DIAL_TIME - Duration::from_millis(1));
}

#[test]
fn qps_that_fail_in_mid_stream_return_their_buffers() {
    for last_wqe_reached in [true, false] {
        let config = Config { last_wqe_reached, reuse_qp_numbers: true, ..Config::default() };
        let mut cluster = Cluster::new(1, config, 2);
        cluster.exchange(0, 1, 1);
        for round in 0..60 {
            let (out, into) = cluster.connect(0, 1);
            cluster.nodes[0].send(out, 1000);
            cluster.run_for(Duration::from_nanos(5000 + 700 * round));
            cluster.nodes[1].process.queue_pairs()[1].fail();
            cluster.run_until(|it| {
                it[0].link(out).closed.is_some() && it[1].link(into).closed.is_some()
            });
            cluster.nodes[0].close(out, Close::Abort);
            cluster.nodes[1].close(into, Close::Abort);
            cluster.run_until(|nodes| nodes.iter().all(|it| it.process.audit().queue_pairs == 1));
        }
        assert_eq!(cluster.nodes[1].process.audit().posted_receives, RECEIVE_BUFFERS);
    }
}

#[test]
fn a_removed_device_is_released_and_serves_again_when_it_returns() {
    let mut cluster = cluster(2);
    let (out, into) = cluster.connect(0, 1);
    cluster.nodes[1].send(into, 1000);
    cluster.run_for(Duration::from_micros(20));
    let device = cluster.nodes[1].host.device(0);
    device.remove();
    cluster.run_until(|it| it[0].link(out).closed.is_some() && it[1].link(into).closed.is_some());
    let left = cluster.nodes[1].process.audit();
    assert_eq!((left.protection_domains, left.cm_ids, left.locked_bytes), (0, 0, 0));
    device.restore();
    cluster.run_for(SECOND);
    cluster.exchange(0, 1, 100);
}

#[test]
fn any_verb_may_fail_while_a_link_is_made() {
    use Verb::*;
    let verbs = [
        QueryDevice,
        QueryPort,
        AllocPd,
        RegMr,
        CreateCompChannel,
        CreateCq,
        ReqNotifyCq,
        CreateSrq,
        CreateQp,
        ModifyQp,
        PostRecv,
        CreateId,
        ResolveAddr,
        ResolveRoute,
        InitQpAttr,
        Connect,
        Accept,
        Establish,
    ];
    let mut failed = 0;
    for (verb, node, successes) in
        verbs.into_iter().flat_map(|verb| (0..6).map(move |it| (verb, it % 2, it / 2)))
    {
        let mut cluster = cluster(2);
        cluster.nodes[node].process.fail_once(verb, successes as u32, libc::EIO);
        cluster.dial(0, 1);
        cluster.run_for(3 * DIAL_TIME);
        failed += cluster.nodes[0].engine.failures.len();
        cluster.nodes[node].process.fail_at_random(verb, 0.0, 0);
        cluster.exchange(0, 1, 20);
    }
    assert!(failed > verbs.len());
}

#[test]
fn the_queues_of_links_run_into_the_locked_memory_limit_and_say_so() {
    let mut cluster = cluster(2);
    let (out, into) = cluster.connect(0, 1);
    let process = cluster.nodes[1].process.clone();
    process.limit_locked_memory(process.audit().locked_bytes);
    cluster.dial(0, 1);
    cluster.run_until(|nodes| nodes[0].engine.failures.len() == 1);
    let fault = &cluster.nodes[0].engine.failures[0];
    assert!(fault.kind == FaultKind::Resources && fault.message.contains("ulimit -l"), "{fault}");
    cluster.nodes[0].send(out, 50);
    cluster.run_until(|nodes| nodes[1].link(into).packets.len() == 50);
}

#[test]
fn a_node_that_is_dropped_under_load_tears_down_in_order() {
    for last_wqe_reached in [true, false] {
        let mut cluster = Cluster::new(1, Config { last_wqe_reached, ..Config::default() }, 2);
        let links = [cluster.connect(0, 1), cluster.connect(0, 1)];
        links.iter().for_each(|&(out, _)| cluster.nodes[0].send(out, 1000));
        cluster.dial(1, 0);
        cluster.run_for(Duration::from_micros(300));
        cluster.nodes[0].close(links[0].0, Close::Drain);
        assert!(cluster.fabric.audit().posted_sends > 0);
    }
}

#[test]
fn a_busy_port_is_told_from_an_address_that_no_device_has() {
    let mut cluster = cluster(1);
    let node = &mut cluster.nodes[0];
    let (own, any) = (node.address.ip(), Ipv4Addr::UNSPECIFIED.into());
    let mut listen = |ip, port| node.transport.listen(&Target::Socket((ip, port).into()));
    listen(any, 7401).unwrap();
    for (ip, port) in [(own, 7400), (any, 7400), (own, 7401), (any, 7401)] {
        let fault = listen(ip, port).unwrap_err();
        assert!(fault.kind == FaultKind::Resources && fault.message.contains("in use"), "{fault}");
    }
    for port in [7401, 7402] {
        let fault = listen(Ipv4Addr::new(10, 0, 9, 9).into(), port).unwrap_err();
        assert_eq!(fault.kind, FaultKind::Unavailable, "{fault}");
    }
}

#[test]
fn a_flush_is_not_waited_for_on_a_removed_device() {
    let mut cluster = Cluster::new(1, Config { last_wqe_reached: false, ..Config::default() }, 2);
    let (out, _) = cluster.connect(0, 1);
    cluster.nodes[0].close(out, Close::Abort);
    cluster.run_for(Duration::from_millis(1));
    assert_eq!(cluster.nodes[0].process.audit().queue_pairs, 1);
    cluster.nodes[0].host.device(0).remove();
    let waited = cluster.run_until(|nodes| nodes[0].process.audit().protection_domains == 0);
    assert_eq!(waited, Duration::ZERO);
}

#[test]
fn a_late_event_does_not_fail_the_next_qp_with_that_number() {
    const LINKS: usize = 300;
    let mut cluster = Cluster::new(1, Config { reuse_qp_numbers: true, ..Config::default() }, 3);
    let old: Vec<_> = (0..LINKS).map(|_| cluster.connect(0, 1).1).collect();
    cluster.fabric.partition(&cluster.nodes[0].host, &cluster.nodes[1].host);
    old.into_iter().for_each(|link| cluster.nodes[1].close(link, Close::Abort));
    cluster.run_for(Duration::ZERO);

    // It wakes to overdue flushes, their unread events and new requests, many polls' worth of each.
    cluster.nodes[1].stopped = true;
    (0..LINKS).for_each(|_| cluster.dial(2, 1));
    cluster.run_for(SECOND / 5);
    cluster.nodes[1].stopped = false;
    cluster.run_for(SECOND);
    let links = cluster.nodes[1].log().links.values();
    assert_eq!(links.filter(|link| link.closed.is_none()).count(), LINKS);
}

#[test]
fn both_ends_report_the_service_level_that_the_dial_obtained() {
    let mut cluster = cluster(2);
    for (tos, service_level) in [(0xa0, 5), (0, 0)] {
        cluster.nodes[0].engine.tos = Some(tos);
        let (out, into) = cluster.connect(0, 1);
        for link in [cluster.nodes[0].link(out), cluster.nodes[1].link(into)] {
            assert_eq!(link.info.service_level, Some(service_level));
        }
    }
}

#[test]
fn a_path_that_drops_long_packets_connects_and_then_fails() {
    let mut cluster = cluster(2);
    cluster.fabric.set_network(Network { longest_payload: 1500, ..Network::default() });
    let (out, _) = cluster.connect(0, 1);
    cluster.nodes[0].send(out, 30);
    cluster.run_until(|nodes| nodes[0].link(out).closed.is_some());
}

#[test]
fn a_wildcard_is_advertised_as_the_addresses_of_working_devices() {
    let mut cluster = cluster(1);
    let node = &mut cluster.nodes[0];
    node.host.add_plain_address([192, 0, 2, 1].into());
    node.host.add_device([10, 1, 0, 1].into()).port_down();
    node.host.add_device("fd00::1".parse().unwrap()).add_address("fe80::1".parse().unwrap());
    for wildcard in ["0.0.0.0:1", "[::]:2"] {
        node.transport.listen(&Target::Socket(wildcard.parse().unwrap())).unwrap();
    }
    let advertised: Vec<_> = node.transport.advertised().iter().map(|it| it.to_string()).collect();
    assert_eq!(advertised, ["10.0.0.1:7400", "10.0.0.1:1", "10.0.0.1:2", "[fd00::1]:2"]);
}

#[test]
fn an_ended_listener_refuses_dials_and_its_links_go_on() {
    let mut cluster = cluster(2);
    let (out, into) = cluster.connect(0, 1);
    let server = &mut cluster.nodes[1];
    server.transport.unlisten(&Target::Socket(server.address));
    assert_eq!(server.transport.advertised(), []);
    cluster.dial(0, 1);
    cluster.nodes[0].send(out, 1);
    cluster.run_until(|it| it[1].link(into).packets.len() == 1 && it[0].engine.failures.len() == 1);
    assert_eq!(cluster.nodes[0].engine.failures[0].kind, FaultKind::NoListener);
}
