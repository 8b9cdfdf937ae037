//! `verbline bench`. A test is a subcommand that opens a session and measures an operation in it.

mod address;
mod calls;
mod classes;
mod idle;
mod load;
mod measure;
mod memory;
mod memory_operations;
pub mod memory_service;
mod progress;
mod report;
mod rpc;
mod server_process;
mod session;
mod tour;

use anyhow::Result;
use clap::{Args, Subcommand};

use self::memory_operations::Direction;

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
    /// One-sided reads of the server's memory.
    Read(memory::TransferOptions),
    /// One-sided writes to the server's memory.
    Write(memory::TransferOptions),
    /// Fetch-and-add on one word of the server's memory.
    Atomic(memory::AtomicOptions),
    /// Granting memory, a call whose handler reads it, and revoking it.
    Grant(memory::GrantOptions),
    /// Small calls in an urgent traffic class, alone and beside a bulk transfer.
    Classes(classes::Options),
    /// The share of a core that each end of a silent connection uses.
    Idle(idle::Options),
}

pub fn run(options: Options) -> Result<()> {
    match options.test {
        Some(Test::Rpc(test)) => report::print(&test.run()?, options.json),
        Some(Test::Read(test)) => report::print(&test.run(Direction::Read)?, options.json),
        Some(Test::Write(test)) => report::print(&test.run(Direction::Write)?, options.json),
        Some(Test::Atomic(test)) => report::print(&test.run()?, options.json),
        Some(Test::Grant(test)) => report::print(&test.run()?, options.json),
        Some(Test::Classes(test)) => report::print(&test.run()?, options.json),
        Some(Test::Idle(test)) => report::print(&test.run()?, options.json),
        None => report::print(&tour::run()?, options.json),
    }
}
