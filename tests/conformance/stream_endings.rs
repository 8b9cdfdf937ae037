//! Streams that are cut short, which must never look like a clean end.

use std::time::Duration;

use verbline::{CallError, Error, ErrorKind, Streaming};

use crate::support::{
    expect_error,
    flow::{FlowClient, Tap, Then, chunks, read_out, read_tap, source},
    process::ServerProcess,
    rig::{Rig, Server, Side},
    until, until_idle,
};

fn rpc<T, E: std::fmt::Debug>(result: Result<T, CallError<E>>) -> Result<(), Error> {
    result.map(drop).map_err(|error| match error {
        CallError::Rpc(error) => error,
        CallError::Application(error) => panic!("the handler answered {error:?}"),
    })
}

/// Waits for this many uploads to end at the server, and returns how the last one did.
async fn upload_end(server: &Server, count: usize) -> Result<(), ErrorKind> {
    server.prober.upload_ends.subscribe().wait_for(|it| it.len() == count).await.unwrap()[count - 1]
}

pub async fn dropping_either_end_stops_the_other(rig: &Rig) {
    let ((server, node, client), tap) = (rig.trio(FlowClient::new).await, Tap::default());
    read_tap(&mut client.subscribe("tap".into()).await.unwrap(), 0..3).await;
    server.prober.tap.until_closed().await;
    read_tap(&mut client.mirror(tap.open()).await.unwrap(), 0..3).await;
    tap.until_closed().await;

    // Neither source has an item ready, so only the drop can wake them.
    let (sender, silent) = Streaming::channel(1);
    drop(client.mirror(silent).await.unwrap());
    sender.closed().await;
    drop(client.download(Vec::new(), Then::Hang).await.unwrap());

    server.prober.permits.add_permits(1);
    client.take_after_gate(tap.open(), 3).await.unwrap();
    tap.until_closed().await;

    until_idle([&server.node, &node]).await;
    tokio::select! {
        result = client.join(source(&[1], Then::Hang), Vec::new()) => panic!("{result:?}"),
        () = until("it is accepted", || server.node.stats().streams == 1) => {}
    }
    assert_eq!(upload_end(&server, 1).await, Err(ErrorKind::Aborted));
    until_idle([&server.node, &node]).await;
}

pub async fn a_failing_source_or_handler_ends_with_an_error(rig: &Rig) {
    let (server, node, client) = rig.trio(FlowClient::new).await;
    let lengths = [3, 100_000];
    let cases = [
        (Then::Fail, ErrorKind::Aborted, ErrorKind::Overloaded, "ran dry"),
        (Then::Panic, ErrorKind::Panicked, ErrorKind::Panicked, "panicked"),
    ];
    for (uploads, (then, of_server, of_client, text)) in (1..).zip(cases) {
        let (items, end) = read_out(client.download(lengths.into(), then).await.unwrap()).await;
        assert!(items == chunks(&lengths));
        assert!(expect_error(end, of_server, text).may_have_run());

        let joined = rpc(client.join(source(&lengths, then), Vec::new()).await);
        assert!(expect_error(joined, of_client, text).may_have_run());
        assert_eq!(upload_end(&server, uploads).await, Err(ErrorKind::Aborted));

        let mirrored = async { read_out(client.mirror(source(&lengths, then)).await?).await.1 };
        assert!(expect_error(mirrored.await, of_client, text).may_have_run());
    }
    let panicked = client.panic_after_an_item(Tap::default().open()).await;
    assert!(expect_error(panicked, ErrorKind::Panicked, "Flow.panic_after_an_item").may_have_run());
    until_idle([&server.node, &node]).await;
}

pub async fn an_item_over_either_limit_ends_with_an_error(rig: &Rig) {
    // The second is short enough to arrive all at once.
    for (limit, len) in [(50_000, 60_000), (1000, 2000)] {
        for [at_server, at_client] in [[limit, 1 << 20], [1 << 20, limit]] {
            let server = rig.server(|node| node.max_message_size(at_server)).await;
            let client = rig.dial(&server.address, |node| node.max_message_size(at_client)).await;
            let (client, lengths) = (FlowClient::new(client.unwrap()), [9, len, 9]);
            let download = client.download(lengths.into(), Then::End).await.unwrap();
            let (items, end) = read_out(download).await;
            assert!(items == chunks(&[9]), "{} items came", items.len());
            assert!(expect_error(end, ErrorKind::TooLarge, "max_message_size").may_have_run());

            match client.join(source(&lengths, Then::End), Vec::new()).await.map(drop) {
                Err(CallError::Application(kind)) => assert_eq!(kind, "TooLarge"),
                other => _ = expect_error(rpc(other), ErrorKind::TooLarge, "an item"),
            }
            assert!(upload_end(&server, 1).await.is_err());
        }
    }
}

pub async fn a_peer_that_leaves_ends_its_streams_with_an_error(rig: &Rig) {
    let (server, node, client) = rig.trio(FlowClient::new).await;
    let leave = async {
        until("it is accepted", || server.node.stats().streams == 1).await;
        node.shutdown();
    };
    let (joined, ()) = tokio::join!(client.join(source(&[1], Then::Hang), Vec::new()), leave);
    assert!(expect_error(rpc(joined), ErrorKind::Closed, "shut down").may_have_run());
    assert_eq!(upload_end(&server, 1).await, Err(ErrorKind::PeerLost));
    until_idle([&server.node, &node]).await;
}

pub async fn a_killed_server_ends_its_streams_with_an_error(rig: &Rig) {
    let mut server = ServerProcess::start(&rig.new_address());
    let (node, tap) = (rig.node(Side::Client, |node| node).await, Tap::default());
    let client = FlowClient::new(node.connect(&server.address).await.unwrap());
    let mut busy = client.mirror(tap.open()).await.unwrap();
    let quiet = client.download(Vec::new(), Then::Hang).await.unwrap();
    read_tap(&mut busy, 0..100).await;
    server.kill();
    for stream in [busy, quiet] {
        assert!(
            expect_error(read_out(stream).await.1, ErrorKind::PeerLost, "Flow.").may_have_run()
        );
    }
    tap.until_closed().await;
    until_idle([&node]).await;
}

pub async fn the_usual_timeout_covers_only_the_servers_turns(rig: &Rig) {
    let (server, node, patient) = rig.trio(FlowClient::new).await;
    let late = |result: Result<(), Error>| {
        assert!(expect_error(result, ErrorKind::DeadlineExceeded, "timeout").may_have_run());
    };
    let hasty = FlowClient::new(patient.as_ref().with_timeout(Duration::from_millis(20)));
    late(hasty.subscribe_after_gate().await.map(drop));
    late(hasty.take_after_gate(source(&[], Then::End), 0).await);
    let limited = patient.download(vec![1], Then::Hang).timeout(Duration::from_millis(20));
    late(async { read_out(limited.await?).await.1 }.await);
    until_idle([&server.node, &node]).await;

    // Streams that idle for longer than that timeout, which a call that times out measures.
    let timeout = Duration::from_millis(1500);
    let client = FlowClient::new(patient.as_ref().with_timeout(timeout));
    let mut download = client.subscribe("tap".into()).await.unwrap();
    let (sender, upload) = Streaming::channel(1);
    let pause = async {
        until("both are accepted", || server.node.stats().streams == 2).await;
        late(client.subscribe_after_gate().await.map(drop));
        sender.send(vec![7]).await.unwrap();
        drop(sender);
    };
    assert_eq!(tokio::join!(client.join(upload, Vec::new()), pause).0.unwrap(), [7]);
    read_tap(&mut download, 0..300).await;
}
