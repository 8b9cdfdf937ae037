//! Starts nodes on one transport, under one kind of driver.

use std::{env, net::IpAddr, sync::Arc, thread};

use libtest_mimic::Trial;
use rustix::thread::{CpuSet, sched_getaffinity};
use tokio::runtime;
use verbline::{Builder, Connection, Error, Node};
use verbline_core::transport::Transport;
use verbline_ib::{Options, Rdma};
use verbline_ib_model::{Config, Fabric, Process};
use verbline_shm::SharedMemory;
use verbline_tcp::Tcp;

use super::{
    PATIENCE,
    flow::FlowServer,
    probe::{ProbeClient, ProbeServer, Prober},
    witness::WitnessServer,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Shm,
    /// On loopback.
    Tcp,
    /// The verbs transport on the adapter model.
    Model,
    /// The verbs transport on two Soft-RoCE devices, which exist only in the lab's guest.
    SoftRoce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drive {
    OneThread,
    Workers,
    Pinned,
}

#[derive(Clone, Copy)]
pub enum Side {
    Server = 1,
    Client = 2,
}

pub struct Rig {
    pub medium: Medium,
    pub drive: Drive,
    /// Which of the guest's rails carries Soft-RoCE traffic.
    pub rail: u8,
    model: Option<(Fabric, [Process; 2])>,
}

/// A node that serves the probe.
pub struct Server {
    pub node: Node,
    pub prober: Arc<Prober>,
    pub address: String,
}

pub fn in_lab() -> bool {
    env::var_os("VERBLINE_LAB").is_some()
}

pub fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()
}

impl Rig {
    pub fn new(medium: Medium, drive: Drive) -> Self {
        assert!(medium != Medium::SoftRoce || in_lab(), "the rails exist only in the lab's guest");
        let mut rig = Self { medium, drive, rail: 0, model: None };
        if medium == Medium::Model {
            let fabric = Fabric::immediate(Config::default());
            let processes =
                [Side::Server, Side::Client].map(|side| fabric.add_host(rig.ip(side)).spawn());
            rig.model = Some((fabric, processes));
        }
        rig
    }

    /// A test that runs `case` on a new rig. Outside the lab, one on Soft-RoCE shows as ignored.
    pub fn trial(
        name: &str,
        medium: Medium,
        drive: Drive,
        case: impl AsyncFnOnce(&mut Rig) + Send + 'static,
    ) -> Trial {
        Self::trial_after(|| (), name, medium, drive, case)
    }

    /// The same on a thread of its own, which `prepare` may move to other namespaces.
    pub fn trial_after(
        prepare: fn(),
        name: &str,
        medium: Medium,
        drive: Drive,
        case: impl AsyncFnOnce(&mut Rig) + Send + 'static,
    ) -> Trial {
        let run = move || {
            prepare();
            let mut rig = Self::new(medium, drive);
            let runtime = rig.runtime();
            let finished =
                runtime.block_on(async { tokio::time::timeout(PATIENCE, case(&mut rig)).await });
            drop(runtime);
            Ok(finished?)
        };
        let run = || thread::spawn(run).join().unwrap_or_else(|why| std::panic::resume_unwind(why));
        Trial::test(format!("{medium:?}::{drive:?}::{name}"), run)
            .with_ignored_flag(medium == Medium::SoftRoce && !in_lab())
    }

    pub fn runtime(&self) -> runtime::Runtime {
        let mut builder = match self.drive {
            Drive::Workers => runtime::Builder::new_multi_thread(),
            Drive::OneThread | Drive::Pinned => runtime::Builder::new_current_thread(),
        };
        builder.worker_threads(3).enable_all().build().unwrap()
    }

    pub fn ip(&self, side: Side) -> IpAddr {
        [10, 77, self.rail, side as u8].into()
    }

    pub fn scheme(&self) -> &'static str {
        match self.medium {
            Medium::Shm => "shm",
            Medium::Tcp => "tcp",
            Medium::Model | Medium::SoftRoce => "rdma",
        }
    }

    pub fn fabric(&self) -> Option<&Fabric> {
        self.model.as_ref().map(|(fabric, _)| fabric)
    }

    /// An address that nothing listens on yet.
    pub fn new_address(&self) -> String {
        match self.medium {
            Medium::Shm => format!("shm://test-{:x}", fastrand::u64(..)),
            Medium::Tcp => "tcp://127.0.0.1:0".into(),
            Medium::Model | Medium::SoftRoce => format!("rdma://{}:0", self.ip(Side::Server)),
        }
    }

    pub fn builder(&self, side: Side) -> Builder {
        let builder = Node::builder().trusted_network(true).call_timeout(PATIENCE / 2);
        let cores = allowed_cores();
        match self.drive {
            Drive::Pinned => builder.cores([cores[side as usize % cores.len()]]),
            Drive::OneThread | Drive::Workers => builder,
        }
    }

    fn rdma(&self, side: Side) -> Rdma {
        let options = Options { sources: vec![self.ip(side)], ..Options::default() };
        match &self.model {
            Some((_, processes)) => Rdma::with_api(processes[side as usize - 1].api(), options),
            None => Rdma::new(options),
        }
        .unwrap()
    }

    /// The bare transport under test.
    pub fn transport(&self, side: Side) -> Box<dyn Transport> {
        match self.medium {
            Medium::Shm => Box::new(SharedMemory::new().unwrap()),
            Medium::Tcp => Box::new(Tcp::new(verbline_tcp::Options::default()).unwrap()),
            Medium::Model | Medium::SoftRoce => Box::new(self.rdma(side)),
        }
    }

    pub async fn node(&self, side: Side, tune: impl FnOnce(Builder) -> Builder) -> Node {
        tune(self.builder(side)).start_with_rdma(self.rdma(side)).await.unwrap()
    }

    pub async fn server_at(&self, address: &str, tune: impl FnOnce(Builder) -> Builder) -> Server {
        let (node, prober) = (self.node(Side::Server, tune).await, Arc::<Prober>::default());
        node.serve(ProbeServer::shared(prober.clone())).unwrap();
        node.serve(FlowServer::shared(prober.clone())).unwrap();
        node.serve(WitnessServer::shared(prober.clone())).unwrap();
        let address = node.listen(address).await.unwrap();
        Server { node, prober, address }
    }

    pub async fn server(&self, tune: impl FnOnce(Builder) -> Builder) -> Server {
        self.server_at(&self.new_address(), tune).await
    }

    /// Connects from a new node, which lives as long as the connection.
    pub async fn dial(
        &self,
        address: &str,
        tune: impl FnOnce(Builder) -> Builder,
    ) -> Result<Connection, Error> {
        self.node(Side::Client, tune).await.connect(address).await
    }

    pub async fn connect(
        &self,
        address: &str,
        tune: impl FnOnce(Builder) -> Builder,
    ) -> Result<ProbeClient, Error> {
        self.dial(address, tune).await.map(ProbeClient::new)
    }

    /// A server and a client with default settings.
    pub async fn pair(&self) -> (Server, ProbeClient) {
        let server = self.server(|node| node).await;
        let client = self.connect(&server.address, |node| node).await.unwrap();
        (server, client)
    }

    /// The same with the client's node, and a client of any service.
    pub async fn trio<C>(&self, client: fn(Connection) -> C) -> (Server, Node, C) {
        let server = self.server(|node| node).await;
        let node = self.node(Side::Client, |node| node).await;
        let client = client(node.connect(&server.address).await.unwrap());
        (server, node, client)
    }
}

impl Drop for Rig {
    /// Every case on the model also checks that the nodes gave back all that they took.
    fn drop(&mut self) {
        if let Some((fabric, _)) = self.model.as_ref().filter(|_| !thread::panicking()) {
            // A pinned thread may still be dropping the last handle of a node.
            let returned = super::until("all is returned", || fabric.audit().is_empty());
            futures::executor::block_on(returned);
        }
    }
}
