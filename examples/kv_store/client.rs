//! Gets that search the server's table with one-sided reads.

use std::ops::AddAssign;

use anyhow::Result;
use verbline::{Connection, Region, RemoteMemory};

use super::{
    server::StoreClient,
    slot::{self, Slot},
};

/// A key that is rewritten without pause could tear every read. A call always gets through.
const MOST_RETRIES: u32 = 3;

pub struct Reader {
    store: StoreClient,
    table: RemoteMemory,
    /// Where each read lands.
    slot: Region,
    pub counts: Counts,
}

#[derive(Default)]
pub struct Counts {
    pub gets: u64,
    pub collisions: u64,
    pub retries: u64,
    pub calls: u64,
}

impl Reader {
    pub async fn new(connection: &Connection) -> Result<Self> {
        let store = StoreClient::new(connection.clone());
        let table = connection.peer().open(store.open_table().await?);
        Ok(Self { store, table, slot: Region::new(slot::SIZE)?, counts: Counts::default() })
    }

    pub async fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        self.counts.gets += 1;
        let (mut probes, mut retries) = (slot::probes(key).peekable(), 0);
        while let Some(&index) = probes.peek() {
            self.table.read((index * slot::SIZE) as u64, &mut self.slot).await?;
            match Slot::decode(&self.slot) {
                Some(Slot::Empty) => return Ok(None),
                Some(Slot::Entry(found, value)) if found == key => return Ok(Some(value.into())),
                Some(Slot::TooLong(found)) if found == key => break,
                Some(_) => {
                    self.counts.collisions += 1;
                    probes.next();
                }
                None if retries == MOST_RETRIES => break,
                None => {
                    self.counts.retries += 1;
                    retries += 1;
                }
            }
        }
        self.counts.calls += 1;
        Ok(self.store.get(key.into()).await?)
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.gets += other.gets;
        self.collisions += other.collisions;
        self.retries += other.retries;
        self.calls += other.calls;
    }
}
