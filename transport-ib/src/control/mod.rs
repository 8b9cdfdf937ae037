//! The half of the transport that runs on the control thread.

mod connect;
mod connections;
mod devices;
mod lanes;
mod listeners;
mod shutdown;
mod teardown;

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
    time::Instant,
};

use rustix::event::epoll;
use slab::Slab;
use verbline_core::transport::{Fault, Host, Lane, Target, Ticket, Transport};
use verbline_ib_sys::*;

use self::{
    connections::Connections,
    devices::{DeviceEntry, PoolEntry},
    lanes::Lanes,
    listeners::Listeners,
};
use crate::{
    Options, address, explain, fork,
    mail::{Notice, Notifier},
    verbs::{CmEvent, EventChannel},
};

/// The events of each kind that one poll handles. Each may cost a slow verb, and the control
/// thread also answers for the node's liveness.
const WORK_LIMIT: usize = 64;

/// The `rdma` transport: InfiniBand and RoCE through libibverbs and librdmacm.
pub struct Rdma {
    options: Options,
    connections: Connections,
    listeners: Listeners,
    lanes: Lanes,
    pools: Slab<PoolEntry>,
    devices: Vec<DeviceEntry>,
    /// librdmacm may still have a removed device open.
    device_was_removed: bool,
    /// `None` stands for the system's libraries.
    api: Option<&'static Api>,
    /// Opened by the first listen or dial.
    channel: Option<Arc<EventChannel>>,
    notifier: Notifier,
    notices: mpsc::Receiver<Notice>,
    /// Watches the notifier, the channel and each device.
    epoll: OwnedFd,
    last_poll: Option<Instant>,
}

impl Rdma {
    /// A transport that opens the system's libraries when it first listens or dials.
    pub fn new(options: Options) -> Result<Self, Fault> {
        Self::build(None, options).map_err(|error| explain::cannot("start RDMA", error))
    }

    /// A transport that makes every call through `api`, such as a model of an adapter.
    pub fn with_api(api: &'static Api, options: Options) -> Result<Self, Fault> {
        Self::build(Some(api), options).map_err(|error| explain::cannot("start RDMA", error))
    }

    fn build(api: Option<&'static Api>, options: Options) -> io::Result<Self> {
        let (notifier, notices) = Notifier::new()?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&epoll, notifier.fd())?;
        Ok(Self {
            options,
            connections: Connections::default(),
            listeners: Listeners::default(),
            lanes: Lanes::default(),
            pools: Slab::new(),
            devices: Vec::new(),
            device_was_removed: false,
            api,
            channel: None,
            notifier,
            notices,
            epoll,
            last_poll: None,
        })
    }

    /// A failure is not remembered: the host may have a device by the next try.
    fn channel(&mut self) -> Result<Arc<EventChannel>, Fault> {
        if fork::in_child() {
            return Err(explain::forked());
        }
        if let Some(channel) = &self.channel {
            return Ok(channel.clone());
        }
        let api = self.api.map_or_else(Api::load, Ok).map_err(explain::missing_library)?;
        let channel = EventChannel::open(api).map_err(explain::no_event_channel)?;
        fork::prepare(api);
        watch(&self.epoll, channel.fd())
            .map_err(|error| explain::cannot("watch rdma_cm", error))?;
        Ok(self.channel.insert(channel).clone())
    }

    fn on_notice(&mut self, notice: Notice, now: Instant, host: &mut dyn Host) {
        match notice {
            Notice::EarlyData(key) => self.on_early_data(key),
            Notice::Draining(key) => self.on_draining(key, now),
            Notice::Released(key, windows) => self.on_released(key, windows, now),
            Notice::PoolFailed(pool, fault) => self.retire_pool(pool, &fault, host),
            Notice::Device(context, event, read) => {
                self.on_async_event(context, event, read, now, host)
            }
        }
    }

    fn on_cm_event(&mut self, event: CmEvent, now: Instant, host: &mut dyn Host) {
        if let Some(id) = event.request {
            return self.on_request(id, event.greeting, host);
        }
        if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
            self.on_device_removal(event.context, now, host);
        }
        if let Some(key) = self.connections.key_of(event.id) {
            self.on_connection_event(key, &event, host);
        } else if matches!(event.kind, RDMA_CM_EVENT_DEVICE_REMOVAL | RDMA_CM_EVENT_ADDR_CHANGE) {
            self.listeners.on_unbound(event.id, now);
        } else {
            self.on_anchor_event(&event);
        }
    }

    /// Handles a bounded number of notices and events. Returns whether more may be waiting.
    fn handle_events(&mut self, now: Instant, host: &mut dyn Host) -> bool {
        self.distribute_async_events();
        self.notifier.silence();
        let mut handled = 0;
        while handled < WORK_LIMIT
            && let Ok(notice) = self.notices.try_recv()
        {
            self.on_notice(notice, now, host);
            handled += 1;
        }
        let more_notices = handled == WORK_LIMIT;
        for _ in 0..WORK_LIMIT {
            let Some(event) = self.channel.as_ref().and_then(EventChannel::next_event) else {
                return more_notices;
            };
            self.on_cm_event(event, now, host);
        }
        true
    }
}

impl Transport for Rdma {
    fn scheme(&self) -> &'static str {
        "rdma"
    }

    fn add_lane(&mut self) -> Result<Box<dyn Lane>, Fault> {
        let lane = self.lanes.add(self.notifier.clone());
        Ok(Box::new(lane.map_err(|error| explain::cannot("make an RDMA lane", error))?))
    }

    fn listen(&mut self, target: &Target) -> Result<Target, Fault> {
        let address = address::socket_of(target)?;
        let channel = self.channel()?;
        self.listeners.add(&channel, address).map(Target::Socket)
    }

    fn unlisten(&mut self, target: &Target) {
        if let Ok(address) = address::socket_of(target) {
            self.listeners.remove(address);
        }
    }

    fn advertised(&mut self) -> Vec<SocketAddr> {
        let channel = self.channel.as_ref().filter(|_| !fork::in_child());
        channel.map(|channel| self.listeners.advertised(channel)).unwrap_or_default()
    }

    fn dial(&mut self, target: &Target, hint: u32, ticket: Ticket, host: &mut dyn Host) {
        match self.start_dial(target, ticket.tos()) {
            Ok((id, route)) => self.add_dial(id, route, hint, ticket),
            Err(fault) => host.failed(ticket, fault),
        }
    }

    fn poll(&mut self, now: Instant, host: &mut dyn Host) -> Option<Instant> {
        if fork::in_child() {
            return None;
        }
        self.last_poll = Some(now);
        let more = self.handle_events(now, host);
        self.expire(now, host);
        self.release_retired(host);
        if let Some(channel) = &self.channel {
            self.listeners.rebind(channel, now);
        }
        let next_rouse = self.lanes.rouse_all_due(now, host);
        let due = [self.connections.next_deadline(), self.listeners.next_rebind(), next_rouse];
        if more { Some(now) } else { due.into_iter().flatten().min() }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn watch(epoll: &OwnedFd, fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(epoll::add(epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}

/// Closing `fd` is not enough: another node or a forked child may hold it open.
fn unwatch(epoll: &OwnedFd, fd: BorrowedFd<'_>) {
    _ = epoll::delete(epoll, fd);
}
