//! The future of one call.

use std::{
    mem,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use crate::{
    Connection, DecodeError, EncodeError, Error, ErrorKind, Exchange, Method, Writer,
    buffer::with_scratch,
    driver::Running,
    engine::{Engine, Spin, State, Waiter, request_too_large},
    lock::Guard,
    settings::LONGEST_TIMEOUT,
};

/// A call, which is sent when it is first polled.
///
/// Dropping it is always safe. If the request has gone, the server is asked to drop the handler,
/// which may have run in part or in full, and any reply is discarded.
#[must_use = "a call does nothing until it is awaited"]
pub struct Call<'c, X: Exchange> {
    connection: &'c Connection,
    method: &'static Method,
    progress: Progress<X>,
}

enum Progress<X> {
    Unsent { exchange: X, timeout: Duration },
    Sent { call: u32, spinning: Spinning },
    Finished,
}

/// Whether the caller polls the engine itself, and when it was first seen to.
#[derive(Clone, Copy)]
enum Spinning {
    Since(Option<Instant>),
    No,
}

// The arguments are only ever read through a plain reference.
impl<X: Exchange> Unpin for Call<'_, X> {}

impl<'c, X: Exchange> Call<'c, X> {
    #[inline]
    pub(crate) fn new(connection: &'c Connection, method: &'static Method, exchange: X) -> Self {
        let progress = Progress::Unsent { exchange, timeout: connection.timeout() };
        Self { connection, method, progress }
    }

    /// Replaces the connection's timeout for this call. It has no effect after the first poll.
    pub fn timeout(mut self, limit: Duration) -> Self {
        if let Progress::Unsent { timeout, .. } = &mut self.progress {
            *timeout = limit.min(LONGEST_TIMEOUT);
        }
        self
    }

    /// Leaves the reply in `buffer`.
    #[inline]
    fn advance(&mut self, cx: &mut Context<'_>, buffer: &mut Vec<u8>) -> Poll<Result<(), Error>> {
        let engine = self.connection.engine();
        if engine.birthplace.is_elsewhere() {
            return Poll::Ready(Err(Error::forked()));
        }
        let (state, call, mut spinning) = match &self.progress {
            Progress::Unsent { exchange, timeout } => {
                let mut request = Writer::new(buffer, &engine.pool, engine.longest_body);
                let encoded = request.write(&self.method.id().to_le_bytes());
                encoded
                    .map_err(|_| EncodeError::TooLarge)
                    .and_then(|()| exchange.encode(&mut request))
                    .map_err(|error| unencodable(error, engine))?;
                let timeout = *timeout;
                // Dropping the arguments runs user code, so it comes before the lock.
                self.progress = Progress::Finished;
                let mut state = engine.state.lock();
                let call = state.begin_call(self.connection.peer(), buffer, timeout)?;
                (state, call, Spinning::Since(None))
            }
            Progress::Sent { call, spinning } => (engine.state.lock(), *call, *spinning),
            Progress::Finished => panic!("a call was polled after it had finished"),
        };
        let outcome = await_reply(engine, state, call, &mut spinning, cx, buffer);
        self.progress = Progress::Sent { call, spinning };
        outcome
    }

    #[cold]
    fn failed(&self, error: Error) -> X::Output {
        X::fail(error.context(format_args!("{} to {}", self.method, self.connection)))
    }
}

impl<X: Exchange> Future for Call<'_, X> {
    type Output = X::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<X::Output> {
        let this = self.get_mut();
        with_scratch(&this.connection.engine().pool, |buffer| {
            this.advance(cx, buffer).map(|outcome| {
                this.progress = Progress::Finished;
                outcome
                    .and_then(|()| X::decode(buffer).map_err(undecodable))
                    .unwrap_or_else(|error| this.failed(error))
            })
        })
    }
}

impl<X: Exchange> Drop for Call<'_, X> {
    #[inline]
    fn drop(&mut self) {
        if let Progress::Sent { call, .. } = self.progress {
            abandon(self.connection.engine(), call);
        }
    }
}

#[cold]
fn abandon(engine: &Engine, call: u32) {
    if !engine.birthplace.is_elsewhere() {
        engine.update(|state| state.abandon_call(call));
    }
}

/// Takes the outcome if the call has one, and otherwise arranges for `cx` to be woken.
#[inline]
fn await_reply(
    engine: &Engine,
    mut state: Guard<'_, State>,
    call: u32,
    spinning: &mut Spinning,
    cx: &mut Context<'_>,
    reply: &mut Vec<u8>,
) -> Poll<Result<(), Error>> {
    if !state.is_pending(call) {
        return Poll::Ready(state.finish_call(call, reply));
    }
    let running = Running::now();
    // A driver's own task leaves the polling to it: spinning would hold up its other work.
    if let Spinning::Since(mut since) = mem::replace(spinning, Spinning::No)
        && running.is_none()
        && state.may_spin()
    {
        let outcome = match state.spin(engine, call, &mut since) {
            Spin::Done => Some(Poll::Ready(state.finish_call(call, reply))),
            Spin::Yield => Some(Poll::Pending),
            Spin::Wait => None,
        };
        if let Some(outcome) = outcome {
            let was_parked = state.unpark_after_spin();
            drop(state);
            if was_parked {
                engine.mailbox.raise();
            }
            if outcome.is_pending() {
                *spinning = Spinning::Since(since);
                // Unlike waking ourselves, this does not rouse another worker to steal the task.
                _ = pin!(tokio::task::yield_now()).poll(cx);
            }
            return outcome;
        }
    }
    let waiter = match running.and_then(|running| running.task_of(engine, cx.waker())) {
        Some(task) => Waiter::Task(task),
        None => Waiter::Waker(cx.waker().clone()),
    };
    let replaced = state.wait_for(call, waiter);
    let was_parked = state.unpark();
    drop((state, replaced));
    if was_parked {
        engine.mailbox.raise();
    }
    Poll::Pending
}

#[cold]
fn unencodable(error: EncodeError, engine: &Engine) -> Error {
    match error {
        EncodeError::TooLarge => request_too_large(engine.longest_body),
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
