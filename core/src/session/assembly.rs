//! Puts a large message back together.

use crate::{
    buffer::{Pool, append},
    wire::{Frame, LONGEST_WHOLE, Violation},
};

/// A peer sends the pieces of one large message at a time.
#[derive(Default)]
pub(crate) struct Assembly(Option<Partial>);

struct Partial {
    call: u32,
    len: usize,
    body: Vec<u8>,
}

impl Assembly {
    pub(crate) fn begin(
        &mut self,
        frame: Frame<'_>,
        limit: usize,
        pool: &Pool,
    ) -> Result<(), Violation> {
        let len = frame.body.try_into().map_err(|_| "a large message has no length")?;
        let len = u32::from_le_bytes(len) as usize;
        if self.0.is_some() {
            return Err("a large message began inside another");
        }
        if len <= LONGEST_WHOLE || len > limit {
            return Err("a large message is outside the agreed sizes");
        }
        self.0 = Some(Partial { call: frame.call, len, body: pool.take(len) });
        Ok(())
    }

    /// Returns the body once it is whole.
    pub(crate) fn add(&mut self, piece: Frame<'_>) -> Result<Option<Vec<u8>>, Violation> {
        let partial = self.0.as_mut().filter(|partial| partial.call == piece.call);
        let partial = partial.ok_or("a piece belongs to no message")?;
        if piece.body.len() > partial.len - partial.body.len() {
            return Err("a piece overruns its message");
        }
        append(&mut partial.body, piece.body);
        Ok(self.0.take_if(|partial| partial.body.len() == partial.len).map(|whole| whole.body))
    }
}
