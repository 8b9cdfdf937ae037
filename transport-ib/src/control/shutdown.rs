//! Finishes the teardown of every link when the transport is dropped.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use verbline_core::transport::{Events, Fault, Host, Lane, LinkId, LinkInfo, Ticket, Transport};

use super::{Rdma, connections::Stage, listeners::Listeners};
use crate::{fork, lane::RdmaLane};

/// Stands in for the node, and drives the lanes that its engines have dropped.
struct Executor {
    lanes: Vec<RdmaLane>,
    now: Instant,
}

impl Host for Executor {
    fn admit(&mut self, _hint: u32) -> Option<Ticket> {
        None
    }

    fn failed(&mut self, _ticket: Ticket, _fault: Fault) {}

    fn rouse(&mut self, lane: usize) {
        self.lanes[lane].maintain(self.now, &mut Unheard);
    }
}

struct Unheard;

impl Events for Unheard {
    fn opened(&mut self, _link: LinkId, _ticket: Ticket, _info: LinkInfo) {}
    fn packet(&mut self, _link: LinkId, _bytes: &[u8]) {}
    fn writable(&mut self, _link: LinkId) {}
    fn closed(&mut self, _link: LinkId, _fault: Fault) {}
}

impl Drop for Rdma {
    fn drop(&mut self) {
        if fork::in_child() {
            return;
        }
        self.listeners = Listeners::default();
        for key in self.connections.matching(|c| matches!(c.stage, Stage::Dialling(_))) {
            self.destroy(key);
        }
        let (Some(mut lanes), Some(start)) = (self.lanes.take_orphans(), self.last_poll) else {
            return;
        };
        for lane in &mut lanes {
            // A link may still be in the mail.
            lane.maintain(start, &mut Unheard);
            lane.abandon();
        }

        // Every connection is now draining or flushing, and both stages have a deadline. Time
        // goes on from the last poll, whose clock may have been a simulated one.
        let (mut executor, began) = (Executor { lanes, now: start }, Instant::now());
        loop {
            executor.now = start + began.elapsed();
            let due = self.poll(executor.now, &mut executor);
            if self.connections.is_empty() {
                break;
            }
            let wait = due.map_or(Duration::ZERO, |due| due.duration_since(executor.now));
            let mut readable = [PollFd::new(&self.epoll, PollFlags::IN)];
            _ = poll(&mut readable, Some(&wait.try_into().unwrap_or_default()));
        }
    }
}
