//! Addresses, settings and the life of a node.

#[path = "node/metrics.rs"]
mod metrics;
mod support;

use std::{io, sync::Arc, time::Duration};

use support::{
    expect_error,
    probe::{ProbeClient, ProbeServer, Prober},
    until,
};
use verbline::{CallError, ErrorKind, Node};

async fn serving(address: &str) -> (Node, String) {
    let node = Node::builder().listen(address).start().await.unwrap();
    node.serve(ProbeServer::new(Prober::default())).unwrap();
    let address = node.addresses().remove(0);
    (node, address)
}

#[tokio::test]
async fn a_plain_local_address_uses_shared_memory_however_it_is_written() {
    let ((_v4, v4), (_v6, v6)) = (serving("127.0.0.1:0").await, serving("[::1]:0").await);
    let by_name = v4.replace("127.0.0.1", "localhost");
    let client = Node::start().await.unwrap();
    for address in [format!(" {v4}\n"), format!("SHM://{v4}"), by_name, v4, v6] {
        let connection = client.connect(&address).await.unwrap();
        assert_eq!(connection.transport(), "shm");
        assert_eq!(ProbeClient::new(connection).divide(6, 3).await.unwrap(), 2);
    }
}

#[tokio::test]
async fn listening_beyond_loopback_needs_a_key_or_trust() {
    let node = Node::start().await.unwrap();
    for address in ["0.0.0.0:0", "[::]:0", "rdma://0.0.0.0:0", "rdma://127.0.0.1:0"] {
        expect_error(node.listen(address).await, ErrorKind::Config, "verbline keygen");
    }
    assert!(node.addresses().is_empty());
}

#[tokio::test]
async fn a_malformed_address_says_what_one_looks_like() {
    let node = Node::start().await.unwrap();
    for address in ["", "7400", "localhost", "localhost:port", "udp://127.0.0.1:1", "rdma://"] {
        expect_error(node.connect(address).await, ErrorKind::Config, "host:port");
        expect_error(node.listen(address).await, ErrorKind::Config, "host:port");
    }
    expect_error(node.listen("shm://").await, ErrorKind::Config, "needs a name");
    let long = format!("shm://{}", "n".repeat(200));
    expect_error(node.listen(long).await, ErrorKind::Unavailable, "at most 98 bytes");
}

#[tokio::test]
async fn an_address_is_taken_until_its_node_is_dropped() {
    let (first, address) = serving("127.0.0.1:0").await;
    let second = Node::start().await.unwrap();
    expect_error(second.listen(&address).await, ErrorKind::Resources, "in use");
    drop(first);
    second.listen(&address).await.unwrap();
}

#[tokio::test]
async fn a_bad_setting_is_named() {
    let builder = Node::builder;
    let cases = [
        (builder().cores([]), "at least one engine or core"),
        (builder().cores([100_000]), "cannot pin an engine to core 100000"),
        (builder().peer_timeout(Duration::from_millis(10)), "peer_timeout"),
        (builder().max_message_size(usize::MAX), "max_message_size"),
        (builder().max_concurrent_calls(0), "max_concurrent_calls"),
    ];
    for (builder, text) in cases {
        expect_error(builder.start().await, ErrorKind::Config, text);
    }
}

#[tokio::test]
async fn endless_timeouts_work() {
    let (_server, address) = serving("127.0.0.1:0").await;
    let endless = Duration::MAX;
    let builder =
        Node::builder().call_timeout(endless).connect_timeout(endless).peer_timeout(endless);
    let client = ProbeClient::new(builder.start().await.unwrap().connect(address).await.unwrap());
    assert_eq!(client.use_tokio().timeout(endless).await.unwrap(), 42);
}

#[tokio::test]
async fn a_method_is_served_once_and_its_service_ends_with_the_node() {
    let (node, prober) = (Node::start().await.unwrap(), Arc::<Prober>::default());
    node.serve(ProbeServer::shared(prober.clone())).unwrap();
    let again = node.serve(ProbeServer::shared(prober.clone()));
    expect_error(again, ErrorKind::Config, "already serves Probe.echo");
    drop(node);
    until("the service is dropped", || Arc::strong_count(&prober) == 1).await;
}

#[test]
fn pinned_nodes_need_no_runtime_of_the_users() {
    futures::executor::block_on(async {
        expect_error(Node::start().await, ErrorKind::Config, "tokio runtime");
        let node = Node::builder().cores([support::rig::allowed_cores()[0]]).start().await.unwrap();
        node.serve(ProbeServer::new(Prober::default())).unwrap();
        let address = node.listen("localhost:0").await.unwrap();
        assert_eq!(
            ProbeClient::new(node.connect(address).await.unwrap()).use_tokio().await.unwrap(),
            42
        );

        let panics = node.spawn(async { std::panic::resume_unwind(Box::new(())) });
        expect_error(panics.await, ErrorKind::Panicked, "task");
        let never_ends = node.spawn(std::future::pending::<()>());
        node.shutdown();
        expect_error(never_ends.await, ErrorKind::Closed, "shut down");
    });
}

#[tokio::test]
async fn blocking_work_from_a_pinned_thread_may_use_every_core() {
    let cores = support::rig::allowed_cores;
    let node = Node::builder().cores([cores()[0]]).start().await.unwrap();
    let task =
        node.spawn(async move { (cores(), tokio::task::spawn_blocking(cores).await.unwrap()) });
    assert_eq!(task.await.unwrap(), (vec![cores()[0]], cores()));
}

#[test]
fn calls_fail_when_the_runtime_that_drove_their_node_has_gone() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (node, address) = runtime.block_on(serving("127.0.0.1:0"));
    let client = ProbeClient::new(runtime.block_on(node.connect(address)).unwrap());
    drop(runtime);
    expect_error(
        futures::executor::block_on(client.echo(Vec::new())),
        ErrorKind::Closed,
        "runtime",
    );
}

mod alias {
    pub type Result<T> = std::result::Result<T, String>;
}

/// The forms that a trait may take.
#[verbline::service]
trait Shapes {
    async fn nothing(&self);
    async fn r#type(&self, (a, b): (u8, u8), this: u8, result: u8) -> u8 {
        a + b + this + result
    }
    async fn aliased(&self, fail: bool) -> alias::Result<Vec<u8>>;
    #[cfg(any())]
    async fn absent(&self, unknown: NoSuchType);
}

impl Shapes for io::Empty {
    async fn nothing(&self) {}

    async fn aliased(&self, fail: bool) -> alias::Result<Vec<u8>> {
        if fail { Err("no".into()) } else { Ok(vec![1, 2]) }
    }
}

#[tokio::test]
async fn services_of_any_shape_share_a_node_and_a_connection() {
    let (node, address) = serving("127.0.0.1:0").await;
    let connection = node.connect(address).await.unwrap();
    assert_eq!(ProbeClient::new(connection.clone()).divide(6, 3).await.unwrap(), 2);
    node.serve(ShapesServer::new(io::empty())).unwrap();
    let shapes = ShapesClient::new(connection);
    shapes.nothing().await.unwrap();
    assert_eq!(shapes.r#type((1, 2), 3, 4).await.unwrap(), 10);
    assert_eq!(shapes.aliased(false).await.unwrap(), [1, 2]);
    assert!(matches!(shapes.aliased(true).await, Err(CallError::Application(no)) if no == "no"));
}
