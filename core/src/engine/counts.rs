//! An engine's share of the node's stats and metrics.

use std::mem;

use super::State;
use crate::{ErrorKind, Method, Metrics, Stats, metrics::add_counts};

impl State {
    pub(crate) fn count_failed_call(&mut self, method: &Method, kind: ErrorKind) {
        *self.hub.failures.entry((method.name(), kind)).or_default() += 1;
    }

    pub(crate) fn add_to_stats(&self, stats: &mut Stats) {
        let hub = &self.hub;
        stats.clients += hub.clients.len();
        stats.links += self.open_links();
        stats.calls_made += hub.calls.in_use();
        stats.grants += hub.memory.grants();
        stats.operations += hub.memory.ops();
        stats.streams += hub.pipes.len();
        stats.links_replaced += hub.resumed;
        let clients = hub.peers.iter().filter(|(_, peer)| peer.is_client);
        stats.calls_served +=
            clients.map(|(_, peer)| peer.session.window.unanswered() as usize).sum::<usize>();
    }

    pub(crate) fn add_to_metrics(&mut self, metrics: &mut Metrics) {
        let hub = &mut self.hub;
        for (_, peer) in &mut hub.peers {
            hub.links[peer.lane].traffic += mem::take(&mut peer.session.channel.traffic);
        }
        for links in &hub.links {
            *metrics.traffic.entry(links.scheme).or_default() += links.traffic;
        }
        metrics.calls_made += hub.calls.opened - hub.memory.started;
        metrics.latency += &hub.calls.watches.latencies;
        metrics.reconnects += hub.resumed + hub.redialled;
        add_counts(&mut metrics.failures, &hub.failures);
    }
}
