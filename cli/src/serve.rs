//! `verbline serve`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::signal::unix::{SignalKind, signal};
use verbline::Node;

use crate::{
    cores::Placement,
    host,
    service::{BenchmarkServer, Responder},
    units::parse_seconds,
};

/// Starts the line that says the server is ready. The bound addresses follow it.
pub const READY: &str = "listening on ";

#[derive(Args)]
pub struct Options {
    /// Where to accept clients: host:port, shm://name, rdma://host:port or tcp://host:port. May be repeated.
    #[arg(long, value_name = "ADDR", required = true, num_args = 1..)]
    listen: Vec<String>,
    /// Let anybody who can reach this host call it without a key.
    #[arg(long)]
    trusted_network: bool,
    /// The cores to run on, one engine each [default: the one that `bench` gives its server].
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    cores: Vec<usize>,
    /// How long running calls may take to finish after a signal. A second signal cuts them off.
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = parse_seconds)]
    drain: Duration,
    #[command(flatten)]
    host: host::Options,
    /// Die with the parent process, and without a key file read the key from standard input.
    #[arg(long, hide = true)]
    child: bool,
}

pub fn run(mut options: Options) -> Result<()> {
    let mut builder = Node::builder().trusted_network(options.trusted_network);
    if options.child {
        // A parent that died before this has closed our output, so announcing fails instead.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if options.host.key_file.is_none() {
            builder = builder.key(io::read_to_string(io::stdin())?.parse()?);
        }
    }
    if options.cores.is_empty() {
        options.cores.push(Placement::automatic()?.server);
    }
    options.host.run(builder, &options.cores, async |host| {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        host.node.serve(BenchmarkServer::new(Responder))?;
        for address in &options.listen {
            host.node.listen(address).await?;
        }
        writeln!(io::stdout(), "{READY}{}", host.node.addresses().join(", "))
            .context("cannot announce the addresses")?;
        let mut signalled = async || {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        };
        signalled().await;
        tokio::select! {
            drained = host.node.drain(options.drain) => Ok(drained?),
            () = signalled() => Ok(()),
        }
    })
}
