//! What the model records when its user does something that a real adapter would punish.

use std::{ffi::c_int, fmt};

/// The kinds of [`Breach`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Rule {
    /// A post to a full queue. A send keeps its slot until its own or a later completion is polled.
    QueueFull,
    /// More requests are outstanding than the CQ could hold if all were flushed.
    CqBudget,
    /// A completion found its CQ full.
    CqOverrun,
    /// An inline send is too long, or is neither a send nor a write.
    Inline,
    /// A QP transition, its attribute mask or a post does not suit the QP's state.
    QpState,
    /// A local buffer is outside its region, or the region lacks a right or has another domain.
    LocalKey,
    /// A memory window was bound or invalidated in a way that its state, QP or region rules out.
    Window,
    /// A buffer was written, posted again or declared reused while the adapter could reach it.
    BufferReused,
    /// A region was deregistered under a posted request, or unmapped while registered.
    BufferFreed,
    /// A message found no receive posted, and [`Config::forbid_rnr`](crate::Config) is set.
    ReceiverNotReady,
    /// A QP that still has rdma_cm's RNR timer stalled its peer for 655 ms.
    RnrTimer,
    /// A read or an atomic was posted with a depth of zero, or of more than the peer accepts.
    ReadDepth,
    /// An object was destroyed under an event that was not acknowledged, or one was acked twice.
    UnacknowledgedEvent,
    /// An object was destroyed before its children, or a QP before it had drained.
    TeardownOrder,
    /// A QP was destroyed or reset with completions that had not been polled.
    DroppedCompletions,
    /// A destroyed object was used.
    UseAfterDestroy,
    /// Private data exceeds what its message carries.
    PrivateData,
    /// An rdma_cm call does not suit the state of its id or of the QP that it names.
    CmState,
    /// A read of an empty, blocking descriptor would never return on the virtual clock.
    WouldBlock,
    /// An argument that no adapter accepts.
    InvalidArgument,
    /// A feature that the model lacks.
    NotModelled,
}

/// One violation of the verbs contract.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breach {
    /// The rule that was broken.
    pub rule: Rule,
    /// The offender, counting the fabric's processes from 0.
    pub process: usize,
    /// What happened.
    pub detail: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} broke {:?}: {}", self.process, self.rule, self.detail)
    }
}

/// Why a call fails. The entry point records the breach, if there is one.
pub(crate) struct Refusal {
    pub errno: c_int,
    pub breach: Option<(Rule, String)>,
}

pub(crate) type Outcome<T = ()> = Result<T, Refusal>;

impl Rule {
    /// Fails a call that broke this rule.
    pub(crate) fn refuse<T>(self, errno: c_int, detail: impl Into<String>) -> Outcome<T> {
        Err(Refusal { errno, breach: Some((self, detail.into())) })
    }
}

/// Fails a call through no fault of the caller.
pub(crate) fn fail<T>(errno: c_int) -> Outcome<T> {
    Err(Refusal { errno, breach: None })
}

/// Refuses an argument that no adapter accepts.
pub(crate) fn require(valid: bool, otherwise: &str) -> Outcome {
    if valid { Ok(()) } else { Rule::InvalidArgument.refuse(libc::EINVAL, otherwise) }
}
