//! What core needs to know of typed calls: how to turn them into bytes, and how to run them.

use std::task::{Context, Poll};

use crate::{Blob, Error, ErrorKind, Method, Overflow, Writer, wire::too_large};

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

    /// Whether the method is a notification.
    const NOTIFIES: bool = false;

    /// Writes the arguments, and may give away their byte strings.
    fn encode(&mut self, request: &mut Writer<'_>) -> Result<(), EncodeError>;

    /// Reads the reply.
    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError>;

    /// Reads a reply that may have blobs.
    fn decode_with_blobs(reply: &[u8], blobs: &mut Vec<Blob>) -> Result<Self::Output, DecodeError> {
        let unexpected = || Err(DecodeError("it has an unexpected blob".into()));
        if blobs.is_empty() { Self::decode(reply) } else { unexpected() }
    }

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
        blobs: &mut Vec<Blob>,
        cx: &mut Context<'_>,
        reply: &mut Writer<'_>,
    ) -> Poll<Handled>;

    /// Polls a call that was pending.
    fn resume(&mut self, cx: &mut Context<'_>, reply: &mut Writer<'_>) -> Poll<Handled>;
}

/// Whether a [`Handler`] wrote its reply.
pub type Handled = Result<(), Box<HandlerError>>;

/// Why a [`Handler`] wrote no reply.
#[derive(Debug)]
pub enum HandlerError {
    /// The method did not run, because its arguments could not be read.
    Request(DecodeError),
    /// The method ran, and its result could not be written.
    Reply(EncodeError),
    /// Middleware or a stream ended the call. The caller gets the text, and the kind if the wire has
    /// a code for it.
    Failed(Error),
}

impl HandlerError {
    /// What the caller is told.
    pub(crate) fn into_error(self, longest_body: usize) -> Error {
        let (kind, message, may_have_run) = match self {
            Self::Request(DecodeError(why)) => {
                (ErrorKind::Codec, format!("the server cannot read the arguments: {why}"), false)
            }
            Self::Reply(EncodeError::Invalid(why)) => {
                (ErrorKind::Codec, format!("the server cannot encode the result: {why}"), true)
            }
            Self::Reply(EncodeError::TooLarge) => {
                (ErrorKind::TooLarge, too_large("reply", longest_body), true)
            }
            Self::Failed(error) => return error,
        };
        Error::new(kind, message).with_may_have_run(may_have_run)
    }
}
