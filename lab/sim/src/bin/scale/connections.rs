//! How many connections one engine holds, and what an idle one costs it.

use std::time::{Duration, Instant};

use verbline::Node;

use crate::{
    Outcome, heap,
    site::{self, EchoClient, Medium, Site, USUAL_POOL},
    verdict,
};

/// Beyond the default `peer_timeout`, so that only heartbeats keep the connections.
const IDLE_TIME: Duration = Duration::from_secs(4);
const MOST_HEAP_EACH: isize = 4096;

struct Crowd {
    peers: Vec<EchoClient>,
    client: Node,
    server: Node,
    site: Site,
}

impl Crowd {
    async fn new(medium: Medium) -> Outcome<Self> {
        let site = Site::new(medium)?;
        let server = site.server(Node::builder().cores([site::cores()?.0]));
        let server = heap::count_threads_of(server).await?;
        let client = site.client(Node::builder(), USUAL_POOL).await?;
        Ok(Self { peers: Vec::new(), client, server, site })
    }

    /// Returns the server's heap once that many connections have been idle for a while.
    async fn grow_to(&mut self, count: usize) -> Outcome<isize> {
        let (added, began) = (count - self.peers.len(), Instant::now());
        self.peers.extend(site::connect(&self.client, &self.server, added).await?);
        let took = began.elapsed();
        tokio::time::sleep(IDLE_TIME).await;
        println!("  {count} connections, {added} of them made in {took:.1?}");
        Ok(heap::bytes())
    }

    async fn holds_all(&self) -> Outcome<bool> {
        let count = self.peers.len();
        let is_held = site::holds_all(&self.server, count);
        site::call_each(&self.peers).await?;
        Ok(verdict(
            is_held,
            format_args!("one engine holds {count}, idle for {IDLE_TIME:?}, and answers each"),
        ))
    }
}

fn judge_heap(added_bytes: isize, added_connections: usize) -> bool {
    let each = added_bytes / added_connections as isize;
    let target = format!("{each} bytes of heap for each, against at most {MOST_HEAP_EACH}");
    verdict(each <= MOST_HEAP_EACH, target)
}

pub async fn on_model() -> Outcome<bool> {
    const COUNTS: [usize; 2] = [5000, 50_000];
    let mut crowd = Crowd::new(Medium::Model).await?;
    let (mut heap, mut registered) = ([0; 2], [0; 2]);
    for (at, count) in COUNTS.into_iter().enumerate() {
        heap[at] = crowd.grow_to(count).await?;
        let audit = crowd.site.server_audit();
        registered[at] = audit.registered_bytes;
        println!(
            "    the server has {} KiB registered, {} KiB of heap and {} KiB in the adapter's queues",
            registered[at] >> 10,
            heap[at] >> 10,
            (audit.locked_bytes - audit.registered_bytes) >> 10,
        );
    }
    let growth = 100.0 * (registered[1] as f64 / registered[0] as f64 - 1.0);
    Ok(crowd.holds_all().await?
        & verdict(
            growth <= 20.0,
            format_args!("{growth:.0}% more registered memory, against at most 20%"),
        )
        & judge_heap(heap[1] - heap[0], COUNTS[1] - COUNTS[0]))
}

pub async fn on_soft_roce() -> Outcome<bool> {
    const COUNTS: [usize; 2] = [100, 1000];
    let mut crowd = Crowd::new(Medium::SoftRoce).await?;
    let heap = [crowd.grow_to(COUNTS[0]).await?, crowd.grow_to(COUNTS[1]).await?];
    Ok(crowd.holds_all().await? & judge_heap(heap[1] - heap[0], COUNTS[1] - COUNTS[0]))
}
