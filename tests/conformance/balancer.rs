//! A client over a changing set of servers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use futures::{executor::block_on, future::join_all};
use tokio::{io::AsyncReadExt, sync::oneshot, task::JoinHandle};
use verbline::{Balancer, ByteStream, Class, Error, ErrorKind, Health, Node};

use crate::support::{
    PATIENCE, expect_error,
    probe::ProbeClient,
    process::ServerProcess,
    rig::{Rig, Server, Side},
    until,
};

const BRIEF: Duration = Duration::from_millis(30);

/// The probe's method, as a caller sees it who knows that it can be repeated.
#[verbline::service(name = "Probe")]
trait Repeatable {
    #[idempotent]
    async fn wait_at_gate(&self, ticket: u64, padding: Vec<u8>) -> u64;
}

struct Caller {
    node: Node,
    servers: Balancer,
    probe: ProbeClient,
}

impl Caller {
    async fn of(rig: &Rig, addresses: &[&String]) -> Self {
        let node = rig.node(Side::Client, |node| node).await;
        let servers = node.balancer("probes");
        servers.replace(addresses).unwrap();
        let caller = Self { node, probe: ProbeClient::new(servers.connection()), servers };
        caller.until_available(addresses.len()).await;
        caller
    }

    async fn until_available(&self, count: usize) {
        let available = || self.servers.servers().iter().filter(|it| it.trouble.is_none()).count();
        until("the right servers are available", || available() == count).await;
    }

    fn wait_at_gate(&self, ticket: u64) -> JoinHandle<Result<u64, Error>> {
        let probe = self.probe.clone();
        tokio::spawn(async move { probe.wait_at_gate(ticket, Vec::new()).await })
    }

    async fn record(&self, numbers: std::ops::Range<u64>) {
        for number in numbers {
            assert_eq!(self.probe.record(number, Vec::new()).await.unwrap(), 1);
        }
    }
}

fn recorded(server: &Server) -> usize {
    server.prober.recorded.lock().unwrap().len()
}

pub async fn a_rolling_restart_fails_no_call_and_repeats_none(rig: &Rig) {
    let mut servers = vec![rig.server(|node| node).await, rig.server(|node| node).await];
    let caller = Caller::of(rig, &[&servers[0].address, &servers[1].address]).await;
    let (next, stop) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
    let load = Vec::from_iter((0..8).map(|_| {
        let (probe, next, stop) = (caller.probe.clone(), next.clone(), stop.clone());
        tokio::spawn(async move {
            while !stop.load(Relaxed) {
                probe.record(next.fetch_add(1, Relaxed), Vec::new()).await.unwrap();
                tokio::task::yield_now().await;
            }
        })
    }));

    let mut probers = Vec::from_iter(servers.iter().map(|server| server.prober.clone()));
    for _ in 0..4 {
        until("both servers are in use", || servers.iter().all(|it| recorded(it) > 20)).await;
        let Server { node, address, .. } = servers.remove(0);
        node.drain(PATIENCE).await.unwrap();
        drop(node);
        servers.push(rig.server_at(&address, |node| node).await);
        probers.push(servers[1].prober.clone());
    }
    stop.store(true, Relaxed);
    join_all(load).await.into_iter().for_each(Result::unwrap);

    let runs = probers.iter().flat_map(|prober| prober.recorded.lock().unwrap().clone());
    let mut runs = Vec::from_iter(runs);
    runs.sort_unstable();
    assert!(runs.into_iter().eq((0..next.load(Relaxed)).map(|number| (number, 1))));
}

pub async fn only_an_idempotent_call_follows_a_killed_server(rig: &Rig) {
    let mut doomed = ServerProcess::start(&rig.new_address());
    let caller = Caller::of(rig, &[&doomed.address]).await;
    let repeatable = RepeatableClient::new(caller.servers.connection());
    let repeated = tokio::spawn(async move { repeatable.wait_at_gate(1, Vec::new()).await });
    let lost = caller.wait_at_gate(2);
    caller.probe.arrivals(2).await.unwrap();

    let heir = rig.server(|node| node).await;
    heir.prober.permits.add_permits(2);
    caller.servers.add(&heir.address).unwrap();
    caller.until_available(2).await;
    doomed.kill();
    assert_eq!(repeated.await.unwrap().unwrap(), 1);
    assert!(expect_error(lost.await.unwrap(), ErrorKind::PeerLost, "wait_at_gate").may_have_run());
    caller.record(0..20).await;
    assert_eq!(heir.prober.gate.borrow().arrived, 1);
}

pub async fn a_repeated_call_still_says_that_it_may_have_run(rig: &Rig) {
    let first = rig.server(|node| node).await;
    let caller = Caller::of(rig, &[&first.address]).await;
    let repeatable = RepeatableClient::new(caller.servers.connection());
    let call = tokio::spawn(async move { repeatable.wait_at_gate(1, Vec::new()).await });
    first.prober.until_waiting(1).await;

    let stranger = rig.node(Side::Server, |node| node).await;
    caller.servers.add(stranger.listen(rig.new_address()).await.unwrap()).unwrap();
    caller.until_available(2).await;
    first.node.shutdown();
    assert!(expect_error(call.await.unwrap(), ErrorKind::UnknownMethod, "").may_have_run());
}

pub async fn calls_go_to_the_less_busy_server_and_a_removed_one_finishes(rig: &Rig) {
    let (busy, idle) = (rig.server(|node| node).await, rig.server(|node| node).await);
    let caller = Caller::of(rig, &[&busy.address]).await;
    let waiting = caller.wait_at_gate(7);
    busy.prober.until_waiting(1).await;
    caller.servers.add(&idle.address).unwrap();
    caller.until_available(2).await;
    caller.record(0..20).await;
    assert_eq!((recorded(&busy), recorded(&idle)), (0, 20));

    expect_error(caller.servers.replace(["nonsense"]), ErrorKind::Config, "cannot add nonsense");
    caller.servers.remove(&busy.address);
    assert_eq!(caller.servers.servers().len(), 1);
    busy.prober.permits.add_permits(1);
    assert_eq!(waiting.await.unwrap().unwrap(), 7);
    until("the removed server is let go", || busy.node.stats().clients == 0).await;

    let Caller { node, servers, probe } = caller;
    drop(servers);
    probe.record(20, Vec::new()).await.unwrap();
    drop(probe);
    until("nothing is left", || idle.node.stats().clients + node.stats().links == 0).await;
}

pub async fn servers_that_cannot_take_a_call_are_skipped(rig: &Rig) {
    let full = rig.server(|node| node.max_running_calls(1)).await;
    let other = rig.server(|node| node).await;
    let direct = rig.connect(&full.address, |node| node).await.unwrap();
    let hog = tokio::spawn(async move { direct.wait_at_gate(0, Vec::new()).await });
    full.prober.until_waiting(1).await;

    let caller = Caller::of(rig, &[&full.address]).await;
    let refused = caller.probe.record(0, Vec::new()).await;
    assert!(!expect_error(refused, ErrorKind::Overloaded, "max_running_calls").may_have_run());
    caller.servers.add(&other.address).unwrap();
    caller.until_available(2).await;
    caller.record(0..20).await;
    full.prober.permits.add_permits(1);
    hog.await.unwrap().unwrap();

    // Only one of them has this, as during an upgrade.
    let mut listener = other.node.accept_streams("new").unwrap();
    for _ in 0..10 {
        let mut stream = ByteStream::open(&caller.servers.connection(), "new").await.unwrap();
        drop(listener.accept().await.unwrap());
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    }

    caller.until_available(2).await;
    other.node.set_health(Health::NotServing);
    caller.until_available(1).await;
    caller.record(20..40).await;
    assert_eq!((recorded(&full), recorded(&other)), (20, 20));
    other.node.set_health(Health::Serving);
    caller.until_available(2).await;
}

pub async fn with_no_server_a_call_waits_until_its_deadline(rig: &Rig) {
    let orders = || Class::new("orders");
    let server = rig.server(|node| node.class(orders())).await;
    server.node.set_health(Health::NotServing);
    let servers =
        rig.node(Side::Client, |node| node.class(orders())).await.balancer_in("orders", "set");
    let probe = ProbeClient::new(servers.connection());
    // On a thread that has no runtime.
    let call = |timeout| {
        let (probe, (sender, outcome)) = (probe.clone(), oneshot::channel());
        thread::spawn(move || sender.send(block_on(probe.record(0, Vec::new()).timeout(timeout))));
        async { outcome.await.unwrap() }
    };
    expect_error(call(BRIEF).await, ErrorKind::DeadlineExceeded, "the set is empty");

    servers.add(&server.address).unwrap();
    let is_unwell = |error: &Error| error.kind() == ErrorKind::Rejected;
    until("it has answered", || servers.servers()[0].trouble.as_ref().is_some_and(is_unwell)).await;
    let (patient, cause) = (call(PATIENCE), format!("{} says it is not serving", server.address));
    assert!(!expect_error(call(BRIEF).await, ErrorKind::DeadlineExceeded, &cause).may_have_run());
    server.node.set_health(Health::Serving);
    assert_eq!(patient.await.unwrap(), 1);
}

pub async fn a_host_name_gives_a_server_for_each_address(rig: &Rig) {
    let server = rig.server_at("tcp://127.0.0.1:0", |node| node).await;
    let caller = Caller::of(rig, &[]).await;
    // Only the resolver reads this form, and unlike `localhost` it has no other address.
    caller.servers.resolve(server.address.replace("127.0.0.1", "127.1")).await.unwrap();
    assert!(caller.servers.servers().iter().any(|it| it.address == server.address));
    expect_error(caller.servers.resolve("shm://x").await, ErrorKind::Config, "no host name");
    caller.record(0..1).await;
}
