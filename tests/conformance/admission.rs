//! Who gets in.

use std::time::Duration;

use futures::future::join_all;
use verbline::{Builder, ClusterKey, ErrorKind};

use crate::support::{
    expect_error,
    rig::{Rig, Side},
    tamper::{self, Mode, Tamperer},
    until,
};

pub async fn keys_must_match(rig: &Rig) {
    let (key, other) = (ClusterKey::generate().unwrap(), ClusterKey::generate().unwrap());
    let with = |key: &ClusterKey| {
        let key = key.clone();
        |node: Builder| node.key(key).trusted_network(false)
    };
    let (keyed, open) = (rig.server(with(&key)).await, rig.server(|node| node).await);
    let refusals = [
        (rig.connect(&keyed.address, with(&other)).await, "different cluster keys"),
        (rig.connect(&keyed.address, |node| node).await, "needs a cluster key"),
        (rig.connect(&open.address, with(&key)).await, "the server has none"),
    ];
    for (result, cause) in refusals {
        expect_error(result, ErrorKind::Refused, cause);
    }
    assert_eq!((keyed.node.stats().clients, open.node.stats().clients), (0, 0));
    let client = rig.connect(&keyed.address, with(&key)).await.unwrap();
    assert_eq!(client.divide(6, 3).await.unwrap(), 2);
}

pub async fn a_foreign_protocol_is_turned_away(rig: &Rig) {
    let (server, client) = rig.pair().await;
    let stranger = Tamperer::start(rig, Side::Client, Mode::Garbage(b'G'));
    let result = stranger.node.connect("server", vec![tamper::parse(&server.address)]).await;
    expect_error(result, ErrorKind::Refused, "does not speak verbline");
    assert_eq!(server.node.stats().clients, 1);
    assert_eq!(client.divide(6, 3).await.unwrap(), 2);
}

pub async fn half_open_links_are_bounded(rig: &Rig) {
    let limit = Duration::from_secs(1);
    let server = rig.server(|node| node.max_half_open(2).connect_timeout(limit)).await;
    let mute = Tamperer::start(rig, Side::Client, Mode::Mute);
    let dials = (0..4).map(|_| mute.node.connect("server", vec![tamper::parse(&server.address)]));
    let watch_links = until("for ever", || {
        let stats = server.node.stats();
        assert!(stats.links - stats.clients <= 2, "{stats:?}");
        false
    });
    tokio::select! {
        () = watch_links => {}
        results = join_all(dials) => for result in results {
            // The server, whose limit is the shorter, is the one that ends each attempt.
            expect_error(result, ErrorKind::Unreachable, "cut short");
        }
    }
    let client = rig.connect(&server.address, |node| node).await.unwrap();
    assert_eq!(client.divide(6, 3).await.unwrap(), 2);
}

pub async fn nobody_listening_is_reported(rig: &Rig) {
    let address = rig.server(|node| node).await.address;
    expect_error(rig.connect(&address, |node| node).await, ErrorKind::Unreachable, &address);
}
