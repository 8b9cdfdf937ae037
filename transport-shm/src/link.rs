//! One link: a ring each way, and the rules by which its ends sleep and wake each other.

use std::{
    mem,
    sync::atomic::Ordering::{Release, SeqCst},
};

use verbline_core::transport::{Events, Fault, FaultKind, LinkId};

use crate::{
    ring::{Reader, Scribbled, Writer},
    system::{Mapping, Socket, fence},
};

pub(crate) type Bell = Mapping<4096>;

pub(crate) struct Link {
    pub(crate) socket: Socket,
    reader: Reader,
    writer: Writer,
    peer_bell: Bell,
    pub(crate) hot: bool,
    /// Whether there was traffic since the last cooling.
    pub(crate) used: bool,
    /// Whether the last poll found a packet.
    streaming: bool,
    /// Whether a ring has changed since the last fence.
    unfenced: bool,
    /// The length of the packet that did not fit.
    refused: Option<usize>,
    /// Why the link ends, once the packets that have arrived are read.
    pub(crate) ending: Option<Box<Fault>>,
    pub(crate) ended: bool,
}

impl Link {
    pub(crate) fn new(socket: Socket, reader: Reader, writer: Writer, peer_bell: Bell) -> Self {
        let (hot, used, streaming, unfenced, ended) = Default::default();
        let (refused, ending) = (None, None);
        Self {
            socket,
            reader,
            writer,
            peer_bell,
            hot,
            used,
            streaming,
            unfenced,
            refused,
            ending,
            ended,
        }
    }

    /// Takes in up to `batch` packets.
    #[inline]
    pub(crate) fn poll(&mut self, id: LinkId, batch: usize, events: &mut dyn Events) {
        if self.reader.peek().is_some() {
            self.receive(id, batch, events);
        } else {
            self.streaming = false;
            if self.unfenced {
                self.fence_and_wake_peer();
            }
            if self.ending.is_some() {
                self.end(id, events);
            }
        }
        if self.refused.is_some_and(|len| self.writer.has_room(len)) {
            self.refused = None;
            events.writable(id);
        }
    }

    #[inline]
    fn receive(&mut self, id: LinkId, batch: usize, events: &mut dyn Events) {
        // Looking behind a lone packet could miss the cache, and its answer would wait for that.
        let budget = if mem::replace(&mut self.streaming, true) { batch } else { 1 };
        for _ in 0..budget {
            match self.reader.read(|packet| events.packet(id, packet)) {
                Ok(true) => {}
                Ok(false) => break,
                Err(Scribbled) => {
                    let fault =
                        Fault::new(FaultKind::Garbage, "its ring holds an impossible length");
                    self.ending = Some(Box::new(fault));
                    return self.end(id, events);
                }
            }
        }
        if budget == 1 {
            self.writer.expect_packet();
        }
        (self.used, self.unfenced) = (true, true);
        if self.reader.must_wake_writer() {
            self.wake_peer();
        }
    }

    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        if !self.writer.has_room(len) {
            self.refused = Some(len);
            return None;
        }
        Some(self.writer.reserve(len))
    }

    #[inline]
    pub(crate) fn commit(&mut self) {
        self.writer.commit();
        self.unfenced = true;
        if self.writer.must_wake_reader() {
            self.wake_peer();
        }
    }

    pub(crate) fn close(self) {
        self.socket.shut_down();
        self.peer_bell.word(0).store(1, Release);
    }

    #[cold]
    fn end(&mut self, id: LinkId, events: &mut dyn Events) {
        if let Some(fault) = self.ending.take() {
            (self.ended, self.refused) = (true, None);
            events.closed(id, *fault);
        }
    }

    /// The check after each change of a ring has no fence, which would wait for the other core. It
    /// misses a peer that fell asleep in that instant. This repeats it when there is time.
    fn fence_and_wake_peer(&mut self) {
        fence(SeqCst);
        self.unfenced = false;
        if self.writer.must_wake_reader() | self.reader.must_wake_writer() {
            self.wake_peer();
        }
    }

    #[cold]
    fn wake_peer(&self) {
        self.socket.send_byte();
        self.peer_bell.word(0).store(1, Release);
    }

    #[inline]
    pub(crate) fn warm(&mut self, id: LinkId, hot: &mut Vec<LinkId>) {
        self.used = true;
        if !self.hot {
            self.hot = true;
            self.reader.ask_to_be_woken(false);
            self.writer.ask_to_be_woken(false);
            hot.push(id);
        }
    }

    /// Returns whether the link can be left to its peer to wake.
    pub(crate) fn try_cool(&mut self) -> bool {
        self.reader.ask_to_be_woken(true);
        self.writer.ask_to_be_woken(self.refused.is_some());
        // Waking a peer that has nothing new would have two idle ends wake each other for ever.
        if self.unfenced {
            self.fence_and_wake_peer();
        } else {
            fence(SeqCst);
        }
        let has_room = self.refused.is_some_and(|len| self.writer.has_room(len));
        self.hot =
            !self.ended && (self.reader.peek().is_some() || has_room || self.ending.is_some());
        !self.hot
    }
}
