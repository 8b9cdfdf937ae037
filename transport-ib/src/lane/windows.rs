//! The windows that core has opened on a lane's links and not yet seen closed.

use std::{ops::Range, sync::Arc};

use verbline_core::transport::{LinkId, Rights, View, WindowKey};

use crate::{
    adapter::Region,
    pool::Pool,
    verbs::{MAX_WINDOW, QueuePair, Requests, Window},
};

/// A window that is bound, or is about to be, with what must outlive that.
pub(crate) struct BoundWindow {
    pub(super) window: Window,
    region: Arc<Region>,
    _qp: Arc<QueuePair>,
    range: Range<usize>,
    rights: Rights,
}

impl BoundWindow {
    pub(super) fn new(pool: &mut Pool, qp: &Arc<QueuePair>, view: View) -> Option<Self> {
        let device = pool.queues.device();
        if !device.has_windows() || !(1..=MAX_WINDOW).contains(&view.range.len()) {
            return None;
        }
        let parts = Region::of(view.memory, &**device).for_window(view.range, view.rights);
        let parts = parts.and_then(|part| Ok((part, pool.spare_windows.take(device)?)));
        let ((region, range), window) =
            parts.inspect_err(|error| tracing::debug!(%error, "cannot open a window")).ok()?;
        Some(Self { window, region, _qp: qp.clone(), range, rights: view.rights })
    }

    pub(super) fn key(&self) -> WindowKey {
        WindowKey { key: self.window.key(), address: self.region.memory().address_of(&self.range) }
    }

    pub(super) fn bind(&self, id: u64, requests: &mut Requests) {
        requests.bind(id, &self.window, self.region.memory(), &self.range, self.rights);
    }
}

pub(super) struct OpenWindow {
    /// Until that link's QP is destroyed.
    pub(super) link: Option<LinkId>,
    /// Until the link is released, when the control side takes it.
    pub(super) bound: Option<BoundWindow>,
    /// The token of `close_window`.
    pub(super) closing: Option<u64>,
}
