//! The entry points of libibverbs.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use verbline_ib_sys::*;

use super::*;
use crate::{
    handle::key_of,
    verbs::{QpLinks, ReceiveTarget},
};

pub(crate) fn context_ops() -> ibv_context_ops {
    ibv_context_ops {
        alloc_mw: Some(alloc_mw),
        dealloc_mw: Some(dealloc_mw),
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        post_srq_recv: Some(post_srq_recv),
        ..ibv_context::default().ops
    }
}

pub(super) extern "C" fn ibv_fork_init() -> c_int {
    0
}

pub(super) extern "C" fn ibv_is_fork_initialized() -> ibv_fork_status {
    IBV_FORK_UNNEEDED
}

pub(super) extern "C" fn ibv_wc_status_str(status: ibv_wc_status) -> *const c_char {
    let text: &CStr = match status {
        IBV_WC_SUCCESS => c"success",
        IBV_WC_LOC_LEN_ERR => c"local length error",
        IBV_WC_LOC_PROT_ERR => c"local protection error",
        IBV_WC_WR_FLUSH_ERR => c"Work Request Flushed Error",
        IBV_WC_MW_BIND_ERR => c"memory management operation error",
        IBV_WC_REM_INV_REQ_ERR => c"remote invalid request error",
        IBV_WC_REM_ACCESS_ERR => c"remote access error",
        IBV_WC_REM_OP_ERR => c"remote operation error",
        IBV_WC_RETRY_EXC_ERR => c"transport retry counter exceeded",
        IBV_WC_RNR_RETRY_EXC_ERR => c"RNR retry counter exceeded",
        _ => c"unknown",
    };
    text.as_ptr()
}

/// Posts a chain until a request fails. Those before it stay posted.
///
/// # Safety
///
/// `first` heads a chain of live requests, and `bad` can be written.
unsafe fn post_chain<W>(
    first: *mut W,
    bad: *mut *mut W,
    mut post: impl FnMut(&W) -> Outcome<*mut W>,
) -> Outcome {
    let mut request = first;
    // SAFETY: the caller vouches for the chain and for `bad`.
    unsafe {
        while let Some(current) = request.as_ref() {
            request = post(current).inspect_err(|_| *bad = request)?;
        }
    }
    Ok(())
}

/// # Safety
///
/// As for [`post_chain`].
unsafe fn post_receives(
    world: &mut World,
    target: ReceiveTarget,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> Outcome {
    // SAFETY: the caller vouches for the chain and its scatter lists.
    unsafe {
        post_chain(first, bad, |wr| {
            world.post_recv(target, wr.wr_id, items(wr.sg_list, wr.num_sge)).map(|()| wr.next)
        })
    }
}

entry_points! {
    fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
        error_number(call(context, World::query_device).map(|attr| out.write(attr)))
    }

    fn ibv_query_port(context: *mut ibv_context, port: u8, out: *mut ibv_port_attr) -> c_int {
        let attr = call(context, |world, key| world.query_port(key, port));
        error_number(attr.map(|attr| out.write(attr)))
    }

    fn ibv_get_async_event(context: *mut ibv_context, out: *mut ibv_async_event) -> c_int {
        let event = read_event(context, (*context).async_fd, World::get_async_event);
        minus_one(event.map(|event| out.write(event)))
    }

    fn ibv_ack_async_event(event: *mut ibv_async_event) {
        let ibv_async_event { element, event_type } = *event;
        _ = match event_type {
            IBV_EVENT_DEVICE_FATAL | IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR => Ok(()),
            IBV_EVENT_CQ_ERR => {
                call(element.cq, |world, cq| world.cqs[cq].async_events.acknowledge(1))
            }
            _ => call(element.qp, |world, qp| world.qps[qp].async_events.acknowledge(1)),
        };
    }

    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
        or_null(call(context, World::alloc_pd))
    }

    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
        error_number(call(pd, World::dealloc_pd))
    }

    fn ibv_reg_mr(pd: *mut ibv_pd, start: *mut c_void, len: usize, access: c_int) -> *mut ibv_mr {
        let bytes = start.expose_provenance()..start.addr().saturating_add(len);
        or_null(call(pd, |world, pd| world.reg_mr(pd, bytes, access as u32)))
    }

    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
        error_number(call(mr, World::dereg_mr))
    }

    fn alloc_mw(pd: *mut ibv_pd, kind: ibv_mw_type) -> *mut ibv_mw {
        or_null(call(pd, |world, pd| world.alloc_mw(pd, kind)))
    }

    fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
        error_number(call(mw, World::dealloc_mw))
    }

    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
        or_null(call(context, World::create_channel))
    }

    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
        error_number(call(channel, World::destroy_channel))
    }

    fn ibv_create_cq(
        context: *mut ibv_context,
        entries: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        vector: c_int,
    ) -> *mut ibv_cq {
        or_null(call(context, |world, key| {
            let channel = key_of(channel, &tag_of(context).origin)?;
            world.create_cq(key, entries, cq_context, channel, vector)
        }))
    }

    fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
        let held = |world: &World, cq| {
            world.cqs[cq].wakeups.held_elsewhere() || world.cqs[cq].async_events.held_elsewhere()
        };
        error_number(destroy(cq, held, World::destroy_cq))
    }

    fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel,
        out: *mut *mut ibv_cq,
        out_context: *mut *mut c_void,
    ) -> c_int {
        let cq = read_event(channel, (*channel).fd, World::get_cq_event);
        minus_one(cq.map(|cq| (*out, *out_context) = (cq, (*cq).cq_context)))
    }

    fn ibv_ack_cq_events(cq: *mut ibv_cq, events: c_uint) {
        _ = call(cq, |world, cq| world.cqs[cq].wakeups.acknowledge(events));
    }

    fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
        error_number(call(cq, |world, cq| world.arm_cq(cq, solicited_only != 0)))
    }

    fn poll_cq(cq: *mut ibv_cq, capacity: c_int, out: *mut ibv_wc) -> c_int {
        if tag_of(cq).is_idle() {
            return 0;
        }
        let polled = call(cq, |world, cq| {
            let mut polled = 0;
            while polled < capacity && let Some(wc) = world.poll_cq(cq)? {
                out.add(polled as usize).write(wc);
                polled += 1;
            }
            Ok(polled)
        });
        polled.unwrap_or_else(|errno| -errno)
    }

    fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        or_null(call(pd, |world, pd| world.create_srq(pd, &*init)))
    }

    fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
        error_number(call(srq, World::destroy_srq))
    }

    fn post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
        error_number(call(srq, |world, srq| post_receives(world, ReceiveTarget::Srq(srq), wr, bad)))
    }

    fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        let (init, owner) = (&*init, &tag_of(pd).origin);
        or_null(call(pd, |world, pd| {
            let (send_cq, recv_cq) = (key_of(init.send_cq, owner)?, key_of(init.recv_cq, owner)?);
            world.create_qp(pd, init, QpLinks { send_cq, recv_cq, srq: key_of(init.srq, owner)? })
        }))
    }

    fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
        let state = call(qp, |world, qp| world.modify_qp(qp, &*attr, mask as u32));
        error_number(state.map(|state| (*qp).state = state))
    }

    fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
        let held = |world: &World, qp| world.qps[qp].async_events.held_elsewhere();
        error_number(destroy(qp, held, World::destroy_qp))
    }

    fn post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
        error_number(call(qp, |world, qp| post_receives(world, ReceiveTarget::Qp(qp), wr, bad)))
    }

    fn post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
        error_number(call(qp, |world, qp| {
            world.counters.doorbells += 1;
            post_chain(wr, bad, |wr| {
                world.post_send(qp, wr, items(wr.sg_list, wr.num_sge)).map(|()| wr.next)
            })
        }))
    }
}
