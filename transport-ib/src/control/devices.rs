//! The devices in use and their pools, from first use to failure or removal.

use std::{io, sync::Arc, time::Instant};

use rustc_hash::FxHashMap;
use verbline_core::transport::{Adapter, Fault, Host, ReceiveBudget};
use verbline_ib_sys::*;

use super::{
    Rdma,
    connections::{Connection, Stage},
    unwatch, watch,
};
use crate::{
    adapter::RdmaAdapter,
    explain, fork,
    greeting::Greeting,
    mail::{ConnectionKey, Notice, Order, PoolKey},
    pool::Pool,
    verbs::{AsyncEvent, CmEvent, CmId, ContextId, Device, Moment, Queues, Subscription},
};

pub(super) struct DeviceEntry {
    events: Subscription,
    adapter: Arc<RdmaAdapter>,
    /// Its events can no longer be read.
    deaf: bool,
    /// It takes no new links, and goes with its last pool.
    retired: bool,
}

impl Drop for DeviceEntry {
    /// Regions would otherwise hold the device open, and keep its removal waiting.
    fn drop(&mut self) {
        if !fork::in_child() {
            self.adapter.pins().release();
        }
    }
}

/// The control side's share of a pool. It outlives the lane's, so that the slow destruction
/// happens on the control thread.
pub(super) struct PoolEntry {
    pub(super) queues: Arc<Queues>,
    pub(super) adapter: Arc<RdmaAdapter>,
    pub(super) budget: Arc<ReceiveBudget>,
    /// By QP number, with when that QP was made.
    pub(super) connections: FxHashMap<u32, (ConnectionKey, Moment)>,
    made: Moment,
    lane: usize,
    /// It takes no new links, and goes with its last one.
    retired: bool,
}

impl PoolEntry {
    fn is_on(&self, context: ContextId) -> bool {
        self.queues.device().id() == context
    }
}

impl Rdma {
    /// The pool of `lane` on the device of `id`, made on first use.
    pub(super) fn pool_for(&mut self, id: &Arc<CmId>, lane: usize) -> Result<PoolKey, Fault> {
        let (device, adapter) = self.device_for(id)?;
        let fits = |pool: &PoolEntry| pool.lane == lane && pool.is_on(device.id());
        if let Some((key, _)) = self.pools.iter().find(|(_, pool)| fits(pool) && !pool.retired) {
            return Ok(key);
        }
        let key = self.pools.vacant_key();
        let pool = Pool::new(key, &device, lane, self.options.pool_bytes, &self.notifier)?;
        watch(&self.lanes[lane].epoll, pool.queues.fd())
            .map_err(|error| explain::cannot("watch a completion queue", error))?;
        tracing::debug!(device = device.name(), lane, shape = ?pool.shape, "made an RDMA pool");
        self.pools.insert(PoolEntry {
            queues: pool.queues.clone(),
            adapter,
            budget: Arc::new(ReceiveBudget::new(pool.shape.receive_buffers as u32)),
            connections: FxHashMap::default(),
            made: Moment::now(),
            lane,
            retired: false,
        });
        self.lanes[lane].send(Order::AddPool(pool));
        Ok(key)
    }

    fn device_for(&mut self, id: &Arc<CmId>) -> Result<(Arc<Device>, Arc<RdmaAdapter>), Fault> {
        match self.device_entry(id.context()) {
            Some(entry) if entry.retired => Err(explain::lost("the RDMA device is going away")),
            Some(entry) => Ok((entry.events.device().clone(), entry.adapter.clone())),
            None => self.open_device(id).map_err(|error| match error.kind() {
                io::ErrorKind::Unsupported => explain::unavailable(error.to_string()),
                _ => explain::cannot("open the RDMA device", error),
            }),
        }
    }

    fn open_device(&mut self, id: &Arc<CmId>) -> io::Result<(Arc<Device>, Arc<RdmaAdapter>)> {
        let device = Device::open(id)?;
        let events = Subscription::new(device.clone(), self.notifier.clone())?;
        watch(&self.epoll, device.async_fd())?;
        let adapter = RdmaAdapter::new(&device);
        self.devices.push(DeviceEntry {
            events,
            adapter: adapter.clone(),
            deaf: false,
            retired: false,
        });
        Ok((device, adapter))
    }

    fn device_entry(&mut self, context: Option<ContextId>) -> Option<&mut DeviceEntry> {
        self.devices.iter_mut().find(|entry| Some(entry.events.device().id()) == context)
    }

    pub(super) fn distribute_async_events(&mut self) {
        for entry in self.devices.iter_mut().filter(|entry| !entry.deaf) {
            if entry.events.distribute().is_err() {
                let device = entry.events.device();
                entry.deaf = true;
                unwatch(&self.epoll, device.async_fd());
                self.notifier.send(Notice::Device(
                    device.id(),
                    AsyncEvent::DeviceFailed,
                    Moment::now(),
                ));
            }
        }
    }

    /// The event may be about another node's object, or one that has gone since it was `read`.
    pub(super) fn on_async_event(
        &mut self,
        context: ContextId,
        event: AsyncEvent,
        read: Moment,
        now: Instant,
        host: &mut dyn Host,
    ) {
        let Some(entry) = self.device_entry(Some(context)) else { return };
        let device = entry.events.device().clone();
        let fault = |what: &str| explain::lost(format!("{} {what}", device.name()));
        let mut pools =
            self.pools.iter().filter(|(_, pool)| pool.is_on(context) && pool.made < read);
        let mut owner_of = |qp| {
            let &(key, made) = pools.find_map(|(_, pool)| pool.connections.get(&qp))?;
            (made < read).then_some(key)
        };
        match event {
            AsyncEvent::FirstPacket(qp) => {
                let Some(key) = owner_of(qp) else { return };
                self.on_early_data(key);
            }
            AsyncEvent::LastReceive(qp) | AsyncEvent::QpFailed(qp) => {
                let Some(key) = owner_of(qp) else { return };
                if let AsyncEvent::LastReceive(_) = event {
                    self.on_last_receive(key, now);
                }
                // Unless we stopped the QP ourselves. On an idle link no completion reports this.
                if !matches!(self.connections[key].stage, Stage::Flushing) {
                    let cause = port_fault(&device, self.connections[key].id.port());
                    self.fail(key, cause.unwrap_or(fault("shut the queue pair down")), host);
                }
            }
            AsyncEvent::QueueFailed(at) => {
                let Some((key, _)) = pools.find(|(_, p)| p.queues.has_queue_at(at)) else { return };
                self.retire_pool(key, &fault("reported a fatal error on a shared queue"), host);
            }
            AsyncEvent::PortDown(port) => {
                // The event may be from before this node's time.
                let Some(fault) = port_fault(&device, port) else { return };
                let on_port =
                    |c: &Connection| c.id.context() == Some(context) && c.id.port() == port;
                self.fail_all(on_port, &fault, host);
            }
            AsyncEvent::DeviceFailed => {
                self.retire_device(context, "failed: see the kernel's log", now, host);
            }
        }
    }

    pub(super) fn on_device_removal(
        &mut self,
        context: Option<ContextId>,
        now: Instant,
        host: &mut dyn Host,
    ) {
        self.device_was_removed = true;
        if let Some(context) = context {
            self.retire_device(context, "was removed", now, host);
        }
    }

    /// An anchor's connection is over, so the peer is sent away if it answers after all.
    pub(super) fn on_anchor_event(&mut self, event: &CmEvent) {
        let anchor =
            self.device_entry(event.context).and_then(|entry| entry.events.device().anchor());
        let Some(anchor) = anchor.filter(|anchor| anchor.address() == event.id) else { return };
        match event.kind {
            RDMA_CM_EVENT_CONNECT_RESPONSE => anchor.reject(Greeting::Busy),
            RDMA_CM_EVENT_ESTABLISHED => anchor.disconnect(),
            _ => {}
        }
    }

    fn retire_device(&mut self, context: ContextId, what: &str, now: Instant, host: &mut dyn Host) {
        let Some(entry) = self.device_entry(Some(context)).filter(|e| !e.retired) else { return };
        entry.retired = true;
        let fault = explain::lost(format!("{} {what}", entry.events.device().name()));
        tracing::warn!(%fault, "closing the links of an RDMA device");
        for (_, pool) in &mut self.pools {
            pool.retired |= pool.is_on(context);
        }
        for key in self.connections.matching(|it| it.id.context() == Some(context)) {
            // Waiting for a flush would spin: a dead device's completion channel stays readable.
            self.on_last_receive(key, now);
            self.fail(key, fault.clone(), host);
        }
    }

    /// The next link of that lane and device gets a new pool.
    pub(super) fn retire_pool(&mut self, key: PoolKey, fault: &Fault, host: &mut dyn Host) {
        let Some(pool) = self.pools.get_mut(key).filter(|pool| !pool.retired) else { return };
        pool.retired = true;
        tracing::warn!(%fault, "closing the links of an RDMA pool");
        let in_pool = |c: &Connection| c.endpoint.as_ref().is_some_and(|end| end.name.pool == key);
        self.fail_all(in_pool, fault, host);
    }

    fn fail_all(&mut self, hit: impl Fn(&Connection) -> bool, fault: &Fault, host: &mut dyn Host) {
        for key in self.connections.matching(hit) {
            self.fail(key, fault.clone(), host);
        }
    }

    /// Destroys the retired pools and devices that nothing uses any more.
    pub(super) fn release_retired(&mut self, host: &mut dyn Host) {
        self.pools.retain(|key, pool| {
            let unused = pool.retired && pool.connections.is_empty();
            if unused {
                unwatch(&self.lanes[pool.lane].epoll, pool.queues.fd());
                self.lanes[pool.lane].send(Order::RemovePool(key));
                self.lanes.deliver(host);
            }
            !unused
        });
        self.devices.retain(|entry| {
            let device = entry.events.device();
            let unused = entry.retired && !self.pools.iter().any(|(_, p)| p.is_on(device.id()));
            if unused {
                unwatch(&self.epoll, device.async_fd());
            }
            !unused
        });
        if !self.devices.iter().any(|entry| entry.retired)
            && std::mem::take(&mut self.device_was_removed)
            && let Some(channel) = &self.channel
        {
            channel.close_removed_devices();
        }
    }
}

/// `None` if the port is active.
fn port_fault(device: &Device, port: u8) -> Option<Fault> {
    let active = device.port(port).is_ok_and(|port| port.state == IBV_PORT_ACTIVE);
    let message = || format!("{} port {port} went down: check its cable and switch", device.name());
    (!active).then(|| explain::lost(message()))
}
