//! A node of this transport.

use std::{
    process,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use verbline_core::transport::Target;
use verbline_seam_test::Node;
use verbline_shm::SharedMemory;

/// It listens under a name of its own.
pub fn node() -> Node {
    static NODES: AtomicU32 = AtomicU32::new(0);
    let (number, salt) = (NODES.fetch_add(1, Relaxed), fastrand::u64(..));
    let name = format!("links-test-{}-{number}-{salt:x}", process::id());
    Node::new(SharedMemory::new().unwrap(), &Target::Name(name))
}
