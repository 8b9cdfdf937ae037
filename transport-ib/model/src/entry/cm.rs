//! The entry points of librdmacm.

use std::ffi::{c_int, c_void};

use verbline_ib_sys::*;

use super::*;
use crate::{cm::read_address, world::IdKey};

pub(super) fn create_event_channel(caller: Returned<Origin>) -> *mut rdma_event_channel {
    or_null(caller.and_then(|it| call_as(&it, |world| world.create_cm_channel(it.process))))
}

/// # Safety
///
/// `count` is null or can be written.
pub(super) unsafe fn get_devices(
    caller: Returned<Origin>,
    count: *mut c_int,
) -> *mut *mut ibv_context {
    let list = inside(|| {
        let caller = caller?;
        let mut contexts = call_as(&caller, |world| world.open_all_contexts(caller.process))?;
        contexts.push(ptr::null_mut());
        Ok(Box::into_raw(contexts.into_boxed_slice()))
    });
    // SAFETY: the caller vouches for the pointer.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = list.map_or(0, |list| list.len() as c_int - 1);
    }
    or_null(list.map(|list| list.cast()))
}

/// # Safety
///
/// As for `rdma_connect`.
unsafe fn negotiate(
    id: *mut rdma_cm_id,
    param: *mut rdma_conn_param,
    step: fn(&mut World, IdKey, &rdma_conn_param, &[u8]) -> Outcome,
) -> c_int {
    // SAFETY: the caller vouches for the id, the parameters and their private data.
    minus_one(unsafe {
        call(id, |world, id| match param.as_ref() {
            Some(it) => step(world, id, it, items(it.private_data.cast(), it.private_data_len)),
            None => Rule::InvalidArgument.refuse(libc::EINVAL, "no parameters name the QP"),
        })
    })
}

entry_points! {
    fn rdma_free_devices(list: *mut *mut ibv_context) {
        let contexts = (0..).take_while(|&index| !(*list.add(index)).is_null()).count();
        inside(|| drop(Box::from_raw(ptr::slice_from_raw_parts_mut(list, contexts + 1))));
    }

    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
        _ = call(channel, World::destroy_cm_channel);
    }

    fn rdma_get_cm_event(channel: *mut rdma_event_channel, out: *mut *mut rdma_cm_event) -> c_int {
        minus_one(read_event(channel, (*channel).fd, World::get_cm_event).map(|event| *out = event))
    }

    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
        minus_one(call(event, World::ack_cm_event))
    }

    fn rdma_create_id(
        channel: *mut rdma_event_channel,
        out: *mut *mut rdma_cm_id,
        context: *mut c_void,
        port_space: rdma_port_space,
    ) -> c_int {
        let id = call(channel, |world, channel| world.create_id(channel, context, port_space));
        minus_one(id.map(|id| *out = id))
    }

    fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
        let held = |world: &World, id| world.ids[id].events.held_elsewhere();
        minus_one(destroy(id, held, |world, id| {
            world.destroy_id(id);
            Ok(())
        }))
    }

    fn rdma_set_option(
        id: *mut rdma_cm_id,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        len: usize,
    ) -> c_int {
        let value = items(value.cast(), len);
        minus_one(call(id, |world, id| world.set_option(id, level as u32, name as u32, value)))
    }

    fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut sockaddr) -> c_int {
        minus_one(call(id, |world, id| world.bind_addr(id, read_address(address)?)))
    }

    fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
        minus_one(call(id, |world, id| world.listen(id, backlog)))
    }

    fn rdma_resolve_addr(
        id: *mut rdma_cm_id,
        source: *mut sockaddr,
        target: *mut sockaddr,
        timeout_ms: c_int,
    ) -> c_int {
        minus_one(call(id, |world, id| {
            world.resolve_addr(id, read_address(source)?, read_address(target)?, timeout_ms)
        }))
    }

    fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> c_int {
        minus_one(call(id, |world, id| world.resolve_route(id, timeout_ms)))
    }

    fn rdma_init_qp_attr(id: *mut rdma_cm_id, attr: *mut ibv_qp_attr, out: *mut c_int) -> c_int {
        let mask = call(id, |world, id| world.init_qp_attr(id, &mut *attr));
        minus_one(mask.map(|mask| *out = mask as c_int))
    }

    fn rdma_connect(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> c_int {
        negotiate(id, param, World::connect)
    }

    fn rdma_accept(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> c_int {
        negotiate(id, param, World::accept)
    }

    fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
        minus_one(call(id, World::establish))
    }

    fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> c_int {
        minus_one(call(id, |world, id| world.reject(id, items(data.cast(), len))))
    }

    fn rdma_notify(id: *mut rdma_cm_id, event: ibv_event_type) -> c_int {
        minus_one(call(id, |world, id| world.notify(id, event)))
    }

    fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
        minus_one(call(id, World::disconnect))
    }
}
