//! The calls that benchmarks repeat.

use std::mem;

use anyhow::{Result, ensure};
use verbline::{Bytes, Region};

use super::{measure::Operation, report::Shape};
use crate::{
    orders::Batch,
    payload::{Fixed, Small, Stretch},
    service::{BenchmarkClient, Terms},
};

/// Up to this size, comparing every byte costs little beside the call itself.
pub const ALWAYS_CHECKED: usize = 4096;

#[derive(Clone)]
pub struct EchoFixed(pub BenchmarkClient);

impl Operation for EchoFixed {
    fn bytes(&self) -> usize {
        2 * Fixed::SIZE
    }

    #[inline]
    async fn perform(&mut self, stamp: u64) -> Result<()> {
        let reply = self.0.echo_fixed(Fixed::stamped(stamp as u32)).await?;
        ensure!(reply.bears(stamp as u32), "a reply differs from its request");
        Ok(())
    }
}

#[derive(Clone)]
pub struct Echo {
    pub client: BenchmarkClient,
    pub size: usize,
}

impl Operation for Echo {
    fn bytes(&self) -> usize {
        2 * self.size
    }

    #[inline]
    async fn perform(&mut self, stamp: u64) -> Result<()> {
        let reply = self.client.echo(Small::stamped(stamp, self.size)).await?;
        let sent = Small::stamped(stamp, self.size);
        ensure!(reply.bytes() == sent.bytes(), "a reply differs from its request");
        Ok(())
    }
}

/// Sends and receives `Bytes`, or with `VEC` a `Vec<u8>`.
#[derive(Clone)]
pub struct Exchange<const VEC: bool> {
    client: BenchmarkClient,
    shape: Shape,
    /// What the requests are cut from.
    pattern: Bytes,
    check_every_byte: bool,
}

impl<const VEC: bool> Exchange<VEC> {
    pub fn new(client: BenchmarkClient, shape: Shape) -> Self {
        let check_every_byte = shape.size.max(shape.reply_size) <= ALWAYS_CHECKED;
        Self { client, shape, pattern: Stretch::pattern(shape.size).into(), check_every_byte }
    }

    /// The same, with requests that lie in a frozen region.
    pub fn in_region(self) -> Result<Self> {
        let mut region = Region::new(self.pattern.len())?;
        region.copy_from_slice(&self.pattern);
        Ok(Self { pattern: region.freeze().bytes(), ..self })
    }
}

impl<const VEC: bool> Operation for Exchange<VEC> {
    fn bytes(&self) -> usize {
        self.shape.size + self.shape.reply_size
    }

    fn thorough(&self) -> Self {
        Self { check_every_byte: true, ..self.clone() }
    }

    async fn perform(&mut self, stamp: u64) -> Result<()> {
        let Self { client, shape, pattern, check_every_byte } = &*self;
        let [request, reply] = [shape.size, shape.reply_size].map(|len| Stretch::new(stamp, len));
        let terms = Terms { request, reply, check_every_byte: *check_every_byte };
        let is_reply = |received: &[u8]| reply.matches(received, *check_every_byte);
        let is_intact = if VEC {
            is_reply(&client.exchange_vec(terms, request.bytes().into()).await?)
        } else {
            is_reply(&client.exchange(terms, pattern.slice(request.range())).await?)
        };
        ensure!(is_intact, "the client received other bytes than were sent");
        Ok(())
    }
}

/// Each reply is the next request, so that no time goes into cloning.
#[derive(Clone)]
pub struct EchoOrders {
    client: BenchmarkClient,
    size: usize,
    held: Batch,
    check_every_field: bool,
}

impl EchoOrders {
    pub fn new(client: BenchmarkClient, size: usize) -> Self {
        Self { client, size, held: Batch::of_size(size), check_every_field: false }
    }
}

impl Operation for EchoOrders {
    fn bytes(&self) -> usize {
        2 * self.size
    }

    fn thorough(&self) -> Self {
        Self { check_every_field: true, ..self.clone() }
    }

    async fn perform(&mut self, sequence: u64) -> Result<()> {
        let orders = mem::take(&mut self.held.orders);
        let (count, copy) = (orders.len(), self.check_every_field.then(|| orders.clone()));
        let reply = self.client.echo_orders(Batch { sequence, orders }).await?;
        ensure!(
            (reply.sequence, reply.orders.len()) == (sequence, count)
                && copy.is_none_or(|sent| sent == reply.orders),
            "a reply differs from its request"
        );
        self.held = reply;
        Ok(())
    }
}
