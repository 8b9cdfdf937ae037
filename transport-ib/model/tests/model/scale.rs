//! Many connections, many fabrics, and whose heap they use.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use verbline_ib_model::{Config, Fabric, inside_model};
use verbline_ib_sys::*;

use crate::rig::*;

thread_local! {
    /// The bytes that this thread has allocated and not freed, outside the model and inside it.
    static HEAP: Cell<[isize; 2]> = const { Cell::new([0; 2]) };
}

struct Counting;

fn count(bytes: isize) {
    let mut heap = HEAP.get();
    heap[usize::from(inside_model())] += bytes;
    HEAP.set(heap);
}

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn one_host_holds_50_000_connections() {
    const CONNECTIONS: usize = 50_000;
    let model = Modelled::immediate(Config::default());
    let address = model.server.listen(SERVER).local();
    let connect = |_| model.establish(model.client.route_to(address), Terms::USUAL).0;
    let clients: Vec<End> = (0..CONNECTIONS).map(connect).collect();
    assert_eq!(model.server_host.audit().queue_pairs, CONNECTIONS);
    clients.into_iter().for_each(|client| model.exchange(client));
    drop(model.pair);
    assert!(model.fabric.audit().is_empty());
}

#[test]
fn the_models_heap_can_be_told_from_its_users() {
    let model = crate::simulated();
    let (client, _) = model.connect(Terms::USUAL);
    let write =
        Wr::rdma(1, IBV_WR_RDMA_WRITE, model.client.buffer(0..9000), model.server.remote(0));
    let [ours, models] = HEAP.get();
    client.qp.post(std::slice::from_ref(&write)).unwrap();
    model.client.clock.settle();
    assert!(HEAP.get()[0] == ours && HEAP.get()[1] > models + 9000);
    model.client.wc();
    assert_eq!(HEAP.get()[0], ours);
}

#[test]
fn a_fabric_returns_its_heap_and_its_function_tables() {
    let cycle = |seed| {
        let fabric = Fabric::simulated(seed, Config::default());
        let api = fabric.add_host(CLIENT).spawn().api();
        // SAFETY: the list is freed once.
        unsafe { (api.rdma_free_devices)(made((api.rdma_get_devices)(&mut 0)).unwrap()) };
        api
    };
    let before: isize = HEAP.get().iter().sum();
    let stale = (0..5000).map(cycle).reduce(|_, last| last).unwrap();
    assert_eq!(HEAP.get().iter().sum::<isize>(), before);
    // SAFETY: the function has no preconditions.
    assert_eq!(made(unsafe { (stale.rdma_create_event_channel)() }), Err(libc::ENODEV));
}
