//! Settles a call's deadline, trace context and metadata from the call, its connection and the
//! handler that makes it.

use std::time::Duration;

use crate::{
    Body, Connection, EncodeError, Error, ErrorKind, Metadata, Method, MethodKind, Request,
    TraceContext, Writer, context::Scope, engine::request_too_large, envelope::Envelope,
    request::time_left, settings::LONGEST_TIMEOUT, writer::Room,
};

/// What a connection or a call has been told.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs)]
pub struct Options {
    pub timeout: Option<Duration>,
    pub trace: Option<TraceContext>,
    pub metadata: Metadata,
}

impl Connection {
    /// What calls through this handle start from.
    #[doc(hidden)]
    pub fn options(&self) -> Options {
        self.options.as_deref().cloned().unwrap_or_default()
    }

    /// Encodes a call, with what it inherits from any handler that is running.
    #[doc(hidden)]
    pub fn request(
        &self,
        method: &'static Method,
        options: Options,
        encode: impl FnOnce(&mut Writer<'_>) -> Result<(), EncodeError>,
    ) -> Result<Request, Error> {
        let build = || {
            method.id()?;
            let (Envelope { timeout, trace, metadata }, _) = self.envelope(method, options)?;
            let deadline = timeout.map(|timeout| (self.engine.clock)() + timeout);
            Ok(Request { deadline, trace, metadata, ..Request::new(method, self.encode(encode)?) })
        };
        build().map_err(|error| self.blame(error, method))
    }

    /// Returns the envelope, and how long this end waits.
    pub(crate) fn envelope(
        &self,
        method: &Method,
        Options { timeout, trace, metadata }: Options,
    ) -> Result<(Envelope, Duration), Error> {
        let (deadline, inherited_trace) = Scope::inheritance();
        // A notification is not waited for, so it may outlast the handler that sends it.
        let deadline = deadline.filter(|_| method.kind() != MethodKind::Notification);
        let left = deadline.map(|at| time_left(at, (self.engine.clock)())).transpose()?;
        let usual = (method.kind() != MethodKind::Streaming).then(|| self.timeout());
        let timeout = timeout.or(usual).into_iter().chain(left).min();
        let timeout = timeout.map(|timeout| timeout.min(LONGEST_TIMEOUT));
        let envelope = Envelope { timeout, trace: trace.or(inherited_trace), metadata };
        envelope.check()?;
        Ok((envelope, timeout.unwrap_or(LONGEST_TIMEOUT)))
    }

    fn encode(
        &self,
        encode: impl FnOnce(&mut Writer<'_>) -> Result<(), EncodeError>,
    ) -> Result<Body, Error> {
        let mut room = Room::new();
        let mut writer = Writer::new(&mut room, &self.engine.pool);
        let body = encode(&mut writer).and_then(|()| Ok(writer.take()?));
        body.map_err(|error| self.unencodable(error))
    }

    #[cold]
    pub(crate) fn unencodable(&self, error: EncodeError) -> Error {
        match error {
            EncodeError::TooLarge => request_too_large(self.engine.pool.longest_body()),
            EncodeError::Invalid(why) => {
                Error::new(ErrorKind::Codec, format!("cannot encode the arguments: {why}"))
            }
        }
    }

    /// Counts a failed call, and names it in the error.
    #[cold]
    #[doc(hidden)]
    pub fn blame(&self, error: Error, method: &'static Method) -> Error {
        if !self.engine.birthplace.is_elsewhere() {
            self.engine.state.lock().count_failed_call(method, error.kind());
        }
        let error = match method.signature() {
            Ok(ours) if error.kind() == ErrorKind::TypeMismatch => {
                error.context(format_args!("this end has {}", ours.text))
            }
            _ => error,
        };
        tracing::debug!(%method, peer = %self, %error, "a call failed");
        error.context(format_args!("{method} to {self}"))
    }
}
