//! `verbline bench rpc`.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use super::{
    calls::{Echo, EchoFixed, EchoOrders, Exchange},
    load::Load,
    measure::{Length, measure},
    report::{Measurement, Shape},
    session::{self, Session},
};
use crate::{
    payload::{Fixed, Small},
    service::BenchmarkClient,
    units::parse_size,
};

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Payload {
    /// `Bytes`, or an array if both ways carry the same size of at most 64.
    #[default]
    Bytes,
    /// A `Vec<u8>`, which its sender fills for each call.
    Vec,
    /// `Bytes` of a frozen region as the argument, which is then not copied.
    Region,
    /// Nested structs of about that size, echoed.
    Orders,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub load: Load,
    /// The bytes in a reply [default: --size].
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub reply_size: Option<usize>,
    /// The type of the argument and the result.
    #[arg(long, value_enum, default_value_t)]
    pub payload: Payload,
    #[command(flatten)]
    pub session: session::Options,
}

impl Options {
    pub fn run(&self) -> Result<Measurement> {
        let Self { load, payload, .. } = *self;
        let shape = load.shape(self.reply_size.unwrap_or(load.size))?;
        ensure!(
            payload != Payload::Orders || shape.reply_size == shape.size,
            "orders are echoed, so leave out --reply-size"
        );
        self.session.run("rpc", |session| call(session, payload, shape, load.length()))
    }
}

async fn call(
    session: Session,
    payload: Payload,
    shape: Shape,
    length: Length,
) -> Result<Measurement> {
    let Shape { size, reply_size, in_flight } = shape;
    let client = BenchmarkClient::new(session.connection.clone());
    let tally = match payload {
        Payload::Bytes if (size, reply_size) == (Fixed::SIZE, Fixed::SIZE) => {
            measure(&session, EchoFixed(client), in_flight, length).await
        }
        Payload::Bytes if size == reply_size && size <= Small::CAPACITY => {
            measure(&session, Echo { client, size }, in_flight, length).await
        }
        Payload::Bytes => {
            measure(&session, Exchange::<false>::new(client, shape), in_flight, length).await
        }
        Payload::Vec => {
            measure(&session, Exchange::<true>::new(client, shape), in_flight, length).await
        }
        Payload::Region => {
            let exchange = Exchange::<false>::new(client, shape).in_region()?;
            measure(&session, exchange, in_flight, length).await
        }
        Payload::Orders => {
            measure(&session, EchoOrders::new(client, size), in_flight, length).await
        }
    };
    Ok(Measurement::new(session.setting, shape, tally?))
}
