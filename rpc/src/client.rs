//! The caller's side of a typed method.

use std::marker::PhantomData;

use serde::Serialize;
use verbline_core::{Blob, DecodeError, EncodeError, Error, Exchange, Writer};

use crate::{
    codec::{decode, decode_fields, encode},
    field::{Field, Fields, Message},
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

/// A notification with arguments `A`.
pub struct Notify<A, R>(pub A, pub PhantomData<fn() -> R>);

impl<A: Fields + Serialize, R: Message> Exchange for Plain<A, R> {
    type Output = Result<R, Error>;

    #[inline]
    fn encode(&mut self, request: &mut Writer<'_>) -> Result<(), EncodeError> {
        encode(&mut self.0, request)
    }

    #[inline(always)]
    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError> {
        decode(reply).map(|Field(value)| Ok(value))
    }

    fn decode_with_blobs(reply: &[u8], blobs: &mut Vec<Blob>) -> Result<Self::Output, DecodeError> {
        decode_fields(reply, blobs).map(|Field(value)| Ok(value))
    }

    fn fail(error: Error) -> Self::Output {
        Err(error)
    }
}

impl<A: Fields + Serialize, T: Message, E: Message> Exchange for Fallible<A, Result<T, E>> {
    type Output = Result<T, CallError<E>>;

    #[inline]
    fn encode(&mut self, request: &mut Writer<'_>) -> Result<(), EncodeError> {
        encode(&mut self.0, request)
    }

    #[inline(always)]
    fn decode(reply: &[u8]) -> Result<Self::Output, DecodeError> {
        decode(reply).map(merged)
    }

    fn decode_with_blobs(reply: &[u8], blobs: &mut Vec<Blob>) -> Result<Self::Output, DecodeError> {
        decode_fields(reply, blobs).map(merged)
    }

    fn fail(error: Error) -> Self::Output {
        Err(CallError::Rpc(error))
    }
}

impl<A: Fields + Serialize> Exchange for Notify<A, ()> {
    type Output = Result<(), Error>;

    const NOTIFIES: bool = true;

    fn encode(&mut self, request: &mut Writer<'_>) -> Result<(), EncodeError> {
        encode(&mut self.0, request)
    }

    fn decode(_: &[u8]) -> Result<Self::Output, DecodeError> {
        Ok(Ok(()))
    }

    fn fail(error: Error) -> Self::Output {
        Err(error)
    }
}

#[inline(always)]
fn merged<T, E>(result: Result<Field<T>, E>) -> Result<T, CallError<E>> {
    result.map(|Field(value)| value).map_err(CallError::Application)
}
