//! Planted breaches: memory that is reused or released while an adapter can still reach it.

use std::ptr;

use verbline_ib_model::Rule;
use verbline_ib_sys::*;

use crate::{assert_caught, rig::*, simulated};

fn byte_of(node: &Node, offset: usize) -> *const [u8] {
    ptr::slice_from_raw_parts(ptr::without_provenance(node.remote(offset).0 as usize), 1)
}

#[test]
fn a_read_that_lands_in_reused_memory() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    let read = Wr::rdma(1, IBV_WR_RDMA_READ, model.client.buffer(0..9000), model.server.remote(0));
    client.qp.post(&[read]).unwrap();
    model.client.fill(8999, b"!");
    model.client.wc();
    assert_caught(&model, &[Rule::BufferReused]);
}

#[test]
fn memory_is_declared_reused_under_a_request() {
    let model = simulated();
    let (client, _) = model.connect(Terms::USUAL);
    for opcode in [IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE] {
        let wr = Wr::rdma(1, opcode, model.client.buffer(0..8), model.server.remote(0));
        client.qp.post(&[wr]).unwrap();
        model.fabric.declare_reused(byte_of(&model.client, 8));
        assert_caught(&model, &[]);
        model.fabric.declare_reused(byte_of(&model.client, 7));
        assert_caught(&model, &[Rule::BufferReused]);
        model.client.wc();
        model.fabric.declare_reused(byte_of(&model.client, 7));
    }
}

#[test]
fn a_bound_window_holds_its_memory_its_region_and_its_qp() {
    let model = simulated();
    let (server, (_, end)) = (&model.server, model.connect(Terms::USUAL));
    server.reregister(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    let window = Mw::new(server);
    end.qp.post(&[window.bind(0..8, REMOTE)]).unwrap();
    server.wc();
    // Posting the invalidation is not enough.
    end.qp.post(&[window.invalidate()]).unwrap();
    model.fabric.declare_reused(byte_of(server, 0));
    assert_caught(&model, &[Rule::BufferReused]);
    // SAFETY: both are live, and stay so.
    let refusals = unsafe {
        [(server.api.ibv_dereg_mr)(server.mr.get()), (server.api.ibv_destroy_qp)(end.qp.raw)]
    };
    assert_eq!(refusals, [libc::EBUSY; 2]);
    assert_caught(&model, &[Rule::TeardownOrder]);
    server.wc();
    model.fabric.declare_reused(byte_of(server, 0));
    let audit = model.fabric.audit();
    assert_eq!((audit.memory_windows, audit.bound_windows), (1, 0));
}
