//! Stands between a node and its transport, to see what no public interface shows.

use std::{
    mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline_core::transport::*;
use verbline_ib::Rdma;
use verbline_ib_model::Verb;

use crate::{
    faults::{Episode, Fault::VerbFails},
    record::{Recorder, Rule},
};

/// A defect that is planted in every node's transport, to show that the rules catch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// Changes the last byte of each long packet that arrives.
    FlipsBits,
    /// Claims to be armed without asking the adapter for a notification.
    SleepsUnarmed,
    /// Never closes a link.
    KeepsLinks,
    /// Drops the packets that are only a header, and so the heartbeats.
    LosesHeartbeats,
    /// Claims to listen, and does not.
    FeignsListening,
}

/// What the simulation keeps of a node's transport.
pub(crate) struct Observer {
    /// Outlives the node, which would wait on the real clock if it dropped this itself.
    rdma: Mutex<Rdma>,
    budgets: Mutex<Vec<Arc<ReceiveBudget>>>,
    recorder: Arc<Recorder>,
    sabotage: Option<Sabotage>,
}

impl Observer {
    pub(crate) fn new(
        rdma: Rdma,
        recorder: Arc<Recorder>,
        sabotage: Option<Sabotage>,
    ) -> Arc<Self> {
        Arc::new(Self { rdma: Mutex::new(rdma), budgets: Mutex::default(), recorder, sabotage })
    }

    pub(crate) fn transport(self: &Arc<Self>) -> Box<dyn Transport> {
        let fd = self.rdma().fd().try_clone_to_owned().expect("a descriptor");
        Box::new(ObservedTransport { observer: self.clone(), fd })
    }

    pub(crate) fn credits_lent(&self) -> u32 {
        self.budgets.lock().unwrap().iter().map(|budget| budget.lent()).sum()
    }

    /// Lets the deadlines of a killed process's links pass, so that its drop waits for none.
    pub(crate) fn expire_links(&self) {
        // The first poll learns of the links that were closed last, and sets their deadlines.
        for later in [Duration::ZERO, Duration::from_secs(60)] {
            self.rdma().poll(self.recorder.clock.read() + later, &mut NoNode);
        }
    }

    fn report_unannounced_packet(&self) {
        // An adapter that refuses to arm cannot announce anything, and its pool is replaced.
        let refuses = |it: &Episode| matches!(it.fault, VerbFails { verb: Verb::ReqNotifyCq, .. });
        if !self.recorder.record().scenario.episodes.iter().any(refuses) {
            let detail = "an armed lane had a packet while its descriptor was not readable";
            self.recorder.report(Rule::NoWakeUpIsLost, detail);
        }
    }

    fn rdma(&self) -> MutexGuard<'_, Rdma> {
        // A run that panics still drops its nodes.
        self.rdma.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct NoNode;

impl Host for NoNode {
    fn admit(&mut self, _hint: u32) -> Option<Ticket> {
        None
    }

    fn failed(&mut self, _ticket: Ticket, _fault: Fault) {}

    fn rouse(&mut self, _engine: usize) {}
}

struct ObservedTransport {
    observer: Arc<Observer>,
    fd: OwnedFd,
}

impl Transport for ObservedTransport {
    fn scheme(&self) -> &'static str {
        self.observer.rdma().scheme()
    }

    fn add_lane(&mut self) -> Result<Box<dyn Lane>, Fault> {
        let lane = self.observer.rdma().add_lane()?;
        Ok(Box::new(ObservedLane { lane, observer: self.observer.clone(), armed: false }))
    }

    fn listen(&mut self, target: &Target) -> Result<Target, Fault> {
        if self.observer.sabotage == Some(Sabotage::FeignsListening) {
            return Ok(target.clone());
        }
        self.observer.rdma().listen(target)
    }

    fn dial(&mut self, target: &Target, hint: u32, ticket: Ticket, host: &mut dyn Host) {
        self.observer.rdma().dial(target, hint, ticket, host);
    }

    fn poll(&mut self, now: Instant, host: &mut dyn Host) -> Option<Instant> {
        self.observer.rdma().poll(now, host)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

struct ObservedLane {
    lane: Box<dyn Lane>,
    observer: Arc<Observer>,
    /// Whether it has promised to make its descriptor readable before it has a packet.
    armed: bool,
}

impl ObservedLane {
    fn observe<'a>(&'a mut self, events: &'a mut dyn Events) -> (&'a mut dyn Lane, Arrivals<'a>) {
        let mut fds = [PollFd::from_borrowed_fd(self.lane.fd(), PollFlags::IN)];
        let unannounced =
            mem::take(&mut self.armed) && poll(&mut fds, Some(&Timespec::default())) == Ok(0);
        (&mut *self.lane, Arrivals { events, observer: &self.observer, unannounced })
    }
}

impl Lane for ObservedLane {
    fn poll(&mut self, events: &mut dyn Events) {
        let (lane, mut events) = self.observe(events);
        lane.poll(&mut events);
    }

    fn maintain(&mut self, now: Instant, events: &mut dyn Events) {
        let (lane, mut events) = self.observe(events);
        lane.maintain(now, &mut events);
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Option<&mut [u8]> {
        self.lane.reserve(link, len)
    }

    fn commit(&mut self, link: LinkId, doorbell: Doorbell) {
        self.lane.commit(link, doorbell);
    }

    fn flush(&mut self) {
        self.lane.flush();
    }

    fn arm(&mut self) -> bool {
        self.armed = self.observer.sabotage == Some(Sabotage::SleepsUnarmed) || self.lane.arm();
        self.armed
    }

    fn close(&mut self, link: LinkId, how: Close) {
        if self.observer.sabotage != Some(Sabotage::KeepsLinks) {
            self.lane.close(link, how);
        }
    }

    fn open_window(&mut self, link: LinkId, view: View) -> Option<(WindowId, WindowKey)> {
        self.lane.open_window(link, view)
    }

    fn close_window(&mut self, window: WindowId, token: u64) {
        self.lane.close_window(window, token);
    }

    fn submit(&mut self, link: LinkId, token: u64, work: Work) {
        self.lane.submit(link, token, work);
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.lane.fd()
    }
}

struct Arrivals<'a> {
    events: &'a mut dyn Events,
    observer: &'a Observer,
    unannounced: bool,
}

impl Events for Arrivals<'_> {
    fn opened(&mut self, link: LinkId, ticket: Ticket, info: LinkInfo) {
        self.observer.budgets.lock().unwrap().extend(info.budget.clone());
        self.events.opened(link, ticket, info);
    }

    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        if mem::take(&mut self.unannounced) {
            self.observer.report_unannounced_packet();
        }
        match (self.observer.sabotage, bytes) {
            (Some(Sabotage::FlipsBits), [rest @ .., last]) if bytes.len() > 200 => {
                self.events.packet(link, &[rest, &[!last]].concat());
            }
            (Some(Sabotage::LosesHeartbeats), _) if bytes.len() == size_of::<u64>() => {}
            _ => self.events.packet(link, bytes),
        }
    }

    fn writable(&mut self, link: LinkId) {
        self.events.writable(link);
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        self.events.closed(link, fault);
    }

    fn completed(&mut self, token: u64, outcome: Result<u64, Fault>) {
        self.events.completed(token, outcome);
    }
}
