//! `verbline serve`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::signal::unix::{SignalKind, signal};
use verbline::{Builder, Node};

use crate::{
    bench::memory_service::{Lender, MemoryBenchmarkServer},
    cores::Placement,
    host::{self, Runtime},
    service::{BenchmarkServer, Responder},
    units::parse_seconds,
};

/// Starts the line that says the server is ready. The bound addresses follow it.
pub const READY: &str = "listening on ";

#[derive(Args)]
pub struct Options {
    /// Where to accept clients: host:port, shm://name, rdma://host:port or tcp://host:port. May be repeated.
    #[arg(long, value_name = "ADDR", num_args = 1..)]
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

impl Options {
    fn builder(&self, cores: &[usize]) -> Result<Builder> {
        let host = &self.host;
        // Unless a flag says where to run, a file or a variable may.
        let mut builder = if self.cores.is_empty() && host.runtime == Runtime::Pinned {
            host.configure(host.place(Node::builder(), cores))?
        } else {
            host.place(host.configure(Node::builder())?, cores)
        };
        if self.trusted_network {
            builder = builder.trusted_network(true);
        }
        if self.child && host.key_file.is_none() {
            builder = host::with_only_key(builder, io::read_to_string(io::stdin())?.parse()?);
        }
        Ok(self.listen.iter().fold(builder, Builder::listen))
    }
}

pub fn run(options: Options) -> Result<()> {
    if options.child {
        // A parent that died before this has closed our output, so announcing fails instead.
        set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    let mut cores = options.cores.clone();
    if cores.is_empty() {
        cores.push(Placement::automatic()?.server);
    }
    let mut builder = options.builder(&cores)?;
    let addresses = builder.take_addresses();
    ensure!(!addresses.is_empty(), "give --listen ADDR, or set `listen` in the --config file");
    options.host.run(builder, &cores, async |host| {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        host.node.serve(BenchmarkServer::new(Responder))?;
        host.node.serve(MemoryBenchmarkServer::new(Lender::default()))?;
        for address in addresses {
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
