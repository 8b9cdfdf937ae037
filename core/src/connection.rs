//! The handle through which calls reach a server.

use std::{fmt, sync::Arc, time::Duration};

use crate::{
    Call, Exchange, Method, Node, Options, Route, TraceContext,
    control::Command,
    engine::{Engine, LinkFacts, PeerKey, Timeout},
};

/// A connection to a server. Clones share it, and it closes when the last one is dropped.
///
/// It carries any number of calls at once. If an RDMA link fails while both ends live, it moves to
/// a new one and no call notices. If the server is lost, the calls in flight fail, and the next
/// call connects again.
#[derive(Clone)]
pub struct Connection {
    /// Held here too, so that a call reaches them through one pointer.
    pub(crate) engine: Arc<Engine>,
    pub(crate) peer: PeerKey,
    pub(crate) timeout: Timeout,
    pub(crate) options: Option<Arc<Options>>,
    shared: Arc<Shared>,
}

struct Shared {
    node: Node,
    engine: Arc<Engine>,
    name: String,
    way: Way,
}

enum Way {
    Dialled { peer: PeerKey, dial: u64 },
    Routed(Box<dyn Route>),
}

impl Connection {
    pub(crate) fn dialled(node: Node, engine: Arc<Engine>, dial: u64, name: String) -> Self {
        let peer = engine.update(|state| state.add_server(dial));
        Self::new(Shared { node, engine, name, way: Way::Dialled { peer, dial } })
    }

    pub(crate) fn routed(node: Node, engine: Arc<Engine>, name: String, by: impl Route) -> Self {
        Self::new(Shared { node, engine, name, way: Way::Routed(Box::new(by)) })
    }

    fn new(shared: Shared) -> Self {
        let timeout = Timeout::from(shared.node.settings().call_timeout);
        let (peer, timeout) = match shared.way {
            Way::Dialled { peer, .. } => (peer, timeout),
            Way::Routed(_) => (PeerKey::NOBODY, timeout.on_slow_path()),
        };
        let engine = shared.engine.clone();
        Self { engine, peer, timeout, options: None, shared: Arc::new(shared) }
    }

    /// Makes a call. Generated clients do this for you.
    #[inline]
    pub fn call<X: Exchange>(&self, method: &'static Method, exchange: X) -> Call<'_, X> {
        Call::new(self, method, exchange)
    }

    /// A handle to the same connection whose calls have this timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Timeout::from(timeout).on_slow_path(), ..self.clone() }
    }

    /// A handle to the same connection whose calls carry this text too.
    #[must_use]
    pub fn with_metadata(&self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.with_options(|options| options.metadata.insert(key, value))
    }

    /// A handle to the same connection whose calls are part of this trace.
    #[must_use]
    pub fn with_trace(&self, trace: TraceContext) -> Self {
        self.with_options(|options| options.trace = Some(trace))
    }

    /// A connection with this one's name, timeout and metadata, whose calls go to `route`.
    #[must_use]
    pub fn through(&self, route: impl Route) -> Self {
        let Shared { node, engine, name, .. } = &*self.shared;
        let routed = Self::routed(node.clone(), engine.clone(), name.clone(), route);
        Self { timeout: self.timeout.on_slow_path(), options: self.options.clone(), ..routed }
    }

    fn with_options(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut options = self.options();
        change(&mut options);
        let (timeout, options) = (self.timeout.on_slow_path(), Some(Arc::new(options)));
        Self { timeout, options, ..self.clone() }
    }

    /// How long a call through this handle may take.
    pub fn timeout(&self) -> Duration {
        self.timeout.into()
    }

    /// The transport that carries the connection, as in an address: `shm`, `rdma` or `tcp`. It is
    /// `none` for a connection through middleware or to a set of servers.
    pub fn transport(&self) -> &'static str {
        self.link().scheme
    }

    /// Why it has that transport: what became of each faster one.
    pub fn reason(&self) -> String {
        self.link().reason.to_string()
    }

    /// The local resources that carry the connection, in words.
    pub fn path(&self) -> String {
        self.link().path.to_string()
    }

    /// The name of its traffic class.
    pub fn class(&self) -> String {
        self.link().class.to_string()
    }

    /// The service level that the fabric gave its path. Only RDMA has one.
    pub fn service_level(&self) -> Option<u8> {
        self.link().service_level
    }

    /// Whether its calls are encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.link().encrypted
    }

    /// Destroys the link with whatever is in flight, as a fault would, for failure drills.
    ///
    /// On RDMA this kills the queue pair, and the calls go on over a new one. On shared memory and
    /// TCP the calls in flight fail.
    pub fn break_link(&self) {
        if !self.engine.birthplace.is_elsewhere() {
            self.engine.update(|state| state.break_link(self.peer));
        }
    }

    /// The node that the connection belongs to.
    #[doc(hidden)]
    pub fn node(&self) -> &Node {
        &self.shared.node
    }

    pub(crate) fn route(&self) -> Option<&dyn Route> {
        match &self.shared.way {
            Way::Routed(route) => Some(&**route),
            Way::Dialled { .. } => None,
        }
    }

    fn link(&self) -> Arc<LinkFacts> {
        if self.engine.birthplace.is_elsewhere() {
            return Arc::default();
        }
        self.engine.state.lock().link_facts(self.peer)
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.link().path {
            "" => self.shared.name.fmt(f),
            path => write!(f, "{} ({path})", self.shared.name),
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection to {self}")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Way::Dialled { peer, dial } = self.way
            && !self.engine.birthplace.is_elsewhere()
        {
            self.engine.update(|state| state.remove_server(peer));
            self.node.control().post(Command::Forget(dial));
        }
    }
}
