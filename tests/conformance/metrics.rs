//! What a node counts.

use verbline::Node;

use crate::support::{probe::ProbeClient, rig::Rig, until};

fn read(node: &Node, series: &str) -> usize {
    let (text, start) = (node.metrics_text(), format!("verbline_{series} "));
    let value = text.lines().find_map(|line| line.strip_prefix(&start));
    value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

pub async fn calls_bytes_and_reconnects_count_under_their_transport(rig: &Rig) {
    const LEN: usize = 300_000;
    let (server, node, client) = rig.trio(ProbeClient::new).await;
    client.generate(LEN).await.unwrap();
    for (node, direction) in [(&node, "received"), (&server.node, "sent")] {
        let labels = format!("transport=\"{}\",direction=\"{direction}\"", rig.scheme());
        assert!((LEN..LEN + 10_000).contains(&read(node, &format!("bytes_total{{{labels}}}"))));
    }
    assert_eq!(read(&server.node, "server_calls_total{method=\"Probe.generate\"}"), 1);

    assert_eq!(read(&node, "reconnects_total"), 0);
    client.as_ref().break_link();
    client.generate(0).await.unwrap();
    until("the new link is counted", || read(&node, "reconnects_total") == 1).await;
    assert_eq!(read(&node, "client_calls_total"), 2);
}
