//! Memory windows and atomics.

use verbline_ib_model::Rule;
use verbline_ib_sys::*;

use crate::{Bench, cases, rig::*};

const OPEN: Terms = Terms { access: REMOTE, ..Terms::USUAL };

/// Returns the status, and the opcode of a success.
fn run(node: &Node, end: End, wr: Wr) -> Result<ibv_wc_opcode, ibv_wc_status> {
    end.qp.post(&[wr]).unwrap();
    let wc = node.wc();
    if wc.status == IBV_WC_SUCCESS { Ok(wc.opcode) } else { Err(wc.status) }
}

/// A window of the server, whose region has no remote access.
fn window<'a>(bench: &'a Bench) -> Mw<'a> {
    bench.server.reregister(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    Mw::new(&bench.server)
}

/// Returns the client's end and the server's.
fn connect_to(bench: &Bench, window: &Mw, access: ibv_access_flags) -> (End, End) {
    let (client, server) = bench.connect(OPEN);
    assert_eq!(run(&bench.server, server, window.bind(64..128, access)), Ok(IBV_WC_BIND_MW));
    (client, server)
}

fn write(bench: &Bench, client: End, remote: (u64, u32)) -> Result<ibv_wc_opcode, ibv_wc_status> {
    run(
        &bench.client,
        client,
        Wr::rdma(0, IBV_WR_RDMA_WRITE, bench.client.fill(0, b"data"), remote),
    )
}

cases! {
    fn a_window_works_from_its_bind_to_its_invalidation(bench) {
        let window = window(bench);
        for revoked in [false, true] {
            let (client, server) = connect_to(bench, &window, REMOTE);
            assert_eq!(write(bench, client, window.remote(124)), Ok(IBV_WC_RDMA_WRITE));
            assert_eq!(bench.server.bytes(124..128), b"data");
            assert_eq!(run(&bench.server, server, window.invalidate()), Ok(IBV_WC_LOCAL_INV));
            if revoked {
                assert_eq!(write(bench, client, window.remote(64)), Err(IBV_WC_REM_ACCESS_ERR));
            }
            window.advance();
        }
    }

    fn a_window_serves_only_its_qp_and_its_rights(bench) {
        let window = window(bench);
        let (client, _) = connect_to(bench, &window, IBV_ACCESS_REMOTE_READ);
        let read = || Wr::rdma(0, IBV_WR_RDMA_READ, bench.client.buffer(0..8), window.remote(64));
        assert_eq!(run(&bench.client, client, read()), Ok(IBV_WC_RDMA_READ));
        assert_eq!(run(&bench.client, bench.connect(OPEN).0, read()), Err(IBV_WC_REM_ACCESS_ERR));
        assert_eq!(write(bench, client, window.remote(64)), Err(IBV_WC_REM_ACCESS_ERR));
    }

    fn a_window_has_bounds_of_its_own(bench) {
        let window = window(bench);
        let (client, _) = connect_to(bench, &window, REMOTE);
        let expected = bench.differs(Err(IBV_WC_REM_ACCESS_ERR), Ok(IBV_WC_RDMA_WRITE));
        assert_eq!(write(bench, client, window.remote(1000)), expected);
    }

    fn a_bind_needs_the_current_key_and_a_region_that_allows_it(bench) {
        bench.breaks(Rule::Window);
        let refused = |window: &Mw| {
            let outcome = run(&bench.server, bench.connect(OPEN).1, window.bind(0..8, REMOTE));
            // Soft-RoCE may report it as part of the flush.
            let excuse = bench.differs(IBV_WC_MW_BIND_ERR, IBV_WC_WR_FLUSH_ERR);
            assert!([Err(IBV_WC_MW_BIND_ERR), Err(excuse)].contains(&outcome), "{outcome:?}");
        };
        refused(&Mw::new(&bench.server));
        let window = window(bench);
        let (_, server) = connect_to(bench, &window, REMOTE);
        run(&bench.server, server, window.invalidate()).unwrap();
        refused(&window);
    }

    fn atomics_are_in_host_order_and_must_be_aligned(bench) {
        const WORD: u64 = 0x0102_0304_0506_07f8;
        let window = window(bench);
        let (client, _) = connect_to(bench, &window, REMOTE);
        bench.server.fill(64, &WORD.to_ne_bytes());
        let atomic = |at, operand, swap| {
            let wr = Wr::atomic(bench.client.buffer(0..8), window.remote(at), operand, swap);
            let outcome = run(&bench.client, client, wr);
            let result = u64::from_ne_bytes(bench.client.bytes(0..8).try_into().unwrap());
            outcome.map(|opcode| (opcode, result))
        };
        assert_eq!(atomic(64, 9, None), Ok((IBV_WC_FETCH_ADD, WORD)));
        assert_eq!(atomic(64, WORD, Some(1)), Ok((IBV_WC_COMP_SWAP, WORD + 9)));
        assert_eq!(atomic(64, WORD + 9, Some(1)), Ok((IBV_WC_COMP_SWAP, WORD + 9)));
        assert_eq!(bench.server.bytes(64..72), 1u64.to_ne_bytes());

        let misaligned = Wr::atomic(bench.client.buffer(0..8), window.remote(68), 1, None);
        let outcome = client.qp.post(&[misaligned]).map(|()| bench.client.wc().status);
        let expected = bench.differs(Ok(IBV_WC_REM_INV_REQ_ERR), Err((Some(0), libc::EINVAL)));
        assert_eq!(outcome, expected);
    }
}
