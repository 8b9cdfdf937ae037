//! A peer that knows the wire format, and keeps to it only most of the time.

use std::collections::BTreeSet;

use serde::Serialize;
use verbline_core::transport::MIN_PACKET;

use crate::{
    dice::Dice,
    extras::Heard,
    network::End,
    world::{MAX_CALLS, MAX_MESSAGE, TIMEOUT, World},
};

pub const REQUEST: u32 = 1;
pub const REPLY: u32 = 2;
pub const FAILURE: u32 = 3;
pub const CANCEL: u32 = 4;
pub const BEGIN: u32 = 5;
pub const PIECE: u32 = 6;
pub const NOTE: u32 = 9;

const DATA: u32 = 1;
const ACK: u32 = 2;
const GOODBYE: u32 = 3;

const HEADER: usize = 8;
pub const WHOLE: usize = MIN_PACKET - 2 * HEADER;
/// Of bodies: around each limit. The first five fit a frame.
pub const LENGTHS: [usize; 10] =
    [8, 40, 300, 2400, WHOLE, WHOLE + 1, 20_000, MAX_MESSAGE + 64, MAX_MESSAGE + 65, 0];

const HELLO: &[u8] = b"verbline\x02\x01";
const MESSAGE: &[u8] = b"verbline\x02\x03";

/// The size limit, the limit of calls, and the peer and call timeouts in seconds and nanoseconds.
pub type Terms = (u32, u32, (u64, u32), (u64, u32));

/// The reasons that nodes gave for ending sessions, which show how deep the inputs got.
pub type Goodbyes = BTreeSet<String>;

pub struct Rogue<'a> {
    pub dice: Dice<'a>,
    pub end: Option<End>,
    pub sent: u32,
    pub received: u32,
    /// The calls that the node has made and that are not answered.
    pub asked: Vec<u32>,
    pub heard: Heard,
    pub goodbyes: Goodbyes,
    reads: bool,
}

impl<'a> Rogue<'a> {
    pub fn new(dice: Dice<'a>) -> Self {
        let (end, sent, received, asked, heard, goodbyes) = Default::default();
        Self { dice, end, sent, received, asked, heard, goodbyes, reads: true }
    }

    pub fn is_linked(&self) -> bool {
        self.end.as_ref().is_some_and(|end| !end.is_closed())
    }

    pub fn terms(&mut self) -> Terms {
        if !self.dice.one_in(4) {
            return (MAX_MESSAGE as u32, MAX_CALLS as u32, (1, 0), (1, 0));
        }
        let [size, calls, nanoseconds] = [(); 3].map(|()| self.dice.pick(&[0, 1, 9000, u32::MAX]));
        let timeout = (self.dice.pick(&[0, 1, u64::MAX / 2, u64::MAX]), nanoseconds);
        (size, calls, timeout, timeout)
    }

    /// Sends both packets of a handshake, and returns the node's join or welcome.
    pub fn greet(
        &mut self,
        world: &mut World,
        end: End,
        message: impl Serialize,
    ) -> Option<Vec<u8>> {
        self.read();
        end.send(HELLO.into());
        world.settle();
        end.send([MESSAGE, &postcard::to_stdvec(&message).unwrap()].concat());
        world.settle();
        let answer = end.receive().and(end.receive());
        self.end = Some(end);
        Some(answer?.strip_prefix(MESSAGE)?.into())
    }

    pub fn frame(&mut self, kind: u32, call: u32, body: &[u8]) -> Vec<u8> {
        let [kind, len, call] = [kind, body.len() as u32, call].map(|it| self.dice.mostly(it));
        [&kind.to_le_bytes()[..2], &len.to_le_bytes()[..2], &call.to_le_bytes(), body].concat()
    }

    /// The frames of a request or reply. Those of a large one may stop short.
    pub fn message(&mut self, kind: u32, call: u32, body: &[u8]) -> Vec<Vec<u8>> {
        if body.len() <= WHOLE {
            return vec![self.frame(kind, call, body)];
        }
        let len = self.dice.mostly(body.len() as u32).to_le_bytes();
        let mut frames = vec![self.frame(BEGIN, call, &len)];
        frames.extend(body.chunks(WHOLE).map(|piece| self.frame(PIECE, call, piece)));
        if self.dice.one_in(8) {
            frames.pop();
        }
        frames
    }

    /// Does one thing that either end of a session might. `compose` makes the frames of a message.
    pub fn act(&mut self, world: &mut World, compose: &mut dyn FnMut(&mut Self) -> Vec<Vec<u8>>) {
        match self.dice.below(32) {
            0..16 => compose(self).iter().for_each(|frame| self.send(world, DATA, frame)),
            16..21 => self.send_together(world, compose),
            21 | 22 => self.flood(world, compose),
            23 | 24 => self.send(world, ACK, &[]),
            25 => self.send(world, GOODBYE, b"\xff\x1b[2J"),
            26 => self.reads = !self.reads,
            27 => world.wait(TIMEOUT / self.dice.pick(&[10, 3, 1])),
            28 => self.end = None,
            _ => world.call_honestly(self.dice.pick(&[0, 50, 20_000])),
        }
        self.exchange(world);
    }

    /// Mixes the frames of several messages, in as few packets as will hold them.
    fn send_together(
        &mut self,
        world: &mut World,
        compose: &mut dyn FnMut(&mut Self) -> Vec<Vec<u8>>,
    ) {
        let mut frames: Vec<_> =
            (0..=self.dice.below(MAX_CALLS + 2)).flat_map(|_| compose(self)).collect();
        let [first, second] = [(); 2].map(|()| self.dice.below(frames.len()));
        frames.swap(first, second);
        let mut packet = Vec::new();
        for frame in frames {
            if HEADER + packet.len() + frame.len() > MIN_PACKET {
                self.send(world, DATA, &std::mem::take(&mut packet));
            }
            packet.extend(frame);
        }
        self.send(world, DATA, &packet);
    }

    /// Repeats one message under honest headers, perhaps while the drivers are held up.
    fn flood(&mut self, world: &mut World, compose: &mut dyn FnMut(&mut Self) -> Vec<Vec<u8>>) {
        let mut frames = compose(self);
        if let ([frame], true) = (&mut frames[..], self.dice.one_in(2)) {
            *frame = frame.repeat((MIN_PACKET - HEADER) / frame.len());
        }
        world.drivers_held = self.dice.one_in(2);
        let packets = self.dice.pick(&[20, 20, 100, 1500]);
        let dice = std::mem::replace(&mut self.dice, Dice::new(&[]));
        for frame in frames.iter().cycle().take(packets) {
            self.send(world, DATA, frame);
            if !world.drivers_held {
                self.exchange(world);
            }
        }
        (self.dice, world.drivers_held) = (dice, false);
    }

    fn send(&mut self, world: &mut World, kind: u32, body: &[u8]) {
        let [kind_sent, window, number, received] =
            [kind, 64, self.sent, self.received].map(|it| self.dice.mostly(it).to_le_bytes());
        let mut packet = [&kind_sent[..1], &window[..1], &number[..2], &received, body].concat();
        if self.dice.one_in(64) {
            self.dice.damage(&mut packet);
        }
        while self.is_linked() && self.end.as_ref().is_some_and(End::is_full) {
            world.step(TIMEOUT / 200);
        }
        if let Some(end) = self.end.as_ref().filter(|end| !end.is_closed()) {
            end.send(packet);
            self.sent = self.sent.wrapping_add(u32::from(kind == DATA));
        }
    }

    pub fn exchange(&mut self, world: &mut World) {
        if self.is_linked() {
            world.settle();
        }
        if self.reads {
            self.read();
        }
    }

    fn read(&mut self) {
        while let Some(packet) = self.end.as_ref().and_then(End::receive) {
            let (header, mut rest) = packet.split_at(HEADER);
            match header[0].into() {
                DATA => self.received = self.received.wrapping_add(1),
                GOODBYE => drop(self.goodbyes.insert(String::from_utf8_lossy(rest).into())),
                _ => {}
            }
            while u32::from(header[0]) == DATA
                && let Some((&[kind, _, low, high, call @ ..], body)) =
                    rest.split_first_chunk::<HEADER>()
            {
                let frame;
                (frame, rest) = body.split_at(u16::from_le_bytes([low, high]).into());
                match kind.into() {
                    REQUEST | BEGIN => self.asked.push(u32::from_le_bytes(call)),
                    NOTE => self.heard.take_note(frame),
                    _ => {}
                }
            }
        }
    }
}
