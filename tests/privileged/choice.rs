//! Which transport a plain address ends up on. Both ends are on one host, so a server that stands
//! for a remote one does not listen on shared memory.

use std::collections::BTreeSet;

use verbline::{Builder, ClusterKey, Connection, ErrorKind};
use verbline_ib_model::Network;

use crate::{
    support::{
        PATIENCE, expect_error, logs, pattern,
        probe::ProbeClient,
        rig::{Rig, Server, Side, allowed_cores},
    },
    system::{MANAGEMENT, RailFault},
};

/// Checks that calls cross `connection`, on that transport and with these parts in its reason.
async fn check(connection: &Connection, transport: &str, parts: &[&str]) {
    let reason = connection.reason();
    assert_eq!(connection.transport(), transport, "{reason}");
    assert!(parts.iter().all(|part| reason.contains(part)), "{reason}");
    let echoed = ProbeClient::new(connection.clone()).echo(pattern(20_000, 0)).await;
    assert!(echoed.unwrap() == pattern(20_000, 0));
}

/// A server with RDMA, and a plain address at which it has only TCP.
async fn managed(rig: &Rig, tune: impl FnOnce(Builder) -> Builder) -> (Server, String) {
    let server = rig.server(tune).await;
    let address = server.node.listen("tcp://127.0.0.1:0").await.unwrap();
    (server, address.replace("tcp://", ""))
}

pub async fn a_plain_address_takes_the_fastest_transport_and_says_why(rig: &mut Rig) {
    logs::capture();
    let address = format!("{}:7400", rig.ip(Side::Server));
    let [shm, rdma, tcp] = ["shm", "rdma", "tcp"].map(|scheme| format!("{scheme}://{address}"));
    // In the guest, the first use of RDMA can take seconds.
    let patient = |node: Builder| node.connect_timeout(PATIENCE / 2);
    let dial = async |address: &str| rig.dial(address, patient).await.unwrap();
    let without_tcp =
        async |address: &str| rig.dial(address, |node| patient(node).tcp_fallback(false)).await;

    let server = rig.server_at(&tcp, patient).await;
    check(&dial(&address).await, "tcp", &[&shm, &rdma]).await;
    logs::until_logged(&["INFO", "fell back to TCP", &rdma]).await;
    let forbidden =
        expect_error(without_tcp(&address).await, ErrorKind::Unreachable, "tcp_fallback");
    assert!(forbidden.to_string().contains(&rdma), "{forbidden}");
    check(&without_tcp(&tcp).await.unwrap(), "tcp", &["the address names it"]).await;

    server.node.listen(&rdma).await.unwrap();
    check(&dial(&address).await, "rdma", &[&shm]).await;
    server.node.listen(&shm).await.unwrap();
    check(&dial(&address).await, "shm", &["fastest"]).await;

    let everywhere = rig.server_at(&format!("{}:0", rig.ip(Side::Server)), |node| node).await;
    for scheme in ["shm", "rdma", "tcp"] {
        check(&dial(&format!("{scheme}://{}", everywhere.address)).await, scheme, &[]).await;
    }
}

pub async fn a_management_address_leads_to_the_rdma_subnet(rig: &mut Rig) {
    let two_engines = |node: Builder| node.cores([allowed_cores()[0]; 2]);
    let server = rig.server_at("rdma://0.0.0.0:0", two_engines).await;
    let address = server.node.listen(format!("tcp://{MANAGEMENT}:0")).await.unwrap();
    let address = address.replace("tcp://", "");
    let mut threads = BTreeSet::new();
    for falls_back in [true, false] {
        let client = rig.connect(&address, |node| node.tcp_fallback(falls_back)).await.unwrap();
        check(client.as_ref(), "rdma", &["the server named this address"]).await;
        client.as_ref().break_link();
        threads.insert(client.thread_name().await.unwrap());
        check(client.as_ref(), "rdma", &["the server named this address"]).await;
    }
    assert_eq!(threads.len(), 2, "both sessions went to one engine");
}

pub async fn a_server_may_advertise_other_addresses(rig: &mut Rig) {
    let ip = rig.ip(Side::Server);
    let tune = |node: Builder| node.advertise((ip, 7409).into()).advertise((ip, 0).into());
    let (_server, address) = managed(rig, tune).await;
    let connection = rig.dial(&address, |node| node).await.unwrap();
    check(&connection, "rdma", &[&format!("rdma://{ip}:7409")]).await;
}

pub async fn a_stranger_at_an_advertised_address_gets_no_call(rig: &mut Rig) {
    logs::capture();
    let [ours, theirs] = [(); 2].map(|()| ClusterKey::generate().unwrap());
    for (key, why) in [(&ours, "another node answers"), (&theirs, "different cluster keys")] {
        let stranger = rig.server(|node| node.key(key.clone())).await;
        let its_address = stranger.address.replace("rdma://", "").parse().unwrap();
        let tune = |node: Builder| node.key(ours.clone()).advertise(its_address);
        let (server, address) = managed(rig, tune).await;
        let connection = rig.dial(&address, |node| node.key(ours.clone())).await.unwrap();
        check(&connection, "tcp", &[why]).await;
        assert_eq!([server.node.stats().clients, stranger.node.stats().clients], [1, 0]);
        logs::until_logged(&["WARN", "fell back to TCP", &address]).await;
    }
}

pub async fn a_path_that_drops_long_packets_fails_the_probe(rig: &mut Rig) {
    let (_server, address) = managed(rig, |node| node).await;
    let _fault = if let Some(fabric) = rig.fabric() {
        fabric.set_network(Network { longest_payload: 900, ..Network::INSTANT });
        None
    } else {
        Some(RailFault::lose_long_packets().await)
    };
    let connection = rig.dial(&address, |node| node).await;
    check(&connection.unwrap(), "tcp", &["small packets cross the path", "MTU"]).await;
}

pub async fn requiring_encryption_rules_out_rdma(rig: &mut Rig) {
    let key = ClusterKey::generate().unwrap();
    let keyed = |node: Builder| node.key(key.clone());
    let strict = |node: Builder| keyed(node).require_encryption(true);
    let (server, address) = managed(rig, keyed).await;
    let connection = rig.dial(&address, keyed).await.unwrap();
    assert_eq!((connection.transport(), connection.is_encrypted()), ("rdma", false));
    let connection = rig.dial(&address, strict).await.unwrap();
    assert_eq!((connection.transport(), connection.is_encrypted()), ("tcp", true));
    expect_error(rig.dial(&server.address, strict).await, ErrorKind::Config, "cannot be encrypted");

    let server = rig.server_at(&format!("{}:0", rig.ip(Side::Server)), strict).await;
    let forced = rig.dial(&format!("rdma://{}", server.address), keyed).await;
    expect_error(forced, ErrorKind::Unreachable, "");
    let listened = server.node.listen(rig.new_address()).await;
    expect_error(listened, ErrorKind::Config, "cannot be encrypted");
}
