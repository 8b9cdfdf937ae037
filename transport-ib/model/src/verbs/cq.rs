//! Completion queues and their channels.

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::{c_int, c_void},
    ptr,
};

use verbline_ib_sys::*;

use super::{POISON, Subject, context::COMPLETION_VECTORS, receive::Receive};
use crate::{
    Rule, Verb,
    breach::{Outcome, fail, require},
    handle::Handle,
    world::*,
};

const ENTRY_BYTES: usize = 64;

pub(crate) struct Channel {
    pub handle: Handle<ibv_comp_channel>,
    pub context: ContextKey,
    pub events: EventQueue<CqKey, ()>,
    cqs: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    ForSolicited,
    ForAny,
}

pub(crate) struct Cq {
    pub handle: Handle<ibv_cq>,
    pub context: ContextKey,
    channel: Option<ChannelKey>,
    capacity: usize,
    locked_bytes: usize,
    entries: VecDeque<Completion>,
    armed: Armed,
    over_budget: bool,
    overrun: bool,
    pub wakeups: Unacknowledged,
    pub async_events: Unacknowledged,
    /// The send and receive queues that complete here.
    pub(super) users: usize,
    /// The requests on those queues that are not yet retired, apart from those on SRQs.
    pub(super) outstanding: usize,
    /// The SRQs whose receives complete here, and through how many QPs.
    pub(super) srqs: BTreeMap<SrqKey, usize>,
}

pub(super) struct Completion {
    pub qp: QpKey,
    pub wc: ibv_wc,
    pub solicited: bool,
    pub on_poll: OnPoll,
}

/// What polling a completion gives back to the user.
pub(super) enum OnPoll {
    /// The slots and buffers of the QP's first so many sends.
    Sends(u64),
    /// A receive buffer. Its bytes land only now, as those of small messages do on mlx5.
    Receive(Receive, Vec<u8>),
}

/// A failed completion. Every field but the four valid ones is poisoned.
pub(super) fn failed_wc(wr_id: u64, qp_num: u32, status: ibv_wc_status, receive: bool) -> ibv_wc {
    let word = u32::from_ne_bytes([POISON; 4]);
    ibv_wc {
        wr_id,
        status,
        qp_num,
        vendor_err: 0,
        // Misleads on purpose: a test of the receive bit gives the wrong answer.
        opcode: if receive { word & !IBV_WC_RECV } else { word | IBV_WC_RECV },
        byte_len: word,
        __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: word },
        src_qp: word,
        wc_flags: word,
        pkey_index: word as u16,
        slid: word as u16,
        sl: POISON,
        dlid_path_bits: POISON,
    }
}

impl World {
    pub fn create_channel(&mut self, context: ContextKey) -> Outcome<*mut ibv_comp_channel> {
        let process = self.attempt_on(context, Verb::CreateCompChannel)?;
        let events = EventQueue::new()?;
        let owner = self.contexts[context].handle.pointer();
        let public = ibv_comp_channel { context: owner, fd: events.fd(), refcnt: 0 };
        let origin = self.origin(process);
        let channel = self.channels.insert_with_key(|key| Channel {
            handle: Handle::new(public, origin, key),
            context,
            events,
            cqs: 0,
        });
        Ok(self.channels[channel].handle.pointer())
    }

    pub fn destroy_channel(&mut self, channel: ChannelKey) -> Outcome {
        if self.channels[channel].cqs > 0 {
            return Rule::TeardownOrder.refuse(libc::EBUSY, "a completion channel still has CQs");
        }
        let channel = self.channels.remove(channel).expect("indexed above");
        self.bury(channel.handle, ());
        Ok(())
    }

    pub fn create_cq(
        &mut self,
        context: ContextKey,
        entries: c_int,
        cq_context: *mut c_void,
        channel: Option<ChannelKey>,
        vector: c_int,
    ) -> Outcome<*mut ibv_cq> {
        let process = self.attempt_on(context, Verb::CreateCq)?;
        require((1..=self.config.max_cqe as c_int).contains(&entries), "a CQ size out of range")?;
        require((0..COMPLETION_VECTORS).contains(&vector), "no such completion vector")?;
        let same_device = channel.is_none_or(|channel| self.channels[channel].context == context);
        require(same_device, "a completion channel of another device")?;
        let locked_bytes = self.processes[process].lock_memory(entries as usize * ENTRY_BYTES)?;
        let public = ibv_cq {
            context: self.contexts[context].handle.pointer(),
            channel: channel.map_or(ptr::null_mut(), |it| self.channels[it].handle.pointer()),
            cq_context,
            cqe: entries,
            ..Default::default()
        };
        if let Some(channel) = channel {
            self.channels[channel].cqs += 1;
        }
        let origin = self.origin(process);
        let cq = self.cqs.insert_with_key(|key| Cq {
            handle: Handle::new(public, origin, key),
            context,
            channel,
            capacity: entries as usize,
            locked_bytes,
            entries: VecDeque::new(),
            armed: Armed::No,
            over_budget: false,
            overrun: false,
            wakeups: Unacknowledged::default(),
            async_events: Unacknowledged::default(),
            users: 0,
            outstanding: 0,
            srqs: BTreeMap::new(),
        });
        Ok(self.cqs[cq].handle.pointer())
    }

    pub fn destroy_cq(&mut self, key: CqKey) -> Outcome {
        if self.cqs[key].users > 0 {
            return Rule::TeardownOrder.refuse(libc::EBUSY, "a CQ still has QPs");
        }
        let cq = self.cqs.remove(key).expect("indexed above");
        let process = self.contexts[cq.context].process;
        self.check_acknowledged(process, cq.wakeups.count + cq.async_events.count, "a CQ");
        self.contexts[cq.context].events.withdraw(Subject::Cq(key));
        if let Some(channel) = cq.channel {
            self.channels[channel].events.withdraw(key);
            self.channels[channel].cqs -= 1;
        }
        self.processes[process].locked_bytes -= cq.locked_bytes;
        self.bury(cq.handle, ());
        Ok(())
    }

    pub fn arm_cq(&mut self, key: CqKey, solicited_only: bool) -> Outcome {
        // A doorbell, not a system call: it succeeds even when the device is gone.
        self.inject_failure(self.contexts[self.cqs[key].context].process, Verb::ReqNotifyCq)?;
        let cq = &mut self.cqs[key];
        require(cq.channel.is_some(), "a CQ with no channel was armed")?;
        cq.armed = cq.armed.max(if solicited_only { Armed::ForSolicited } else { Armed::ForAny });
        if !self.contexts[cq.context].dead && self.dice.chance(self.config.spurious_wakeups) {
            self.wake(key);
        }
        Ok(())
    }

    fn wake(&mut self, key: CqKey) {
        self.cqs[key].armed = Armed::No;
        if let Some(channel) = self.cqs[key].channel {
            self.channels[channel].events.push(key, ());
        }
    }

    pub fn get_cq_event(&mut self, channel: ChannelKey) -> Outcome<*mut ibv_cq> {
        let (cq, ()) = self.channels[channel].events.pop()?;
        self.cqs[cq].wakeups.add();
        Ok(self.cqs[cq].handle.pointer())
    }

    /// Checks that the CQ would survive if every QP on it failed now.
    pub(super) fn check_cq_budget(&mut self, key: CqKey) {
        let cq = &self.cqs[key];
        let shared: usize = cq.srqs.keys().map(|&srq| self.srqs[srq].receives.outstanding).sum();
        let (worst, capacity) = (cq.outstanding + shared, cq.capacity);
        if worst > capacity && !cq.over_budget && !self.contexts[cq.context].dead {
            let detail = format!("{worst} requests are outstanding on a CQ of {capacity} entries");
            self.breach(self.contexts[cq.context].process, Rule::CqBudget, detail);
            self.cqs[key].over_budget = true;
        }
    }

    pub(super) fn complete(&mut self, key: CqKey, completion: Completion) {
        self.check_cq_budget(key);
        self.counters.completions += 1;
        self.qps[completion.qp].unpolled += 1;
        let cq = &mut self.cqs[key];
        let urgent = completion.solicited || completion.wc.status != IBV_WC_SUCCESS;
        cq.entries.push_back(completion);
        cq.handle.set_idle(false);
        if cq.entries.len() > cq.capacity && !cq.overrun {
            self.overrun(key);
        } else if cq.armed == Armed::ForAny || (cq.armed == Armed::ForSolicited && urgent) {
            self.wake(key);
        }
    }

    fn overrun(&mut self, key: CqKey) {
        self.cqs[key].overrun = true;
        let context = &mut self.contexts[self.cqs[key].context];
        context.raise(Subject::Cq(key), IBV_EVENT_CQ_ERR);
        let process = context.process;
        self.breach(process, Rule::CqOverrun, "a completion found its CQ full");
        let users = self.qps.iter().filter(|(_, qp)| qp.send_cq == key || qp.recv_cq == key);
        for qp in users.map(|(qp, _)| qp).collect::<Vec<_>>() {
            self.fail_fatally(qp);
        }
    }

    pub fn poll_cq(&mut self, key: CqKey) -> Outcome<Option<ibv_wc>> {
        let cq = &mut self.cqs[key];
        if cq.overrun {
            return fail(libc::EOVERFLOW);
        }
        let Some(Completion { qp, wc, on_poll, .. }) = cq.entries.pop_front() else {
            return Ok(None);
        };
        cq.handle.set_idle(cq.entries.is_empty());
        self.qps[qp].unpolled -= 1;
        match on_poll {
            OnPoll::Sends(count) => self.retire_sends(qp, count),
            OnPoll::Receive(receive, data) => {
                self.check_untouched(&receive.loan, wc.wr_id);
                self.scatter(&receive.loan, 0, &data);
                self.retire_receive(qp, receive);
            }
        }
        Ok(Some(wc))
    }

    /// Completions outlive their device, so their bytes must land while it can reach the memory.
    pub(super) fn land_unpolled(&self, context: ContextKey) {
        let cqs = self.cqs.values().filter(|cq| cq.context == context);
        for completion in cqs.flat_map(|cq| &cq.entries) {
            if let OnPoll::Receive(receive, data) = &completion.on_poll {
                self.scatter(&receive.loan, 0, data);
            }
        }
    }

    /// Deletes a QP's completions, as mlx5 does when the QP is destroyed or reset.
    pub(super) fn delete_completions(&mut self, key: CqKey, qp: QpKey) {
        for completion in std::mem::take(&mut self.cqs[key].entries) {
            if completion.qp != qp {
                self.cqs[key].entries.push_back(completion);
            } else if let OnPoll::Receive(receive, _) = completion.on_poll {
                self.retire_receive(qp, receive);
            }
        }
    }
}
