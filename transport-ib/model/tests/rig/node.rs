//! One user of one device, with a region, a CQ and an SRQ. It tears everything down in order.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    ffi::c_int,
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::fd::BorrowedFd,
    ptr, slice,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{OFlags, fcntl_setfl},
};
use verbline_ib_sys::*;

use super::{Clock, Id, Qp, Terms, errno_of, made, status_of};

pub const MEMORY: usize = 1 << 20;
const CQ_ENTRIES: c_int = 256;
const SRQ_DEPTH: u32 = 64;

/// An event, copied before its ack.
pub struct CmEvent {
    pub kind: rdma_cm_event_type,
    pub status: c_int,
    pub id: Id,
    pub listener: *mut rdma_cm_id,
    pub param: rdma_conn_param,
    pub data: Vec<u8>,
}

/// Its objects are live until it drops, which is what each unsafe block here relies on.
pub struct Node {
    pub api: &'static Api,
    pub address: IpAddr,
    pub clock: Clock,
    pub events: *mut rdma_event_channel,
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub wakeups: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    pub mr: Cell<*mut ibv_mr>,
    memory: *mut [u8],
    ids: RefCell<BTreeSet<*mut rdma_cm_id>>,
    qps: RefCell<Vec<Qp>>,
}

fn borrow(fd: c_int) -> BorrowedFd<'static> {
    // SAFETY: each caller uses it at once, while its node keeps it open.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

fn unless_empty(returned: c_int) -> Option<()> {
    errno_of(returned)
        .inspect_err(|&errno| assert!([libc::EAGAIN, libc::EIO].contains(&errno)))
        .ok()
}

impl Node {
    pub fn new(api: &'static Api, address: IpAddr, clock: Clock) -> Self {
        let memory = Box::into_raw(vec![0; MEMORY].into_boxed_slice());
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        let attr = ibv_srq_attr { max_wr: SRQ_DEPTH, max_sge: 1, srq_limit: 0 };
        let mut srq_init = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: each object is checked before it is used.
        unsafe {
            let events = made((api.rdma_create_event_channel)()).unwrap();
            let mut raw = ptr::null_mut();
            errno_of((api.rdma_create_id)(events, &mut raw, ptr::null_mut(), RDMA_PS_TCP)).unwrap();
            Id { api, raw }.bind((address, 0).into()).unwrap();
            let context = (*raw).verbs;
            let pd = made((api.ibv_alloc_pd)(context)).unwrap();
            let wakeups = made((api.ibv_create_comp_channel)(context)).unwrap();
            let cq = made((api.ibv_create_cq)(context, CQ_ENTRIES, pd.cast(), wakeups, 0)).unwrap();
            let srq = made((api.ibv_create_srq)(pd, &mut srq_init)).unwrap();
            let mr = made((api.ibv_reg_mr)(pd, memory.cast(), MEMORY, access as _)).unwrap().into();
            for fd in [(*events).fd, (*context).async_fd, (*wakeups).fd] {
                fcntl_setfl(borrow(fd), OFlags::NONBLOCK).unwrap();
            }
            let (ids, qps) = (RefCell::new([raw].into()), RefCell::default());
            Self {
                api,
                address,
                clock,
                events,
                context,
                pd,
                wakeups,
                cq,
                srq,
                mr,
                memory,
                ids,
                qps,
            }
        }
    }

    /// Which of the CM, async and completion descriptors are readable.
    pub fn readable(&self) -> [bool; 3] {
        // SAFETY: the node is live.
        let fds = unsafe { [(*self.events).fd, (*self.context).async_fd, (*self.wakeups).fd] };
        fds.map(|fd| {
            let mut fds = [PollFd::from_borrowed_fd(borrow(fd), PollFlags::IN)];
            poll(&mut fds, Some(&Timespec::default())).unwrap() == 1
        })
    }

    pub fn id(&self) -> Id {
        let (mut raw, create) = (ptr::null_mut(), self.api.rdma_create_id);
        // SAFETY: the node is live.
        errno_of(unsafe { create(self.events, &mut raw, self.pd.cast(), RDMA_PS_TCP) }).unwrap();
        self.ids.borrow_mut().insert(raw);
        Id { api: self.api, raw }
    }

    pub fn destroy_id(&self, id: Id) {
        assert!(self.ids.borrow_mut().remove(&id.raw));
        // SAFETY: the id was live.
        errno_of(unsafe { (self.api.rdma_destroy_id)(id.raw) }).unwrap();
    }

    pub fn listen(&self, ip: IpAddr) -> Id {
        let id = self.id();
        id.bind((ip, 0).into()).unwrap();
        id.listen(0).unwrap();
        id
    }

    pub fn route_to(&self, target: SocketAddr) -> Id {
        let id = self.id();
        id.resolve_addr(Some(self.address), target).unwrap();
        self.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        id.resolve_route().unwrap();
        self.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        id
    }

    /// Reads a CM event, which the caller must acknowledge.
    pub fn hold_cm_event(&self) -> Option<*mut rdma_cm_event> {
        let mut event = ptr::null_mut();
        // SAFETY: the node is live.
        unless_empty(unsafe { (self.api.rdma_get_cm_event)(self.events, &mut event) })?;
        Some(event)
    }

    pub fn cm_event(&self) -> Option<CmEvent> {
        let event = self.hold_cm_event()?;
        // SAFETY: the event and its data are read before the ack.
        unsafe {
            let rdma_cm_event { id, listen_id: listener, event: kind, status, param } = *event;
            let param = param.conn;
            let data = match param.private_data_len {
                0 => Vec::new(),
                len => slice::from_raw_parts(param.private_data.cast(), len.into()).to_vec(),
            };
            errno_of((self.api.rdma_ack_cm_event)(event)).unwrap();
            self.ids.borrow_mut().insert(id);
            Some(CmEvent { kind, status, id: Id { api: self.api, raw: id }, listener, param, data })
        }
    }

    #[track_caller]
    pub fn expect(&self, kind: rdma_cm_event_type) -> CmEvent {
        let event = self.clock.wait(|| self.cm_event());
        assert_eq!(event.kind, kind, "the event has status {}", event.status);
        event
    }

    /// Reads an async event, which the caller must acknowledge.
    pub fn hold_async_event(&self) -> Option<ibv_async_event> {
        let mut event = ibv_async_event::default();
        // SAFETY: the node is live.
        unless_empty(unsafe { (self.api.ibv_get_async_event)(self.context, &mut event) })?;
        Some(event)
    }

    pub fn async_event(&self) -> Option<ibv_event_type> {
        let mut event = self.hold_async_event()?;
        // SAFETY: the event was just read.
        unsafe { (self.api.ibv_ack_async_event)(&mut event) };
        Some(event.event_type)
    }

    pub fn async_events(&self) -> Vec<ibv_event_type> {
        std::iter::from_fn(|| self.async_event()).collect()
    }

    pub fn qp_init(&self, terms: Terms) -> ibv_qp_init_attr {
        let cap = ibv_qp_cap {
            max_send_wr: terms.send_depth,
            max_recv_wr: terms.receive_depth,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: terms.inline,
        };
        let srq = if terms.receive_depth == 0 { self.srq } else { ptr::null_mut() };
        let (send_cq, recv_cq) = (self.cq, self.cq);
        ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type: IBV_QPT_RC, ..Default::default() }
    }

    pub fn create_qp(&self, mut init: ibv_qp_init_attr) -> Result<Qp, c_int> {
        // SAFETY: the node is live.
        let raw = made(unsafe { (self.api.ibv_create_qp)(self.pd, &mut init) })?;
        self.qps.borrow_mut().push(Qp { api: self.api, raw });
        Ok(Qp { api: self.api, raw })
    }

    pub fn qp(&self, terms: Terms) -> Qp {
        self.create_qp(self.qp_init(terms)).unwrap()
    }

    pub fn destroy_qp(&self, qp: Qp) {
        self.qps.borrow_mut().retain(|other| other.raw != qp.raw);
        // SAFETY: the QP was live.
        status_of(unsafe { (self.api.ibv_destroy_qp)(qp.raw) }).unwrap();
    }

    /// Registers the node's memory once more. The caller deregisters it.
    pub fn register(&self, access: ibv_access_flags) -> Result<*mut ibv_mr, c_int> {
        // SAFETY: the node is live.
        made(unsafe { (self.api.ibv_reg_mr)(self.pd, self.memory.cast(), MEMORY, access as _) })
    }

    pub fn deregister(&self, mr: *mut ibv_mr) {
        // SAFETY: the test passes a live region.
        status_of(unsafe { (self.api.ibv_dereg_mr)(mr) }).unwrap();
    }

    /// Swaps the node's region for one with other keys and this access.
    pub fn reregister(&self, access: ibv_access_flags) {
        self.deregister(self.mr.replace(self.register(access).unwrap()));
    }

    fn region(&self) -> ibv_mr {
        // SAFETY: the node is live.
        unsafe { *self.mr.get() }
    }

    pub fn buffer(&self, range: Range<usize>) -> ibv_sge {
        let (addr, _) = self.remote(range.start);
        ibv_sge { addr, length: range.len() as u32, lkey: self.region().lkey }
    }

    pub fn remote(&self, offset: usize) -> (u64, u32) {
        ((self.memory.expose_provenance() + offset) as u64, self.region().rkey)
    }

    pub fn fill(&self, offset: usize, bytes: &[u8]) -> ibv_sge {
        let range = offset..offset + bytes.len();
        // SAFETY: the node is live.
        unsafe { (&mut *self.memory)[range.clone()].copy_from_slice(bytes) };
        self.buffer(range)
    }

    pub fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: the node is live.
        unsafe { (&*self.memory)[range].to_vec() }
    }

    /// Posts to the SRQ.
    pub fn receive(&self, wr_id: u64, range: Range<usize>) -> Result<(), c_int> {
        let mut buffer = self.buffer(range);
        let mut wr = ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &mut buffer, num_sge: 1 };
        // SAFETY: the node is live, and the request outlives the call.
        status_of(unsafe {
            (*self.context).ops.post_srq_recv.unwrap()(self.srq, &mut wr, &mut ptr::null_mut())
        })
    }

    pub fn poll(&self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        // SAFETY: the node is live, and there is room for one completion.
        (unsafe { (*self.context).ops.poll_cq.unwrap()(self.cq, 1, &mut wc) } == 1).then_some(wc)
    }

    #[track_caller]
    pub fn wc(&self) -> ibv_wc {
        self.clock.wait(|| self.poll())
    }

    /// The id and status of the next completion.
    #[track_caller]
    pub fn completion(&self) -> (u64, ibv_wc_status) {
        let wc = self.wc();
        (wc.wr_id, wc.status)
    }

    pub fn arm(&self, solicited_only: bool) {
        // SAFETY: the node is live.
        let armed =
            unsafe { (*self.context).ops.req_notify_cq.unwrap()(self.cq, solicited_only.into()) };
        status_of(armed).unwrap();
    }

    /// Reads a CQ event, which the caller must acknowledge.
    pub fn hold_wakeup(&self) -> Option<()> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the node is live.
        unless_empty(unsafe { (self.api.ibv_get_cq_event)(self.wakeups, &mut cq, &mut context) })?;
        assert_eq!((cq, context), (self.cq, self.pd.cast()));
        Some(())
    }

    pub fn acknowledge_wakeup(&self) {
        // SAFETY: the node is live.
        unsafe { (self.api.ibv_ack_cq_events)(self.cq, 1) };
    }

    pub fn wakeup(&self) -> Option<()> {
        self.hold_wakeup().map(|()| self.acknowledge_wakeup())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        // SAFETY: nothing uses these objects afterwards, and children go before their parents.
        unsafe {
            for qp in self.qps.borrow().iter().filter(|qp| (*qp.raw).state != IBV_QPS_RESET) {
                _ = qp.enter(IBV_QPS_ERR);
            }
            self.clock.settle();
            self.async_events();
            while self.poll().is_some() {}
            let api = self.api;
            self.qps.take().iter().for_each(|qp| assert_eq!((api.ibv_destroy_qp)(qp.raw), 0));
            assert_eq!((api.ibv_destroy_srq)(self.srq), 0);
            assert_eq!((api.ibv_destroy_cq)(self.cq), 0);
            assert_eq!((api.ibv_destroy_comp_channel)(self.wakeups), 0);
            assert_eq!((api.ibv_dereg_mr)(self.mr.get()), 0);
            assert_eq!((api.ibv_dealloc_pd)(self.pd), 0);
            self.ids.take().iter().for_each(|&id| assert_eq!((api.rdma_destroy_id)(id), 0));
            (api.rdma_destroy_event_channel)(self.events);
            drop(Box::from_raw(self.memory));
        }
    }
}
