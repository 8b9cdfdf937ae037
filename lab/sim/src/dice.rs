//! The random choices that plans are made of.

use std::time::Duration;

use fastrand::Rng;

pub(crate) trait Dice {
    fn one_in(&mut self, chances: u32) -> bool;

    /// Repeat an option to make it likelier.
    fn pick<T: Copy>(&mut self, options: &[T]) -> T;

    /// From a microsecond to `longest`, with every order of magnitude as likely as the next.
    fn span(&mut self, longest: Duration) -> Duration;
}

impl Dice for Rng {
    fn one_in(&mut self, chances: u32) -> bool {
        self.u32(..chances) == 0
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.usize(..options.len())]
    }

    fn span(&mut self, longest: Duration) -> Duration {
        let longest = longest.as_micros() as u64;
        let top = longest >> self.u32(..=longest.ilog2());
        Duration::from_micros(self.u64(top.div_ceil(2)..=top))
    }
}
