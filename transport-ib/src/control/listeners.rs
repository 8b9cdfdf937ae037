//! Listening ids, which come back when their device does.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use verbline_core::transport::Fault;

use crate::{
    explain,
    verbs::{CmId, EventChannel, IdAddress},
};

/// Nothing announces a new device, so a listener that lost its own keeps trying.
const REBIND_INTERVAL: Duration = Duration::from_millis(500);

struct Listener {
    address: SocketAddr,
    /// `None` while its device is away. A wildcard listener follows the devices by itself.
    id: Option<CmId>,
}

#[derive(Default)]
pub(super) struct Listeners {
    listeners: Vec<Listener>,
    next_rebind: Option<Instant>,
}

impl Listeners {
    /// Returns `address` with its port filled in.
    pub(super) fn add(
        &mut self,
        channel: &Arc<EventChannel>,
        mut address: SocketAddr,
    ) -> Result<SocketAddr, Fault> {
        let id =
            listen(channel, address).map_err(|error| explain::cannot_listen(address, error))?;
        if let Some(bound) = id.local_address() {
            address.set_port(bound.port());
        }
        self.listeners.push(Listener { address, id: Some(id) });
        Ok(address)
    }

    /// The links that it accepted go on.
    pub(super) fn remove(&mut self, address: SocketAddr) {
        self.listeners.retain(|listener| listener.address != address);
    }

    /// Leaves out link-local addresses, whose scopes mean nothing on another host.
    pub(super) fn advertised(&self, channel: &Arc<EventChannel>) -> Vec<SocketAddr> {
        let is_shareable = |ip: IpAddr| {
            !ip.is_loopback() && !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
        };
        let mut advertised = Vec::new();
        for Listener { address, .. } in self.listeners.iter().filter(|it| it.id.is_some()) {
            if address.ip().is_unspecified() {
                let is_served =
                    |ip: IpAddr| is_shareable(ip) && (address.is_ipv6() || ip.is_ipv4());
                let served = channel.local_addresses(is_served).into_iter();
                advertised.extend(served.map(|ip| SocketAddr::new(ip, address.port())));
            } else if is_shareable(address.ip()) {
                advertised.push(*address);
            }
        }
        advertised
    }

    /// The device of `id` is gone, or its address has moved to another.
    pub(super) fn on_unbound(&mut self, id: IdAddress, now: Instant) {
        for listener in &mut self.listeners {
            if listener.id.take_if(|own| own.address() == id).is_some() {
                tracing::warn!(address = %listener.address, "an RDMA listener lost its device");
                self.next_rebind = Some(now + REBIND_INTERVAL);
            }
        }
    }

    pub(super) fn rebind(&mut self, channel: &Arc<EventChannel>, now: Instant) {
        if self.next_rebind.take_if(|due| *due <= now).is_none() {
            return;
        }
        for listener in self.listeners.iter_mut().filter(|listener| listener.id.is_none()) {
            listener.id = listen(channel, listener.address).ok();
            match listener.id {
                Some(_) => tracing::info!(address = %listener.address, "an RDMA listener is back"),
                None => self.next_rebind = Some(now + REBIND_INTERVAL),
            }
        }
    }

    pub(super) fn next_rebind(&self) -> Option<Instant> {
        self.next_rebind
    }
}

fn listen(channel: &Arc<EventChannel>, address: SocketAddr) -> io::Result<CmId> {
    let id = channel.create_id()?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        id.serve_both_families()?;
    }
    match id.bind(address) {
        // The kernel says this of a missing address, and also of a busy port if either side of the
        // conflict is a wildcard.
        Err(error)
            if error.kind() == io::ErrorKind::AddrNotAvailable
                && has_a_free_port(channel, address) =>
        {
            Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
        }
        bound => bound.and_then(|()| id.listen()).map(|()| id),
    }
}

fn has_a_free_port(channel: &Arc<EventChannel>, mut address: SocketAddr) -> bool {
    address.set_port(0);
    channel.create_id().and_then(|id| id.bind(address)).is_ok()
}
