//! `verbline bench` alone: a look at every feature, on shared memory.

use std::time::Duration;

use anyhow::Result;
use comfy_table::Table;
use serde::Serialize;

use super::{
    load::Load,
    report::{Measurement, Report},
    rpc, session,
};
use crate::host::Runtime::{self, Pinned, Tokio};

const EACH: Duration = Duration::from_millis(500);

/// The runtime, the size and the calls in flight.
const CALLS: [(Runtime, usize, usize); 5] =
    [(Pinned, 32, 1), (Tokio, 32, 1), (Pinned, 32, 128), (Tokio, 32, 128), (Pinned, 1 << 20, 4)];

#[derive(Serialize)]
#[serde(tag = "test", rename = "tour")]
pub struct Tour {
    results: Vec<Measurement>,
}

pub fn run() -> Result<Tour> {
    let calls = CALLS.into_iter().map(|(runtime, size, in_flight)| {
        let session = session::Options::local(runtime);
        let load = Load { size, in_flight, duration: EACH, calls: None };
        rpc::Options { load, reply_size: None, payload: rpc::Payload::Bytes, session }.run()
    });
    Ok(Tour { results: calls.collect::<Result<_>>()? })
}

impl Report for Tour {
    fn table(&self) -> Table {
        Measurement::table_of(&self.results)
    }

    fn failure(&self) -> Option<String> {
        self.results.iter().find_map(Report::failure)
    }
}
