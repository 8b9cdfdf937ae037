//! Making links: dialling and accepting.
//!
//! On both sides the lane adopts the QP before the peer is told that it may send.

use std::{io, mem, net::SocketAddr, sync::Arc};

use verbline_core::transport::{Exposure, Fault, FaultKind, Host, LinkInfo, Reach, Target, Ticket};
use verbline_ib_sys::*;

use super::{
    Rdma,
    connections::{Dial, DialStep, Endpoint, Route, Stage},
};
use crate::{
    address, explain,
    greeting::{self, Greeting},
    mail::{ConnectionKey, Opening, Order, QpName},
    pool::MAX_PACKET,
    verbs::{CmEvent, CmId, Moment, Path, QueuePair},
};

/// One byte more than the largest MTU, so that a packet of the path's full size has to cross.
const PROBE: usize = 4096 + 1;

impl Route {
    fn missing(self, error: io::Error) -> Fault {
        explain::no_route(self.source, self.target, error)
    }
}

impl Dial {
    pub(super) fn timed_out(&self) -> Fault {
        let target = self.route.target.ip();
        explain::lost(match self.step {
            DialStep::Address { .. } => format!(
                "{target} did not answer address resolution: check that it is up, and that \
                 `ping` reaches it over the RDMA interface"
            ),
            DialStep::Route => format!(
                "the subnet manager gave no path to {target} in time: check it with `sminfo`"
            ),
            DialStep::Answer => format!(
                "{target} did not answer the RDMA connection request: check that the address is \
                 on its RDMA device, and on RoCE that UDP port 4791 is open"
            ),
        })
    }
}

impl Rdma {
    pub(super) fn start_dial(
        &mut self,
        target: &Target,
        tos: Option<u8>,
    ) -> Result<(CmId, Route), Fault> {
        let target = address::socket_of(target)?;
        let route = Route { source: address::source_for(&self.options.sources, target)?, target };
        let id = self.channel()?.create_id().map_err(|error| explain::cannot("dial", error))?;
        if let Some(tos) = tos {
            id.set_tos(tos).map_err(|error| explain::cannot("set the type of service", error))?;
        }
        id.resolve_address(route.source, target, 0).map_err(|error| route.missing(error))?;
        Ok((id, route))
    }

    pub(super) fn add_dial(&mut self, id: CmId, route: Route, hint: u32, ticket: Ticket) {
        let (lane, deadline) = (ticket.lane(), ticket.deadline());
        let dial =
            Box::new(Dial { ticket, hint, route, step: DialStep::Address { earlier_tries: 0 } });
        self.connections.insert(id, lane, Stage::Dialling(dial), deadline);
        // The next poll makes the new deadline known.
        self.notifier.ring();
    }

    pub(super) fn on_connection_event(
        &mut self,
        key: ConnectionKey,
        event: &CmEvent,
        host: &mut dyn Host,
    ) {
        let outcome = match (&self.connections[key].stage, event.kind) {
            (_, RDMA_CM_EVENT_TIMEWAIT_EXIT) => Ok(()),
            (_, RDMA_CM_EVENT_DEVICE_REMOVAL) => Err(explain::lost("the RDMA device was removed")),
            (_, RDMA_CM_EVENT_ADDR_CHANGE) => {
                Err(explain::lost("the local address moved to another RDMA device"))
            }
            (Stage::Dialling(_), _) => self.advance_dial(key, event, host),
            (_, RDMA_CM_EVENT_ESTABLISHED) => {
                self.open(key);
                Ok(())
            }
            (_, RDMA_CM_EVENT_DISCONNECTED) => Err(explain::lost("the peer closed the link")),
            _ => Err(unexpected(event)),
        };
        if let Err(fault) = outcome {
            self.fail(key, fault, host);
        }
    }

    fn advance_dial(
        &mut self,
        key: ConnectionKey,
        event: &CmEvent,
        host: &mut dyn Host,
    ) -> Result<(), Fault> {
        let connection = &mut self.connections[key];
        let Stage::Dialling(dial) = &mut connection.stage else { return Ok(()) };
        let (id, route, hint) = (connection.id.clone(), dial.route, dial.hint);
        match (event.kind, event.status.saturating_neg()) {
            (RDMA_CM_EVENT_ADDR_ERROR, libc::ETIMEDOUT) => {
                let DialStep::Address { earlier_tries } = &mut dial.step else {
                    return Err(unexpected(event));
                };
                *earlier_tries += 1;
                id.resolve_address(route.source, route.target, *earlier_tries)
                    .map_err(|error| route.missing(error))
            }
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) | (RDMA_CM_EVENT_ROUTE_ERROR, libc::ETIMEDOUT) => {
                dial.step = DialStep::Route;
                id.resolve_route().map_err(|error| route.missing(error))
            }
            (RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR, code) => {
                Err(route.missing(io::Error::from_raw_os_error(code)))
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, _) => {
                dial.step = DialStep::Answer;
                let qp = self.make_qp(key)?;
                id.connect(&qp, Greeting::Request { hint }).map_err(|error| route.missing(error))
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, _) => self.on_answer(key, event.greeting, host),
            (RDMA_CM_EVENT_REJECTED, _) => Err(greeting::rejection(event.status, event.greeting)),
            (RDMA_CM_EVENT_UNREACHABLE, _) => Err(dial.timed_out()),
            _ => Err(unexpected(event)),
        }
    }

    fn on_answer(
        &mut self,
        key: ConnectionKey,
        greeting: Option<Greeting>,
        host: &mut dyn Host,
    ) -> Result<(), Fault> {
        let id = self.connections[key].id.clone();
        let Some(Greeting::Accept { mtu: mtu @ IBV_MTU_256..=IBV_MTU_4096 }) = greeting else {
            id.reject(Greeting::OtherVersion);
            return Err(Fault::new(FaultKind::Garbage, "what listens there is not verbline"));
        };
        let path = self.start_qp(key, mtu).inspect_err(|_| id.reject(Greeting::NoResources))?;
        if let Stage::Dialling(dial) =
            mem::replace(&mut self.connections[key].stage, Stage::Accepting)
        {
            self.hand_over(key, dial.ticket, path, host);
        }
        // Opened even if this fails, because the ticket must come out somewhere.
        let established = id.establish();
        self.open(key);
        established.map_err(|error| explain::lost(format!("cannot confirm the link: {error}")))
    }

    pub(super) fn on_request(&mut self, id: CmId, greeting: Option<Greeting>, host: &mut dyn Host) {
        let Some(Greeting::Request { hint }) = greeting else {
            return id.reject(Greeting::OtherVersion);
        };
        let Some(ticket) = host.admit(hint) else { return id.reject(Greeting::Busy) };
        let key = self.connections.insert(id, ticket.lane(), Stage::Accepting, ticket.deadline());
        let id = self.connections[key].id.clone();
        match self.make_qp(key).and_then(|qp| Ok((qp, self.start_qp(key, IBV_MTU_4096)?))) {
            Ok((qp, path)) => {
                self.hand_over(key, ticket, path, host);
                if let Err(error) = id.accept(&qp, path.reads, Greeting::Accept { mtu: path.mtu }) {
                    self.fail(key, explain::cannot("accept a link", error), host);
                }
            }
            Err(fault) => {
                tracing::warn!(peer = text(id.peer_address()), %fault, "refused an RDMA link");
                id.reject(Greeting::NoResources);
                self.destroy(key);
            }
        }
    }

    pub(super) fn on_early_data(&mut self, key: ConnectionKey) {
        if matches!(self.connections[key].stage, Stage::Accepting) {
            self.connections[key].id.notify_established();
            self.open(key);
        }
    }

    fn make_qp(&mut self, key: ConnectionKey) -> Result<Arc<QueuePair>, Fault> {
        let (id, lane) = (self.connections[key].id.clone(), self.connections[key].lane);
        let pool_key = self.pool_for(&id, lane)?;
        let pool = &mut self.pools[pool_key];
        let qp = QueuePair::new(&pool.queues)
            .map_err(|error| explain::cannot_make("a queue pair", pool.queues.device(), error))?;
        let (name, qp) = (QpName { pool: pool_key, number: qp.number() }, Arc::new(qp));
        pool.connections.insert(name.number, (key, Moment::now()));
        self.connections[key].endpoint = Some(Endpoint { qp: qp.clone(), name });
        Ok(qp)
    }

    fn start_qp(&self, key: ConnectionKey, max_mtu: ibv_mtu) -> Result<Path, Fault> {
        let connection = &self.connections[key];
        let start = || {
            let endpoint = connection.endpoint.as_ref().ok_or(io::ErrorKind::NotConnected)?;
            endpoint.qp.start(&connection.id, max_mtu)
        };
        start().map_err(|error| explain::lost(format!("cannot start the queue pair: {error}")))
    }

    fn hand_over(&mut self, key: ConnectionKey, ticket: Ticket, path: Path, host: &mut dyn Host) {
        let connection = &self.connections[key];
        let Some(Endpoint { qp, name }) = &connection.endpoint else { return };
        let (id, pool) = (&connection.id, &self.pools[name.pool]);
        let local = id.local_address().map(|local| format!(" from {}", local.ip()));
        let device = pool.queues.device().name();
        let origin = format!("rdma {device}:{}{}", id.port(), local.unwrap_or_default());
        pool.adapter.set_home(path.home);
        let can_read = path.reads.served > 0 && path.reads.issued > 0;
        // One packet of an InfiniBand link. With more, a pipeline's two ends take turns.
        let info = LinkInfo::new(text(id.peer_address()), origin, MAX_PACKET, 4096);
        let info = LinkInfo {
            budget: Some(pool.budget.clone()),
            probe: PROBE,
            exposure: Exposure::Fabric,
            service_level: Some(path.service_level),
            reach: if can_read { Reach::Adapter(pool.adapter.clone()) } else { Reach::Messages },
            ..info
        };
        let opening = Box::new(Opening { ticket, info });
        let adopt = Order::Adopt {
            name: *name,
            connection: key,
            qp: qp.clone(),
            max_message: path.max_message,
            opening,
        };
        self.lanes[connection.lane].send(adopt);
        self.lanes.deliver(host);
    }

    fn open(&mut self, key: ConnectionKey) {
        let connection = &mut self.connections[key];
        if let (Stage::Accepting, Some(endpoint)) = (&connection.stage, &connection.endpoint) {
            connection.stage = Stage::Open;
            self.lanes[connection.lane].send(Order::Open(endpoint.name));
            self.pools[endpoint.name.pool].queues.device().anchor_to(&connection.id);
            self.connections.set_deadline(key, None);
        }
    }
}

fn unexpected(event: &CmEvent) -> Fault {
    let CmEvent { kind, status, .. } = event;
    explain::lost(format!("the connection broke off (rdma_cm event {kind}, status {status})"))
}

fn text(address: Option<SocketAddr>) -> String {
    address.map_or_else(|| "a peer with no IP address".into(), |address| address.to_string())
}
