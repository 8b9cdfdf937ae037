//! Faults of real devices and links, in the lab's guest.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use futures::future::join_all;
use verbline::{Builder, ErrorKind};

use crate::{
    support::{
        expect_error, pattern,
        probe::ProbeClient,
        rig::{Rig, Side},
        until,
    },
    system::{RailFault, run},
};

/// Makes numbered calls until `stop` is set, and checks that each ran once.
async fn numbered_calls(client: &ProbeClient, made: &Cell<u64>, stop: &Cell<bool>) {
    let caller = async |_| {
        while !stop.get() {
            let number = made.replace(made.get() + 1);
            let padding = pattern(if number.is_multiple_of(50) { 20_000 } else { 40 }, number);
            assert_eq!(client.record(number, padding).await.unwrap(), 1, "call {number} ran twice");
        }
    };
    join_all((0..16).map(caller)).await;
}

pub async fn connections_are_rc_queue_pairs_on_one_srq(rig: &mut Rig) {
    let (server, node) = (rig.server(|node| node).await, rig.node(Side::Client, |node| node).await);
    let connections = join_all((0..5).map(|_| node.connect(&server.address))).await;
    for connection in &connections {
        let client = ProbeClient::new(connection.clone().unwrap());
        assert!(client.as_ref().path().contains("rxe0b"), "{client:?}");
        assert_eq!(client.divide(6, 3).await.unwrap(), 2);
    }
    for device in ["rxe0", "rxe0b"] {
        let queue_pairs =
            run(&format!("rdma resource show qp link {device}/1 type RC state RTS")).await;
        let numbers: BTreeSet<_> =
            queue_pairs.lines().filter_map(|line| line.split(' ').nth(3)).collect();
        let queues = run(&format!("rdma resource show srq dev {device}")).await;
        println!("{queue_pairs}{queues}");
        assert_eq!((numbers.len(), queues.lines().count()), (5, 1));
    }
}

pub async fn packet_loss_is_invisible(rig: &mut Rig) {
    let (server, client) = rig.pair().await;
    let (made, stop) = Default::default();
    let fault = async {
        let loss = RailFault::lose(5).await;
        let before = Cell::get(&made);
        until("calls have crossed", || Cell::get(&made) > before + 500).await;
        drop(loss);
        Cell::set(&stop, true);
    };
    tokio::join!(numbered_calls(&client, &made, &stop), fault);
    assert_eq!(server.prober.recorded.lock().unwrap().len() as u64, made.get());
}

pub async fn a_blackout_that_kills_the_queue_pair_is_invisible(rig: &mut Rig) {
    // On a busy host, the guest can take seconds to end the blackout.
    let patient = |node: Builder| node.peer_timeout(Duration::from_secs(6));
    let (server, node) = (rig.server(patient).await, rig.node(Side::Client, patient).await);
    let client = ProbeClient::new(node.connect(&server.address).await.unwrap());
    let (made, stop) = Default::default();
    let fault = async {
        let loss = RailFault::lose(100).await;
        until("the adapter has given up", || node.stats().links == 0).await;
        drop(loss);
        until("the session has resumed", || node.stats().links_replaced > 0).await;
        Cell::set(&stop, true);
    };
    tokio::join!(numbered_calls(&client, &made, &stop), fault);
    assert_eq!(server.prober.recorded.lock().unwrap().len() as u64, made.get());
}

pub async fn a_lasting_blackout_fails_the_calls_and_heals(rig: &mut Rig) {
    let (_server, client) = rig.pair().await;
    let loss = RailFault::lose(100).await;
    let result = client.record(1, Vec::new()).await;
    drop(loss);
    assert!(
        expect_error(result, ErrorKind::PeerLost, "silent for peer_timeout (3s)").may_have_run()
    );
    assert_eq!(client.record(2, Vec::new()).await.unwrap(), 1);
}

pub async fn deleting_a_device_fails_only_its_calls(rig: &mut Rig) {
    let (_other_server, other_rail) = rig.pair().await;
    rig.rail = 1;
    let (server, client) = rig.pair().await;
    let delete = async {
        client.arrivals(1).await.unwrap();
        // This returns only once the node has let go of the device.
        run("rdma link delete rxe1b").await;
    };
    let (result, _) = tokio::join!(client.wait_at_gate(7, Vec::new()), delete);
    run("rdma link add rxe1b type rxe netdev eth1b").await;
    assert!(expect_error(result, ErrorKind::PeerLost, "").may_have_run());
    server.prober.until_waiting(0).await;
    assert_eq!(other_rail.divide(6, 3).await.unwrap(), 2);
}
