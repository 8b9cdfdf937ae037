//! Reads any bytes as a series of choices.

use arbitrary::{Arbitrary, Unstructured};

pub struct Dice<'a>(Unstructured<'a>);

impl<'a> Dice<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    /// From then on every choice is the first or the honest one.
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.0.choose_index(end).unwrap_or(0)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == chances - 1
    }

    /// Seldom lies, so that most packets get past the checks of their first fields.
    pub fn mostly(&mut self, honest: u32) -> u32 {
        if !self.one_in(64) {
            return honest;
        }
        let any = self.any();
        self.pick(&[0, 1, honest.wrapping_sub(1), honest.wrapping_add(1), u32::MAX, any])
    }

    /// Flips, cuts, inserts or replaces bytes. A packet is never empty.
    pub fn damage(&mut self, packet: &mut Vec<u8>) {
        let at = self.below(packet.len());
        match self.below(5) {
            0 => packet[at] ^= 1 << self.below(8),
            1 => packet[at] = self.any(),
            2 => packet.truncate(at.max(1)),
            3 => drop(packet.splice(at..at, vec![self.any(); self.pick(&[1, 16, 300])])),
            _ => drop(packet.splice(at.., self.any::<[u8; 12]>())),
        }
    }
}
