//! TCP between hosts, and host names.

use std::fs;

use verbline::{Builder, Class, ClusterKey, ErrorKind, Node};

use crate::{
    support::{
        expect_error,
        probe::{ProbeClient, ProbeServer, Prober},
        relay::Relay,
        rig::{Rig, Side},
        until,
    },
    system::{FarHost, run},
};

async fn serve_on(host: &FarHost, builder: Builder) -> Node {
    let node = host.runtime().spawn(builder.start()).await.unwrap().unwrap();
    node.serve(ProbeServer::new(Prober::default())).unwrap();
    node
}

pub async fn traffic_that_leaves_the_host_is_encrypted(rig: &mut Rig) {
    const MARKER: &[u8] = b"buy 500 at the close";
    let (far, key) = (FarHost::new(), ClusterKey::generate().unwrap());
    for keyed in [false, true] {
        let tune = |node: Builder| if keyed { node.key(key.clone()) } else { node };
        let server = serve_on(&far, tune(Node::builder().trusted_network(true))).await;
        let address = server.listen(format!("tcp://{}:0", FarHost::V4)).await.unwrap();
        // Each relay hides the network from one end, so the other has to ask for encryption.
        let near_relay = Relay::start("127.0.0.1", &address);
        let far_relay = far.runtime().spawn(async move { Relay::start(FarHost::V4, &address) });
        for relay in [near_relay, far_relay.await.unwrap()] {
            let client = rig.connect(&relay.address, tune).await.unwrap();
            assert_eq!(client.echo(MARKER.into()).await.unwrap(), MARKER);
            assert_eq!((relay.saw(MARKER), client.as_ref().is_encrypted()), ([!keyed; 2], keyed));
        }
    }
}

pub async fn both_ends_mark_a_class_with_its_tos(rig: &mut Rig) {
    let class = |tos| move |node: Builder| node.class(Class::new("orders").tos(tos));
    let server = rig.server(class(0xa0)).await;
    let node = rig.node(Side::Client, class(0x60)).await;
    let _plain = node.connect(&server.address).await.unwrap();
    let _marked = node.connect_in("orders", &server.address).await.unwrap();
    let sockets = run("ss --tcp --numeric --tos state established").await;
    let words = sockets.split_whitespace();
    let mut marks: Vec<_> = words.filter_map(|word| word.strip_prefix("tos:")).collect();
    marks.sort_unstable();
    assert_eq!(marks, ["0", "0", "0x60", "0xa0"]);
}

pub async fn a_wildcard_serves_another_host_in_both_families(rig: &mut Rig) {
    let (far, key) = (FarHost::new(), ClusterKey::generate().unwrap());
    let _server = serve_on(&far, Node::builder().key(key.clone()).listen("[::]:7400")).await;
    for address in [format!("{}:7400", FarHost::V4), format!("[{}]:7400", FarHost::V6)] {
        let client = rig.connect(&address, |node| node.key(key.clone())).await.unwrap();
        let connection = client.as_ref();
        assert_eq!((connection.transport(), connection.is_encrypted()), ("tcp", true));
        assert!(
            connection.reason().contains(&format!("rdma://{address}")),
            "{}",
            connection.reason()
        );
        assert_eq!(client.divide(6, 3).await.unwrap(), 2);
    }
}

pub async fn a_name_is_resolved_afresh_for_each_session(rig: &mut Rig) {
    let hosts = tempfile::NamedTempFile::new().unwrap();
    run(&format!("mount --bind {} /etc/hosts", hosts.path().display())).await;
    let unknown = rig.connect("prices.test:7400", |node| node).await;
    expect_error(unknown, ErrorKind::Unreachable, "prices.test");

    // Nothing listens at the first address of each pair.
    fs::write(&hosts, "::1 prices.test\n127.0.0.2 prices.test\n").unwrap();
    let first = rig.server_at("tcp://127.0.0.2:7400", |node| node).await;
    let node = rig.node(Side::Client, |node| node).await;
    let client = ProbeClient::new(node.connect("prices.test:7400").await.unwrap());
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 1);

    fs::write(&hosts, "127.0.0.3 prices.test\n127.0.0.4 prices.test\n").unwrap();
    let _second = rig.server_at("127.0.0.4:7400", |node| node).await;
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 2);
    first.node.shutdown();
    until("the client has noticed", || node.stats().links == 0).await;
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 1);
    assert_eq!(client.as_ref().transport(), "shm");
}
