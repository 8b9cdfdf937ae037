//! The work on an outgoing message that must not hold the engine's lock.

use std::mem;

use bytes::Bytes;

use super::{Engine, PeerKey, request_too_large};
use crate::{
    Blob, Body, Error, Writer,
    body::{Data, FreedByDriver, Placed},
    memory::frozen,
    transport::{Adapter, Reach},
};

/// From this size, reading costs the two ends less than sending pieces, for all its round trip.
const SHORTEST_READ: usize = 128 * 1024;

impl Engine {
    /// Ends a message, and readies its blobs to be lent if it is for a `borrower`.
    pub(crate) fn seal(
        &self,
        borrower: Option<PeerKey>,
        message: &mut Writer<'_>,
    ) -> Result<(), Error> {
        self.check_process()?;
        let large = message.seal().map_err(|_| request_too_large(self.pool.longest_body()))?;
        let Some(body) =
            large.filter(|body| !body.blobs.is_empty() || body.head.len() >= SHORTEST_READ)
        else {
            return Ok(());
        };
        let reach = borrower.map(|peer| self.state.lock().reach(peer)).unwrap_or_default();
        let adapter = match &reach {
            Reach::Adapter(adapter) if adapter.has_windows() => Some(&**adapter),
            _ => None,
        };
        for blob in &mut body.blobs {
            let Data::Shared(bytes) = &mut blob.data else { continue };
            let bytes = Bytes::from_owner(FreedByDriver(mem::take(bytes), self.mailbox.clone()));
            let placed = match adapter {
                Some(adapter) => self.pin(&bytes, adapter),
                None if matches!(reach, Reach::Mapping) => {
                    self.in_region(&bytes).filter(|it| it.store.pages.file().is_some())
                }
                None => None,
            };
            blob.data = placed.map_or(Data::Shared(bytes), |placed| Data::Placed(Box::new(placed)));
        }
        if let Some(adapter) = adapter {
            self.stage_head(body, adapter);
        }
        Ok(())
    }

    fn in_region(&self, bytes: &Bytes) -> Option<Placed> {
        let (store, range) = frozen::locate(bytes)?;
        Some(Placed { bytes: bytes.clone(), store, range })
    }

    fn pin(&self, bytes: &Bytes, adapter: &dyn Adapter) -> Option<Placed> {
        let in_region = self.in_region(bytes).filter(|placed| {
            self.register(&placed.store, adapter);
            placed.store.registration(adapter).is_some()
        });
        in_region.or_else(|| self.stage_copy(bytes, adapter))
    }

    fn stage_copy(&self, bytes: &[u8], adapter: &dyn Adapter) -> Option<Placed> {
        if bytes.len() < SHORTEST_READ || self.staging.is_strained() {
            return None;
        }
        let mut staged = self.staging.take(bytes.len(), Some(adapter)).ok()?;
        let store = staged.region.store.clone();
        store.registration(adapter)?;
        crate::buffer::copy(&mut staged.region, bytes);
        Some(Placed { bytes: Bytes::from_owner(staged), store, range: 0..bytes.len() })
    }

    /// A long head travels as one more blob, with a byte of it left in its place.
    fn stage_head(&self, body: &mut Body, adapter: &dyn Adapter) {
        let rest = body.head.get(1..).filter(|_| body.blobs.len() < Blob::MOST);
        if let Some(placed) = rest.and_then(|rest| self.stage_copy(rest, adapter)) {
            body.blobs
                .push(Blob { field: Blob::REST_OF_HEAD, data: Data::Placed(Box::new(placed)) });
            let first = vec![body.head[0]];
            self.pool.give(mem::replace(&mut body.head, first));
        }
    }
}
