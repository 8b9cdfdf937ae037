//! The reliable-connection protocol under loss and delay, and its repeatability.

use std::time::Duration;

use verbline_ib_model::{Config, Counters, Network};
use verbline_ib_sys::*;

use crate::rig::*;

const SLOT: usize = 20_000;
const BATCH: usize = 12;

/// Moves batches of sends, writes and reads over a bad network, checking every byte. Returns when
/// each request completed.
fn run(seed: u64) -> (Vec<Duration>, Counters) {
    let model = Modelled::simulated(seed, Config::default());
    let (start, mut rng) = (model.fabric.now(), fastrand::Rng::with_seed(seed));
    let (client, _) = model.connect(Terms { retries: 7, reads: 2, ..Terms::USUAL });
    let delay = Duration::from_micros(1)..=Duration::from_millis(2);
    model.fabric.set_network(Network { loss: 0.04, delay, ..Network::default() });
    let mut times = Vec::new();
    for _ in 0..3 {
        let opcodes = [IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ];
        let batch: Vec<_> = (0..BATCH)
            .map(|slot| {
                (slot * SLOT, opcodes[rng.usize(..3)], pattern(rng.usize(..SLOT), rng.u64(..)))
            })
            .collect();
        for (at, opcode, data) in &batch {
            let source = if *opcode == IBV_WR_RDMA_READ { &model.server } else { &model.client };
            source.fill(*at, data);
            let local = model.client.buffer(*at..at + data.len());
            client
                .qp
                .post(&[Wr::rdma(*at as u64, *opcode, local, model.server.remote(*at))])
                .unwrap();
        }
        for (at, opcode, data) in &batch {
            let range = *at..at + data.len();
            if *opcode == IBV_WR_SEND {
                // Posted late, so that the send is often refused first.
                model.server.receive(*at as u64, *at..at + SLOT).unwrap();
                let wc = model.server.wc();
                assert_eq!((wc.status, wc.byte_len as usize), (0, data.len()), "seed {seed}");
            }
            assert_eq!(model.client.completion(), (*at as u64, IBV_WC_SUCCESS), "seed {seed}");
            let intact = |node: &Node| node.bytes(range.clone()) == *data;
            assert!(intact(&model.client) && intact(&model.server), "seed {seed}");
            times.push(model.fabric.now() - start);
        }
    }
    (times, model.fabric.counters())
}

#[test]
fn every_request_completes_once_in_order_and_intact() {
    let totals = (0..300).map(run).map(|(_, it)| [it.lost, it.retries, it.rnr_naks]);
    let totals = totals.reduce(|sum, it| [0, 1, 2].map(|index| sum[index] + it[index])).unwrap();
    assert!(totals.iter().all(|&total| total > 300), "the network was too kind: {totals:?}");
}

#[test]
fn a_seed_repeats_on_any_thread_and_another_differs() {
    let elsewhere = std::thread::spawn(|| run(5));
    assert_eq!(run(5), elsewhere.join().unwrap());
    assert_ne!(run(5), run(6));
}

#[test]
fn data_overtakes_the_ready_message_by_itself() {
    let model = crate::simulated();
    let (client, _) = model.negotiate(model.route().0, Terms::USUAL);
    client.id.establish().unwrap();
    model.exchange(client);
    assert!(model.server.cm_event().is_none());
    model.server.expect(RDMA_CM_EVENT_ESTABLISHED);
}
