//! Turns the addresses that users write into the transports to try.

use std::{net::SocketAddr, sync::Arc};

use verbline_core::{
    Destination, Error, ErrorKind, Node, Settings,
    transport::{Address, Target},
};

pub(crate) const SHM: &str = "shm";
pub(crate) const RDMA: &str = "rdma";
pub(crate) const TCP: &str = "tcp";
const FORMS: &str = "an address is host:port, shm://name, rdma://host:port or tcp://host:port";

/// An address as a user wrote it.
pub(crate) enum Written {
    Shm(Target),
    /// With the transport, if the user chose one.
    Host(Option<&'static str>, Host),
}

#[derive(Clone)]
pub(crate) enum Host {
    Socket(SocketAddr),
    Name(String, u16),
}

pub(crate) fn on(scheme: &'static str, socket: SocketAddr) -> Address {
    Address { scheme, target: Target::Socket(socket) }
}

impl Written {
    pub(crate) fn parse(text: &str, settings: &Settings) -> Result<Self, Error> {
        let Some((scheme, rest)) = text.trim().split_once("://") else {
            return Ok(Self::Host(None, Host::parse(text.trim())?));
        };
        match &*scheme.to_ascii_lowercase() {
            SHM if rest.is_empty() => Err(invalid("shm:// needs a name after it")),
            SHM => Ok(Self::Shm(
                rest.parse().map_or_else(|_| Target::Name(rest.into()), Target::Socket),
            )),
            RDMA if settings.require_encryption => {
                Err(invalid("RDMA cannot be encrypted, and require_encryption is set"))
            }
            RDMA => Ok(Self::Host(Some(RDMA), Host::parse(rest)?)),
            TCP => Ok(Self::Host(Some(TCP), Host::parse(rest)?)),
            _ => Err(invalid(FORMS)),
        }
    }

    pub(crate) fn destination(self, settings: &Settings) -> Destination {
        let (forced, host) = match self {
            Self::Shm(target) => return vec![Address { scheme: SHM, target }].into(),
            Self::Host(forced, host) => (forced, host),
        };
        // Without the fall back, TCP still serves to ask for the server's RDMA addresses.
        let schemes: &[_] = match (settings.require_encryption, settings.tcp_fallback) {
            (false, _) => &[SHM, RDMA, TCP],
            (true, true) => &[SHM, TCP],
            (true, false) => &[SHM],
        };
        let route = move |sockets: Vec<SocketAddr>| -> Vec<Address> {
            let schemes = forced.as_ref().map_or(schemes, std::slice::from_ref).iter();
            let all =
                schemes.flat_map(|&scheme| sockets.iter().map(move |&socket| (scheme, socket)));
            let is_possible = |&(scheme, socket): &(_, SocketAddr)| {
                forced.is_some() || scheme != RDMA || !socket.ip().is_loopback()
            };
            all.filter(is_possible).map(|(scheme, socket)| on(scheme, socket)).collect()
        };
        let destination = match host {
            Host::Socket(socket) => route(vec![socket]).into(),
            name => Destination::resolved_by(Arc::new(move || {
                let name = name.clone();
                Box::pin(async move { name.look_up().await.map(route) })
            })),
        };
        destination.automatic(forced.is_none())
    }
}

impl Host {
    fn parse(text: &str) -> Result<Self, Error> {
        let name = || {
            let (name, port) = text.rsplit_once(':')?;
            let is_name = !name.is_empty() && !name.contains([':', '[', ']', '/', ' ']);
            Some(Self::Name(name.into(), port.parse().ok().filter(|_| is_name)?))
        };
        text.parse().ok().map(Self::Socket).or_else(name).ok_or_else(|| invalid(FORMS))
    }

    /// The first of its addresses.
    pub(crate) async fn socket(self, node: &Node) -> Result<SocketAddr, Error> {
        match self {
            Self::Socket(socket) => Ok(socket),
            // A driver always has a tokio runtime around it, and the caller may not.
            name => Ok(node.spawn(name.look_up()).await??[0]),
        }
    }

    /// Returns at least one address.
    pub(crate) async fn look_up(self) -> Result<Vec<SocketAddr>, Error> {
        let (name, port) = match self {
            Self::Socket(socket) => return Ok(vec![socket]),
            Self::Name(name, port) => (name, port),
        };
        let why = match tokio::net::lookup_host((name, port)).await.map(Vec::from_iter) {
            Ok(sockets) if !sockets.is_empty() => return Ok(sockets),
            Ok(_) => "the host name has no address".into(),
            Err(cause) => cause.to_string(),
        };
        Err(Error::new(ErrorKind::Unreachable, why))
    }
}

fn invalid(rule: &str) -> Error {
    Error::new(ErrorKind::Config, rule)
}
