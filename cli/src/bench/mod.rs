//! `verbline bench`. A test is a subcommand that opens a session and measures an operation in it.

mod address;
mod calls;
mod classes;
mod idle;
mod load;
mod measure;
mod progress;
mod report;
mod rpc;
mod server_process;
mod session;
mod tour;

use anyhow::Result;
use clap::{Args, Subcommand};

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    test: Option<Test>,
    /// Print one JSON object instead of a table.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Test {
    /// The latency and rate of typed calls.
    Rpc(rpc::Options),
    /// Small calls in an urgent traffic class, alone and beside a bulk transfer.
    Classes(classes::Options),
    /// The share of a core that each end of a silent connection uses.
    Idle(idle::Options),
}

pub fn run(options: Options) -> Result<()> {
    match options.test {
        Some(Test::Rpc(test)) => report::print(&test.run()?, options.json),
        Some(Test::Classes(test)) => report::print(&test.run()?, options.json),
        Some(Test::Idle(test)) => report::print(&test.run()?, options.json),
        None => report::print(&tour::run()?, options.json),
    }
}
