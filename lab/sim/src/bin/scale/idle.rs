//! What idle peers cost the one that is active.
//!
//! Two servers share a core, one of them with the idle peers, and a client calls each in turn. The
//! turns are short, because a virtual machine's cores can move within seconds.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use verbline::Node;

use crate::{
    Outcome,
    site::{self, EchoClient, Medium, Site, USUAL_POOL},
    verdict,
};

const TURNS: usize = 200;
const TURN: Duration = Duration::from_millis(15);
/// Four periods of the heartbeat.
const UPKEEP_TIME: Duration = Duration::from_secs(3);

/// A server, and the peer whose calls are timed.
struct Pair {
    active: EchoClient,
    client: Node,
    server: Node,
    site: Site,
}

impl Pair {
    async fn new(medium: Medium) -> Outcome<Self> {
        let (site, (server_core, client_core)) = (Site::new(medium)?, site::cores()?);
        let server = site.server(Node::builder().cores([server_core])).await?;
        let client = site.client(Node::builder().cores([client_core]), USUAL_POOL).await?;
        let active = site::connect(&client, &server, 1).await?.remove(0);
        Ok(Self { active, client, server, site })
    }

    /// The median round trip of one turn, in nanoseconds.
    async fn round_trip(&self) -> Outcome<f64> {
        let active = self.active.clone();
        let turn = self.client.spawn(async move {
            let (mut times, mut last) = (Vec::new(), Instant::now());
            let end = last + TURN;
            while last < end {
                site::echo(&active, &[7; 32]).await.map_err(|error| error.to_string())?;
                let began = std::mem::replace(&mut last, Instant::now());
                times.push((last - began).as_nanos() as f64);
            }
            Ok::<_, String>(times)
        });
        Ok(median(turn.await??))
    }

    /// The percentage of its core that the server's engine takes while nobody calls.
    async fn upkeep(&self) -> Outcome<f64> {
        let used = || {
            self.server.spawn(async { Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)) })
        };
        let before = used().await??;
        tokio::time::sleep(UPKEEP_TIME).await;
        Ok(100.0 * (used().await?? - before).div_duration_f64(UPKEEP_TIME))
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

pub async fn compare(medium: Medium, idle_peers: usize) -> Outcome<bool> {
    let (alone, crowded) = (Pair::new(medium).await?, Pair::new(medium).await?);
    let bystander = crowded.site.client(Node::builder(), USUAL_POOL).await?;
    let _idle = site::connect(&bystander, &crowded.server, idle_peers).await?;
    let upkeep = crowded.upkeep().await?;

    let mut turns = Vec::new();
    for _ in 0..TURNS {
        turns.push((alone.round_trip().await?, crowded.round_trip().await?));
    }
    let over_turns = |of: fn(&(f64, f64)) -> f64| median(turns.iter().map(of).collect());
    println!(
        "  median round trip: {} ns alone, {} ns beside {idle_peers} idle peers",
        over_turns(|turn| turn.0),
        over_turns(|turn| turn.1),
    );
    println!("  their heartbeats and timers take {upkeep:.1}% of the engine's core");
    let growth = 100.0 * (over_turns(|turn| turn.1 / turn.0) - 1.0);
    Ok(verdict(site::holds_all(&crowded.server, idle_peers + 1), "every idle peer is still there")
        & verdict(
            growth <= 10.0,
            format_args!("{growth:+.1}% in the median pair of turns, against at most +10%"),
        ))
}
