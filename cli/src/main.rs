//! The `verbline` program: keys, the benchmark service and the benchmarks.
#![forbid(unsafe_code)]

mod bench;
mod cores;
mod host;
mod orders;
mod payload;
mod serve;
mod service;
mod units;

use std::{io, path::PathBuf, process::ExitCode};

use clap::Parser;
use verbline::ClusterKey;

/// Typed RPC over RDMA verbs, shared memory and TCP.
#[derive(Parser)]
#[command(name = "verbline", version)]
enum Command {
    /// Measure verbline. With no test named, a tour of a few seconds on shared memory.
    Bench(bench::Options),
    /// Answer benchmark calls until SIGINT or SIGTERM, and then drain.
    Serve(serve::Options),
    /// Write a new cluster key to a file that only you can read.
    Keygen {
        /// Where to write it. An existing file is never replaced.
        file: PathBuf,
    },
}

fn main() -> ExitCode {
    let command = Command::parse();
    tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(tracing::Level::WARN).init();
    let outcome = match command {
        Command::Bench(options) => bench::run(options),
        Command::Serve(options) => serve::run(options),
        Command::Keygen { file } => {
            ClusterKey::generate().and_then(|key| key.save(file)).map_err(Into::into)
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
