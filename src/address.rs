//! Turns the addresses that users write into the transports to try.

use std::net::SocketAddr;

use verbline_core::{
    Error, ErrorKind, Node,
    transport::{Address, Target},
};

pub(crate) const SHM: &str = "shm";
pub(crate) const RDMA: &str = "rdma";
const FORMS: &str = "an address is host:port, shm://name or rdma://host:port";

/// An address with its host name resolved.
pub(crate) enum Resolved {
    /// The user chose the transport.
    Forced(Vec<Address>),
    /// A plain `host:port`.
    Automatic(Vec<SocketAddr>),
}

pub(crate) fn on(scheme: &'static str, socket: SocketAddr) -> Address {
    Address { scheme, target: Target::Socket(socket) }
}

impl Resolved {
    pub(crate) async fn new(text: &str, node: &Node) -> Result<Self, Error> {
        let Some((scheme, rest)) = text.trim().split_once("://") else {
            return Ok(Self::Automatic(look_up(text.trim(), node).await?));
        };
        match &*scheme.to_ascii_lowercase() {
            SHM if rest.is_empty() => Err(invalid("shm:// needs a name after it")),
            SHM => {
                let target =
                    rest.parse().map_or_else(|_| Target::Name(rest.into()), Target::Socket);
                Ok(Self::Forced(vec![Address { scheme: SHM, target }]))
            }
            RDMA => {
                let sockets = look_up(rest, node).await?;
                Ok(Self::Forced(sockets.into_iter().map(|socket| on(RDMA, socket)).collect()))
            }
            _ => Err(invalid(FORMS)),
        }
    }

    /// The addresses to dial, fastest first. Loopback never leaves shared memory.
    pub(crate) fn route(self) -> Vec<Address> {
        match self {
            Self::Forced(addresses) => addresses,
            Self::Automatic(sockets) => {
                let remote = sockets.iter().filter(|socket| !socket.ip().is_loopback());
                let shm = sockets.iter().map(|&socket| on(SHM, socket));
                shm.chain(remote.map(|&socket| on(RDMA, socket))).collect()
            }
        }
    }
}

/// Returns at least one address.
async fn look_up(host_and_port: &str, node: &Node) -> Result<Vec<SocketAddr>, Error> {
    if let Ok(socket) = host_and_port.parse() {
        return Ok(vec![socket]);
    }
    let name = host_and_port.to_owned();
    // A driver always has a tokio runtime around it, and the caller may not.
    let found =
        node.spawn(async { tokio::net::lookup_host(name).await.map(Vec::from_iter) }).await?;
    match found {
        Ok(sockets) if !sockets.is_empty() => Ok(sockets),
        Err(cause) if cause.kind() == std::io::ErrorKind::InvalidInput => Err(invalid(FORMS)),
        Err(cause) => Err(Error::new(ErrorKind::Unreachable, cause.to_string())),
        Ok(_) => Err(Error::new(ErrorKind::Unreachable, "the host name has no address")),
    }
}

fn invalid(rule: &str) -> Error {
    Error::new(ErrorKind::Config, rule)
}
