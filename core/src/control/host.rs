//! What transports see of the node.

use std::{sync::Arc, time::Instant};

use super::{Command, Control, Postbox, dials::attempt_time};
use crate::{
    Settings,
    engine::Engine,
    transport::{Fault, HalfOpen, Host, Purpose, Ticket, Transport},
};

pub(super) struct TransportHost<'a> {
    lane: usize,
    now: Instant,
    settings: &'a Settings,
    engines: &'a [Arc<Engine>],
    postbox: &'a Postbox,
    half_open: &'a [HalfOpen; 2],
    accepted: &'a mut usize,
}

impl<'a> TransportHost<'a> {
    /// The transport that feeds each engine's lane number `lane`, and its host.
    pub(super) fn split(control: &'a mut Control, lane: usize) -> (&'a mut dyn Transport, Self) {
        let Control { transports, now, settings, engines, postbox, half_open, accepted, .. } =
            control;
        let host = Self { lane, now: *now, settings, engines, postbox, half_open, accepted };
        (&mut *transports[lane], host)
    }
}

impl Host for TransportHost<'_> {
    fn admit(&mut self, hint: u32) -> Option<Ticket> {
        // A stuck newcomer keeps its place for longer than a session can wait, so sessions that
        // resume have places of their own.
        let resumes = hint != 0;
        let half_open = &self.half_open[usize::from(resumes)];
        if Arc::strong_count(half_open) > self.settings.max_half_open {
            return None;
        }
        // A hint names the engine of a session that resumes. New sessions take turns.
        let turn = (hint as usize).checked_sub(1).unwrap_or_else(|| {
            *self.accepted += 1;
            *self.accepted - 1
        });
        Some(Ticket {
            lane: turn % self.engines.len(),
            tos: None,
            deadline: self.now + attempt_time(self.settings, resumes),
            purpose: Purpose::Accept(half_open.clone()),
        })
    }

    fn failed(&mut self, ticket: Ticket, fault: Fault) {
        if let Purpose::Dial(dial) = ticket.purpose {
            self.postbox.post(Command::DialFault(dial, fault));
        }
    }

    fn rouse(&mut self, engine: usize) {
        self.engines[engine].update(|state| state.maintain_lane(self.lane, self.now));
    }
}
