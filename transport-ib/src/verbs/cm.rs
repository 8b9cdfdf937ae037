//! The rdma_cm event channel and its ids.

use std::{
    ffi::c_int,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    slice,
    sync::Arc,
};

use socket2::SockAddr;
use verbline_ib_sys::*;

use super::{
    ContextId, Owned, QueuePair, ReadDepths, check, interfaces,
    queue_pair::{RETRIES, RNR_RETRIES},
    set_nonblocking,
};
use crate::{fork, greeting::Greeting};

/// The kernel's default maximum.
const BACKLOG: c_int = 1024;
/// Short, because the kernel may look at a neighbour's quick answer only when the time is up, and
/// only then says that the route has no RDMA device. Both resolutions are repeated until the
/// dial's own deadline, the last of these again and again.
const ADDRESS_TIMEOUTS_MS: [c_int; 4] = [4, 20, 100, 500];
/// On InfiniBand this is a query to the subnet manager, which is slow while a large job starts.
const ROUTE_TIMEOUT_MS: c_int = 2000;

/// Tells live ids apart.
pub(crate) type IdAddress = usize;

/// An event, copied out and already acknowledged.
pub(crate) struct CmEvent {
    pub(crate) id: IdAddress,
    pub(crate) context: Option<ContextId>,
    pub(crate) kind: rdma_cm_event_type,
    pub(crate) status: i32,
    pub(crate) greeting: Option<Greeting>,
    /// The new id of a connection request.
    pub(crate) request: Option<CmId>,
}

pub(crate) struct EventChannel {
    api: &'static Api,
    raw: NonNull<rdma_event_channel>,
}

// SAFETY: the channel is only a descriptor.
unsafe impl Send for EventChannel {}
// SAFETY: as for `Send`.
unsafe impl Sync for EventChannel {}

impl EventChannel {
    pub(crate) fn open(api: &'static Api) -> io::Result<Arc<Self>> {
        // SAFETY: no preconditions.
        let raw = NonNull::new(unsafe { (api.rdma_create_event_channel)() });
        let channel = Self { api, raw: raw.ok_or_else(io::Error::last_os_error)? };
        set_nonblocking(channel.fd())?;
        Ok(Arc::new(channel))
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open while the channel lives.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }

    pub(crate) fn create_id(self: &Arc<Self>) -> io::Result<CmId> {
        let mut id = ptr::null_mut();
        // SAFETY: the channel is live, and on success `id` is a new id on it.
        unsafe {
            let channel = self.raw.as_ptr();
            check((self.api.rdma_create_id)(channel, &mut id, ptr::null_mut(), RDMA_PS_TCP))?;
            self.own(id)
        }
    }

    /// # Safety
    ///
    /// `id` is on this channel and has no owner yet.
    unsafe fn own(self: &Arc<Self>, id: *mut rdma_cm_id) -> io::Result<CmId> {
        // SAFETY: the id holds the channel alive.
        let raw = unsafe { Owned::new(id, self.api.rdma_destroy_id) }?;
        Ok(CmId { raw, channel: self.clone() })
    }

    pub(crate) fn next_event(self: &Arc<Self>) -> Option<CmEvent> {
        let mut raw = ptr::null_mut();
        // SAFETY: the event, its id and its private data are valid until it is acknowledged.
        unsafe {
            check((self.api.rdma_get_cm_event)(self.raw.as_ptr(), &mut raw)).ok()?;
            let rdma_cm_event { id, event: kind, status, param, .. } = *raw;
            let private_data =
                NonNull::new(param.conn.private_data.cast::<u8>().cast_mut()).map(|data| {
                    slice::from_raw_parts(data.as_ptr(), param.conn.private_data_len.into())
                });
            let is_request = kind == RDMA_CM_EVENT_CONNECT_REQUEST;
            let event = CmEvent {
                id: id.addr(),
                context: ContextId::of((*id).verbs),
                kind,
                status,
                greeting: private_data.and_then(Greeting::decode),
                request: if is_request { self.own(id).ok() } else { None },
            };
            (self.api.rdma_ack_cm_event)(raw);
            Some(event)
        }
    }

    /// The addresses of this host that `wanted` picks and that lie on an RDMA device.
    pub(crate) fn local_addresses(
        self: &Arc<Self>,
        wanted: impl Fn(IpAddr) -> bool,
    ) -> Vec<IpAddr> {
        let has_device = |ip| {
            let id = self.create_id();
            id.is_ok_and(|id| id.bind(SocketAddr::new(ip, 0)).is_ok() && id.context().is_some())
        };
        let mut addresses = interfaces::addresses(self.api).unwrap_or_default();
        addresses.retain(|&ip| wanted(ip) && has_device(ip));
        addresses
    }

    /// Has librdmacm close the contexts of removed devices, which it does only while listing the
    /// devices. The kernel cannot finish removing a software device until then.
    pub(crate) fn close_removed_devices(&self) {
        let mut count = 0;
        // SAFETY: the list goes straight back to the library.
        unsafe {
            let list = (self.api.rdma_get_devices)(&mut count);
            if !list.is_null() {
                (self.api.rdma_free_devices)(list);
            }
        }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        if !fork::in_child() {
            // SAFETY: every id holds the channel alive, so none is left.
            unsafe { (self.api.rdma_destroy_event_channel)(self.raw.as_ptr()) }
        }
    }
}

/// An id with no QP attached: we make and move the QP ourselves.
pub(crate) struct CmId {
    raw: Owned<rdma_cm_id>,
    channel: Arc<EventChannel>,
}

impl CmId {
    pub(super) fn api(&self) -> &'static Api {
        self.channel.api
    }

    pub(super) fn fields(&self) -> &rdma_cm_id {
        // SAFETY: the id is live. The library writes to it only inside calls on this id or its
        // channel, which the control thread alone makes, never while it holds this reference.
        unsafe { self.raw.raw.as_ref() }
    }

    pub(crate) fn address(&self) -> IdAddress {
        self.raw.as_ptr().addr()
    }

    /// `None` until the id is bound to a device.
    pub(crate) fn context(&self) -> Option<ContextId> {
        ContextId::of(self.fields().verbs)
    }

    pub(crate) fn port(&self) -> u8 {
        self.fields().port_num
    }

    /// The local GID, once there is a route.
    pub(super) fn gid(&self) -> ibv_gid {
        // SAFETY: the union has this one member.
        unsafe { self.fields().route.addr.addr.ibaddr.sgid }
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the storage spans the whole union.
        socket_address(unsafe { &self.fields().route.addr.__bindgen_anon_1.src_storage })
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: the storage spans the whole union.
        socket_address(unsafe { &self.fields().route.addr.__bindgen_anon_2.dst_storage })
    }

    /// Call before resolving the route. The accepting end takes its path from the request.
    pub(crate) fn set_tos(&self, tos: u8) -> io::Result<()> {
        self.set_option(RDMA_OPTION_ID_TOS, tos)
    }

    /// Has the IPv6 wildcard take IPv4 too, whatever `net.ipv6.bindv6only` says.
    pub(crate) fn serve_both_families(&self) -> io::Result<()> {
        self.set_option::<c_int>(RDMA_OPTION_ID_AFONLY, 0)
    }

    fn set_option<T>(&self, name: u32, mut value: T) -> io::Result<()> {
        let (level, name, value) =
            (RDMA_OPTION_ID as c_int, name as c_int, (&raw mut value).cast());
        // SAFETY: the id is live, and the call copies no more than the value.
        check(unsafe {
            (self.api().rdma_set_option)(self.raw.as_ptr(), level, name, value, size_of::<T>())
        })
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let address = SockAddr::from(address);
        // SAFETY: the id is live, and the address is only read.
        check(unsafe { (self.api().rdma_bind_addr)(self.raw.as_ptr(), c_address(&address)) })
    }

    pub(crate) fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is live.
        check(unsafe { (self.api().rdma_listen)(self.raw.as_ptr(), BACKLOG) })
    }

    pub(crate) fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        target: SocketAddr,
        earlier_tries: usize,
    ) -> io::Result<()> {
        let timeout = ADDRESS_TIMEOUTS_MS[earlier_tries.min(ADDRESS_TIMEOUTS_MS.len() - 1)];
        let (source, target) = (source.map(SockAddr::from), SockAddr::from(target));
        let (from, to) = (source.as_ref().map_or(ptr::null_mut(), c_address), c_address(&target));
        // SAFETY: the id is live, and the addresses are only read.
        check(unsafe { (self.api().rdma_resolve_addr)(self.raw.as_ptr(), from, to, timeout) })
    }

    pub(crate) fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the id is live.
        check(unsafe { (self.api().rdma_resolve_route)(self.raw.as_ptr(), ROUTE_TIMEOUT_MS) })
    }

    /// The attributes, and their mask, that take a QP to `state` on this id's path.
    pub(super) fn qp_attributes(&self, state: ibv_qp_state) -> io::Result<(ibv_qp_attr, c_int)> {
        let (mut attributes, mut mask) = (ibv_qp_attr { qp_state: state, ..Default::default() }, 0);
        // SAFETY: the id is live, and the outputs are ours.
        check(unsafe {
            (self.api().rdma_init_qp_attr)(self.raw.as_ptr(), &mut attributes, &mut mask)
        })?;
        Ok((attributes, mask))
    }

    pub(crate) fn connect(&self, qp: &QueuePair, greeting: Greeting) -> io::Result<()> {
        self.offer(self.api().rdma_connect, qp, qp.read_depths(), greeting)
    }

    pub(crate) fn accept(
        &self,
        qp: &QueuePair,
        reads: ReadDepths,
        greeting: Greeting,
    ) -> io::Result<()> {
        self.offer(self.api().rdma_accept, qp, reads, greeting)
    }

    fn offer(
        &self,
        connect_or_accept: unsafe extern "C" fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int,
        qp: &QueuePair,
        reads: ReadDepths,
        greeting: Greeting,
    ) -> io::Result<()> {
        let greeting = greeting.encode();
        let mut parameters = rdma_conn_param {
            private_data: greeting.as_ptr().cast(),
            private_data_len: greeting.len() as u8,
            responder_resources: reads.served,
            initiator_depth: reads.issued,
            retry_count: RETRIES,
            rnr_retry_count: RNR_RETRIES,
            srq: 1,
            qp_num: qp.number(),
            ..Default::default()
        };
        // SAFETY: the id is live, and the call copies the greeting.
        check(unsafe { connect_or_accept(self.raw.as_ptr(), &mut parameters) })
    }

    pub(crate) fn establish(&self) -> io::Result<()> {
        // SAFETY: the id is live.
        check(unsafe { (self.api().rdma_establish)(self.raw.as_ptr()) })
    }

    // The rest fail only when the connection has moved on or ended, which is as good as success.

    pub(crate) fn reject(&self, greeting: Greeting) {
        let greeting = greeting.encode();
        let (data, len) = (greeting.as_ptr().cast(), greeting.len() as u8);
        // SAFETY: the id is live, and the call copies the greeting.
        unsafe { (self.api().rdma_reject)(self.raw.as_ptr(), data, len) };
    }

    /// Completes a connection whose last handshake message is late or lost.
    pub(crate) fn notify_established(&self) {
        // SAFETY: the id is live.
        unsafe { (self.api().rdma_notify)(self.raw.as_ptr(), IBV_EVENT_COMM_EST) };
    }

    pub(crate) fn disconnect(&self) {
        // SAFETY: the id is live.
        unsafe { (self.api().rdma_disconnect)(self.raw.as_ptr()) };
    }
}

fn c_address(address: &SockAddr) -> *mut sockaddr {
    address.as_ptr().cast_mut().cast()
}

fn socket_address(storage: &sockaddr_storage) -> Option<SocketAddr> {
    // SAFETY: both sides are a C `sockaddr_storage`, which is copied whole.
    let copy = unsafe {
        SockAddr::try_init(|copy, _| {
            copy.cast::<sockaddr_storage>().write(*storage);
            Ok(())
        })
    };
    copy.ok()?.1.as_socket()
}
