//! Where a transport listens or dials.

use std::{fmt, net::SocketAddr};

/// The part of an address that a transport interprets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// A name in the transport's own namespace.
    Name(String),
    /// An IP address and a port.
    Socket(SocketAddr),
}

/// A target on one transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The [`scheme`](super::Transport::scheme) of the transport.
    pub scheme: &'static str,
    /// The place within that transport.
    pub target: Target,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Socket(socket) => socket.fmt(f),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.target)
    }
}
