//! The settings of a node.

use std::{
    collections::BTreeSet,
    env, mem,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use verbline_core::{
    Class, ClusterKey, Engines, Error, ErrorKind, Idle, Keyring, Settings, transport::Transport,
};
use verbline_ib::Rdma;
use verbline_shm::SharedMemory;
use verbline_tcp::Tcp;

use crate::Node;

/// Configures and starts a [`Node`]. The defaults need no tuning.
///
/// Each setting can also come from a [`file`](Self::file) or the
/// [`environment`](Self::environment).
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until it is started"]
pub struct Builder {
    pub(crate) settings: Settings,
    pub(crate) rdma: verbline_ib::Options,
    pub(crate) listen: Vec<String>,
    pub(crate) trusted_network: bool,
    pub(crate) keys: Vec<(String, ClusterKey)>,
    pub(crate) dial_key: Option<String>,
    /// The settings that a method has ever set.
    pub(crate) by_code: BTreeSet<&'static str>,
    /// Those that a file or a variable set last.
    pub(crate) outside: BTreeSet<&'static str>,
    pub(crate) has_read_variables: bool,
}

impl Builder {
    /// Accepts peers at `address`, as [`Node::listen`] does. May be repeated.
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.set("listen").listen.push(address.into());
        self
    }

    /// Removes and returns the addresses to listen on: for a client that shares a file with its
    /// server, or a server that is to [`listen`](Node::listen) only once it serves.
    pub fn take_addresses(&mut self) -> Vec<String> {
        mem::take(&mut self.listen)
    }

    /// Talks only to peers that prove this key, whichever end dials. Its name is `default`.
    pub fn key(self, key: ClusterKey) -> Self {
        self.named_key("default", key)
    }

    /// Accepts peers that prove this key, whose handlers can then read its name. May be repeated.
    pub fn named_key(mut self, name: &str, key: ClusterKey) -> Self {
        self.set("keys").keys.push((name.into(), key));
        self
    }

    /// Names the key that the node dials with. By default it is the first.
    pub fn dial_key(mut self, name: &str) -> Self {
        self.set("dial_key").dial_key = Some(name.into());
        self
    }

    /// Encrypts TCP even on loopback, and rules out RDMA, which cannot be encrypted. It needs a key.
    pub fn require_encryption(mut self, required: bool) -> Self {
        self.set("require_encryption").settings.require_encryption = required;
        self
    }

    /// Whether a plain `host:port` may end up on TCP. By default it may.
    pub fn tcp_fallback(mut self, allowed: bool) -> Self {
        self.set("tcp_fallback").settings.tcp_fallback = allowed;
        self
    }

    /// Names this RDMA address to clients, in place of those that the node finds itself. Port 0
    /// stands for the RDMA listener's. May be repeated.
    pub fn advertise(mut self, address: SocketAddr) -> Self {
        self.set("advertise").settings.advertise.push(address);
        self
    }

    /// Declares a traffic class, for [`Node::connect_in`] and for clients to connect in. It
    /// replaces any class of the same name.
    pub fn class(mut self, class: Class) -> Self {
        self.set("classes").settings.classes.retain(|known| known.name() != class.name());
        self.settings.classes.push(class);
        self
    }

    /// States that everybody who can reach this node may call it, so that it may listen beyond
    /// loopback without a [`key`](Self::key).
    pub fn trusted_network(mut self, trusted: bool) -> Self {
        self.set("trusted_network").trusted_network = trusted;
        self
    }

    /// Offers a local address, and so a port of an adapter, for RDMA connections to start from. May
    /// be repeated. By default the routing table chooses.
    pub fn source(mut self, address: IpAddr) -> Self {
        self.set("source").rdma.sources.push(address);
        self
    }

    /// Runs one engine on each of these cores, on a pinned thread of its own, instead of on the
    /// caller's tokio runtime. Connections are spread over the engines.
    ///
    /// Calls are fastest when made on those threads, through [`Node::spawn`].
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.set("engines").settings.engines = Engines::Pinned(cores.into_iter().collect());
        self
    }

    /// Runs this many engines as tasks of the caller's tokio runtime. The default is one.
    ///
    /// The handlers of one engine run one at a time between awaits, so a server whose handlers
    /// compute wants one engine for each worker thread.
    pub fn engines(mut self, tasks: usize) -> Self {
        self.set("engines").settings.engines = Engines::Tokio(tasks);
        self
    }

    /// What an engine does without work. By default it spins for 250 us and then sleeps.
    pub fn idle(mut self, idle: Idle) -> Self {
        self.set("idle").settings.idle = idle;
        self
    }

    /// How long a call may take, unless its connection or the call says otherwise. The default is
    /// 10 s.
    pub fn call_timeout(mut self, timeout: Duration) -> Self {
        self.set("call_timeout").settings.call_timeout = timeout;
        self
    }

    /// How long a connection may take to be made and admitted, at either end. The default is 5 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.set("connect_timeout").settings.connect_timeout = timeout;
        self
    }

    /// How long a peer may be silent before it counts as lost. The default is 3 s, and the least
    /// 1 s. A peer that is only busy in a handler is not silent.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.set("peer_timeout").settings.peer_timeout = timeout;
        self
    }

    /// The most bytes that the arguments or the result of a call may encode to. The smaller of the
    /// two ends' limits applies. The default is 256 MiB, and the most 3 GiB.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.set("max_message_size").settings.max_message_size = bytes;
        self
    }

    /// How many calls of one connection this node serves at once. Further calls wait at the
    /// client. The default is 16,384.
    pub fn max_concurrent_calls(mut self, calls: usize) -> Self {
        self.set("max_concurrent_calls").settings.max_concurrent_calls = calls;
        self
    }

    /// How many handlers may be waiting at once, over all connections. Further calls fail as
    /// [`Overloaded`](crate::ErrorKind::Overloaded) without running. The default is 65,536.
    pub fn max_running_calls(mut self, calls: usize) -> Self {
        self.set("max_running_calls").settings.max_running_calls = calls;
        self
    }

    /// How many peers may be connecting and not yet admitted. As many again may be resuming a
    /// session. Further ones are turned away, and try again. The default is 128.
    pub fn max_half_open(mut self, links: usize) -> Self {
        self.set("max_half_open").settings.max_half_open = links;
        self
    }

    /// Starts the node, with the [`environment`](Self::environment) filling in what is not set.
    ///
    /// # Panics
    ///
    /// If the node runs on a tokio runtime that has its I/O or time driver turned off.
    pub async fn start(mut self) -> Result<Node, Error> {
        self = self.inherit(env::vars_os())?;
        let rdma = Rdma::new(self.rdma.clone())?;
        self.start_with_rdma(rdma).await
    }

    /// Starts the node over another implementation of verbs, such as the adapter model.
    #[doc(hidden)]
    pub async fn start_with_rdma(mut self, rdma: impl Transport + 'static) -> Result<Node, Error> {
        self.settings.keys = self.keyring()?;
        let tcp = Tcp::new(verbline_tcp::Options { sources: self.rdma.sources })?;
        let transports: Vec<Box<dyn Transport>> =
            vec![Box::new(SharedMemory::new()?), Box::new(rdma), Box::new(tcp)];
        let node =
            Node::new(verbline_core::Node::start(self.settings, transports)?, self.trusted_network);
        for address in &self.listen {
            node.listen(address).await?;
        }
        Ok(node)
    }

    /// Notes that the code is setting `slot`.
    fn set(&mut self, slot: &'static str) -> &mut Self {
        if self.outside.contains(slot) {
            self.forget(slot);
        }
        self.by_code.insert(slot);
        self
    }

    /// Makes way for another source, since a list comes whole from one.
    pub(crate) fn forget(&mut self, slot: &str) {
        self.outside.remove(slot);
        match slot {
            "listen" => self.listen.clear(),
            "advertise" => self.settings.advertise.clear(),
            "source" => self.rdma.sources.clear(),
            "keys" => self.keys.clear(),
            _ => {}
        }
    }

    /// The keys, with the one that dials first.
    pub(crate) fn keyring(&self) -> Result<Keyring, Error> {
        let dialling = self.keys.iter().find(|(name, _)| Some(name) == self.dial_key.as_ref());
        if self.dial_key.is_some() && dialling.is_none() {
            let names = Vec::from_iter(self.keys.iter().map(|(name, _)| name));
            let rule = format!("dial_key must name one of the node's keys, which are {names:?}");
            return Err(Error::new(ErrorKind::Config, rule));
        }
        let keys = dialling.into_iter().chain(&self.keys);
        Ok(keys.fold(Keyring::default(), |ring, (name, key)| ring.with(name, key.clone())))
    }
}
