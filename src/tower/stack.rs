//! Runs a stack of middleware, and puts its errors in verbline's terms.

use std::{error::Error as StdError, future::poll_fn, iter};

use tower_service::Service;
use verbline_core::{Error, ErrorKind, Request, Response};

pub(super) type BoxError = Box<dyn StdError + Send + Sync>;

/// Any tower service over [`Request`]s that can be cloned for each call. Put a `Buffer` around one
/// that cannot.
pub trait Stack:
    Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<T> Stack for T where
    T: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static
{
}

pub(super) async fn run(mut stack: impl Stack, request: Request) -> Result<Response, BoxError> {
    poll_fn(|cx| stack.poll_ready(cx).map_err(Into::into)).await?;
    stack.call(request).await.map_err(Into::into)
}

/// Keeps the text, and takes the kind of the first cause that has one.
pub(super) fn translate(error: &(dyn StdError + 'static)) -> Error {
    let message = error.to_string();
    for cause in iter::successors(Some(error), |&error| error.source()) {
        if let Some(cause) = cause.downcast_ref::<Error>() {
            return Error::new(cause.kind(), message).with_may_have_run(cause.may_have_run());
        }
        // By their text, which holds for every version of tower and needs none of them.
        match &*cause.to_string() {
            "service overloaded" => return Error::new(ErrorKind::Overloaded, message),
            "request timed out" => return Error::new(ErrorKind::DeadlineExceeded, message),
            _ => {}
        }
    }
    Error::new(ErrorKind::Rejected, message)
}
