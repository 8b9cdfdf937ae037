//! Type 2 memory windows, each of which serves the one QP that it is bound to.

use std::ops::Range;

use verbline_ib_sys::*;

use super::{Qp, request::Payload};
use crate::{
    Rule, Verb,
    breach::{Outcome, fail},
    handle::Handle,
    world::*,
};

/// Tells the rkey of a window from that of a region.
const WINDOW_KEY: u32 = 1 << 31;
/// The limit of mlx5 (`set_bind_wr` in `providers/mlx5/qp.c`).
pub(super) const MAX_WINDOW: u64 = 1 << 31;

pub(crate) struct Window {
    handle: Handle<ibv_mw>,
    pub context: ContextKey,
    pd: PdKey,
    rkey: u32,
    pub binding: Option<Binding>,
}

#[derive(Clone)]
pub(crate) struct Binding {
    pub(super) qp: QpKey,
    pub(super) region: MrKey,
    pub(super) bytes: Range<usize>,
    pub(super) access: ibv_access_flags,
}

/// A request that the adapter carries out with no packet.
#[derive(Clone)]
pub(super) enum Local {
    Bind { old_rkey: u32, new_rkey: u32, binding: Binding },
    Invalidate { rkey: u32 },
}

fn window_of(rkey: u32) -> Option<MwKey> {
    (rkey & WINDOW_KEY != 0).then_some(((rkey & !WINDOW_KEY) >> 8) as MwKey)
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl World {
    pub fn alloc_mw(&mut self, pd: PdKey, kind: ibv_mw_type) -> Outcome<*mut ibv_mw> {
        let context = self.pds[pd].context;
        let process = self.attempt_on(context, Verb::AllocMw)?;
        if !self.config.windows {
            return fail(libc::EOPNOTSUPP);
        }
        if kind != IBV_MW_TYPE_2 {
            return Rule::NotModelled.refuse(libc::EOPNOTSUPP, "type 1 memory windows");
        }
        let key = self.windows.vacant_key();
        let rkey = WINDOW_KEY | (key as u32) << 8;
        let public = ibv_mw {
            context: self.contexts[context].handle.pointer(),
            pd: self.pds[pd].handle.pointer(),
            rkey,
            handle: 0,
            type_: kind,
        };
        let handle = Handle::new(public, self.origin(process), key);
        self.pds[pd].children += 1;
        self.windows.insert(Window { handle, context, pd, rkey, binding: None });
        Ok(self.windows[key].handle.pointer())
    }

    pub fn dealloc_mw(&mut self, key: MwKey) -> Outcome {
        self.unbind(key);
        let window = self.windows.remove(key);
        self.pds[window.pd].children -= 1;
        self.bury(window.handle, ());
        Ok(())
    }

    fn unbind(&mut self, key: MwKey) {
        if let Some(Binding { qp, region, .. }) = self.windows[key].binding.take() {
            self.qps[qp].windows -= 1;
            self.regions.entry(region).and_modify(|region| region.windows -= 1);
        }
    }

    /// The window that has this very rkey now, in the domain of `qp`.
    fn find_window(&self, qp: QpKey, rkey: u32) -> Result<MwKey, &'static str> {
        let matches = |window: &Window| window.rkey == rkey && window.pd == self.qps[qp].pd;
        let found = window_of(rkey).filter(|&key| self.windows.get(key).is_some_and(matches));
        found.ok_or("no window of the QP's domain has that key")
    }

    /// What `rkey` opens to the peer of `qp`, if it is the key of a window.
    pub(super) fn binding_of(&self, qp: QpKey, rkey: u32) -> Option<&Binding> {
        let binding = self.windows[self.find_window(qp, rkey).ok()?].binding.as_ref();
        binding.filter(|binding| binding.qp == qp)
    }

    /// The error says what was wrong with the request.
    pub(super) fn execute_local(&mut self, qp: QpKey, local: Local) -> Result<(), &'static str> {
        match local {
            Local::Bind { old_rkey, new_rkey, binding } => {
                let key = self.find_window(qp, old_rkey)?;
                let changes = binding.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
                let needs =
                    IBV_ACCESS_MW_BIND | if changes == 0 { 0 } else { IBV_ACCESS_LOCAL_WRITE };
                if self.windows[key].binding.is_some() {
                    return Err("a window was bound twice");
                }
                self.span(self.qps[qp].pd, binding.region, binding.bytes.clone(), needs)
                    .ok_or("a window is outside its region, or the region lacks a right")?;
                self.qps[qp].windows += 1;
                self.regions.entry(binding.region).and_modify(|region| region.windows += 1);
                self.windows[key].rkey = old_rkey & !0xff | new_rkey & 0xff;
                self.windows[key].binding = Some(binding);
            }
            Local::Invalidate { rkey } => {
                self.binding_of(qp, rkey).ok_or("no window with that key is bound to the QP")?;
                self.unbind(self.find_window(qp, rkey)?);
            }
        }
        Ok(())
    }

    /// Records a breach for each QP that may still touch `bytes`, for itself or for its peer.
    pub fn declare_reused(&mut self, bytes: Range<usize>) {
        let is_live = |qp: &Qp| qp.state != IBV_QPS_ERR;
        let bindings = self.windows.iter().filter_map(|(_, window)| window.binding.as_ref());
        let exposing = bindings.filter(|binding| overlap(&binding.bytes, &bytes));
        let exposing = exposing.map(|binding| &self.qps[binding.qp]);
        let using = self.qps.values().filter(|qp| {
            qp.sends.unfinished().any(|request| match &request.payload {
                Payload::Lent(loan) => loan.touches(&bytes),
                Payload::Local(Local::Bind { binding, .. }) => overlap(&binding.bytes, &bytes),
                _ => false,
            })
        });
        let reaching = exposing.chain(using).filter(|qp| is_live(qp));
        for (process, number) in reaching.map(|qp| (qp.process, qp.number)).collect::<Vec<_>>() {
            let detail = format!("memory was reused while QP {number:#x} could reach it");
            self.breach(process, Rule::BufferReused, detail);
        }
    }
}
