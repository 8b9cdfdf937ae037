//! A process's place in the cluster.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use verbline_core::{Class, Connection, Error, Health, Keyring, Service, Stats, Task};

use crate::{Builder, address::Written, listen::Binder};

/// Serves calls and makes connections. Clones are handles to the same node.
///
/// A node runs until [`shutdown`](Self::shutdown), or until its handles and connections are all
/// dropped.
///
/// | Address | Transport |
/// |---|---|
/// | `host:port` | The first that works of shared memory, RDMA and TCP |
/// | `shm://name` | Shared memory |
/// | `rdma://host:port` | RDMA, where `host` is an IP address of the adapter |
/// | `tcp://host:port` | TCP |
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) core: verbline_core::Node,
    pub(crate) listeners: Arc<crate::byte_stream::Listeners>,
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
        Self { core, listeners: Arc::default(), trusted_network, addresses: Arc::default() }
    }

    /// Answers calls to the methods of `service`. A node can serve any number of services.
    pub fn serve(&self, service: impl Service) -> Result<(), Error> {
        self.core.serve(service)
    }

    /// Connects to the node that listens at `address`.
    pub async fn connect(&self, address: impl AsRef<str>) -> Result<Connection, Error> {
        self.connect_in(Class::DEFAULT, address).await
    }

    /// Connects in a traffic [`Class`] that both nodes have declared.
    pub async fn connect_in(
        &self,
        class: &str,
        address: impl AsRef<str>,
    ) -> Result<Connection, Error> {
        let (address, settings) = (address.as_ref(), self.core.settings());
        let written = Written::parse(address, settings);
        let written =
            written.map_err(|error| error.context(format!("cannot connect to {address}")))?;
        self.core.connect(address, written.destination(settings).in_class(class)).await
    }

    /// Accepts peers at `address`, and returns it with any port 0 filled in.
    ///
    /// An address that other hosts can reach needs a [`key`](Builder::key) or a
    /// [`trusted_network`](Builder::trusted_network). To answer the very first call, [`serve`](Self::serve)
    /// before listening.
    pub async fn listen(&self, address: impl AsRef<str>) -> Result<String, Error> {
        let address = address.as_ref();
        let bound =
            Binder { node: &self.core, trusted_network: self.trusted_network }.bind(address).await;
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

    /// Sets what the node answers to [health checks](Connection::health). It starts as serving.
    pub fn set_health(&self, health: Health) {
        self.core.set_health(health);
    }

    /// Replaces the node's keys, to rotate them. Connections that are already admitted go on.
    pub async fn set_keys(&self, keys: Keyring) -> Result<(), Error> {
        self.core.set_keys(keys).await
    }

    /// Ends the connections of the clients that proved the key of this name, and counts them.
    /// [Remove the key](Self::set_keys) first, or they connect again.
    pub fn expel(&self, key_name: &str) -> usize {
        self.core.expel(key_name)
    }

    /// Shuts down gracefully. New calls and connections are refused as
    /// [`ShuttingDown`](crate::ErrorKind::ShuttingDown), which is safe to retry elsewhere, while
    /// the handlers that are running and the node's own calls finish.
    ///
    /// Whatever is left after `limit` is cut off, which is an error. Do not await this in a handler,
    /// which would wait for itself.
    pub async fn drain(&self, limit: Duration) -> Result<(), Error> {
        self.core.drain(limit).await
    }

    /// Stops listening, fails the calls in flight and tells the peers, before it returns.
    pub fn shutdown(&self) {
        self.core.shutdown();
    }

    fn listening(&self) -> MutexGuard<'_, Vec<String>> {
        crate::lock(&self.addresses)
    }
}
