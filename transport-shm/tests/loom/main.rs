//! The shipped ring, link and lane, between two threads whose interleavings and stale reads loom
//! explores. A lost wake-up shows as a deadlock or an endless spin, and a missing ordering as a race.
#![allow(unsafe_code)]

mod engine;
#[path = "../../src/lane.rs"]
mod lane;
#[path = "../../src/link.rs"]
mod link;
#[path = "../../src/ring.rs"]
mod ring;
mod system;

use self::engine::{
    Engine,
    Idle::{self, Sleep, Spin, SpinCold},
};

/// Packets of one, two and three lines. The ring has four, of which one stays free.
const ONE: usize = 8;
const TWO: usize = 100;
const THREE: usize = ring::MAX_PACKET;

type Role = Box<dyn FnOnce(&mut Engine) + Send>;

/// `prepare` runs before the threads part, which costs no interleavings.
fn explore(
    idle: [Idle; 2],
    prepare: impl Fn(&mut [Engine; 2]) -> [Role; 2] + Send + Sync + 'static,
) {
    let mut model = loom::model::Builder::new();
    // Seconds, where one more takes minutes. `LOOM_MAX_PREEMPTIONS` overrides it.
    model.preemption_bound.get_or_insert(if let [Sleep, Sleep] = idle { 2 } else { 3 });
    model.check(move || {
        let mut engines = Engine::pair(idle);
        let ([first_role, second_role], [first, second]) = (prepare(&mut engines), engines);
        let play = |role: Role, mut engine: Engine| {
            role(&mut engine);
            engine.poll();
        };
        let other = loom::thread::spawn(move || play(first_role, first));
        play(second_role, second);
        other.join().unwrap();
    });
}

/// Sends packets one way. The first `earlier` of them are sent and read beforehand.
fn stream(idle: [Idle; 2], earlier: usize, lengths: &'static [usize]) {
    explore(idle, move |[writer, reader]| {
        for count in 1..=earlier {
            writer.send(lengths[count - 1]);
            reader.expect(&lengths[..count]);
        }
        [
            Box::new(move |writer| lengths[earlier..].iter().for_each(|&len| writer.send(len))),
            Box::new(move |reader| reader.expect(lengths)),
        ]
    });
}

#[test]
fn a_packet_is_whole_once_its_header_shows() {
    stream([Spin, Spin], 0, &[TWO, ONE]);
}

#[test]
fn a_packet_runs_into_the_overhang_and_the_next_starts_the_lap() {
    stream([Spin, Spin], 1, &[THREE, THREE, TWO]);
}

#[test]
fn old_payload_is_not_taken_for_a_header() {
    stream([Spin, Spin], 2, &[THREE, ONE, ONE, ONE]);
}

#[test]
fn a_full_ring_is_not_overwritten_while_it_is_read() {
    stream([Spin, Spin], 0, &[THREE, ONE, TWO]);
}

#[test]
fn a_writer_that_stays_awake_wakes_a_reader_that_falls_asleep() {
    stream([Spin, Sleep], 0, &[ONE, ONE]);
}

#[test]
fn a_reader_that_stays_awake_wakes_a_writer_that_falls_asleep() {
    stream([Sleep, Spin], 0, &[THREE, ONE]);
}

#[test]
fn both_ends_of_a_full_ring_never_sleep_at_once() {
    stream([Sleep, Sleep], 0, &[THREE, ONE]);
}

#[test]
fn the_bell_warms_the_cold_link_of_a_spinning_reader() {
    stream([Spin, SpinCold], 0, &[ONE]);
}

#[test]
fn the_bell_warms_the_cold_link_of_a_spinning_writer() {
    stream([SpinCold, Spin], 0, &[THREE, ONE]);
}

#[test]
fn a_call_and_its_answer_wake_each_end_in_turn() {
    let call: fn(&mut Engine) = |client| {
        client.send(ONE);
        client.expect(&[TWO]);
    };
    let answer: fn(&mut Engine) = |server| {
        server.expect(&[ONE]);
        server.send(TWO);
    };
    explore([Sleep, Sleep], move |_| [Box::new(call), Box::new(answer)]);
}
