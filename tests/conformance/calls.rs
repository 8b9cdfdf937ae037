//! Calls between healthy nodes.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures::{FutureExt, future::join_all};
use verbline::{CallError, ErrorKind, Idle};

use crate::support::{
    expect_error, pattern,
    probe::{DivisionByZero, ProbeClient},
    rig::{Rig, Side, allowed_cores, in_lab},
    until,
};

async fn check_echo(client: &ProbeClient, len: usize) {
    let bytes = pattern(len, len as u64);
    assert!(client.echo(bytes.clone()).await.unwrap() == bytes, "{len} bytes came back changed");
}

pub async fn sizes_around_every_threshold(rig: &Rig) {
    let (_server, client) = rig.pair().await;
    // Cache lines and inline sends, a writer's room, the largest whole frame, and one and two pieces.
    let ranges = [0..300, 1005..1030, 8160..8180, 16_320..16_350, 32_720..32_750];
    for len in ranges.into_iter().flatten().chain([1 << 16, 1 << 20]) {
        check_echo(&client, len).await;
    }
}

pub async fn sixty_four_mebibytes(rig: &Rig) {
    check_echo(&rig.pair().await.1, 64 << 20).await;
}

pub async fn application_errors_are_typed(rig: &Rig) {
    let (_server, client) = rig.pair().await;
    assert_eq!(client.divide(-12, 4).await.unwrap(), -3);
    let refusal = client.divide(7, 0).await.unwrap_err();
    assert!(matches!(refusal, CallError::Application(DivisionByZero { dividend: 7 })));
}

#[verbline::service(name = "Probe")]
trait OtherRelease {
    async fn added_later(&self);
    async fn echo(&self, bytes: verbline::Bytes) -> verbline::Bytes;
}

pub async fn methods_are_found_by_name(rig: &Rig) {
    let (_server, client) = rig.pair().await;
    let other = OtherReleaseClient::new(client.as_ref().clone());
    let unknown =
        expect_error(other.added_later().await, ErrorKind::UnknownMethod, "Probe.added_later");
    assert!(!unknown.may_have_run());
    assert_eq!(other.echo("moved".into()).await.unwrap(), "moved");
}

pub async fn replies_come_in_any_order(rig: &Rig) {
    let (server, client) = rig.pair().await;
    let first = join_all((0..2000).map(|ticket| client.wait_at_gate(ticket, Vec::new())));
    let later = async {
        client.arrivals(2000).await.unwrap();
        check_echo(&client, 32).await;
        server.prober.permits.add_permits(2000);
    };
    let (tickets, ()) = tokio::join!(first, later);
    assert!(tickets.into_iter().map(Result::unwrap).eq(0..2000));
}

pub async fn tasks_and_threads_share_a_connection(rig: &Rig) {
    let server = rig.server(|node| node).await;
    let node = rig.node(Side::Client, |node| node).await;
    let client = ProbeClient::new(node.connect(&server.address).await.unwrap());
    let callers = (0..24).map(|caller| {
        let client = client.clone();
        let calls = async move {
            for number in caller * 100..(caller + 1) * 100 {
                let padding =
                    pattern(number as usize * 7 % if caller < 2 { 20_000 } else { 90 }, number);
                assert_eq!(client.record(number, padding).await.unwrap(), 1);
            }
        };
        match caller % 3 {
            0 => tokio::spawn(calls).map(Result::unwrap).boxed(),
            1 => node.spawn(calls).map(Result::unwrap).boxed(),
            _ => tokio::task::spawn_blocking(|| futures::executor::block_on(calls))
                .map(Result::unwrap)
                .boxed(),
        }
    });
    join_all(callers.collect::<Vec<_>>()).await;
    assert_eq!(server.prober.recorded.lock().unwrap().len(), 2400);
    assert_eq!((node.stats().calls_made, server.node.stats().calls_served), (0, 0));
}

pub async fn a_task_may_block_on_its_calls(rig: &Rig) {
    let server = rig.server(|node| node.cores([allowed_cores()[0]])).await;
    // A driver of its own, since tokio may queue one behind the task that blocks.
    let client = rig
        .connect(&server.address, |node| node.cores([*allowed_cores().last().unwrap()]))
        .await
        .unwrap();
    let calls = if in_lab() { 200 } else { 5000 };
    let blocking =
        async move { (0..calls).for_each(|_| futures::executor::block_on(check_echo(&client, 1))) };
    tokio::spawn(blocking).await.unwrap();
}

pub async fn handlers_make_calls_of_their_own(rig: &Rig) {
    let servers = [rig.server(|node| node).await, rig.server(|node| node).await];
    for (from, to) in servers.iter().zip(servers.iter().rev()) {
        let next = ProbeClient::new(from.node.connect(&to.address).await.unwrap());
        from.prober.next.set(next).unwrap();
    }
    let client = rig.connect(&servers[0].address, |node| node).await.unwrap();
    let hops = join_all((0..200).map(|hops| client.relay(hops % 10))).await;
    assert!(hops.into_iter().map(Result::unwrap).eq((0..200).map(|hops| hops % 10)));
    // Each service holds a connection of its own node, which would keep that running.
    servers.iter().for_each(|server| server.node.shutdown());
}

pub async fn handlers_use_tokio(rig: &Rig) {
    assert_eq!(rig.pair().await.1.use_tokio().await.unwrap(), 42);
}

pub async fn a_panic_fails_only_its_call(rig: &Rig) {
    let (_server, client) = rig.pair().await;
    for after_await in [false, true, false] {
        let (panic, ()) = tokio::join!(client.panic(after_await), check_echo(&client, 32));
        assert!(expect_error(panic, ErrorKind::Panicked, "Probe.panic").may_have_run());
    }
}

pub async fn a_timeout_fails_the_call_and_drops_the_handler(rig: &Rig) {
    const TIMEOUT: Duration = Duration::from_millis(50);
    let (server, client) = rig.pair().await;
    let hasty = ProbeClient::new(client.as_ref().with_timeout(TIMEOUT));
    for call in
        [client.wait_at_gate(0, Vec::new()).timeout(TIMEOUT), hasty.wait_at_gate(0, Vec::new())]
    {
        // Lone calls in a row make the next one poll for itself, which must end in time too.
        for _ in 0..40 {
            check_echo(&client, 1).await;
        }
        let start = Instant::now();
        assert!(expect_error(call.await, ErrorKind::DeadlineExceeded, "50ms").may_have_run());
        assert!(start.elapsed() >= TIMEOUT);
    }
    client.arrivals(2).await.unwrap();
    server.prober.until_waiting(0).await;
}

pub async fn dropping_a_call_drops_the_handler(rig: &Rig) {
    let server = rig.server(|node| node).await;
    let node = rig.node(Side::Client, |node| node).await;
    let client = ProbeClient::new(node.connect(&server.address).await.unwrap());
    // The large request has begun to leave when it is dropped.
    for len in [0, 4 << 20] {
        let mut call = client.wait_at_gate(0, pattern(len, 0));
        assert!((&mut call).now_or_never().is_none());
        check_echo(&client, 1).await;
    }
    assert!(client.generate(100_000).now_or_never().is_none_or(|reply| reply.is_ok()));
    client.arrivals(2).await.unwrap();
    server.prober.until_waiting(0).await;
    until("the calls are forgotten", || node.stats().calls_made == 0).await;
    check_echo(&client, 32).await;
}

pub async fn a_small_call_passes_a_large_one(rig: &Rig) {
    let (_server, client) = rig.pair().await;
    // The large call wins fairly if this thread is held up between the two, so it gets other tries.
    for _ in 0..5 {
        let mut large = client.record(0, pattern(16 << 20, 0));
        assert!((&mut large).now_or_never().is_none());
        if client.record(0, Vec::new()).await.unwrap() < large.await.unwrap() {
            return;
        }
    }
    panic!("the small call always waited for the large one");
}

pub async fn connections_spread_over_cores(rig: &Rig) {
    let server = rig.server(|node| node.cores(allowed_cores().into_iter().cycle().take(3))).await;
    let node = rig.node(Side::Client, |node| node).await;
    let mut threads = BTreeSet::new();
    for _ in 0..6 {
        let client = ProbeClient::new(node.connect(&server.address).await.unwrap());
        threads.insert(client.thread_name().await.unwrap());
    }
    assert_eq!(threads.len(), 3);
}

pub async fn busy_polling_and_sleeping_nodes_talk(rig: &Rig) {
    let never_spins = Idle::SpinThenSleep(Duration::ZERO);
    for idle in [[Idle::BusyPoll, never_spins], [never_spins, Idle::BusyPoll], [never_spins; 2]] {
        let server = rig.server(|node| node.idle(idle[0])).await;
        let client = rig.connect(&server.address, |node| node.idle(idle[1])).await.unwrap();
        for len in (0..20).chain([1 << 19]) {
            check_echo(&client, len).await;
        }
    }
}
