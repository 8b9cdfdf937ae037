//! A bare TCP socket on loopback: the floor for a round trip and for a stream.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
};

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};
use verbline_peers::{READY, measure};

#[derive(Parser)]
struct Options {
    #[arg(long)]
    port: u16,
    /// The bytes of each message.
    #[arg(long)]
    size: usize,
    /// Sends each message back.
    #[arg(long)]
    echo: bool,
    /// Spins instead of blocking.
    #[arg(long)]
    poll: bool,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    /// Receives until its client leaves.
    Server,
    /// Sends, and prints the figures.
    Client {
        #[arg(long)]
        seconds: f64,
    },
}

fn main() -> Result<()> {
    let Options { port, size, echo, poll, role } = Options::parse();
    let address = (Ipv4Addr::LOCALHOST, port);
    let mut stream = match role {
        Role::Server => {
            let listener = TcpListener::bind(address)?;
            println!("{READY}");
            listener.accept()?.0
        }
        Role::Client { .. } => TcpStream::connect(address)?,
    };
    stream.set_nodelay(true)?;
    stream.set_nonblocking(poll)?;

    let mut message = vec![7; size];
    match role {
        Role::Server => loop {
            transfer(size, |done| stream.read(&mut message[done..]))?;
            if echo {
                transfer(size, |done| stream.write(&message[done..]))?;
            }
        },
        Role::Client { seconds } => measure(seconds, |_| {
            transfer(size, |done| stream.write(&message[done..]))?;
            if echo {
                transfer(size, |done| stream.read(&mut message[done..]))?;
            }
            Ok(())
        }),
    }
}

fn transfer(size: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> Result<()> {
    let mut done = 0;
    while done < size {
        match step(done) {
            Ok(0) => bail!("the other end has left"),
            Ok(bytes) => done += bytes,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
