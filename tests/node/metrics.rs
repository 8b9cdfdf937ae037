//! What a scrape shows.

use std::collections::BTreeMap;

use verbline::{
    Node,
    prometheus_client::{encoding::text, registry::Registry},
};

use crate::{
    serving,
    support::{probe::ProbeClient, until},
};

/// Each series by its name after `verbline_`, with its labels.
fn scrape(node: &Node) -> BTreeMap<String, f64> {
    let (body, mut series) = (node.metrics_text(), BTreeMap::new());
    let mut family = "";
    for line in body.strip_suffix("# EOF\n").unwrap().lines() {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            family = declaration.split_once(' ').unwrap().0;
        } else if !line.starts_with("# HELP ") {
            let (name, value) = line.rsplit_once(' ').unwrap();
            assert!(name.starts_with(family), "{line} is outside its family");
            let name = name.strip_prefix("verbline_").unwrap().replace('"', "");
            assert_eq!(series.insert(name, value.parse().unwrap()), None, "{line} is repeated");
        }
    }
    series
}

#[tokio::test]
async fn calls_failures_and_bytes_move_their_own_series() {
    let (server, address) = serving("tcp://127.0.0.1:0").await;
    let node = Node::start().await.unwrap();
    let client = ProbeClient::new(node.connect(address).await.unwrap());
    client.generate(100_000).await.unwrap();
    client.divide(1, 0).await.unwrap_err();
    client.panic(false).await.unwrap_err();

    let (made, served) = (scrape(&node), scrape(&server));
    assert_eq!(made["client_calls_total"], 3.0);
    assert_eq!(made["client_errors_total{method=Probe.panic,kind=Panicked}"], 1.0);
    assert_eq!(served["server_errors_total{method=Probe.panic,kind=Panicked}"], 1.0);
    assert_eq!(served["server_calls_total{method=Probe.divide}"], 1.0);
    assert_eq!(served["server_latency_seconds_count{method=Probe.generate}"], 1.0);
    let timed = made["client_latency_seconds_count"];
    assert!(timed >= 1.0 && made["client_latency_seconds_sum"] > 0.0);
    assert_eq!(made["client_latency_seconds_bucket{le=+Inf}"], timed);
    assert!(made["bytes_total{transport=tcp,direction=received}"] > 100_000.0);
    assert!(made["bytes_total{transport=tcp,direction=sent}"] < 100_000.0);
    assert_eq!(made["bytes_total{transport=shm,direction=received}"], 0.0);
    assert_eq!([made["clients"], served["clients"], served["links"]], [0.0, 1.0, 1.0]);

    let manual = include_str!("../../docs/observability.md");
    for body in [node.metrics_text(), server.metrics_text()] {
        assert_eq!(body.matches("_errors_total{").count(), 1, "{body}");
        for declaration in body.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
            let row = declaration.replace(" counter", "_total counter").replace(' ', "` | ");
            assert!(manual.contains(&row), "the manual lacks {row}");
        }
    }
}

#[tokio::test]
async fn stalls_and_reconnects_are_counted() {
    const STALLS: &str = "credit_stalls_total{transport=shm}";
    let (_server, address) = serving("127.0.0.1:0").await;
    let node = Node::start().await.unwrap();
    let connection = node.connect(address).await.unwrap();
    let client = ProbeClient::new(connection.clone());
    assert_eq!([STALLS, "reconnects_total"].map(|name| scrape(&node)[name]), [0.0; 2]);

    // Many times what the link holds, and the server shares this thread.
    client.echo(vec![0; 16 << 20]).await.unwrap();
    assert!(scrape(&node)[STALLS] > 0.0);

    connection.break_link();
    until("the link is gone", || node.stats().links == 0).await;
    client.divide(1, 1).await.unwrap();
    assert_eq!(scrape(&node)["reconnects_total"], 1.0);
}

#[tokio::test]
async fn a_registry_does_not_keep_a_node_running() {
    let (node, address) = serving("127.0.0.1:0").await;
    let mut registry = Registry::with_labels([("node".into(), "a \"b\"".into())].into_iter());
    registry.register_collector(node.collector());
    let body = || {
        let mut body = String::new();
        text::encode(&mut body, &registry).unwrap();
        body
    };
    assert!(body().contains(r#"verbline_links{node="a \"b\""} 0"#), "{}", body());
    drop(node);
    assert_eq!(body(), "# EOF\n");
    serving(&address).await;
}
