//! What a fabric's users hold, and what it has carried.

use super::{ContextKey, ProcessKey, World};

/// The live objects of a process, a host or a whole fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "each count is named after its object")]
pub struct Audit {
    pub protection_domains: usize,
    pub memory_regions: usize,
    pub memory_windows: usize,
    /// Those of the windows through which a peer can reach memory.
    pub bound_windows: usize,
    pub completion_channels: usize,
    pub completion_queues: usize,
    pub shared_receive_queues: usize,
    pub queue_pairs: usize,
    pub event_channels: usize,
    pub cm_ids: usize,
    pub unacknowledged_events: usize,
    /// Receives that were posted and whose completions have not been polled.
    pub posted_receives: usize,
    /// Sends that still hold their slots.
    pub posted_sends: usize,
    /// The sum of the regions' lengths.
    pub registered_bytes: usize,
    /// What counts against the locked-memory limit: the pages of regions and of queues.
    pub locked_bytes: usize,
}

impl Audit {
    /// Whether everything has been returned.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The traffic of a fabric so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Calls of `ibv_post_send`.
    pub doorbells: u64,
    /// Requests posted to send queues.
    pub send_requests: u64,
    /// Those of the requests that were reads, writes or atomics.
    pub one_sided_requests: u64,
    /// Entries added to CQs.
    pub completions: u64,
    /// Data packets and acknowledgements, lost ones included.
    pub packets: u64,
    /// Packets and rdma_cm messages that did not arrive.
    pub lost: u64,
    /// Times that a QP went back to send again, after a timeout or a gap.
    pub retries: u64,
    /// Times that a message found no receive posted.
    pub rnr_naks: u64,
    /// Calls of `rdma_resolve_route`, each a query to the subnet administrator.
    pub route_queries: u64,
}

impl World {
    /// Counts the objects of the chosen processes, in time linear in the size of the fabric.
    pub fn audit(&self, chosen: impl Fn(ProcessKey) -> bool) -> Audit {
        let owned = |context: ContextKey| chosen(self.contexts[context].process);
        let mut audit = Audit {
            protection_domains: self.pds.values().filter(|pd| owned(pd.context)).count(),
            completion_channels: self.channels.values().filter(|it| owned(it.context)).count(),
            event_channels: self.cm_channels.values().filter(|it| chosen(it.process)).count(),
            cm_ids: self.ids.values().filter(|id| chosen(id.process)).count(),
            unacknowledged_events: self.cm_events.values().filter(|it| chosen(it.process)).count(),
            ..Audit::default()
        };
        for (_, process) in self.processes.iter().enumerate().filter(|(key, _)| chosen(*key)) {
            audit.locked_bytes += process.locked_bytes;
        }
        for region in self.regions.values().filter(|region| owned(region.context)) {
            audit.memory_regions += 1;
            audit.registered_bytes += region.bytes.len();
        }
        for (_, window) in self.windows.iter().filter(|(_, window)| owned(window.context)) {
            audit.memory_windows += 1;
            audit.bound_windows += usize::from(window.binding.is_some());
        }
        for cq in self.cqs.values().filter(|cq| owned(cq.context)) {
            audit.completion_queues += 1;
            audit.unacknowledged_events += (cq.wakeups.count + cq.async_events.count) as usize;
        }
        for srq in self.srqs.values().filter(|srq| owned(srq.context)) {
            audit.shared_receive_queues += 1;
            audit.posted_receives += srq.receives.outstanding;
        }
        for qp in self.qps.values().filter(|qp| owned(qp.context)) {
            audit.queue_pairs += 1;
            audit.posted_receives += qp.receives.outstanding;
            audit.posted_sends += qp.sends.requests.len();
            audit.unacknowledged_events += qp.async_events.count as usize;
        }
        audit
    }
}
