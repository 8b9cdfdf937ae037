//! A unary echo over tonic and TCP, written as tonic's generator would, which saves needing protoc.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::{Parser, Subcommand};
use tonic::{
    Request, Response, client, server,
    transport::{Channel, Endpoint, Server, server::TcpIncoming},
};
use tonic_prost::ProstCodec;
use tower::service_fn;
use verbline_peers::{Load, READY, measure_tasks, repeat, run_on_tokio};

/// So that HTTP/2 neither splits nor holds back a large message.
const FRAME: u32 = 1 << 20;
const WINDOW: u32 = 32 << 20;

#[derive(Parser)]
struct Options {
    #[arg(long)]
    port: u16,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    /// Answers until it is ended.
    Server,
    /// Calls the server and prints the figures.
    Client(Load),
}

#[derive(Clone, prost::Message)]
struct Message {
    #[prost(bytes = "bytes", tag = "1")]
    payload: Bytes,
}

type Codec = ProstCodec<Message, Message>;

fn main() -> Result<()> {
    let Options { port, role } = Options::parse();
    let address = (Ipv4Addr::LOCALHOST, port).into();
    match role {
        Role::Server => run_on_tokio(None, serve(address)),
        Role::Client(load) => run_on_tokio(None, call(address, load)),
    }
}

async fn serve(address: SocketAddr) -> Result<()> {
    let service = service_fn(|request| async {
        let echo = |request: Request<Message>| async { Ok(Response::new(request.into_inner())) };
        let mut grpc = server::Grpc::new(Codec::default());
        Ok::<_, Infallible>(grpc.unary(service_fn(echo), request).await)
    });
    let incoming = TcpIncoming::bind(address)?.with_nodelay(Some(true));
    println!("{READY}");
    let server = Server::builder()
        .max_frame_size(FRAME)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW);
    Ok(server.serve_with_incoming(service, incoming).await?)
}

async fn call(address: SocketAddr, load: Load) -> Result<()> {
    let channel = Endpoint::from_shared(format!("http://{address}"))?.connect().await?;
    let message = Message { payload: vec![7; load.size].into() };
    let caller = || {
        let (channel, message) = (channel.clone(), message.clone());
        async move { repeat(load.seconds, |_| echo(channel.clone(), &message)).await }
    };
    measure_tasks(load, caller).await
}

async fn echo(channel: Channel, message: &Message) -> Result<()> {
    let mut grpc = client::Grpc::new(channel);
    grpc.ready().await?;
    let path = "/peers.Echo/Echo".try_into()?;
    let reply = grpc.unary(Request::new(message.clone()), path, Codec::default()).await?;
    ensure!(reply.get_ref().payload.len() == message.payload.len(), "a reply has the wrong length");
    Ok(())
}
