//! The server's side of a streaming method.

use verbline_core::{Context, Error, ErrorKind, Pipe};

use super::{
    Streaming,
    flow::{Inflow, pour},
};
use crate::field::Message;

/// Closes the pipe as the handler ends, however it does, and so before the call is answered.
struct Accepted(Pipe);

impl Accepted {
    fn new() -> Result<Self, Error> {
        let outside = || Error::new(ErrorKind::Config, "a stream is served only inside its call");
        Context::current().ok_or_else(outside)?.accept_pipe().map(Self)
    }

    fn items<U: Message>(&self) -> Streaming<U> {
        Inflow::new(self.0.clone(), false).into_stream()
    }
}

impl Drop for Accepted {
    fn drop(&mut self) {
        self.0.close(Error::new(ErrorKind::Aborted, "the call ended before its stream"));
    }
}

/// Runs a method that takes a stream and returns a value.
pub async fn upload<U: Message, F: Future>(
    method: impl FnOnce(Streaming<U>) -> F,
) -> Result<F::Output, Error> {
    let accepted = Accepted::new()?;
    Ok(method(accepted.items()).await)
}

/// Runs a method that returns a stream or its own error, and sends that stream.
pub async fn download<U: Message, T: Message, E, F>(
    method: impl FnOnce(Streaming<U>) -> F,
) -> Result<Option<E>, Error>
where
    F: Future<Output = Result<Streaming<T>, E>>,
{
    let accepted = Accepted::new()?;
    let items = match method(accepted.items()).await {
        Ok(items) => items,
        Err(error) => return Ok(Some(error)),
    };
    let poured = pour(&accepted.0, items, vec![0]).await;
    // The source's own kind would pass for one of this call's, such as a refusal to start it.
    poured.map(|()| None).map_err(|error| {
        let is_ours = matches!(error.kind(), ErrorKind::Codec | ErrorKind::TooLarge);
        let kind = if is_ours { error.kind() } else { ErrorKind::Aborted };
        Error::new(kind, format!("the server's stream failed: {error}")).with_may_have_run(true)
    })
}
