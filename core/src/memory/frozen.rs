//! Regions that nobody writes, which calls can therefore carry without copying.

use std::{
    collections::BTreeMap,
    fmt, mem,
    ops::{Deref, Range},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::RwLock;
use tokio::sync::oneshot;

use super::store::Store;
use crate::{Error, Region};

type Whereabouts = (Arc<Store>, Range<usize>);

/// The frozen regions of the process, by address. An entry lives no longer than its memory.
static FROZEN: RwLock<BTreeMap<usize, Whereabouts>> = RwLock::new(BTreeMap::new());

/// A region that cannot change. Its [`bytes`](Self::bytes), and any slice of them, travel as an
/// argument or a result without being copied.
pub struct Frozen {
    ice: Arc<Ice>,
    thawed: oneshot::Receiver<Region>,
}

/// Gives the region back when the last holder lets go.
struct Ice {
    region: Region,
    address: Option<usize>,
    thaw: Option<oneshot::Sender<Region>>,
}

struct Loan(Arc<Ice>);

impl Region {
    /// Makes the region read-only, so that calls can carry it.
    pub fn freeze(self) -> Frozen {
        let address = (!self.is_empty()).then(|| self.as_ptr().addr());
        if let Some(address) = address {
            FROZEN.write().insert(address, (self.store.clone(), self.range.clone()));
        }
        let (thaw, thawed) = oneshot::channel();
        Frozen { ice: Arc::new(Ice { region: self, address, thaw: Some(thaw) }), thawed }
    }
}

impl Frozen {
    /// The bytes, uncopied. They keep the region alive, as does a receiver on this host for as long
    /// as it keeps them.
    pub fn bytes(&self) -> Bytes {
        Bytes::from_owner(Loan(self.ice.clone()))
    }

    /// Waits until no call, peer or `Bytes` holds the region, and makes it writable again.
    ///
    /// If a peer on this host was lost while it held some, the contents move to new pages.
    pub async fn thaw(self) -> Result<Region, Error> {
        drop(self.ice);
        let Region { store, range } = self.thawed.await.expect("the last holder sends it");
        Region::reclaim(store, range, false)
    }
}

/// Where `bytes` lie, if they are part of a frozen region.
pub(crate) fn locate(bytes: &[u8]) -> Option<Whereabouts> {
    let (address, frozen) = (bytes.as_ptr().addr(), FROZEN.read());
    let (first, (store, range)) = frozen.range(..=address).next_back()?;
    let start = range.start.checked_add(address - first)?;
    let end = start.checked_add(bytes.len()).filter(|&end| end <= range.end)?;
    Some((store.clone(), start..end))
}

impl Drop for Ice {
    fn drop(&mut self) {
        let _entry = self.address.and_then(|address| FROZEN.write().remove(&address));
        _ = self.thaw.take().map(|thaw| thaw.send(mem::take(&mut self.region)));
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.0.region
    }
}

impl Deref for Frozen {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.ice.region
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frozen {:?}", self.ice.region)
    }
}
