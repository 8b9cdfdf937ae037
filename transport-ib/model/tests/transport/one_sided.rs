//! Windows and one-sided work in situations that need the virtual clock or an odd adapter.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use verbline_core::transport::*;
use verbline_ib_model::{Config, Network, Verb};

use crate::{
    cluster::{Cluster, Node},
    memory::*,
};

const MICROSECOND: Duration = Duration::from_micros(1);

/// Node 0 works on a window of node 1. The memory goes first, as the cluster ends with an audit.
struct Scene {
    local: Memory,
    remote: Memory,
    window: WindowId,
    key: WindowKey,
    out: LinkId,
    into: LinkId,
    cluster: Cluster,
}

impl Scene {
    fn new(seed: u64, config: Config, len: usize) -> Self {
        let mut cluster = Cluster::new(seed, config, 2);
        let (out, into) = cluster.connect(0, 1);
        let local = Memory::new(&*cluster.nodes[0].adapter(out), len, 1);
        let remote = Memory::new(&*cluster.nodes[1].adapter(into), len, 2);
        let view = remote.view(0..len, Rights::READ | Rights::WRITE | Rights::ATOMIC);
        let (window, key) = cluster.nodes[1].open_window(into, view).unwrap();
        cluster.run_for(10 * MICROSECOND);
        Self { local, remote, window, key, out, into, cluster }
    }

    fn submit(&mut self, work: Work) -> u64 {
        self.cluster.nodes[0].submit(self.out, work)
    }

    fn perform(&mut self, work: Work) -> Result<u64, Fault> {
        let token = self.submit(work);
        self.cluster.outcome(0, token)
    }

    fn close_window(&mut self, window: WindowId) {
        let token = self.cluster.nodes[1].close_window(window);
        self.cluster.outcome(1, token).unwrap();
    }
}

#[test]
fn transfers_and_packets_share_the_slots_of_any_adapter() {
    const LEN: usize = 1 << 20;
    for (max_message, max_cqe) in [(1 << 30, 1 << 20), (8192, 1 << 20), (10_000, 63)] {
        let mut scene = Scene::new(1, Config { max_message, max_cqe, ..Config::default() }, LEN);
        scene.cluster.nodes[0].send(scene.out, 20_000);
        scene.perform(scene.local.read(scene.key, &[span(0, 0, LEN)])).unwrap();
        assert!(scene.local.bytes(0..LEN) == scene.remote.bytes(0..LEN));
        let received = scene.cluster.nodes[1].link(scene.into).packets.len();
        assert!((1..20_000).contains(&received), "one starved the other: {received} packets");
    }
}

#[test]
fn a_packet_waits_for_a_bounded_part_of_a_huge_transfer() {
    let mut scene = Scene::new(1, Config::default(), 1 << 20);
    scene.cluster.fabric.set_network(Network { time_per_kib: MICROSECOND, ..Network::default() });
    scene.submit(scene.local.write(scene.key, &[span(0, 0, 1 << 20); 1000]));
    for packets in 1..5 {
        scene.cluster.nodes[0].send(scene.out, 1);
        let into = scene.into;
        let waited = scene.cluster.run_until(|nodes| nodes[1].link(into).packets.len() == packets);
        assert!(waited < 800 * MICROSECOND, "{waited:?}");
    }
}

#[test]
fn spans_are_merged_chained_and_signalled_sparingly() {
    let mut scene = Scene::new(1, Config::default(), 1 << 16);
    let mut cost_of = |stride: usize| {
        let spans: Vec<_> = (0..800).map(|n| span(n * 16, n * stride, 16)).collect();
        let before = scene.cluster.fabric.counters();
        scene.perform(scene.local.write(scene.key, &spans)).unwrap();
        let after = scene.cluster.fabric.counters();
        let doorbells = after.doorbells - before.doorbells;
        (
            after.send_requests - before.send_requests,
            after.completions - before.completions,
            doorbells,
        )
    };
    assert_eq!(cost_of(16), (1, 1, 1));
    assert!(matches!(cost_of(32), (800, 100, ..=100)));
}

#[test]
fn a_key_works_when_a_later_packet_arrives_though_slots_were_short() {
    // With the smaller CQ, slots come free that the binds do not get at once.
    for (max_cqe, delay) in [31, 1 << 20].into_iter().flat_map(|it| (0..20).map(move |n| (it, n))) {
        let mut scene = Scene::new(delay.into(), Config { max_cqe, ..Config::default() }, 4096);
        let (out, into, owner) = (scene.out, scene.into, &mut scene.cluster.nodes[1]);
        owner.send(into, 3);
        let mut open = |at| owner.open_window(into, scene.remote.view(at..at + 1, Rights::READ));
        let (_, key) = (0..100).map(|at| open(at).unwrap()).last().unwrap();
        scene.cluster.run_for(delay * MICROSECOND / 2);
        scene.cluster.nodes[1].send(into, 1);
        scene.cluster.run_until(|nodes| nodes[0].link(out).packets.len() == 4);
        assert_eq!(scene.cluster.fabric.audit().bound_windows, 101);
        scene.perform(scene.local.read(key, &[span(0, 0, 1)])).unwrap();
        assert_eq!(scene.local.bytes(0..1), scene.remote.bytes(99..100));
    }
}

#[test]
fn windows_are_reused_and_their_keys_are_not_for_a_long_time() {
    let mut scene = Scene::new(1, Config::default(), 4096);
    scene.cluster.fabric.make_immediate();
    let mut keys = BTreeSet::new();
    for opened in 0..70_000 {
        let owner = &mut scene.cluster.nodes[1];
        if opened == 66_000 {
            owner.process.fail_at_random(Verb::AllocMw, 1.0, libc::ENOMEM);
        }
        let (window, key) =
            owner.open_window(scene.into, scene.remote.view(0..8, Rights::READ)).unwrap();
        assert!(keys.insert(key.key) || opened >= 65_536, "a key came back after {opened}");
        owner.close_window(window);
        owner.engine.poll();
    }
    assert_eq!(scene.cluster.fabric.audit().memory_windows, 257);
}

#[test]
fn no_adapter_can_reach_memory_once_it_is_given_back() {
    const LEN: usize = 1 << 18;
    let endings: [fn(&mut Scene); 5] = [
        |_| {},
        |it| it.cluster.nodes[0].close(it.out, Close::Abort),
        |it| it.cluster.nodes[1].close(it.into, Close::Drain),
        |it| it.cluster.nodes[0].process.queue_pairs()[0].fail(),
        |it| it.cluster.nodes[1].host.device(0).port_down(),
    ];
    let mut outcomes = BTreeSet::new();
    for seed in 0..200 {
        let mut scene = Scene::new(seed, Config::default(), LEN);
        let work = if seed % 2 == 0 { Memory::read } else { Memory::write };
        let token = scene.submit(work(&scene.local, scene.key, &[span(0, 0, LEN); 4]));
        scene.cluster.run_for(2 * MICROSECOND * (seed / 10) as u32);
        endings[seed as usize % 5](&mut scene);
        let closing = scene.cluster.nodes[1].close_window(scene.window);

        let mut waits = vec![(0, token, &scene.local), (1, closing, &scene.remote)];
        while !waits.is_empty() {
            let is_done = |nodes: &[Node], node: usize, token: u64| {
                nodes[node].log().completed.contains_key(&token)
            };
            scene.cluster.run_until(|nodes| waits.iter().any(|it| is_done(nodes, it.0, it.1)));
            for (.., memory) in waits.extract_if(.., |it| is_done(&scene.cluster.nodes, it.0, it.1))
            {
                scene.cluster.fabric.declare_reused(memory.all());
            }
        }
        assert!(scene.local.is_returned() && scene.cluster.outcome(1, closing).is_ok());
        outcomes.insert(scene.cluster.outcome(0, token).is_ok());
    }
    assert_eq!(outcomes.len(), 2, "the endings came all early or all late");
}

#[test]
fn work_and_windows_on_a_link_that_is_gone_complete() {
    let mut scene = Scene::new(1, Config::default(), 4096);
    scene.cluster.nodes[1].process.queue_pairs()[0].fail();
    scene.cluster.run_for(Duration::from_secs(1));
    assert_eq!(scene.cluster.fabric.audit().queue_pairs, 0);
    assert!(scene.perform(scene.local.read(scene.key, &[span(0, 0, 1)])).is_err());
    let view = scene.remote.view(0..1, Rights::READ);
    assert!(scene.cluster.nodes[1].open_window(scene.into, view).is_none());
    scene.cluster.nodes[1].close(scene.into, Close::Abort);
    scene.close_window(scene.window);
}

#[test]
fn each_atomic_is_applied_once_over_a_lossy_path() {
    let mut scene = Scene::new(1, Config::default(), 4096);
    scene.cluster.fabric.set_network(Network { loss: 0.03, ..Network::default() });
    let (first, window) = (scene.remote.word(8), scene.key);
    let add = || Work::Atomic { window, offset: 8, atomic: Atomic::FetchAdd(1) };
    let tokens: Vec<_> = (0..300).map(|_| scene.submit(add())).collect();
    for (added, token) in (0..).zip(tokens) {
        assert_eq!(scene.cluster.outcome(0, token).unwrap(), first + added);
    }
    assert!(scene.cluster.fabric.counters().retries > 0);
}

#[test]
fn a_failed_local_atomic_leaves_the_next_one_working() {
    let scene = Scene::new(1, Config::default(), 4096);
    let (owner, first) = (&scene.cluster.nodes[1], scene.remote.word(0));
    let adapter = owner.adapter(scene.into);
    let add = |offset| adapter.apply(&scene.remote.registration, offset, Atomic::FetchAdd(1));
    for (verb, successes) in [(Verb::CreateQp, 0), (Verb::AllocMw, 0), (Verb::PostSend, 1)] {
        owner.process.fail_once(verb, successes, libc::ENOMEM);
        assert!(add(0).is_err());
    }
    assert!(add(1).is_err(), "the word is not aligned");
    assert_eq!([add(0).unwrap(), add(0).unwrap()], [first, first + 1]);
}

#[test]
fn an_adapter_says_what_it_lacks() {
    let usual = Config::default;
    for (config, windows, atomics) in [
        (usual(), true, true),
        (Config { windows: false, ..usual() }, false, false),
        (Config { atomics: false, ..usual() }, true, false),
        (Config { reversed_atomic_results: true, ..usual() }, true, false),
    ] {
        let mut cluster = Cluster::new(1, config, 2);
        let (out, _) = cluster.connect(0, 1);
        let adapter = cluster.nodes[0].adapter(out);
        assert_eq!((adapter.has_windows(), adapter.has_atomics()), (windows, atomics));
        let view = Memory::new(&*adapter, 8, 1).view(0..8, Rights::READ);
        assert_eq!(cluster.nodes[0].open_window(out, view).is_some(), windows);
    }
}

#[test]
fn regions_leave_enough_locked_memory_for_more_links() {
    let mut cluster = Cluster::new(1, Config::default(), 2);
    cluster.nodes[0].process.limit_locked_memory(8 << 20);
    let (out, _) = cluster.connect(0, 1);
    let adapter = cluster.nodes[0].adapter(out);
    let register = |len| adapter.register(Arc::new(Pages::allocate(len).unwrap()));
    let regions = [22, 21, 20, 19, 18, 17, 16, 15, 14, 13, 12, 12].map(|bits| register(1 << bits));
    assert!(regions[..3].iter().all(Result::is_ok));
    assert_eq!(regions[11].as_ref().err().unwrap().kind, FaultKind::Resources);
    (0..30).for_each(|_| _ = cluster.connect(0, 1));
}
