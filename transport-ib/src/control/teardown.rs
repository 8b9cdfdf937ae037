//! Ending links.
//!
//! The lane releases a QP, after its last send has completed if it drains. Then: move the QP to
//! the error state and disconnect, wait until it is done with the SRQ, empty the CQ, destroy its
//! windows and then it, and tell the lane that what its requests held is free.

use std::time::{Duration, Instant};

use verbline_core::transport::{Fault, Host};

use super::{Rdma, WORK_LIMIT, connections::Stage};
use crate::{
    explain,
    lane::BoundWindow,
    mail::{ConnectionKey, Order},
};

/// A dead path fails sooner, so this only ends the wait for a peer that does not receive.
const DRAIN_TIME: Duration = Duration::from_secs(1);
/// How long to wait for `LAST_WQE_REACHED`, which Soft-RoCE on Linux 6.1 never sends.
const FLUSH_TIME: Duration = Duration::from_millis(100);

impl Rdma {
    /// Starts to end a connection, whatever its stage.
    pub(super) fn fail(&mut self, key: ConnectionKey, fault: Fault, host: &mut dyn Host) {
        let connection = &self.connections[key];
        match (&connection.stage, &connection.endpoint) {
            (Stage::Flushing, _) => {}
            (Stage::Dialling(_), _) | (_, None) => {
                if let Stage::Dialling(dial) = self.destroy(key) {
                    host.failed(dial.ticket, fault);
                }
            }
            (_, Some(endpoint)) => {
                self.lanes[connection.lane].send(Order::Fail(endpoint.name, fault));
            }
        }
    }

    pub(super) fn on_draining(&mut self, key: ConnectionKey, now: Instant) {
        let connection = &mut self.connections[key];
        connection.stage = Stage::Draining;
        self.lanes[connection.lane].draining_links += 1;
        self.connections.set_deadline(key, Some(now + DRAIN_TIME));
    }

    pub(super) fn on_released(
        &mut self,
        key: ConnectionKey,
        windows: Vec<BoundWindow>,
        now: Instant,
    ) {
        let connection = &mut self.connections[key];
        connection.windows = windows;
        if let Stage::Draining = std::mem::replace(&mut connection.stage, Stage::Flushing) {
            self.lanes[connection.lane].draining_links -= 1;
        }
        let stopped = connection.endpoint.as_ref().is_some_and(|end| end.qp.stop().is_ok());
        connection.id.disconnect();
        let wait =
            if stopped && !connection.last_receive_seen { FLUSH_TIME } else { Duration::ZERO };
        self.connections.set_deadline(key, Some(now + wait));
    }

    pub(super) fn on_last_receive(&mut self, key: ConnectionKey, now: Instant) {
        self.connections[key].last_receive_seen = true;
        if let Stage::Flushing = self.connections[key].stage {
            self.connections.set_deadline(key, Some(now));
        }
    }

    /// Acts on a bounded number of deadlines.
    pub(super) fn expire(&mut self, now: Instant, host: &mut dyn Host) {
        let mut flushed = Vec::new();
        for _ in 0..WORK_LIMIT {
            let Some(key) = self.connections.pop_expired(now) else { break };
            match &self.connections[key].stage {
                Stage::Flushing => {
                    self.lanes[self.connections[key].lane].send(Order::Sweep);
                    flushed.push(key);
                }
                Stage::Dialling(dial) => self.fail(key, dial.timed_out(), host),
                _ => self.fail(key, explain::lost("the peer did not answer in time"), host),
            }
        }
        self.lanes.deliver(host);
        for key in flushed {
            let connection = &self.connections[key];
            let (lane, name) = (connection.lane, connection.endpoint.as_ref().map(|e| e.name));
            self.destroy(key);
            if let Some(name) = name {
                self.lanes[lane].send(Order::Forget(name));
            }
        }
    }

    /// Destroys the QP and then the id of a connection that the lane does not hold.
    pub(super) fn destroy(&mut self, key: ConnectionKey) -> Stage {
        let connection = self.connections.remove(key);
        drop(connection.windows);
        if let Some(endpoint) = connection.endpoint {
            self.pools[endpoint.name.pool].connections.remove(&endpoint.name.number);
        }
        connection.stage
    }
}
