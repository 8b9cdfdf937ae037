//! Links on a rail that fails. Each test makes a rail of its own to break, which takes root.

mod rig;

use std::{
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use rig::*;
use verbline_core::transport::*;

fn main() {
    run_in_lab(tests![
        a_dead_path_fails_a_send_in_half_a_second,
        an_unanswered_dial_ends_at_its_deadline,
        an_interface_with_no_device_is_neither_dialled_nor_advertised,
        ends_with_different_mtus_agree,
        links_that_die_in_mid_packet_do_not_use_up_the_srq,
        a_port_that_goes_down_fails_the_idle_links_of_every_node,
        a_removed_device_is_released_and_usable_when_it_returns,
        a_node_with_no_link_left_releases_a_removed_device,
    ]);
}

/// Two interfaces joined by a veth, each with a device of the same name.
struct Rail {
    number: u8,
}

impl Rail {
    fn new() -> Self {
        let is_free = |number: &u8| !Path::new(&format!("/sys/class/net/server{number}")).exists();
        let rail = Self { number: (100..).find(is_free).unwrap() };
        rail.shell(
            "ip link add $server address 52:54:00:77:ff:01 up type veth \
                 peer $client address 52:54:00:77:ff:02
             ip link set $client up
             ip address add $subnet.1/24 dev $server
             ip address add $subnet.2/24 dev $client
             ip neighbour add $subnet.2 lladdr 52:54:00:77:ff:02 dev $server
             ip neighbour add $subnet.1 lladdr 52:54:00:77:ff:01 dev $client
             rdma link add $server type rxe netdev $server
             rdma link add $client type rxe netdev $client",
        );
        rail
    }

    fn shell(&self, script: &str) {
        let n = self.number;
        shell(&format!("set -e; server=server{n} client=client{n} subnet=10.77.{n}; {script}"));
    }

    fn client(&self) -> Node {
        Node::new(&[&format!("10.77.{}.2", self.number)], None)
    }

    fn pair(&self, server_pool_bytes: Option<usize>) -> Pair {
        let address = format!("10.77.{}.1:0", self.number);
        Pair::between(self.client(), Node::server(&address, server_pool_bytes))
    }

    /// The command returns only when the nodes have let go of the device.
    fn remove_server_device<const N: usize>(&self, mut nodes: [&mut Node; N]) {
        let device = format!("server{}", self.number);
        let mut removal = Command::new("rdma").args(["link", "delete", &device]).spawn().unwrap();
        let deadline = Instant::now() + PATIENCE;
        while removal.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "the device is still held");
            nodes.iter_mut().for_each(|node| _ = node.turn());
            thread::yield_now();
        }
        assert!(removal.wait().unwrap().success());
    }
}

const LOSE_ALL: &str = "tc qdisc add dev $client root netem loss 100%";
const HEAL: &str = "tc qdisc delete dev $client root";

fn a_dead_path_fails_a_send_in_half_a_second() {
    let rail = Rail::new();
    let mut pair = rail.pair(None);
    let Pair { client, at_client, .. } = &mut pair;
    rail.shell(LOSE_ALL);
    let start = Instant::now();
    while client.engine.send(*at_client, &packet(0, MIN_PACKET), Doorbell::Now) {}
    assert_fault(&client.await_closed(*at_client), FaultKind::Lost, &["stopped answering"]);
    assert!((400..2000).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());

    rail.shell(HEAL);
    pair.reconnect();
    pair.exchange();
}

fn an_unanswered_dial_ends_at_its_deadline() {
    let rail = Rail::new();
    let mut pair = rail.pair(None);
    rail.shell(LOSE_ALL);
    let start = Instant::now();
    pair.client.dial(pair.address, 0, Duration::from_secs(1));
    run_until([&mut pair.client], |[client]| !client.engine.failures.is_empty());
    assert_fault(&pair.client.engine.failures.remove(0), FaultKind::Lost, &["did not answer"]);
    assert!((1000..3000).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());

    rail.shell(HEAL);
    pair.reconnect();
}

fn ends_with_different_mtus_agree() {
    let rail = Rail::new();
    rail.shell("ip link set $client mtu 4200");
    rail.pair(None).exchange();
}

fn links_that_die_in_mid_packet_do_not_use_up_the_srq() {
    let rail = Rail::new();
    let mut pair = rail.pair(SMALLEST_POOL);
    let Pair { client, server, address, at_client, at_server } = &mut pair;
    // Drops the frames of 512 to 767 bytes: the tail of `cut_short`, and nothing else.
    rail.shell(
        "tc qdisc add dev $client root handle 1: prio
         tc qdisc add dev $client parent 1:3 netem loss 100%
         tc filter add dev $client parent 1: protocol ip u32 match u16 0x200 0xff00 at 2 flowid 1:3",
    );
    let cut_short = packet(0, 1024 + 600);
    let small: Vec<_> = (0..40).map(|n| packet(n, 57)).collect();
    // More deaths than the server has buffers.
    for _ in 0..24 {
        let (doomed_at_client, doomed_at_server) = connect(client, server, *address);
        assert!(client.engine.send(doomed_at_client, &cut_short, Doorbell::Now));
        transfer((client, *at_client), (server, *at_server), &small);
        assert!(server.link(doomed_at_server).packets.is_empty());
        server.engine.close(doomed_at_server, Close::Abort);
        client.engine.close(doomed_at_client, Close::Abort);
    }
    pair.exchange();
}

fn a_port_that_goes_down_fails_the_idle_links_of_every_node() {
    let rail = Rail::new();
    let mut pairs = [rail.pair(None), rail.pair(None)];
    let mut elsewhere = Pair::new("10.77.0.1:0", None);
    rail.shell("ip link set $server down");
    for Pair { server, at_server, .. } in &mut pairs {
        assert_fault(&server.await_closed(*at_server), FaultKind::Lost, &["port 1 went down"]);
    }
    elsewhere.exchange();
}

fn a_removed_device_is_released_and_usable_when_it_returns() {
    let rail = Rail::new();
    let (mut pair, mut neighbour) = (rail.pair(None), rail.pair(None));
    let mut elsewhere = Pair::new("10.77.0.1:0", None);
    pair.exchange();
    // The links are left unclosed: the device must not wait for core.
    rail.remove_server_device([&mut pair.server, &mut neighbour.server]);
    assert_fault(&pair.server.await_closed(pair.at_server), FaultKind::Lost, &["was removed"]);
    pair.client.await_closed(pair.at_client);
    elsewhere.exchange();

    rail.shell("rdma link add $server type rxe netdev $server");
    let deadline = Instant::now() + PATIENCE;
    while let Err(fault) = try_connect(&mut pair.client, &mut pair.server, pair.address) {
        assert!(fault.kind == FaultKind::NoListener && Instant::now() < deadline, "{fault}");
    }
    pair.reconnect();
    pair.exchange();
}

fn a_node_with_no_link_left_releases_a_removed_device() {
    let rail = Rail::new();
    let (mut client, (mut server, wildcard)) = (rail.client(), Node::server("0.0.0.0:0", None));
    let address = format!("10.77.{}.1:{}", rail.number, wildcard.port()).parse().unwrap();
    let (at_client, _) = connect(&mut client, &mut server, address);
    client.engine.close(at_client, Close::Abort);
    let has_qp = format!("rdma resource show qp link server{}/1 type RC", rail.number);
    run_until([&mut client, &mut server], |_| shell(&has_qp).is_empty());
    rail.remove_server_device([&mut server]);
}

fn an_interface_with_no_device_is_neither_dialled_nor_advertised() {
    shell(
        "set -e
         ip netns add plain
         ip link add plain up type veth peer plain netns plain
         ip address add 10.77.99.1/24 dev plain
         ip -netns plain address add 10.77.99.2/24 dev plain
         ip -netns plain link set plain up",
    );
    let (mut node, wildcard) = Node::server("0.0.0.0:0", None);
    let advertised = node.transport.advertised();
    let is_advertised = |ip: [u8; 4]| advertised.contains(&(ip, wildcard.port()).into());
    assert!(is_advertised([10, 77, 0, 1]) && !is_advertised([10, 77, 99, 1]), "{advertised:?}");

    // The neighbour is unknown at first, and then known.
    for _ in 0..2 {
        node.dial("10.77.99.2:7400".parse().unwrap(), 0, PATIENCE / 2);
        run_until([&mut node], |[node]| !node.engine.failures.is_empty());
        let fault = node.engine.failures.remove(0);
        assert_fault(&fault, FaultKind::Unavailable, &["no RDMA route to 10.77.99.2"]);
    }
    shell("ip netns delete plain");
}
