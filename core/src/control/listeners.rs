//! Where a node listens, and which of those places it tells its clients of.

use std::net::SocketAddr;

use super::{Control, messages::MOST_ADVERTISED};
use crate::{Error, transport::Address};

/// Schemes and addresses, kept for a while because finding them takes system calls.
pub(super) type Advertised = Vec<(String, SocketAddr)>;

impl Control {
    pub(super) fn listen(&mut self, Address { scheme, target }: Address) -> Result<Address, Error> {
        self.advertised = None;
        let transport = self.transport_of(scheme)?;
        Ok(Address { scheme, target: self.transports[transport].listen(&target)? })
    }

    pub(super) fn unlisten(&mut self, Address { scheme, target }: &Address) {
        self.advertised = None;
        if let Ok(transport) = self.transport_of(scheme) {
            self.transports[transport].unlisten(target);
        }
    }

    pub(super) fn advertised(&mut self) -> Advertised {
        let find = || {
            let of_transports = self.transports.iter_mut().flat_map(|transport| {
                let sockets = overridden(transport.advertised(), &self.settings.advertise);
                sockets.into_iter().map(|socket| (transport.scheme().to_owned(), socket))
            });
            of_transports.take(MOST_ADVERTISED).collect()
        };
        self.advertised.get_or_insert_with(find).clone()
    }
}

/// The user's addresses stand in for those found. Port 0 in one of them is the listener's.
fn overridden(found: Vec<SocketAddr>, chosen: &[SocketAddr]) -> Vec<SocketAddr> {
    let Some(listener) = found.first().filter(|_| !chosen.is_empty()) else { return found };
    let with_port = |mut socket: SocketAddr| {
        if socket.port() == 0 {
            socket.set_port(listener.port());
        }
        socket
    };
    chosen.iter().copied().map(with_port).collect()
}
