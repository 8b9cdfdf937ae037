//! What the cases on remote memory share: a service, and two nodes that know each other as peers.

use std::{
    ops::RangeBounds,
    sync::{Arc, Mutex},
};

use verbline::{
    Builder, Bytes, Context, Grant, MemoryHandle, Node, Peer, Region, RemoteMemory, Rights,
    SharedRegion,
};

use crate::support::{
    pattern,
    rig::{Rig, Side},
    until,
};

#[verbline::service]
pub trait Desk {
    /// Leaves the caller with the clerk.
    async fn introduce(&self);
    async fn pass(&self, handle: MemoryHandle) -> MemoryHandle;
    /// Grants every right to `pattern(len, 0)`.
    async fn lend(&self, len: usize) -> MemoryHandle;
    /// Fills the grant with ones and twos in turn, until that fails.
    async fn scribble(&self, handle: MemoryHandle);
    async fn keep(&self, bytes: Bytes);
    /// Returns what was kept last.
    async fn give(&self) -> Bytes;
    async fn echo_rows(&self, rows: Vec<(u32, String)>) -> Vec<(u32, String)>;
}

#[derive(Default)]
pub struct Clerk {
    caller: Mutex<Option<Peer>>,
    grants: Mutex<Vec<Grant>>,
    pub kept: Mutex<Vec<Bytes>>,
}

fn caller() -> Peer {
    Context::current().unwrap().peer()
}

impl Desk for Clerk {
    async fn introduce(&self) {
        *self.caller.lock().unwrap() = Some(caller());
    }

    async fn pass(&self, handle: MemoryHandle) -> MemoryHandle {
        handle
    }

    async fn lend(&self, len: usize) -> MemoryHandle {
        let grant = filled(len, 0).share().grant(&caller(), .., every_right()).unwrap();
        let handle = grant.handle();
        self.grants.lock().unwrap().push(grant);
        handle
    }

    async fn scribble(&self, handle: MemoryHandle) {
        let remote = caller().open(handle);
        let mut inks = [1, 2].map(|ink| Region::from(vec![ink; handle.len() as usize]));
        while remote.write(0, &mut inks[0]).await.is_ok() {
            inks.swap(0, 1);
        }
    }

    async fn keep(&self, bytes: Bytes) {
        self.kept.lock().unwrap().push(bytes);
    }

    async fn give(&self) -> Bytes {
        self.kept.lock().unwrap().pop().unwrap()
    }

    async fn echo_rows(&self, rows: Vec<(u32, String)>) -> Vec<(u32, String)> {
        rows
    }
}

/// One connection, seen from both ends. The server owns the memory until the ends are swapped.
pub struct Ends {
    pub desk: DeskClient,
    pub clerk: Arc<Clerk>,
    pub server: Node,
    pub client: Node,
    pub address: String,
    /// Whom the owner grants memory.
    pub user: Peer,
    /// Whose handles the user opens.
    pub owner: Peer,
}

impl Ends {
    pub async fn new(rig: &Rig) -> Self {
        Self::tuned(rig, |node| node).await
    }

    pub async fn tuned(rig: &Rig, tune: fn(Builder) -> Builder) -> Self {
        let nodes = (rig.node(Side::Server, tune).await, rig.node(Side::Client, tune).await);
        Self::between(nodes, &rig.new_address()).await
    }

    pub async fn between((server, client): (Node, Node), address: &str) -> Self {
        let clerk = Arc::<Clerk>::default();
        server.serve(DeskServer::shared(clerk.clone())).unwrap();
        let address = server.listen(address).await.unwrap();
        Self::meet(clerk, server, client, address).await
    }

    /// A new connection to the same server.
    pub async fn beside(&self, client: Node, address: &str) -> Self {
        Self::meet(self.clerk.clone(), self.server.clone(), client, address.into()).await
    }

    async fn meet(clerk: Arc<Clerk>, server: Node, client: Node, address: String) -> Self {
        let desk = DeskClient::new(client.connect(&address).await.unwrap());
        desk.introduce().await.unwrap();
        let (user, owner) = (clerk.caller.lock().unwrap().take().unwrap(), desk.as_ref().peer());
        Self { desk, clerk, server, client, address, user, owner }
    }

    pub fn swap(&mut self) {
        std::mem::swap(&mut self.user, &mut self.owner);
    }

    /// Makes a grant, whose handle travels in a call both ways.
    pub async fn grant(
        &self,
        shared: &SharedRegion,
        range: impl RangeBounds<usize>,
        rights: Rights,
    ) -> (Grant, RemoteMemory) {
        let grant = shared.grant(&self.user, range, rights).unwrap();
        let handle = self.desk.pass(grant.handle()).await.unwrap();
        (grant, self.owner.open(handle))
    }

    /// Shares `pattern(len, 0)`, and grants every right to all of it.
    pub async fn share(&self, len: usize) -> (SharedRegion, Grant, RemoteMemory) {
        let shared = filled(len, 0).share();
        let (grant, remote) = self.grant(&shared, .., every_right()).await;
        (shared, grant, remote)
    }

    pub async fn until_nothing_is_held(&self) {
        let held = |node: &Node| {
            let stats = node.stats();
            stats.grants + stats.operations + stats.calls_made + stats.calls_served
        };
        until("no grant or operation is left", || held(&self.server) + held(&self.client) == 0)
            .await;
    }
}

pub fn every_right() -> Rights {
    Rights::READ | Rights::WRITE | Rights::ATOMIC
}

pub fn blank(len: usize) -> Region {
    Region::new(len).unwrap()
}

/// A region that holds `pattern(len, seed)`.
pub fn filled(len: usize, seed: u64) -> Region {
    let mut region = blank(len);
    region.copy_from_slice(&pattern(len, seed));
    region
}

pub fn contents(shared: &SharedRegion) -> Vec<u8> {
    let mut bytes = vec![0; shared.len()];
    shared.read(0, &mut bytes).unwrap();
    bytes
}

/// The reads, writes and atomics that the model's adapters have been given.
pub fn one_sided_requests(rig: &Rig) -> Option<u64> {
    rig.fabric().map(|fabric| fabric.counters().one_sided_requests)
}
