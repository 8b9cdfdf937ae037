//! Calls that are refused, requests that fail, and teardown.

use libc::{EBUSY, EINVAL, ENOMEM};
use verbline_ib_model::Rule;
use verbline_ib_sys::*;

use crate::{Bench, cases, rig::*};

fn small_write(bench: &Bench, id: u64) -> Wr {
    Wr::rdma(id, IBV_WR_RDMA_WRITE, bench.client.buffer(0..8), bench.server.remote(0))
}

/// The status of one request on a new connection.
fn outcome(bench: &Bench, terms: Terms, wr: Wr) -> ibv_wc_status {
    bench.connect(terms).0.qp.post(&[wr]).unwrap();
    bench.client.wc().status
}

cases! {
    fn unsignalled_sends_keep_their_slots(bench) {
        bench.breaks(Rule::QueueFull);
        let (client, _) = bench.connect(Terms { send_depth: 3, ..Terms::USUAL });
        let (other, _) = bench.connect(Terms::USUAL);
        let accepted = (0..20).take_while(|_| {
            bench.server.receive(0, 0..8).unwrap();
            let posted = client.qp.post(&[Wr::send(0, bench.client.buffer(0..8)).flags(0)]);
            if posted.is_ok() {
                bench.server.wc();
                // A round trip on another QP lets the acknowledgement arrive.
                other.qp.post(&[small_write(bench, 1)]).unwrap();
                bench.client.wc();
            }
            posted.inspect_err(|&error| assert_eq!(error, (Some(0), ENOMEM))).is_ok()
        });
        assert_eq!(accepted.count(), bench.differs(3, 20));
    }

    fn a_chain_can_half_succeed(bench) {
        bench.breaks(Rule::InvalidArgument);
        let (client, _) = bench.connect(Terms::USUAL);
        let mut too_wide = small_write(bench, 2);
        too_wide.list = vec![bench.client.buffer(0..1); 40];
        let chain = [small_write(bench, 1), too_wide, small_write(bench, 3)];
        assert_eq!(client.qp.post(&chain), Err((Some(1), EINVAL)));
        client.qp.post(&[small_write(bench, 4)]).unwrap();
        assert_eq!([bench.client.wc().wr_id, bench.client.wc().wr_id], [1, 4]);
    }

    fn the_inline_limit_is_settled_at_creation(bench) {
        bench.breaks(Rule::Inline);
        let init = bench.client.qp_init(Terms { inline: 513, ..Terms::USUAL });
        assert_eq!(bench.client.create_qp(init).err(), Some(EINVAL));
        let (client, _) = bench.connect(Terms::USUAL);
        let too_long = Wr::send(1, bench.client.buffer(0..65)).flags(IBV_SEND_INLINE);
        assert_eq!(client.qp.post(&[too_long]), Err((Some(0), bench.differs(ENOMEM, EINVAL))));
    }

    fn a_qp_on_an_srq_has_no_receive_depth(bench) {
        bench.breaks(Rule::InvalidArgument);
        let mut init = bench.client.qp_init(Terms::USUAL);
        init.cap.max_recv_wr = 16;
        assert_eq!(bench.client.create_qp(init).err(), bench.differs(Some(EINVAL), None));
    }

    fn transitions_need_their_order_and_their_attributes(bench) {
        bench.breaks(Rule::QpState);
        let (client, _) = bench.connect(Terms::USUAL);
        let [init, rtr, rts] = [1, 2, 3].map(|state| client.id.qp_attr(state).unwrap());
        let qp = bench.client.qp(Terms::USUAL);
        assert_eq!(qp.modify(rtr.0, rtr.1), Err(EINVAL));
        assert_eq!(qp.enter(IBV_QPS_ERR), Err(EINVAL));
        for (attr, mask) in [init, rtr, rts] {
            let attributes = (1..26).map(|bit| 1 << bit).filter(|bit| mask & bit != 0);
            attributes.for_each(|bit| assert_eq!(qp.modify(attr, mask & !bit), Err(EINVAL)));
            assert_eq!(qp.modify(attr, mask | IBV_QP_QKEY), Err(EINVAL));
            qp.modify(attr, mask).unwrap();
        }
        qp.enter(IBV_QPS_ERR).unwrap();
        assert_eq!(qp.modify(rts.0, rts.1), Err(EINVAL));
    }

    fn a_send_before_rts_is_refused(bench) {
        bench.breaks(Rule::QpState);
        let qp = bench.client.qp(Terms::USUAL);
        qp.prepare(bench.route().0, IBV_QPS_INIT, Terms::USUAL);
        assert_eq!(qp.post(&[small_write(bench, 1)]), Err((bench.differs(Some(0), None), EINVAL)));
    }

    fn remote_write_access_needs_local_write_access(bench) {
        bench.breaks(Rule::InvalidArgument);
        assert_eq!(bench.client.register(IBV_ACCESS_REMOTE_WRITE), Err(EINVAL));
    }

    fn a_bad_local_key_fails_the_request(bench) {
        bench.breaks(Rule::LocalKey);
        let mut wrong_key = small_write(bench, 1);
        wrong_key.list[0].lkey ^= 0x5500;
        let past_the_end = Wr::send(1, bench.client.buffer(MEMORY - 4..MEMORY + 4));
        let statuses = [wrong_key, past_the_end].map(|wr| outcome(bench, Terms::USUAL, wr));
        let vague = if bench.old_kernel() { IBV_WC_LOC_QP_OP_ERR } else { IBV_WC_WR_FLUSH_ERR };
        let allowed = [IBV_WC_LOC_PROT_ERR, bench.differs(IBV_WC_LOC_PROT_ERR, vague)];
        assert!(statuses.iter().all(|status| allowed.contains(status)), "{statuses:?}");
    }

    fn remote_keys_bounds_and_rights_are_enforced(bench) {
        let write = |remote| Wr::rdma(1, IBV_WR_RDMA_WRITE, bench.client.fill(0, &[1; 8]), remote);
        let stale = bench.server.remote(0);
        bench.server.reregister(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
        let read = Wr::rdma(1, IBV_WR_RDMA_READ, bench.client.buffer(8..16), bench.server.remote(0));
        for wr in [write(stale), write(bench.server.remote(MEMORY - 4)), read] {
            assert_eq!(outcome(bench, Terms::USUAL, wr), IBV_WC_REM_ACCESS_ERR);
        }
        assert_eq!([0, MEMORY - 4].map(|at| bench.server.bytes(at..at + 4)), [[0; 4]; 2]);
        let denials = bench.server.async_events().into_iter();
        let denials = denials.filter(|&event| event == IBV_EVENT_QP_ACCESS_ERR).count();
        assert_eq!(denials, bench.differs(3, 0));
    }

    fn a_qp_is_closed_to_writes_until_it_is_opened(bench) {
        let closed = Terms { access: 0, ..Terms::USUAL };
        assert_eq!(outcome(bench, closed, small_write(bench, 1)), IBV_WC_REM_INV_REQ_ERR);
        let (client, server) = bench.connect(closed);
        let open = ibv_qp_attr { qp_access_flags: IBV_ACCESS_REMOTE_WRITE, ..Default::default() };
        server.qp.modify(open, IBV_QP_ACCESS_FLAGS).unwrap();
        client.qp.post(&[small_write(bench, 2)]).unwrap();
        assert_eq!(bench.client.completion(), (2, IBV_WC_SUCCESS));
    }

    fn a_message_longer_than_its_buffer_fails_both_ends(bench) {
        bench.server.receive(1, 0..8).unwrap();
        let sender = outcome(bench, Terms::USUAL, Wr::send(2, bench.client.buffer(0..9)));
        assert_eq!(
            (sender, bench.server.wc().status),
            bench.differs(
                (IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR),
                (IBV_WC_REM_OP_ERR, IBV_WC_LOC_QP_OP_ERR),
            )
        );
    }

    fn rnr_retries_run_out(bench) {
        let terms = Terms { rnr_retries: 2, ..Terms::USUAL };
        let status = outcome(bench, terms, Wr::send(1, bench.client.buffer(0..8)));
        assert_eq!(status, IBV_WC_RNR_RETRY_EXC_ERR);
    }

    fn a_silent_peer_fails_the_first_send_and_flushes_the_rest(bench) {
        let (client, server) = bench.connect(Terms { timeout: 10, retries: 2, ..Terms::USUAL });
        server.qp.enter(IBV_QPS_ERR).unwrap();
        client.qp.post(&[1, 2, 3].map(|id| small_write(bench, id).flags(0))).unwrap();
        let first = bench.client.wc();
        assert_eq!((first.wr_id, first.status), (1, IBV_WC_RETRY_EXC_ERR));
        assert_eq!(first.qp_num, client.qp.number());
        assert_eq!(first.byte_len > 8, bench.differs(true, false), "the poison in byte_len");
        assert_eq!(bench.client.completion(), (2, IBV_WC_WR_FLUSH_ERR));
        assert_eq!(bench.client.completion(), (3, IBV_WC_WR_FLUSH_ERR));
        client.qp.post(&[small_write(bench, 4)]).unwrap();
        assert_eq!(bench.client.completion(), (4, IBV_WC_WR_FLUSH_ERR));
    }

    fn a_failed_qp_flushes_its_own_receives(bench) {
        let (_, server) = bench.connect(Terms { receive_depth: 4, ..Terms::USUAL });
        server.qp.receive(1, bench.server.buffer(0..8)).unwrap();
        server.qp.receive(2, bench.server.buffer(8..16)).unwrap();
        server.qp.enter(IBV_QPS_ERR).unwrap();
        assert_eq!(bench.server.completion(), (1, IBV_WC_WR_FLUSH_ERR));
        assert_eq!(bench.server.completion(), (2, IBV_WC_WR_FLUSH_ERR));
        assert_eq!(bench.server.async_events(), []);
    }

    fn a_failed_qp_leaves_the_srq_its_buffers(bench) {
        let (_, doomed) = bench.connect(Terms::USUAL);
        let (survivor, _) = bench.connect(Terms::USUAL);
        bench.server.receive(1, 0..8).unwrap();
        doomed.qp.enter(IBV_QPS_ERR).unwrap();
        survivor.qp.post(&[Wr::send(2, bench.client.buffer(0..8))]).unwrap();
        assert_eq!(bench.server.completion(), (1, IBV_WC_SUCCESS));
        if bench.old_kernel() {
            assert_eq!(bench.server.async_event(), None);
        } else {
            let event = bench.server.clock.wait(|| bench.server.async_event());
            assert_eq!(event, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    fn destroying_a_qp_deletes_its_completions(bench) {
        bench.breaks(Rule::DroppedCompletions);
        let (client, server) = bench.connect(Terms { receive_depth: 4, ..Terms::USUAL });
        server.qp.receive(1, bench.server.buffer(0..8)).unwrap();
        bench.server.arm(false);
        client.qp.post(&[Wr::send(2, bench.client.buffer(0..8))]).unwrap();
        bench.server.clock.wait(|| bench.server.wakeup());
        bench.server.destroy_qp(server.qp);
        assert_eq!(bench.server.poll().map(|wc| wc.wr_id), bench.differs(None, Some(1)));
    }

    fn a_parent_outlives_its_children(bench) {
        bench.breaks(Rule::TeardownOrder);
        let Node { api, pd, cq, srq, wakeups, .. } = bench.client;
        bench.client.qp(Terms::USUAL);
        // SAFETY: the objects are live, and stay so.
        let refusals = unsafe {
            [
                (api.ibv_destroy_srq)(srq),
                (api.ibv_destroy_cq)(cq),
                (api.ibv_destroy_comp_channel)(wakeups),
                (api.ibv_dealloc_pd)(pd),
            ]
        };
        assert_eq!(refusals, [EBUSY; 4]);
    }
}
