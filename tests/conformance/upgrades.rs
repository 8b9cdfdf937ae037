//! Clients and servers of different releases.

use serde::{Deserialize, Serialize};
use verbline::{CallError, Connection, Error, ErrorKind, Service, Streaming, Versioned};

use crate::support::{
    expect_error, logs,
    rig::{Rig, Server},
};

#[derive(Serialize, Deserialize)]
struct Order {
    price: u32,
    size: u32,
}

/// Each of these would decode the bytes of an `Order`, or be decoded as one.
#[derive(Serialize, Deserialize)]
struct Swapped {
    size: u32,
    price: u32,
}

#[derive(Serialize, Deserialize)]
struct Skipping {
    #[serde(skip)]
    _price: u32,
    size: u32,
    limit: u32,
}

/// The same on the wire as an `Order`.
#[derive(Serialize, Deserialize)]
struct Cached {
    price: u32,
    #[serde(skip)]
    _cache: Option<u64>,
    size: u32,
}

const ORDER: Order = Order { price: 7, size: 2 };

#[verbline::service(name = "Desk")]
trait First {
    async fn removed(&self) {}
    async fn price(&self, order: Order) -> u32 {
        order.price
    }
    async fn size(&self, order: Order) -> u32 {
        order.size
    }
    async fn check(&self) -> Result<(), u32> {
        Err(1)
    }
    async fn feed(&self) -> Streaming<u32> {
        Streaming::iter([1])
    }
    async fn fill(&self, _: Streaming<u32>) {}
    async fn transfer(&self, _from: u64, _to: u64) {}
}

#[verbline::service(name = "Desk")]
trait Rearranged {
    async fn added(&self) {}
    async fn size(&self, order: Cached) -> u32 {
        order.size
    }
    async fn price(&self, renamed: Box<Order>) -> u32 {
        renamed.price
    }
}

#[verbline::service(name = "Desk")]
trait Retyped {
    async fn price(&self, order: Swapped) -> u32 {
        100 * order.price
    }
    async fn size(&self, order: Order) -> i32 {
        -(order.size as i32)
    }
    async fn check(&self) -> Result<(), i32> {
        Ok(())
    }
    async fn feed(&self) -> Streaming<i32> {
        Streaming::iter([-1])
    }
    async fn fill(&self, _: Streaming<i32>) {}
    async fn transfer(&self, _to: u64, _from: u64) {}
}

#[verbline::service(name = "Desk")]
trait Rekinded {
    async fn price(&self, order: Skipping) -> u32;
    async fn size(&self, order: Order) -> Streaming<u32>;
    async fn feed(&self) -> u32;
    async fn fill(&self, item: u32);
    #[notification]
    async fn removed(&self);
}

struct Desk;

impl First for Desk {}
impl Rearranged for Desk {}
impl Retyped for Desk {}

async fn serve(rig: &Rig, service: impl Service) -> (Server, Connection) {
    let (server, _, connection) = rig.trio(|connection| connection).await;
    server.node.serve(service).unwrap();
    (server, connection)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, kind: ErrorKind, method: &str) -> String {
    let error = expect_error(result.map(drop), kind, &format!("Desk.{method} to"));
    assert!(!error.may_have_run());
    error.to_string()
}

pub async fn methods_may_be_added_removed_and_reordered(rig: &Rig) {
    let (_old_server, connection) = serve(rig, FirstServer::new(Desk)).await;
    let new = RearrangedClient::new(connection);
    assert_eq!(new.price(ORDER.into()).await.unwrap(), 7);
    assert_eq!(new.size(Cached { price: 7, _cache: Some(9), size: 2 }).await.unwrap(), 2);
    assert_refused(new.added().await, ErrorKind::UnknownMethod, "added");

    let (_new_server, connection) = serve(rig, RearrangedServer::new(Desk)).await;
    let old = FirstClient::new(connection);
    assert_refused(old.removed().await, ErrorKind::UnknownMethod, "removed");
    assert_refused(old.feed().await, ErrorKind::UnknownMethod, "feed");
    assert_eq!([old.price(ORDER).await.unwrap(), old.size(ORDER).await.unwrap()], [7, 2]);
}

pub async fn a_changed_type_or_kind_is_refused_by_name(rig: &Rig) {
    const MISMATCH: ErrorKind = ErrorKind::TypeMismatch;
    let (_server, connection) = serve(rig, FirstServer::new(Desk)).await;
    let client = RetypedClient::new(connection.clone());
    assert_refused(client.transfer(1, 2).await, MISMATCH, "transfer");
    let text = assert_refused(client.price(Swapped { size: 2, price: 7 }).await, MISMATCH, "price");
    assert!(text.contains("this end has ({size: u32, price: u32}) -> u32"), "{text}");
    assert!(text.contains("the server has ({price: u32, size: u32}) -> u32"), "{text}");
    assert_refused(client.size(ORDER).await, MISMATCH, "size");
    assert_refused(client.feed().await, MISMATCH, "feed");
    assert_refused(client.fill(Streaming::iter([1])).await, MISMATCH, "fill");
    let Err(CallError::Rpc(error)) = client.check().await else { panic!("the handler ran") };
    assert_refused::<()>(Err(error), MISMATCH, "check");

    logs::capture();
    let client = RekindedClient::new(connection);
    let skipping = Skipping { _price: 7, size: 2, limit: 9 };
    assert_refused(client.price(skipping).await, MISMATCH, "price");
    assert_refused(client.size(ORDER).await, MISMATCH, "size");
    assert_refused(client.feed().await, MISMATCH, "feed");
    assert_refused(client.fill(1).await, MISMATCH, "fill");
    client.removed().await.unwrap();
    logs::until_logged(&["WARN", "Desk.removed", "differ"]).await;
}

pub async fn two_versions_are_served_under_one_name(rig: &Rig) {
    let (server, connection) = serve(rig, FirstServer::new(Desk)).await;
    server.node.serve(RetypedServer::new(Desk)).unwrap();
    let (old, new) = (FirstClient::new(connection.clone()), RetypedClient::new(connection));
    assert_eq!(old.price(ORDER).await.unwrap(), 7);
    assert_eq!(new.price(Swapped { size: 2, price: 7 }).await.unwrap(), 700);
    assert_eq!(old.feed().await.unwrap().next().await.unwrap().unwrap(), 1);
    assert_eq!(new.feed().await.unwrap().next().await.unwrap().unwrap(), -1);
    let unchanged = server.node.serve(RearrangedServer::new(Desk));
    expect_error(unchanged, ErrorKind::Config, "already serves Desk.size");
}

/// Accepts none of the samples from which shapes are derived.
#[derive(Serialize, Deserialize)]
#[serde(try_from = "String")]
struct Isin(String);

impl TryFrom<String> for Isin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.starts_with("XS77") { Ok(Self(text)) } else { Err("not one of ours") }
    }
}

#[verbline::service(name = "Desk")]
trait Untagged {
    async fn list(&self, _: Isin) {}
    async fn watch(&self, _: Streaming<Isin>) {}
}

#[verbline::service(name = "Desk")]
trait Tagged {
    async fn list(&self, isin: Versioned<Isin, 1>) -> String {
        isin.0.0
    }
}

#[verbline::service(name = "Desk")]
trait Retagged {
    async fn list(&self, isin: Versioned<Isin, 2>) -> String;
}

impl Untagged for Desk {}
impl Tagged for Desk {}

pub async fn an_underivable_type_needs_a_tag(rig: &Rig) {
    let isin = || Isin("XS7701".into());
    let (server, connection) = serve(rig, TaggedServer::new(Desk)).await;
    let served = server.node.serve(UntaggedServer::new(Desk));
    expect_error(served, ErrorKind::Config, "cannot serve Desk.list");
    let untagged = UntaggedClient::new(connection.clone());
    let text = assert_refused(untagged.list(isin()).await, ErrorKind::Config, "list");
    assert!(text.contains("Isin") && text.contains("tag"), "{text}");
    assert_refused(untagged.watch(Streaming::iter([])).await, ErrorKind::Config, "watch");

    let tagged = TaggedClient::new(connection.clone());
    assert_eq!(tagged.list(Versioned(isin())).await.unwrap(), "XS7701");
    let retagged = RetaggedClient::new(connection);
    assert_refused(retagged.list(Versioned(isin())).await, ErrorKind::TypeMismatch, "list");
}
