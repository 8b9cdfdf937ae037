//! The memory that goes with some calls: lent payloads, and grants that their handlers work on.

use verbline::{Bytes, Error, Grant, Peer, Region, RemoteMemory, Rights};

use crate::record::{Recorder, Rule};

/// A counter, and then several MTUs.
const GRANTED: usize = 8 + 10_000;
const ROUNDS: u8 = 3;

/// Every second call has its payloads in regions, so that they move by rendezvous if they are long.
pub(crate) fn place(call: usize, payload: Vec<u8>) -> Bytes {
    if call.is_multiple_of(2) || payload.len() < verbline_core::Blob::SHORTEST {
        return payload.into();
    }
    let mut region = Region::new(payload.len()).expect("a region");
    region.copy_from_slice(&payload);
    region.freeze().bytes()
}

/// `None` while the connection has no session.
pub(crate) fn grant(server: &Peer) -> Option<Grant> {
    let shared = Region::new(GRANTED).expect("a region").share();
    shared.grant(server, .., Rights::READ | Rights::WRITE | Rights::ATOMIC).ok()
}

/// Any of it may fail, since the grant ends with its call. What succeeds must be right.
pub(crate) async fn work_on(remote: RemoteMemory, recorder: &Recorder) -> Result<(), Error> {
    let mut local = Region::new(GRANTED - 8)?;
    for round in 1..=ROUNDS {
        if remote.fetch_add(0, 1).await? != u64::from(round - 1) {
            recorder.report(Rule::RunsAtMostOnce, "an atomic was repeated or lost");
        }
        local.fill(round);
        remote.write(8, &mut local).await?;
        local.fill(0);
        remote.read(8, &mut local).await?;
        if local.iter().any(|&byte| byte != round) {
            recorder.report(Rule::BytesAreIntact, "a read does not show the write before it");
        }
    }
    Ok(())
}
