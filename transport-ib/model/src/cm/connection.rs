//! The calls that make and end a connection between QPs that the user owns.

use verbline_ib_sys::*;

use super::{
    Id,
    address::PACKET_LIFETIME,
    id::State,
    protocol::{Kind, Offer, REJECT_DATA, REJECTED_BY_USER},
};
use crate::{
    Rule, Verb,
    breach::{Outcome, fail, require},
    verbs::{MAX_READS, PORT, TO_INIT, TO_RTR, TO_RTS},
    world::*,
};

const REQUEST_DATA: usize = 56;
const REPLY_DATA: usize = 196;
/// Asks for as many reads as the device, or the peer, allows.
const MOST_READS: u8 = 0xff;

fn padded(private_data: &[u8], size: usize) -> Outcome<Vec<u8>> {
    if private_data.len() > size {
        let detail = format!("{} bytes, where {size} fit", private_data.len());
        return Rule::PrivateData.refuse(libc::EINVAL, detail);
    }
    let mut data = private_data.to_vec();
    data.resize(size, 0);
    Ok(data)
}

impl Offer {
    /// Takes the user's parameters over these, whose read depths are the defaults.
    fn with(self, param: &rdma_conn_param) -> Outcome<Self> {
        let reads = |asked, default| match asked {
            MOST_READS => Ok(default),
            _ => require(asked <= MAX_READS, "a read depth over the device's").map(|()| asked),
        };
        Ok(Self {
            psn: self.psn,
            qp_num: param.qp_num,
            responder_resources: reads(param.responder_resources, self.responder_resources)?,
            initiator_depth: reads(param.initiator_depth, self.initiator_depth)?,
            retry_count: param.retry_count.min(7),
            rnr_retry_count: param.rnr_retry_count.min(7),
            flow_control: param.flow_control,
            srq: param.srq,
        })
    }
}

impl World {
    /// Ties the QP that the user named to this connection.
    fn claim_qp(&mut self, key: IdKey, qp_num: u32) -> Outcome {
        let Id { device, context, .. } = self.ids[key];
        let qp = device.and_then(|device| self.devices[device].qps.get(&qp_num)).copied();
        let Some(qp) = qp.filter(|&qp| Some(self.qps[qp].context) == context) else {
            return Rule::CmState.refuse(libc::EINVAL, "qp_num names no QP on the id's device");
        };
        if self.qps[qp].connection.is_some() {
            return Rule::CmState.refuse(libc::EINVAL, "a QP was reused before TIMEWAIT_EXIT");
        }
        (self.qps[qp].connection, self.ids[key].qp) = (Some(key), Some(qp));
        Ok(())
    }

    /// The peer may send as soon as it hears from this side.
    fn invite_peer(&mut self, key: IdKey) {
        let Some(qp) = self.ids[key].qp.and_then(|qp| self.qps.get_mut(qp)) else { return };
        qp.responder.invited = true;
        if qp.state < IBV_QPS_RTR {
            let detail = "the peer was told to start before the QP was ready to receive";
            self.breach(self.ids[key].process, Rule::CmState, detail);
        }
    }

    pub fn connect(&mut self, key: IdKey, param: &rdma_conn_param, data: &[u8]) -> Outcome {
        self.attempt_in(key, Verb::Connect, &[State::RouteResolved])?;
        let data = padded(data, REQUEST_DATA)?;
        let most = Offer {
            responder_resources: MAX_READS,
            initiator_depth: MAX_READS,
            ..self.ids[key].ours
        };
        let offer = most.with(param)?;
        self.claim_qp(key, offer.qp_num)?;
        let id = &mut self.ids[key];
        id.ours = offer;
        let (source, target) = id.local.zip(id.remote).expect("the route is resolved");
        let request =
            Kind::Request { source, target, service_level: id.service_level, offer, data };
        self.ask(key, State::RequestSent, request);
        Ok(())
    }

    pub fn accept(&mut self, key: IdKey, param: &rdma_conn_param, data: &[u8]) -> Outcome {
        self.attempt_in(key, Verb::Accept, &[State::RequestReceived])?;
        let data = padded(data, REPLY_DATA)?;
        let Id { ours, theirs, .. } = self.ids[key];
        let offer = ours.with(param)?;
        if offer.initiator_depth > theirs.responder_resources {
            return Rule::ReadDepth.refuse(libc::EINVAL, "more reads than the request allows");
        }
        self.claim_qp(key, offer.qp_num)?;
        self.invite_peer(key);
        // The request's retry count governs both directions.
        self.ids[key].ours = Offer { retry_count: theirs.retry_count, ..offer };
        self.ids[key].muted = false;
        self.ask(
            key,
            State::ReplySent,
            Kind::Reply { offer: Offer { retry_count: 0, ..offer }, data },
        );
        Ok(())
    }

    pub fn establish(&mut self, key: IdKey) -> Outcome {
        self.attempt_in(key, Verb::Establish, &[State::ReplyReceived])?;
        self.invite_peer(key);
        self.enter(key, State::Established);
        self.tell(key, Kind::Ready);
        Ok(())
    }

    pub fn reject(&mut self, key: IdKey, data: &[u8]) -> Outcome {
        let states = [State::RequestReceived, State::ReplyReceived, State::ReplySent];
        self.attempt_in(key, Verb::Reject, &states)?;
        let data = padded(data, REJECT_DATA)?;
        self.tell(key, Kind::Reject { reason: REJECTED_BY_USER, data });
        self.close(key);
        Ok(())
    }

    pub fn notify(&mut self, key: IdKey, event: ibv_event_type) -> Outcome {
        require(event == IBV_EVENT_COMM_EST, "rdma_notify takes only COMM_EST")?;
        match self.ids[key].state {
            State::ReplySent => self.become_established(key),
            State::Established => return fail(libc::EISCONN),
            _ => return fail(libc::EINVAL),
        }
        Ok(())
    }

    /// Leaves the QP as it is: moving it to the error state is its owner's job.
    pub fn disconnect(&mut self, key: IdKey) -> Outcome {
        match self.ids[key].state {
            State::Established => self.ask(key, State::DisconnectSent, Kind::Disconnect),
            State::DisconnectReceived => {
                self.tell(key, Kind::Disconnected);
                self.enter_time_wait(key);
            }
            State::Abandoned => return fail(libc::EIO),
            _ if self.ids[key].qp.is_none() && self.ids[key].peer.is_none() => {
                return fail(libc::EINVAL);
            }
            _ => {}
        }
        Ok(())
    }

    /// Fills in what the connection knows for the state in `attr`, and returns the mask.
    pub fn init_qp_attr(&mut self, key: IdKey, attr: &mut ibv_qp_attr) -> Outcome<u32> {
        use State::*;
        let states: &[State] = match attr.qp_state {
            IBV_QPS_INIT => &[
                AddressResolved,
                ResolvingRoute,
                RouteResolved,
                RequestSent,
                RequestReceived,
                ReplySent,
                ReplyReceived,
                Established,
            ],
            IBV_QPS_RTR | IBV_QPS_RTS => &[RequestReceived, ReplySent, ReplyReceived, Established],
            _ => &[],
        };
        self.attempt_in(key, Verb::InitQpAttr, states)?;
        let Id { state, ours, theirs, peer_device, ack_timeout, service_level, .. } = self.ids[key];
        let mut filled = ibv_qp_attr { qp_state: attr.qp_state, ..Default::default() };
        let mask = match attr.qp_state {
            IBV_QPS_INIT => {
                filled.port_num = PORT;
                // Once there is a connection, rdma_cm opens the QP to the peer.
                if !matches!(state, AddressResolved | ResolvingRoute | RouteResolved) {
                    let reads = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
                    let reads = if ours.responder_resources > 0 { reads } else { 0 };
                    filled.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | reads;
                }
                TO_INIT
            }
            IBV_QPS_RTR => {
                (filled.ah_attr.dlid, filled.ah_attr.port_num) = (lid_of(peer_device), PORT);
                filled.ah_attr.sl = service_level;
                (filled.path_mtu, filled.dest_qp_num) = (IBV_MTU_4096, theirs.qp_num);
                (filled.rq_psn, filled.max_dest_rd_atomic) = (ours.psn, ours.responder_resources);
                TO_RTR
            }
            _ => {
                (filled.sq_psn, filled.max_rd_atomic) = (theirs.psn, ours.initiator_depth);
                (filled.retry_cnt, filled.rnr_retry) = (ours.retry_count, theirs.rnr_retry_count);
                filled.timeout = ack_timeout.unwrap_or(PACKET_LIFETIME + 1);
                TO_RTS
            }
        };
        *attr = filled;
        Ok(IBV_QP_STATE | mask)
    }
}
