//! Emulation at the owner: it checks each request against its grant, and answers it.

use std::collections::VecDeque;

use super::{
    emulation::{put_frame, put_note},
    grants::{Owned, Purpose},
};
use crate::{
    engine::peers::Hub,
    memory::{
        WORD,
        protocol::{DESTINATION, GrantId, MOST_PARTS, Note, Refusal, SPANS_PER_PART},
    },
    transport::{Atomic, Rights},
    wire::{FrameKind, Violation},
};

const OUTSIDE: Violation = "it reached outside a grant or its rights";

pub(super) enum Answer {
    Read { part: u32, id: GrantId, spans: VecDeque<(u64, u32)> },
    Done { part: u32, result: Result<u64, Refusal> },
}

impl Hub {
    /// Adds the first answer, or as much of it as goes before `end`.
    pub(super) fn put_answer(&mut self, index: u32, packet: &mut Vec<u8>, end: usize) {
        let answer = self.memory_of(index).emulation.answering.pop_front().expect("it has one");
        let (part, id, mut spans) = match answer {
            Answer::Done { part, result } => return put_note(packet, &Note::Done { part, result }),
            Answer::Read { part, id, spans } => (part, id, spans),
        };
        let Some(Owned { store, range, .. }) = self.granted_to(index, id) else {
            return put_note(packet, &Note::Done { part, result: Err(Refusal::Revoked) });
        };
        put_frame(packet, FrameKind::Fetched, part, |packet| {
            while let Some((offset, len)) = spans.front_mut().filter(|_| packet.len() < end) {
                let start = range.start + *offset as usize;
                let taken = (end - packet.len()).min(*len as usize);
                store.pages.append_to(start..start + taken, packet);
                (*offset, *len) = (*offset + taken as u64, *len - taken as u32);
                spans.pop_front_if(|(_, len)| *len == 0);
            }
        });
        if !spans.is_empty() {
            self.memory_of(index).emulation.answering.push_back(Answer::Read { part, id, spans });
        }
    }

    pub(super) fn handle_written(&mut self, index: u32, body: &[u8]) -> Result<(), Violation> {
        let (destination, bytes) = body.split_first_chunk::<DESTINATION>().ok_or(OUTSIDE)?;
        let destination = u128::from_le_bytes(*destination);
        let (id, offset) = (GrantId(destination as u64), (destination >> 64) as u64);
        // The note that follows tells the writer of a revocation.
        if let Some(grant) = self.granted_to(index, id) {
            grant.store.pages.write(grant.locate(offset, bytes.len(), Rights::WRITE)?, bytes);
        }
        Ok(())
    }

    pub(super) fn handle_read(
        &mut self,
        index: u32,
        part: u32,
        id: GrantId,
        spans: Vec<(u64, u32)>,
    ) -> Result<(), Violation> {
        if !(1..=SPANS_PER_PART).contains(&spans.len()) {
            return Err(OUTSIDE);
        }
        let Some(grant) = self.granted_to(index, id) else {
            return self.answer(index, Answer::Done { part, result: Err(Refusal::Revoked) });
        };
        for &(offset, len) in &spans {
            grant.locate(offset, len as usize, Rights::READ)?;
        }
        self.answer(index, Answer::Read { part, id, spans: spans.into() })
    }

    pub(super) fn handle_sync(
        &mut self,
        index: u32,
        part: u32,
        id: GrantId,
        notify: Option<u64>,
    ) -> Result<(), Violation> {
        let news = self.granted_to(index, id).map(|grant| match &grant.purpose {
            Purpose::Shared { news, .. } if grant.rights.allow(Rights::WRITE) => Ok(news.clone()),
            _ => Err(OUTSIDE),
        });
        let result = match (news.transpose()?, notify) {
            (None, _) => Err(Refusal::Revoked),
            (Some(news), Some(value)) if !news.notify(value, &mut self.inbox.wakers) => {
                Err(Refusal::TooManyNotifications)
            }
            _ => Ok(0),
        };
        self.answer(index, Answer::Done { part, result })
    }

    pub(super) fn handle_atomic(
        &mut self,
        index: u32,
        part: u32,
        id: GrantId,
        offset: u64,
        atomic: Atomic,
    ) -> Result<(), Violation> {
        let result = match self.granted_to(index, id) {
            Some(grant) => {
                let word = grant.locate(offset, WORD, Rights::ATOMIC)?;
                let (Purpose::Shared { sharing, .. }, 0) = (&grant.purpose, offset % WORD as u64)
                else {
                    return Err(OUTSIDE);
                };
                sharing.apply(&grant.store, word, atomic).map_err(|_| Refusal::AdapterFailed)
            }
            None => Err(Refusal::Revoked),
        };
        self.answer(index, Answer::Done { part, result })
    }

    fn answer(&mut self, index: u32, answer: Answer) -> Result<(), Violation> {
        let answering = &mut self.memory_of(index).emulation.answering;
        answering.push_back(answer);
        (answering.len() <= MOST_PARTS).then_some(()).ok_or("it has too many requests unanswered")
    }
}

impl Owned {
    /// Where in the store a peer's access starts, if the grant allows it.
    fn locate(&self, offset: u64, len: usize, right: Rights) -> Result<usize, Violation> {
        let fits = offset.checked_add(len as u64).is_some_and(|end| end <= self.range.len() as u64);
        (fits && self.rights.allow(right))
            .then(|| self.range.start + offset as usize)
            .ok_or(OUTSIDE)
    }
}
