//! The byte streams of streaming calls, and their credit.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    task::{Poll, Waker},
};

use rustc_hash::FxHashMap;

use super::{Caller, Inbox, PeerKey, State, Timeout, peers::Hub};
use crate::{
    Body, Error, ErrorKind, Writer,
    pipe::Waiters,
    session::{Lanes, Session},
    settings::LONGEST_TIMEOUT,
    wire::{Frame, FrameKind, Violation},
};

/// What a stream that nobody reads can make its receiver hold.
const FIRST_WINDOW: usize = 32 * 1024;
/// A window doubles up to this while its reader keeps up.
const LARGEST_WINDOW: usize = 1 << 20;
/// Bounds how long one write holds the engine.
const LONGEST_WRITE: usize = 128 * 1024;

pub(super) struct PipeState {
    peer: PeerKey,
    call: u32,
    /// At the client, where the pipe holds the call's slot.
    owns_call: bool,
    /// The time for the server's turns, until its first byte. `None` if the call has a deadline.
    turn_timeout: Option<Timeout>,
    waiters: Arc<Waiters>,
    /// Why the pipe is cut off from its peer.
    closed: Option<Error>,

    incoming: Vec<u8>,
    incoming_ended: bool,
    window: usize,
    /// What the peer may still send, and the credit that it has not been told of.
    allowed: usize,
    owed: usize,

    accepted: bool,
    credit: usize,
    /// One piece that the link has not taken.
    unsent: Vec<u8>,
    ending: Ending,
    /// Whether it is in [`PeerPipes::waiting`].
    waiting: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Open,
    Due,
    Sent,
}

/// The open pipes of one peer.
#[derive(Default)]
pub(super) struct PeerPipes {
    by_call: FxHashMap<u32, u32>,
    /// Those with something for the link, which take turns.
    waiting: VecDeque<u32>,
}

impl PeerPipes {
    pub(super) fn are_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl PipeState {
    fn new(peer: PeerKey, call: u32, owns_call: bool, waiters: Arc<Waiters>) -> Self {
        // The server may send at once. The client waits to be accepted, by its first credit.
        let (allowed, owed) = if owns_call { (FIRST_WINDOW, 0) } else { (0, FIRST_WINDOW) };
        Self {
            peer,
            call,
            owns_call,
            turn_timeout: None,
            waiters,
            closed: None,
            incoming: Vec::new(),
            incoming_ended: false,
            window: FIRST_WINDOW,
            allowed,
            owed,
            accepted: !owns_call,
            credit: owed,
            unsent: Vec::new(),
            ending: Ending::Open,
            waiting: false,
        }
    }

    /// Sends what is due, and returns whether the link took it all.
    fn send(&mut self, session: &mut Session, lanes: &mut Lanes) -> bool {
        let call = self.call;
        let mut send = |kind, body: &[u8]| session.send_apart(lanes, Frame { kind, call, body });
        if self.owed >= self.window / 4 {
            if !send(FrameKind::Credit, &(self.owed as u32).to_le_bytes()) {
                return false;
            }
            self.allowed += mem::take(&mut self.owed);
        }
        if !self.unsent.is_empty() && !send(FrameKind::Data, &self.unsent) {
            return false;
        }
        self.unsent.clear();
        if self.ending == Ending::Due && send(FrameKind::Data, &[]) {
            self.ending = Ending::Sent;
        }
        self.ending != Ending::Due
    }

    fn cut_off(&mut self, why: Error, inbox: &mut Inbox) {
        self.closed = Some(why);
        inbox.wakers.push(self.waiters.clone().into());
    }
}

impl Hub {
    fn add_pipe(&mut self, pipe: PipeState) -> u32 {
        let (peer, call) = (pipe.peer.index, pipe.call);
        let index = self.pipes.insert(pipe) as u32;
        let pipes = &mut self.peers[peer as usize].extras.get_or_insert_default().pipes;
        if let Some(ousted) = pipes.by_call.insert(call, index) {
            pipes.waiting.retain(|&waiting| waiting != ousted);
            let why = Error::garbage("it reused the number of an open stream");
            self.pipes[ousted as usize].cut_off(why, &mut self.inbox);
        }
        index
    }

    /// The streaming calls that this engine has made and that are still running.
    pub(super) fn open_streams(&mut self) -> usize {
        let own = self.pipes.iter().filter(|(_, pipe)| pipe.owns_call);
        own.filter(|(_, pipe)| self.calls.slot(pipe.call).is_pending()).count()
    }

    pub(super) fn close_pipes(&mut self, pipes: PeerPipes, why: &Error) {
        for index in pipes.by_call.into_values() {
            self.pipes[index as usize]
                .cut_off(why.clone().with_may_have_run(true), &mut self.inbox);
        }
    }

    /// A frame for a pipe that is not open crossed its closing, and means nothing.
    pub(super) fn handle_pipe_frame(
        &mut self,
        peer: u32,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let extras = self.peers[peer as usize].extras.as_ref();
        let Some(&index) = extras.and_then(|extras| extras.pipes.by_call.get(&frame.call)) else {
            return Ok(());
        };
        let pipe = &mut self.pipes[index as usize];
        if frame.kind == FrameKind::Credit {
            let credit = frame.body.try_into().map_err(|_| "a stream's credit has no amount")?;
            pipe.credit = pipe.credit.saturating_add(u32::from_le_bytes(credit) as usize);
            if !mem::replace(&mut pipe.accepted, true) && pipe.turn_timeout.is_some() {
                self.calls.retime(pipe.call, LONGEST_TIMEOUT.into());
            }
            self.inbox.wakers.extend(pipe.waiters.writer.take());
            return Ok(());
        }
        let allowed = pipe.allowed.checked_sub(frame.body.len()).filter(|_| !pipe.incoming_ended);
        pipe.allowed = allowed.ok_or("a stream went beyond its credit or its end")?;
        if pipe.turn_timeout.take().is_some() {
            self.calls.retime(pipe.call, LONGEST_TIMEOUT.into());
        }
        crate::buffer::append(&mut pipe.incoming, frame.body);
        pipe.incoming_ended = frame.body.is_empty();
        self.inbox.wakers.extend(pipe.waiters.reader.take());
        Ok(())
    }
}

impl State {
    pub(crate) fn open_pipe(
        &mut self,
        peer: PeerKey,
        request: &mut Writer<'_>,
        timeout: Timeout,
        per_turn: bool,
        waiters: Arc<Waiters>,
    ) -> Result<u32, Error> {
        let call = self.send_or_queue_call(peer.index, request, timeout, false)?;
        self.hub.calls.slot(call).waker = Some(waiters.clone().into());
        // A stream can last for ever, and must not keep other calls from counting as alone.
        self.hub.calls.wanted -= 1;
        request.discard();
        let turn_timeout = per_turn.then_some(timeout);
        Ok(self
            .hub
            .add_pipe(PipeState { turn_timeout, ..PipeState::new(peer, call, true, waiters) }))
    }

    pub(crate) fn accept_pipe(
        &mut self,
        caller: Caller,
        waiters: Arc<Waiters>,
    ) -> Result<u32, Error> {
        if self.hub.peer(caller.peer).is_none() {
            return Err(Error::new(ErrorKind::PeerLost, "the caller has gone"));
        }
        let index = self.hub.add_pipe(PipeState::new(caller.peer, caller.call, false, waiters));
        self.send_pipe(index);
        Ok(index)
    }

    /// How the call ended, if it has: well, once the server has replied.
    fn pipe_outcome(&mut self, index: u32) -> Option<Result<(), Error>> {
        let pipe = &self.hub.pipes[index as usize];
        let of_call = pipe.owns_call.then(|| self.hub.calls.slot(pipe.call).ending());
        of_call.flatten().or_else(|| pipe.closed.clone().map(Err))
    }

    pub(crate) fn poll_pipe_accepted(&mut self, index: u32) -> Poll<Result<(), Error>> {
        match self.hub.pipes[index as usize].accepted {
            true => Poll::Ready(Ok(())),
            false => self.poll_pipe_closed(index),
        }
    }

    pub(crate) fn poll_pipe_closed(&mut self, index: u32) -> Poll<Result<(), Error>> {
        self.pipe_outcome(index).map_or(Poll::Pending, Poll::Ready)
    }

    pub(crate) fn take_pipe_reply(&mut self, index: u32) -> Poll<Result<Body, Error>> {
        let call = self.hub.pipes[index as usize].call;
        self.poll_pipe_closed(index).map_ok(|()| self.hub.calls.slot(call).take_body())
    }

    pub(crate) fn read_pipe(&mut self, index: u32, into: &mut Vec<u8>) -> Poll<Result<(), Error>> {
        let pipe = &mut self.hub.pipes[index as usize];
        if pipe.incoming.is_empty() {
            return if pipe.incoming_ended {
                Poll::Ready(Ok(()))
            } else {
                self.poll_pipe_closed(index)
            };
        }
        mem::swap(into, &mut pipe.incoming);
        pipe.owed += into.len();
        if pipe.allowed <= pipe.window / 2 && pipe.window < LARGEST_WINDOW {
            pipe.owed += pipe.window;
            pipe.window *= 2;
        }
        if pipe.owed >= pipe.window / 4 && self.pipe_outcome(index).is_none() {
            self.send_pipe(index);
        }
        Poll::Ready(Ok(()))
    }

    /// With no bytes, waits only for the link to take the earlier ones.
    pub(crate) fn write_pipe(&mut self, index: u32, bytes: &[u8]) -> Poll<Result<usize, Error>> {
        let pipe = &self.hub.pipes[index as usize];
        if bytes.is_empty() && pipe.unsent.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let finished = (pipe.ending != Ending::Open && !bytes.is_empty()).then_some(Ok(()));
        if let Some(outcome) = finished.or_else(|| self.pipe_outcome(index)) {
            let over = Error::new(ErrorKind::Aborted, "the stream has ended");
            return Poll::Ready(outcome.and(Err(over.with_may_have_run(true))));
        }
        let pipe = &mut self.hub.pipes[index as usize];
        let session = &mut self.hub.peers[pipe.peer.index as usize].session;
        if !pipe.unsent.is_empty() || pipe.credit == 0 {
            session.channel.traffic.stalls += u64::from(pipe.credit == 0);
            return Poll::Pending;
        }
        let (mut written, call) = (0, pipe.call);
        for body in bytes[..bytes.len().min(pipe.credit).min(LONGEST_WRITE)].chunks(session.piece())
        {
            written += body.len();
            if !session.send_apart(&mut self.lanes, Frame { kind: FrameKind::Data, call, body }) {
                pipe.unsent.extend_from_slice(body);
                break;
            }
        }
        pipe.credit -= written;
        self.send_pipe(index);
        Poll::Ready(Ok(written))
    }

    pub(crate) fn finish_pipe(&mut self, index: u32) -> Poll<Result<(), Error>> {
        if self.hub.pipes[index as usize].ending == Ending::Open
            && self.pipe_outcome(index).is_none()
        {
            let pipe = &mut self.hub.pipes[index as usize];
            pipe.ending = Ending::Due;
            pipe.turn_timeout.inspect(|&timeout| self.hub.calls.retime(pipe.call, timeout));
            self.send_pipe(index);
        }
        match self.hub.pipes[index as usize].ending {
            Ending::Sent => Poll::Ready(Ok(())),
            _ => self.poll_pipe_closed(index),
        }
    }

    pub(crate) fn close_pipe(&mut self, index: u32, why: Error) {
        let hub = &mut self.hub;
        let pipe = &mut hub.pipes[index as usize];
        if pipe.closed.is_some() {
            return;
        }
        let extras = hub.peers[pipe.peer.index as usize].extras.as_mut().expect("it has a pipe");
        extras.pipes.by_call.remove(&pipe.call);
        if pipe.waiting {
            extras.pipes.waiting.retain(|&waiting| waiting != index);
        }
        pipe.cut_off(why.clone(), &mut hub.inbox);
        if let Some(call) = pipe.owns_call.then_some(pipe.call) {
            self.give_up_call(call, why);
        }
    }

    /// Returns the waker of the pipe's call.
    pub(crate) fn remove_pipe(&mut self, index: u32) -> Option<Waker> {
        self.close_pipe(index, Error::new(ErrorKind::Aborted, "the stream was dropped"));
        let pipe = self.hub.pipes.remove(index as usize);
        self.hub.calls.wanted += u32::from(pipe.owns_call);
        pipe.owns_call.then(|| self.abandon_call(pipe.call)).flatten()
    }

    /// Sends what an open pipe has due, or gives it a place in the queue for the link.
    fn send_pipe(&mut self, index: u32) {
        let hub = &mut self.hub;
        let pipe = &mut hub.pipes[index as usize];
        let peer = &mut hub.peers[pipe.peer.index as usize];
        if !pipe.waiting && !pipe.send(&mut peer.session, &mut self.lanes) {
            pipe.waiting = true;
            peer.extras.as_mut().expect("it has a pipe").pipes.waiting.push_back(index);
        }
        peer.flush_later(pipe.peer.index, &mut hub.unflushed);
    }

    /// Gives the first `turns` waiting pipes a turn, and returns whether more could have one.
    pub(super) fn flush_pipes(&mut self, peer: u32, turns: usize) -> bool {
        let peer = &mut self.hub.peers[peer as usize];
        let Some(waiting) = peer.extras.as_mut().map(|extras| &mut extras.pipes.waiting) else {
            return false;
        };
        for _ in 0..turns {
            let Some(&index) = waiting.front() else { break };
            let pipe = &mut self.hub.pipes[index as usize];
            if !pipe.send(&mut peer.session, &mut self.lanes) {
                return false;
            }
            pipe.waiting = false;
            waiting.pop_front();
            self.hub.inbox.wakers.extend(pipe.waiters.writer.take());
        }
        !waiting.is_empty()
    }
}
