//! What goes wrong, in terms that a caller can act on.

use std::fmt;

use crate::transport::{Fault, FaultKind};

/// A failed call, connection or start-up. Its text names the peer, the cause and any fix.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    may_have_run: bool,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, address, key file or service is not valid.
    Config,
    /// This host lacks the library, device or route that the address needs.
    Unavailable,
    /// A local limit was hit: locked memory, descriptors, an address in use.
    Resources,
    /// No connection could be made.
    Unreachable,
    /// One end did not admit the other: another key, user or wire version.
    Refused,
    /// The peer died, stopped answering or closed the connection.
    PeerLost,
    /// The peer sent bytes that break the protocol.
    Protocol,
    /// No reply came in time.
    DeadlineExceeded,
    /// The request or the reply is over the size limit.
    TooLarge,
    /// The peer serves no method of that name.
    UnknownMethod,
    /// The two ends have different types for the method.
    TypeMismatch,
    /// The server is at its limit of running calls.
    Overloaded,
    /// The server is draining, and takes no new calls.
    ShuttingDown,
    /// Middleware turned the call down.
    Rejected,
    /// A stream was cut short.
    Aborted,
    /// A range lies outside its region or grant.
    OutOfBounds,
    /// The grant lacks the right for that operation.
    NotPermitted,
    /// An atomic word does not start at a multiple of 8 bytes.
    Misaligned,
    /// The grant has ended, or the handle is not one of this connection's.
    Revoked,
    /// An adapter's atomic may or may not have been applied.
    OutcomeUnknown,
    /// A value could not be encoded, or decoded as the expected type.
    Codec,
    /// The handler or task panicked.
    Panicked,
    /// This node has shut down.
    Closed,
    /// The handle belongs to the process that this one was forked from.
    Forked,
}

impl Error {
    /// An error that no handler had a part in.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, may_have_run: false, message: message.into() }))
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the handler or the operation may have started. If not, any call is safe to send again.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }

    /// Says what was being done, ahead of the cause.
    #[must_use]
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message);
        self
    }

    /// Says whether the handler may have started.
    #[must_use]
    pub fn with_may_have_run(mut self, may_have_run: bool) -> Self {
        self.0.may_have_run = may_have_run;
        self
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "this node, or the runtime that drove it, has shut down")
    }

    pub(crate) fn draining() -> Self {
        Self::new(ErrorKind::ShuttingDown, "the server is shutting down; call another")
    }

    pub(crate) fn forked() -> Self {
        Self::new(ErrorKind::Forked, "the node belongs to the parent process; start one after fork")
    }

    pub(crate) fn system(doing: &str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Resources, format!("cannot {doing}: {cause}"))
    }

    pub(crate) fn garbage(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format!("the peer broke the protocol: {what}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let kind = match fault.kind {
            FaultKind::Unavailable => ErrorKind::Unavailable,
            FaultKind::Resources => ErrorKind::Resources,
            FaultKind::NoListener | FaultKind::Busy | FaultKind::Lost => ErrorKind::Unreachable,
            FaultKind::Denied => ErrorKind::Refused,
            FaultKind::Garbage => ErrorKind::Protocol,
        };
        Self::new(kind, fault.message)
    }
}

/// Makes a peer's bytes fit for a log line: short, and free of control characters.
pub(crate) fn peer_text(bytes: &[u8]) -> String {
    const LONGEST: usize = 512;
    // A copy first: the peer may still be able to change the bytes after they are validated.
    let bytes = bytes[..bytes.len().min(LONGEST)].to_vec();
    let text = String::from_utf8_lossy(&bytes);
    text.escape_debug().to_string().replace("\\'", "'")
}
