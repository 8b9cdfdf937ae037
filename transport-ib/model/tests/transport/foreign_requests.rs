//! A request that verbline never posts, put on one of its QPs behind its back.
#![allow(unsafe_code)]

use std::{cell::Cell, ptr, sync::OnceLock};

use verbline_core::transport::FaultKind;
use verbline_ib::{Options, Rdma};
use verbline_ib_model::Config;
use verbline_ib_sys::*;
use verbline_seam_test::Engine;

use crate::cluster::Cluster;

static MODEL: OnceLock<&Api> = OnceLock::new();
thread_local!(static LAST_QP: Cell<*mut ibv_qp> = const { Cell::new(ptr::null_mut()) });

unsafe extern "C" fn note_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the same contract.
    LAST_QP.set(unsafe { (MODEL.wait().ibv_create_qp)(pd, init) });
    LAST_QP.get()
}

#[test]
fn a_write_with_immediate_data_is_no_packet() {
    let mut cluster = Cluster::new(1, Config::default(), 2);
    let node = &mut cluster.nodes[0];
    let api = Api { ibv_create_qp: note_qp, ..**MODEL.get_or_init(|| node.process.api()) };
    let mut transport = Rdma::with_api(Box::leak(api.into()), Options::default()).unwrap();
    (node.engine, node.transport) = (Engine::new(&mut transport, node.engine.now), transport);
    let (_, into) = cluster.connect(0, 1);

    let mut write = ibv_send_wr { opcode: IBV_WR_RDMA_WRITE_WITH_IMM, ..Default::default() };
    // SAFETY: the QP is live, and the request names no memory.
    let status = unsafe {
        let qp = LAST_QP.get();
        (*(*qp).context).ops.post_send.unwrap()(qp, &mut write, &mut ptr::null_mut())
    };
    assert_eq!(status, 0);
    cluster.run_until(|nodes| nodes[1].link(into).closed.is_some());
    assert_eq!(cluster.nodes[1].link(into).closed.as_ref().unwrap().kind, FaultKind::Garbage);
}
