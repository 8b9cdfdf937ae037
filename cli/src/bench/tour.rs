//! `verbline bench` alone: a look at every feature, on shared memory.

use std::time::Duration;

use anyhow::Result;
use comfy_table::Table;
use serde::Serialize;

use super::{
    load::Load,
    memory::{AtomicOptions, TransferOptions},
    memory_operations::Direction::{self, Read, Write},
    memory_service::WORD,
    report::{Measurement, Report},
    rpc, session,
};
use crate::host::Runtime::{self, Pinned, Tokio};

const EACH: Duration = Duration::from_millis(300);

/// The runtime, the size and the calls in flight.
const CALLS: [(Runtime, usize, usize); 5] =
    [(Pinned, 32, 1), (Tokio, 32, 1), (Pinned, 32, 128), (Tokio, 32, 128), (Pinned, 1 << 20, 4)];

/// The direction and the size.
const TRANSFERS: [(Direction, usize); 3] = [(Read, 32), (Read, 1 << 20), (Write, 1 << 20)];

#[derive(Serialize)]
#[serde(tag = "test", rename = "tour")]
pub struct Tour {
    results: Vec<Measurement>,
}

pub fn run() -> Result<Tour> {
    let load = |size, in_flight| Load { size, in_flight, duration: EACH, calls: None };
    let calls = CALLS.into_iter().map(|(runtime, size, in_flight)| {
        let (load, session) = (load(size, in_flight), session::Options::local(runtime));
        rpc::Options { load, reply_size: None, payload: rpc::Payload::Bytes, session }.run()
    });
    let session = || session::Options::local(Pinned);
    let transfers = TRANSFERS.into_iter().map(|(direction, size)| {
        TransferOptions { load: load(size, 1), scatter: None, session: session() }.run(direction)
    });
    let mut results: Vec<_> = calls.chain(transfers).collect::<Result<_>>()?;
    results.push(AtomicOptions { load: load(WORD, 1), adapter: false, session: session() }.run()?);
    Ok(Tour { results })
}

impl Report for Tour {
    fn table(&self) -> Table {
        Measurement::table_of(&self.results)
    }

    fn failure(&self) -> Option<String> {
        self.results.iter().find_map(Report::failure)
    }
}
