//! What transports see of the node.

use std::{sync::Arc, time::Instant};

use super::{Command, Control, Postbox, dials::attempt_time};
use crate::{
    Class, Settings,
    class::Layout,
    engine::Engine,
    transport::{Fault, HalfOpen, Host, Purpose, Ticket, Transport},
};

/// What a client says of a link before it is made, so that the server can choose its lane.
pub(super) struct Hint {
    /// One more than the engine of a session that resumes, and 0 for a new session.
    pub(super) engine: u16,
    pub(super) class: u16,
}

impl From<Hint> for u32 {
    fn from(Hint { engine, class }: Hint) -> Self {
        Self::from(engine) | Self::from(class) << 16
    }
}

pub(super) struct TransportHost<'a> {
    transport: usize,
    layout: Layout,
    now: Instant,
    settings: &'a Settings,
    engines: &'a [Arc<Engine>],
    postbox: &'a Postbox,
    half_open: &'a [HalfOpen; 2],
    accepted: &'a mut usize,
}

impl<'a> TransportHost<'a> {
    /// One of the transports, and its host.
    pub(super) fn split(
        control: &'a mut Control,
        transport: usize,
    ) -> (&'a mut dyn Transport, Self) {
        let Control { transports, settings, engines, postbox, half_open, accepted, .. } = control;
        let (now, layout) = (control.now, control.layout);
        let host = Self { transport, layout, now, settings, engines, postbox, half_open, accepted };
        (&mut *transports[transport], host)
    }
}

impl Host for TransportHost<'_> {
    fn admit(&mut self, hint: u32) -> Option<Ticket> {
        // A stuck newcomer keeps its place for longer than a session can wait, so sessions that
        // resume have places of their own.
        let hint = Hint { engine: hint as u16, class: (hint >> 16) as u16 };
        let resumes = hint.engine != 0;
        let half_open = &self.half_open[usize::from(resumes)];
        if Arc::strong_count(half_open) > self.settings.max_half_open {
            return None;
        }
        // A hint names the engine of a session that resumes. New sessions take turns.
        let turn = usize::from(hint.engine).checked_sub(1).unwrap_or_else(|| {
            *self.accepted += 1;
            *self.accepted - 1
        });
        // The handshake refuses a class that this node lacks, by name.
        let class = self.settings.classes.iter().position(|class| class.tag() == hint.class);
        let class = class.or(self.settings.class(Class::DEFAULT))?;
        Some(Ticket {
            lane: self.layout.in_transport(turn % self.engines.len(), class),
            tos: self.settings.classes[class].tos,
            deadline: self.now + attempt_time(self.settings, resumes),
            purpose: Purpose::Accept(half_open.clone()),
        })
    }

    fn failed(&mut self, ticket: Ticket, fault: Fault) {
        if let Purpose::Dial(dial) = ticket.purpose {
            self.postbox.post(Command::DialFault(dial, fault));
        }
    }

    fn rouse(&mut self, lane: usize) {
        let (engine, class) = self.layout.split_in_transport(lane);
        let lane = self.layout.in_engine(class, self.transport);
        self.engines[engine].update(|state| state.maintain_lane(lane, self.now));
    }
}
