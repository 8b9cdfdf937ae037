//! Tower's middleware around clients and servers.

use std::{
    future::{Ready, pending, ready},
    sync::Arc,
    thread,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, executor::block_on};
use tokio::sync::{oneshot, watch};
use tower::{
    BoxError, ServiceBuilder, ServiceExt, layer::layer_fn, retry, service_fn,
    util::BoxCloneSyncService,
};
use verbline::{
    Bytes, Connection, Context, Error, ErrorKind, Node, Service, Streaming,
    tower::{Client, Request, Response, Server, client, server},
};

use crate::support::{
    PATIENCE, expect_error, pattern,
    rig::{Rig, Side},
};

const BRIEF: Duration = Duration::from_millis(30);

#[verbline::service]
trait Desk {
    async fn user(&self) -> Option<String>;
    async fn echo(&self, bytes: Bytes) -> Bytes;
    async fn hang(&self);
    async fn double(&self, numbers: Streaming<u32>) -> Streaming<u32>;
    #[notification]
    async fn note(&self);
}

#[derive(Default)]
struct Clerk {
    /// The calls of `hang` and `note`. Each of the first holds a receiver while it runs.
    arrivals: watch::Sender<usize>,
}

impl Clerk {
    async fn until_arrived(&self, count: usize) {
        self.arrivals.subscribe().wait_for(|&arrived| arrived == count).await.unwrap();
    }
}

impl Desk for Clerk {
    async fn user(&self) -> Option<String> {
        tokio::task::yield_now().await;
        Context::current()?.metadata().get("user").map(Into::into)
    }

    async fn echo(&self, bytes: Bytes) -> Bytes {
        bytes
    }

    async fn hang(&self) {
        let _running = self.arrivals.subscribe();
        self.note().await;
        pending().await
    }

    async fn double(&self, numbers: Streaming<u32>) -> Streaming<u32> {
        Streaming::fallible(numbers.map_ok(|number| 2 * number))
    }

    async fn note(&self) {
        self.arrivals.send_modify(|arrived| *arrived += 1);
    }
}

struct Office {
    clerk: Arc<Clerk>,
    connection: Connection,
    _server: Node,
}

impl Office {
    async fn open<S: Service>(rig: &Rig, wrap: impl FnOnce(DeskServer<Clerk>) -> S) -> Self {
        let (node, clerk) = (rig.node(Side::Server, |node| node).await, Arc::<Clerk>::default());
        node.serve(wrap(DeskServer::shared(clerk.clone()))).unwrap();
        let address = node.listen(rig.new_address()).await.unwrap();
        let connection = rig.node(Side::Client, |node| node).await.connect(address).await.unwrap();
        Self { clerk, connection, _server: node }
    }

    fn desk(&self) -> DeskClient {
        DeskClient::new(self.connection.clone())
    }
}

fn sign_in(mut request: Request) -> Result<Request, BoxError> {
    match request.metadata.get("token") {
        Some("sesame") => request.metadata.insert("user", "ada"),
        Some(_) => return Err(Error::new(ErrorKind::ShuttingDown, "come back later").into()),
        None => return Err("show a token".into()),
    }
    Ok(request)
}

fn add_token(mut request: Request) -> Request {
    request.metadata.insert("token", "sesame");
    request
}

/// Tries this many more times, whatever went wrong.
#[derive(Clone)]
struct Stubborn(usize);

impl<E> retry::Policy<Request, Response, E> for Stubborn {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Request, outcome: &mut Result<Response, E>) -> Option<Ready<()>> {
        self.0 = self.0.checked_sub(1).filter(|_| outcome.is_err())?;
        Some(ready(()))
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }
}

pub async fn every_kind_of_call_passes_through_middleware(rig: &Rig) {
    let layers = ServiceBuilder::new().filter(sign_in).buffer(8).concurrency_limit(4);
    let office = Office::open(rig, |desk| server(desk, layers)).await;
    let layers = ServiceBuilder::new().retry(Stubborn(1)).timeout(PATIENCE).map_request(add_token);
    let desk = DeskClient::new(client(&office.connection, layers));

    assert_eq!(desk.user().await.unwrap().as_deref(), Some("ada"));
    for bytes in [0, 2_000, 100_000].map(|len| Bytes::from(pattern(len, 1))) {
        assert!(desk.echo(bytes.clone()).await.unwrap() == bytes);
    }
    let doubled = desk.double(Streaming::iter(1..4)).await.unwrap();
    assert_eq!(doubled.map(Result::unwrap).collect::<Vec<_>>().await, [2, 4, 6]);
    desk.note().await.unwrap();
    office.clerk.until_arrived(1).await;

    tokio::select! {
        outcome = desk.hang() => panic!("it gave {outcome:?}"),
        () = office.clerk.until_arrived(2) => {}
    }
    office.clerk.arrivals.closed().await;

    let plain = office.desk();
    assert!(!expect_error(plain.user().await, ErrorKind::Rejected, "show a token").may_have_run());
    expect_error(plain.double(Streaming::iter([1])).await, ErrorKind::Rejected, "show a token");
    expect_error(plain.user().metadata("token", "old").await, ErrorKind::ShuttingDown, "later");
}

pub async fn a_server_sheds_load_and_times_out(rig: &Rig) {
    let layers = ServiceBuilder::new().load_shed().concurrency_limit(1);
    let office = Office::open(rig, |desk| server(desk, layers)).await;
    let desk = office.desk();
    tokio::select! {
        outcome = desk.hang() => panic!("it gave {outcome:?}"),
        shed = async { office.clerk.until_arrived(1).await; desk.user().await } => {
            assert!(!expect_error(shed, ErrorKind::Overloaded, "overloaded").may_have_run());
        }
    }
    office.clerk.arrivals.closed().await;
    desk.user().await.unwrap();
    drop((desk, office));

    let office = Office::open(rig, |desk| server(desk, ServiceBuilder::new().timeout(BRIEF))).await;
    let late = office.desk().hang().await;
    assert!(expect_error(late, ErrorKind::DeadlineExceeded, "request timed out").may_have_run());
}

pub async fn the_deadline_covers_a_wait_in_middleware(rig: &Rig) {
    let office = Office::open(rig, |desk| desk).await;
    let limited = client(&office.connection, ServiceBuilder::new().concurrency_limit(1));
    let (desk, (sender, outcome)) = (DeskClient::new(limited), oneshot::channel());
    let queue_up = async {
        office.clerk.until_arrived(1).await;
        let elsewhere = desk.clone();
        // That thread has no runtime.
        thread::spawn(move || sender.send(block_on(elsewhere.hang().timeout(BRIEF))));
        [desk.hang().timeout(BRIEF).await, outcome.await.unwrap()]
    };
    let outcomes = tokio::select! {
        outcome = desk.hang() => panic!("it gave {outcome:?}"),
        outcomes = queue_up => outcomes,
    };
    for outcome in outcomes {
        assert!(!expect_error(outcome, ErrorKind::DeadlineExceeded, "Desk.hang").may_have_run());
    }
    desk.user().await.unwrap();
}

pub async fn a_refusal_does_not_hide_an_attempt_that_may_have_run(rig: &Rig) {
    let office = Office::open(rig, |desk| desk).await;
    for makes_its_own_request in [false, true] {
        let second_thoughts = layer_fn(|inner: Client| {
            BoxCloneSyncService::new(service_fn(move |mut request: Request| {
                if makes_its_own_request {
                    request = Request::new(request.method, request.body);
                }
                let attempt = inner.clone().oneshot(request);
                async { attempt.await.and(Err(Error::new(ErrorKind::Overloaded, "try again"))) }
            }))
        });
        let refused = DeskClient::new(client(&office.connection, second_thoughts)).user().await;
        assert!(expect_error(refused, ErrorKind::Overloaded, "try again").may_have_run());
    }
}

pub async fn a_spawned_handler_keeps_its_context(rig: &Rig) {
    let spawn = layer_fn(|inner: Server<DeskServer<Clerk>>| {
        BoxCloneSyncService::new(service_fn(move |request| {
            let task = tokio::spawn(inner.clone().oneshot(request));
            async { task.await.unwrap() }
        }))
    });
    let desk = Office::open(rig, |desk| server(desk, spawn)).await;
    let user = desk.desk().user().metadata("user", "grace").await;
    assert_eq!(user.unwrap().as_deref(), Some("grace"));
    expect_error(desk.desk().double(Streaming::iter([1])).await, ErrorKind::Rejected, "nor spawn");
}
