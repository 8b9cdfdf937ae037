//! Each test plants a breach and sees it caught. The cases in `tests/verbs` plant those of
//! `Inline`, `QpState`, `LocalKey`, `Window`, `PrivateData` and `InvalidArgument`.

use std::{os::fd::BorrowedFd, ptr, time::Duration};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use verbline_ib_model::{Config, Rule};
use verbline_ib_sys::*;

use crate::{assert_caught, rig::*, simulated};

fn write(model: &Modelled, id: u64) -> Wr {
    Wr::rdma(id, IBV_WR_RDMA_WRITE, model.client.buffer(0..8), model.server.remote(0))
}

#[test]
#[should_panic(expected = "process 0 broke QpState")]
fn a_breach_that_nobody_takes_fails_the_test() {
    let model = simulated();
    _ = model.client.qp(Terms::USUAL).enter(IBV_QPS_RTS);
}

#[test]
fn a_send_slot_is_freed_by_the_poll_and_not_by_the_completion() {
    let model = simulated();
    let (client, _) = model.connect(Terms { send_depth: 2, ..Terms::USUAL });
    client.qp.post(&[write(&model, 1).flags(0), write(&model, 2)]).unwrap();
    model.client.clock.settle();
    assert_eq!(client.qp.post(&[write(&model, 3)]), Err((Some(0), libc::ENOMEM)));
    assert_caught(&model, &[Rule::QueueFull]);
    assert_eq!(model.client.completion(), (2, IBV_WC_SUCCESS));
    client.qp.post(&[write(&model, 4), write(&model, 5)]).unwrap();
}

#[test]
fn a_full_srq() {
    let model = simulated();
    let posted = (0..).take_while(|&at| model.server.receive(0, at..at + 1).is_ok()).count();
    assert_eq!(posted, 64);
    assert_caught(&model, &[Rule::QueueFull]);
}

#[test]
fn a_cq_too_small_for_a_flush_is_caught_before_it_overruns() {
    let model = simulated();
    let (client, server) = model.connect(Terms { send_depth: 300, ..Terms::USUAL });
    let _bystander = model.connect(Terms::USUAL);
    model.client.receive(0, 64..72).unwrap();
    client.qp.post(&vec![write(&model, 1).flags(0); 255]).unwrap();
    assert_caught(&model, &[]);
    client.qp.post(&vec![write(&model, 1).flags(0); 2]).unwrap();
    assert_caught(&model, &[Rule::CqBudget]);

    server.qp.enter(IBV_QPS_ERR).unwrap();
    model.fabric.advance(Duration::from_secs(1));
    let events = model.client.async_events();
    assert_eq!(events[..2], [IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL]);
    assert!(model.client_process.queue_pairs().is_empty() && model.client.poll().is_none());
    assert_caught(&model, &[Rule::CqOverrun]);
    // A dead CQ cannot be drained, so there is no clean teardown.
    model.client_process.kill();
}

#[test]
fn a_send_buffer_is_read_late_and_must_not_change() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    model.server.receive(1, 0..8).unwrap();
    client.qp.post(&[Wr::send(2, model.client.fill(0, b"before"))]).unwrap();
    model.client.fill(0, b"after!");
    model.server.wc();
    assert_eq!(model.server.bytes(0..6), b"after!");
    model.client.wc();
    assert_caught(&model, &[Rule::BufferReused]);
}

#[test]
fn an_unsignalled_buffer_is_the_adapters_until_a_later_completion() {
    let model = Modelled::immediate(Config::default());
    let (client, _) = model.connect(Terms::USUAL);
    client.qp.post(&[write(&model, 1).flags(0)]).unwrap();
    model.client.fill(0, b"reused");
    client.qp.post(&[write(&model, 2)]).unwrap();
    model.client.wc();
    assert_caught(&model, &[Rule::BufferReused]);
}

#[test]
fn a_receive_buffer_is_poisoned_and_watched_while_it_is_posted() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    model.server.fill(0, b"stale");
    model.server.receive(1, 0..64).unwrap();
    assert_ne!(model.server.bytes(0..5), b"stale");
    client.qp.post(&[Wr::send(2, model.client.fill(0, b"fresh"))]).unwrap();
    model.client.wc();
    assert_ne!(model.server.bytes(0..5), b"fresh", "the bytes land when they are polled");
    model.server.fill(60, b"mine");
    model.server.wc();
    assert_caught(&model, &[Rule::BufferReused]);
}

#[test]
fn a_receive_buffer_posted_twice() {
    let model = simulated();
    model.server.receive(1, 0..64).unwrap();
    model.server.receive(2, 64..128).unwrap();
    assert_caught(&model, &[]);
    model.server.receive(3, 127..200).unwrap();
    assert_caught(&model, &[Rule::BufferReused]);
}

#[test]
fn a_region_deregistered_under_a_send() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    client.qp.post(&[write(&model, 1)]).unwrap();
    model.client.reregister(0);
    assert_caught(&model, &[Rule::BufferFreed]);
    assert_eq!(model.client.completion(), (1, IBV_WC_LOC_PROT_ERR));
}

#[test]
fn a_region_unmapped_while_registered() {
    // Far below where the kernel puts mappings, so that no other test's fills the hole.
    let (place, len) = (ptr::without_provenance_mut(0x10_0000_0000), 1 << 16);
    let model = simulated();
    // SAFETY: the mapping is this test's own, and the model does not touch it.
    let mr = unsafe {
        let start = mmap_anonymous(place, len, ProtFlags::READ, MapFlags::PRIVATE).unwrap();
        let mr = made((model.client.api.ibv_reg_mr)(model.client.pd, start, len, 0)).unwrap();
        munmap(start, len).unwrap();
        mr
    };
    model.client.deregister(mr);
    assert_caught(&model, &[Rule::BufferFreed]);
}

#[test]
fn a_receive_into_a_read_only_region() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    model.server.reregister(0);
    model.server.receive(1, 0..8).unwrap();
    assert_caught(&model, &[Rule::LocalKey]);
    client.qp.post(&[Wr::send(2, model.client.buffer(0..8))]).unwrap();
    assert_eq!(model.server.completion(), (1, IBV_WC_LOC_PROT_ERR));
    assert_eq!(model.client.completion(), (2, IBV_WC_REM_OP_ERR));
}

#[test]
fn an_empty_srq() {
    for (forbid_rnr, rnr_timer, rule) in
        [(true, 12, Rule::ReceiverNotReady), (false, 0, Rule::RnrTimer)]
    {
        let model = Modelled::simulated(1, Config { forbid_rnr, ..Config::default() });
        let (client, _) = model.connect(Terms { rnr_timer, ..Terms::USUAL });
        client.qp.post(&[Wr::send(1, model.client.buffer(0..8))]).unwrap();
        model.client.clock.settle();
        client.qp.enter(IBV_QPS_ERR).unwrap();
        model.client.clock.settle();
        assert_caught(&model, &[rule]);
    }
}

#[test]
fn a_read_on_a_connection_that_negotiated_none() {
    let model = simulated();
    let (client, _) = model.connect(Terms { reads: 0, ..Terms::USUAL });
    let read = Wr::rdma(1, IBV_WR_RDMA_READ, model.client.buffer(0..8), model.server.remote(0));
    assert!(client.qp.post(&[read]).is_err());
    assert_caught(&model, &[Rule::ReadDepth]);
}

#[test]
fn an_id_destroyed_under_its_event() {
    let model = simulated();
    let id = model.client.id();
    id.resolve_addr(None, (SERVER, 1).into()).unwrap();
    let event = model.client.clock.wait(|| model.client.hold_cm_event());
    assert_eq!(model.client_host.audit().unacknowledged_events, 1);
    model.client.destroy_id(id);
    assert_caught(&model, &[Rule::UnacknowledgedEvent]);
    // SAFETY: the model keeps an acknowledged event allocated for a while.
    unsafe {
        (model.client.api.rdma_ack_cm_event)(event);
        assert_ne!((*event).id, id.raw, "the ack poisons the event");
        (model.client.api.rdma_ack_cm_event)(event);
    }
    assert_caught(&model, &[Rule::UseAfterDestroy]);
}

#[test]
fn a_qp_destroyed_under_its_event() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    client.qp.enter(IBV_QPS_ERR).unwrap();
    model.client.clock.wait(|| model.client.hold_async_event());
    model.client.destroy_qp(client.qp);
    assert_caught(&model, &[Rule::UnacknowledgedEvent]);
}

#[test]
fn a_cq_destroyed_under_its_event_or_acknowledged_twice() {
    let model = Modelled::simulated(1, Config { spurious_wakeups: 1.0, ..Config::default() });
    model.client.acknowledge_wakeup();
    assert_caught(&model, &[Rule::UnacknowledgedEvent]);
    model.client.arm(false);
    model.client.hold_wakeup().unwrap();
    drop(model.pair);
    let breaches = model.fabric.take_breaches();
    assert_eq!(breaches.iter().map(|it| it.rule).collect::<Vec<_>>(), [Rule::UnacknowledgedEvent]);
}

#[test]
fn a_qp_on_an_srq_destroyed_before_it_has_drained() {
    let model = simulated();
    let teardown = |steps: &dyn Fn(Qp), expected: &[Rule]| {
        let (client, _) = model.connect(Terms::USUAL);
        steps(client.qp);
        model.client.destroy_qp(client.qp);
        assert_caught(&model, expected);
    };
    let fail_and_wait = |qp: Qp, millis| {
        qp.enter(IBV_QPS_ERR).unwrap();
        model.fabric.advance(Duration::from_millis(millis));
    };
    teardown(&|_| {}, &[Rule::TeardownOrder]);
    teardown(&|qp| fail_and_wait(qp, 0), &[Rule::TeardownOrder]);
    teardown(&|qp| fail_and_wait(qp, 1), &[Rule::TeardownOrder]);
    teardown(&|qp| fail_and_wait(qp, 100), &[]);
    let in_order = |qp| {
        fail_and_wait(qp, 1);
        assert_eq!(model.client.async_events(), [IBV_EVENT_QP_LAST_WQE_REACHED]);
    };
    teardown(&in_order, &[]);
}

#[test]
fn a_qp_destroyed_with_a_shared_buffer_in_the_cq() {
    let model = simulated();
    let (client, server) = model.connect(Terms::USUAL);
    model.server.receive(1, 0..8).unwrap();
    client.qp.post(&[Wr::send(2, model.client.buffer(0..8))]).unwrap();
    model.client.wc();
    server.qp.enter(IBV_QPS_ERR).unwrap();
    model.server.clock.wait(|| model.server.async_event());
    model.server.destroy_qp(server.qp);
    assert_caught(&model, &[Rule::DroppedCompletions]);
    assert!(model.server.poll().is_none());
}

#[test]
fn an_event_channel_destroyed_before_its_ids() {
    let model = simulated();
    // SAFETY: the channel is live, and the model refuses to destroy it.
    unsafe { (model.client.api.rdma_destroy_event_channel)(model.client.events) };
    assert_caught(&model, &[Rule::TeardownOrder]);
}

#[test]
fn a_post_to_a_destroyed_qp() {
    let model = simulated();
    let qp = model.client.qp(Terms::USUAL);
    model.client.destroy_qp(qp);
    assert!(qp.post(&[write(&model, 1)]).is_err());
    assert_caught(&model, &[Rule::UseAfterDestroy]);
}

#[test]
fn an_accept_before_the_qp_can_receive() {
    let model = simulated();
    model.connect(Terms { accept_in: IBV_QPS_INIT, ..Terms::USUAL });
    assert_caught(&model, &[Rule::CmState]);
}

#[test]
fn a_qp_reused_before_its_timewait_is_over() {
    let model = simulated();
    let (client, server) = model.connect(Terms::USUAL);
    let (again, _) = model.route();
    client.id.disconnect().unwrap();
    model.server.expect(RDMA_CM_EVENT_DISCONNECTED);
    server.id.disconnect().unwrap();
    model.client.expect(RDMA_CM_EVENT_DISCONNECTED);
    assert!(again.connect(Terms::USUAL.param(client.qp), &[]).is_err());
    assert_caught(&model, &[Rule::CmState]);
    model.client.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    again.connect(Terms::USUAL.param(client.qp), &[]).unwrap();
}

#[test]
fn a_blocking_read_on_the_virtual_clock() {
    let model = simulated();
    // SAFETY: the channel is live, and owns the descriptor.
    let fd = unsafe { BorrowedFd::borrow_raw((*model.client.events).fd) };
    rustix::fs::fcntl_setfl(fd, rustix::fs::OFlags::empty()).unwrap();
    assert!(model.client.cm_event().is_none());
    assert_caught(&model, &[Rule::WouldBlock]);
}

#[test]
fn a_feature_that_the_model_lacks() {
    let model = simulated();
    let init = ibv_qp_init_attr { qp_type: IBV_QPT_XRC_SEND, ..model.client.qp_init(Terms::USUAL) };
    assert!(model.client.create_qp(init).is_err());
    assert_caught(&model, &[Rule::NotModelled]);
}

#[test]
fn a_failed_completion_misleads_whoever_reads_its_opcode() {
    let model = simulated();
    let (client, _) = model.connect(Terms { receive_depth: 1, ..Terms::USUAL });
    client.qp.enter(IBV_QPS_ERR).unwrap();
    client.qp.receive(1, model.client.buffer(8..16)).unwrap();
    client.qp.post(&[write(&model, 2)]).unwrap();
    let seen = [model.client.wc(), model.client.wc()].map(|wc| (wc.wr_id, wc.opcode & IBV_WC_RECV));
    assert_eq!(seen, [(1, 0), (2, IBV_WC_RECV)]);
}
