//! A key-value store whose gets are one-sided reads, and never return a torn value.
//!
//!     cargo run --release --example kv_store                       # over shared memory
//!     cargo run --release --example kv_store tcp://127.0.0.1:0     # or any other address
//!
//! Puts are calls. The server copies each entry into a hash table that clients may read, so a get
//! costs it nothing. Start with `slot.rs`, then `server.rs` and `client.rs`.

mod client;
mod proof;
mod server;
pub mod slot;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use verbline::{ClusterKey, Node};

use self::server::{StoreServer, Table};

/// Runs a key-value store, and checks every get while writers change the same keys.
#[derive(Parser)]
pub struct Options {
    /// Where the server listens and the client connects.
    #[arg(default_value_t = format!("shm://kv-store-{}", std::process::id()))]
    address: String,
    /// Run just one end. Between hosts, give both the same VERBLINE_KEY_FILE.
    #[arg(long)]
    only: Option<End>,
    /// How many puts each writer makes.
    #[arg(long, default_value_t = 2_000)]
    puts: u64,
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

/// Fails if any get returns a value that is torn, stale or another key's.
pub async fn run(Options { mut address, only, puts }: Options) -> Result<()> {
    let builder = match only {
        Some(_) => Node::builder(),
        None => Node::builder().key(ClusterKey::generate()?),
    };

    let server;
    if only != Some(End::Client) {
        server = builder.clone().start().await?;
        server.serve(StoreServer::new(Table::new()?))?;
        address = server.listen(address).await?;
        println!("listening on {address}");
    }
    if only == Some(End::Server) {
        return std::future::pending().await;
    }

    let connection = builder.start().await?.connect(address).await?;
    let counts = proof::race(&connection, puts).await?;
    println!("{} gets over {}, and every one was right", counts.gets, connection.transport());
    println!("{} reads found another key, and went on to the next slot", counts.collisions);
    println!("{} reads were torn by a put, and were retried", counts.retries);
    println!("{} gets fell back to a call", counts.calls);
    Ok(())
}
