//! Compares a ring with a plain queue. These are not in `ring.rs`, which `tests/loom` compiles too.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::{
    ring::{MAX_PACKET, Memory, Reader, Writer},
    system::{PACKET_LINES, RING_LINES},
};

const LARGEST_PER_LAP: u32 = RING_LINES / PACKET_LINES as u32;

struct Pair {
    writer: Writer,
    reader: Reader,
    queue: VecDeque<Vec<u8>>,
    /// The writer's, as the addresses of its packets show.
    lap: u32,
    last_address: usize,
}

impl Pair {
    /// A ring that has carried the largest packets up to the start of `lap`.
    fn on_lap(lap: u32) -> Self {
        let (memory, fd) = Memory::create().unwrap();
        let (mut reader, mut writer) =
            (Reader::new(memory), Writer::new(Memory::open(fd).unwrap()));
        for _ in LARGEST_PER_LAP..lap * LARGEST_PER_LAP {
            writer.reserve(MAX_PACKET);
            writer.commit();
            assert!(reader.read(|_| {}).unwrap());
        }
        Self { writer, reader, queue: VecDeque::new(), lap, last_address: 0 }
    }

    fn write(&mut self, len: usize, rng: &mut Rng) {
        if !self.writer.has_room(len) {
            let held: usize = self.queue.iter().map(|packet| packet.len() / 64 + 2).sum();
            return assert!(held + PACKET_LINES >= RING_LINES as usize, "full with {held} lines");
        }
        let place = self.writer.reserve(len);
        self.lap += u32::from(place.as_ptr().addr() < self.last_address);
        self.last_address = place.as_ptr().addr();
        // Every word would pass for a header on the next lap or the one after.
        let decoy = rng.u32(..1000) << 16 | (self.lap + rng.u32(1..=2)) & 0xffff;
        let mut packet = decoy.to_ne_bytes().repeat(len.div_ceil(4));
        packet.truncate(len);
        place.copy_from_slice(&packet);
        self.writer.commit();
        self.queue.push_back(packet);
    }

    fn read(&mut self) {
        let mut packet = None;
        self.reader.read(|bytes| packet = Some(bytes.to_vec())).unwrap();
        assert!(packet == self.queue.pop_front(), "a wrong packet on lap {}", self.lap);
    }

    /// In spells that fill the ring, keep it empty or anything between, with packets of any size.
    fn run_for(mut self, laps: u32, seed: u64) {
        println!("seed {seed}");
        let (mut rng, end) = (Rng::with_seed(seed), self.lap + laps);
        while self.lap < end {
            let (writes, longest) = (rng.f32(), MAX_PACKET >> rng.u32(..10));
            for _ in 0..rng.usize(..100) {
                match (rng.f32() < writes, rng.u8(..8)) {
                    (true, 0) => self.write(longest, &mut rng),
                    (true, _) => self.write(rng.usize(1..=longest), &mut rng),
                    (false, _) => self.read(),
                }
            }
        }
        (0..=self.queue.len()).for_each(|_| self.read());
    }
}

#[test]
fn a_ring_is_a_queue() {
    (0..20).for_each(|seed| Pair::on_lap(1).run_for(50, seed));
}

#[test]
fn a_ring_is_a_queue_while_its_lap_number_wraps() {
    Pair::on_lap((1 << 16) - 5).run_for(20, 1);
}

#[test]
fn a_ring_is_a_queue_while_its_position_wraps() {
    Pair::on_lap(u32::MAX / RING_LINES - 5).run_for(20, 2);
}
