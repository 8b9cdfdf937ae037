//! Serves and calls a tonic service over verbline. `glue.rs` is the part to copy.

mod checks;
mod glue;
#[expect(dead_code, reason = "the peers use the rest")]
#[path = "../../../benches/peers/src/lib.rs"]
mod peers;
mod service;

use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use verbline::{Builder, ClusterKey, Node};

use crate::service::{Mirror, MirrorClient};

/// Only a failing check waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Parser)]
struct Options {
    /// Such as 127.0.0.1:7400, shm://name or rdma://host:port.
    address: String,
    /// From `verbline keygen`, for a server or client beyond loopback.
    #[arg(long)]
    key_file: Option<PathBuf>,
    /// The local address that the client starts from.
    #[arg(long)]
    source: Option<IpAddr>,
    /// Without one, it runs both ends and checks their calls.
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    /// Answers until it is ended.
    Server,
    /// Times a unary echo, and prints the figures as JSON.
    Client(peers::Load),
}

fn main() -> Result<()> {
    let Options { address, key_file, source, role } = Options::parse();
    let key = match (key_file, &role) {
        (Some(file), _) => Some(ClusterKey::load(file)?),
        (None, None) => Some(ClusterKey::generate()?),
        (None, Some(_)) => None,
    };
    let server = key.into_iter().fold(Node::builder(), Builder::key);
    let client = source.into_iter().fold(server.clone(), Builder::source);
    peers::run_on_tokio(None, async move {
        match role {
            Some(Role::Server) => serve(server, &address).await,
            Some(Role::Client(load)) => time(client, &address, load).await,
            None => check(server, client, &address).await,
        }
    })
}

async fn serve(server: Builder, address: &str) -> Result<()> {
    let server = server.start().await?;
    let listener = server.accept_streams(glue::NAME)?;
    server.listen(address).await?;
    println!("{}", peers::READY);
    glue::serve(Arc::default(), listener).await
}

async fn time(client: Builder, address: &str, load: peers::Load) -> Result<()> {
    let channel = glue::channel(client.start().await?.connect(address).await?).await?;
    let (client, message) = (MirrorClient::new(channel), checks::message(0, load.size));
    let caller = || {
        let (client, message) = (client.clone(), message.clone());
        peers::repeat(load.seconds, move |_| checks::echo(client.clone(), message.clone()))
    };
    peers::measure_tasks(load, caller).await
}

async fn check(server: Builder, client: Builder, address: &str) -> Result<()> {
    let (server, mirror) = (server.start().await?, Arc::<Mirror>::default());
    let serving = tokio::spawn(glue::serve(mirror.clone(), server.accept_streams(glue::NAME)?));
    let connection = client.start().await?.connect(server.listen(address).await?).await?;
    let client = MirrorClient::new(glue::channel(connection.clone()).await?);
    let checks = tokio::time::timeout(PATIENCE, checks::run(client, &mirror));
    checks.await.context("a check never ended")??;
    println!("gRPC works over {}", connection.transport());
    server.shutdown();
    serving.await?
}
