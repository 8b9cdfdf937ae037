//! The host's IP addresses.

use std::{io, iter, net::IpAddr, ptr};

use verbline_ib_sys::{Api, ifaddrs};

use super::check;

/// The addresses of the interfaces that have a carrier, whether or not they do RDMA.
pub(super) fn addresses(api: &Api) -> io::Result<Vec<IpAddr>> {
    let mut list = ptr::null_mut();
    // SAFETY: the list is valid until it goes back to the library, after the last use.
    unsafe {
        check((api.getifaddrs)(&mut list))?;
        let entries = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
        let running = entries.filter(|entry| entry.ifa_flags & libc::IFF_RUNNING as u32 != 0);
        let addresses = running.filter_map(|entry| address_of(entry)).collect();
        (api.freeifaddrs)(list);
        Ok(addresses)
    }
}

/// # Safety
///
/// `entry` is part of a live list.
unsafe fn address_of(entry: &ifaddrs) -> Option<IpAddr> {
    let address = entry.ifa_addr;
    // SAFETY: the address is null, or the whole of the struct that its family names.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                Some((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}
