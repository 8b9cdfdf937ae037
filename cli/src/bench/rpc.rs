//! `verbline bench rpc`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, builder::RangedU64ValueParser};

use super::{
    measure::{Length, Operation, measure},
    report::{Measurement, Shape},
    session::{self, Session},
};
use crate::{
    payload::{Bulk, Fixed, Small},
    service::{BenchmarkClient, Order},
    units::{self, parse_seconds, parse_size},
};

/// Up to this size, comparing every byte costs little beside the call itself.
const ALWAYS_CHECKED: usize = 4096;
const MOST_IN_FLIGHT: u64 = 1 << 20;
/// Every call in flight holds a copy of its payload, so a slip of the finger could fill memory.
const MOST_BYTES_IN_FLIGHT: usize = 4 << 30;

#[derive(Args)]
pub struct Options {
    /// The bytes in a request, from 0 to 256M. K is 1,024 and M is 1,048,576.
    #[arg(long, value_name = "BYTES", default_value = "32", value_parser = parse_size)]
    pub size: usize,
    /// The bytes in a reply [default: --size].
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub reply_size: Option<usize>,
    /// How many tasks call at once, each awaiting one call at a time.
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_IN_FLIGHT))]
    pub in_flight: usize,
    /// How long to measure, after the warm-up.
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    pub duration: Duration,
    /// Measure exactly this many calls, instead of for a time.
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=u64::MAX))]
    pub calls: Option<u64>,
    #[command(flatten)]
    pub session: session::Options,
}

impl Options {
    pub fn run(&self) -> Result<Measurement> {
        let Self { size, in_flight, .. } = *self;
        let reply_size = self.reply_size.unwrap_or(size);
        ensure!(
            size.max(reply_size).saturating_mul(in_flight) <= MOST_BYTES_IN_FLIGHT,
            "{in_flight} calls of that size would hold over {}; lower --in-flight or the size",
            units::size(MOST_BYTES_IN_FLIGHT)
        );
        let shape = Shape { size, reply_size, in_flight };
        let length = self.calls.map_or(Length::Time(self.duration), Length::Count);
        self.session.run("rpc", |session| call(session, shape, length))
    }
}

async fn call(session: Session, shape: Shape, length: Length) -> Result<Measurement> {
    let Shape { size, reply_size, in_flight } = shape;
    let client = BenchmarkClient::new(session.connection.clone());
    let tally = if (size, reply_size) == (Fixed::SIZE, Fixed::SIZE) {
        measure(&session, EchoFixed(client), in_flight, length).await?
    } else if size == reply_size && size <= Small::CAPACITY {
        measure(&session, Echo { client, size }, in_flight, length).await?
    } else {
        let check_every_byte = size.max(reply_size) <= ALWAYS_CHECKED;
        let order = Order { stamp: [0; 8], request_size: size, reply_size, check_every_byte };
        measure(&session, Exchange { client, order }, in_flight, length).await?
    };
    Ok(Measurement::new(session.setting, shape, tally))
}

#[derive(Clone)]
struct EchoFixed(BenchmarkClient);

impl Operation for EchoFixed {
    fn bytes(&self) -> usize {
        2 * Fixed::SIZE
    }

    #[inline]
    async fn perform(&self, stamp: u64) -> Result<()> {
        let reply = self.0.echo_fixed(Fixed::stamped(stamp as u32)).await?;
        ensure!(reply.bears(stamp as u32), "a reply differs from its request");
        Ok(())
    }
}

#[derive(Clone)]
struct Echo {
    client: BenchmarkClient,
    size: usize,
}

impl Operation for Echo {
    fn bytes(&self) -> usize {
        2 * self.size
    }

    #[inline]
    async fn perform(&self, stamp: u64) -> Result<()> {
        let reply = self.client.echo(Small::stamped(stamp, self.size)).await?;
        let sent = Small::stamped(stamp, self.size);
        ensure!(reply.bytes() == sent.bytes(), "a reply differs from its request");
        Ok(())
    }
}

#[derive(Clone)]
struct Exchange {
    client: BenchmarkClient,
    order: Order,
}

impl Operation for Exchange {
    fn bytes(&self) -> usize {
        self.order.request_size + self.order.reply_size
    }

    fn thorough(&self) -> Self {
        Self { client: self.client.clone(), order: Order { check_every_byte: true, ..self.order } }
    }

    async fn perform(&self, stamp: u64) -> Result<()> {
        let order = Order { stamp: stamp.to_le_bytes(), ..self.order };
        let (stamp, reply) = self.client.exchange(order, Bulk::pattern(order.request_size)).await?;
        ensure!(stamp == order.stamp, "a call received the reply to another");
        ensure!(
            reply.matches(order.reply_size, order.check_every_byte),
            "the client received other bytes than were sent"
        );
        Ok(())
    }
}
