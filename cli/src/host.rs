//! A node together with whatever drives it, for either end of a benchmark.

use std::{fmt, net::IpAddr, path::PathBuf, pin::Pin};

use anyhow::{Context, Result};
use clap::{
    Args, ValueEnum,
    builder::{ArgPredicate, RangedU64ValueParser},
};
use serde::Serialize;
use verbline::{Builder, ClusterKey, Idle, Node};

use crate::{cores, payload, service::urgent_class};

/// Room for the arguments that travel beside the largest payload.
const ENVELOPE: usize = 64;
const MOST_WORKERS: u64 = 1024;

#[derive(Clone, Copy, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    /// A thread of verbline's own on each core.
    #[default]
    Pinned,
    /// Tasks of a tokio runtime, which is single-threaded on one core.
    Tokio,
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The flags of every command that starts a node.
#[derive(Args, Clone, Default)]
#[group(skip)]
pub struct Options {
    /// A TOML file of settings. VERBLINE_* variables replace them, and flags replace both.
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// What drives the engine.
    #[arg(long, value_enum, default_value_t)]
    #[arg(default_value_if("workers", ArgPredicate::IsPresent, "tokio"))]
    pub runtime: Runtime,
    /// Run on multi-threaded tokio with this many workers, which may use any core.
    #[arg(long, value_name = "N", conflicts_with_all = ["runtime", "cores"])]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_WORKERS))]
    pub workers: Option<usize>,
    /// Poll for ever, instead of sleeping when idle.
    #[arg(long)]
    pub busy_poll: bool,
    /// The cluster key, from `verbline keygen`.
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// Encrypt TCP even on loopback, and rule out RDMA.
    #[arg(long)]
    pub encrypt: bool,
    /// Declare the urgent traffic class, which the server of `bench classes` needs.
    #[arg(long)]
    pub classes: bool,
    /// A local address for connections to start from. May be repeated.
    #[arg(long, value_name = "IP")]
    pub source: Vec<IpAddr>,
}

#[derive(Clone)]
pub struct Host {
    pub node: Node,
    pub runtime: Runtime,
}

impl Options {
    /// Starts a node on `cores`, runs `work` on this thread, and shuts the node down.
    pub fn run<T>(
        &self,
        builder: Builder,
        cores: &[usize],
        work: impl AsyncFnOnce(Host) -> Result<T>,
    ) -> Result<T> {
        cores::ensure_allowed(cores)?;
        self.tokio_runtime(cores)?.block_on(async {
            let node = builder.start().await?;
            // After the start, so that the control thread stays free to move under either runtime.
            if self.runtime == Runtime::Tokio && self.workers.is_none() {
                cores::pin_thread(cores)?;
            }
            let outcome = work(Host { node: node.clone(), runtime: self.runtime }).await;
            node.shutdown();
            outcome
        })
    }

    /// Adds the file, the environment and the flags, in that order.
    pub fn configure(&self, builder: Builder) -> Result<Builder> {
        let builder = builder.max_message_size(payload::LARGEST + ENVELOPE);
        let builder = self.config.iter().try_fold(builder, Builder::file)?.environment()?;
        let mut builder = self.source.iter().copied().fold(builder, Builder::source);
        if let Some(file) = &self.key_file {
            builder = with_only_key(builder, ClusterKey::load(file)?);
        }
        if self.busy_poll {
            builder = builder.idle(Idle::BusyPoll);
        }
        if self.encrypt {
            builder = builder.require_encryption(true);
        }
        if self.classes {
            builder = builder.class(urgent_class());
        }
        Ok(builder)
    }

    /// Gives the node an engine for each of `cores`.
    pub fn place(&self, builder: Builder, cores: &[usize]) -> Builder {
        match self.runtime {
            Runtime::Pinned => builder.cores(cores.iter().copied()),
            Runtime::Tokio if self.workers.is_some() => builder,
            Runtime::Tokio => builder.engines(cores.len()),
        }
    }

    fn tokio_runtime(&self, cores: &[usize]) -> Result<tokio::runtime::Runtime> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let mut workers = self.workers;
        if self.runtime == Runtime::Tokio && cores.len() > 1 {
            // The workers inherit this.
            cores::pin_thread(cores)?;
            workers = Some(cores.len());
        }
        if let Some(workers) = workers {
            builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(workers);
        }
        builder.enable_all().build().context("cannot start a tokio runtime")
    }
}

/// Replaces the keys from a file or the environment.
pub fn with_only_key(builder: Builder, key: ClusterKey) -> Builder {
    builder.key(key).dial_key("default")
}

impl Host {
    /// Starts `future` at once on the thread that drives the engine, as a user of this runtime would.
    pub fn spawn<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Pin<Box<dyn Future<Output = Result<T>> + Send>> {
        match self.runtime {
            Runtime::Pinned => {
                let task = self.node.spawn(future);
                Box::pin(async { Ok(task.await?) })
            }
            Runtime::Tokio => {
                let task = tokio::spawn(future);
                Box::pin(async { Ok(task.await?) })
            }
        }
    }
}
