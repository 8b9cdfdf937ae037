//! Random use of the transport under random faults. `VERBLINE_SEEDS=FIRST..END` picks the seeds.

use std::{env, panic, time::Duration};

use fastrand::Rng;
use verbline_core::transport::{Atomic, Close, LinkId, Rights, WindowId, WindowKey, Work};
use verbline_ib_model::{Config, Counters, Network, Verb::*};

use crate::{
    cluster::{Cluster, DIAL_TIME, RECEIVE_BUFFERS},
    memory::{Memory, span},
};

const NODES: usize = 3;
const STEPS: usize = 80;
const FALLIBLE: [verbline_ib_model::Verb; 13] = [
    RegMr,
    AllocMw,
    CreateCq,
    CreateSrq,
    CreateQp,
    ModifyQp,
    ReqNotifyCq,
    PostSend,
    PostRecv,
    InitQpAttr,
    Connect,
    Accept,
    Establish,
];

fn use_transport(cluster: &mut Cluster, rng: &mut Rng, at: usize) {
    let link = rng.choice(cluster.nodes[at].log().links.keys().copied());
    match (rng.u8(..10), link) {
        (0..6, Some(link)) => cluster.nodes[at].send(link, rng.usize(..80)),
        (6, Some(link)) => cluster.nodes[at].close(link, Close::Drain),
        (7, Some(link)) => cluster.nodes[at].close(link, Close::Abort),
        _ => cluster.dial(at, rng.usize(..NODES)),
    }
}

/// The windows that are open, each with its node. Work may pick one that is not for its link.
type Windows = Vec<(usize, WindowId, WindowKey)>;

fn use_memory(cluster: &mut Cluster, rng: &mut Rng, at: usize, windows: &mut Windows) {
    const LEN: usize = 20_000;
    let node = &mut cluster.nodes[at];
    let Some(link) = rng.choice(node.log().links.keys().copied()) else { return };
    let Ok(memory) = Memory::try_new(&*node.adapter(link), LEN, 0) else { return };
    let spans = vec![span(0, 0, rng.usize(1..LEN)); rng.usize(1..40)];
    match (rng.u8(..8), windows.iter().rfind(|(owner, ..)| *owner != at)) {
        (0 | 1, Some(&(.., key))) => _ = node.submit(link, memory.read(key, &spans)),
        (2 | 3, Some(&(.., key))) => _ = node.submit(link, memory.write(key, &spans)),
        (4, Some(&(.., window))) => {
            let atomic = Atomic::FetchAdd(0);
            node.submit(link, Work::Atomic { window, offset: 0, atomic });
        }
        (5, _) => {
            for (_, window, _) in windows.extract_if(.., |(owner, ..)| *owner == at) {
                node.close_window(window);
            }
        }
        _ => {
            let view = memory.view(0..LEN, Rights::READ | Rights::WRITE | Rights::ATOMIC);
            windows.extend(node.open_window(link, view).map(|(window, key)| (at, window, key)));
        }
    }
}

fn inject_fault(cluster: &mut Cluster, rng: &mut Rng, at: usize) {
    let Cluster { nodes, fabric, .. } = cluster;
    let node = &nodes[at];
    match rng.u8(..12) {
        0 => fabric.partition(&node.host, &nodes[(at + 1) % NODES].host),
        1 => node.host.device(0).port_down(),
        2 => node.host.device(0).remove(),
        3 | 4 => rng.choice(node.process.queue_pairs()).into_iter().for_each(|qp| qp.fail()),
        5 | 6 => node.process.fail_once(rng.choice(FALLIBLE).unwrap(), rng.u32(..3), libc::ENOMEM),
        7 => nodes[at].stopped = true,
        8 => fabric.set_network(Network {
            loss: rng.f64() / 10.0,
            management_loss: rng.f64() / 3.0,
            delay: Duration::ZERO..=Duration::from_micros(1 << rng.u32(..12)),
            adapter_delay: Duration::ZERO..=Duration::from_micros(1 << rng.u32(..12)),
            ..Network::default()
        }),
        _ => repair(cluster),
    }
}

fn repair(cluster: &mut Cluster) {
    cluster.fabric.heal();
    cluster.fabric.set_network(Network::default());
    for node in &mut cluster.nodes {
        node.stopped = false;
        node.host.device(0).restore();
        node.host.device(0).port_up();
        FALLIBLE.into_iter().for_each(|verb| node.process.fail_at_random(verb, 0.0, 0));
    }
}

fn run(seed: u64) -> Counters {
    let mut rng = Rng::with_seed(seed);
    let config = Config {
        max_inline: [0, 60, 512, 512][rng.usize(..4)],
        last_wqe_reached: rng.u8(..4) > 0,
        reuse_qp_numbers: rng.bool(),
        spurious_wakeups: rng.f64() / 4.0,
        ..Config::default()
    };
    let mut cluster = Cluster::new(seed, config, NODES as u32);
    let mut windows = Windows::new();
    for _ in 0..STEPS {
        let at = rng.usize(..NODES);
        if rng.u8(..4) == 0 {
            inject_fault(&mut cluster, &mut rng, at);
        } else if !cluster.nodes[at].stopped {
            use_transport(&mut cluster, &mut rng, at);
            if rng.u8(..3) == 0 {
                use_memory(&mut cluster, &mut rng, at, &mut windows);
            }
        }
        cluster.run_for(Duration::from_micros(1 << rng.u32(..19)));
    }

    // Once the faults end, each link sends all that it was asked to or says why not.
    repair(&mut cluster);
    cluster.run_for(3 * DIAL_TIME);
    for node in &mut cluster.nodes {
        assert!(node.is_done());
        let open: Vec<LinkId> = node.log().links.keys().copied().collect();
        open.into_iter().for_each(|link| node.close(link, Close::Drain));
    }
    cluster.run_for(DIAL_TIME);
    let audit = cluster.fabric.audit();
    assert_eq!((audit.queue_pairs, audit.bound_windows), (0, 0));
    assert_eq!(audit.memory_regions, audit.shared_receive_queues, "only the pools' are left");

    // Every pool still has its buffers.
    for at in 0..NODES {
        let (out, into) = cluster.exchange(at, (at + 1) % NODES, 40);
        cluster.nodes[at].close(out, Close::Abort);
        cluster.nodes[(at + 1) % NODES].close(into, Close::Abort);
    }
    cluster.run_for(DIAL_TIME);
    let audit = cluster.fabric.audit();
    assert_eq!(
        (audit.shared_receive_queues, audit.posted_receives),
        (NODES, NODES * RECEIVE_BUFFERS)
    );
    cluster.fabric.counters()
}

#[test]
fn no_fault_breaks_a_promise_of_the_seam_or_of_verbs() {
    let seeds = env::var("VERBLINE_SEEDS").unwrap_or("0..100".into());
    let (first, end) = seeds.split_once("..").expect("VERBLINE_SEEDS is FIRST..END");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let failed: Vec<u64> =
        seeds.filter(|&seed| panic::catch_unwind(|| run(seed)).is_err()).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn a_seed_replays() {
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
}
