//! The part of the seam that reaches a peer's memory without its CPU.

use std::{any::Any, fmt, ops::Range, sync::Arc};

use super::{Fault, Pages, Pins};

/// How the other end of a link reaches memory. Core emulates with messages whatever is missing.
#[derive(Clone, Debug, Default)]
pub enum Reach {
    /// Only through packets.
    #[default]
    Messages,
    /// By mapping the files that [`Lane::send_file`](super::Lane::send_file) passes it.
    Mapping,
    /// Through this adapter, by [`Lane::submit`](super::Lane::submit).
    Adapter(Arc<dyn Adapter>),
}

/// A local device that moves memory. Used from any thread, and it may outlive its transport.
pub trait Adapter: Send + Sync + fmt::Debug {
    /// Equal for two adapters that take each other's registrations, and never used again.
    fn id(&self) -> u64;

    /// The same record for life, which the transport releases.
    fn pins(&self) -> &Arc<Pins>;

    /// The NUMA node that the device is attached to.
    fn numa_node(&self) -> Option<u32>;

    /// Whether it can open a window that only one link's peer can use.
    fn has_windows(&self) -> bool;

    /// Whether it has [`Atomic`] operations. It may be slow, so never called under an engine's lock.
    fn has_atomics(&self) -> bool;

    /// Pins `pages`, and gives no peer access. It is slow, so never called under an engine's lock.
    fn register(&self, pages: Arc<Pages>) -> Result<Arc<dyn Registration>, Fault>;

    /// Applies `atomic` to an aligned word of this host through the device, and returns the old
    /// value. It waits a short, bounded time.
    fn apply(
        &self,
        memory: &Arc<dyn Registration>,
        offset: usize,
        atomic: Atomic,
    ) -> Result<u64, Fault>;
}

/// Pages that an [`Adapter`] has pinned. It keeps them alive, and unpins them when dropped.
pub trait Registration: Any + Send + Sync {}

/// What a peer may do to granted memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Rights {
    read: bool,
    write: bool,
    atomic: bool,
}

impl Rights {
    /// Reads.
    pub const READ: Self = Self { read: true, write: false, atomic: false };
    /// Writes.
    pub const WRITE: Self = Self { read: false, write: true, atomic: false };
    /// Fetch-add and compare-swap.
    pub const ATOMIC: Self = Self { read: false, write: false, atomic: true };

    /// Whether these include all of `wanted`.
    pub fn allow(self, wanted: Self) -> bool {
        self | wanted == self
    }

    pub(crate) fn without_atomics(self) -> Self {
        Self { atomic: false, ..self }
    }
}

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [(self.read, "reads"), (self.write, "writes"), (self.atomic, "atomics")];
        let held: Vec<_> =
            all.into_iter().filter_map(|(held, name)| held.then_some(name)).collect();
        if held.is_empty() { f.write_str("nothing") } else { f.write_str(&held.join(" and ")) }
    }
}

impl std::ops::BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            read: self.read | other.read,
            write: self.write | other.write,
            atomic: self.atomic | other.atomic,
        }
    }
}

/// A change to one aligned 64-bit word, in the byte order of the memory's host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Atomic {
    /// Adds this, wrapping around.
    FetchAdd(u64),
    /// Stores `new` if the word is `expected`.
    #[expect(missing_docs)]
    CompareSwap { expected: u64, new: u64 },
}

/// What lets the peer of one link reach a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct WindowKey {
    /// The adapter's key.
    pub key: u32,
    /// The adapter's address for the window's first byte.
    pub address: u64,
}

/// An open window, within its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowId(pub u32);

/// What to open a window on.
pub struct View {
    /// The registered pages.
    pub memory: Arc<dyn Registration>,
    /// The bytes of them that the peer may reach. Not empty.
    pub range: Range<usize>,
    /// What it may do there.
    pub rights: Rights,
}

/// One contiguous part of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Where it starts in the local memory.
    pub local: usize,
    /// Where it starts in the peer's grant.
    pub remote: u64,
    /// Its length.
    pub len: usize,
}

/// One-sided work on a peer's window. Core has checked its bounds and rights, and no span is empty.
#[expect(missing_docs)]
pub enum Work {
    /// Copies each span from the window to `local`.
    Read { window: WindowKey, local: Arc<dyn Registration>, spans: Vec<Span> },
    /// Copies each span from `local` to the window, in order.
    Write { window: WindowKey, local: Arc<dyn Registration>, spans: Vec<Span> },
    /// Changes the word at `offset` of the window.
    Atomic { window: WindowKey, offset: u64, atomic: Atomic },
}
