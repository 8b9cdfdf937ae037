//! The messages between two connection managers, and their timeouts.

use std::net::SocketAddr;

use verbline_ib_sys::*;

use super::{Id, address::PACKET_LIFETIME, event::Event, id::State};
use crate::{verbs::timeout_of, world::*};

/// With 15 repeats, an unanswered message is given up after 69 s.
const RESPONSE_TIMEOUT: u8 = 20;
const MAX_REPEATS: u8 = 15;

pub(super) const REJECT_DATA: usize = 148;
const REJECTED_BY_TIMEOUT: i32 = 4;
const REJECTED_FOR_NO_LISTENER: i32 = 8;
pub(super) const REJECTED_BY_USER: i32 = 28;

/// One side's terms for a connection.
#[derive(Clone, Copy, Default)]
pub(super) struct Offer {
    pub qp_num: u32,
    /// The first PSN that this side expects.
    pub psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub flow_control: u8,
    pub srq: u8,
}

#[derive(Clone)]
pub(super) enum Kind {
    Request {
        source: SocketAddr,
        target: SocketAddr,
        service_level: u8,
        offer: Offer,
        data: Vec<u8>,
    },
    Reply {
        offer: Offer,
        data: Vec<u8>,
    },
    Ready,
    Reject {
        reason: i32,
        data: Vec<u8>,
    },
    Disconnect,
    Disconnected,
}

impl Kind {
    fn reject(reason: i32) -> Self {
        Self::Reject { reason, data: vec![0; REJECT_DATA] }
    }
}

#[derive(Clone)]
pub(crate) struct Message {
    from_device: DeviceKey,
    to_device: DeviceKey,
    from: IdKey,
    /// Unknown until the passive side has answered.
    to: Option<IdKey>,
    kind: Kind,
}

impl Message {
    /// An answer from the connection manager itself, where there is no id to give one.
    fn answer(&self, kind: Kind) -> Self {
        let (from_device, to_device) = (self.to_device, self.from_device);
        Self { from_device, to_device, from: IdKey::default(), to: Some(self.from), kind }
    }
}

impl World {
    fn send_message(&mut self, message: Message) {
        if !self.loses(message.from_device, message.to_device, self.network.management_loss) {
            let delay = self.dice.delay(&self.network.management_delay);
            self.agenda.after(delay, Work::CmMessage(Box::new(message)));
        }
    }

    fn message_from(&self, key: IdKey, kind: Kind) -> Message {
        let Id { device, peer_device, peer, .. } = self.ids[key];
        let from_device = device.expect("an id with a peer has a device");
        Message { from_device, to_device: peer_device, from: key, to: peer, kind }
    }

    /// Sends a message once.
    pub(super) fn tell(&mut self, key: IdKey, kind: Kind) {
        self.send_message(self.message_from(key, kind));
    }

    /// Enters a state, and repeats a message for as long as that lasts.
    pub(super) fn ask(&mut self, key: IdKey, state: State, kind: Kind) {
        self.enter(key, state);
        self.send_and_wait(key, Box::new(self.message_from(key, kind)), MAX_REPEATS);
    }

    fn send_and_wait(&mut self, key: IdKey, message: Box<Message>, repeats: u8) {
        self.send_message((*message).clone());
        let timer = self.agenda.start_timer(timeout_of(RESPONSE_TIMEOUT), Work::CmTimer(key));
        (self.ids[key].timer, self.ids[key].unanswered) = (Some(timer), Some((message, repeats)));
    }

    pub(super) fn say_farewell(&mut self, key: IdKey) {
        let kind = match self.ids[key].state {
            State::RequestSent => Kind::reject(REJECTED_BY_TIMEOUT),
            State::RequestReceived | State::ReplySent | State::ReplyReceived => {
                Kind::reject(REJECTED_BY_USER)
            }
            State::Established => Kind::Disconnect,
            State::DisconnectReceived => Kind::Disconnected,
            _ => return,
        };
        self.tell(key, kind);
    }

    pub(super) fn become_established(&mut self, key: IdKey) {
        self.enter(key, State::Established);
        self.report(key, Event::new(RDMA_CM_EVENT_ESTABLISHED, 0));
    }

    pub(super) fn enter_time_wait(&mut self, key: IdKey) {
        self.enter(key, State::TimeWait);
        let wait = timeout_of(PACKET_LIFETIME + 1);
        self.ids[key].timer = Some(self.agenda.start_timer(wait, Work::CmTimer(key)));
    }

    /// Ends the connection for good, which frees its QP for another.
    pub(super) fn close(&mut self, key: IdKey) {
        self.enter(key, State::Closed);
        if let Some(qp) = self.ids[key].qp.and_then(|qp| self.qps.get_mut(qp)) {
            qp.connection = None;
        }
    }

    pub fn cm_timer_expired(&mut self, key: IdKey) {
        if let Some((message, repeats @ 1..)) = self.ids[key].unanswered.take() {
            return self.send_and_wait(key, message, repeats - 1);
        }
        let timed_out = |kind| Event::new(kind, -libc::ETIMEDOUT);
        let event = match self.ids[key].state {
            State::ResolvingAddress => {
                self.enter(key, State::Bound);
                timed_out(RDMA_CM_EVENT_ADDR_ERROR)
            }
            State::ResolvingRoute => {
                self.enter(key, State::AddressResolved);
                timed_out(RDMA_CM_EVENT_ROUTE_ERROR)
            }
            State::DisconnectSent => {
                self.enter_time_wait(key);
                timed_out(RDMA_CM_EVENT_DISCONNECTED)
            }
            State::TimeWait => {
                self.close(key);
                Event::new(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0)
            }
            _ => {
                self.close(key);
                timed_out(RDMA_CM_EVENT_UNREACHABLE)
            }
        };
        self.report(key, event);
    }

    pub fn cm_message_arrived(&mut self, message: Message) {
        if !self.is_active(message.to_device) {
            self.counters.lost += 1;
            return;
        }
        let addressee = message.to.or_else(|| self.requests.get(&message.from).copied());
        let live = |&key: &IdKey| self.ids.get(key).is_some_and(|id| id.state != State::Abandoned);
        match (addressee.filter(live), &message.kind) {
            (Some(key), _) => self.deliver(key, message),
            (None, Kind::Request { .. }) => self.request_connection(message),
            (None, Kind::Disconnect) => self.send_message(message.answer(Kind::Disconnected)),
            (None, _) => {}
        }
    }

    fn request_connection(&mut self, message: Message) {
        let Kind::Request { source, target, service_level, offer, ref data } = message.kind else {
            return;
        };
        let device = message.to_device;
        let Some(listener) = self.listener_for(device, target) else {
            return self.send_message(message.answer(Kind::reject(REJECTED_FOR_NO_LISTENER)));
        };
        // Beyond the backlog a request is dropped in silence, and its sender repeats it.
        if self.ids[listener].backlog == 0 {
            return;
        }
        let key = self.insert_id(self.ids[listener].channel, std::ptr::null_mut());
        if self.attach(key, device).is_err() {
            return self.destroy_id(key);
        }
        self.ids[listener].backlog -= 1;
        self.requests.insert(message.from, key);
        let id = &mut self.ids[key];
        (id.state, id.muted) = (State::RequestReceived, true);
        (id.local, id.remote) = (Some(target), Some(source));
        (id.peer_device, id.peer) = (message.from_device, Some(message.from));
        id.service_level = service_level;
        id.ours.retry_count = offer.retry_count;
        id.hear(offer);
        self.record_path(key, device);
        let mut event = Event::new(RDMA_CM_EVENT_CONNECT_REQUEST, 0).carrying(offer, data.clone());
        event.request = Some(key);
        self.report(listener, event);
    }

    fn deliver(&mut self, key: IdKey, message: Message) {
        use State::*;
        let disconnected = Event::new(RDMA_CM_EVENT_DISCONNECTED, 0);
        match (self.ids[key].state, message.kind) {
            (ReplySent, Kind::Request { .. }) => {
                if let Some((reply, _)) = self.ids[key].unanswered.clone() {
                    self.send_message(*reply);
                }
            }
            (RequestSent, Kind::Reply { offer, data }) => {
                self.enter(key, ReplyReceived);
                self.ids[key].peer = Some(message.from);
                self.ids[key].hear(offer);
                let event = Event::new(RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
                self.report(key, event.carrying(offer, data));
            }
            (Established, Kind::Reply { .. }) if self.ids[key].peer == Some(message.from) => {
                self.tell(key, Kind::Ready);
            }
            (ReplySent, Kind::Ready) => self.become_established(key),
            (
                RequestSent | RequestReceived | ReplySent | ReplyReceived | Established,
                Kind::Reject { reason, data },
            ) if self.ids[key].peer.is_none_or(|peer| peer == message.from) => {
                self.close(key);
                let event = Event::new(RDMA_CM_EVENT_REJECTED, reason);
                self.report(key, event.carrying(Offer::default(), data));
            }
            (ReplySent | Established | DisconnectSent, Kind::Disconnect) => {
                self.enter(key, DisconnectReceived);
                self.report(key, disconnected);
            }
            (TimeWait | Closed, Kind::Disconnect) => self.tell(key, Kind::Disconnected),
            (DisconnectSent, Kind::Disconnected) => {
                self.enter_time_wait(key);
                self.report(key, disconnected);
            }
            (DisconnectReceived, Kind::Disconnected) => self.enter_time_wait(key),
            _ => {}
        }
    }
}

impl Id {
    /// Adopts the read depths that mirror the peer's.
    fn hear(&mut self, offer: Offer) {
        self.theirs = offer;
        self.ours.responder_resources = offer.initiator_depth;
        self.ours.initiator_depth = offer.responder_resources;
    }
}
