//! Deadlines, cancellation, metadata and traces, in a handler and beyond it.

use std::time::Duration;

use futures::future::join_all;
use verbline::{Context, ErrorKind, Metadata, TraceContext};

use crate::support::{
    PATIENCE, expect_error,
    flow::{FlowClient, Then},
    pattern,
    probe::ProbeClient,
    rig::{Rig, Server},
    until_idle,
    witness::{Place, Seen, WitnessClient},
};

const HOUR: Duration = Duration::from_secs(3600);

fn trace(number: u64) -> TraceContext {
    TraceContext { trace_id: u128::MAX - u128::from(number), span_id: number, sampled: true }
}

/// Servers of which each calls the next, and a client of the first.
async fn chain<const N: usize>(rig: &Rig) -> ([Server; N], WitnessClient) {
    let (last, mut client) = rig.pair().await;
    let mut servers = vec![last];
    while servers.len() < N {
        let (server, its_client) = rig.pair().await;
        server.prober.next.set(std::mem::replace(&mut client, its_client)).unwrap();
        servers.insert(0, server);
    }
    (servers.try_into().ok().unwrap(), WitnessClient::new(client.as_ref().clone()))
}

/// Checks the hours that a handler was given, which a slow test cannot change.
#[track_caller]
fn assert_hours(seen: &Seen, hours: u32) {
    let left = seen.time_left.unwrap();
    assert!(hours * HOUR - PATIENCE < left && left <= hours * HOUR, "{left:?}");
}

pub async fn a_handler_sees_the_callers_timeout(rig: &Rig) {
    let server = rig.server(|node| node).await;
    let connection = rig.dial(&server.address, |node| node.call_timeout(HOUR)).await.unwrap();
    let longer = WitnessClient::new(connection.with_timeout(2 * HOUR));
    let client = WitnessClient::new(connection);
    // The first call of a method has an envelope, and later ones have none.
    for _ in 0..3 {
        assert_hours(&client.look().await.unwrap(), 1);
    }
    assert_hours(&longer.look().await.unwrap(), 2);
    assert_hours(&longer.look().timeout(3 * HOUR).await.unwrap(), 3);

    let mut endless = longer.look_in_stream().await.unwrap();
    assert_eq!(endless.next().await.unwrap().unwrap().time_left, None);
    let mut limited = client.look_in_stream().timeout(4 * HOUR).await.unwrap();
    assert_hours(&limited.next().await.unwrap().unwrap(), 4);
    assert!(Context::current().is_none());
}

pub async fn nested_calls_inherit_the_deadline_and_the_trace(rig: &Rig) {
    let (_servers, client) = chain::<2>(rig).await;
    let cases = [
        (Place::Handler, 3, 2),
        (Place::Handler, 1, 1),
        (Place::ScopedTask, 3, 2),
        (Place::BareTask, 3, 3),
    ];
    for (place, asked, given) in cases {
        let call = client.look_twice(place, asked * HOUR).timeout(2 * HOUR);
        let [outer, inner] = call.trace(trace(1)).metadata("token", "secret").await.unwrap();
        assert_hours(&inner, given);
        let inherits = !matches!(place, Place::BareTask);
        assert!(!inherits || inner.time_left <= outer.time_left);
        assert_eq!([outer.trace, inner.trace], [Some(trace(1)), inherits.then_some(trace(1))]);
        assert_eq!([outer.metadata.len(), inner.metadata.len()], [1, 0]);
    }
}

pub async fn an_expired_deadline_sends_nothing(rig: &Rig) {
    let (server, _node, witness) = rig.trio(WitnessClient::new).await;
    let connection = witness.as_ref();
    let (probe, flow) = (ProbeClient::new(connection.clone()), FlowClient::new(connection.clone()));
    _ = witness.leave_context().timeout(Duration::from_millis(20)).await;
    let context = server.prober.until_context().await;
    tokio::time::sleep_until(context.deadline().unwrap().into()).await;
    let too_late = async {
        let call = probe.record(1, Vec::new()).await.map(drop);
        for result in [call, flow.download(Vec::new(), Then::End).await.map(drop)] {
            let error = expect_error(result, ErrorKind::DeadlineExceeded, "before it was sent");
            assert!(!error.may_have_run());
        }
        witness.note(2, Vec::new()).await.unwrap();
    };
    context.scope(too_late).await;
    assert_eq!(probe.record(1, Vec::new()).await.unwrap(), 1);
    assert_eq!(server.prober.until_notes(1).await, [2]);
}

pub async fn cancellation_passes_down_a_chain(rig: &Rig) {
    let (servers, client) = chain::<3>(rig).await;
    let last = &servers[2].prober;
    tokio::select! {
        result = client.wait_further_on(2).timeout(HOUR) => panic!("{result:?}"),
        () = last.until_waiting(1) => {}
    }
    // Sooner than the nested calls would time out by themselves.
    tokio::time::timeout(PATIENCE / 4, last.until_waiting(0)).await.unwrap();
    until_idle(servers.each_ref().map(|server| &server.node)).await;
}

pub async fn metadata_arrives_up_to_its_limit(rig: &Rig) {
    let (server, _node, plain) = rig.trio(WitnessClient::new).await;
    let tagged = plain.as_ref().with_metadata("desk", "1").with_metadata("user", "zoë");
    let tagged = WitnessClient::new(tagged.with_trace(trace(5)));
    let mut stream = tagged.look_in_stream().metadata("desk", "2").await.unwrap();
    let streamed = stream.next().await.unwrap().unwrap();
    for mut seen in [tagged.look().metadata("desk", "2").await.unwrap(), streamed] {
        seen.metadata.sort();
        assert_eq!(seen.metadata, [("desk".into(), "2".into()), ("user".into(), "zoë".into())]);
        assert_eq!(seen.trace, Some(trace(5)));
    }

    let most = "v".repeat(Metadata::LIMIT - "k".len() - 4);
    let fullest = plain.look().metadata("k", &most).trace(trace(u64::MAX)).timeout(Duration::MAX);
    assert!(fullest.await.unwrap().metadata[0].1 == most);
    let probe = ProbeClient::new(plain.as_ref().clone());
    let over = probe.record(1, Vec::new()).metadata("kk", &most).await;
    assert!(!expect_error(over, ErrorKind::TooLarge, "4096 bytes").may_have_run());
    assert!(server.prober.recorded.lock().unwrap().is_empty());
    assert_eq!(probe.record(1, pattern(50_000, 1)).metadata("k", &most).await.unwrap(), 1);
}

pub async fn no_handler_sees_the_context_of_another(rig: &Rig) {
    let server = rig.server(|node| node).await;
    let dial = |hours| rig.dial(&server.address, move |node| node.call_timeout(hours * HOUR));
    let clients = [dial(1).await, dial(2).await].map(|it| WitnessClient::new(it.unwrap()));
    let call = async |number: u64| {
        let (client, waits, is_tagged) = (number % 2, number % 5 < 2, number.is_multiple_of(3));
        let mut connection = clients[client as usize].as_ref().clone();
        if is_tagged {
            connection = connection.with_trace(trace(number)).with_metadata(number.to_string(), "");
        }
        let caller = WitnessClient::new(connection);
        let seen = if waits { caller.look_after_gate().await } else { caller.look().await };
        let seen = seen.unwrap();
        assert_hours(&seen, client as u32 + 1);
        assert_eq!(seen.trace, is_tagged.then_some(trace(number)));
        let metadata = is_tagged.then(|| (number.to_string(), String::new()));
        assert_eq!(seen.metadata, Vec::from_iter(metadata));
    };
    let open_the_gate = async {
        server.prober.until_waiting(80).await;
        // A task on the same driver is part of no call.
        assert!(server.node.spawn(async { Context::current().is_none() }).await.unwrap());
        server.prober.permits.add_permits(80);
    };
    tokio::join!(join_all((0..200).map(call)), open_the_gate);
}
