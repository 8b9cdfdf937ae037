//! The shared-memory transport of verbline, for processes of one user on one host.
//!
//! A link is a Unix socket in the abstract namespace and two rings in sealed memfds, which are
//! passed over it. None has a name in a file system, so nothing is left behind and the size of
//! `/dev/shm` does not matter. Afterwards the socket wakes a sleeping peer, passes files and reports
//! death.

mod connector;
mod lane;
mod link;
mod mapping;
mod names;
mod offer;
mod ring;
#[cfg(test)]
mod ring_tests;
mod socket;
mod system;

pub use connector::SharedMemory;
use verbline_core::transport::{Fault, FaultKind};

/// Describes a failed system call.
fn failed(doing: &str) -> impl Fn(rustix::io::Errno) -> Fault {
    move |cause| {
        let fix = if cause == rustix::io::Errno::MFILE { "; raise `ulimit -n`" } else { "" };
        Fault::new(FaultKind::Resources, format!("cannot {doing}: {cause}{fix}"))
    }
}
