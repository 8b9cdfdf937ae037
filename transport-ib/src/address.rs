//! Which addresses can carry RDMA, and which local one a dial starts from.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use verbline_core::transport::{Fault, FaultKind, Target};

/// The socket address of `target`, if rdma_cm can use it.
pub(crate) fn socket_of(target: &Target) -> Result<SocketAddr, Fault> {
    let unusable = |why| Err(Fault::new(FaultKind::Unavailable, format!("{target} {why}")));
    let Target::Socket(mut socket) = *target else {
        return unusable("is a name, and RDMA needs an IP address and a port");
    };
    socket.set_ip(socket.ip().to_canonical());
    match socket {
        // The kernel treats a listener on loopback as a wildcard, open to the whole fabric.
        _ if socket.ip().is_loopback() => {
            unusable("is a loopback address, which has no RDMA device: use the adapter's address")
        }
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
            unusable("is link-local: add the index of its interface, as in [fe80::1%2]:7400")
        }
        _ => Ok(socket),
    }
}

/// The first of `sources` that is nearest to `target`, or `None` to leave it to the kernel.
pub(crate) fn source_for(
    sources: &[IpAddr],
    target: SocketAddr,
) -> Result<Option<SocketAddr>, Fault> {
    let difference = |source| match (source, target.ip()) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some(u128::from(a.to_bits() ^ b.to_bits())),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some(a.to_bits() ^ b.to_bits()),
        _ => None,
    };
    let nearest = sources
        .iter()
        .filter_map(|&source| Some((source, difference(source)?.checked_ilog2())))
        .min_by_key(|&(_, first_differing_bit)| first_differing_bit);
    match (nearest, target) {
        (Some((IpAddr::V6(source), _)), SocketAddr::V6(target)) => {
            Ok(Some(SocketAddrV6::new(source, 0, 0, target.scope_id()).into()))
        }
        (Some((source, _)), _) => Ok(Some(SocketAddr::new(source, 0))),
        (None, _) if sources.is_empty() => Ok(None),
        (None, _) => Err(Fault::new(
            FaultKind::Unavailable,
            format!("none of the source addresses {sources:?} has the IP version of {target}"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(sources: &[&str], target: &str) -> Result<Option<String>, Fault> {
        let sources: Vec<_> = sources.iter().map(|source| source.parse().unwrap()).collect();
        Ok(source_for(&sources, target.parse().unwrap())?.map(|source| source.to_string()))
    }

    #[test]
    fn the_source_with_the_longest_common_prefix_wins() {
        let sources = ["fd00::2", "192.0.2.2", "198.51.100.3", "198.51.100.2"];
        assert_eq!(source(&sources, "198.51.100.9:1").unwrap().unwrap(), "198.51.100.3:0");
        assert_eq!(source(&sources, "192.0.2.1:1").unwrap().unwrap(), "192.0.2.2:0");
        assert_eq!(source(&sources, "[fd00::1]:1").unwrap().unwrap(), "[fd00::2]:0");
    }

    #[test]
    fn a_link_local_source_takes_the_scope_of_its_target() {
        assert_eq!(source(&["fe80::2"], "[fe80::1%7]:1").unwrap().unwrap(), "[fe80::2%7]:0");
    }

    #[test]
    fn only_an_empty_list_leaves_the_choice_to_the_kernel() {
        assert_eq!(source(&[], "192.0.2.1:1").unwrap(), None);
        assert_eq!(source(&["fd00::2"], "192.0.2.1:1").unwrap_err().kind, FaultKind::Unavailable);
    }

    #[test]
    fn loopback_and_unscoped_addresses_are_refused() {
        for (address, why) in [
            ("127.0.0.1:1", "loopback"),
            ("[::1]:1", "loopback"),
            ("[::ffff:127.0.0.1]:1", "loopback"),
            ("[fe80::1]:1", "link-local"),
        ] {
            let fault = socket_of(&Target::Socket(address.parse().unwrap())).unwrap_err();
            assert!(fault.message.contains(why), "{fault}");
        }
    }
}
