//! An rdma_cm id. Its node destroys it, and tests use it only until then.

use std::{
    ffi::c_int,
    net::{IpAddr, SocketAddr},
    ptr,
};

use verbline_ib_sys::*;

use super::errno_of;

#[derive(Clone, Copy)]
pub struct Id {
    pub api: &'static Api,
    pub raw: *mut rdma_cm_id,
}

fn c_address(address: SocketAddr) -> rdma_addr__bindgen_ty_1 {
    let mut any = rdma_addr__bindgen_ty_1::default();
    match address.ip() {
        IpAddr::V4(ip) => {
            any.src_sin.sin_family = libc::AF_INET as _;
            any.src_sin.sin_addr.s_addr = u32::from_ne_bytes(ip.octets());
        }
        IpAddr::V6(ip) => {
            any.src_sin6.sin6_family = libc::AF_INET6 as _;
            any.src_sin6.sin6_addr.__in6_u.__u6_addr8 = ip.octets();
        }
    }
    any.src_sin.sin_port = address.port().to_be();
    any
}

fn rust_address(v4: sockaddr_in) -> SocketAddr {
    (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()
}

fn carrying(param: rdma_conn_param, data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        ..param
    }
}

impl Id {
    pub fn fields(self) -> rdma_cm_id {
        // SAFETY: the id is live.
        unsafe { *self.raw }
    }

    /// The local address. Of an IPv6 one, only the port is right.
    pub fn local(self) -> SocketAddr {
        // SAFETY: any bytes are a valid `sockaddr_in`.
        rust_address(unsafe { self.fields().route.addr.__bindgen_anon_1.src_sin })
    }

    pub fn remote(self) -> SocketAddr {
        // SAFETY: any bytes are a valid `sockaddr_in`.
        rust_address(unsafe { self.fields().route.addr.__bindgen_anon_2.dst_sin })
    }

    pub fn bind(self, address: SocketAddr) -> Result<(), c_int> {
        let mut address = c_address(address);
        // SAFETY: the id is live, and the address is whole.
        errno_of(unsafe { (self.api.rdma_bind_addr)(self.raw, (&raw mut address).cast()) })
    }

    pub fn listen(self, backlog: c_int) -> Result<(), c_int> {
        // SAFETY: the id is live.
        errno_of(unsafe { (self.api.rdma_listen)(self.raw, backlog) })
    }

    pub fn resolve_addr(self, source: Option<IpAddr>, target: SocketAddr) -> Result<(), c_int> {
        let mut source = source.map(|ip| c_address((ip, 0).into()));
        let source = source.as_mut().map_or(ptr::null_mut(), |it| ptr::from_mut(it).cast());
        let mut target = c_address(target);
        let target = (&raw mut target).cast();
        // SAFETY: the id is live, and the addresses are whole.
        errno_of(unsafe { (self.api.rdma_resolve_addr)(self.raw, source, target, 500) })
    }

    pub fn resolve_route(self) -> Result<(), c_int> {
        // SAFETY: the id is live.
        errno_of(unsafe { (self.api.rdma_resolve_route)(self.raw, 500) })
    }

    pub fn set_ack_timeout(self, mut code: u8) {
        let (level, name) = (RDMA_OPTION_ID as c_int, RDMA_OPTION_ID_ACK_TIMEOUT as c_int);
        let value = (&raw mut code).cast();
        // SAFETY: the id is live, and the value has one byte.
        errno_of(unsafe { (self.api.rdma_set_option)(self.raw, level, name, value, 1) }).unwrap();
    }

    pub fn qp_attr(self, qp_state: ibv_qp_state) -> Result<(ibv_qp_attr, u32), c_int> {
        let (mut attr, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
        // SAFETY: the id is live.
        errno_of(unsafe { (self.api.rdma_init_qp_attr)(self.raw, &mut attr, &mut mask) })?;
        Ok((attr, mask as u32))
    }

    pub fn connect(self, param: rdma_conn_param, data: &[u8]) -> Result<(), c_int> {
        // SAFETY: the id is live, and the data outlives the call.
        errno_of(unsafe { (self.api.rdma_connect)(self.raw, &mut carrying(param, data)) })
    }

    pub fn accept(self, param: rdma_conn_param, data: &[u8]) -> Result<(), c_int> {
        // SAFETY: the id is live, and the data outlives the call.
        errno_of(unsafe { (self.api.rdma_accept)(self.raw, &mut carrying(param, data)) })
    }

    pub fn reject(self, data: &[u8]) -> Result<(), c_int> {
        // SAFETY: the id is live, and the data outlives the call.
        errno_of(unsafe {
            (self.api.rdma_reject)(self.raw, data.as_ptr().cast(), data.len() as u8)
        })
    }

    pub fn establish(self) -> Result<(), c_int> {
        // SAFETY: the id is live.
        errno_of(unsafe { (self.api.rdma_establish)(self.raw) })
    }

    pub fn notify(self) -> Result<(), c_int> {
        // SAFETY: the id is live.
        errno_of(unsafe { (self.api.rdma_notify)(self.raw, IBV_EVENT_COMM_EST) })
    }

    pub fn disconnect(self) -> Result<(), c_int> {
        // SAFETY: the id is live.
        errno_of(unsafe { (self.api.rdma_disconnect)(self.raw) })
    }
}
