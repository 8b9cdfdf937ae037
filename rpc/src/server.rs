//! The server's side of a typed method.

use std::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
};

use serde::{Serialize, de::DeserializeOwned};
use verbline_core::{Blob, Error, Handled, Handler, HandlerError, Writer};

use crate::{
    codec::{decode, decode_fields, encode},
    field::Fields,
};

/// A handler that gives the decoded arguments to `method`, and its result to `to_wire`.
pub fn handler<'s, A, F, W>(
    method: impl Fn(A) -> F + Send + 's,
    to_wire: impl Fn(F::Output) -> Result<W, Error> + Send + 's,
) -> Box<dyn Handler + 's>
where
    A: Fields + DeserializeOwned + 's,
    F: Future + Send + 's,
    W: Fields + Serialize,
{
    Box::new(Slot { method, to_wire, future: Box::pin(None), arguments: PhantomData })
}

/// Each call's future is pinned in the place of the one before.
struct Slot<M, T, F, A> {
    method: M,
    to_wire: T,
    future: Pin<Box<Option<F>>>,
    arguments: PhantomData<fn(A)>,
}

impl<M, T, F, A, W> Handler for Slot<M, T, F, A>
where
    M: Fn(A) -> F + Send,
    T: Fn(F::Output) -> Result<W, Error> + Send,
    F: Future + Send,
    A: Fields + DeserializeOwned,
    W: Fields + Serialize,
{
    fn start(
        &mut self,
        request: &[u8],
        blobs: &mut Vec<Blob>,
        cx: &mut Context<'_>,
        reply: &mut Writer<'_>,
    ) -> Poll<Handled> {
        if !blobs.is_empty() {
            // Apart from the usual case, whose arguments then stay in registers.
            std::hint::cold_path();
            let arguments = decode_fields(request, blobs).map_err(HandlerError::Request)?;
            self.future.set(Some((self.method)(arguments)));
            return std::hint::black_box(self as &mut dyn Handler).resume(cx, reply);
        }
        let arguments = decode(request).map_err(HandlerError::Request)?;
        self.future.set(Some((self.method)(arguments)));
        self.resume(cx, reply)
    }

    #[inline(always)]
    fn resume(&mut self, cx: &mut Context<'_>, reply: &mut Writer<'_>) -> Poll<Handled> {
        let future = self.future.as_mut().as_pin_mut().expect("a call has been started");
        let result = (self.to_wire)(ready!(future.poll(cx)));
        self.future.set(None);
        let mut result = result.map_err(HandlerError::Failed)?;
        Poll::Ready(Ok(encode(&mut result, reply).map_err(HandlerError::Reply)?))
    }
}
