//! What holds for every transport. Each case takes a way to make a node with an address of its own.

use fastrand::Rng;
use verbline_core::transport::{Close, Doorbell, FaultKind, LinkId};

use crate::{
    Engine,
    Idle::{self, Sleep, Spin},
    Node, PATIENCE, run_until,
};

/// Declares a test for each of the [`cases`](crate::cases).
#[macro_export]
macro_rules! link_cases {
    ($node:expr) => {
        $crate::link_cases! {
            $node;
            packets_of_every_size_cross_both_ways_in_order
            idle_links_wake_their_engine
            full_links_hear_of_room
            a_dead_peer_is_reported_after_its_last_packets
            a_drained_link_delivers_although_it_has_unread_input
            an_aborted_link_ends_at_its_peer_and_frees_its_id
            a_courteous_poll_takes_one_full_packet
            the_hint_reaches_a_host_that_may_refuse
            an_address_is_taken_until_its_listener_stops
            an_unanswered_dial_ends_at_its_deadline
        }
    };
    ($node:expr; $($case:ident)*) => {
        $(#[test] fn $case() { $crate::cases::$case($node) })*
    };
}

/// Makes a node.
pub type Maker = fn() -> Node;

/// More than a lane looks at in one go, and few enough for several tests at once in 1,024
/// descriptors.
const MANY: usize = 70;

/// A client and a server, and the ids of the links between them at each.
pub fn linked(node: Maker, links: usize) -> (Node, Node, Vec<(LinkId, LinkId)>) {
    let (mut client, mut server) = (node(), node());
    let links = (0..links).map(|_| client.connect(&mut server)).collect();
    (client, server, links)
}

/// Seeded bytes.
pub fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Sends packets of every size, in every way, from both ends at once, and checks what arrives.
pub fn exchange(idle: Idle, nodes: [&mut Node; 2], links: &[(LinkId, LinkId)], packets: usize) {
    let (mut rng, max) = (Rng::with_seed(1), nodes[0].link(links[0].0).info.max_packet);
    let mut streams = Vec::new();
    for (end, from, to) in links.iter().flat_map(|&(near, far)| [(0, near, far), (1, far, near)]) {
        let packet = |_| {
            let len = [1, rng.usize(1..100), rng.usize(1..=max), max, max][rng.usize(..5)];
            noise(&mut rng, len)
        };
        streams.push((end, from, to, (0..packets).map(packet).collect::<Vec<_>>(), 0));
    }
    run_until(idle, nodes, |nodes| {
        let mut done = true;
        for (end, from, to, packets, sent) in &mut streams {
            while !nodes[*end].link(*from).refused && *sent < packets.len() {
                let (engine, packet) = (&mut nodes[*end].engine, &packets[*sent]);
                *sent += usize::from(match rng.u8(..6) {
                    0 => engine.send(*from, packet, Doorbell::Now),
                    1 => engine.send(*from, packet, Doorbell::Later),
                    _ => engine.send_shared(*from, packet, rng.usize(..=packet.len().min(16))),
                });
            }
            nodes[*end].engine.lane.flush();
            let arrived = &nodes[1 - *end].link(*to).packets;
            done &= arrived.len() >= packets.len();
            assert!(arrived.len() < packets.len() || arrived == packets, "the packets differ");
        }
        done
    });
}

/// Sends numbered packets until the lane refuses one even after a poll. Returns those that went.
pub fn fill(engine: &mut Engine, link: LinkId) -> Vec<Vec<u8>> {
    let mut sent = Vec::new();
    while !engine.log.links[&link].refused {
        assert!(sent.len() < 2000, "the link's queue has no bound");
        let packet = vec![sent.len() as u8; engine.log.links[&link].info.max_packet];
        if engine.send(link, &packet, Doorbell::Now) {
            sent.push(packet);
        } else {
            engine.poll();
        }
    }
    sent
}

/// Polls for long enough to cool idle links.
fn cool(engine: &mut Engine) {
    (0..30_000).for_each(|_| engine.poll());
}

/// With more links than are polled directly too, and with polls that take little.
pub fn packets_of_every_size_cross_both_ways_in_order(node: Maker) {
    for (links, packets) in [(1, 300), (7, 40)] {
        for (idle, courteous) in [(Spin, false), (Sleep, false), (Spin, true), (Sleep, true)] {
            let (mut client, mut server, links) = linked(node, links);
            client.engine.lane.set_courteous(courteous);
            exchange(idle, [&mut client, &mut server], &links, packets);
        }
    }
}

/// A few, some or all of many links speak after a silence.
pub fn idle_links_wake_their_engine(node: Maker) {
    let (mut client, mut server, links) = linked(node, MANY);
    let (mut sent, mut rng) = (vec![Vec::new(); MANY], Rng::with_seed(1));
    for (idle, share) in [Spin, Sleep].into_iter().cycle().zip([0.03, 0.3, 1.0].repeat(4)) {
        cool(&mut server.engine);
        for (&(link, _), sent) in links.iter().zip(&mut sent) {
            for _ in 0..if rng.f32() < share { rng.usize(1..12) } else { 0 } {
                let len = rng.usize(1..3000);
                sent.push(noise(&mut rng, len));
                assert!(client.engine.send(link, sent.last().unwrap(), Doorbell::Now));
            }
        }
        run_until(idle, [&mut client, &mut server], |[_, server]| {
            links.iter().zip(&sent).all(|(&(_, link), sent)| server.link(link).packets == *sent)
        });
    }
}

/// The queue is bounded, and the refusal lasts until the peer reads.
pub fn full_links_hear_of_room(node: Maker) {
    for idle in [Spin, Sleep] {
        let (mut client, mut server, links) = linked(node, 7);
        let stays_full = |_| {
            links.iter().for_each(|&(link, _)| _ = fill(&mut client.engine, link));
            cool(&mut client.engine);
            client.engine.log.links.values().all(|link| link.refused)
        };
        assert!((0..100).any(stays_full), "room appears although the peer reads nothing");
        run_until(idle, [&mut client, &mut server], |[client, _]| {
            client.engine.log.links.values().all(|link| !link.refused)
        });
    }
}

/// And the link then refuses packets.
pub fn a_dead_peer_is_reported_after_its_last_packets(node: Maker) {
    let (mut client, mut server, links) = linked(node, 7);
    for &(link, _) in &links {
        assert!((0..20).all(|byte| client.engine.send(link, &[byte; 50], Doorbell::Later)));
    }
    client.engine.lane.flush();
    drop(client);
    // A write to the dead peer must not cost the packets that it did send.
    (0..3).for_each(|_| _ = server.engine.send(links[0].1, &[1], Doorbell::Now));
    for (_, link) in links {
        assert_eq!(server.await_closed(link).kind, FaultKind::Lost);
        assert_eq!(server.link(link).packets.len(), 20);
        assert!(!server.engine.send(link, &[1], Doorbell::Now));
    }
}

/// The peer goes on writing, too.
pub fn a_drained_link_delivers_although_it_has_unread_input(node: Maker) {
    let (mut client, mut server, links) = linked(node, 1);
    let (near, far) = links[0];
    let sent = fill(&mut client.engine, near);
    assert!(server.engine.send(far, &[1], Doorbell::Now));
    client.engine.close(near, Close::Drain);
    run_until(Spin, [&mut server], |[server]| {
        // The client's clock stands still, so that a slow machine cannot use up its bounded time.
        client.transport.poll(client.engine.now, &mut client.engine);
        server.engine.send(far, &[1], Doorbell::Now);
        server.link(far).closed.is_some()
    });
    assert!(server.link(far).packets == sent, "the packets differ");
}

/// Nothing of the old link reaches the one that takes its id.
pub fn an_aborted_link_ends_at_its_peer_and_frees_its_id(node: Maker) {
    let (mut client, mut server, links) = linked(node, 1);
    let (near, far) = links[0];
    assert!(client.engine.send(near, &[1], Doorbell::Later));
    assert!(server.engine.send(far, &[2], Doorbell::Now));
    client.engine.close(near, Close::Abort);
    assert_eq!(server.await_closed(far).kind, FaultKind::Lost);
    server.engine.close(far, Close::Drain);
    assert_eq!(client.connect(&mut server), (near, far));
    exchange(Sleep, [&mut client, &mut server], &links, 5);
}

/// However many have arrived. Those that are left keep the engine awake.
pub fn a_courteous_poll_takes_one_full_packet(node: Maker) {
    let (mut client, mut server, links) = linked(node, 1);
    let ((near, far), mut arrived) = (links[0], 0);
    let sent = fill(&mut client.engine, near).len();
    server.engine.lane.set_courteous(true);
    run_until(Sleep, [&mut client, &mut server], |[_, server]| {
        assert!(server.link(far).packets.len() <= arrived + 1);
        arrived = server.link(far).packets.len();
        arrived == sent
    });
}

/// A refusal reaches the client as `Busy`.
pub fn the_hint_reaches_a_host_that_may_refuse(node: Maker) {
    let (mut client, mut server) = (node(), node());
    let target = server.target.clone();
    client.try_connect(&mut server, &target, 0x8102_0304).unwrap();
    server.engine.busy = true;
    assert_eq!(client.try_connect(&mut server, &target, 7).unwrap_err().kind, FaultKind::Busy);
    assert_eq!(server.engine.hints, [0x8102_0304, 7]);
}

/// Its links go on.
pub fn an_address_is_taken_until_its_listener_stops(node: Maker) {
    let (mut client, mut server, links) = linked(node, 1);
    let target = server.target.clone();
    let taken = client.transport.listen(&target).unwrap_err();
    assert!(taken.kind == FaultKind::Resources && taken.message.contains("in use"), "{taken}");
    server.transport.unlisten(&target);
    let refusal = client.try_connect(&mut server, &target, 0).unwrap_err();
    assert_eq!(refusal.kind, FaultKind::NoListener, "{refusal}");
    exchange(Sleep, [&mut client, &mut server], &links, 5);
    server.transport.listen(&target).unwrap();
    client.connect(&mut server);
}

/// And the transport asks to be polled by then.
pub fn an_unanswered_dial_ends_at_its_deadline(node: Maker) {
    let (mut client, stopped) = (node(), node());
    client.dial(&stopped.target, 0);
    assert!(client.control().is_some_and(|wait| wait <= PATIENCE));
    assert!(client.engine.failures.is_empty());
    client.ahead = PATIENCE;
    assert_eq!(client.await_failure().kind, FaultKind::Lost);
}
