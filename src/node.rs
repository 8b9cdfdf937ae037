//! A process's place in the cluster.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use verbline_core::{
    Connection, Error, ErrorKind, Service, Stats, Task,
    transport::{Address, Target},
};

use crate::{
    Builder,
    address::{RDMA, Resolved, SHM, on},
};

/// Serves calls and makes connections. Clones are handles to the same node.
///
/// A node runs until [`shutdown`](Self::shutdown), or until its handles and connections are all
/// dropped.
///
/// | Address | Transport |
/// |---|---|
/// | `host:port` | Shared memory if the peer is on this host, and RDMA otherwise |
/// | `shm://name` | Shared memory |
/// | `rdma://host:port` | RDMA, where `host` is an IP address of the adapter |
#[derive(Clone, Debug)]
pub struct Node {
    core: verbline_core::Node,
    trusted_network: bool,
    addresses: Arc<Mutex<Vec<String>>>,
}

impl Node {
    /// Starts a node with the default settings on the current tokio runtime. It listens on nothing.
    pub async fn start() -> Result<Self, Error> {
        Self::builder().start().await
    }

    /// Begins to configure a node.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(core: verbline_core::Node, trusted_network: bool) -> Self {
        Self { core, trusted_network, addresses: Arc::default() }
    }

    /// Answers calls to the methods of `service`. A node can serve any number of services.
    pub fn serve(&self, service: impl Service) -> Result<(), Error> {
        self.core.serve(service)
    }

    /// Connects to the node that listens at `address`.
    pub async fn connect(&self, address: impl AsRef<str>) -> Result<Connection, Error> {
        let address = address.as_ref();
        let resolved = Resolved::new(address, &self.core).await;
        let resolved =
            resolved.map_err(|error| error.context(format!("cannot connect to {address}")))?;
        self.core.connect(address, resolved.route()).await
    }

    /// Accepts peers at `address`, and returns it with any port 0 filled in.
    ///
    /// An address that other hosts can reach needs a [`key`](Builder::key) or a
    /// [`trusted_network`](Builder::trusted_network). To answer the very first call, [`serve`](Self::serve)
    /// before listening.
    pub async fn listen(&self, address: impl AsRef<str>) -> Result<String, Error> {
        let address = address.as_ref();
        let bound = self.bind(address).await;
        let bound = bound.map_err(|error| error.context(format!("cannot listen on {address}")))?;
        self.listening().push(bound.clone());
        Ok(bound)
    }

    /// The addresses that the node listens on, in the order that they were given.
    pub fn addresses(&self) -> Vec<String> {
        self.listening().clone()
    }

    /// Runs `future` on one of the node's engines, taking them in turn. A connection that it makes
    /// belongs to the same engine, so its calls cross no thread.
    ///
    /// The future shares its thread with the engine and must not block.
    pub fn spawn<F>(&self, future: F) -> Task<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.core.spawn(future)
    }

    /// Counts the connections and calls that the node holds.
    pub fn stats(&self) -> Stats {
        self.core.stats()
    }

    /// Stops listening, fails the calls in flight and tells the peers, before it returns.
    pub fn shutdown(&self) {
        self.core.shutdown();
    }

    async fn bind(&self, address: &str) -> Result<String, Error> {
        match Resolved::new(address, &self.core).await? {
            Resolved::Forced(addresses) => {
                Ok(self.bind_one(addresses[0].clone()).await?.to_string())
            }
            Resolved::Automatic(sockets) => self.bind_automatic(sockets[0]).await,
        }
    }

    async fn bind_automatic(&self, socket: SocketAddr) -> Result<String, Error> {
        let mut on_rdma = None;
        if !socket.ip().is_loopback() {
            match self.bind_one(on(RDMA, socket)).await {
                Ok(bound) => on_rdma = Some(bound),
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    tracing::warn!(%socket, %error, "no RDMA, so only this host can connect");
                }
                Err(error) => return Err(error),
            }
        }
        let target = on_rdma.as_ref().map_or(Target::Socket(socket), |bound| bound.target.clone());
        let local = self.bind_one(Address { scheme: SHM, target }).await;
        let local = local.map_err(|error| match on_rdma {
            // A listener lasts as long as its node, so the user has to be told of this one.
            Some(bound) => {
                self.listening().push(bound.to_string());
                error.context(format_args!("{bound} now listens, but shared memory does not"))
            }
            None => error,
        });
        Ok(local?.target.to_string())
    }

    async fn bind_one(&self, address: Address) -> Result<Address, Error> {
        // rdma_cm can treat a loopback address as a wildcard, so no RDMA address is exempt.
        if address.scheme != SHM && !self.trusted_network && self.core.settings().key.is_none() {
            let rule = "other hosts could reach it, so it needs a cluster key (make one with \
                        `verbline keygen`) or the statement that the network is trusted";
            return Err(Error::new(ErrorKind::Config, rule));
        }
        self.core.listen(address).await
    }

    fn listening(&self) -> MutexGuard<'_, Vec<String>> {
        self.addresses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
