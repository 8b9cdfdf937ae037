//! The transport at its seam, with both ends on one thread, so that every run is the same.

mod files;
mod node;
mod scribbler;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline_core::transport::Doorbell;
use verbline_seam_test::{
    Engine,
    cases::{linked, noise},
    link_cases,
};

use crate::node::node;

link_cases!(node);

fn is_readable(engine: &Engine) -> bool {
    let mut fds = [PollFd::from_borrowed_fd(engine.lane.fd(), PollFlags::IN)];
    poll(&mut fds, Some(&Timespec::default())).unwrap() > 0
}

/// Works until it may sleep, and wakes only while its descriptor says so.
fn sleep(engine: &mut Engine) {
    for _ in 0..1000 {
        if engine.lane.arm() && !is_readable(engine) {
            return;
        }
        engine.maintain();
        engine.poll();
    }
    panic!("the lane never sleeps");
}

#[test]
fn idle_links_cool_while_their_engine_spins() {
    let (mut client, mut server, links) = linked(node, 20);
    (0..30_000).for_each(|_| server.engine.poll());
    assert!(!is_readable(&server.engine));
    assert!(client.engine.send(links[0].0, &[1], Doorbell::Now));
    assert!(is_readable(&server.engine), "only a cold link asks to be woken");
}

#[test]
fn ends_that_wait_leave_each_other_asleep() {
    let (client, server, links) = linked(node, 3);
    let (mut client, mut server, large) = (client.engine, server.engine, [1; 32_000]);
    // With nothing sent, with a packet unanswered, and with a full ring each way.
    for packets in [0, 1, usize::MAX] {
        for &(near, far) in &links {
            (0..packets).take_while(|_| client.send(near, &large, Doorbell::Now)).for_each(drop);
            (1..packets).take_while(|_| server.send(far, &large, Doorbell::Now)).for_each(drop);
        }
        for _ in 0..3 {
            sleep(&mut client);
            sleep(&mut server);
        }
        assert!(!is_readable(&client) && !is_readable(&server), "after {packets} packets");
    }
}

/// The last seed that a failed test prints is the one that failed it.
fn input(seed: u64, len: usize) -> Vec<u8> {
    println!("seed {seed}");
    noise(&mut Rng::with_seed(seed), len)
}

#[test]
fn only_a_sound_offer_is_taken() {
    let taken = (0..500).filter(|&seed| scribbler::check_offer(&input(seed, 64)).unwrap()).count();
    assert!((20..250).contains(&taken), "{taken} were taken");
}

#[test]
fn a_scribbled_ring_harms_only_its_own_link() {
    let runs: Vec<_> =
        (0..200).map(|seed| scribbler::check_ring(&input(seed, 2000)).unwrap()).collect();
    assert!(runs.iter().any(|&(packets, _)| packets > 50), "no reader went round its ring");
    assert!(runs.iter().any(|&(_, garbage)| garbage));
}
