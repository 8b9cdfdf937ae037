//! Event channels, and the events that a user holds.

use std::ptr;

use verbline_ib_sys::*;

use super::protocol::Offer;
use crate::{
    Rule, Verb,
    breach::{Outcome, fail},
    handle::Handle,
    verbs::POISON,
    world::*,
};

pub(crate) struct Channel {
    pub handle: Handle<rdma_event_channel>,
    pub process: ProcessKey,
    pub(super) events: EventQueue<IdKey, Event>,
    pub(super) ids: usize,
}

/// An event that has not been read. That of a connection request belongs to the listener.
pub(super) struct Event {
    kind: rdma_cm_event_type,
    status: i32,
    pub request: Option<IdKey>,
    offer: Offer,
    private_data: Vec<u8>,
}

impl Event {
    pub fn new(kind: rdma_cm_event_type, status: i32) -> Self {
        Self { kind, status, request: None, offer: Offer::default(), private_data: Vec::new() }
    }

    pub fn carrying(self, offer: Offer, private_data: Vec<u8>) -> Self {
        Self { offer, private_data, ..self }
    }
}

pub(crate) struct HeldEvent {
    handle: Handle<rdma_cm_event>,
    pub process: ProcessKey,
    owner: IdKey,
    private_data: Vec<u8>,
}

impl World {
    pub fn create_cm_channel(&mut self, process: ProcessKey) -> Outcome<*mut rdma_event_channel> {
        self.attempt(process, Verb::CreateEventChannel)?;
        let devices = &self.hosts[self.processes[process].host].devices;
        if !devices.iter().any(|&device| self.devices[device].present) {
            return fail(libc::ENODEV);
        }
        let events = EventQueue::new()?;
        let origin = self.origin(process);
        let channel = self.cm_channels.insert_with_key(|key| Channel {
            handle: Handle::new(rdma_event_channel { fd: events.fd() }, origin, key),
            process,
            events,
            ids: 0,
        });
        Ok(self.cm_channels[channel].handle.pointer())
    }

    pub fn destroy_cm_channel(&mut self, channel: CmChannelKey) -> Outcome {
        if self.cm_channels[channel].ids > 0 {
            return Rule::TeardownOrder.refuse(libc::EBUSY, "an event channel still has ids");
        }
        let channel = self.cm_channels.remove(channel).expect("indexed above");
        self.bury(channel.handle, ());
        Ok(())
    }

    pub(super) fn report(&mut self, key: IdKey, event: Event) {
        let id = &self.ids[key];
        if !id.muted && !self.processes[id.process].killed {
            self.cm_channels[id.channel].events.push(key, event);
        }
    }

    pub fn get_cm_event(&mut self, channel: CmChannelKey) -> Outcome<*mut rdma_cm_event> {
        let (owner, event) = self.cm_channels[channel].events.pop()?;
        let Event { kind, status, request, offer, private_data } = event;
        let subject = request.unwrap_or(owner);
        let (id, listener) = (self.ids[subject].handle.pointer(), self.ids[owner].handle.pointer());
        self.ids[owner].events.add();
        if request.is_some() {
            self.ids[owner].backlog += 1;
            // SAFETY: both handles are live, and the user has not yet seen the new one.
            unsafe { (*id).context = (*listener).context };
        }
        if let RDMA_CM_EVENT_ADDR_RESOLVED
        | RDMA_CM_EVENT_ROUTE_RESOLVED
        | RDMA_CM_EVENT_CONNECT_REQUEST = kind
        {
            self.publish(subject);
        }
        let conn = rdma_conn_param {
            private_data: if private_data.is_empty() { ptr::null() } else { private_data.as_ptr() }
                .cast(),
            private_data_len: private_data.len() as u8,
            // Swapped, to the reader's point of view.
            responder_resources: offer.initiator_depth,
            initiator_depth: offer.responder_resources,
            flow_control: offer.flow_control,
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
            srq: offer.srq,
            qp_num: offer.qp_num,
        };
        let listen_id = request.map_or(ptr::null_mut(), |_| listener);
        let mut public = rdma_cm_event { id, listen_id, event: kind, status, ..Default::default() };
        public.param.conn = conn;
        let process = self.ids[owner].process;
        let origin = self.origin(process);
        let held = self.cm_events.insert_with_key(|key| HeldEvent {
            handle: Handle::new(public, origin, key),
            process,
            owner,
            private_data,
        });
        Ok(self.cm_events[held].handle.pointer())
    }

    pub fn ack_cm_event(&mut self, key: CmEventKey) -> Outcome {
        let mut held = self.cm_events.remove(key).expect("a live handle has an object");
        // The real ack frees both, so nothing may be read from them afterwards.
        held.private_data.fill(POISON);
        // SAFETY: the handle is live, and its user has just given it up.
        unsafe { held.handle.pointer().write_bytes(POISON, 1) };
        self.bury(held.handle, held.private_data);
        self.ids.get_mut(held.owner).map_or(Ok(()), |id| id.events.acknowledge(1))
    }
}
