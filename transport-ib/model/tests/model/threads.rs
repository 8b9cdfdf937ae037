//! An immediate fabric under real threads.

use std::{os::fd::BorrowedFd, sync::mpsc, thread};

use rustix::fs::{OFlags, fcntl_setfl};
use verbline_ib_model::Config;
use verbline_ib_sys::*;

use crate::rig::*;

/// Lends the rig to another thread, which the model allows as the libraries do.
struct Lent<T>(T);

// SAFETY: the two threads of each test use different nodes, or only the C objects of one.
unsafe impl<T> Send for Lent<T> {}

impl<T> Lent<T> {
    fn take(self) -> T {
        self.0
    }
}

/// Sleeps in a blocking `ibv_get_cq_event` until there is a completion.
fn sleep_for_completion(node: &Node) -> ibv_wc {
    // SAFETY: the channel is live, and owns the descriptor.
    fcntl_setfl(unsafe { BorrowedFd::borrow_raw((*node.wakeups).fd) }, OFlags::empty()).unwrap();
    loop {
        node.arm(false);
        if let Some(wc) = node.poll() {
            return wc;
        }
        node.wakeup().unwrap();
    }
}

#[test]
fn sleeping_threads_lose_no_wakeup_and_rnr_retries_run_by_themselves() {
    const MESSAGES: u64 = 2000;
    let model = Modelled::immediate(Config::default());
    let (client, _) = model.connect(Terms { rnr_timer: 1, ..Terms::USUAL });
    let send = |number: u64| {
        client.qp.post(&[Wr::send(number, model.client.fill(0, &number.to_le_bytes()))]).unwrap();
    };
    send(0);
    assert!(model.fabric.counters().rnr_naks > 0);
    let server = Lent(&model.server);
    thread::scope(|scope| {
        scope.spawn(move || {
            let server = server.take();
            for number in 0..MESSAGES {
                server.receive(number, 0..8).unwrap();
                assert_eq!(sleep_for_completion(server).status, IBV_WC_SUCCESS);
                assert_eq!(server.bytes(0..8), number.to_le_bytes());
            }
        });
        for number in 1..=MESSAGES {
            assert_eq!(sleep_for_completion(&model.client).status, IBV_WC_SUCCESS);
            if number < MESSAGES {
                send(number);
            }
        }
    });
}

#[test]
fn a_destroy_waits_for_the_ack_of_another_thread() {
    let model = Modelled::immediate(Config::default());
    let (client, _) = model.connect(Terms::USUAL);
    client.qp.enter(IBV_QPS_ERR).unwrap();
    let mut event = model.client.hold_async_event().unwrap();
    let (node, (started, has_started)) = (Lent((&model.client, client.qp)), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(move || {
            let (node, qp) = node.take();
            started.send(()).unwrap();
            node.destroy_qp(qp);
        });
        has_started.recv().unwrap();
        for _ in 0..1000 {
            assert_eq!(model.client_process.audit().queue_pairs, 1);
            thread::yield_now();
        }
        // SAFETY: the event was read above, and its QP is not destroyed until this ack.
        unsafe { (model.client.api.ibv_ack_async_event)(&mut event) };
    });
    assert_eq!(model.client_process.audit().queue_pairs, 0);
}
