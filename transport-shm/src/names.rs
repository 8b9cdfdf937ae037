//! Which abstract socket stands for which target.
//!
//! The abstract namespace belongs to the network namespace, as IP addresses do. So `127.0.0.1:7400`
//! reaches the same process here as it would over a socket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::ifaddrs::getifaddrs;
use rustix::net::{SocketAddrAny, SocketAddrUnix};
use verbline_core::transport::{Fault, FaultKind, Target};

const PREFIX: &str = "verbline/";
const DIALLER_PREFIX: &str = "verbline-dial/";
/// What is left of the 107 bytes of an abstract name.
const LONGEST_NAME: usize = 107 - PREFIX.len();
/// How many of the dynamic ports are tried for port 0.
const PORT_TRIES: usize = 64;

pub(crate) fn socket_address(target: &Target) -> Result<SocketAddrUnix, Fault> {
    SocketAddrUnix::new_abstract_name(format!("{PREFIX}{target}").as_bytes()).map_err(|_| {
        Fault::new(FaultKind::Unavailable, format!("a name has at most {LONGEST_NAME} bytes"))
    })
}

/// The name of a dialling socket. It carries the hint, so that the listener has that on accepting.
pub(crate) fn dialler(hint: u32) -> SocketAddrUnix {
    let name = format!("{DIALLER_PREFIX}{:032x}/{hint}", fastrand::u128(..));
    SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short")
}

/// The hint in a [`dialler`]'s name.
pub(crate) fn hint(dialler: SocketAddrAny) -> Option<u32> {
    let dialler = SocketAddrUnix::try_from(dialler).ok()?;
    str::from_utf8(dialler.abstract_name()?).ok()?.rsplit_once('/')?.1.parse().ok()
}

/// The targets to try binding, in order.
pub(crate) fn to_listen_on(target: &Target) -> Result<Vec<Target>, Fault> {
    let &Target::Socket(socket) = target else { return Ok(vec![target.clone()]) };
    check_local(socket.ip())?;
    let with_any_port = |_| Target::Socket(SocketAddr::new(socket.ip(), fastrand::u16(49152..)));
    Ok(match socket.port() {
        0 => (0..PORT_TRIES).map(with_any_port).collect(),
        _ => vec![target.clone()],
    })
}

/// The targets whose listener would answer for `target`, in order.
pub(crate) fn to_dial(target: &Target) -> Result<Vec<Target>, Fault> {
    let &Target::Socket(socket) = target else { return Ok(vec![target.clone()]) };
    check_local(socket.ip())?;
    let any_v4 = socket.is_ipv4().then_some(Ipv4Addr::UNSPECIFIED.into());
    let wildcards = any_v4.into_iter().chain([IpAddr::from(Ipv6Addr::UNSPECIFIED)]);
    let sockets =
        [socket].into_iter().chain(wildcards.map(|ip| SocketAddr::new(ip, socket.port())));
    Ok(sockets.map(Target::Socket).collect())
}

fn check_local(ip: IpAddr) -> Result<(), Fault> {
    let is_assigned = || {
        let mut addresses = getifaddrs().into_iter().flatten().filter_map(|own| own.address);
        addresses.any(|own| match ip {
            IpAddr::V4(ip) => own.as_sockaddr_in().is_some_and(|own| own.ip() == ip),
            IpAddr::V6(ip) => own.as_sockaddr_in6().is_some_and(|own| own.ip() == ip),
        })
    };
    if ip.is_loopback() || ip.is_unspecified() || is_assigned() {
        return Ok(());
    }
    Err(Fault::new(FaultKind::Unavailable, format!("{ip} is not an address of this host")))
}
