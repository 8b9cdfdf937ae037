//! The server keeps every entry in a map, and a copy of those that fit where clients can read it.

use std::{collections::HashMap, sync::Mutex};

use serde::{Deserialize, Serialize};
use verbline::{Context, Error, MemoryHandle, Region, Rights, SharedRegion};

use super::slot::{self, Slot};

const MOST_KEYS: usize = 4096;
const LONGEST_KEY: usize = 250;
const LONGEST_VALUE: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("a key has at most {LONGEST_KEY} bytes, and a value {LONGEST_VALUE}")]
    TooLong,
    #[error("the store is full, with {MOST_KEYS} keys")]
    Full,
}

#[verbline::service]
pub trait Store {
    /// Lets the caller read the table for as long as it stays connected.
    async fn open_table(&self) -> Result<MemoryHandle, String>;

    async fn put(&self, key: String, value: Vec<u8>) -> Result<(), Refusal>;

    /// For when the table cannot answer.
    async fn get(&self, key: String) -> Option<Vec<u8>>;
}

pub struct Table {
    slots: SharedRegion,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    values: HashMap<String, Vec<u8>>,
    /// The key of each slot that has one.
    tenants: HashMap<usize, String>,
}

impl Table {
    pub fn new() -> Result<Self, Error> {
        let mut region = Region::new(slot::COUNT * slot::SIZE)?;
        region.as_chunks_mut().0.fill(Slot::Empty.encode().expect("it is one byte"));
        Ok(Self { slots: region.share(), contents: Mutex::default() })
    }

    fn publish(&self, index: usize, key: &str, value: &[u8]) {
        let bytes = Slot::Entry(key, value).encode().or_else(|| Slot::TooLong(key).encode());
        let bytes = bytes.expect("the longest key fits");
        self.slots.write(index * slot::SIZE, &bytes).expect("the slot is in the table");
    }
}

impl Store for Table {
    async fn open_table(&self) -> Result<MemoryHandle, String> {
        let caller = Context::current().expect("this is a handler").peer();
        let grant = self.slots.grant(&caller, .., Rights::READ);
        // Dropping the grant would revoke it, and this one is to last as long as the connection.
        Ok(grant.map_err(|error| error.to_string())?.detach())
    }

    async fn put(&self, key: String, value: Vec<u8>) -> Result<(), Refusal> {
        if key.len() > LONGEST_KEY || value.len() > LONGEST_VALUE {
            return Err(Refusal::TooLong);
        }
        let Contents { values, tenants } = &mut *self.contents.lock().unwrap();
        if values.len() == MOST_KEYS && !values.contains_key(&key) {
            return Err(Refusal::Full);
        }
        // Moves into the first free slot, unless the key has one already.
        let is_home = |&index: &usize| *tenants.entry(index).or_insert_with(|| key.clone()) == key;
        if let Some(index) = slot::probes(&key).find(is_home) {
            self.publish(index, &key, &value);
        }
        values.insert(key, value);
        Ok(())
    }

    async fn get(&self, key: String) -> Option<Vec<u8>> {
        self.contents.lock().unwrap().values.get(&key).cloned()
    }
}
