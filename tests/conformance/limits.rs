//! What happens at the limits of size and number.

use std::time::Duration;

use futures::{FutureExt, future::join_all};
use verbline::ErrorKind;

use crate::support::{
    expect_error, pattern,
    probe::ProbeClient,
    rig::{Rig, Side},
    tamper::{self, Mode, Tamperer},
    until,
};

pub async fn calls_beyond_the_window_wait(rig: &Rig) {
    let server = rig.server(|node| node.max_concurrent_calls(8)).await;
    let client = rig.connect(&server.address, |node| node).await.unwrap();
    let calls = join_all((0..3000).map(|ticket| client.wait_at_gate(ticket, Vec::new())));
    let opener = async {
        server.prober.until_waiting(8).await;
        let late = client.record(0, Vec::new()).timeout(Duration::from_millis(20)).await;
        assert!(!expect_error(late, ErrorKind::DeadlineExceeded, "never sent").may_have_run());
        server.prober.permits.add_permits(3000);
    };
    let (tickets, ()) = tokio::join!(calls, opener);
    assert!(tickets.into_iter().map(Result::unwrap).eq(0..3000));
    assert_eq!(server.prober.gate.borrow().most_waiting, 8);
    assert_eq!(client.record(0, Vec::new()).await.unwrap(), 1);
}

pub async fn large_requests_beyond_the_window_wait(rig: &Rig) {
    let server = rig.server(|node| node.max_message_size(100_000)).await;
    let client = rig.connect(&server.address, |node| node).await.unwrap();
    let calls = join_all((0..6).map(|ticket| client.wait_at_gate(ticket, pattern(90_000, 0))));
    let opener = async {
        // A small call, which must not wait behind the large ones.
        client.arrivals(2).await.unwrap();
        server.prober.permits.add_permits(6);
    };
    let (tickets, ()) = tokio::join!(calls, opener);
    assert!(tickets.into_iter().map(Result::unwrap).eq(0..6));
    assert_eq!(server.prober.gate.borrow().most_waiting, 2);
}

pub async fn oversized_messages_are_refused(rig: &Rig) {
    for limits in [[50_000, 1 << 20], [1 << 20, 50_000], [1000, 1000]] {
        let server = rig.server(|node| node.max_message_size(limits[0])).await;
        let client = rig.connect(&server.address, |node| node.max_message_size(limits[1])).await;
        let (client, limit) = (client.unwrap(), limits[0].min(limits[1]));
        // Encoding stops at the client's own limit, before the server's is looked at.
        for (len, named) in [(limit + 100, limit), (4 << 20, limits[1])] {
            let fix = format!("limit of {named} bytes; raise max_message_size");
            let request = client.echo(vec![0; len]).await.map(drop);
            assert!(!expect_error(request, ErrorKind::TooLarge, &fix).may_have_run());
            let reply =
                expect_error(client.generate(len).await.map(drop), ErrorKind::TooLarge, "reply");
            assert!(reply.may_have_run());
        }
        assert_eq!(client.echo(vec![1; limit]).await.unwrap().len(), limit);
    }
}

pub async fn a_client_that_reads_nothing_cannot_fill_the_server(rig: &Rig) {
    const CALLS: usize = 40;
    const REPLY: usize = 1 << 19;
    let server = rig.server(|node| node.max_message_size(REPLY)).await;
    let deaf = Tamperer::start(rig, Side::Client, Mode::Honest);
    let connection = deaf.node.connect("server", vec![tamper::parse(&server.address)]).await;
    let client = ProbeClient::new(connection.unwrap());

    deaf.set(Mode::Deaf);
    let mut calls: Vec<_> = (0..CALLS).map(|_| client.generate(REPLY)).collect();
    assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
    // The first replies block the link, so some requests may not even get credit.
    until("requests are held", || {
        let generated = *server.prober.generated.borrow();
        generated >= 3 && server.node.stats().calls_served > 0
    })
    .await;
    let other = rig.connect(&server.address, |node| node).await.unwrap();
    assert_eq!(other.divide(6, 3).await.unwrap(), 2);
    assert!(*server.prober.generated.borrow() <= 5);

    deaf.set(Mode::Honest);
    let expected = pattern(REPLY, REPLY as u64);
    assert!(join_all(calls).await.into_iter().all(|reply| reply.unwrap() == expected));
}

pub async fn cancelling_does_not_reopen_the_window_of_a_client_that_reads_nothing(rig: &Rig) {
    const REPLY: usize = 1 << 19;
    let server = rig.server(|node| node.max_message_size(REPLY)).await;
    let deaf = Tamperer::start(rig, Side::Client, Mode::Honest);
    let connection = deaf.node.connect("server", vec![tamper::parse(&server.address)]).await;
    let client = ProbeClient::new(connection.unwrap());
    let mut last_to_be_cancelled = client.wait_at_gate(0, Vec::new());
    assert!((&mut last_to_be_cancelled).now_or_never().is_none());
    server.prober.until_waiting(1).await;

    deaf.set(Mode::Deaf);
    // Three replies are over the server's limit even after the ring has taken what it can.
    let mut unread: Vec<_> = (0..3).map(|_| client.generate(REPLY)).collect();
    assert!(unread.iter_mut().all(|call| call.now_or_never().is_none()));
    until("the replies are queued", || {
        *server.prober.generated.borrow() == 3 && server.node.stats().calls_served == 1
    })
    .await;
    assert!((0..40).all(|_| client.generate(REPLY).now_or_never().is_none()));
    drop((unread, last_to_be_cancelled));
    server.prober.until_waiting(0).await;
    assert!(server.node.stats().calls_served >= 40);

    deaf.set(Mode::Honest);
    until("the cancelled calls are answered", || deaf.node.stats().calls_made == 0).await;
    assert_eq!(*server.prober.generated.borrow(), 3);
}

/// Sends the bytes of a `Chain` without building one.
#[verbline::service(name = "Probe")]
trait Nester {
    async fn follow(&self, levels: Levels);
}

struct Levels(usize);

impl<'de> serde::Deserialize<'de> for Levels {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let chain = crate::support::probe::Chain::deserialize(deserializer)?;
        Ok(Self(std::iter::successors(chain.0.as_deref(), |link| link.0.as_deref()).count()))
    }
}

impl serde::Serialize for Levels {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeTuple;
        // Recursing this deep would overflow the sender's own stack.
        if self.0 > 1000 {
            let mut tags = serializer.serialize_tuple(self.0 + 1)?;
            (0..=self.0).try_for_each(|level| tags.serialize_element(&(level < self.0)))?;
            return tags.end();
        }
        serializer.serialize_newtype_struct("Chain", &self.0.checked_sub(1).map(Self))
    }
}

pub async fn deep_nesting_is_refused(rig: &Rig) {
    let (_server, client) = rig.pair().await;
    let client = NesterClient::new(client.as_ref().clone());
    expect_error(client.follow(Levels(1 << 20)).await, ErrorKind::Codec, "nested too deeply");
    client.follow(Levels(500)).await.unwrap();
}
