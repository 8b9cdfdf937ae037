//! Streams that run their course.

use futures::future::join_all;
use verbline::{CallError, Streaming};

use crate::support::{
    flow::{FlowClient, ITEM, Refusal, Tap, Then, chunks, read_out, read_tap, source},
    pattern,
    probe::ProbeClient,
    rig::{Rig, Side},
    until, until_idle,
};

/// The first window, doubled once, and one batch are 128 KiB.
const MOST_AHEAD: usize = (256 << 10) / ITEM;

pub async fn items_keep_their_order_and_content(rig: &Rig) {
    let (server, node, client) = rig.trio(FlowClient::new).await;
    let many: Vec<_> = (0..3000).map(|number| number % 7).collect();
    // Around a piece and the first window, and over the largest window.
    let mixed = [0, 1, 8170, 0, 32_763, 32_768, 2 << 20, 3, 0];
    for lengths in [&[][..], &[0], &many, &mixed] {
        let (sent, upload) = (chunks(lengths), || source(lengths, Then::End));
        let (items, end) =
            read_out(client.download(lengths.into(), Then::End).await.unwrap()).await;
        assert!(items == sent && end.is_ok(), "download: {end:?}");
        let (items, end) = read_out(client.mirror(upload()).await.unwrap()).await;
        assert!(items == sent && end.is_ok(), "both ways: {end:?}");
        let start = pattern(lengths.len() * 10, 1);
        assert!(
            client.join(upload(), start.clone()).await.unwrap() == [start, sent.concat()].concat()
        );
    }
    until_idle([&server.node, &node]).await;
}

pub async fn two_streams_hold_a_dialogue(rig: &Rig) {
    let (_server, _node, client) = rig.trio(FlowClient::new).await;
    let (questions, upload) = Streaming::channel(1);
    let mut answers = client.mirror(upload).await.unwrap();
    for round in 0..50 {
        questions.send(vec![round]).await.unwrap();
        assert_eq!(answers.next().await.unwrap().unwrap(), [round]);
    }
    drop(questions);
    assert!(answers.next().await.is_none());
}

pub async fn an_unread_stream_holds_back_only_its_own_source(rig: &Rig) {
    let ((server, _node, client), tap) = (rig.trio(FlowClient::new).await, Tap::default());
    let mut unread = client.subscribe("tap".into()).await.unwrap();
    let other_traffic = async {
        server.prober.until_waiting(1).await;
        until("both sources run", || tap.produced().min(server.prober.tap.produced()) > 0).await;
        let mut other = client.mirror(Tap::default().open()).await.unwrap();
        read_tap(&mut other, 0..2 * MOST_AHEAD).await;
        assert_eq!(ProbeClient::new(client.as_ref().clone()).divide(6, 3).await.unwrap(), 2);
        let ahead = [tap.produced(), server.prober.tap.produced()];
        assert!(ahead.iter().all(|&items| items <= MOST_AHEAD), "{ahead:?}");
        server.prober.permits.add_permits(1);
    };
    let (taken, ()) =
        tokio::join!(client.take_after_gate(tap.open(), 2 * MOST_AHEAD), other_traffic);
    taken.unwrap();
    read_tap(&mut unread, 0..2 * MOST_AHEAD).await;
}

pub async fn a_typed_error_comes_in_place_of_a_stream(rig: &Rig) {
    let (server, node, client) = rig.trio(FlowClient::new).await;
    // The longer name makes both the request and the error large messages.
    for feed in ["rates".to_owned(), "x".repeat(20_000)] {
        let refusal = client.subscribe(feed.clone()).await.unwrap_err();
        assert!(matches!(refusal, CallError::Application(Refusal::NoSuchFeed(it)) if it == feed));
    }
    until_idle([&server.node, &node]).await;
}

pub async fn a_received_stream_can_be_sent_on(rig: &Rig) {
    let ((first, _node, client), (second, next)) =
        (rig.trio(FlowClient::new).await, rig.pair().await);
    first.prober.next.set(next).unwrap();
    let lengths = [5, 200_000, 0, 9];
    let (items, end) = read_out(client.forward(source(&lengths, Then::End)).await.unwrap()).await;
    assert!(items == chunks(&lengths) && end.is_ok(), "{end:?}");

    let download = client.download(lengths.into(), Then::End).await.unwrap();
    assert!(client.join(download, Vec::new()).await.unwrap() == chunks(&lengths).concat());
    let cut_short = client.download(lengths.into(), Then::Fail).await.unwrap();
    assert!(matches!(client.join(cut_short, Vec::new()).await, Err(CallError::Rpc(_))));

    let tap = Tap::default();
    read_tap(&mut client.forward(tap.open()).await.unwrap(), 0..10).await;
    tap.until_closed().await;
    until_idle([&first.node, &second.node]).await;
}

pub async fn many_streams_share_a_link_with_large_messages(rig: &Rig) {
    let server = rig.server(|node| node.max_concurrent_calls(24)).await;
    let node = rig.node(Side::Client, |node| node).await;
    let connection = node.connect(&server.address).await.unwrap();
    let (client, probe) = (FlowClient::new(connection.clone()), ProbeClient::new(connection));
    let stream = async |number| {
        let lengths = [number, 40_000, number];
        let (items, end) =
            read_out(client.mirror(source(&lengths, Then::End)).await.unwrap()).await;
        assert!(items == chunks(&lengths) && end.is_ok(), "stream {number}: {end:?}");
    };
    let call = async |seed| {
        assert!(probe.echo(pattern(300_000, seed)).await.unwrap() == pattern(300_000, seed));
    };
    tokio::join!(join_all((0..40).map(stream)), join_all((0..4).map(call)));
    until_idle([&server.node, &node]).await;
}

pub async fn killing_the_queue_pair_loses_no_item(rig: &Rig) {
    let (_server, node, client) = rig.trio(FlowClient::new).await;
    let mut items = client.mirror(Tap::default().open()).await.unwrap();
    for round in 0..5 {
        read_tap(&mut items, round * 100..(round + 1) * 100).await;
        client.as_ref().break_link();
        until("the session has resumed", || node.stats().links_replaced > round as u64).await;
    }
    // More than can have been on its way.
    read_tap(&mut items, 500..3500).await;
}
