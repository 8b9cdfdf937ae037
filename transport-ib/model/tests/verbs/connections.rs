//! rdma_cm: addresses, private data, negotiation and the end of a connection.

use std::net::{Ipv4Addr, Ipv6Addr};

use libc::{EADDRINUSE, EADDRNOTAVAIL, EINVAL, EISCONN, ENETUNREACH, ETIMEDOUT};
use verbline_ib_model::Rule;
use verbline_ib_sys::*;

use crate::{Bench, cases, rig::*};

fn padded(data: &[u8], size: usize) -> Vec<u8> {
    [data, &vec![0; size - data.len()]].concat()
}

fn request(bench: &Bench, id: Id) {
    id.connect(Terms::USUAL.param(bench.client.qp(Terms::USUAL)), &[]).unwrap();
}

/// A server QP that is ready for the request with this id.
fn ready_qp(bench: &Bench, id: Id) -> Qp {
    let qp = bench.server.qp(Terms::USUAL);
    (IBV_QPS_INIT..=IBV_QPS_RTS).for_each(|state| qp.prepare(id, state, Terms::USUAL));
    qp
}

cases! {
    fn devices_are_listed_with_an_active_port(bench) {
        let (api, context) = (bench.server.api, bench.server.context);
        let (mut count, mut port) = (0, ibv_port_attr::default());
        let mut device = ibv_device_attr::default();
        // SAFETY: the context is live, and the list is read within its length before it is freed.
        unsafe {
            let list = (api.rdma_get_devices)(&mut count);
            let contexts = std::slice::from_raw_parts(list, count as usize + 1);
            assert!(contexts.contains(&context) && contexts[count as usize].is_null());
            (api.rdma_free_devices)(list);
            assert_eq!((api.ibv_query_port)(context, 1, &mut port), 0);
            assert_eq!((api.ibv_query_device)(context, &mut device), 0);
        }
        assert_eq!((port.state, device.phys_port_cnt), (IBV_PORT_ACTIVE, 1));
        assert_eq!(
            (port.link_layer.into(), port.active_mtu, device.max_qp_rd_atom),
            bench.differs(
                (IBV_LINK_LAYER_INFINIBAND, IBV_MTU_4096, 16),
                (IBV_LINK_LAYER_ETHERNET, IBV_MTU_1024, 128),
            )
        );
    }

    fn a_port_is_held_until_its_id_is_destroyed(bench) {
        let listener = bench.server.listen(SERVER);
        let address = listener.local();
        assert_eq!(bench.server.id().bind(address), Err(EADDRINUSE));
        let wildcard = (Ipv4Addr::UNSPECIFIED, address.port()).into();
        assert_eq!(bench.server.id().bind(wildcard), Err(EADDRNOTAVAIL));
        bench.server.destroy_id(listener);
        assert_eq!(bench.server.id().bind(wildcard), Ok(()));
        assert_eq!(bench.server.id().bind(wildcard), Err(EADDRNOTAVAIL));
    }

    fn a_foreign_address_cannot_be_bound(bench) {
        assert_eq!(bench.server.id().bind(([10, 77, 0, 99], 0).into()), Err(EADDRNOTAVAIL));
    }

    fn an_address_without_a_route_fails_at_once(bench) {
        let target = ([10, 78, 0, 1], 7400).into();
        assert_eq!(bench.client.id().resolve_addr(None, target), Err(ENETUNREACH));
    }

    fn an_absent_neighbour_times_out(bench) {
        bench.client.id().resolve_addr(Some(CLIENT), ([10, 77, 0, 99], 7400).into()).unwrap();
        assert_eq!(bench.client.expect(RDMA_CM_EVENT_ADDR_ERROR).status, -ETIMEDOUT);
    }

    fn wildcard_and_loopback_listeners_accept_from_the_network(bench) {
        let any = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        for ip in any.into_iter().chain([Ipv4Addr::LOCALHOST.into()]) {
            let listener = bench.server.listen(ip);
            assert!(listener.fields().verbs.is_null());
            request(bench, bench.client.route_to((SERVER, listener.local().port()).into()));
            let id = bench.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
            assert_eq!(id.fields().verbs, bench.server.context, "a listener on {ip}");
        }
    }

    fn a_request_names_its_listener_and_both_addresses(bench) {
        let (id, listener) = bench.route();
        assert_eq!(bench.server.readable(), [false; 3]);
        request(bench, id);
        bench.server.clock.wait(|| bench.server.readable()[0].then_some(()));
        let event = bench.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
        assert_eq!(bench.server.readable(), [false; 3]);
        assert_eq!(event.listener, listener.raw);
        assert_eq!(event.id.fields().context, listener.fields().context);
        assert_eq!((event.id.local(), event.id.remote()), (listener.local(), id.local()));
        assert_eq!((id.fields().verbs, id.fields().port_num), (bench.client.context, 1));
        assert_eq!((id.fields().route.num_paths, event.id.fields().route.num_paths), (1, 1));
    }

    fn private_data_is_bounded_and_padded(bench) {
        bench.breaks(Rule::PrivateData);
        let (id, _) = bench.route();
        let param = Terms::USUAL.param(bench.client.qp(Terms::USUAL));
        assert_eq!(id.connect(param, &[1; 57]), Err(EINVAL));
        id.connect(param, b"hello").unwrap();
        let request = bench.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
        assert_eq!(request.data, padded(b"hello", 56));
        request.id.accept(Terms::USUAL.param(ready_qp(bench, request.id)), b"welcome").unwrap();
        let response = bench.client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
        assert_eq!(response.data, padded(b"welcome", 196));
    }

    fn an_accept_carries_at_most_196_bytes(bench) {
        bench.breaks(Rule::PrivateData);
        request(bench, bench.route().0);
        let id = bench.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
        assert_eq!(id.accept(Terms::USUAL.param(ready_qp(bench, id)), &[1; 197]), Err(EINVAL));
    }

    fn a_rejection_carries_its_reason_and_data(bench) {
        bench.breaks(Rule::PrivateData);
        request(bench, bench.route().0);
        let id = bench.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
        assert_eq!(id.reject(&[1; 149]), Err(EINVAL));
        id.reject(b"busy").unwrap();
        let event = bench.client.expect(RDMA_CM_EVENT_REJECTED);
        assert_eq!((event.status, event.data), (28, padded(b"busy", 148)));
    }

    fn a_port_with_no_listener_rejects(bench) {
        let (id, listener) = bench.route();
        bench.server.destroy_id(listener);
        request(bench, id);
        assert_eq!(bench.client.expect(RDMA_CM_EVENT_REJECTED).status, 8);
    }

    fn destroying_a_listener_rejects_its_unread_requests(bench) {
        let (id, listener) = bench.route();
        request(bench, id);
        bench.server.clock.wait(|| bench.server.readable()[0].then_some(()));
        bench.server.destroy_id(listener);
        assert!(bench.server.cm_event().is_none());
        assert_eq!(bench.client.expect(RDMA_CM_EVENT_REJECTED).status, 28);
    }

    fn terms_are_seen_from_the_other_side(bench) {
        let (id, _) = bench.route();
        let (attr, _) = id.qp_attr(IBV_QPS_INIT).unwrap();
        assert_eq!((attr.qp_access_flags, attr.port_num), (0, 1));
        let usual = Terms::USUAL.param(bench.client.qp(Terms::USUAL));
        let ours = rdma_conn_param {
            responder_resources: 2, initiator_depth: 5, retry_count: 3, rnr_retry_count: 4, ..usual
        };
        id.connect(ours, &[]).unwrap();
        let request = bench.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
        let seen = request.param;
        assert_eq!((seen.responder_resources, seen.initiator_depth), (5, 2));
        assert_eq!((seen.retry_count, seen.rnr_retry_count), (3, 4));
        assert_eq!((seen.qp_num, seen.srq), (ours.qp_num, 1));

        let [init, rtr, rts] = [1, 2, 3].map(|state| request.id.qp_attr(state).unwrap().0);
        let open = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        assert_eq!(init.qp_access_flags & open, open);
        assert_eq!((rtr.dest_qp_num, rtr.min_rnr_timer), (ours.qp_num, 0));
        assert_eq!((rtr.max_dest_rd_atomic, rts.max_rd_atomic), (5, 2));
        assert_eq!((rts.retry_cnt, rts.rnr_retry), (3, 4));
        assert_eq!(rts.timeout, if bench.old_kernel() { 19 } else { bench.differs(19, 17) });

        let usual = Terms::USUAL.param(ready_qp(bench, request.id));
        let theirs = rdma_conn_param {
            responder_resources: 4, initiator_depth: 1, retry_count: 1, rnr_retry_count: 6, ..usual
        };
        request.id.accept(theirs, &[]).unwrap();
        let seen = bench.client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE).param;
        assert_eq!((seen.responder_resources, seen.initiator_depth), (1, 4));
        let [our_rtr, our_rts] = [2, 3].map(|state| id.qp_attr(state).unwrap().0);
        assert_eq!((our_rtr.max_dest_rd_atomic, our_rts.max_rd_atomic), (1, 4));
        assert_eq!((our_rts.retry_cnt, our_rts.rnr_retry), (3, 6));
        assert_eq!((our_rts.sq_psn, our_rtr.rq_psn), (rtr.rq_psn, rts.sq_psn));
    }

    fn the_ack_timeout_option_is_local_on_infiniband(bench) {
        let listener = bench.server.id();
        listener.set_ack_timeout(9);
        listener.bind((SERVER, 0).into()).unwrap();
        listener.listen(0).unwrap();
        let id = bench.client.id();
        id.set_ack_timeout(12);
        id.resolve_addr(Some(CLIENT), listener.local()).unwrap();
        bench.client.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        id.resolve_route().unwrap();
        bench.client.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        let (client, server) = bench.establish(id, Terms::USUAL);
        let timeout = |end: End| end.id.qp_attr(IBV_QPS_RTS).unwrap().0.timeout;
        assert_eq!((timeout(client), timeout(server)), (12, bench.differs(19, 15)));
    }

    fn data_can_arrive_before_established(bench) {
        let terms = Terms { accept_in: IBV_QPS_RTR, ..Terms::USUAL };
        let (client, server) = bench.negotiate(bench.route().0, terms);
        bench.exchange(client);
        assert!(bench.server.cm_event().is_none());
        assert_eq!(bench.server.async_events(), bench.differs(vec![IBV_EVENT_COMM_EST], vec![]));
        server.id.notify().unwrap();
        bench.server.expect(RDMA_CM_EVENT_ESTABLISHED);
        assert_eq!(server.id.notify(), Err(EISCONN));
    }

    fn a_client_that_gives_up_rejects_the_reply(bench) {
        let (client, server) = bench.negotiate(bench.route().0, Terms::USUAL);
        bench.client.destroy_id(client.id);
        assert_eq!(bench.server.expect(RDMA_CM_EVENT_REJECTED).status, 28);
        assert_eq!(server.id.qp_attr(IBV_QPS_RTS).err(), Some(EINVAL));
    }

    fn an_unaccepted_id_hears_nothing_of_a_client_that_gave_up(bench) {
        let (id, _) = bench.route();
        request(bench, id);
        let incoming = bench.server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
        let qp = ready_qp(bench, incoming);
        bench.client.destroy_id(id);
        bench.server.clock.wait(|| incoming.qp_attr(IBV_QPS_RTR).err());
        assert!(bench.server.cm_event().is_none());
        assert_eq!(incoming.accept(Terms::USUAL.param(qp), &[]), Err(EINVAL));
    }

    fn a_disconnect_needs_both_ends_and_leaves_the_qps_alone(bench) {
        let (client, server) = bench.connect(Terms::USUAL);
        client.id.disconnect().unwrap();
        bench.server.expect(RDMA_CM_EVENT_DISCONNECTED);
        bench.exchange(client);
        assert!(bench.client.cm_event().is_none());
        server.id.disconnect().unwrap();
        bench.client.expect(RDMA_CM_EVENT_DISCONNECTED);
        client.id.disconnect().unwrap();
        bench.client.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
        bench.server.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    }

    fn destroying_an_id_disconnects(bench) {
        let (client, _) = bench.connect(Terms::USUAL);
        bench.client.destroy_id(client.id);
        bench.server.expect(RDMA_CM_EVENT_DISCONNECTED);
    }

    fn calls_out_of_order_fail(bench) {
        bench.breaks(Rule::CmState);
        let (id, _) = bench.route();
        assert_eq!(id.resolve_route(), Err(EINVAL));
        assert_eq!(id.establish(), Err(EINVAL));
        assert_eq!(id.disconnect(), Err(EINVAL));
    }
}
