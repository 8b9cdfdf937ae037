//! The future of one call.

use std::{
    hint,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use arrayvec::ArrayVec;

use crate::{
    Connection, DecodeError, EncodeError, Error, ErrorKind, Exchange, Method, Writer,
    engine::{Timeout, request_too_large},
    writer::Room,
};

/// A call, which is sent when it is first polled.
///
/// Dropping it is always safe. If the request has gone, the server is asked to drop the handler,
/// which may have run in part or in full, and any reply is discarded.
#[must_use = "a call does nothing until it is awaited"]
pub struct Call<'c, X: Exchange> {
    /// The arguments, until they are sent.
    exchange: Option<X>,
    /// The engine's number for the call, while it is in flight.
    number: Option<u32>,
    timeout: Timeout,
    connection: &'c Connection,
    method: &'static Method,
}

// The arguments are only ever read through a plain reference.
impl<X: Exchange> Unpin for Call<'_, X> {}

impl<'c, X: Exchange> Call<'c, X> {
    #[inline]
    pub(crate) fn new(connection: &'c Connection, method: &'static Method, exchange: X) -> Self {
        Self {
            exchange: Some(exchange),
            number: None,
            timeout: connection.timeout,
            connection,
            method,
        }
    }

    /// Replaces the connection's timeout for this call. It has no effect after the first poll.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.into();
        self
    }

    /// Returns whether the call has ended already.
    #[inline(always)]
    fn send(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let Connection { engine, peer, .. } = self.connection;
        let exchange = self.exchange.as_ref().expect("a call was polled after it had finished");
        let mut room = Room::new();
        let mut request = Writer::new(&mut room, &engine.pool);
        let encoded = request.write(&self.method.id().to_le_bytes());
        let encoded =
            encoded.map_err(EncodeError::from).and_then(|()| exchange.encode(&mut request));
        self.exchange = None;
        encoded.map_err(|error| unencodable(error, self.connection))?;
        engine.start_call(*peer, self.timeout, &mut request, cx, &mut self.number)
    }

    #[inline(always)]
    fn fail(&self, error: Error) -> Poll<X::Output> {
        Poll::Ready(X::fail(in_context(error, self.method, self.connection)))
    }
}

impl<X: Exchange> Future for Call<'_, X> {
    type Output = X::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<X::Output> {
        let this = self.get_mut();
        let number = loop {
            match this.number {
                Some(number) => break number,
                None => match this.send(cx) {
                    Ok(true) => {}
                    Ok(false) => return Poll::Pending,
                    Err(error) => return this.fail(error),
                },
            }
        };
        let (engine, mut short, mut long) = (&*this.connection.engine, ArrayVec::new(), None);
        let reply = if engine.take_short_reply(number, &mut short) {
            &short[..]
        } else {
            hint::cold_path();
            match ready!(engine.poll_call(number, cx)) {
                Ok(reply) => long.insert(reply).bytes(),
                Err(error) => {
                    this.number = None;
                    return this.fail(error);
                }
            }
        };
        this.number = None;
        match X::decode(reply) {
            Ok(output) => Poll::Ready(output),
            Err(error) => this.fail(undecodable(error)),
        }
    }
}

impl<X: Exchange> Drop for Call<'_, X> {
    #[inline]
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.connection.engine.abandon_call(number);
        }
    }
}

#[cold]
fn in_context(error: Error, method: &Method, connection: &Connection) -> Error {
    error.context(format_args!("{method} to {connection}"))
}

#[cold]
fn unencodable(error: EncodeError, connection: &Connection) -> Error {
    match error {
        EncodeError::TooLarge => request_too_large(connection.engine.pool.longest_body()),
        EncodeError::Invalid(why) => {
            Error::new(ErrorKind::Codec, format!("cannot encode the arguments: {why}"))
        }
    }
}

#[cold]
fn undecodable(DecodeError(why): DecodeError) -> Error {
    let message = format!("cannot read the reply ({why}); do both ends use the same types?");
    Error::new(ErrorKind::Codec, message).with_may_have_run(true)
}
