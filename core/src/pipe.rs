//! One end of the two byte streams of a streaming call.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use atomic_waker::AtomicWaker;

use crate::{
    Body, Connection, Error, Method, Task, Writer,
    engine::{Caller, Engine, State},
};

/// An ordered byte stream each way, with back-pressure of its own. Clones share the end, and one
/// task may read while another writes.
///
/// A call without a deadline is timed only until it is accepted, and from the end of the client's
/// stream until the server's first byte or reply.
///
/// It closes when the last clone is dropped. At the client that cancels the call, if it is open.
#[derive(Clone)]
pub struct Pipe(Arc<End>);

struct End {
    engine: Arc<Engine>,
    index: u32,
    waiters: Arc<Waiters>,
    /// At the client: the call that the pipe belongs to.
    call: Option<Origin>,
}

struct Origin {
    connection: Connection,
    method: &'static Method,
}

/// Waking this wakes both.
#[derive(Default)]
pub(crate) struct Waiters {
    pub(crate) reader: AtomicWaker,
    pub(crate) writer: AtomicWaker,
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.reader.wake();
        self.writer.wake();
    }
}

impl Pipe {
    pub(crate) fn open(
        connection: &Connection,
        method: &'static Method,
        whole_call: Option<Duration>,
        request: &mut Writer<'_>,
    ) -> Result<Self, Error> {
        let (engine, waiters) = (connection.engine.clone(), Arc::<Waiters>::default());
        engine.seal(Some(connection.peer), request)?;
        let index = engine.update_unless_forked(|state| {
            let timeout = whole_call.unwrap_or(connection.timeout()).into();
            state.open_pipe(
                connection.peer,
                request,
                timeout,
                whole_call.is_none(),
                waiters.clone(),
            )
        })?;
        let call = Some(Origin { connection: connection.clone(), method });
        Ok(Self(Arc::new(End { engine, index, waiters, call })))
    }

    pub(crate) fn accept(engine: &Arc<Engine>, caller: Caller) -> Result<Self, Error> {
        let waiters = Arc::<Waiters>::default();
        let index =
            engine.update_unless_forked(|state| state.accept_pipe(caller, waiters.clone()))?;
        Ok(Self(Arc::new(End { engine: engine.clone(), index, waiters, call: None })))
    }

    pub(crate) fn poll_accepted(&self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll(&self.0.waiters.writer, cx, State::poll_pipe_accepted)
    }

    /// Swaps the empty `buffer` for the bytes that have arrived. It stays empty at the end of the
    /// stream.
    pub fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut Vec<u8>) -> Poll<Result<(), Error>> {
        assert!(buffer.is_empty(), "bytes that were read before would be lost");
        self.poll(&self.0.waiters.reader, cx, |state, pipe| state.read_pipe(pipe, buffer))
    }

    /// Sends the start of `bytes`, at least one if there are any, and returns how many.
    pub fn poll_write(&self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize, Error>> {
        self.poll(&self.0.waiters.writer, cx, |state, pipe| state.write_pipe(pipe, bytes))
    }

    /// Waits until the link has taken all that was written.
    pub fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_write(cx, &[]).map_ok(drop)
    }

    /// Ends this direction after what was written, and waits until the link has taken that.
    pub fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.poll(&self.0.waiters.writer, cx, State::finish_pipe)
    }

    /// Waits until nothing more can be written, because the call is over. It counts as a writer.
    pub fn poll_closed(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(&self.0.waiters.writer, cx, State::poll_pipe_closed).map(drop)
    }

    /// At the client: takes the handler's reply. It counts as a reader.
    pub fn poll_reply(&self, cx: &mut Context<'_>) -> Poll<Result<Body, Error>> {
        self.poll(&self.0.waiters.reader, cx, State::take_pipe_reply).map_ok(|mut body| {
            body.rejoin(&self.0.engine.pool);
            body
        })
    }

    /// Closes this end for all its clones. Once they have read what has arrived, they get `why`.
    pub fn close(&self, why: Error) {
        self.0.update(|state, pipe| state.close_pipe(pipe, why));
    }

    /// Counts an error of the call, and names the call in it.
    pub fn blame(&self, error: Error) -> Error {
        match &self.0.call {
            Some(Origin { connection, method, .. }) => connection.blame(error, method),
            None => error,
        }
    }

    /// The most bytes that this node takes in one message.
    pub fn longest_message(&self) -> usize {
        self.0.engine.pool.longest_body()
    }

    /// Runs `future` on the driver of the pipe's engine.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        Task::spawn(&self.0.engine, future);
    }

    fn poll<T>(
        &self,
        waiter: &AtomicWaker,
        cx: &mut Context<'_>,
        attempt: impl FnOnce(&mut State, u32) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        // Before locking, since this may drop the waker of another task.
        waiter.register(cx.waker());
        self.0.update(attempt).unwrap_or_else(|| Poll::Ready(Err(Error::forked())))
    }
}

impl End {
    fn update<R>(&self, change: impl FnOnce(&mut State, u32) -> R) -> Option<R> {
        self.engine.update_unless_forked(|state| Ok(change(state, self.index))).ok()
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let _dropped_after_the_lock: Option<Option<Waker>> = self.update(State::remove_pipe);
    }
}

impl fmt::Debug for Pipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pipe")
    }
}
