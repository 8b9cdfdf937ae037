//! What every test needs first: a server, a client and a connection between them.

use anyhow::{Result, bail};
use clap::Args;
use serde::Serialize;
use verbline::{Connection, Node};

use super::{
    address::{self, Transport},
    progress::{self, Progress},
    server_process::ServerProcess,
};
use crate::{
    cores::{self, Placement},
    host::{self, Host, Runtime},
};

#[derive(Args, Clone, Default)]
#[group(skip)]
#[command(next_help_heading = "Connection")]
pub struct Options {
    /// Allow only this transport [default: the fastest that reaches the address].
    #[arg(long, value_enum)]
    transport: Option<Transport>,
    /// Call a running `verbline serve`, instead of starting a server.
    #[arg(long, value_name = "ADDR", conflicts_with = "listen")]
    connect: Option<String>,
    /// Where the server that is started listens. May be repeated; the first is called.
    #[arg(long, value_name = "ADDR")]
    listen: Vec<String>,
    /// The two cores, or with --connect the client's alone [default: the first two allowed].
    #[arg(long, value_name = "CLIENT,SERVER", value_delimiter = ',')]
    cores: Vec<usize>,
    #[command(flatten)]
    pub host: host::Options,
}

pub struct Session {
    pub host: Host,
    /// Where the server is, for further connections.
    pub address: String,
    pub connection: Connection,
    pub progress: Progress,
    pub setting: Setting,
}

/// The part of a report that says what was measured, and over what.
#[derive(Clone, Serialize)]
pub struct Setting {
    pub test: &'static str,
    pub transport: Transport,
    /// Why it is that transport.
    pub reason: String,
    pub path: String,
    pub encrypted: bool,
    pub runtime: Runtime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workers: Option<usize>,
}

impl Options {
    /// A server of our own, over shared memory.
    pub fn local(runtime: Runtime) -> Self {
        Self { host: host::Options { runtime, ..Default::default() }, ..Default::default() }
    }

    /// Connects, and runs `work` on the thread that drives the client's engine.
    pub fn run<T, F>(&self, test: &'static str, work: impl FnOnce(Session) -> F + Send) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
        T: Send + 'static,
    {
        let placement = self.placement()?;
        let mut builder = self.host.configure(Node::builder())?;
        // They are for a server that shares these settings.
        builder.take_addresses();
        builder = self.host.place(builder, &[placement.client]);
        let server;
        let address = match &self.connect {
            Some(address) => address::restrict(address, self.transport)?,
            None => {
                server = ServerProcess::start(&self.host, placement.server, &self.addresses()?)?;
                if let Some(key) = &server.throw_away_key {
                    builder = host::with_only_key(builder, key.clone());
                }
                server.address.clone()
            }
        };
        progress::show_while(test, |progress| {
            self.host.run(builder, &[placement.client], async |host| {
                let connection = host.node.connect(&address).await?;
                let setting = Setting {
                    test,
                    transport: Transport::of(&connection)?,
                    reason: connection.reason(),
                    path: connection.path(),
                    encrypted: connection.is_encrypted(),
                    runtime: host.runtime,
                    workers: self.host.workers,
                };
                let session =
                    Session { host: host.clone(), address, connection, progress, setting };
                host.spawn(work(session)).await?
            })
        })
    }

    fn placement(&self) -> Result<Placement> {
        cores::ensure_allowed(&self.cores)?;
        match self.cores[..] {
            [] => Placement::automatic(),
            [client, server] => Ok(Placement { client, server }),
            [client] if self.connect.is_some() => Ok(Placement { client, server: client }),
            _ => bail!("--cores takes the client's core and the server's, such as --cores 0,1"),
        }
    }

    fn addresses(&self) -> Result<Vec<String>> {
        if self.listen.is_empty() {
            return Ok(vec![address::private(self.transport)?]);
        }
        self.listen.iter().map(|address| address::restrict(address, self.transport)).collect()
    }
}
