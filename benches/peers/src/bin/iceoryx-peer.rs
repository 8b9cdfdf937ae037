//! A 32-byte echo over iceoryx2's request-response, with both ends polling.

use anyhow::{Result, ensure};
use clap::Parser;
use iceoryx2::prelude::*;
use verbline_peers::{READY, measure};

type Message = [u64; 4];

#[derive(Parser)]
struct Options {
    /// An empty folder, the same for both ends, for iceoryx2's files.
    #[arg(long)]
    folder: String,
    #[command(subcommand)]
    role: Role,
}

#[derive(clap::Subcommand)]
enum Role {
    /// Answers until it is ended.
    Server,
    /// Calls the server and prints the figures.
    Client {
        #[arg(long)]
        seconds: f64,
    },
}

fn main() -> Result<()> {
    let Options { folder, role } = Options::parse();
    set_log_level(LogLevel::Error);
    let mut config = Config::default();
    config.global.set_root_path(&Path::new(folder.as_bytes())?);
    let node = NodeBuilder::new()
        .config(&config)
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create::<ipc::Service>()?;
    let service = node
        .service_builder(&"echo".try_into()?)
        .request_response::<Message, Message>()
        .max_clients(1)
        .max_servers(1)
        .open_or_create()?;

    match role {
        Role::Server => {
            let server = service.server_builder().create()?;
            println!("{READY}");
            loop {
                let request = poll(|| server.receive())?;
                request.send_copy(*request.payload())?;
            }
        }
        Role::Client { seconds } => {
            let client = service.client_builder().create()?;
            measure(seconds, |number| {
                let pending = client.send_copy([number; 4])?;
                let reply = poll(|| pending.receive())?;
                ensure!(*reply.payload() == [number; 4], "a reply differs from its request");
                Ok(())
            })
        }
    }
}

fn poll<T, E>(mut receive: impl FnMut() -> Result<Option<T>, E>) -> Result<T, E> {
    loop {
        if let Some(message) = receive()? {
            return Ok(message);
        }
    }
}
