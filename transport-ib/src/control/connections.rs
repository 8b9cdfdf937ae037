//! The table of connections, with their deadlines.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    ops::{Index, IndexMut},
    sync::Arc,
    time::Instant,
};

use rustc_hash::FxHashMap;
use slab::Slab;
use verbline_core::transport::Ticket;

use crate::{
    lane::BoundWindow,
    mail::{ConnectionKey, QpName},
    verbs::{CmId, IdAddress, QueuePair},
};

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) source: Option<SocketAddr>,
    pub(super) target: SocketAddr,
}

pub(super) struct Dial {
    pub(super) ticket: Ticket,
    pub(super) hint: u32,
    pub(super) route: Route,
    pub(super) step: DialStep,
}

/// What a dial is waiting for.
#[derive(Clone, Copy)]
pub(super) enum DialStep {
    Address { earlier_tries: usize },
    Route,
    Answer,
}

pub(super) enum Stage {
    /// The only stage that the lane knows nothing of.
    Dialling(Box<Dial>),
    /// Accepted, and waiting for the peer's confirmation or its first packet.
    Accepting,
    Open,
    Draining,
    /// The QP is in the error state, and may still be finishing a receive.
    Flushing,
}

/// A QP and its name in the lane.
pub(super) struct Endpoint {
    pub(super) qp: Arc<QueuePair>,
    pub(super) name: QpName,
}

pub(super) struct Connection {
    pub(super) stage: Stage,
    pub(super) lane: usize,
    /// Those that were open when the lane released the QP.
    pub(super) windows: Vec<BoundWindow>,
    /// A dial has none until its route is resolved.
    pub(super) endpoint: Option<Endpoint>,
    pub(super) id: Arc<CmId>,
    /// The adapter has reported that the QP is done with the SRQ, or is gone.
    pub(super) last_receive_seen: bool,
    deadline: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Connections {
    table: Slab<Connection>,
    by_id: FxHashMap<IdAddress, ConnectionKey>,
    deadlines: BTreeSet<(Instant, ConnectionKey)>,
}

impl Connections {
    pub(super) fn insert(
        &mut self,
        id: CmId,
        lane: usize,
        stage: Stage,
        deadline: Instant,
    ) -> ConnectionKey {
        self.by_id.insert(id.address(), self.table.vacant_key());
        let key = self.table.insert(Connection {
            stage,
            lane,
            windows: Vec::new(),
            endpoint: None,
            id: Arc::new(id),
            last_receive_seen: false,
            deadline: None,
        });
        self.set_deadline(key, Some(deadline));
        key
    }

    pub(super) fn remove(&mut self, key: ConnectionKey) -> Connection {
        self.set_deadline(key, None);
        let connection = self.table.remove(key);
        self.by_id.remove(&connection.id.address());
        connection
    }

    pub(super) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(super) fn key_of(&self, id: IdAddress) -> Option<ConnectionKey> {
        self.by_id.get(&id).copied()
    }

    /// Scans them all: only for the failure of a port, a pool or a device.
    pub(super) fn matching(&self, wanted: impl Fn(&Connection) -> bool) -> Vec<ConnectionKey> {
        self.table.iter().filter(|(_, connection)| wanted(connection)).map(|(key, _)| key).collect()
    }

    pub(super) fn set_deadline(&mut self, key: ConnectionKey, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.table[key].deadline, deadline) {
            self.deadlines.remove(&(old, key));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub(super) fn pop_expired(&mut self, now: Instant) -> Option<ConnectionKey> {
        let &(_, key) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        self.set_deadline(key, None);
        Some(key)
    }
}

impl Index<ConnectionKey> for Connections {
    type Output = Connection;

    fn index(&self, key: ConnectionKey) -> &Connection {
        &self.table[key]
    }
}

impl IndexMut<ConnectionKey> for Connections {
    fn index_mut(&mut self, key: ConnectionKey) -> &mut Connection {
        &mut self.table[key]
    }
}
