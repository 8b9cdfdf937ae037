//! A client reads a file out of a server's memory, block by block, and verifies its hash.
//!
//!     cargo run --release --example block_server                   # itself, over shared memory
//!     cargo run --release --example block_server -- --file disk.img tcp://127.0.0.1:0
//!
//! The server holds 2 MiB of the file at a time, however large it is. Over RDMA a block goes from
//! the disk to those buffers and from there to the client with no copy by either processor.

mod client;
mod server;

use std::{env, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use verbline::{ClusterKey, Node};

use self::server::{BlocksClient, BlocksServer, Disk};

/// Serves a file in blocks, reads it with one-sided reads, and compares the two SHA-256 hashes.
#[derive(Parser)]
pub struct Options {
    /// Where the server listens and the client connects.
    #[arg(default_value_t = format!("shm://block-server-{}", std::process::id()))]
    address: String,
    /// Run just one end. Between hosts, give both the same VERBLINE_KEY_FILE.
    #[arg(long)]
    only: Option<End>,
    /// The file to serve [default: this program].
    #[arg(long)]
    file: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum End {
    Server,
    Client,
}

#[tokio::main]
async fn main() -> Result<()> {
    run(Options::parse()).await
}

/// Fails unless what the client has read has the hash of the server's file.
pub async fn run(Options { mut address, only, file }: Options) -> Result<()> {
    let builder = match only {
        Some(_) => Node::builder(),
        None => Node::builder().key(ClusterKey::generate()?),
    };

    let server;
    if only != Some(End::Client) {
        let path = file.map_or_else(env::current_exe, Ok)?;
        let disk = Disk::open(&path).with_context(|| format!("cannot serve {}", path.display()))?;
        let manner = if disk.is_direct { "with O_DIRECT" } else { "through the page cache" };
        server = builder.clone().start().await?;
        server.serve(BlocksServer::new(disk))?;
        address = server.listen(address).await?;
        println!("listening on {address}, and reading {} {manner}", path.display());
    }
    if only == Some(End::Server) {
        return std::future::pending().await;
    }

    let connection = builder.start().await?.connect(address).await?;
    let file = BlocksClient::new(connection.clone()).describe().await?;
    let sha256 = client::hash_file(&connection, file.len).await?;
    ensure!(sha256 == file.sha256, "read a file with SHA-256 {sha256}, and not {}", file.sha256);
    println!("read {} bytes over {}", file.len, connection.transport());
    println!("both ends have SHA-256 {sha256}");
    Ok(())
}
