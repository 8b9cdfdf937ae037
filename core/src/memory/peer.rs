//! The other end of a connection, in either direction.

use std::{fmt, sync::Arc, time::Duration};

use crate::{
    Connection, Context, Error, MemoryHandle, RemoteMemory,
    engine::{Engine, PeerKey},
};

/// The node at the other end of one connection: who gets a grant, or who made one.
#[derive(Clone)]
pub struct Peer {
    pub(crate) engine: Arc<Engine>,
    pub(crate) key: PeerKey,
    pub(crate) timeout: Duration,
    /// Keeps a connection that this end dialled open.
    _connection: Option<Connection>,
}

impl Connection {
    /// The server, for granting it memory or using its grants. A connection through middleware or
    /// to a set of servers has none, and both then fail.
    pub fn peer(&self) -> Peer {
        let (engine, timeout) = (self.engine.clone(), self.timeout());
        Peer { engine, key: self.peer, timeout, _connection: Some(self.clone()) }
    }
}

impl Context {
    /// The caller, for granting it memory or using its grants. It stays valid after the call.
    pub fn peer(&self) -> Peer {
        let (engine, timeout) = (self.engine.clone(), self.engine.call_timeout);
        Peer { engine, key: self.caller.peer, timeout, _connection: None }
    }
}

impl Peer {
    /// The memory behind a handle that this peer has sent. Each operation checks the grant.
    pub fn open(&self, handle: MemoryHandle) -> RemoteMemory {
        RemoteMemory { peer: self.clone(), handle }
    }

    pub(crate) fn blame(&self, error: Error, doing: &str) -> Error {
        if self.engine.birthplace.is_elsewhere() {
            return error;
        }
        let link = self.engine.state.lock().link_facts(self.key);
        match &*link.address {
            "" => error.context(format_args!("cannot {doing} a peer")),
            address => error.context(format_args!("cannot {doing} {address} ({})", link.path)),
        }
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Peer")
    }
}
