//! The transport at its seam, with both ends on one thread, so that every run is the same.

mod node;
mod scribbler;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline_core::transport::LinkId;

use crate::node::{Engine, Node};

/// More than one check of the sockets takes in.
const LINKS: usize = 150;
const LARGE: usize = 32_000;

fn linked_engines() -> (Engine, Engine, Vec<(LinkId, LinkId)>) {
    let (mut client, mut server) = (Node::new(), Node::new());
    let links = (0..LINKS).map(|_| client.connect(&mut server)).collect();
    (client.engine, server.engine, links)
}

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

/// Polls for long enough to cool all but a few idle links, and never looks at its descriptor.
fn spin(engine: &mut Engine) {
    (0..30_000).for_each(|_| engine.poll());
}

fn no_packet_is_lost_by_an_engine_that(idles: fn(&mut Engine)) {
    let ((mut client, mut server, links), mut rng) = (linked_engines(), Rng::with_seed(1));
    let mut sent = vec![Vec::new(); LINKS];
    idles(&mut server);
    for round in 0..20 {
        let (share, mut woke) = ([0.02, 0.3, 1.0][round % 3], false);
        for (&(link, _), sent) in links.iter().zip(&mut sent) {
            for _ in 0..if rng.f32() < share { rng.usize(1..20) } else { 0 } {
                let packet = (rng.u8(..), rng.usize(1..3000));
                assert!(client.send(link, packet));
                sent.push(packet);
                woke = true;
            }
        }
        assert_eq!(is_readable(&server), woke, "links that have cooled are woken");
        idles(&mut server);
        for ((_, link), sent) in links.iter().zip(&sent) {
            assert_eq!(&server.log.links[link].received, sent, "in round {round}");
        }
    }
}

#[test]
fn links_cool_and_wake_again_while_their_engine_spins() {
    no_packet_is_lost_by_an_engine_that(spin);
}

#[test]
fn links_wake_their_sleeping_engine() {
    no_packet_is_lost_by_an_engine_that(sleep);
}

#[test]
fn ends_that_wait_leave_each_other_asleep() {
    let (mut client, mut server, links) = linked_engines();
    // With nothing sent, with a packet unanswered, and with a full ring each way.
    for packets in [0, 1, usize::MAX] {
        for &(near, far) in &links[..3] {
            (0..packets).take_while(|_| client.send(near, (1, LARGE))).for_each(drop);
            (1..packets).take_while(|_| server.send(far, (1, LARGE))).for_each(drop);
        }
        for _ in 0..3 {
            sleep(&mut client);
            sleep(&mut server);
        }
        assert!(!is_readable(&client) && !is_readable(&server), "after {packets} packets");
    }
}

#[test]
fn cold_links_with_full_rings_hear_of_room() {
    for idle in [spin, sleep] {
        let (mut client, mut server, links) = linked_engines();
        for &(link, _) in &links {
            assert!((0..10).any(|_| !client.send(link, (1, LARGE))));
        }
        idle(&mut client);
        assert!(client.log.links.values().all(|link| !link.writable));
        idle(&mut server);
        idle(&mut client);
        assert!(client.log.links.values().all(|link| link.writable));
    }
}

#[test]
fn cold_links_report_a_dead_peer_after_its_last_packets() {
    let (mut client, mut server, links) = linked_engines();
    sleep(&mut server);
    for &(link, _) in &links {
        assert!((0..20).all(|byte| client.send(link, (byte, 50))));
    }
    drop(client);
    sleep(&mut server);
    assert!(server.log.links.values().all(|it| it.received.len() == 20 && it.closed.is_some()));
}

/// The last seed that a failed test prints is the one that failed it.
fn input(seed: u64, len: usize) -> Vec<u8> {
    println!("seed {seed}");
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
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
