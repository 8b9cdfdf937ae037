//! Binds an address on one transport, or on every one that can serve it.

use std::net::SocketAddr;

use verbline_core::{
    Error, ErrorKind, Node,
    transport::{Address, Target},
};

use crate::address::{RDMA, SHM, TCP, Written, on};

/// How often a port that TCP has picked may turn out to be taken on another transport.
const PORT_TRIES: usize = 8;

pub(crate) struct Binder<'a> {
    pub(crate) node: &'a Node,
    pub(crate) trusted_network: bool,
}

impl Binder<'_> {
    /// Returns the address with any port 0 filled in.
    pub(crate) async fn bind(&self, address: &str) -> Result<String, Error> {
        let address = match Written::parse(address, self.node.settings())? {
            Written::Shm(target) => Address { scheme: SHM, target },
            Written::Host(Some(scheme), host) => on(scheme, host.socket(self.node).await?),
            Written::Host(None, host) => {
                let socket = host.socket(self.node).await?;
                return self.bind_all(socket).await.map(|target| target.to_string());
            }
        };
        Ok(self.bind_one(address).await?.to_string())
    }

    /// Listens on all the transports or on none.
    async fn bind_all(&self, socket: SocketAddr) -> Result<Target, Error> {
        let mut tries = if socket.port() == 0 { PORT_TRIES } else { 1 };
        loop {
            let mut bound = vec![self.bind_one(on(TCP, socket)).await?];
            let Err(error) = self.bind_beside(socket, &mut bound).await else {
                return Ok(bound.swap_remove(0).target);
            };
            for address in bound {
                self.node.unlisten(address).await;
            }
            tries -= 1;
            if tries == 0 || error.kind() != ErrorKind::Resources {
                return Err(error);
            }
        }
    }

    /// Adds the other transports at the port that TCP has.
    async fn bind_beside(&self, socket: SocketAddr, bound: &mut Vec<Address>) -> Result<(), Error> {
        let target = bound[0].target.clone();
        if !socket.ip().is_loopback() && !self.node.settings().require_encryption {
            match self.bind_one(Address { scheme: RDMA, target: target.clone() }).await {
                Ok(address) => bound.push(address),
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    tracing::info!(%target, reason = %error, "no RDMA, so other hosts will use TCP");
                }
                Err(error) => return Err(error),
            }
        }
        self.bind_one(Address { scheme: SHM, target }).await.map(drop)
    }

    async fn bind_one(&self, address: Address) -> Result<Address, Error> {
        let stays_on_host = match (address.scheme, &address.target) {
            (SHM, _) => true,
            (TCP, Target::Socket(socket)) => socket.ip().to_canonical().is_loopback(),
            // rdma_cm can treat a loopback address as a wildcard.
            _ => false,
        };
        if !stays_on_host && !self.trusted_network && self.node.settings().keys.is_empty() {
            let rule = "other hosts could reach it, so it needs a cluster key (make one with \
                        `verbline keygen`) or the statement that the network is trusted";
            return Err(Error::new(ErrorKind::Config, rule));
        }
        self.node.listen(address).await
    }
}
