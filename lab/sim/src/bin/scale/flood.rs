//! Many peers that send more than one shared receive queue has buffers for.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use verbline::{Idle, Node};

use crate::{
    Outcome,
    site::{self, EchoClient, Medium, Site},
    verdict,
};

const PEERS: usize = 256;
const IN_FLIGHT: usize = 8;
/// Too long for two to share a packet, so that each takes a receive buffer.
const PAYLOAD: [u8; 5000] = [7; 5000];

struct Flood {
    /// The calls of the slowest peer, as a part of the mean.
    slowest_share: f64,
    /// How often a packet found the queue empty.
    overruns: u64,
    kept_all: bool,
    took: Duration,
}

/// Lets the peers compete for `calls` calls. Each is a node, with send buffers of its own.
async fn flood(calls: usize) -> Outcome<Flood> {
    let site = Site::new(Medium::Model)?;
    // All the engines share this thread, so none may spin.
    let builder = Node::builder().idle(Idle::SpinThenSleep(Duration::ZERO));
    let server = site.server(builder.clone()).await?;
    let mut peers = Vec::new();
    for _ in 0..PEERS {
        peers.extend(site::connect(&site.client(builder.clone(), 0).await?, &server, 1).await?);
    }

    let (left, began) = (Cell::new(calls), Instant::now());
    let answered = try_join_all(peers.iter().map(|peer| async {
        let streams = try_join_all((0..IN_FLIGHT).map(|_| keep_calling(peer, &left))).await;
        streams.map(|answered| answered.into_iter().sum::<usize>())
    }));
    let slowest = answered.await?.into_iter().min().unwrap_or(0);
    Ok(Flood {
        slowest_share: (slowest * PEERS) as f64 / calls as f64,
        overruns: site.traffic().rnr_naks,
        kept_all: site::holds_all(&server, PEERS),
        took: began.elapsed(),
    })
}

/// Counts only the answers that come while the others still compete.
async fn keep_calling(peer: &EchoClient, left: &Cell<usize>) -> Outcome<usize> {
    let mut answered = 0;
    loop {
        site::echo(peer, &PAYLOAD).await?;
        let Some(rest) = left.get().checked_sub(1) else { return Ok(answered) };
        left.set(rest);
        answered += 1;
    }
}

pub async fn report() -> Outcome<bool> {
    const CALLS: usize = 400_000;
    let Flood { slowest_share, overruns, kept_all, took } = flood(CALLS).await?;
    println!(
        "  {PEERS} peers made {CALLS} calls in {took:.1?}, and found the queue empty {overruns} times"
    );
    let share = 100.0 * slowest_share;
    Ok(verdict(kept_all, "none is disconnected")
        & verdict(
            share > 0.0,
            format_args!("all make progress; the slowest gets {share:.0}% of an even share"),
        ))
}

#[tokio::test]
async fn peers_that_overrun_one_queue_all_make_progress_and_stay_connected() {
    let flood = flood(PEERS * 100).await.unwrap();
    assert!(flood.overruns > 0, "the queue never ran empty");
    assert!(flood.kept_all && flood.slowest_share > 0.0);
}
