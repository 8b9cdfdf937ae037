//! The caller's side of a typed method.

use std::marker::PhantomData;

use serde::Serialize;
use verbline_core::{DecodeError, EncodeError, Error, Exchange, Writer};

use crate::{
    codec::{decode, encode},
    field::{Field, Message},
};

/// The error of a method that returns a `Result`.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError<E> {
    /// The handler ran and returned this error.
    #[error("{0}")]
    Application(E),
    /// The call itself failed.
    #[error(transparent)]
    Rpc(Error),
}

/// Takes a `Result` apart by type, so that aliases of it work too.
#[diagnostic::on_unimplemented(message = "`{Self}` is named `Result` and is not one")]
pub trait Outcome {
    /// The type of success.
    type Ok;
    /// The type of failure.
    type Err;
}

impl<T, E> Outcome for Result<T, E> {
    type Ok = T;
    type Err = E;
}

/// A call with arguments `A` of a method that returns `R`.
pub struct Plain<A, R>(pub A, pub PhantomData<fn() -> R>);

/// A call of a method that returns a `Result`, which merges with the call's own.
pub struct Fallible<A, R>(pub A, pub PhantomData<fn() -> R>);

impl<A: Serialize, R: Message> Exchange for Plain<A, R> {
    type Output = Result<R, Error>;

    #[inline]
    fn encode(&self, request: &mut Writer<'_>) -> Result<(), EncodeError> {
        encode(&self.0, request)
    }

    #[inline(always)]
    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError> {
        decode(reply).map(|Field(value)| Ok(value))
    }

    fn fail(error: Error) -> Self::Output {
        Err(error)
    }
}

impl<A: Serialize, T: Message, E: Message> Exchange for Fallible<A, Result<T, E>> {
    type Output = Result<T, CallError<E>>;

    #[inline]
    fn encode(&self, request: &mut Writer<'_>) -> Result<(), EncodeError> {
        encode(&self.0, request)
    }

    #[inline(always)]
    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError> {
        let result: Result<Field<T>, E> = decode(reply)?;
        Ok(result.map(|Field(value)| value).map_err(CallError::Application))
    }

    fn fail(error: Error) -> Self::Output {
        Err(CallError::Rpc(error))
    }
}
