//! The client keeps several blocks on their way, and hashes them in order.

use anyhow::{Context, Result};
use futures::{TryStreamExt, stream::FuturesOrdered};
use ring::digest::{self, SHA256};
use verbline::{Connection, Region, Span};

use super::server::{BLOCK, BlocksClient};

const IN_FLIGHT: usize = 4;

pub async fn hash_file(connection: &Connection, len: u64) -> Result<String> {
    let mut offsets = (0..len).step_by(BLOCK);
    let mut region = Region::new(IN_FLIGHT * BLOCK)?;
    let mut reads = FuturesOrdered::new();
    for offset in offsets.by_ref().take(IN_FLIGHT) {
        reads.push_back(read_block(connection, offset, region.split_off(region.len() - BLOCK)));
    }

    let mut hash = digest::Context::new(&SHA256);
    while let Some((buffer, len)) = reads.try_next().await? {
        hash.update(&buffer[..len]);
        reads.extend(offsets.next().map(|offset| read_block(connection, offset, buffer)));
    }
    Ok(hex::encode(hash.finish()))
}

/// Returns the buffer with the length of its block, which is short at the end of the file.
async fn read_block(
    connection: &Connection,
    offset: u64,
    mut buffer: Region,
) -> Result<(Region, usize)> {
    let mut loan = BlocksClient::new(connection.clone()).lend_block(offset).await?;
    let block = connection.peer().open(loan.next().await.context("the server lent nothing")??);
    let len = block.len() as usize;
    block.read_batch(&[Span { local: 0, remote: 0, len }], &mut buffer).await?;
    drop(loan);
    Ok((buffer, len))
}
