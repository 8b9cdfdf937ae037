//! Turns error codes into faults that name the cause and the fix.

use std::{fmt::Display, io, net::SocketAddr};

use verbline_core::transport::{Fault, FaultKind};
use verbline_ib_sys::{
    IBV_WC_LOC_LEN_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS,
    IBV_WC_WR_FLUSH_ERR, LoadError, ibv_wc,
};

use crate::verbs::{Device, memlock_limit, registered_bytes};

const MEMLOCK_FIX: &str = "raise it with `ulimit -l`, systemd's LimitMEMLOCK= or Docker's \
                           `--ulimit memlock=-1`, or use fewer engines and traffic classes";

pub(crate) fn unavailable(message: impl Into<String>) -> Fault {
    Fault::new(FaultKind::Unavailable, message)
}

pub(crate) fn lost(message: impl Into<String>) -> Fault {
    Fault::new(FaultKind::Lost, message)
}

pub(crate) fn interrupted() -> Fault {
    lost("the link ended before the transfer did")
}

pub(crate) fn missing_library(error: LoadError) -> Fault {
    unavailable(error.to_string())
}

pub(crate) fn forked() -> Fault {
    unavailable("this process was forked from one that uses RDMA: exec, or fork before using it")
}

/// A call that was to `action` failed for a local reason.
pub(crate) fn cannot(action: &str, error: impl Display) -> Fault {
    Fault::new(FaultKind::Resources, format!("cannot {action}: {error}"))
}

pub(crate) fn no_event_channel(error: io::Error) -> Fault {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => cannot("open rdma_cm", error),
        Some(libc::EACCES | libc::EPERM) => unavailable(format!(
            "cannot open /dev/infiniband/rdma_cm ({error}): give this user access to /dev/infiniband"
        )),
        _ => unavailable(format!(
            "this host has no RDMA device ({error}): check that `rdma link` lists one, that \
             ibverbs-providers is installed and rdma_ucm loaded, and that a container has \
             /dev/infiniband"
        )),
    }
}

pub(crate) fn cannot_listen(address: SocketAddr, error: io::Error) -> Fault {
    match error.raw_os_error() {
        Some(libc::ENODEV | libc::EADDRNOTAVAIL | libc::ENOENT) => unavailable(format!(
            "no RDMA device has the address {} ({error}): use that of an interface which \
             `rdma link` lists, or of an IPoIB interface",
            address.ip()
        )),
        _ => cannot(&format!("listen on {address}"), error),
    }
}

pub(crate) fn no_route(source: Option<SocketAddr>, target: SocketAddr, error: io::Error) -> Fault {
    let from = source.map(|source| format!(" from {}", source.ip())).unwrap_or_default();
    unavailable(format!(
        "no RDMA route to {}{from} ({error}): check that `ip route get` names a RoCE or IPoIB \
         interface, and that `rdma link` shows its port as ACTIVE",
        target.ip()
    ))
}

/// Making `object` failed. Adapters lock the memory of their queues too, so any of them can run
/// into the limit.
pub(crate) fn cannot_make(object: &str, device: &Device, error: io::Error) -> Fault {
    let mut fault = cannot(&format!("make {object} on {}", device.name()), &error);
    if let Some(limit) = memlock_limit().filter(|_| is_out_of_memory(&error)) {
        fault.message += &format!(
            "; this process may lock {} KiB and verbline has registered {} KiB: {MEMLOCK_FIX}",
            limit / 1024,
            registered_bytes() / 1024
        );
    }
    fault
}

/// Whether a smaller request might succeed. A locked-memory limit of zero gives EPERM.
pub(crate) fn is_out_of_memory(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN))
}

pub(crate) fn failed_completion(completion: &ibv_wc, device: &Device) -> Fault {
    let (kind, cause) = match completion.status {
        IBV_WC_RETRY_EXC_ERR => (FaultKind::Lost, "the peer or the path to it stopped answering"),
        IBV_WC_LOC_LEN_ERR => (FaultKind::Garbage, "the peer sent an oversized packet"),
        IBV_WC_SUCCESS => (FaultKind::Garbage, "the peer sent a write with immediate data"),
        IBV_WC_REM_ACCESS_ERR => (FaultKind::Lost, "the peer has no such window open"),
        IBV_WC_WR_FLUSH_ERR => (FaultKind::Lost, "the adapter shut the queue pair down"),
        _ => (FaultKind::Lost, "a transfer failed"),
    };
    let status = device.status_text(completion.status);
    Fault::new(kind, format!("{cause} ({status}, vendor error {:#x})", completion.vendor_err))
}
