//! What a rogue says of streams and of memory, at either end.

use postcard::{take_from_bytes, to_stdvec};
use serde::Serialize;
use verbline_core::MemoryHandle;

use crate::rogue::{BEGIN, NOTE, PIECE, Rogue, WHOLE};

const STREAM_DATA: u32 = 7;
const CREDIT: u32 = 8;
const WRITTEN: u32 = 10;
const FETCHED: u32 = 11;

/// The length of every honest grant and loan.
pub const GRANTED: usize = 20_000;

type Id = [u8; 8];

/// What the node's notes have told the rogue.
#[derive(Default)]
pub struct Heard {
    grant: Id,
    /// The latest requests, each with the bytes that it still wants.
    parts: Vec<(u32, usize)>,
}

impl Heard {
    pub fn take_note(&mut self, note: &[u8]) {
        match take_from_bytes::<(u8, u32, Id)>(note) {
            _ if note[0] == 0 => self.grant = *note[1..].first_chunk().unwrap(),
            Ok(((6, part, _), spans)) => {
                let spans: Vec<(u64, usize)> = postcard::from_bytes(spans).unwrap();
                self.parts.push((part, spans.iter().map(|(_, len)| len).sum()));
            }
            Ok(((7 | 8, part, _), _)) => self.parts.push((part, 0)),
            _ => {}
        }
        self.parts.drain(..self.parts.len().saturating_sub(4));
    }
}

/// The rogue's own grants have three names, which it uses over and over.
fn own_id(number: usize) -> Id {
    [number as u8, 0, 0, 1, 0, 0, 0, 0]
}

pub fn own_handle(number: usize) -> MemoryHandle {
    postcard::from_bytes(&to_stdvec(&(own_id(number), GRANTED)).unwrap()).unwrap()
}

impl Rogue<'_> {
    /// The frames of something that is no plain message. One with a loan is for `call`.
    pub fn extra(&mut self, call: u32) -> Vec<Vec<u8>> {
        let own = own_id(self.dice.below(3));
        let id = if self.dice.one_in(8) { own } else { self.heard.grant };
        let (part, offset) = (self.dice.below(3) as u32, self.offset());
        let len = self.dice.pick(&[0, 1, 4, 100, WHOLE - 16]);
        vec![match self.dice.below(16) {
            0 => return vec![self.frame(STREAM_DATA, call, &vec![7; len]); 5],
            1 => self.frame(CREDIT, call, &vec![0xff; len.min(4)]),
            2 | 3 => self.granted(own, true),
            4 => match self.dice.pick(&[1_u8, 2, 3, 4, 5, 10]) {
                1 => self.note((1_u8, own)),
                kind => self.note((kind, id)),
            },
            5 => {
                let spans =
                    vec![(offset, self.dice.mostly(len as u32)); self.dice.pick(&[1, 3, 256, 0])];
                self.note((6_u8, part, id, spans))
            }
            6 => self.note((7_u8, part, id, Some(offset))),
            7 => self.note((8_u8, part, id, offset, 0_u8, u64::MAX)),
            8 => self.frame(WRITTEN, 0, &[&id[..], &offset.to_le_bytes(), &vec![7; len]].concat()),
            9 | 10 => return self.loan(call, own),
            _ => return self.answer(part),
        }]
    }

    fn offset(&mut self) -> u64 {
        let end = GRANTED as u64;
        let edge = self.dice.pick(&[1, end - 8, end - 1, end, 1 << 32, u64::MAX - 7, u64::MAX]);
        if self.dice.one_in(4) { edge } else { 0 }
    }

    fn note(&mut self, note: impl Serialize) -> Vec<u8> {
        self.frame(NOTE, 0, &to_stdvec(&note).unwrap())
    }

    /// Offers any way to the grant, though its link has only messages.
    fn granted(&mut self, id: Id, changes: bool) -> Vec<u8> {
        let grant = (0_u8, id, self.dice.mostly(GRANTED as u32), [true, changes, changes]);
        let (number, offset) = (self.dice.below(3) as u8, self.offset());
        match self.dice.below(4) {
            0 => self.note((grant, 1_u8, number, offset)),
            1 => self.note((grant, 2_u8, (u32::MAX, offset), number, true)),
            _ => self.note((grant, 0_u8)),
        }
    }

    /// A large message whose blobs all name one grant.
    fn loan(&mut self, call: u32, id: Id) -> Vec<Vec<u8>> {
        let field = self.dice.pick(&[0, u32::MAX]).to_le_bytes();
        let blob = [&field[..], &self.dice.mostly(GRANTED as u32).to_le_bytes(), &id].concat();
        let parts = [&[1, 0, 0, 0], &blob.repeat(self.dice.pick(&[1, 1, 2]))[..]].concat();
        let changes = self.dice.one_in(8);
        let granted = self.granted(id, changes);
        vec![granted, self.frame(BEGIN, call, &parts), self.frame(PIECE, call, &[7])]
    }

    /// Answers a request, or else `part`, which may never have been asked.
    fn answer(&mut self, part: u32) -> Vec<Vec<u8>> {
        let Some((part, len)) = self.heard.parts.pop().or(self.dice.one_in(4).then_some((part, 9)))
        else {
            return vec![self.granted(own_id(part as usize), true)];
        };
        match self.dice.below(8) {
            0 => vec![self.note((9_u8, part, 1_u8, part))],
            1 => vec![self.note((9_u8, part, 0_u8, 7_u8))],
            _ if len == 0 => vec![self.note((9_u8, part, 0_u8, 7_u8))],
            _ => {
                let bytes = vec![7; len + usize::from(self.dice.one_in(8))];
                bytes.chunks(WHOLE).map(|bytes| self.frame(FETCHED, part, bytes)).collect()
            }
        }
    }
}
