//! What the transport says on a host that cannot do RDMA.

mod rig;

use std::{env, fs, path::Path};

use rig::*;
use verbline_core::transport::FaultKind;

fn main() {
    let has_library = || verbline_ib_sys::Api::load().is_ok();
    let has_device = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut d| d.next().is_some());
    // The loader gives up at the first file of the right name.
    let damaged = Path::new(env!("CARGO_TARGET_TMPDIR")).join("damaged-libibverbs");
    run(
        tests![a_missing_library_is_named_with_its_package, a_missing_device_is_explained],
        |test| test != "a_missing_device_is_explained" || has_library() && !has_device,
        |test, command| {
            if test == "a_missing_library_is_named_with_its_package" {
                fs::create_dir_all(&damaged).unwrap();
                fs::write(damaged.join("libibverbs.so.1"), "").unwrap();
                command.env("LD_LIBRARY_PATH", &damaged);
            }
        },
    );
}

/// The node starts and idles all the same.
fn assert_unavailable(phrases: &[&str]) {
    let mut node = Node::new(&[], None);
    assert_fault(&node.listen("0.0.0.0:0").unwrap_err(), FaultKind::Unavailable, phrases);
    node.dial("0.0.0.0:1".parse().unwrap(), 0, PATIENCE);
    assert_fault(&node.engine.failures[0], FaultKind::Unavailable, phrases);
    assert_eq!(node.turn(), None);
}

fn a_missing_library_is_named_with_its_package() {
    assert_unavailable(&["libibverbs.so.1", "install rdma-core"]);
}

fn a_missing_device_is_explained() {
    assert_unavailable(&["no RDMA device", "rdma link"]);
}
