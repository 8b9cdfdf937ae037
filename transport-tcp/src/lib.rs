//! The TCP transport of verbline, for any network.
//!
//! A link is one connection. It opens with a short preamble each way, and then carries packets
//! behind their lengths, encrypted on request. `docs/tcp.md` gives the format and the limits.
#![forbid(unsafe_code)]

mod cipher;
mod connector;
mod dials;
mod frame;
mod inbox;
mod lane;
mod linger;
mod link;
mod listeners;
mod outbox;
mod preamble;
mod socket;

use std::io;

pub use connector::{Options, Tcp};
use rustix::io::Errno;
use verbline_core::transport::{Fault, FaultKind};

/// Describes a failed system call.
fn failed<E: Into<io::Error>>(doing: &str) -> impl Fn(E) -> Fault {
    move |cause| {
        let cause = cause.into();
        let (kind, fix) = match Errno::from_io_error(&cause) {
            Some(Errno::MFILE) => (FaultKind::Resources, "; raise `ulimit -n`"),
            Some(Errno::ADDRINUSE) => {
                (FaultKind::Resources, "; stop its user or pick another port")
            }
            Some(Errno::ACCESS | Errno::PERM) => {
                (FaultKind::Resources, "; check the firewall, and that the port is above 1023")
            }
            Some(Errno::ADDRNOTAVAIL) => {
                (FaultKind::Unavailable, "; is that an address of this host, with a free port?")
            }
            Some(Errno::AFNOSUPPORT) => (FaultKind::Unavailable, "; is IPv6 turned off?"),
            Some(Errno::NETUNREACH) => (FaultKind::Unavailable, "; check `ip route`"),
            Some(Errno::CONNREFUSED) => (FaultKind::NoListener, "; is the server running?"),
            Some(Errno::HOSTUNREACH | Errno::TIMEDOUT | Errno::CONNRESET | Errno::PIPE) => {
                (FaultKind::Lost, "; check the address, the peer's host and any firewall")
            }
            _ => (FaultKind::Resources, ""),
        };
        Fault::new(kind, format!("cannot {doing}: {cause}{fix}"))
    }
}
