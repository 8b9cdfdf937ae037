//! An echo over tarpc and bincode: one connection, and a single-threaded runtime at each end.

use std::{net::Ipv4Addr, path::PathBuf};

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::{Args, Parser};
use futures::{StreamExt, future::try_join_all};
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
use verbline_peers::{READY, print_figures, repeat};

#[derive(Parser)]
enum Role {
    /// Answers one client.
    Server(Address),
    /// Calls the server and prints the figures.
    Client {
        #[command(flatten)]
        address: Address,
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

#[derive(Args)]
struct Load {
    #[arg(long)]
    size: usize,
    #[arg(long)]
    in_flight: usize,
    #[arg(long)]
    seconds: f64,
}

#[tarpc::service]
trait Echo {
    async fn echo(payload: Bytes) -> Bytes;
}

#[derive(Clone)]
struct Responder;

impl Echo for Responder {
    async fn echo(self, _: Context, payload: Bytes) -> Bytes {
        payload
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // Waking the future of `block_on` can cost a system call, and waking a task does not.
    tokio::spawn(run(Role::parse())).await?
}

async fn run(role: Role) -> Result<()> {
    match role {
        Role::Server(Address { port: Some(port), .. }) => {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
            println!("{READY}");
            serve(without_delay(listener.accept().await?.0)?).await
        }
        Role::Server(Address { socket, .. }) => {
            let listener = UnixListener::bind(socket.expect("clap requires one address"))?;
            println!("{READY}");
            serve(listener.accept().await?.0).await
        }
        Role::Client { address: Address { port: Some(port), .. }, load } => {
            call(without_delay(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?)?, load).await
        }
        Role::Client { address: Address { socket, .. }, load } => {
            call(UnixStream::connect(socket.expect("clap requires one address")).await?, load).await
        }
    }
}

fn without_delay(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn serve(stream: impl AsyncRead + AsyncWrite + 'static) -> Result<()> {
    let channel = BaseChannel::with_defaults(Transport::from((stream, Bincode::default())));
    channel.execute(Responder.serve()).for_each(async |reply| drop(tokio::spawn(reply))).await;
    Ok(())
}

async fn call(stream: impl AsyncRead + AsyncWrite + Send + 'static, load: Load) -> Result<()> {
    let mut config = tarpc::client::Config::default();
    config.pending_request_buffer = config.pending_request_buffer.max(load.in_flight);
    let client = EchoClient::new(config, Transport::from((stream, Bincode::default()))).spawn();
    let payload = Bytes::from(vec![7; load.size]);
    let callers = (0..load.in_flight).map(|_| {
        let (client, payload) = (client.clone(), payload.clone());
        tokio::spawn(async move { repeat(load.seconds, |_| echo(&client, &payload)).await })
    });
    print_figures(&try_join_all(callers).await?.into_iter().collect::<Result<Vec<_>>>()?);
    Ok(())
}

async fn echo(client: &EchoClient, payload: &Bytes) -> Result<()> {
    let reply = client.echo(context::current(), payload.clone()).await?;
    ensure!(reply.len() == payload.len(), "a reply differs from its request");
    Ok(())
}
