//! Transports in a process that is out of descriptors. The limit is the whole process's, so this
//! is one test in a program of its own.

use std::{io, os::fd::AsFd, process};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use verbline_core::transport::{FaultKind, Target};
use verbline_seam_test::{
    Idle::{Sleep, Spin},
    Node,
    cases::{Maker, exchange, linked},
    run_until,
};
use verbline_shm::SharedMemory;
use verbline_tcp::{Options, Tcp};

fn shm() -> Node {
    let name = format!("descriptors-test-{}-{:x}", process::id(), fastrand::u64(..));
    Node::new(SharedMemory::new().unwrap(), &Target::Name(name))
}

fn tcp() -> Node {
    Node::new(Tcp::new(Options::default()).unwrap(), &Target::Socket(([127, 0, 0, 1], 0).into()))
}

fn without_descriptors(run: impl FnOnce()) {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    run();
    setrlimit(Resource::Nofile, limit).unwrap();
}

fn a_dial_names_the_limit_and_a_listener_rests(node: Maker) {
    let (mut client, mut server) = (node(), node());
    client.dial(&server.target, 0);
    without_descriptors(|| {
        client.dial(&server.target, 0);
        run_until(Spin, [&mut server], |[server]| server.control().is_some());
        let mut fds = [PollFd::from_borrowed_fd(server.transport.fd(), PollFlags::IN)];
        assert_eq!(poll(&mut fds, Some(&Timespec::default())), Ok(0), "the listener spins");
    });
    let fault = client.await_failure();
    assert!(fault.kind == FaultKind::Resources && fault.message.contains("ulimit -n"), "{fault}");
    run_until(Sleep, [&mut client, &mut server], |nodes| {
        nodes.iter().all(|node| node.engine.log.opened.len() == 1)
    });
}

fn a_passed_file_is_lost_and_its_link_is_not() {
    let (mut client, mut server, links) = linked(shm, 1);
    let ((near, far), (file, _)) = (links[0], io::pipe().unwrap());
    assert!((1..=2).all(|name| client.engine.lane.send_file(near, name, file.as_fd())));
    without_descriptors(|| server.engine.maintain());
    assert!(server.engine.lane.take_file(far, 1).is_none());
    assert!(server.engine.lane.take_file(far, 2).is_some());
    exchange(Sleep, [&mut client, &mut server], &links, 5);
}

#[test]
fn transports_outlast_a_lack_of_descriptors() {
    a_dial_names_the_limit_and_a_listener_rests(shm);
    a_dial_names_the_limit_and_a_listener_rests(tcp);
    a_passed_file_is_lost_and_its_link_is_not();
}
