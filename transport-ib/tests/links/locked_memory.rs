//! Pools and regions under a limit on locked memory.

use std::sync::Arc;

use rustix::process::{Resource, Rlimit, Uid};
use verbline_core::transport::{FaultKind, Pages};

use crate::{SERVER, rig::*, tests};

pub const TESTS: &[Test] = tests![
    regions_leave_enough_locked_memory_for_a_link,
    a_dozen_pools_fit_in_eight_mebibytes,
    a_pool_shrinks_to_what_can_be_locked,
    too_little_locked_memory_is_explained,
];

/// Root is exempt from the limit, so the process stops being root.
fn limit_locked_memory(kibibytes: u64) {
    let limit = Some(kibibytes * 1024);
    rustix::process::setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit })
        .unwrap();
    if rustix::process::getuid().is_root() {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
    }
}

fn regions_leave_enough_locked_memory_for_a_link() {
    limit_locked_memory(2048);
    let (mut client, mut server) = (Node::new(&["10.77.0.2"], None), Node::server(SERVER, None));
    let (link, _) = connect(&mut client, &mut server.0, server.1);
    let adapter = adapter_of(client.info(link));
    let register = |_| adapter.register(Arc::new(Pages::allocate(64 << 10).unwrap()));
    let mut regions: Vec<_> = (0..32).map(register).collect();
    let fault = regions.pop().unwrap().err().unwrap();
    assert_fault(&fault, FaultKind::Resources, &["64 KiB", "to spare for links", "ulimit -l"]);
    assert!(regions[8].is_ok());
    // Two new pools, as after the failure of a CQ at each end.
    Pair::new(SERVER, None).exchange();
}

fn a_dozen_pools_fit_in_eight_mebibytes() {
    limit_locked_memory(8192);
    let mut pairs: Vec<_> = (0..6).map(|_| Pair::new(SERVER, None)).collect();
    pairs.iter_mut().for_each(Pair::exchange);
}

fn a_pool_shrinks_to_what_can_be_locked() {
    limit_locked_memory(1024);
    Pair::new(SERVER, Some(4 << 20)).exchange();
}

fn too_little_locked_memory_is_explained() {
    limit_locked_memory(256);
    let (mut client, (mut server, address)) = (Node::client(), Node::server(SERVER, None));
    // There is room for one pool, which the client takes.
    let fault = try_connect(&mut client, &mut server, address).unwrap_err();
    assert_fault(&fault, FaultKind::Resources, &["the peer could not", "ulimit -l"]);
    let fault = try_connect(&mut Node::client(), &mut server, address).unwrap_err();
    assert_fault(&fault, FaultKind::Resources, &["needs 196 KiB", "may lock 256 KiB", "ulimit -l"]);
}
