//! Descriptors that travel on a link's socket.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, MemfdFlags};
use verbline_core::transport::{Close, Doorbell, Reach};
use verbline_seam_test::{Idle::Sleep, cases::linked, run_until};

use crate::{node::node, sleep};

fn file(len: u64) -> OwnedFd {
    let file = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&file, len).unwrap();
    file
}

fn len(file: OwnedFd) -> u64 {
    fs::fstat(file).unwrap().st_size as u64
}

#[test]
fn files_are_taken_once_in_any_order_whoever_read_them() {
    let (mut client, mut server, links) = linked(node, 1);
    let (near, far) = links[0];
    assert!(matches!(client.link(near).info.reach, Reach::Mapping));
    for name in 1..=6 {
        assert!(client.engine.lane.send_file(near, name, file(name).as_fd()));
        if name == 3 {
            sleep(&mut server.engine);
        }
    }
    // Closing with a message unread makes the next read at the other end fail.
    assert!(server.engine.lane.send_file(far, 1, file(1).as_fd()));
    client.engine.close(near, Close::Drain);
    for name in [5, 2, 6, 1, 4, 3] {
        assert_eq!(server.engine.lane.take_file(far, name).map(len), Some(name));
        assert!(server.engine.lane.take_file(far, name).is_none());
    }
    server.await_closed(far);
}

#[test]
fn looking_for_a_file_loses_no_wake_up() {
    let (mut client, mut server, links) = linked(node, 1);
    let (near, far) = links[0];
    sleep(&mut server.engine);
    assert!(client.engine.send(near, &[1], Doorbell::Now));
    assert!(server.engine.lane.take_file(far, 1).is_none());
    sleep(&mut server.engine);
    assert_eq!(server.link(far).packets, [[1]]);
}

#[test]
fn a_flood_of_files_is_refused_or_dropped_and_the_link_goes_on() {
    let (mut client, mut server, links) = linked(node, 1);
    let ((near, far), file) = (links[0], file(1));
    sleep(&mut server.engine);
    let refused =
        (0..100_000).find(|&name| !client.engine.lane.send_file(near, name, file.as_fd()));
    let sent = refused.expect("the socket fills");
    assert!(client.engine.send(near, &[1], Doorbell::Now));
    run_until(Sleep, [&mut server], |[server]| server.link(far).packets == [[1]]);
    let kept = (0..sent).rev().filter_map(|name| server.engine.lane.take_file(far, name)).count();
    assert_eq!(kept as u64, sent.min(64));
    assert!(client.engine.lane.send_file(near, 0, file.as_fd()));
    assert!(server.engine.lane.take_file(far, 0).is_some() && server.link(far).closed.is_none());
}
