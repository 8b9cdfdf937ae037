//! Traffic classes.

use std::cell::Cell;

use verbline::{Builder, Class, ErrorKind};

use crate::support::{
    expect_error,
    flow::{FlowClient, Tap, read_tap},
    pattern,
    probe::ProbeClient,
    rig::{Medium, Rig, Side},
    witness::WitnessClient,
};

fn classes(node: Builder) -> Builder {
    node.class(Class::new("bulk").priority(-1)).class(Class::new("orders").priority(1).tos(0xa0))
}

pub async fn each_class_has_a_link_and_a_service_level(rig: &Rig) {
    // The two ends need not rank their classes alike.
    let server =
        rig.server(|node| node.class(Class::new("orders")).class(Class::new("bulk"))).await;
    let node = rig.node(Side::Client, |node| classes(node).class(Class::new("logs"))).await;
    let mut connections = Vec::new();
    for (class, level) in [("orders", 5), ("bulk", 0), (Class::DEFAULT, 0)] {
        let connection = node.connect_in(class, &server.address).await.unwrap();
        let seen = WitnessClient::new(connection.clone()).look().await.unwrap();
        assert_eq!([connection.class(), seen.class], [class; 2]);
        assert_eq!([connection.transport(), &seen.transport], [rig.scheme(); 2]);
        match rig.medium {
            Medium::Shm | Medium::Tcp => assert_eq!(connection.service_level(), None),
            Medium::Model => assert_eq!(connection.service_level(), Some(level)),
            Medium::SoftRoce => assert!(connection.service_level().is_some()),
        }
        connections.push(connection);
    }
    assert_eq!([node.stats().links, server.node.stats().links], [3, 3]);

    let ours = node.connect_in("quotes", &server.address).await;
    expect_error(ours, ErrorKind::Config, "this node has no traffic class \"quotes\"");
    let theirs = node.connect_in("logs", &server.address).await;
    expect_error(theirs, ErrorKind::Refused, "the server has no traffic class `logs`");
}

pub async fn a_session_resumes_in_its_class(rig: &Rig) {
    let (server, node) = (rig.server(classes).await, rig.node(Side::Client, classes).await);
    let client = WitnessClient::new(node.connect_in("orders", &server.address).await.unwrap());
    let level = client.as_ref().service_level();
    client.as_ref().break_link();
    assert_eq!(client.look().await.unwrap().class, "orders");
    assert_eq!((node.stats().links_replaced, client.as_ref().service_level()), (1, level));
}

pub async fn urgent_and_bulk_traffic_do_not_starve_each_other(rig: &Rig) {
    let (server, node) = (rig.server(classes).await, rig.node(Side::Client, classes).await);
    let orders = ProbeClient::new(node.connect_in("orders", &server.address).await.unwrap());
    let bulk = node.connect_in("bulk", &server.address).await.unwrap();
    let mut items = FlowClient::new(bulk.clone()).mirror(Tap::default().open()).await.unwrap();
    let (bulk, large, unfinished) = (ProbeClient::new(bulk), pattern(300_000, 0), Cell::new(3));
    tokio::join!(
        keep_up(&unfinished, 30, async |_| assert_eq!(orders.divide(6, 3).await.unwrap(), 2)),
        keep_up(&unfinished, 2, async |_| assert!(
            bulk.echo(large.clone()).await.unwrap() == large
        )),
        keep_up(&unfinished, 300, async |item| read_tap(&mut items, item..item + 1).await),
    );
}

/// Takes `share` steps, and goes on until the others have taken theirs.
async fn keep_up(unfinished: &Cell<usize>, share: usize, mut step: impl AsyncFnMut(usize)) {
    for round in (0..).take_while(|_| unfinished.get() > 0) {
        step(round).await;
        unfinished.set(unfinished.get() - usize::from(round == share));
        tokio::task::yield_now().await;
    }
}
