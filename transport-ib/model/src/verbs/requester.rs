//! The sending half of a reliable connection: go-back-N, with the QP's own timers and counts.

use verbline_ib_sys::*;

use super::{
    PSN_MASK, Qp,
    request::{Payload, Request},
    send::SendQueue,
    wire::{Answer, Body, Fragment, rnr_delay_of, timeout_of},
};
use crate::{Rule, world::*};

/// Packets in flight per QP. It bounds the memory that a long message takes.
const WINDOW: u64 = 64;
const RNR_FOR_EVER: u8 = 7;

/// Counts of packets, with `acknowledged <= next <= transmitted <= posted`.
#[derive(Default)]
pub(super) struct Progress {
    acknowledged: u64,
    next: u64,
    transmitted: u64,
    pub posted: u64,
    retries_used: u8,
    rnr_retries_used: u8,
    /// The timer is the peer's RNR delay, not the ACK timeout.
    waiting_for_receiver: bool,
}

impl SendQueue {
    /// The index of the request whose packet is next, unless it must wait.
    fn next_to_transmit(&self, max_reads: u8) -> Option<usize> {
        let Progress { acknowledged, next, posted, waiting_for_receiver, .. } = self.progress;
        if waiting_for_receiver || next == posted || next - acknowledged == WINDOW {
            return None;
        }
        let index = self.requests.partition_point(|request| request.packets.end <= next);
        let request = &self.requests[index];
        let reads = || self.requests.range(self.finished..index).filter(|it| it.is_read()).count();
        let blocked =
            (request.fenced && reads() > 0) || (request.is_read() && reads() >= max_reads.into());
        let behind_local = self.requests.range(self.finished..index).any(Request::is_local);
        (!blocked && !behind_local).then_some(index)
    }
}

impl World {
    /// Builds a packet from what the user's buffer holds now.
    fn fragment(&self, request: &Request, packet: u64, mtu: usize) -> Option<Fragment> {
        let offset = (packet - request.packets.start) as usize * mtu;
        let len = mtu.min(request.header.len - offset);
        let data = match &request.payload {
            Payload::Inline(data) => data[offset..offset + len].to_vec(),
            Payload::Lent(loan) if !request.is_read() => self.gather(loan, offset..offset + len)?,
            _ => Vec::new(),
        };
        Some(Fragment { header: request.header, offset, len, data })
    }

    /// A bind or an invalidation takes effect as late as it may: when all before it has finished.
    fn finish_local_requests(&mut self, key: QpKey) {
        while let Qp { state: IBV_QPS_RTS, sends, process, .. } = &self.qps[key]
            && let Some(Request { payload: Payload::Local(local), .. }) = sends.oldest_unfinished()
        {
            let process = *process;
            match self.execute_local(key, local.clone()) {
                Ok(()) => self.finish_send(key, IBV_WC_SUCCESS),
                Err(detail) => {
                    self.breach(process, Rule::Window, detail);
                    self.fail_send(key, IBV_WC_MW_BIND_ERR);
                }
            }
        }
    }

    pub(super) fn transmit(&mut self, key: QpKey) {
        self.finish_local_requests(key);
        let Qp { attributes, state: IBV_QPS_RTS, .. } = self.qps[key] else { return };
        while let Some(index) = self.qps[key].sends.next_to_transmit(attributes.reads_issued) {
            let sends = &self.qps[key].sends;
            let packet = sends.progress.next;
            match self.fragment(&sends.requests[index], packet, attributes.mtu) {
                Some(fragment) => {
                    let psn = attributes.first_psn.wrapping_add(packet as u32);
                    self.send_packet(key, psn, Body::Request(fragment));
                }
                None if index == sends.finished => return self.fail_send(key, IBV_WC_LOC_PROT_ERR),
                // Requests complete in order, so this one fails when those before it are done.
                None => break,
            }
            let progress = &mut self.qps[key].sends.progress;
            progress.next += 1;
            progress.transmitted = progress.transmitted.max(progress.next);
        }
        let sends = &mut self.qps[key].sends;
        let in_flight = sends.progress.acknowledged < sends.progress.next;
        if in_flight && sends.timer.is_none() && attributes.timeout > 0 {
            let timeout = timeout_of(attributes.timeout);
            sends.timer = Some(self.agenda.start_timer(timeout, Work::SendTimer(key)));
        }
    }

    fn fail_send(&mut self, key: QpKey, status: ibv_wc_status) {
        self.enter_error(key);
        self.finish_send(key, status);
    }

    pub fn send_timer_expired(&mut self, key: QpKey) {
        let sends = &mut self.qps[key].sends;
        sends.timer = None;
        if !std::mem::take(&mut sends.progress.waiting_for_receiver) {
            self.retry(key);
        }
        self.transmit(key);
    }

    fn retry(&mut self, key: QpKey) {
        let Qp { attributes, ref mut sends, .. } = self.qps[key];
        if sends.progress.retries_used == attributes.retries {
            return self.fail_send(key, IBV_WC_RETRY_EXC_ERR);
        }
        self.counters.retries += 1;
        sends.progress.retries_used += 1;
        sends.progress.next = sends.progress.acknowledged;
        self.agenda.cancel(sends.timer.take());
    }

    fn wait_for_receiver(&mut self, key: QpKey, timer_code: u8) {
        let Qp { attributes, sends: SendQueue { ref mut progress, ref mut timer, .. }, .. } =
            self.qps[key];
        if attributes.rnr_retries != RNR_FOR_EVER {
            if progress.rnr_retries_used == attributes.rnr_retries {
                return self.fail_send(key, IBV_WC_RNR_RETRY_EXC_ERR);
            }
            progress.rnr_retries_used += 1;
        }
        progress.retries_used = 0;
        progress.next = progress.acknowledged;
        progress.waiting_for_receiver = true;
        let delay = self.agenda.start_timer(rnr_delay_of(timer_code), Work::SendTimer(key));
        self.agenda.cancel(timer.replace(delay));
    }

    fn acknowledge_one(&mut self, key: QpKey) {
        let sends = &mut self.qps[key].sends;
        let Progress { acknowledged, next, transmitted, posted, .. } = sends.progress;
        let acknowledged = acknowledged + 1;
        let next = next.max(acknowledged);
        sends.progress =
            Progress { acknowledged, next, transmitted, posted, ..Progress::default() };
        self.agenda.cancel(sends.timer.take());
        if sends.oldest_unfinished().is_some_and(|request| request.packets.end == acknowledged) {
            self.finish_send(key, IBV_WC_SUCCESS);
        }
    }

    /// Acknowledges the packets before `end`, but no read: only its data does that.
    fn acknowledge_until(&mut self, key: QpKey, end: u64) {
        while let Qp { state: IBV_QPS_RTS, sends, .. } = &self.qps[key]
            && sends.progress.acknowledged < end
            && sends.oldest_unfinished().is_some_and(|request| !request.is_read())
        {
            self.acknowledge_one(key);
        }
    }

    fn read_data_arrived(&mut self, key: QpKey, packet: u64, data: &[u8]) {
        let Qp { attributes, sends, process, .. } = &self.qps[key];
        if let Some(Request { payload: Payload::Lent(loan), packets, .. }) =
            sends.oldest_unfinished().filter(|request| request.is_read())
            && sends.progress.acknowledged == packet
        {
            let offset = (packet - packets.start) as usize * attributes.mtu;
            let overwrites = self.would_overwrite(loan, offset, data);
            let landed = self.scatter(loan, offset, data);
            if overwrites {
                let detail = "a read landed in memory that had been written since its post";
                self.breach(*process, Rule::BufferReused, detail);
            }
            match landed {
                Some(()) => self.acknowledge_one(key),
                None => self.fail_send(key, IBV_WC_LOC_PROT_ERR),
            }
        }
    }

    pub(super) fn answer_arrived(&mut self, key: QpKey, psn: u32, answer: Answer) {
        let Qp { attributes, sends, .. } = &self.qps[key];
        let Progress { acknowledged, transmitted, .. } = sends.progress;
        let oldest_psn = attributes.first_psn.wrapping_add(acknowledged as u32);
        let packet = acknowledged + u64::from(psn.wrapping_sub(oldest_psn) & PSN_MASK);
        if packet >= transmitted {
            return;
        }
        self.acknowledge_until(key, packet + u64::from(matches!(answer, Answer::Ack)));
        let Qp { state: IBV_QPS_RTS, sends, .. } = &self.qps[key] else { return };
        match answer {
            Answer::Ack => {}
            Answer::ReadData(data) => self.read_data_arrived(key, packet, &data),
            Answer::Refused(status) => self.fail_send(key, status),
            Answer::Gap | Answer::NotReady(_) if sends.progress.waiting_for_receiver => {}
            Answer::Gap => self.retry(key),
            Answer::NotReady(timer_code) => self.wait_for_receiver(key, timer_code),
        }
        self.transmit(key);
    }
}
