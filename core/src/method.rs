//! How a method is named on the wire.

use std::{
    fmt,
    hash::Hasher,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{Error, ErrorKind};

/// Stands where a method's id would, and announces an envelope. Real ids are odd.
pub(crate) const ENVELOPE_ID: u64 = 0;
/// The top bit, which sends a call down the slow path. Real ids lack it.
const UNRESOLVED: u64 = 1 << 63;
/// The bits of an id that depend on the name alone, so that a server can tell a method that it
/// lacks from one whose types differ.
const NAME_BITS: u64 = 0x7fff_ff00_0000_0000;

/// A method of a service. On the wire it is a hash of its name and types, so its position does not
/// matter.
#[derive(Debug)]
pub struct Method {
    id: AtomicU64,
    name: &'static str,
    kind: MethodKind,
    idempotent: bool,
    derive: fn() -> Result<Signature, String>,
    signature: OnceLock<Result<Signature, String>>,
}

/// What the two ends of a call exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MethodKind {
    /// A request and its reply.
    Unary,
    /// A request whose sender does not wait for the handler.
    Notification,
    /// A request, a [`Pipe`](crate::Pipe), and then a reply.
    Streaming,
}

/// The types of a method.
#[derive(Debug, Default)]
pub struct Signature {
    /// Equal for two methods only if they read each other's bytes rightly.
    pub fingerprint: u64,
    /// The types, for errors.
    pub text: String,
}

impl Method {
    /// A unary method on plain bytes, with a full name such as `Prices.quote`.
    pub const fn named(name: &'static str) -> Self {
        Self::new(name, MethodKind::Unary, false, || Ok(Signature::default()))
    }

    /// A typed method. `derive` runs on first use, and fails with why the types cannot be sent.
    pub const fn new(
        name: &'static str,
        kind: MethodKind,
        idempotent: bool,
        derive: fn() -> Result<Signature, String>,
    ) -> Self {
        let id = AtomicU64::new(UNRESOLVED);
        Self { id, name, kind, idempotent, derive, signature: OnceLock::new() }
    }

    /// The full name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What its calls exchange.
    pub fn kind(&self) -> MethodKind {
        self.kind
    }

    /// Whether running it twice does no harm, so that a call that may have run can be sent again.
    pub fn is_idempotent(&self) -> bool {
        self.idempotent
    }

    /// What stands for it on the wire.
    pub fn id(&self) -> Result<u64, Error> {
        if self.cached_id() & UNRESOLVED == 0 {
            return Ok(self.cached_id());
        }
        let name = fnv1a(FNV_START, self.name.as_bytes());
        let typed = fnv1a(name, &self.signature()?.fingerprint.to_le_bytes());
        let typed = fnv1a(typed, &[self.kind as u8]);
        // Folded, since the low bits of FNV depend only on the low bits of its input.
        let fold = |hash: u64| hash ^ hash.rotate_left(32);
        let id = fold(name) & NAME_BITS | fold(typed) & !NAME_BITS & !UNRESOLVED | 1;
        self.id.store(id, Relaxed);
        Ok(id)
    }

    /// The id, or a word with its top bit set until [`id`](Self::id) has succeeded.
    #[inline(always)]
    pub(crate) fn cached_id(&self) -> u64 {
        self.id.load(Relaxed)
    }

    pub(crate) fn signature(&self) -> Result<&Signature, Error> {
        let signature = self.signature.get_or_init(self.derive);
        signature.as_ref().map_err(|why| Error::new(ErrorKind::Config, why))
    }

    pub(crate) fn shares_name_with(&self, id: u64) -> bool {
        (self.cached_id() ^ id) & NAME_BITS == 0
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl Signature {
    /// The fingerprint of a part whose name counts.
    pub fn named(fingerprint: u64, name: &str) -> u64 {
        fnv1a(fingerprint, name.as_bytes())
    }

    /// The signature of a method that has these parts, each given as its fingerprint and text.
    pub fn of(arguments: &[(u64, String)], result: &(u64, String)) -> Self {
        let parts = arguments.iter().chain([result]);
        let fingerprint = parts.fold(FNV_START, |hash, (part, _)| fnv1a(hash, &part.to_le_bytes()));
        let arguments: Vec<_> = arguments.iter().map(|(_, text)| text.as_str()).collect();
        Self { fingerprint, text: format!("({}) -> {}", arguments.join(", "), result.1) }
    }
}

pub(crate) const FNV_START: u64 = 0xcbf2_9ce4_8422_2325;

pub(crate) fn fnv1a(start: u64, bytes: &[u8]) -> u64 {
    let mut hash = fnv::FnvHasher::with_key(start);
    hash.write(bytes);
    hash.finish()
}
