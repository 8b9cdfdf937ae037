//! A node's counts as Prometheus metrics.

use std::fmt;

use prometheus_client::{
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text},
    metrics::MetricType,
    registry::Registry,
};
use verbline_core::{ErrorKind, Latencies, Metrics, Stats, WeakNode};

use crate::Node;

/// Reads a node's counts at each scrape of a [`Registry`]. `docs/observability.md` lists them.
///
/// It does not keep the node running, and exports nothing once the node is dropped.
#[derive(Clone, Debug)]
pub struct Collector(WeakNode);

impl Node {
    /// The node's metrics, for [`Registry::register_collector`].
    pub fn collector(&self) -> Box<Collector> {
        Box::new(Collector(self.core.downgrade()))
    }

    /// The node's metrics, as the whole body of a scrape in the OpenMetrics text format.
    pub fn metrics_text(&self) -> String {
        let (mut registry, mut body) = (Registry::default(), String::new());
        registry.register_collector(self.collector());
        text::encode(&mut body, &registry).expect("a string takes any text");
        body
    }
}

impl prometheus_client::collector::Collector for Collector {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let Some(node) = self.0.upgrade() else { return Ok(()) };
        let (metrics, mut scrape) = (node.metrics(), Scrape(encoder));
        scrape.client(&metrics)?;
        scrape.server(&metrics)?;
        scrape.links(&metrics)?;
        scrape.gauges(node.stats())
    }
}

type Labels = Vec<(&'static str, String)>;

enum Sample<'a> {
    Counter(u64),
    Gauge(usize),
    Histogram(&'a Latencies),
}

use Sample::{Counter, Gauge, Histogram};

struct Scrape<'a>(DescriptorEncoder<'a>);

impl Scrape<'_> {
    fn client(&mut self, metrics: &Metrics) -> fmt::Result {
        self.single("client_calls", "Calls made by this node.", Counter(metrics.calls_made))?;
        let failures = metrics.failures.iter();
        let failures = failures.map(|(&(method, kind), &count)| failure(method, kind, count));
        self.family("client_errors", "Calls made by this node that failed.", failures)?;
        let latency = Histogram(&metrics.latency);
        self.single("client_latency_seconds", "Round trips of calls, sampled.", latency)
    }

    fn server(&mut self, metrics: &Metrics) -> fmt::Result {
        let served = || metrics.served.iter().map(|(&name, it)| (label("method", name), it));
        let calls = served().map(|(method, it)| (method, Counter(it.calls)));
        self.family("server_calls", "Calls made to this node.", calls)?;
        let failures = metrics.served.iter().flat_map(|(method, it)| {
            it.failures.iter().map(|(&kind, &count)| failure(method, kind, count))
        });
        self.family("server_errors", "Calls made to this node that failed.", failures)?;
        let latencies = served().map(|(method, it)| (method, Histogram(&it.latency)));
        self.family("server_latency_seconds", "Running times of handlers, sampled.", latencies)
    }

    fn links(&mut self, metrics: &Metrics) -> fmt::Result {
        let traffic = || metrics.traffic.iter().map(|(name, it)| (label("transport", name), it));
        let bytes = traffic().flat_map(|(transport, it)| {
            [("sent", it.sent), ("received", it.received)].map(|(direction, bytes)| {
                ([transport.clone(), label("direction", direction)].concat(), Counter(bytes))
            })
        });
        self.family("bytes", "Bytes of packets, with their headers.", bytes)?;
        let stalls = traffic().map(|(transport, it)| (transport, Counter(it.stalls)));
        self.family("credit_stalls", "Waits for credit or for room on a link.", stalls)?;
        self.single("reconnects", "Connections made again or moved.", Counter(metrics.reconnects))
    }

    fn gauges(&mut self, stats: Stats) -> fmt::Result {
        let gauges = [
            ("clients", "Sessions with peers that dialled this node.", stats.clients),
            ("links", "Open links, admitted or not.", stats.links),
            ("client_calls_in_flight", "Calls made and not yet collected.", stats.calls_made),
            ("server_calls_in_flight", "Calls received and unanswered.", stats.calls_served),
            ("streams", "Open ends of streaming calls.", stats.streams),
        ];
        gauges.into_iter().try_for_each(|(name, help, now)| self.single(name, help, Gauge(now)))
    }

    fn single(&mut self, name: &str, help: &str, sample: Sample) -> fmt::Result {
        let name = format!("verbline_{name}");
        sample.encode(self.0.encode_descriptor(&name, help, None, sample.metric_type())?)
    }

    fn family<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl Iterator<Item = (Labels, Sample<'a>)>,
    ) -> fmt::Result {
        let (name, mut samples) = (format!("verbline_{name}"), samples.peekable());
        let Some((_, first)) = samples.peek() else { return Ok(()) };
        let mut family = self.0.encode_descriptor(&name, help, None, first.metric_type())?;
        samples.try_for_each(|(labels, sample)| sample.encode(family.encode_family(&labels)?))
    }
}

impl Sample<'_> {
    fn metric_type(&self) -> MetricType {
        match self {
            Counter(_) => MetricType::Counter,
            Gauge(_) => MetricType::Gauge,
            Histogram(_) => MetricType::Histogram,
        }
    }

    fn encode(&self, mut to: MetricEncoder) -> fmt::Result {
        match self {
            Counter(count) => to.encode_counter::<NoLabelSet, _, u64>(count, None),
            Gauge(now) => to.encode_gauge(&(*now as i64)),
            Histogram(latencies) => {
                let buckets = Vec::from_iter(latencies.buckets().map(|(bound, count)| {
                    (bound.map_or(f64::INFINITY, |bound| bound.as_nanos() as f64 / 1e9), count)
                }));
                let count = buckets.iter().map(|(_, count)| count).sum();
                let sum = latencies.sum().as_secs_f64();
                to.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
            }
        }
    }
}

fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.into())]
}

fn failure(method: &str, kind: ErrorKind, count: u64) -> (Labels, Sample<'static>) {
    (vec![("method", method.into()), ("kind", format!("{kind:?}"))], Counter(count))
}
