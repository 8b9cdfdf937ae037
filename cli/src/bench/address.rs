//! Reconciles `--transport` with the addresses that the user gave.

use std::{fmt, net::ToSocketAddrs, process};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use verbline::Connection;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Shared memory.
    Shm,
    /// InfiniBand or RoCE.
    Rdma,
    /// TCP, on loopback unless an address is given.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Transport {
    /// The one that really carries `connection`.
    pub fn of(connection: &Connection) -> Result<Self> {
        Self::from_str(connection.transport(), false).map_err(anyhow::Error::msg)
    }

    /// The bytes of its largest packet, in round figures.
    pub fn fragment(self) -> usize {
        match self {
            Self::Shm => 32 << 10,
            Self::Rdma => 8 << 10,
            Self::Tcp => 64 << 10,
        }
    }
}

/// `address`, in a form that allows only `transport` if one is given.
pub fn restrict(address: &str, transport: Option<Transport>) -> Result<String> {
    let Some(transport) = transport else { return Ok(address.into()) };
    if let Some((scheme, _)) = address.trim().split_once("://") {
        ensure!(
            Transport::from_str(scheme, true) == Ok(transport),
            "--transport {transport} contradicts the address {address}; leave out one of the two"
        );
        return Ok(address.into());
    }
    // After shm:// a host name would be taken literally, and miss a server on its IP address.
    let mut sockets = address.trim().to_socket_addrs().with_context(|| {
        format!("cannot resolve {address}; an address is host:port or shm://name")
    })?;
    let socket = sockets.next().with_context(|| format!("{address} has no IP address"))?;
    Ok(format!("{transport}://{socket}"))
}

/// Where a server of our own listens if the user does not say.
pub fn private(transport: Option<Transport>) -> Result<String> {
    ensure!(
        transport != Some(Transport::Rdma),
        "--transport rdma needs an address: pass --listen IP:PORT with an IP address of a local \
         RDMA adapter, or --connect IP:PORT of a running `verbline serve`"
    );
    if transport == Some(Transport::Tcp) {
        return Ok("tcp://127.0.0.1:0".into());
    }
    Ok(format!("shm://verbline-bench-{}-{:x}", process::id(), fastrand::u32(..)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transport_forces_a_plain_address_and_must_agree_with_a_scheme() {
        let rdma = Some(Transport::Rdma);
        assert_eq!(restrict("127.0.0.1:7", None).unwrap(), "127.0.0.1:7");
        assert_eq!(restrict("[::1]:7", rdma).unwrap(), "rdma://[::1]:7");
        assert_eq!(restrict("RDMA://127.0.0.1:7", rdma).unwrap(), "RDMA://127.0.0.1:7");
        assert!(restrict("shm://name", rdma).is_err());
    }
}
