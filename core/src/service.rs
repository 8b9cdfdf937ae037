//! What core needs to know of typed calls: how to turn them into bytes, and how to run them.

use std::{
    fmt,
    task::{Context, Poll},
};

use crate::{Error, Overflow, Writer};

/// A method of a service. On the wire it is a hash of its name, so its position does not matter.
#[derive(Debug)]
pub struct Method {
    name: &'static str,
    id: u64,
}

impl Method {
    /// The method with this full name, such as `Prices.quote`.
    pub const fn named(name: &'static str) -> Self {
        // FNV-1a.
        let (mut id, mut at) = (0xcbf2_9ce4_8422_2325_u64, 0);
        while at < name.len() {
            id = (id ^ name.as_bytes()[at] as u64).wrapping_mul(0x0100_0000_01b3);
            at += 1;
        }
        Self { name, id }
    }

    /// The full name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// Why a value did not become bytes.
#[derive(Debug)]
pub enum EncodeError {
    /// The writer reported [`Overflow`].
    TooLarge,
    /// The value cannot be encoded, for this reason.
    Invalid(Box<str>),
}

impl From<Overflow> for EncodeError {
    fn from(Overflow: Overflow) -> Self {
        Self::TooLarge
    }
}

/// Why bytes are not a value of the expected type.
#[derive(Debug)]
pub struct DecodeError(pub Box<str>);

/// The caller's side of one call.
pub trait Exchange {
    /// What awaiting the call gives.
    type Output;

    /// Writes the arguments.
    fn encode(&self, request: &mut Writer<'_>) -> Result<(), EncodeError>;

    /// Reads the reply.
    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError>;

    /// The output of a call that failed.
    fn fail(error: Error) -> Self::Output;
}

/// Methods that a node can serve. `#[verbline::service]` implements this.
pub trait Service: Send + Sync + 'static {
    /// The methods that it answers.
    fn methods(&self) -> &'static [Method];

    /// A new handler for one of those methods.
    fn handler(&self, method: &Method) -> Box<dyn Handler + '_>;
}

/// Runs calls of one method, one at a time. Engines reuse handlers, so that a call allocates
/// nothing for its future.
pub trait Handler: Send {
    /// Starts a call and polls it once.
    fn start(
        &mut self,
        request: &[u8],
        cx: &mut Context<'_>,
        reply: &mut Writer<'_>,
    ) -> Poll<Result<(), Box<HandlerError>>>;

    /// Polls a call that was pending.
    fn resume(
        &mut self,
        cx: &mut Context<'_>,
        reply: &mut Writer<'_>,
    ) -> Poll<Result<(), Box<HandlerError>>>;
}

/// Why a [`Handler`] wrote no reply.
#[derive(Debug)]
pub enum HandlerError {
    /// The method did not run, because its arguments could not be read.
    Request(DecodeError),
    /// The method ran, and its result could not be written.
    Reply(EncodeError),
}
