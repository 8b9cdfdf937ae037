//! A fixed pool of function tables, one for each live process.
//!
//! Three of the functions take no object, so only their address can say who is calling.
//! Each table has its own copy of those three.

use std::{
    ffi::c_int,
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
};

use verbline_ib_sys::{Api, ibv_context, ifaddrs, rdma_event_channel};

use super::{Returned, cm::*, interfaces::*, verbs::*};
use crate::handle::Origin;

const SIDE: usize = 32;
const SLOTS: usize = SIDE * SIDE;

struct Pool {
    holders: [Option<Origin>; SLOTS],
    /// Slots are taken in turn, so that a straggler finds its own empty and not someone else's.
    next: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { holders: [const { None }; SLOTS], next: 0 });
static TABLES: [OnceLock<Api>; SLOTS] = [const { OnceLock::new() }; SLOTS];

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(never)]
fn holder(slot: usize) -> Returned<Origin> {
    pool().holders[slot].clone().ok_or(libc::ENODEV)
}

struct Roots {
    channel: unsafe extern "C" fn() -> *mut rdma_event_channel,
    devices: unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_context,
    interfaces: unsafe extern "C" fn(*mut *mut ifaddrs) -> c_int,
}

extern "C" fn channel_of<const ROW: usize, const COLUMN: usize>() -> *mut rdma_event_channel {
    create_event_channel(holder(ROW * SIDE + COLUMN))
}

unsafe extern "C" fn devices_of<const ROW: usize, const COLUMN: usize>(
    count: *mut c_int,
) -> *mut *mut ibv_context {
    // SAFETY: the caller keeps the contract of `rdma_get_devices`.
    unsafe { get_devices(holder(ROW * SIDE + COLUMN), count) }
}

unsafe extern "C" fn interfaces_of<const ROW: usize, const COLUMN: usize>(
    out: *mut *mut ifaddrs,
) -> c_int {
    // SAFETY: the caller keeps the contract of `getifaddrs`.
    unsafe { list_interfaces(holder(ROW * SIDE + COLUMN), out) }
}

/// An array of `$item`, with `$index` a constant from 0 to `SIDE - 1`.
macro_rules! side {
    (|$index:ident| $item:expr) => {
        side!($index, $item, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15
            16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31)
    };
    ($index:ident, $item:expr, $($value:literal)*) => {
        [$({ const $index: usize = $value; $item }),*]
    };
}

const fn row<const ROW: usize>() -> [Roots; SIDE] {
    side!(|COLUMN| Roots {
        channel: channel_of::<ROW, COLUMN>,
        devices: devices_of::<ROW, COLUMN>,
        interfaces: interfaces_of::<ROW, COLUMN>
    })
}

static ROOTS: [[Roots; SIDE]; SIDE] = side!(|ROW| row::<ROW>());

/// Holds one table for a process.
pub(crate) struct Lease(usize);

impl Lease {
    pub fn new(holder: Origin) -> Self {
        let mut pool = pool();
        let mut slots = (0..SLOTS).map(|step| (pool.next + step) % SLOTS);
        let slot = slots.find(|&slot| pool.holders[slot].is_none());
        let slot = slot.expect("the live fabrics have started too many processes");
        (pool.holders[slot], pool.next) = (Some(holder), slot + 1);
        Self(slot)
    }

    pub fn api(&self) -> &'static Api {
        let roots = &ROOTS[self.0 / SIDE][self.0 % SIDE];
        TABLES[self.0].get_or_init(|| Api {
            rdma_create_event_channel: roots.channel,
            rdma_get_devices: roots.devices,
            getifaddrs: roots.interfaces,
            freeifaddrs,
            ibv_ack_async_event,
            ibv_ack_cq_events,
            ibv_alloc_pd,
            ibv_create_comp_channel,
            ibv_create_cq,
            ibv_create_qp,
            ibv_create_srq,
            ibv_dealloc_pd,
            ibv_dereg_mr,
            ibv_destroy_comp_channel,
            ibv_destroy_cq,
            ibv_destroy_qp,
            ibv_destroy_srq,
            ibv_fork_init,
            ibv_get_async_event,
            ibv_get_cq_event,
            ibv_is_fork_initialized,
            ibv_modify_qp,
            ibv_query_device,
            ibv_query_port,
            ibv_reg_mr,
            ibv_wc_status_str,
            rdma_accept,
            rdma_ack_cm_event,
            rdma_bind_addr,
            rdma_connect,
            rdma_create_id,
            rdma_destroy_event_channel,
            rdma_destroy_id,
            rdma_disconnect,
            rdma_establish,
            rdma_free_devices,
            rdma_get_cm_event,
            rdma_init_qp_attr,
            rdma_listen,
            rdma_notify,
            rdma_reject,
            rdma_resolve_addr,
            rdma_resolve_route,
            rdma_set_option,
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        pool().holders[self.0] = None;
    }
}
