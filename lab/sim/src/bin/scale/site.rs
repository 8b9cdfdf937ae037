//! Starts an echo server and its clients on one medium.

use std::net::Ipv4Addr;

use futures::{StreamExt, TryStreamExt, stream};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity},
};
use verbline::{Builder, Node};
use verbline_ib::{Options, Rdma};
use verbline_ib_model::{Audit, Config, Counters, Fabric, Process};

use crate::Outcome;

const SERVER: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const CLIENTS: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 2);
/// What the first pool of a process gets under a locked-memory limit of 8 MiB. It is fixed here
/// because the default would depend on the other nodes in this process.
pub const USUAL_POOL: usize = (8 << 20) / 6;
/// Within the default `max_half_open`.
const AT_ONCE: usize = 32;

#[verbline::service]
pub trait Echo {
    async fn echo(&self, bytes: Vec<u8>) -> Vec<u8>;
}

struct Mirror;

impl Echo for Mirror {
    async fn echo(&self, bytes: Vec<u8>) -> Vec<u8> {
        bytes
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Model,
    SharedMemory,
    SoftRoce,
}

pub struct Site {
    medium: Medium,
    model: Option<Model>,
}

struct Model {
    fabric: Fabric,
    server: Process,
    clients: Process,
}

impl Site {
    pub fn new(medium: Medium) -> Outcome<Self> {
        // Each node has a few descriptors, and on shared memory each link.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let model = (medium == Medium::Model).then(|| {
            let fabric = Fabric::immediate(Config { watch_buffers: false, ..Config::default() });
            let [server, clients] = [SERVER, CLIENTS].map(|ip| fabric.add_host(ip.into()).spawn());
            Model { fabric, server, clients }
        });
        Ok(Self { medium, model })
    }

    pub async fn server(&self, builder: Builder) -> Outcome<Node> {
        let process = self.model.as_ref().map(|model| &model.server);
        let node = start(builder.trusted_network(true), process, USUAL_POOL).await?;
        node.serve(EchoServer::new(Mirror))?;
        node.listen(match self.medium {
            Medium::SharedMemory => format!("shm://scale-{:x}", fastrand::u64(..)),
            Medium::Model | Medium::SoftRoce => format!("rdma://{SERVER}:0"),
        })
        .await?;
        Ok(node)
    }

    /// Only the model heeds `pool_bytes`.
    pub async fn client(&self, builder: Builder, pool_bytes: usize) -> Outcome<Node> {
        let process = self.model.as_ref().map(|model| &model.clients);
        start(builder.source(CLIENTS.into()), process, pool_bytes).await
    }

    /// The server's verbs objects. Empty off the model.
    pub fn server_audit(&self) -> Audit {
        self.model.as_ref().map(|model| model.server.audit()).unwrap_or_default()
    }

    /// Zero off the model.
    pub fn traffic(&self) -> Counters {
        self.model.as_ref().map(|model| model.fabric.counters()).unwrap_or_default()
    }
}

async fn start(builder: Builder, model: Option<&Process>, pool_bytes: usize) -> Outcome<Node> {
    let Some(process) = model else { return Ok(builder.start().await?) };
    let options = Options { pool_bytes: Some(pool_bytes), ..Options::default() };
    Ok(builder.start_with_rdma(Rdma::with_api(process.api(), options)?).await?)
}

/// Makes `count` connections, and one call on each.
pub async fn connect(client: &Node, server: &Node, count: usize) -> Outcome<Vec<EchoClient>> {
    let address = &server.addresses()[0];
    let connects =
        stream::iter(0..count).map(|_| client.connect(address)).buffer_unordered(AT_ONCE);
    let peers: Vec<_> = connects.map_ok(EchoClient::new).try_collect().await?;
    call_each(&peers).await?;
    Ok(peers)
}

pub async fn call_each(peers: &[EchoClient]) -> Outcome<()> {
    let calls = stream::iter(peers).map(|peer| echo(peer, &[7; 32])).buffer_unordered(AT_ONCE);
    calls.try_collect().await
}

pub async fn echo(peer: &EchoClient, bytes: &[u8]) -> Outcome<()> {
    if peer.echo(bytes.to_vec()).await? == bytes { Ok(()) } else { Err("a corrupt echo".into()) }
}

/// Whether the server has these many clients, none of which has needed a new link.
pub fn holds_all(server: &Node, clients: usize) -> bool {
    let stats = server.stats();
    (stats.clients, stats.links, stats.links_replaced) == (clients, clients, 0)
}

/// For the server and the client. They differ if this process may use more than one.
pub fn cores() -> Outcome<(usize, usize)> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let first = cores.next().ok_or("no core is allowed")?;
    Ok((first, cores.next().unwrap_or(first)))
}
