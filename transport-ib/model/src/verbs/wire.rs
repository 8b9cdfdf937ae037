//! The packets of a reliable connection, and their way across the fabric.

use std::time::Duration;

use verbline_ib_sys::*;

use crate::world::*;

/// Packet sequence numbers have 24 bits.
pub(crate) const PSN_MASK: u32 = (1 << 24) - 1;

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Send,
    /// The remote range has the shape of a scatter entry, with the rkey for its key.
    Write(ibv_sge),
    Read(ibv_sge),
    Atomic(ibv_sge, Change),
}

impl Operation {
    /// Whether its answer carries data, and it counts against the read depth.
    pub fn is_read(self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }
}

/// What an atomic does to its word.
#[derive(Clone, Copy)]
pub(super) enum Change {
    Add(u64),
    Swap { expected: u64, new: u64 },
}

/// What every packet of a message says about the whole.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub operation: Operation,
    pub len: usize,
    pub immediate: Option<u32>,
    pub solicited: bool,
}

/// One MTU of a message. A read is asked for, and answered, one MTU at a time.
pub(super) struct Fragment {
    pub header: Header,
    pub offset: usize,
    pub len: usize,
    pub data: Vec<u8>,
}

/// The answer to the packet with this PSN. It also acknowledges every earlier one.
pub(super) enum Answer {
    Ack,
    ReadData(Vec<u8>),
    /// This packet is the next expected, and a later one came.
    Gap,
    /// Try again after the time with this code.
    NotReady(u8),
    Refused(ibv_wc_status),
}

pub(super) enum Body {
    Request(Fragment),
    Answer(Answer),
}

impl Body {
    fn payload(&self) -> &[u8] {
        match self {
            Self::Request(Fragment { data, .. }) | Self::Answer(Answer::ReadData(data)) => data,
            Self::Answer(_) => &[],
        }
    }
}

pub(crate) struct Packet {
    device: DeviceKey,
    qp_num: u32,
    psn: u32,
    body: Body,
}

/// The time that an ACK timeout or a CM timeout code stands for.
pub(crate) fn timeout_of(code: u8) -> Duration {
    Duration::from_nanos(4096 << code)
}

/// The time that an RNR timer code stands for: 10, 20, 30, 40, 60, 80, 120 µs and so on.
pub(super) fn rnr_delay_of(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (10 + 5 * u64::from(code % 2)) << (code / 2),
    })
}

impl World {
    pub(super) fn send_packet(&mut self, key: QpKey, psn: u32, body: Body) {
        self.counters.packets += 1;
        let super::Qp { device: from, attributes, last_arrival, .. } = self.qps[key];
        let device = device_of(attributes.peer_lid);
        let len = body.payload().len();
        let packet = Packet { device, qp_num: attributes.peer_qp, psn: psn & PSN_MASK, body };
        if self.qps[key].is_loopback() {
            return self.agenda.at_once(Work::Packet(packet));
        }
        let fits = len <= self.network.longest_payload;
        if self.loses(from, device, if fits { self.network.loss } else { 1.0 }) {
            return;
        }
        let now = self.agenda.now;
        let arrival = last_arrival.max(now + self.dice.delay(&self.network.delay));
        let arrival = arrival + self.network.time_per_kib * len as u32 / 1024;
        self.qps[key].last_arrival = arrival;
        self.agenda.after(arrival - now, Work::Packet(packet));
    }

    pub fn packet_arrived(&mut self, Packet { device, qp_num, psn, body }: Packet) {
        let qp = self.devices[device].qps.get(&qp_num).filter(|_| self.is_active(device));
        match (qp.map(|&key| (key, self.qps[key].state)), body) {
            (Some((key, IBV_QPS_RTR | IBV_QPS_RTS)), Body::Request(fragment)) => {
                self.request_arrived(key, psn, fragment);
            }
            (Some((key, IBV_QPS_RTS)), Body::Answer(answer)) => {
                self.answer_arrived(key, psn, answer);
            }
            _ => self.counters.lost += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timer_codes_follow_the_table() {
        let micros = |code| rnr_delay_of(code).as_micros();
        assert_eq!(
            [1, 2, 3, 4, 5, 12, 31, 0].map(micros),
            [10, 20, 30, 40, 60, 640, 491_520, 655_360]
        );
    }
}
