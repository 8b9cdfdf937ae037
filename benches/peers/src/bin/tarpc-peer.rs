//! An echo of bytes or of nested structs, over tarpc and bincode on one connection.

#[path = "../../../../cli/src/orders.rs"]
mod orders;

use std::{mem, net::Ipv4Addr, path::PathBuf, sync::Mutex};

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::{Args, Parser, Subcommand};
use futures::StreamExt;
use tarpc::{
    context::{self, Context},
    serde_transport::Transport,
    server::{BaseChannel, Channel},
    tokio_serde::formats::Bincode,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
};
use verbline_peers::{Load, READY, measure_tasks, repeat, run_on_tokio};

use crate::orders::Batch;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    address: Address,
    /// Uses a multi-threaded runtime with this many workers.
    #[arg(long)]
    workers: Option<usize>,
    /// Sends back only this many bytes of each request.
    #[arg(long)]
    reply_size: Option<usize>,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    /// Answers one client.
    Server,
    /// Calls the server and prints the figures.
    Client {
        /// Sends nested structs, not bytes.
        #[arg(long)]
        orders: bool,
        #[command(flatten)]
        load: Load,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Address {
    /// A TCP port on loopback.
    #[arg(long)]
    port: Option<u16>,
    /// A Unix socket.
    #[arg(long)]
    socket: Option<PathBuf>,
}

#[tarpc::service]
trait Echo {
    async fn echo(payload: Bytes) -> Bytes;
    async fn echo_orders(batch: Batch) -> Batch;
}

#[derive(Clone)]
struct Responder {
    reply_size: Option<usize>,
}

impl Echo for Responder {
    async fn echo(self, _: Context, mut payload: Bytes) -> Bytes {
        payload.truncate(self.reply_size.unwrap_or(payload.len()));
        payload
    }

    async fn echo_orders(self, _: Context, batch: Batch) -> Batch {
        batch
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    run_on_tokio(options.workers, connect(options))
}

async fn connect(options: Options) -> Result<()> {
    let is_server = matches!(options.role, Role::Server);
    if let Some(port) = options.address.port {
        let address = (Ipv4Addr::LOCALHOST, port);
        let stream = if is_server {
            let listener = TcpListener::bind(address).await?;
            println!("{READY}");
            listener.accept().await?.0
        } else {
            TcpStream::connect(address).await?
        };
        stream.set_nodelay(true)?;
        return run(stream, options).await;
    }
    let path = options.address.socket.as_ref().expect("clap requires one address");
    let stream = if is_server {
        let listener = UnixListener::bind(path)?;
        println!("{READY}");
        listener.accept().await?.0
    } else {
        UnixStream::connect(path).await?
    };
    run(stream, options).await
}

async fn run(stream: impl AsyncRead + AsyncWrite + Send + 'static, options: Options) -> Result<()> {
    let Options { reply_size, role, .. } = options;
    let Role::Client { orders, load } = role else {
        let channel = BaseChannel::with_defaults(Transport::from((stream, Bincode::default())));
        let replies = channel.execute(Responder { reply_size }.serve());
        replies.for_each(|reply| async { drop(tokio::spawn(reply)) }).await;
        return Ok(());
    };
    let mut config = tarpc::client::Config::default();
    config.pending_request_buffer = config.pending_request_buffer.max(load.in_flight);
    let client = EchoClient::new(config, Transport::from((stream, Bincode::default()))).spawn();
    if orders {
        send_orders(client, load).await
    } else {
        send_bytes(client, load, reply_size).await
    }
}

async fn send_bytes(client: EchoClient, load: Load, reply_size: Option<usize>) -> Result<()> {
    let payload = Bytes::from(vec![7; load.size]);
    let reply_size = reply_size.unwrap_or(load.size);
    let caller = || {
        let (client, payload) = (client.clone(), payload.clone());
        async move { repeat(load.seconds, |_| echo(&client, &payload, reply_size)).await }
    };
    measure_tasks(load, caller).await
}

async fn echo(client: &EchoClient, payload: &Bytes, reply_size: usize) -> Result<()> {
    let reply = client.echo(context::current(), payload.clone()).await?;
    ensure!(reply.len() == reply_size, "a reply has the wrong length");
    Ok(())
}

async fn send_orders(client: EchoClient, load: Load) -> Result<()> {
    let caller = || {
        let (client, held) = (client.clone(), Mutex::new(Batch::of_size(load.size)));
        async move { repeat(load.seconds, |number| echo_orders(&client, &held, number)).await }
    };
    measure_tasks(load, caller).await
}

/// Each reply is the next request, so that no time goes into cloning.
async fn echo_orders(client: &EchoClient, held: &Mutex<Batch>, sequence: u64) -> Result<()> {
    let held = || held.lock().expect("only this task locks it");
    let orders = mem::take(&mut held().orders);
    let count = orders.len();
    let reply = client.echo_orders(context::current(), Batch { sequence, orders }).await?;
    ensure!((reply.sequence, reply.orders.len()) == (sequence, count), "a reply differs");
    *held() = reply;
    Ok(())
}
