//! Puts a large message back together.

use std::sync::Arc;

use crate::{
    Blob, Body,
    body::{Data, Pooled},
    buffer::{Pool, append},
    memory::protocol::GrantId,
    wire::{Frame, LONGEST_WHOLE, Violation},
};

/// A peer sends the pieces of one large message at a time.
#[derive(Default)]
pub(crate) struct Assembly(Option<Box<Partial>>);

struct Partial {
    call: u32,
    body: Body,
    /// The bytes that come in pieces, of the head and then of each blob.
    lengths: arrayvec::ArrayVec<usize, { Blob::MOST + 1 }>,
    /// The part that the next piece belongs to.
    part: usize,
}

/// How a begin frame describes a blob: its field, its length, and its loan or 0.
const BLOB: usize = 16;

/// The body of a begin frame: the head's length, and then each blob.
pub(super) fn announce(head: &[u8], blobs: &[Blob], to: &mut impl Extend<u8>) {
    to.extend((head.len() as u32).to_le_bytes());
    for blob in blobs {
        let loan = blob.loan().map_or(0, |id| id.0);
        to.extend(
            (u128::from(blob.field) | (blob.size() as u128) << 32 | u128::from(loan) << 64)
                .to_le_bytes(),
        );
    }
}

impl Assembly {
    pub(crate) fn begin(
        &mut self,
        frame: Frame<'_>,
        limit: usize,
        pool: &Arc<Pool>,
    ) -> Result<(), Violation> {
        if self.0.is_some() {
            return Err("a large message began inside another");
        }
        let malformed = "a large message's list of parts is malformed";
        let (head, blobs) = frame.body.split_first_chunk().ok_or(malformed)?;
        let (blobs, []) = blobs.as_chunks::<BLOB>() else { return Err(malformed) };
        if blobs.len() > Blob::MOST {
            return Err(malformed);
        }
        let head = u32::from_le_bytes(*head) as usize;
        let blobs = blobs.iter().map(|blob| u128::from_le_bytes(*blob));
        let blobs =
            blobs.map(|blob| (blob as u32, (blob >> 32) as u32 as usize, (blob >> 64) as u64));
        let len = head + blobs.clone().map(|(_, len, _)| len).sum::<usize>();
        let has_short_part = head == 0 || blobs.clone().any(|(_, len, _)| len < Blob::SHORTEST);
        if len <= LONGEST_WHOLE || len > limit || has_short_part {
            return Err("a large message is outside the agreed sizes");
        }
        let in_pieces = blobs.clone().map(|(_, len, loan)| if loan == 0 { len } else { 0 });
        let lengths = [head].into_iter().chain(in_pieces).collect();
        let blob = |(field, len, loan)| match loan {
            0 => Blob { field, data: Data::Pooled(Pooled::new(pool.take(len), pool)) },
            id => Blob { field, data: Data::Lent { id: GrantId(id), len } },
        };
        let body = Body { head: pool.take(head), blobs: blobs.map(blob).collect() };
        self.0 = Some(Box::new(Partial { call: frame.call, body, lengths, part: 0 }));
        Ok(())
    }

    /// Returns the body once it is whole.
    pub(crate) fn add(&mut self, piece: Frame<'_>) -> Result<Option<Body>, Violation> {
        let partial = self.0.as_mut().filter(|partial| partial.call == piece.call);
        let partial = partial.ok_or("a piece belongs to no message")?;
        let buffer = match partial.part.checked_sub(1).map(|at| &mut partial.body.blobs[at].data) {
            None => &mut partial.body.head,
            Some(Data::Pooled(pooled)) => &mut pooled.buffer,
            Some(_) => unreachable!("only pooled blobs come in pieces"),
        };
        let missing = partial.lengths[partial.part] - buffer.len();
        if piece.body.len() > missing {
            return Err("a piece overruns its message");
        }
        append(buffer, piece.body);
        if piece.body.len() == missing {
            let later = &partial.lengths[partial.part + 1..];
            partial.part += 1 + later.iter().take_while(|&&len| len == 0).count();
        }
        Ok(self.0.take_if(|partial| partial.part == partial.lengths.len()).map(|whole| whole.body))
    }
}
