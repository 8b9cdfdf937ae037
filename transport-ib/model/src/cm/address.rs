//! Binding, listening, and the resolution of addresses and routes.

use std::{
    ffi::c_int,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    ops::Range,
    time::Duration,
};

use verbline_ib_sys::*;

use super::{Id, event::Event, id::State};
use crate::{
    Rule, Verb,
    breach::{Outcome, fail, require},
    verbs::gid_of,
    world::*,
};

const EPHEMERAL_PORTS: Range<u16> = 32768..61000;
const MAX_BACKLOG: c_int = 1024;
/// The packet lifetime of every path. The default ACK timeout is twice that: 2.1 s.
pub(super) const PACKET_LIFETIME: u8 = 18;

/// # Safety
///
/// `address` is null, or points to the whole of the struct that its family names.
pub(crate) unsafe fn read_address(address: *const sockaddr) -> Outcome<Option<SocketAddr>> {
    // SAFETY: the caller vouches for the pointer.
    unsafe {
        let (ip, port) = match address.as_ref().map(|it| c_int::from(it.sa_family)) {
            None | Some(libc::AF_UNSPEC) => return Ok(None),
            Some(libc::AF_INET) => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                (IpAddr::from(v4.sin_addr.s_addr.to_ne_bytes()), v4.sin_port)
            }
            Some(libc::AF_INET6) => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                (IpAddr::from(v6.sin6_addr.__in6_u.__u6_addr8), v6.sin6_port)
            }
            Some(other) => {
                return Rule::NotModelled.refuse(libc::EAFNOSUPPORT, format!("family {other}"));
            }
        };
        Ok(Some(SocketAddr::new(ip, u16::from_be(port))))
    }
}

pub(crate) fn storage_of(address: Option<SocketAddr>) -> sockaddr_storage {
    let mut any = rdma_addr__bindgen_ty_1::default();
    match address {
        Some(SocketAddr::V4(v4)) => {
            any.src_sin = sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: v4.port().to_be(),
                sin_addr: in_addr { s_addr: u32::from_ne_bytes(v4.ip().octets()) },
                sin_zero: [0; 8],
            };
        }
        Some(SocketAddr::V6(v6)) => {
            any.src_sin6 = sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: v6.port().to_be(),
                sin6_addr: in6_addr {
                    __in6_u: in6_addr__bindgen_ty_1 { __u6_addr8: v6.ip().octets() },
                },
                ..Default::default()
            };
        }
        None => {}
    }
    // SAFETY: the union started as zeros, and any bytes are a valid `sockaddr_storage`.
    unsafe { any.src_storage }
}

/// The kernel treats a loopback address as it does a wildcard: it binds to every device.
fn is_wildcard(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip.is_loopback()
}

/// The length of the prefix that two addresses share, if they are in one subnet.
fn closeness(a: IpAddr, b: IpAddr) -> Option<u32> {
    let (shared, subnet) = match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 16),
        (IpAddr::V6(a), IpAddr::V6(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 64),
        _ => return None,
    };
    (shared >= subnet).then_some(shared)
}

/// Whether binding to `bound` claims `ip` as well.
fn covers(bound: IpAddr, only_ipv6: bool, ip: IpAddr) -> bool {
    let family = bound.is_ipv4() == ip.is_ipv4() || (bound.is_ipv6() && !only_ipv6);
    bound == ip || (is_wildcard(bound) && family)
}

impl Id {
    fn covers(&self, ip: IpAddr) -> bool {
        self.local.is_some_and(|local| covers(local.ip(), self.only_ipv6, ip))
    }
}

impl World {
    fn host_of(&self, key: IdKey) -> HostKey {
        self.processes[self.ids[key].process].host
    }

    fn local_addresses(&self, key: IdKey) -> impl Iterator<Item = (IpAddr, DeviceKey)> {
        self.addresses_of(self.host_of(key))
    }

    /// Each address of a process's host, and whether its interface has a carrier.
    pub fn interfaces(&self, process: ProcessKey) -> Vec<(IpAddr, bool)> {
        let host = self.processes[process].host;
        let plain = self.hosts[host].plain_addresses.iter().map(|&ip| (ip, true));
        plain.chain(self.addresses_of(host).map(|(ip, it)| (ip, self.is_active(it)))).collect()
    }

    /// The addresses of the devices that are present in a host.
    fn addresses_of(&self, host: HostKey) -> impl Iterator<Item = (IpAddr, DeviceKey)> {
        let devices = self.hosts[host].devices.iter();
        let present = devices.filter(|&&device| self.devices[device].present);
        present
            .flat_map(|&device| self.devices[device].addresses.iter().map(move |&ip| (ip, device)))
    }

    pub(super) fn attach(&mut self, key: IdKey, device: DeviceKey) -> Outcome {
        let context = self.open_context(self.ids[key].process, device)?;
        (self.ids[key].device, self.ids[key].context) = (Some(device), Some(context));
        Ok(())
    }

    fn attach_by_address(&mut self, key: IdKey, ip: IpAddr) -> Outcome {
        let owner = self.local_addresses(key).find(|&(local, _)| local == ip);
        owner.map_or(fail(libc::EADDRNOTAVAIL), |(_, device)| self.attach(key, device))
    }

    fn ephemeral_port(&mut self, host: HostKey) -> Outcome<u16> {
        let host = &mut self.hosts[host];
        for _ in EPHEMERAL_PORTS {
            host.ephemeral_ports_used += 1;
            let port =
                EPHEMERAL_PORTS.start + (host.ephemeral_ports_used % EPHEMERAL_PORTS.len()) as u16;
            if !host.ports.contains_key(&port) {
                return Ok(port);
            }
        }
        fail(libc::EADDRNOTAVAIL)
    }

    /// The other ids that hold this address.
    fn rivals(&self, key: IdKey, address: SocketAddr) -> impl Iterator<Item = &Id> {
        let holders = self.hosts[self.host_of(key)].ports.get(&address.port());
        let others = holders.into_iter().flatten().filter(move |&&other| other != key);
        others.map(|&other| &self.ids[other]).filter(move |other| {
            let claimed = |it: SocketAddr| covers(address.ip(), self.ids[key].only_ipv6, it.ip());
            other.covers(address.ip()) || other.local.is_some_and(claimed)
        })
    }

    fn bind(&mut self, key: IdKey, mut address: SocketAddr) -> Outcome {
        let host = self.host_of(key);
        if address.port() == 0 {
            address.set_port(self.ephemeral_port(host)?);
        }
        let shares = |other: &Id| {
            self.ids[key].reuses_address && other.reuses_address && other.state != State::Listening
        };
        if let Some(rival) = self.rivals(key, address).find(|rival| !shares(rival)) {
            let exact = rival.local == Some(address) && !is_wildcard(address.ip());
            return fail(if exact { libc::EADDRINUSE } else { libc::EADDRNOTAVAIL });
        }
        if !is_wildcard(address.ip()) {
            self.attach_by_address(key, address.ip())?;
        }
        self.hosts[host].ports.entry(address.port()).or_default().push(key);
        let id = &mut self.ids[key];
        (id.state, id.local, id.holds_port) = (State::Bound, Some(address), true);
        Ok(())
    }

    pub fn bind_addr(&mut self, key: IdKey, address: Option<SocketAddr>) -> Outcome {
        self.attempt_in(key, Verb::BindAddr, &[State::Idle])?;
        let Some(address) = address else { return require(false, "a bind to no address") };
        self.bind(key, address)?;
        self.publish(key);
        Ok(())
    }

    pub(super) fn release_port(&mut self, key: IdKey) {
        let host = self.host_of(key);
        if let Some(local) = self.ids[key].local
            && std::mem::take(&mut self.ids[key].holds_port)
            && let Some(mut holders) = self.hosts[host].ports.remove(&local.port())
        {
            holders.retain(|&holder| holder != key);
            if !holders.is_empty() {
                self.hosts[host].ports.insert(local.port(), holders);
            }
        }
    }

    pub fn listen(&mut self, key: IdKey, backlog: c_int) -> Outcome {
        self.attempt_in(key, Verb::Listen, &[State::Idle, State::Bound])?;
        match self.ids[key].local {
            None => self.bind(key, ([0; 4], 0).into())?,
            Some(local) if self.rivals(key, local).count() > 0 => return fail(libc::EADDRINUSE),
            Some(_) => {}
        }
        let backlog = if (1..MAX_BACKLOG).contains(&backlog) { backlog } else { MAX_BACKLOG };
        (self.ids[key].state, self.ids[key].backlog) = (State::Listening, backlog as usize);
        self.publish(key);
        Ok(())
    }

    pub(super) fn listener_for(&self, device: DeviceKey, address: SocketAddr) -> Option<IdKey> {
        let holders = self.hosts[self.devices[device].host].ports.get(&address.port())?;
        let listens = |id: &Id| id.state == State::Listening && id.covers(address.ip());
        holders.iter().copied().find(|&holder| listens(&self.ids[holder]))
    }

    pub fn resolve_addr(
        &mut self,
        key: IdKey,
        source: Option<SocketAddr>,
        target: Option<SocketAddr>,
        timeout_ms: c_int,
    ) -> Outcome {
        self.attempt_in(key, Verb::ResolveAddr, &[State::Idle, State::Bound])?;
        let Some(target) = target else { return require(false, "no address to resolve") };
        if self.ids[key].state == State::Idle {
            let any = if target.is_ipv4() { [0; 4].into() } else { Ipv6Addr::UNSPECIFIED.into() };
            self.bind(key, source.unwrap_or(SocketAddr::new(any, 0)))?;
        }
        let mut local = self.ids[key].local.expect("the id is bound");
        if local.is_ipv4() != target.is_ipv4() {
            return fail(libc::EINVAL);
        }
        let sources = self.local_addresses(key);
        let usable = sources.filter(|&(ip, _)| is_wildcard(local.ip()) || ip == local.ip());
        let routes = usable.filter_map(|(ip, it)| Some((closeness(ip, target.ip())?, ip, it)));
        let Some((_, ip, device)) = routes.max() else { return fail(libc::ENETUNREACH) };
        self.attach(key, device)?;
        // Active ids share ports, so that one host can make more connections than it has ports.
        self.release_port(key);
        local.set_ip(ip);
        let id = &mut self.ids[key];
        (id.local, id.remote) = (Some(local), Some(target));
        id.peer_device = self.addresses.get(&target.ip()).copied().unwrap_or(DeviceKey::MAX);
        self.start_resolution(key, State::ResolvingAddress, timeout_ms);
        Ok(())
    }

    pub fn resolve_route(&mut self, key: IdKey, timeout_ms: c_int) -> Outcome {
        self.attempt_in(key, Verb::ResolveRoute, &[State::AddressResolved])?;
        require(timeout_ms > 0, "a route query needs a timeout")?;
        self.counters.route_queries += 1;
        self.ids[key].service_level = (self.config.service_level_of)(self.ids[key].tos);
        self.start_resolution(key, State::ResolvingRoute, timeout_ms);
        Ok(())
    }

    fn start_resolution(&mut self, key: IdKey, state: State, timeout_ms: c_int) {
        let id = &mut self.ids[key];
        (id.state, id.patience) = (state, Duration::from_millis(timeout_ms.max(0) as u64));
        self.agenda.after(self.dice.delay(&self.network.management_delay), Work::Resolution(key));
    }

    pub fn finish_resolution(&mut self, key: IdKey) {
        let Some(&Id { state, device: Some(device), peer_device, patience, .. }) =
            self.ids.get(key)
        else {
            return;
        };
        let (state, event) = match state {
            State::ResolvingAddress => (State::AddressResolved, RDMA_CM_EVENT_ADDR_RESOLVED),
            State::ResolvingRoute => (State::RouteResolved, RDMA_CM_EVENT_ROUTE_RESOLVED),
            _ => return,
        };
        if !self.reaches(device, peer_device) {
            self.ids[key].timer = Some(self.agenda.start_timer(patience, Work::CmTimer(key)));
            return;
        }
        if state == State::RouteResolved {
            self.record_path(key, device);
        }
        self.enter(key, state);
        self.report(key, Event::new(event, 0));
    }

    pub(super) fn record_path(&mut self, key: IdKey, device: DeviceKey) {
        const DEFAULT_PKEY: u16 = 0xffff;
        let id = &mut self.ids[key];
        id.path.push(ibv_sa_path_rec {
            sgid: gid_of(device),
            dgid: gid_of(id.peer_device),
            slid: lid_of(device).to_be(),
            dlid: lid_of(id.peer_device).to_be(),
            sl: id.service_level,
            reversible: 1,
            pkey: DEFAULT_PKEY,
            mtu: IBV_MTU_4096 as u8,
            packet_life_time: PACKET_LIFETIME,
            ..Default::default()
        });
    }
}
