//! The server fills one of a few buffers with a block, lends it, and takes it back.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, ensure};
use ring::digest::{self, SHA256};
use serde::{Deserialize, Serialize};
use tokio::{sync::Semaphore, task, time};
use verbline::{Context, MemoryHandle, Region, Rights, Streaming};

/// A multiple of any disk's sector, as `O_DIRECT` wants.
pub const BLOCK: usize = 256 << 10;
const BUFFERS: usize = 8;
/// A client that stalls loses its block, so that it cannot starve the others.
const LONGEST_LOAN: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    pub len: u64,
    pub sha256: String,
}

#[verbline::service]
pub trait Blocks {
    async fn describe(&self) -> Description;

    /// Lends the block at `offset`. The stream has one handle, and dropping it ends the loan.
    async fn lend_block(&self, offset: u64) -> Result<Streaming<MemoryHandle>, String>;
}

pub struct Disk {
    file: Arc<File>,
    pub is_direct: bool,
    description: Description,
    /// One for each buffer that is not lent.
    permits: Arc<Semaphore>,
    buffers: Arc<Mutex<Vec<Region>>>,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let cached = File::open(path)?;
        let description = describe(&cached)?;
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
        let mut region = Region::new(BUFFERS * BLOCK)?;
        let buffers = (0..BUFFERS).rev().map(|index| region.split_off(index * BLOCK));
        Ok(Self {
            is_direct: direct.is_ok(),
            file: Arc::new(direct.unwrap_or(cached)),
            description,
            permits: Arc::new(Semaphore::new(BUFFERS)),
            buffers: Arc::new(Mutex::new(buffers.collect())),
        })
    }

    async fn lend(&self, offset: u64) -> Result<Streaming<MemoryHandle>> {
        let is_block = offset < self.description.len && offset.is_multiple_of(BLOCK as u64);
        ensure!(is_block, "no block starts at {offset}");
        let len = (self.description.len - offset).min(BLOCK as u64) as usize;
        let caller = Context::current().expect("this is a handler").peer();

        let permit = self.permits.clone().acquire_owned().await?;
        // A loan that fails half way drops its buffer, which is then replaced.
        let buffer = self.buffers.lock().unwrap().pop().map_or_else(|| Region::new(BLOCK), Ok)?;
        let file = self.file.clone();
        let block = task::spawn_blocking(move || fill(buffer, &file, offset, len)).await??.share();
        let grant = block.grant(&caller, ..len, Rights::READ)?;

        let (borrower, loan) = Streaming::channel(1);
        borrower.try_send(grant.handle())?;
        let buffers = self.buffers.clone();
        tokio::spawn(async move {
            _ = time::timeout(LONGEST_LOAN, borrower.closed()).await;
            // The types allow no other order: only a region that nobody can reach can be filled.
            _ = grant.revoke().await;
            buffers.lock().unwrap().extend(block.into_region());
            drop(permit);
        });
        Ok(loan)
    }
}

impl Blocks for Disk {
    async fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn lend_block(&self, offset: u64) -> Result<Streaming<MemoryHandle>, String> {
        self.lend(offset).await.map_err(|error| error.to_string())
    }
}

/// Asks for the whole buffer even at the end of the file, since `O_DIRECT` reads whole sectors.
fn fill(mut buffer: Region, file: &File, offset: u64, len: usize) -> Result<Region> {
    let mut filled = 0;
    while filled < len {
        let read = file.read_at(&mut buffer[filled..], offset + filled as u64)?;
        ensure!(read > 0, "the file has shrunk");
        filled += read;
    }
    Ok(buffer)
}

fn describe(file: &File) -> io::Result<Description> {
    let (mut reader, mut len) = (BufReader::with_capacity(BLOCK, file), 0);
    let mut hash = digest::Context::new(&SHA256);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hash.update(bytes);
        let read = bytes.len();
        reader.consume(read);
        len += read as u64;
    }
    Ok(Description { len, sha256: hex::encode(hash.finish()) })
}
