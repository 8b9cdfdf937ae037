//! The faults that a test can inject, and the timers that notice them.

use std::time::Duration;

use libc::{EADDRNOTAVAIL, EIO, ENODEV, ENOMEM, ETIMEDOUT};
use verbline_ib_model::{Config, Fabric, Network, Verb};
use verbline_ib_sys::*;

use crate::{rig::*, simulated};

fn post_send(model: &Modelled, client: End) {
    client.qp.post(&[Wr::send(1, model.client.buffer(0..8))]).unwrap();
}

/// Runs `work`, and returns the whole milliseconds that it took on the virtual clock.
fn millis_of(model: &Modelled, work: impl FnOnce()) -> u128 {
    let start = model.fabric.now();
    work();
    (model.fabric.now() - start).as_millis()
}

#[test]
fn a_partition_ends_a_send_after_its_retries_and_an_idle_qp_never() {
    // 4.096 µs x 2^14 is 67.1 ms, and seven retries are counted like any other number.
    for (retries, millis) in [(0, 67), (3, 268), (7, 536)] {
        let model = simulated();
        let (client, _) = model.connect(Terms { retries, ..Terms::USUAL });
        model.fabric.partition(&model.client_host, &model.server_host);
        assert_eq!(model.fabric.next_event(), None);
        post_send(&model, client);
        let failure = || assert_eq!(model.client.completion(), (1, IBV_WC_RETRY_EXC_ERR));
        assert_eq!(millis_of(&model, failure), millis);
        assert_eq!(model.server.readable(), [false; 3]);
    }
}

#[test]
fn an_ack_timeout_of_zero_waits_for_ever() {
    let model = simulated();
    let (client, _) = model.connect(Terms { timeout: 0, ..Terms::USUAL });
    model.server_host.crash();
    post_send(&model, client);
    model.client.clock.settle();
    assert!(model.fabric.next_event().is_none() && model.client.poll().is_none());
}

#[test]
fn rnr_retries_follow_the_receivers_timer() {
    let model = simulated();
    // Code 20 is 10.24 ms.
    let (client, _) = model.connect(Terms { rnr_retries: 3, rnr_timer: 20, ..Terms::USUAL });
    post_send(&model, client);
    let failure = || assert_eq!(model.client.completion(), (1, IBV_WC_RNR_RETRY_EXC_ERR));
    assert_eq!(millis_of(&model, failure), 30);
    assert_eq!(model.fabric.counters().rnr_naks, 4);
}

#[test]
fn a_connection_outlives_a_short_port_flap() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    let port = model.server_host.device(0);
    port.port_down();
    model.server.receive(2, 0..8).unwrap();
    post_send(&model, client);
    model.fabric.advance(Duration::from_millis(200));
    assert!(model.server.poll().is_none());
    port.port_up();
    assert_eq!(model.client.completion(), (1, IBV_WC_SUCCESS));
    assert_eq!(model.server.async_events(), [IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE]);
    assert_eq!(model.client.async_events(), []);
}

#[test]
fn an_unanswered_connect_takes_69_seconds_and_a_healed_one_succeeds() {
    let model = simulated();
    let [doomed, lucky, unrouted] = [model.route().0, model.route().0, model.client.id()];
    unrouted.resolve_addr(None, (SERVER, 1).into()).unwrap();
    model.client.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    model.fabric.partition(&model.client_host, &model.server_host);
    unrouted.resolve_route().unwrap();
    assert_eq!(model.client.expect(RDMA_CM_EVENT_ROUTE_ERROR).status, -ETIMEDOUT);

    let connect = |id: Id| id.connect(Terms::USUAL.param(model.client.qp(Terms::USUAL)), &[]);
    connect(doomed).unwrap();
    let failure = || assert_eq!(model.client.expect(RDMA_CM_EVENT_UNREACHABLE).status, -ETIMEDOUT);
    assert_eq!(millis_of(&model, failure), 68_719);
    connect(lucky).unwrap();
    model.fabric.heal();
    assert_eq!(millis_of(&model, || _ = model.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST)), 4295);
}

#[test]
fn a_lost_ready_message_is_made_up_for_while_data_flows() {
    let model = simulated();
    let (client, _) = model.negotiate(model.route().0, Terms::USUAL);
    model.fabric.set_network(Network { management_loss: 1.0, ..Network::default() });
    client.id.establish().unwrap();
    model.fabric.set_network(Network::default());
    model.exchange(client);
    assert!(millis_of(&model, || _ = model.server.expect(RDMA_CM_EVENT_ESTABLISHED)) > 4000);
}

#[test]
fn a_request_beyond_the_backlog_is_repeated() {
    let model = simulated();
    let listener = model.server.id();
    listener.listen(1).unwrap();
    for _ in 0..2 {
        let id = model.client.route_to((SERVER, listener.local().port()).into());
        id.connect(Terms::USUAL.param(model.client.qp(Terms::USUAL)), &[]).unwrap();
    }
    model.server.clock.settle();
    let request = || _ = model.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    assert_eq!([0, 1].map(|_| millis_of(&model, request) / 1000), [0, 4]);
}

#[test]
fn a_killed_process_disconnects_its_peers_and_frees_its_ports() {
    let model = simulated();
    let (id, listener) = model.route();
    let (client, server) = model.establish(id, Terms::USUAL);
    model.server.receive(2, 0..8).unwrap();
    model.server_process.kill();
    model.client.expect(RDMA_CM_EVENT_DISCONNECTED);
    post_send(&model, client);
    assert_eq!(model.client.completion(), (1, IBV_WC_RETRY_EXC_ERR));
    assert!(model.server.poll().is_none() && model.server.readable() == [false; 3]);
    model.server.destroy_qp(server.qp);

    let successor = Node::new(model.server_host.spawn().api(), SERVER, model.server.clock.clone());
    successor.id().bind(listener.local()).unwrap();
}

#[test]
fn a_crashed_host_tells_nobody_and_can_boot_again() {
    let mut model = simulated();
    model.connect(Terms::USUAL);
    model.server_host.crash();
    model.fabric.advance(Duration::from_secs(100));
    assert_eq!(model.client.readable(), [false; 3]);
    model.server_host.boot();
    let clock = model.client.clock.clone();
    model.pair.server = Node::new(model.server_host.spawn().api(), SERVER, clock);
    assert!(model.server_process.audit().is_empty());
    model.exchange(model.connect(Terms::USUAL).0);
}

#[test]
fn a_removed_device_completes_nothing_more_and_returns_with_a_new_context() {
    let mut model = simulated();
    let wildcard = model.client.listen([0; 4].into());
    let (client, server) = model.connect(Terms::USUAL);
    model.client.receive(5, 64..72).unwrap();
    server.qp.post(&[Wr::send(6, model.server.fill(0, b"in time"))]).unwrap();
    model.server.wc();
    post_send(&model, client);
    let device = model.client_host.device(0);
    device.remove();

    let removed: Vec<_> = std::iter::from_fn(|| model.client.cm_event()).collect();
    assert!(removed.iter().all(|event| event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL));
    let was_removed = |id: Id| removed.iter().any(|event| event.id.raw == id.raw);
    assert!(was_removed(client.id) && !was_removed(wildcard));
    assert_eq!(model.client.async_events(), [IBV_EVENT_DEVICE_FATAL]);
    assert_eq!(model.client.readable(), [false, true, true], "a hung-up descriptor stays ready");
    assert_eq!(client.qp.enter(IBV_QPS_ERR), Err(EIO));
    assert_eq!(model.client.register(0), Err(EIO));
    assert_eq!(model.client.id().bind((CLIENT, 0).into()), Err(EADDRNOTAVAIL));
    // SAFETY: the function has no preconditions.
    assert_eq!(made(unsafe { (model.client.api.rdma_create_event_channel)() }), Err(ENODEV));
    model.server.expect(RDMA_CM_EVENT_DISCONNECTED);
    model.fabric.advance(Duration::from_secs(1));
    assert_eq!(model.client.completion(), (5, IBV_WC_SUCCESS));
    assert_eq!(model.client.bytes(64..71), b"in time");
    assert!(model.client.poll().is_none());

    device.restore();
    let successor = Node::new(model.client.api, CLIENT, model.client.clock.clone());
    assert_ne!(successor.context, model.client.context);
    model.pair.client = successor;
    model.exchange(model.connect(Terms::USUAL).0);
}

#[test]
fn a_qp_that_fails_in_mid_message_returns_its_shared_buffer() {
    for last_wqe_reached in [true, false] {
        let model = Modelled::simulated(1, Config { last_wqe_reached, ..Config::default() });
        let (client, _) = model.connect(Terms::USUAL);
        model.server.receive(7, 0..MEMORY).unwrap();
        client.qp.post(&[Wr::send(1, model.client.buffer(0..MEMORY))]).unwrap();
        model.fabric.advance(Duration::from_micros(6));
        model.server_process.queue_pairs()[0].fail();
        assert_eq!(model.server.completion(), (7, IBV_WC_WR_FLUSH_ERR));
        let events = [IBV_EVENT_QP_FATAL, IBV_EVENT_QP_LAST_WQE_REACHED];
        assert_eq!(model.server.async_events(), events[..1 + usize::from(last_wqe_reached)]);
        assert_eq!(model.client.completion(), (1, IBV_WC_RETRY_EXC_ERR));
    }
}

#[test]
fn regions_and_queues_count_against_the_locked_memory_limit() {
    let model = simulated();
    let before = model.client_process.audit();
    assert!(before.registered_bytes == MEMORY && before.locked_bytes > MEMORY + 4096);
    model.client_process.limit_locked_memory(before.locked_bytes + 4096);
    assert_eq!(model.client.register(0), Err(ENOMEM));
    let qp = model.client.qp(Terms::USUAL);
    assert_eq!(model.client.create_qp(model.client.qp_init(Terms::USUAL)).err(), Some(ENOMEM));
    model.client.destroy_qp(qp);
    assert_eq!(model.client_process.audit(), before);
}

#[test]
fn chosen_calls_fail() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    model.client_process.fail_once(Verb::PostSend, 1, ENOMEM);
    let write = Wr::rdma(1, IBV_WR_RDMA_WRITE, ibv_sge::default(), (0, 0));
    assert_eq!(client.qp.post(&vec![write.clone(); 3]), Err((Some(1), ENOMEM)));
    assert_eq!(client.qp.post(&[write]), Ok(()));

    model.client_process.fail_at_random(Verb::RegMr, 0.5, EIO);
    let failures = |node: &Node| {
        (0..100).filter(|_| node.register(0).map(|mr| node.deregister(mr)) == Err(EIO)).count()
    };
    assert!((30..70).contains(&failures(&model.client)));
    assert_eq!(failures(&model.server), 0);
}

#[test]
fn qp_numbers_can_be_reused_at_once() {
    for reuse_qp_numbers in [true, false] {
        let model = Modelled::simulated(1, Config { reuse_qp_numbers, ..Config::default() });
        let first = model.client.qp(Terms::USUAL);
        let number = first.number();
        model.client.destroy_qp(first);
        assert_eq!(model.client.qp(Terms::USUAL).number() == number, reuse_qp_numbers);
    }
}

#[test]
fn each_rail_has_its_own_device_and_ipv6_works() {
    let fabric = std::rc::Rc::new(Fabric::simulated(1, Config::default()));
    let clock = Clock::Virtual(fabric.clone());
    let [client, server] = [("10.1.0.1", "fd00::1"), ("10.1.0.2", "fd00::2")].map(|(v4, v6)| {
        let host = fabric.add_host(v4.parse().unwrap());
        host.add_device(v6.parse().unwrap());
        host.device(0).port_down();
        Node::new(host.spawn().api(), v6.parse().unwrap(), clock.clone())
    });
    let pair = Pair { client, server };
    let port = pair.server.listen(pair.server.address).local().port();
    let id = pair.client.route_to((pair.server.address, port).into());
    pair.exchange(pair.establish(id, Terms::USUAL).0);
}
