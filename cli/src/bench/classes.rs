//! `verbline bench classes`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use comfy_table::Table;
use serde::Serialize;

use super::{
    calls::{EchoFixed, Exchange},
    measure::{Length, measure, time_each},
    report::{Measurement, Report, Shape, table},
    session::{self, Session, Setting},
};
use crate::{
    payload::Fixed,
    service::{BenchmarkClient, URGENT},
    units::{self, parse_seconds, parse_size},
};

const SMALL: Shape = Shape { size: Fixed::SIZE, reply_size: Fixed::SIZE, in_flight: 1 };
/// Enough that the link never waits for a reply.
const BULK_IN_FLIGHT: usize = 4;

#[derive(Args)]
pub struct Options {
    /// The bytes in each request of the bulk transfer.
    #[arg(long, value_name = "BYTES", default_value = "1M", value_parser = parse_size)]
    bulk_size: usize,
    /// How long to measure each of the bulk transfer, the small calls and both together.
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    duration: Duration,
    #[command(flatten)]
    session: session::Options,
}

#[derive(Serialize)]
pub struct Contention {
    #[serde(flatten)]
    setting: Setting,
    /// What the largest packet takes at the rate of `bulk_alone`.
    fragment_ns: f64,
    small_alone: Measurement,
    small_loaded: Measurement,
    bulk_alone: Measurement,
    bulk_loaded: Measurement,
}

impl Options {
    pub fn run(mut self) -> Result<Contention> {
        let bulk = Shape { size: self.bulk_size, in_flight: BULK_IN_FLIGHT, ..SMALL };
        self.session.host.classes = true;
        self.session.run("classes", |session| contend(session, bulk, Length::Time(self.duration)))
    }
}

async fn contend(session: Session, shape: Shape, length: Length) -> Result<Contention> {
    let urgent = session.host.node.connect_in(URGENT, &session.address).await?;
    let small = EchoFixed(BenchmarkClient::new(urgent));
    let bulk = Exchange::<false>::new(BenchmarkClient::new(session.connection.clone()), shape);
    let figures = |shape, tally| Measurement::new(session.setting.clone(), shape, tally);

    let bulk_alone =
        figures(shape, measure(&session, bulk.clone(), shape.in_flight, length).await?);
    let small_alone = figures(SMALL, measure(&session, small.clone(), 1, length).await?);
    // Both are warm by now, and a thorough check of the bulk would hold up the small calls.
    let (bulk_loaded, small_loaded) = tokio::try_join!(
        time_each(&session, &bulk, shape.in_flight, length),
        time_each(&session, &small, 1, length)
    )?;
    let fragment = session.setting.transport.fragment();
    Ok(Contention {
        setting: session.setting.clone(),
        fragment_ns: 1e9 * fragment as f64 / bulk_alone.bytes_per_s,
        small_alone,
        small_loaded: figures(SMALL, small_loaded),
        bulk_alone,
        bulk_loaded: figures(shape, bulk_loaded),
    })
}

impl Report for Contention {
    fn table(&self) -> Table {
        let row = |name: &str, small: &Measurement, bulk: &Measurement| {
            let [p50, p99] = [small.p50_ns, small.p99_ns].map(|time| units::time(time as f64));
            let (rate, fragment) = (bulk.bytes_per_s, self.fragment_ns);
            (&self.setting, [name.into(), p50, p99, units::bandwidth(rate), units::time(fragment)])
        };
        let alone = row("each alone", &self.small_alone, &self.bulk_alone);
        let together = row("together", &self.small_loaded, &self.bulk_loaded);
        table(["run", "small p50", "small p99", "bulk", "a fragment"], [alone, together])
    }

    fn failure(&self) -> Option<String> {
        let runs = [&self.bulk_alone, &self.small_alone, &self.bulk_loaded, &self.small_loaded];
        runs.into_iter().find_map(Report::failure)
    }
}
