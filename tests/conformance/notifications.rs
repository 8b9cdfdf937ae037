//! Calls whose sender does not wait for the handler.

use std::time::Duration;

use futures::FutureExt;
use verbline::ErrorKind;

use crate::support::{
    PATIENCE, expect_error, logs, pattern, rig::Rig, until, until_idle, witness::WitnessClient,
};

pub async fn notifications_of_any_size_run_in_order(rig: &Rig) {
    let (server, node, client) = rig.trio(WitnessClient::new).await;
    for number in 0..1000 {
        let len = if number % 200 == 7 { 150_000 } else { number as usize % 300 };
        client.note(number, pattern(len, number)).await.unwrap();
    }
    assert!(server.prober.until_notes(1000).await.into_iter().eq(0..1000));
    until_idle([&server.node, &node]).await;
}

pub async fn a_sender_waits_only_for_the_window(rig: &Rig) {
    let server = rig.server(|node| node.max_concurrent_calls(4)).await;
    let client = WitnessClient::new(rig.dial(&server.address, |node| node).await.unwrap());
    for number in 0..4 {
        client.note_after_gate(number).await.unwrap();
    }
    server.prober.until_waiting(4).await;
    let mut fifth = client.note_after_gate(4);
    assert!((&mut fifth).now_or_never().is_none());
    let sixth = client.note_after_gate(5).timeout(Duration::from_millis(20)).await;
    assert!(!expect_error(sixth, ErrorKind::DeadlineExceeded, "never sent").may_have_run());

    server.prober.permits.add_permits(1);
    fifth.await.unwrap();
    server.prober.permits.add_permits(5);
    client.note(6, Vec::new()).await.unwrap();
    let mut notes = server.prober.until_notes(6).await;
    notes.sort_unstable();
    assert_eq!(notes, [0, 1, 2, 3, 4, 6]);
}

pub async fn notifications_outlive_their_sender(rig: &Rig) {
    let server = rig.server(|node| node).await;
    let mut sent = 0;
    for (count, len) in [(1, 0), (1, 600_000), (300, 3000)] {
        let client = WitnessClient::new(rig.dial(&server.address, |node| node).await.unwrap());
        for number in sent..sent + count {
            client.note(number, pattern(len, number)).await.unwrap();
        }
        drop(client);
        sent += count;
        server.prober.until_notes(sent as usize).await;
    }
}

pub async fn a_drain_delivers_a_burst_of_notifications(rig: &Rig) {
    let (server, node, client) = rig.trio(WitnessClient::new).await;
    for number in 0..300 {
        client.note(number, pattern(3000, number)).await.unwrap();
    }
    node.drain(PATIENCE / 2).await.unwrap();
    assert_eq!(server.prober.notes.borrow().len(), 300);
}

pub async fn a_waiting_notification_keeps_its_context(rig: &Rig) {
    let (server, node, client) = rig.trio(WitnessClient::new).await;
    client.note_after_gate(1).metadata("desk", "7").await.unwrap();
    server.prober.until_waiting(1).await;
    node.shutdown();
    until("the client has gone", || server.node.stats().clients == 0).await;
    let _successor = rig.dial(&server.address, |node| node).await.unwrap();
    server.prober.permits.add_permits(1);
    let context = server.prober.until_context().await;
    assert_eq!((context.metadata().get("desk"), context.deadline()), (Some("7"), None));
    assert_eq!(context.transport(), rig.scheme());
}

#[verbline::service]
trait Unserved {
    #[notification]
    async fn note(&self);
}

pub async fn a_failed_notification_is_logged(rig: &Rig) {
    logs::capture();
    let (server, node, client) = rig.trio(UnservedClient::new).await;
    let failures = || logs::text().matches("a notification failed method=Unserved.note").count();
    let before = failures();
    client.note().await.unwrap();
    until("it is logged", || failures() > before).await;
    logs::until_logged(&["WARN", "Unserved.note", "no method of that name"]).await;
    until_idle([&server.node, &node]).await;
}
