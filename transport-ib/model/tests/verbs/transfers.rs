//! Sends, writes and reads that succeed, and the completions and wake-ups that report them.

use std::ffi::CStr;

use verbline_ib_sys::*;

use crate::{cases, rig::*};

fn immediate_of(wc: &ibv_wc) -> Option<u32> {
    // SAFETY: both fields of the union are integers.
    (wc.wc_flags & IBV_WC_WITH_IMM != 0).then_some(unsafe { wc.__bindgen_anon_1.imm_data })
}

cases! {
    fn sends_of_every_size_arrive_whole(bench) {
        let (client, server) = bench.connect(Terms::USUAL);
        for len in [0, 1, 1024, 4095, 4096, 4097, 300_001] {
            let message = pattern(len, len as u64);
            bench.server.receive(7, 0..MEMORY).unwrap();
            client.qp.post(&[Wr::send(8, bench.client.fill(3, &message))]).unwrap();
            let (received, sent) = (bench.server.wc(), bench.client.wc());
            assert_eq!((received.wr_id, received.status), (7, IBV_WC_SUCCESS));
            assert_eq!((received.opcode, received.qp_num), (IBV_WC_RECV, server.qp.number()));
            assert_eq!(immediate_of(&received), None);
            assert_eq!(bench.server.bytes(0..received.byte_len as usize), message);
            assert_eq!((sent.wr_id, sent.status), (8, IBV_WC_SUCCESS));
            assert_eq!((sent.opcode, sent.qp_num), (IBV_WC_SEND, client.qp.number()));
        }
    }

    fn a_send_gathers_and_carries_immediate_data(bench) {
        let (client, server) = bench.connect(Terms { receive_depth: 4, ..Terms::USUAL });
        server.qp.receive(1, bench.server.buffer(0..9000)).unwrap();
        let message = pattern(9000, 1);
        let mut wr = Wr::send(2, bench.client.fill(20_000, &message[..5000])).immediate(0x0102_0304);
        wr.list.push(bench.client.fill(0, &message[5000..]));
        client.qp.post(&[wr]).unwrap();
        assert_eq!(immediate_of(&bench.server.wc()), Some(0x0102_0304));
        assert_eq!(bench.server.bytes(0..9000), message);
    }

    fn an_inline_send_needs_no_key_and_frees_its_buffer_at_once(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        let mut message = *b"inline";
        let buffer = ibv_sge { addr: message.as_mut_ptr() as u64, length: 6, lkey: 0 };
        client.qp.post(&[Wr::send(1, buffer).flags(IBV_SEND_INLINE)]).unwrap();
        std::hint::black_box(&mut message).fill(0);
        bench.server.receive(2, 0..64).unwrap();
        assert_eq!(bench.server.completion(), (2, IBV_WC_SUCCESS));
        assert_eq!(bench.server.bytes(0..6), b"inline");
    }

    fn only_signalled_sends_complete(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        let write = |id| {
            Wr::rdma(id, IBV_WR_RDMA_WRITE, bench.client.buffer(0..8), bench.server.remote(0))
        };
        for round in 0..20 {
            client.qp.post(&[write(0).flags(0), write(0).flags(0), write(round)]).unwrap();
            assert_eq!(bench.client.completion(), (round, IBV_WC_SUCCESS));
        }
        assert!(bench.client.poll().is_none() && bench.server.poll().is_none());
    }

    fn an_srq_serves_its_qps_in_the_order_of_posting(bench) {
        let links = [bench.connect(Terms::USUAL), bench.connect(Terms::USUAL)];
        (0..4).for_each(|id| bench.server.receive(id, id as usize * 8..id as usize * 8 + 8).unwrap());
        for (id, link) in [1, 0, 0, 1].into_iter().enumerate() {
            let (client, server) = links[link];
            client.qp.post(&[Wr::send(0, bench.client.buffer(0..8))]).unwrap();
            let wc = bench.server.wc();
            assert_eq!((wc.wr_id, wc.qp_num), (id as u64, server.qp.number()));
        }
    }

    fn a_send_waits_for_a_receive(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        let (other, _) = bench.connect(Terms::USUAL);
        client.qp.post(&[Wr::send(1, bench.client.fill(0, b"late"))]).unwrap();
        // A round trip on another QP gives the first the time to be refused.
        let probe = bench.client.buffer(8..16);
        other.qp.post(&[Wr::rdma(2, IBV_WR_RDMA_READ, probe, bench.server.remote(64))]).unwrap();
        assert_eq!(bench.client.completion(), (2, IBV_WC_SUCCESS));
        bench.client.clock.settle();
        bench.server.receive(3, 0..64).unwrap();
        assert_eq!(bench.client.completion(), (1, IBV_WC_SUCCESS));
        assert_eq!(bench.server.completion(), (3, IBV_WC_SUCCESS));
        assert_eq!(bench.server.bytes(0..4), b"late");
    }

    fn a_read_returns_what_an_earlier_write_stored(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        let (data, remote) = (pattern(100_003, 2), bench.server.remote(5));
        let target = 200_000..200_000 + data.len();
        client.qp.post(&[
            Wr::rdma(1, IBV_WR_RDMA_WRITE, bench.client.fill(0, &data), remote),
            Wr::rdma(2, IBV_WR_RDMA_READ, bench.client.buffer(target.clone()), remote),
        ]).unwrap();
        let (write, read) = (bench.client.wc(), bench.client.wc());
        assert_eq!((write.status, write.opcode), (IBV_WC_SUCCESS, IBV_WC_RDMA_WRITE));
        assert_eq!((read.status, read.opcode), (IBV_WC_SUCCESS, IBV_WC_RDMA_READ));
        assert_eq!(read.byte_len as usize, data.len());
        assert_eq!(bench.client.bytes(target), data);
        assert_eq!(bench.server.bytes(4..6 + data.len()), [&[0], &data[..], &[0]].concat());
    }

    fn reads_beyond_the_depth_wait_their_turn(bench) {
        let (client, _) = bench.connect(Terms { reads: 2, ..Terms::USUAL });
        let data = pattern(8 * 5000, 3);
        bench.server.fill(0, &data);
        let reads = (0..8).map(|index| {
            let (local, remote) = (index * 5000..(index + 1) * 5000, bench.server.remote(index * 5000));
            Wr::rdma(index as u64, IBV_WR_RDMA_READ, bench.client.buffer(local), remote)
        });
        client.qp.post(&reads.collect::<Vec<_>>()).unwrap();
        (0..8).for_each(|id| assert_eq!(bench.client.completion(), (id, IBV_WC_SUCCESS)));
        assert_eq!(bench.client.bytes(0..data.len()), data);
    }

    fn a_write_with_immediate_data_takes_a_receive(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        bench.server.receive(1, 0..8).unwrap();
        let data = pattern(5000, 4);
        let write = Wr::rdma(2, IBV_WR_RDMA_WRITE, bench.client.fill(0, &data), bench.server.remote(64));
        client.qp.post(&[write.immediate(9)]).unwrap();
        let wc = bench.server.wc();
        assert_eq!((wc.wr_id, wc.opcode, wc.byte_len), (1, IBV_WC_RECV_RDMA_WITH_IMM, 5000));
        assert_eq!((immediate_of(&wc), bench.server.bytes(64..5064)), (Some(9), data));
    }

    fn an_empty_write_needs_no_key(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        client.qp.post(&[Wr::rdma(1, IBV_WR_RDMA_WRITE, ibv_sge::default(), (0, 0))]).unwrap();
        assert_eq!(bench.client.completion(), (1, IBV_WC_SUCCESS));
    }

    fn a_cq_wakes_once_and_only_for_new_entries(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        let deliver = |id: u64| {
            bench.server.receive(id, id as usize * 8..id as usize * 8 + 8).unwrap();
            client.qp.post(&[Wr::send(id, bench.client.buffer(0..8))]).unwrap();
            assert_eq!(bench.client.completion(), (id, IBV_WC_SUCCESS));
        };
        deliver(0);
        bench.server.arm(false);
        assert_eq!((bench.server.readable()[2], bench.server.wakeup()), (false, None));
        deliver(1);
        bench.server.clock.wait(|| bench.server.readable()[2].then_some(()));
        assert_eq!(bench.server.wakeup(), Some(()));
        deliver(2);
        (0..3).for_each(|id| assert_eq!(bench.server.completion(), (id, IBV_WC_SUCCESS)));
        assert_eq!((bench.server.readable()[2], bench.server.wakeup()), (false, None));
    }

    fn a_cq_can_wait_for_solicited_messages(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        bench.server.arm(true);
        bench.exchange(client);
        assert_eq!(bench.server.wakeup(), None);
        bench.server.receive(1, 0..8).unwrap();
        client.qp.post(&[Wr::send(2, bench.client.buffer(0..8)).flags(IBV_SEND_SOLICITED)]).unwrap();
        bench.server.clock.wait(|| bench.server.wakeup());
    }

    fn statuses_have_the_librarys_names(bench) {
        for (status, name) in [
            (IBV_WC_WR_FLUSH_ERR, c"Work Request Flushed Error"),
            (IBV_WC_RETRY_EXC_ERR, c"transport retry counter exceeded"),
            (IBV_WC_RNR_RETRY_EXC_ERR, c"RNR retry counter exceeded"),
            (IBV_WC_REM_ACCESS_ERR, c"remote access error"),
        ] {
            // SAFETY: the function returns a static C string.
            assert_eq!(unsafe { CStr::from_ptr((bench.client.api.ibv_wc_status_str)(status)) }, name);
        }
    }
}
