//! `verbline bench idle`.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use comfy_table::Table;
use serde::Serialize;

use super::{
    report::{Report, table},
    session::{self, Session, Setting},
};
use crate::{
    service::{BenchmarkClient, process_cpu_time},
    units::parse_seconds,
};

/// Keeps the waking of the test itself, to move the progress bar, well below what it measures.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    /// How long to stay silent.
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    duration: Duration,
    #[command(flatten)]
    session: session::Options,
}

#[derive(Serialize)]
pub struct Usage {
    #[serde(flatten)]
    setting: Setting,
    seconds: f64,
    client_cpu_percent: f64,
    server_cpu_percent: f64,
}

impl Options {
    pub fn run(&self) -> Result<Usage> {
        self.session.run("idle", |session| stay_silent(session, self.duration))
    }
}

async fn stay_silent(session: Session, duration: Duration) -> Result<Usage> {
    let server = BenchmarkClient::new(session.connection);
    let server_before = server.cpu_time().await?;
    let (began, client_before) = (Instant::now(), process_cpu_time());
    while let Some(left) = duration.checked_sub(began.elapsed()) {
        tokio::time::sleep(left.min(PROGRESS_INTERVAL)).await;
        session.progress.set(began.elapsed().div_duration_f64(duration));
    }
    let (elapsed, client_used) = (began.elapsed(), process_cpu_time() - client_before);
    let server_used = server.cpu_time().await?.saturating_sub(server_before);
    Ok(Usage {
        setting: session.setting,
        seconds: elapsed.as_secs_f64(),
        client_cpu_percent: 100.0 * client_used.div_duration_f64(elapsed),
        server_cpu_percent: 100.0 * server_used.div_duration_f64(elapsed),
    })
}

impl Report for Usage {
    fn table(&self) -> Table {
        let shares = [self.client_cpu_percent, self.server_cpu_percent];
        let row = (&self.setting, shares.map(|percent| format!("{percent:.3}%")));
        table(["client CPU", "server CPU"], [row])
    }

    fn failure(&self) -> Option<String> {
        None
    }
}
