//! An encoded message whose long byte strings travel beside it, uncopied.

use std::{
    fmt, mem,
    ops::{Deref, Range},
    sync::Arc,
};

use bytes::Bytes;

use crate::{
    buffer::{Pool, append},
    engine::Mailbox,
    memory::{protocol::GrantId, staging::Staged, store::Store},
};

/// The arguments or the result of a call, encoded.
#[derive(Clone, Default)]
pub struct Body {
    /// Everything but the blobs.
    pub head: Vec<u8>,
    /// The long byte strings that were taken out before encoding.
    pub blobs: Vec<Blob>,
}

/// A long byte string that is an argument or the result.
#[derive(Clone)]
pub struct Blob {
    /// Which argument it is, counting from 0.
    pub(crate) field: u32,
    pub(crate) data: Data,
}

pub(crate) enum Data {
    Pooled(Pooled),
    Shared(Bytes),
    /// Ready to be lent.
    Placed(Box<Placed>),
    /// In the sender's memory, under this grant.
    Lent {
        id: GrantId,
        len: usize,
    },
    /// Read from there.
    Staged(Staged),
}

/// Bytes that nobody writes, and where a peer can be let at them.
pub(crate) struct Placed {
    /// Dropped before the bytes, which keep it alive until it can be freed outside the lock.
    pub(crate) store: Arc<Store>,
    pub(crate) range: Range<usize>,
    pub(crate) bytes: Bytes,
}

/// A buffer that goes back to its pool.
pub(crate) struct Pooled {
    pub(crate) buffer: Vec<u8>,
    pool: Arc<Pool>,
}

impl Body {
    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.head.len() + self.blobs.iter().map(Blob::size).sum::<usize>()
    }

    /// The bytes of it that stay in the sender's memory until the receiver takes them.
    pub(crate) fn lent_size(&self) -> usize {
        self.blobs.iter().filter(|blob| blob.loan().is_some()).map(Blob::size).sum()
    }

    /// Puts back the part of the head that travelled as a blob.
    pub(crate) fn rejoin(&mut self, pool: &Pool) {
        if let Some(rest) = self.blobs.pop_if(|blob| blob.field == Blob::REST_OF_HEAD) {
            let mut head = pool.take(self.head.len() + rest.len());
            head.extend_from_slice(&self.head);
            append(&mut head, &rest);
            self.head = head;
        }
    }
}

impl From<Vec<u8>> for Body {
    fn from(head: Vec<u8>) -> Self {
        Self { head, blobs: Vec::new() }
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Body of {} bytes", self.size())
    }
}

impl Blob {
    /// A shorter string is copied, which costs less than handing it over.
    pub const SHORTEST: usize = 16 * 1024;
    /// The blobs of one message.
    pub const MOST: usize = 16;

    /// The field of a blob that continues the head.
    pub(crate) const REST_OF_HEAD: u32 = u32::MAX;

    pub(crate) fn size(&self) -> usize {
        if let Data::Lent { len, .. } = self.data { len } else { self.len() }
    }

    pub(crate) fn loan(&self) -> Option<GrantId> {
        if let Data::Lent { id, .. } = self.data { Some(id) } else { None }
    }

    /// Which argument it is, counting from 0. A result is field 0.
    pub fn field(&self) -> u32 {
        self.field
    }

    /// The bytes, uncopied unless too much registered memory is held this way.
    pub fn into_bytes(self) -> Bytes {
        self.data.into_bytes()
    }

    /// The bytes, copied only if they lie in a region or are shared.
    pub fn into_vec(self) -> Vec<u8> {
        match self.data {
            Data::Pooled(mut pooled) => mem::take(&mut pooled.buffer),
            other => other.to_vec(),
        }
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.data
    }
}

impl Data {
    pub(crate) fn into_bytes(self) -> Bytes {
        match self {
            Self::Pooled(pooled) => Bytes::from_owner(pooled),
            Self::Shared(bytes) => bytes,
            Self::Staged(staged) if staged.may_be_kept() => Bytes::from_owner(staged),
            other => other.to_vec().into(),
        }
    }

    fn to_vec(&self) -> Vec<u8> {
        let mut copy = Vec::new();
        append(&mut copy, self);
        copy
    }
}

impl Clone for Data {
    fn clone(&self) -> Self {
        Self::Shared(match self {
            Self::Shared(bytes) => bytes.clone(),
            other => other.to_vec().into(),
        })
    }
}

impl Deref for Data {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Pooled(pooled) => &pooled.buffer,
            Self::Shared(bytes) => bytes,
            Self::Placed(placed) => &placed.bytes,
            Self::Staged(staged) => staged,
            Self::Lent { .. } => &[],
        }
    }
}

impl Pooled {
    pub(crate) fn new(buffer: Vec<u8>, pool: &Arc<Pool>) -> Self {
        Self { buffer, pool: pool.clone() }
    }
}

impl AsRef<[u8]> for Pooled {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        self.pool.give(mem::take(&mut self.buffer));
    }
}

/// A user's bytes, which the engine lets go of under its lock. Freeing them can be slow or run the
/// user's code, so the driver does that.
pub(crate) struct FreedByDriver(pub(crate) Bytes, pub(crate) Arc<Mailbox>);

impl AsRef<[u8]> for FreedByDriver {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for FreedByDriver {
    fn drop(&mut self) {
        self.1.discard(mem::take(&mut self.0));
    }
}
