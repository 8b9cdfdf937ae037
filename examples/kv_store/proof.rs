//! Writers and readers race for the same keys, and every get is checked.
//!
//! A value starts with its version, and the rest follows from that and its key. So a reader can
//! tell a value that was put from any other, without trusting the store's checksum.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use verbline::Connection;

use super::{
    client::{Counts, Reader},
    server::StoreClient,
    slot,
};

/// Enough to crowd the table, so that keys collide and a few find no slot.
const KEYS: usize = slot::COUNT * 3 / 4;
const WRITERS: usize = 4;
const READERS: usize = 2;

struct Race {
    store: StoreClient,
    /// For each key, the last version whose put has returned.
    versions: [AtomicU64; KEYS],
    is_over: AtomicBool,
}

pub async fn race(connection: &Connection, puts: u64) -> Result<Counts> {
    let race = Arc::new(Race {
        store: StoreClient::new(connection.clone()),
        versions: [const { AtomicU64::new(0) }; KEYS],
        is_over: AtomicBool::new(false),
    });
    try_join_all((0..KEYS).map(|key| race.put(key))).await?;

    let mut readers = Vec::new();
    for seed in 0..READERS as u64 {
        readers.push(tokio::spawn(race.clone().read(Reader::new(connection).await?, seed)));
    }
    let written = try_join_all((0..WRITERS).map(|writer| race.write(writer, puts))).await;
    race.is_over.store(true, SeqCst);
    written?;

    let mut counts = Counts::default();
    for reader in readers {
        counts += reader.await??;
    }
    Ok(counts)
}

impl Race {
    /// Each key has one writer, so its versions only go up.
    async fn write(&self, writer: usize, puts: u64) -> Result<()> {
        let mut random = Rng::with_seed(writer as u64);
        for _ in 0..puts {
            let key = pick_key(&mut random);
            self.put(key - key % WRITERS + writer).await?;
        }
        Ok(())
    }

    async fn read(self: Arc<Self>, mut reader: Reader, seed: u64) -> Result<Counts> {
        let mut random = Rng::with_seed(seed);
        while !self.is_over.load(SeqCst) {
            self.check(&mut reader, pick_key(&mut random)).await?;
        }
        for key in 0..KEYS {
            self.check(&mut reader, key).await?;
        }
        ensure!(reader.get("never put").await?.is_none(), "a key that was never put has a value");
        Ok(reader.counts)
    }

    async fn put(&self, key: usize) -> Result<()> {
        let version = self.versions[key].load(SeqCst) + 1;
        self.store.put(name(key), value(key, version)).await?;
        self.versions[key].store(version, SeqCst);
        Ok(())
    }

    async fn check(&self, reader: &mut Reader, key: usize) -> Result<()> {
        let (name, oldest) = (name(key), self.versions[key].load(SeqCst));
        let found = reader.get(&name).await?.with_context(|| format!("{name} is missing"))?;
        let version = found.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        ensure!(found == value(key, version), "{name} has a value that was never put");
        ensure!(version >= oldest, "{name} is at version {version} after {oldest} was put");
        Ok(())
    }
}

/// Mostly one of a few, so that gets and puts meet.
fn pick_key(random: &mut Rng) -> usize {
    let among = if random.u8(..10) == 0 { KEYS } else { WRITERS };
    random.usize(..among)
}

fn name(key: usize) -> String {
    format!("sensors/{key}/readings")
}

/// One in a hundred is too long for a slot.
fn value(key: usize, version: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(version << 32 | key as u64);
    let len = if random.u8(..100) == 0 { 3 * slot::SIZE } else { random.usize(8..900) };
    let mut value = vec![0; len];
    random.fill(&mut value);
    value[..8].copy_from_slice(&version.to_le_bytes());
    value
}
