//! Remote memory on adapters that lack something, and on a fabric that moves only when told to.

use std::{net::IpAddr, pin::pin, ptr, task::Poll, time::Duration};

use futures::{future::LocalBoxFuture, poll};
use tokio::task::yield_now;
use verbline::{Atomics, Bytes, Error, ErrorKind, Rights, Span, Stats};
use verbline_ib::{Options, Rdma};
use verbline_ib_model::{Config, Fabric, Host, Network};

use crate::{
    memory::round_trip,
    memory_desk::{Ends, blank, contents, every_right, filled},
    rendezvous::READ_FROM,
    support::{
        PATIENCE, expect_error, pattern,
        rig::{Rig, Side},
        until,
    },
};

/// Several MTUs, so that a transfer has points in its middle.
const LEN: usize = 20_000;
const STEP: Duration = Duration::from_micros(1);

struct Bench {
    ends: Ends,
    /// Of the server and of the client.
    hosts: [Host; 2],
    fabric: Fabric,
}

/// Runs `future`, while a simulated fabric moves on beside it.
async fn moving<T>(fabric: &Fabric, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = poll!(&mut future) {
            return output;
        }
        step(fabric).await;
    }
}

async fn step(fabric: &Fabric) {
    fabric.advance(STEP);
    yield_now().await;
}

impl Bench {
    /// Its fabric is simulated, and each KiB takes a step.
    async fn stepped(rig: &Rig, config: Config, locked_memory: usize) -> Self {
        let fabric = Fabric::simulated(1, config);
        let (time_per_kib, management_delay) = (STEP, STEP..=STEP);
        fabric.set_network(Network { time_per_kib, management_delay, ..Network::default() });
        let ips: [IpAddr; 2] = [Side::Server, Side::Client].map(|side| rig.ip(side));
        let hosts = ips.map(|ip| fabric.add_host(ip));
        let start = async |side: Side| {
            let process = hosts[side as usize - 1].spawn();
            process.limit_locked_memory(locked_memory);
            let (sources, pool_bytes) = (vec![rig.ip(side)], Some(1 << 20));
            let options = Options { sources, pool_bytes };
            let rdma = Rdma::with_api(process.api(), options).unwrap();
            rig.builder(side).peer_timeout(PATIENCE / 2).start_with_rdma(rdma).await.unwrap()
        };
        let nodes = (start(Side::Server).await, start(Side::Client).await);
        let ends = moving(&fabric, Ends::between(nodes, &format!("rdma://{}:0", ips[0]))).await;
        Self { ends, hosts, fabric }
    }

    async fn immediate(rig: &Rig, config: Config, locked_memory: usize) -> Self {
        let bench = Self::stepped(rig, config, locked_memory).await;
        bench.fabric.make_immediate();
        bench
    }

    /// Lets `future` run for this many steps, and returns whether it ended by itself. Otherwise it
    /// is dropped, or else times out while the fabric stands still.
    async fn interrupt(
        &self,
        mut future: LocalBoxFuture<'_, Result<(), Error>>,
        steps: usize,
        times_out: bool,
    ) -> bool {
        let mut result = poll!(&mut future);
        for _ in 0..steps {
            if result.is_pending() {
                step(&self.fabric).await;
                result = poll!(&mut future);
            }
        }
        let result = match result {
            Poll::Ready(result) => result,
            _ if times_out => future.await,
            _ => return false,
        };
        result.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::DeadlineExceeded)).is_ok()
    }

    async fn until_the_client_is_done(&self) {
        let is_busy = |stats: Stats| stats.operations + stats.grants + stats.calls_made > 0;
        while is_busy(self.ends.client.stats()) {
            step(&self.fabric).await;
        }
    }

    /// Checks that all is returned, though the test may still hold regions.
    async fn finish(self) {
        self.fabric.make_immediate();
        self.ends.server.shutdown();
        self.ends.client.shutdown();
        until("all is returned", || self.fabric.audit().is_empty()).await;
        // The transport waits for that event on the real clock, which can run out between steps.
        for breach in self.fabric.take_breaches() {
            assert!(breach.to_string().contains("before LAST_WQE_REACHED"), "{breach}");
        }
    }
}

/// Each number of steps, both dropped and timed out, with the timeout for that.
fn points() -> impl Iterator<Item = (usize, bool, Duration)> {
    let ways = [(true, Duration::from_millis(2)), (false, PATIENCE)];
    (0..).flat_map(move |steps| ways.map(|(times_out, timeout)| (steps, times_out, timeout)))
}

pub async fn no_interrupted_read_or_write_touches_reused_memory(rig: &Rig) {
    let bench = Bench::stepped(rig, Config::default(), usize::MAX).await;
    let (shared, _grant, remote) = moving(&bench.fabric, bench.ends.share(LEN)).await;
    for writes in [false, true] {
        let (mut local, mut moves) = (blank(LEN), 0);
        for (steps, times_out, timeout) in points() {
            local.fill(1);
            shared.write(0, &[2; LEN]).unwrap();
            let (remote, place) = (remote.clone().with_timeout(timeout), local.as_ptr());
            let transfer = async {
                if writes {
                    remote.write(0, &mut local).await
                } else {
                    remote.read(0, &mut local).await
                }
            };
            let has_ended = bench.interrupt(Box::pin(transfer), steps, times_out).await;
            moves += usize::from(local.as_ptr() != place);
            assert!(local.iter().all(|&byte| byte == 1 || byte == 2 && !writes));
            bench.fabric.declare_reused(&raw const *local);
            local.fill(3);
            bench.until_the_client_is_done().await;
            assert!(*local == [3; LEN] && !contents(&shared).contains(&3), "after {steps} steps");
            if has_ended && !times_out {
                break;
            }
        }
        assert!(moves > 20, "only {moves} were interrupted in flight");
    }
    bench.finish().await;
}

pub async fn no_transfer_outlasts_a_revocation_at_any_point(rig: &Rig) {
    let bench = Bench::stepped(rig, Config::default(), usize::MAX).await;
    let (mut region, mut local) = (blank(LEN), blank(LEN));
    // More requests than a link has under way, so that some meet the closed window.
    let span = |at| Span { local: at, remote: at as u64, len: 100 };
    let spans: Vec<_> = (0..LEN).step_by(100).rev().map(span).collect();
    for (steps, writes) in (0..30).step_by(3).flat_map(|steps| [(steps, false), (steps, true)]) {
        region.fill(2);
        local.fill(1);
        let shared = region.share();
        let (grant, remote) =
            moving(&bench.fabric, bench.ends.grant(&shared, .., every_right())).await;
        let transfer = async {
            match writes {
                true => remote.write_batch(&spans, &mut local).await,
                false => remote.read_batch(&spans, &mut local).await,
            }
        };
        let reuse = async {
            for _ in 0..steps {
                yield_now().await;
            }
            grant.revoke().await.unwrap();
            let mut region = shared.into_region().unwrap();
            bench.fabric.declare_reused(&raw const *region);
            region.fill(3);
            region
        };
        let result;
        (result, region) = moving(&bench.fabric, async { tokio::join!(transfer, reuse) }).await;
        assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Revoked));
        assert!(*region == [3; LEN] && !local.contains(&3), "after {steps} steps");
    }
    assert!(bench.ends.client.stats().links_replaced > 0);
    bench.finish().await;
}

pub async fn no_interrupted_call_delivers_reused_memory(rig: &Rig) {
    let (bench, mut region) =
        (Bench::stepped(rig, Config::default(), usize::MAX).await, blank(LEN));
    let Ends { desk, clerk, .. } = &bench.ends;
    for (steps, times_out, timeout) in points() {
        region.fill(1);
        let frozen = region.freeze();
        let call = desk.keep(frozen.bytes()).timeout(timeout);
        let has_ended = bench.interrupt(Box::pin(call), steps, times_out).await;
        region = moving(&bench.fabric, frozen.thaw()).await.unwrap();
        bench.fabric.declare_reused(&raw const *region);
        region.fill(3);
        bench.until_the_client_is_done().await;
        assert!(clerk.kept.lock().unwrap().drain(..).all(|kept| *kept == [1; LEN]));
        if has_ended && !times_out {
            assert!(steps > 20);
            break;
        }
    }
    bench.finish().await;
}

pub async fn a_node_may_shut_down_with_work_posted(rig: &Rig) {
    let bench = Bench::stepped(rig, Config::default(), usize::MAX).await;
    let Ends { desk, client, owner, .. } = &bench.ends;
    let (_theirs, _grant, remote) = moving(&bench.fabric, bench.ends.share(LEN)).await;
    let (shared, frozen, mut local) = (blank(LEN).share(), filled(LEN, 1).freeze(), blank(LEN));
    let grant = shared.grant(owner, .., Rights::WRITE).unwrap();
    let before = [local.as_ptr(), frozen.as_ptr()];
    let work = async {
        tokio::join!(remote.read(0, &mut local), desk.keep(frozen.bytes()), async {
            for _ in 0..10 {
                step(&bench.fabric).await;
            }
            client.shutdown();
        })
    };
    let (read, call, ()) = work.await;
    assert!(expect_error(read, ErrorKind::Closed, "").may_have_run() && call.is_err());
    expect_error(grant.revoke().await, ErrorKind::PeerLost, "shut down");
    let mut regions = [local, frozen.thaw().await.unwrap(), shared.into_region().unwrap()];
    for region in &mut regions {
        assert!(!before.iter().any(|&place| ptr::eq(place, region.as_ptr())));
        bench.fabric.declare_reused(&raw const **region);
        region.fill(3);
    }
    let clerk = bench.ends.clerk.clone();
    bench.finish().await;
    assert!(regions.iter().all(|region| **region == [3; LEN]));
    assert!(clerk.kept.lock().unwrap().iter().all(|kept| *kept == pattern(LEN, 1)));
}

pub async fn an_atomic_on_a_lost_link_has_an_unknown_outcome(rig: &Rig) {
    let bench = Bench::stepped(rig, Config::default(), usize::MAX).await;
    for atomics in [Atomics::Adapter, Atomics::Owner] {
        let shared = blank(8).share_with(atomics);
        let (_grant, remote) =
            moving(&bench.fabric, bench.ends.grant(&shared, .., Rights::ATOMIC)).await;
        let mut add = pin!(remote.fetch_add(0, 1));
        assert!(poll!(&mut add).is_pending());
        bench.ends.desk.as_ref().break_link();
        let result = moving(&bench.fabric, add).await;
        let total = moving(&bench.fabric, remote.fetch_add(0, 0)).await.unwrap();
        match atomics {
            Atomics::Owner => assert_eq!((result.unwrap(), total), (0, 1)),
            Atomics::Adapter => {
                assert!(expect_error(result, ErrorKind::OutcomeUnknown, "link").may_have_run());
                assert!(total <= 1);
            }
        }
    }
    bench.finish().await;
}

pub async fn whatever_an_adapter_lacks_is_made_up_for(rig: &Rig) {
    let all = Config::default;
    // With the requests of a write, a read, an atomic and a large argument.
    let cases = [
        (all(), usize::MAX, 600_000, 3 + 3 + 1 + 3),
        (Config { max_message: 100_000, ..all() }, usize::MAX, 600_000, 6 + 6 + 1 + 6),
        (Config { atomics: false, ..all() }, usize::MAX, READ_FROM, 3),
        (Config { reversed_atomic_results: true, ..all() }, usize::MAX, READ_FROM, 3),
        (Config { windows: false, ..all() }, usize::MAX, READ_FROM, 0),
        (all(), 8 << 20, 9 << 20, 0),
    ];
    for (config, locked_memory, len, requests) in cases {
        let bench = Bench::immediate(rig, config, locked_memory).await;
        let shared = blank(len + 16).share_with(Atomics::Adapter);
        let (_grant, remote) = bench.ends.grant(&shared, .., every_right()).await;
        // The first also tests the adapter's atomics.
        remote.fetch_add(0, 0).await.unwrap();
        let before = bench.fabric.counters().one_sided_requests;
        let bytes = Bytes::from(round_trip(&remote, len).await.to_vec());
        assert_eq!(remote.fetch_add(len as u64 + 8, 5).await.unwrap(), 0);
        bench.ends.desk.keep(bytes.clone()).await.unwrap();
        assert_eq!(bench.fabric.counters().one_sided_requests - before, requests, "{len}");
        assert!(bench.ends.clerk.kept.lock().unwrap()[0] == bytes);
        assert_eq!(shared.load(len + 8).unwrap(), 5);
        bench.finish().await;
    }
}

pub async fn regions_let_go_of_a_removed_device(rig: &Rig) {
    let mut bench = Bench::immediate(rig, Config::default(), usize::MAX).await;
    bench.ends.swap();
    let shared = blank(LEN).share_with(Atomics::Adapter);
    let (_grant, remote) = bench.ends.grant(&shared, .., every_right()).await;
    bench.ends.desk.keep(vec![1; READ_FROM].into()).await.unwrap();
    assert_eq!(remote.fetch_add(0, 1).await.unwrap(), 0);
    bench.hosts[1].device(0).remove();
    until("the device is released", || bench.hosts[1].audit().protection_domains == 0).await;
    assert_eq!(shared.fetch_add(0, 1).unwrap(), 1);

    // The session resumes on what is now another adapter.
    bench.hosts[1].device(0).restore();
    // An atomic that is posted on the old link would rightly have an unknown outcome.
    let nodes = [&bench.ends.server, &bench.ends.client];
    until("it has resumed", || nodes.iter().all(|node| node.stats().links_replaced > 0)).await;
    assert_eq!(remote.fetch_add(0, 1).await.unwrap(), 2);
    round_trip(&remote, 1000).await;
    bench.finish().await;
}
