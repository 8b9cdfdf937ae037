//! The handle through which calls reach one server.

use std::{fmt, sync::Arc, time::Duration};

use crate::{
    Call, Exchange, Method, Node,
    control::Command,
    engine::{Engine, PeerKey, Timeout},
};

/// A connection to one server. Clones share it, and it closes when the last one is dropped.
///
/// It carries any number of calls at once. If its link fails while both ends live, it moves to a
/// new one and no call notices. If the server is lost, the calls in flight fail, and the next call
/// connects again.
#[derive(Clone)]
pub struct Connection {
    /// Held here too, so that a call reaches them through one pointer.
    pub(crate) engine: Arc<Engine>,
    pub(crate) peer: PeerKey,
    pub(crate) timeout: Timeout,
    shared: Arc<Shared>,
}

struct Shared {
    node: Node,
    engine: Arc<Engine>,
    peer: PeerKey,
    dial: u64,
    name: String,
}

impl Connection {
    pub(crate) fn new(node: Node, engine: Arc<Engine>, dial: u64, name: String) -> Self {
        let peer = engine.update(|state| state.add_server(dial));
        let timeout = node.settings().call_timeout.into();
        let shared = Arc::new(Shared { node, engine: engine.clone(), peer, dial, name });
        Self { engine, peer, timeout, shared }
    }

    /// Makes a call. Generated clients do this for you.
    #[inline]
    pub fn call<X: Exchange>(&self, method: &'static Method, exchange: X) -> Call<'_, X> {
        Call::new(self, method, exchange)
    }

    /// A handle to the same connection whose calls have this timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.into(), ..self.clone() }
    }

    /// How long a call through this handle may take.
    pub fn timeout(&self) -> Duration {
        self.timeout.into()
    }

    /// The transport that carries the connection, as in an address: `shm` or `rdma`.
    pub fn transport(&self) -> &'static str {
        self.describe().map_or("none", |(lane, _)| self.shared.node.scheme(lane))
    }

    /// The local resources that carry the connection, in words.
    pub fn path(&self) -> String {
        self.describe().map_or("inherited".into(), |(_, path)| path)
    }

    fn describe(&self) -> Option<(usize, String)> {
        let is_ours = !self.engine.birthplace.is_elsewhere();
        is_ours.then(|| self.engine.state.lock().describe(self.peer))
    }

    /// Destroys the link with whatever is in flight, as a fault would, for failure drills.
    ///
    /// On RDMA this kills the queue pair, and the calls go on over a new one. A shared-memory link
    /// fails only with its peer, so there the calls in flight fail.
    pub fn break_link(&self) {
        if !self.engine.birthplace.is_elsewhere() {
            self.engine.update(|state| state.break_link(self.peer));
        }
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.shared.name, self.path())
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection to {self}")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.engine.birthplace.is_elsewhere() {
            self.engine.update(|state| state.remove_server(self.peer));
            self.node.control().post(Command::Forget(self.dial));
        }
    }
}
