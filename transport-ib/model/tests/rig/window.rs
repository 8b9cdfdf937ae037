//! A type 2 memory window, and the requests that change it.

use std::ops::Range;

use verbline_ib_sys::*;

use super::{Node, Wr, made, status_of};

pub const REMOTE: ibv_access_flags =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

pub struct Mw<'a> {
    node: &'a Node,
    raw: *mut ibv_mw,
}

impl<'a> Mw<'a> {
    pub fn new(node: &'a Node) -> Self {
        // SAFETY: the node is live.
        let raw = made(unsafe { (*node.context).ops.alloc_mw.unwrap()(node.pd, IBV_MW_TYPE_2) });
        Self { node, raw: raw.unwrap() }
    }

    /// The key that a bind gives it.
    pub fn next_key(&self) -> u32 {
        // SAFETY: the window is live.
        let key = unsafe { (*self.raw).rkey };
        key & !0xff | key.wrapping_add(1) & 0xff
    }

    /// Notes the latest bind in the C struct, as the next one needs.
    pub fn advance(&self) {
        // SAFETY: the window is live.
        unsafe { (*self.raw).rkey = self.next_key() };
    }

    /// A byte of the node's memory, as named through the window.
    pub fn remote(&self, offset: usize) -> (u64, u32) {
        (self.node.remote(offset).0, self.next_key())
    }

    pub fn bind(&self, range: Range<usize>, mw_access_flags: ibv_access_flags) -> Wr {
        let mut wr = Wr::send(0, ibv_sge::default());
        wr.raw.opcode = IBV_WR_BIND_MW;
        let (addr, rkey) = self.remote(range.start);
        let (mr, length) = (self.node.mr.get(), range.len() as u64);
        let any = &mut wr.raw.__bindgen_anon_2;
        (any.bind_mw.mw, any.bind_mw.rkey) = (self.raw, rkey);
        any.bind_mw.bind_info = ibv_mw_bind_info { mr, addr, length, mw_access_flags };
        wr
    }

    pub fn invalidate(&self) -> Wr {
        let mut wr = Wr::send(0, ibv_sge::default());
        wr.raw.opcode = IBV_WR_LOCAL_INV;
        wr.raw.__bindgen_anon_1.invalidate_rkey = self.next_key();
        wr
    }
}

impl Drop for Mw<'_> {
    fn drop(&mut self) {
        // SAFETY: the node and the window are live.
        status_of(unsafe { (*self.node.context).ops.dealloc_mw.unwrap()(self.raw) }).unwrap();
    }
}
