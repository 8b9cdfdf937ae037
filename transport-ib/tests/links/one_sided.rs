//! Windows and one-sided work: on Soft-RoCE in the lab, and on the model anywhere else.

use std::sync::Arc;

use verbline_core::transport::*;
use verbline_ib::{Options, Rdma};
use verbline_ib_model::{Config, Fabric};

use crate::{SERVER, rig::*, tests};

pub const TESTS: &[Test] = tests![
    reads_writes_and_atomics_reach_a_window,
    a_peer_reaches_only_what_is_open_to_its_link,
    a_window_opens_behind_packets_that_are_sent_again,
    a_link_that_ends_in_mid_transfer_returns_its_memory,
];

const TOKEN: u64 = u64::MAX;

/// The client does the work, on the server's windows.
fn on_any_adapter(test: impl FnOnce(&mut Pair, [Arc<dyn Adapter>; 2])) {
    let run = |mut pair: Pair| {
        let infos = [pair.client.info(pair.at_client), pair.server.info(pair.at_server)];
        let adapters = infos.map(adapter_of);
        test(&mut pair, adapters);
    };
    if in_lab() {
        return run(Pair::new(SERVER, SMALLEST_POOL));
    }
    let fabric = Fabric::immediate(Config::default());
    let [mut server, client] = [1, 2].map(|end| {
        let process = fabric.add_host([10, 77, 0, end].into()).spawn();
        let options = Options { pool_bytes: SMALLEST_POOL, ..Options::default() };
        Node::on(Rdma::with_api(process.api(), options).unwrap())
    });
    let address = server.listen(SERVER).unwrap();
    run(Pair::between(client, (server, address)));
    assert!(fabric.audit().is_empty(), "{:?}", fabric.audit());
}

impl Pair {
    /// Returns once a later packet has arrived.
    fn open(&mut self, view: View) -> (WindowId, WindowKey) {
        let window = self.server.engine.lane.open_window(self.at_server, view).unwrap();
        let (from, to) = ((&mut self.server, self.at_server), (&mut self.client, self.at_client));
        transfer(from, to, &[vec![1]]);
        window
    }

    fn close(&mut self, window: WindowId) {
        self.server.engine.lane.close_window(window, TOKEN);
        self.outcome().unwrap();
    }

    fn perform(&mut self, work: Work) -> Result<u64, Fault> {
        self.client.engine.lane.submit(self.at_client, TOKEN, work);
        self.client.engine.lane.flush();
        self.outcome()
    }

    fn outcome(&mut self) -> Result<u64, Fault> {
        let mut outcome = None;
        run_until([&mut self.client, &mut self.server], |nodes| {
            outcome = nodes.iter_mut().find_map(|node| node.engine.log.completed.remove(&TOKEN));
            outcome.is_some()
        });
        outcome.unwrap()
    }

    /// The refusal ends the link, so this makes a new one.
    #[track_caller]
    fn assert_refused(&mut self, work: Work) {
        assert_eq!(self.perform(work).unwrap_err().kind, FaultKind::Lost);
        assert_fault(&self.client.await_closed(self.at_client), FaultKind::Lost, &[]);
        self.reconnect();
    }
}

fn reads_writes_and_atomics_reach_a_window() {
    const LEN: usize = 1 << 20;
    on_any_adapter(|pair, [near, far]| {
        let (local, remote) = (Memory::new(&*near, LEN, 1), Memory::new(&*far, LEN, 2));
        let all = Rights::READ | Rights::WRITE | Rights::ATOMIC;
        let (window, key) = pair.open(remote.view(8..LEN, all));

        pair.perform(local.read(key, &[span(1, 3, LEN - 20)])).unwrap();
        assert!(local.bytes(1..LEN - 19) == remote.bytes(11..LEN - 9));

        // Far more spans than slots. They overlap, so only one order gives these bytes.
        let spans: Vec<_> = (0..200).map(|n| span(n * 5000, n * 90 % 7000, 1 + n * 11)).collect();
        let mut expected = remote.bytes(0..LEN);
        for &Span { local: from, remote: to, len } in &spans {
            expected[8 + to as usize..][..len].copy_from_slice(&local.bytes(from..from + len));
        }
        pair.perform(local.write(key, &spans)).unwrap();
        assert!(remote.bytes(0..LEN) == expected && local.is_returned());

        assert!(near.has_atomics() && far.has_atomics());
        let (first, new) = (remote.word(24), 0x0102_0304_0506_07f8);
        let mut change = |atomic| pair.perform(Work::Atomic { window: key, offset: 16, atomic });
        assert_eq!(change(Atomic::CompareSwap { expected: !first, new }).unwrap(), first);
        assert_eq!(change(Atomic::CompareSwap { expected: first, new }).unwrap(), first);
        assert_eq!(change(Atomic::FetchAdd(9)).unwrap(), new);
        for sum in 9..12 {
            assert_eq!(
                far.apply(&remote.registration, 24, Atomic::FetchAdd(1)).unwrap(),
                new + sum
            );
        }
        assert_eq!(remote.word(24), new + 12);

        pair.close(window);
        assert!(remote.is_returned());
        pair.exchange();
    });
}

fn a_peer_reaches_only_what_is_open_to_its_link() {
    on_any_adapter(|pair, [near, far]| {
        let (local, remote) = (Memory::new(&*near, 4096, 1), Memory::new(&*far, 4096, 2));
        let before = [&local, &remote].map(|memory| memory.bytes(0..4096));
        let one_byte = [span(0, 0, 1)];
        let attempts: [(Rights, &dyn Fn(WindowKey) -> Work); 5] = [
            (Rights::WRITE, &|key| local.write(key, &[span(0, 1, 64)])),
            (Rights::READ, &|key| {
                local.read(WindowKey { address: key.address - 1, ..key }, &one_byte)
            }),
            (Rights::READ | Rights::ATOMIC, &|key| local.write(key, &one_byte)),
            (Rights::WRITE | Rights::ATOMIC, &|key| local.read(key, &one_byte)),
            (Rights::READ | Rights::WRITE, &|window| Work::Atomic {
                window,
                offset: 0,
                atomic: Atomic::FetchAdd(1),
            }),
        ];
        for (rights, attempt) in attempts {
            let (window, key) = pair.open(remote.view(64..128, rights));
            pair.assert_refused(attempt(key));
            pair.close(window);
        }

        // The window is open on one link, and its key is tried on the next.
        let (elsewhere, key) = pair.open(remote.view(64..128, Rights::WRITE));
        pair.reconnect();
        pair.assert_refused(local.write(key, &one_byte));
        pair.close(elsewhere);

        // The same bytes are open again, under another key.
        let (window, revoked) = pair.open(remote.view(64..128, Rights::WRITE));
        pair.close(window);
        pair.open(remote.view(64..128, Rights::WRITE));
        pair.assert_refused(local.write(revoked, &one_byte));
        assert!([&local, &remote].map(|memory| memory.bytes(0..4096)) == before);
    });
}

fn a_window_opens_behind_packets_that_are_sent_again() {
    on_any_adapter(|pair, [near, _]| {
        let Pair { client, server, at_client, at_server, .. } = pair;
        let memory = Memory::new(&*near, 4096, 1);
        // More than the server has buffers for, and the last ones are unsignalled.
        assert!((0..22).all(|_| client.engine.send(*at_client, b"ahead", Doorbell::Now)));
        client.engine.lane.open_window(*at_client, memory.view(0..4096, Rights::READ)).unwrap();
        run_until([server, client], |[server, _]| server.link(*at_server).packets.len() == 22);
        server.engine.log.links.get_mut(at_server).unwrap().packets.clear();
        pair.exchange();
    });
}

fn a_link_that_ends_in_mid_transfer_returns_its_memory() {
    const LEN: usize = 1 << 19;
    on_any_adapter(|pair, [near, far]| {
        let (local, remote) = (Memory::new(&*near, LEN, 1), Memory::new(&*far, LEN, 2));
        // Too much to be posted without a poll.
        let spans = [span(0, 0, LEN); 4];
        for work in [Memory::read, Memory::write] {
            let (window, key) = pair.open(remote.view(0..LEN, Rights::READ | Rights::WRITE));
            pair.client.engine.lane.submit(pair.at_client, TOKEN, work(&local, key, &spans));
            pair.client.engine.close(pair.at_client, Close::Abort);
            assert!(pair.outcome().is_err() && local.is_returned());
            pair.server.await_closed(pair.at_server);
            pair.close(window);
            assert!(remote.is_returned());
            pair.reconnect();
        }

        // A registration outlives both its transport and the work that was left.
        let (_, key) = pair.open(remote.view(0..LEN, Rights::READ));
        pair.client.engine.lane.submit(pair.at_client, TOKEN, local.read(key, &spans));
        pair.client = Node::on(Rdma::new(Options::default()).unwrap());
        assert!(local.is_returned());
        std::thread::spawn(move || drop(local)).join().unwrap();
    });
}
