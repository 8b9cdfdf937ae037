//! Servers that are overloaded, unwell or draining.

use std::{cell::Cell, time::Duration};

use futures::{FutureExt, future::join_all};
use verbline::{ErrorKind, Health, Streaming};

use crate::support::{
    PATIENCE, expect_error,
    flow::{FlowClient, Then, read_out},
    pattern,
    probe::ProbeClient,
    rig::Rig,
    until, until_idle,
    witness::WitnessClient,
};

pub async fn an_overloaded_server_refuses_calls_and_reports_its_health(rig: &Rig) {
    let server = rig.server(|node| node.max_running_calls(2)).await;
    let connect = async || rig.connect(&server.address, |node| node).await.unwrap();
    let (busy, client) = (connect().await, connect().await);
    let meanwhile = async {
        server.prober.until_waiting(2).await;
        let stream = FlowClient::new(client.as_ref().clone()).download(Vec::new(), Then::End).await;
        for result in [client.record(1, Vec::new()).await.map(drop), stream.map(drop)] {
            let error = expect_error(result, ErrorKind::Overloaded, "max_running_calls of 2");
            assert!(!error.may_have_run());
        }
        assert_eq!(client.as_ref().health().await.unwrap(), Health::Serving);
        server.prober.permits.add_permits(2);
    };
    let waiting = join_all((0..2).map(|ticket| busy.wait_at_gate(ticket, Vec::new())));
    assert!(tokio::join!(waiting, meanwhile).0.iter().all(Result::is_ok));

    // Handlers that panic or are cancelled give their places back too.
    for _ in 0..3 {
        expect_error(client.panic(true).await, ErrorKind::Panicked, "");
        assert!(client.wait_at_gate(0, Vec::new()).now_or_never().is_none());
    }
    for health in [Health::NotServing, Health::Serving] {
        server.node.set_health(health);
        assert_eq!(client.as_ref().health().await.unwrap(), health);
    }
    assert_eq!(client.record(1, Vec::new()).await.unwrap(), 1);
}

pub async fn a_drain_under_load_leaves_no_call_in_doubt(rig: &Rig) {
    let server = rig.server(|node| node.engines(2)).await;
    let clients = join_all((0..3).map(|_| rig.connect(&server.address, |node| node))).await;
    let (made, succeeded) = (Cell::new(0_u64), Cell::new(0));
    let caller = async |caller: usize| {
        let (client, mut failures) = (clients[caller % 3].as_ref().unwrap(), 0);
        while failures < 3 {
            let number = made.replace(made.get() + 1);
            let padding = pattern(if caller < 2 { 30_000 } else { 20 }, number);
            let Err(error) = client.record(number, padding).await else {
                succeeded.set(succeeded.get() + 1);
                continue;
            };
            let kinds = [ErrorKind::ShuttingDown, ErrorKind::Unreachable];
            assert!(kinds.contains(&error.kind()) && !error.may_have_run(), "{error:?}");
            failures += 1;
        }
    };
    let drain = async {
        until("there is load", || succeeded.get() > 200).await;
        server.node.drain(PATIENCE / 2).await.unwrap();
    };
    tokio::join!(join_all((0..24).map(caller)), drain);
    assert_eq!(server.prober.recorded.lock().unwrap().len(), succeeded.get());
}

pub async fn a_drain_waits_for_calls_streams_and_notifications(rig: &Rig) {
    let (server, _node, client) = rig.trio(ProbeClient::new).await;
    let connection = client.as_ref();
    let (sender, upload) = Streaming::channel(1);
    let flow = FlowClient::new(connection.clone());
    let mut mirrored = flow.mirror(upload).await.unwrap();
    let mut call = client.wait_at_gate(7, Vec::new());
    assert!((&mut call).now_or_never().is_none());
    server.prober.until_waiting(1).await;
    // Its sender leaves, so no session holds the server up for it.
    let passer_by = WitnessClient::new(rig.dial(&server.address, |node| node).await.unwrap());
    passer_by.note_after_gate(1).await.unwrap();
    server.prober.until_waiting(2).await;
    drop(passer_by);

    let meanwhile = async {
        while connection.health().await.is_ok() {}
        let refused = [
            connection.health().await.map(drop),
            client.record(2, Vec::new()).await.map(drop),
            flow.download(Vec::new(), Then::End).await.map(drop),
            rig.dial(&server.address, |node| node).await.map(drop),
        ];
        for result in refused {
            assert!(!expect_error(result, ErrorKind::ShuttingDown, "another").may_have_run());
        }
        server.prober.permits.add_permits(1);
        assert_eq!(call.await.unwrap(), 7);
        sender.send(vec![1]).await.unwrap();
        assert_eq!(mirrored.next().await.unwrap().unwrap(), [1]);
        drop(sender);
        assert!(mirrored.next().await.is_none());
        until("the clients are seen off", || server.node.stats().clients == 0).await;
        server.prober.permits.add_permits(1);
    };
    tokio::join!(server.node.drain(PATIENCE / 2), meanwhile).0.unwrap();
    assert_eq!(*server.prober.notes.borrow(), [1]);
}

pub async fn a_drain_cuts_off_what_outlasts_its_limit(rig: &Rig) {
    let (server, _node, client) = rig.trio(ProbeClient::new).await;
    let flow = FlowClient::new(client.as_ref().clone());
    let stream = flow.download(Vec::new(), Then::Hang).await.unwrap();
    let drain = async {
        server.prober.until_waiting(1).await;
        server.node.drain(Duration::from_millis(20)).await
    };
    let (call, drained) = tokio::join!(client.wait_at_gate(7, Vec::new()), drain);
    expect_error(drained, ErrorKind::DeadlineExceeded, "cut off");
    for result in [call.map(drop), read_out(stream).await.1] {
        assert!(expect_error(result, ErrorKind::PeerLost, "shut down").may_have_run());
    }
    server.prober.until_waiting(0).await;
}

pub async fn a_drain_waits_for_the_nodes_own_calls_and_not_its_streams(rig: &Rig) {
    for call_ends in [true, false] {
        let (server, node, client) = rig.trio(ProbeClient::new).await;
        let flow = FlowClient::new(client.as_ref().clone());
        let _finished_and_unread = flow.download(vec![1], Then::End).await.unwrap();
        until_idle([&server.node]).await;
        let _endless = flow.download(Vec::new(), Then::Hang).await.unwrap();
        let mut call = client.wait_at_gate(7, Vec::new());
        assert!((&mut call).now_or_never().is_none());
        if call_ends {
            server.prober.permits.add_permits(1);
            node.drain(PATIENCE / 2).await.unwrap();
            assert_eq!(call.await.unwrap(), 7);
        } else {
            let drained = node.drain(Duration::from_millis(20)).await;
            expect_error(drained, ErrorKind::DeadlineExceeded, "cut off");
        }
    }
}
