//! The flags of every test that repeats one operation.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, builder::RangedU64ValueParser};

use super::{measure::Length, report::Shape};
use crate::units::{self, parse_seconds, parse_size};

pub const MOST_IN_FLIGHT: u64 = 1 << 20;
/// Every call in flight holds a copy of its payload, so a slip of the finger could fill memory.
pub const MOST_BYTES_IN_FLIGHT: usize = 4 << 30;

#[derive(Args, Clone, Copy)]
pub struct Load {
    /// The bytes in a request or a transfer, from 0 to 256M. K is 1,024 and M is 1,048,576.
    #[arg(long, value_name = "BYTES", default_value = "32", value_parser = parse_size)]
    pub size: usize,
    /// How many tasks run at once, each awaiting one operation at a time.
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_IN_FLIGHT))]
    pub in_flight: usize,
    /// How long to measure, after the warm-up.
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    pub duration: Duration,
    /// Measure exactly this many operations, instead of for a time.
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=u64::MAX))]
    pub calls: Option<u64>,
}

impl Load {
    pub fn shape(self, reply_size: usize) -> Result<Shape> {
        let Self { size, in_flight, .. } = self;
        ensure!(
            size.max(reply_size).saturating_mul(in_flight) <= MOST_BYTES_IN_FLIGHT,
            "{in_flight} calls of that size would hold over {}; lower --in-flight or the size",
            units::size(MOST_BYTES_IN_FLIGHT)
        );
        Ok(Shape { size, reply_size, in_flight })
    }

    pub fn length(self) -> Length {
        self.calls.map_or(Length::Time(self.duration), Length::Count)
    }
}
