//! The life of an rdma_cm id.

use std::{ffi::c_void, net::SocketAddr, ptr, time::Duration};

use verbline_ib_sys::*;

use super::{
    event::Event,
    protocol::{Message, Offer},
};
use crate::{
    Rule, Verb,
    breach::{Outcome, fail, require},
    handle::Handle,
    world::*,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    Bound,
    Listening,
    ResolvingAddress,
    AddressResolved,
    ResolvingRoute,
    RouteResolved,
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    Closed,
    /// The device was removed, or the process killed.
    Abandoned,
}

pub(crate) struct Id {
    pub handle: Handle<rdma_cm_id>,
    /// What the handle's `route.path_rec` points to, once there is a route.
    pub(super) path: Vec<ibv_sa_path_rec>,
    pub process: ProcessKey,
    pub(super) channel: CmChannelKey,
    pub(super) state: State,
    pub events: Unacknowledged,
    /// The kernel drops the events of an incoming connection until it is accepted.
    pub(super) muted: bool,

    pub device: Option<DeviceKey>,
    pub(super) context: Option<ContextKey>,
    pub(super) local: Option<SocketAddr>,
    pub(super) remote: Option<SocketAddr>,
    pub(super) holds_port: bool,
    pub(super) only_ipv6: bool,
    pub(super) reuses_address: bool,
    /// The requests that a listener may still queue.
    pub(super) backlog: usize,
    pub(super) patience: Duration,

    pub(super) peer_device: DeviceKey,
    pub(super) peer: Option<IdKey>,
    pub(super) ours: Offer,
    pub(super) theirs: Offer,
    pub(super) ack_timeout: Option<u8>,
    pub(super) tos: u8,
    pub(super) service_level: u8,
    pub(super) qp: Option<QpKey>,
    pub(super) timer: Option<Timer>,
    /// The message that awaits an answer, and how often it may still be repeated.
    pub(super) unanswered: Option<(Box<Message>, u8)>,
}

impl World {
    pub(super) fn insert_id(&mut self, channel: CmChannelKey, context: *mut c_void) -> IdKey {
        let owner = &mut self.cm_channels[channel];
        owner.ids += 1;
        let public = rdma_cm_id {
            channel: owner.handle.pointer(),
            context,
            ps: RDMA_PS_TCP,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        let process = owner.process;
        let (origin, psn) = (self.origin(process), self.dice.psn());
        self.ids.insert_with_key(|key| Id {
            handle: Handle::new(public, origin, key),
            path: Vec::new(),
            process,
            channel,
            state: State::Idle,
            events: Unacknowledged::default(),
            muted: false,
            device: None,
            context: None,
            local: None,
            remote: None,
            holds_port: false,
            only_ipv6: false,
            reuses_address: false,
            backlog: 0,
            patience: Duration::ZERO,
            peer_device: DeviceKey::MAX,
            peer: None,
            ours: Offer { psn, ..Offer::default() },
            theirs: Offer::default(),
            ack_timeout: None,
            tos: 0,
            service_level: 0,
            qp: None,
            timer: None,
            unanswered: None,
        })
    }

    pub fn create_id(
        &mut self,
        channel: CmChannelKey,
        context: *mut c_void,
        port_space: rdma_port_space,
    ) -> Outcome<*mut rdma_cm_id> {
        self.attempt(self.cm_channels[channel].process, Verb::CreateId)?;
        if port_space != RDMA_PS_TCP {
            return Rule::NotModelled.refuse(libc::EINVAL, "port spaces other than TCP");
        }
        let id = self.insert_id(channel, context);
        Ok(self.ids[id].handle.pointer())
    }

    pub fn destroy_id(&mut self, key: IdKey) {
        self.abandon_id(key);
        let id = self.ids.remove(key).expect("a live handle has an object");
        self.check_acknowledged(id.process, id.events.count, "an rdma_cm id");
        self.cm_channels[id.channel].ids -= 1;
        // A listener takes the requests that were never read with it.
        for event in self.cm_channels[id.channel].events.withdraw(key) {
            if let Some(request) = event.request {
                self.destroy_id(request);
            }
        }
        self.bury(id.handle, id.path);
    }

    /// What the kernel does for an id that goes away: it tells the peer once, and frees the port.
    fn abandon_id(&mut self, key: IdKey) {
        self.say_farewell(key);
        self.release_port(key);
        self.enter(key, State::Abandoned);
        if let Some(peer) = self.ids[key].peer
            && self.requests.get(&peer) == Some(&key)
        {
            self.requests.remove(&peer);
        }
    }

    pub fn abandon_ids(&mut self, chosen: impl Fn(&Id) -> bool) {
        let ids = self.ids.iter().filter(|(_, id)| id.state != State::Abandoned && chosen(id));
        for key in ids.map(|(key, _)| key).collect::<Vec<_>>() {
            self.abandon_id(key);
            self.report(key, Event::new(RDMA_CM_EVENT_DEVICE_REMOVAL, 0));
        }
    }

    /// Changes state, which ends any wait for an answer.
    pub(super) fn enter(&mut self, key: IdKey, state: State) {
        let id = &mut self.ids[key];
        (id.state, id.unanswered) = (state, None);
        self.agenda.cancel(id.timer.take());
    }

    /// Admits a call that needs one of these states.
    pub(super) fn attempt_in(&mut self, key: IdKey, verb: Verb, states: &[State]) -> Outcome {
        let Id { process, state, .. } = self.ids[key];
        match state {
            _ if states.contains(&state) => self.attempt(process, verb),
            State::Abandoned => fail(libc::EIO),
            // The peer brings these about, and the user may not have heard yet.
            State::DisconnectReceived | State::TimeWait | State::Closed => fail(libc::EINVAL),
            _ => Rule::CmState.refuse(libc::EINVAL, format!("{verb:?} in state {state:?}")),
        }
    }

    pub fn set_option(&mut self, key: IdKey, level: u32, name: u32, value: &[u8]) -> Outcome {
        self.attempt(self.ids[key].process, Verb::SetOption)?;
        let id = &mut self.ids[key];
        let set = value.iter().any(|&byte| byte != 0);
        let size = match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS | RDMA_OPTION_ID_ACK_TIMEOUT) => 1,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR | RDMA_OPTION_ID_AFONLY) => 4,
            _ => return Rule::NotModelled.refuse(libc::ENOSYS, format!("option {level}, {name}")),
        };
        require(value.len() == size, "an option's value has the wrong size")?;
        match name {
            RDMA_OPTION_ID_TOS => id.tos = value[0],
            RDMA_OPTION_ID_ACK_TIMEOUT => id.ack_timeout = Some(value[0]),
            RDMA_OPTION_ID_REUSEADDR => id.reuses_address = set,
            _ => id.only_ipv6 = set,
        }
        Ok(())
    }

    /// Copies an id's device, addresses and route into its C struct. librdmacm does that only
    /// within the user's own calls, so the struct never changes behind the user's back.
    pub(super) fn publish(&mut self, key: IdKey) {
        let id = &mut self.ids[key];
        // SAFETY: the handle is live, and its user is inside a call on it or on its channel.
        let public = unsafe { &mut *id.handle.pointer() };
        if let Some(context) = id.context {
            public.verbs = self.contexts[context].handle.pointer();
            public.port_num = crate::verbs::PORT;
        }
        let addresses = &mut public.route.addr;
        addresses.__bindgen_anon_1.src_storage = super::address::storage_of(id.local);
        addresses.__bindgen_anon_2.dst_storage = super::address::storage_of(id.remote);
        public.route.num_paths = id.path.len() as _;
        public.route.path_rec = id.path.first_mut().map_or(ptr::null_mut(), ptr::from_mut);
        if let Some(&ibv_sa_path_rec { sgid, dgid, pkey, .. }) = id.path.first() {
            addresses.addr.ibaddr = rdma_ib_addr { sgid, dgid, pkey };
        }
    }
}
