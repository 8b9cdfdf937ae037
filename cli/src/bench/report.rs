//! Results, as a table or as JSON.

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::{measure::Tally, session::Setting};
use crate::units;

pub trait Report: Serialize {
    fn table(&self) -> Table;

    /// What went wrong, if anything did after there were figures to show.
    fn failure(&self) -> Option<String>;
}

/// Prints the report, and then returns its failure.
pub fn print(report: &impl Report, json: bool) -> Result<()> {
    let text = if json { serde_json::to_string(report)? } else { report.table().trim_fmt() };
    writeln!(io::stdout(), "{text}").context("cannot print the report")?;
    report.failure().map_or(Ok(()), |failure| Err(anyhow!(failure)))
}

/// A table whose rows each have a setting on the left and figures on the right.
pub fn table<'a, const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = (&'a Setting, [String; N])>,
) -> Table {
    const SETTING: [&str; 3] = ["test", "transport", "runtime"];
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(SETTING.into_iter().chain(headings));
    for (Setting { test, transport, encrypted, runtime, workers, .. }, figures) in rows {
        let transport = format!("{transport}{}", if *encrypted { ", encrypted" } else { "" });
        let runtime = workers.map_or(runtime.to_string(), |count| format!("{runtime} x{count}"));
        let setting = [test.to_string(), transport, runtime];
        table.add_row(setting.into_iter().chain(figures));
    }
    for column in table.column_iter_mut().skip(SETTING.len()) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

#[derive(Clone, Copy, Serialize)]
pub struct Shape {
    pub size: usize,
    pub reply_size: usize,
    pub in_flight: usize,
}

/// The figures of a repeated operation. Scripts depend on the names.
#[derive(Serialize)]
pub struct Measurement {
    #[serde(flatten)]
    setting: Setting,
    #[serde(flatten)]
    shape: Shape,
    ops: u64,
    seconds: f64,
    ops_per_s: f64,
    pub bytes_per_s: f64,
    mean_ns: f64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    p999_ns: u64,
    max_ns: u64,
    samples: u64,
    errors: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_error: Option<String>,
}

impl Measurement {
    pub fn new(setting: Setting, shape: Shape, tally: Tally) -> Self {
        let (ops_per_s, latencies) = (tally.per_second(), &tally.latencies);
        Self {
            setting,
            shape,
            ops: tally.operations,
            seconds: tally.elapsed.as_secs_f64(),
            ops_per_s,
            bytes_per_s: ops_per_s * (shape.size + shape.reply_size) as f64,
            // Little's law gives the mean of every operation, and not only of those sampled.
            mean_ns: if ops_per_s > 0.0 { 1e9 * shape.in_flight as f64 / ops_per_s } else { 0.0 },
            p50_ns: latencies.value_at_quantile(0.5),
            p99_ns: latencies.value_at_quantile(0.99),
            p999_ns: latencies.value_at_quantile(0.999),
            max_ns: latencies.max(),
            samples: latencies.len(),
            errors: tally.errors,
            first_error: tally.first_error.map(|error| format!("{error:#}")),
        }
    }

    pub fn table_of<'a>(measurements: impl IntoIterator<Item = &'a Self>) -> Table {
        let headings = ["size", "in flight", "ops/s", "payload", "mean", "p50", "p99", "p99.9"];
        table(headings, measurements.into_iter().map(|row| (&row.setting, row.figures())))
    }

    fn figures(&self) -> [String; 8] {
        let Shape { size, reply_size, in_flight } = self.shape;
        let mut sizes = units::size(size);
        if reply_size != size && reply_size > 0 {
            sizes = format!("{sizes} / {}", units::size(reply_size));
        }
        [
            sizes,
            in_flight.to_string(),
            units::count(self.ops_per_s),
            units::bandwidth(self.bytes_per_s),
            units::time(self.mean_ns),
            units::time(self.p50_ns as f64),
            units::time(self.p99_ns as f64),
            units::time(self.p999_ns as f64),
        ]
    }
}

impl Report for Measurement {
    fn table(&self) -> Table {
        Self::table_of([self])
    }

    fn failure(&self) -> Option<String> {
        let first = self.first_error.as_ref()?;
        Some(format!("the run ended after {} failed; the first: {first}", self.errors))
    }
}
