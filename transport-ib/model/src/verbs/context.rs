//! A process's view of a device: its attributes, async events and protection domains.

use std::ffi::c_int;

use verbline_ib_sys::*;

use crate::{
    Rule, Verb,
    breach::{Outcome, fail, require},
    entry,
    handle::Handle,
    world::*,
};

/// Every device has this one port.
pub(crate) const PORT: u8 = 1;
/// The reads that a QP may have in flight, each way.
pub(crate) const MAX_READS: u8 = 16;
pub(crate) const MAX_SEGMENTS: u32 = 30;
pub(super) const COMPLETION_VECTORS: c_int = 8;

/// What an async event is about.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Device,
    Port,
    Cq(CqKey),
    Qp(QpKey),
}

pub(crate) struct Context {
    pub handle: Handle<ibv_context>,
    _description: Box<[ibv_device]>,
    pub process: ProcessKey,
    pub device: DeviceKey,
    pub events: EventQueue<Subject, ibv_event_type>,
    /// The device was removed, or the process killed.
    pub dead: bool,
}

impl Context {
    pub fn raise(&mut self, subject: Subject, event: ibv_event_type) {
        if !self.dead {
            self.events.push(subject, event);
        }
    }
}

pub(crate) struct Pd {
    pub handle: Handle<ibv_pd>,
    pub context: ContextKey,
    pub children: usize,
}

fn guid_of(device: DeviceKey) -> u64 {
    0x0200_0000_0000_0000 | u64::from(lid_of(device))
}

pub(crate) fn gid_of(device: DeviceKey) -> ibv_gid {
    ibv_gid { raw: (0xfe80 << 112 | u128::from(guid_of(device))).to_be_bytes() }
}

impl World {
    /// The context that librdmacm keeps for a device, opened on first use.
    pub fn open_context(&mut self, process: ProcessKey, device: DeviceKey) -> Outcome<ContextKey> {
        if let Some(&context) = self.processes[process].contexts.get(&device) {
            return Ok(context);
        }
        let events = EventQueue::new()?;
        let mut description: Box<[ibv_device]> = Box::new([ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            ..Default::default()
        }]);
        for (place, byte) in description[0].name.iter_mut().zip(self.devices[device].name.bytes()) {
            *place = byte as _;
        }
        let public = ibv_context {
            device: description.as_mut_ptr(),
            ops: entry::context_ops(),
            cmd_fd: -1,
            async_fd: events.fd(),
            num_comp_vectors: COMPLETION_VECTORS,
            ..Default::default()
        };
        let origin = self.origin(process);
        let context = self.contexts.insert_with_key(|key| Context {
            handle: Handle::new(public, origin, key),
            _description: description,
            process,
            device,
            events,
            dead: false,
        });
        self.processes[process].contexts.insert(device, context);
        Ok(context)
    }

    pub fn open_all_contexts(&mut self, process: ProcessKey) -> Outcome<Vec<*mut ibv_context>> {
        self.attempt(process, Verb::GetDevices)?;
        let mut contexts = Vec::new();
        for device in self.hosts[self.processes[process].host].devices.clone() {
            if self.devices[device].present {
                let context = self.open_context(process, device)?;
                contexts.push(self.contexts[context].handle.pointer());
            }
        }
        if contexts.is_empty() { fail(libc::ENODEV) } else { Ok(contexts) }
    }

    /// As [`attempt`](Self::attempt), for a call that needs the device. Returns the caller.
    pub fn attempt_on(&mut self, context: ContextKey, verb: Verb) -> Outcome<ProcessKey> {
        let Context { process, dead, .. } = self.contexts[context];
        if dead {
            return fail(libc::EIO);
        }
        self.attempt(process, verb).map(|()| process)
    }

    /// Takes a context's objects off the adapter. Their queues stop where they are, unflushed.
    pub fn disassociate(&mut self, context: ContextKey) {
        self.land_unpolled(context);
        self.contexts[context].dead = true;
        let device = &mut self.devices[self.contexts[context].device];
        for qp in self.qps.values_mut().filter(|qp| qp.context == context) {
            device.qps.remove(&qp.number);
            qp.state = IBV_QPS_ERR;
            self.agenda.cancel(qp.sends.timer.take());
        }
    }

    pub fn hang_up(&mut self, context: ContextKey) {
        self.contexts[context].events.hang_up();
        for channel in self.channels.values_mut().filter(|channel| channel.context == context) {
            channel.events.hang_up();
        }
    }

    pub fn query_device(&mut self, context: ContextKey) -> Outcome<ibv_device_attr> {
        self.attempt_on(context, Verb::QueryDevice)?;
        let guid = guid_of(self.contexts[context].device).to_be();
        let (depth, many) = (self.config.max_queue_depth as c_int, 1 << 23);
        let windows = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let windows = if self.config.windows { windows } else { 0 };
        Ok(ibv_device_attr {
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: u64::MAX,
            page_size_cap: !(PAGE as u64 - 1),
            device_cap_flags: IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_PORT_ACTIVE_EVENT | windows,
            atomic_cap: if self.config.atomics { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
            max_mw: if self.config.windows { many } else { 0 },
            max_qp: many,
            max_cq: many,
            max_mr: many,
            max_pd: many,
            max_srq: many,
            max_qp_wr: depth,
            max_srq_wr: depth,
            max_cqe: self.config.max_cqe as c_int,
            max_sge: MAX_SEGMENTS as c_int,
            max_sge_rd: MAX_SEGMENTS as c_int,
            max_srq_sge: MAX_SEGMENTS as c_int,
            max_qp_rd_atom: MAX_READS.into(),
            max_qp_init_rd_atom: MAX_READS.into(),
            max_res_rd_atom: many * c_int::from(MAX_READS),
            max_pkeys: 1,
            phys_port_cnt: 1,
            ..Default::default()
        })
    }

    pub fn query_port(&mut self, context: ContextKey, port: u8) -> Outcome<ibv_port_attr> {
        const POLLING: u8 = 2;
        const LINK_UP: u8 = 5;
        const FOUR_LANES: u8 = 2;
        const EDR: u8 = 32;
        self.attempt_on(context, Verb::QueryPort)?;
        require(port == PORT, "the device has only port 1")?;
        let device = self.contexts[context].device;
        let up = self.is_active(device);
        Ok(ibv_port_attr {
            state: if up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            phys_state: if up { LINK_UP } else { POLLING },
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_4096,
            max_msg_sz: self.config.max_message,
            gid_tbl_len: 1,
            pkey_tbl_len: 1,
            lid: lid_of(device),
            sm_lid: 1,
            active_width: FOUR_LANES,
            active_speed: EDR,
            link_layer: IBV_LINK_LAYER_INFINIBAND as u8,
            ..Default::default()
        })
    }

    pub fn get_async_event(&mut self, context: ContextKey) -> Outcome<ibv_async_event> {
        let (subject, event_type) = self.contexts[context].events.pop()?;
        let mut event = ibv_async_event { event_type, ..Default::default() };
        match subject {
            Subject::Device => {}
            Subject::Port => event.element.port_num = PORT.into(),
            Subject::Cq(cq) => {
                self.cqs[cq].async_events.add();
                event.element.cq = self.cqs[cq].handle.pointer();
            }
            Subject::Qp(qp) => {
                self.qps[qp].async_events.add();
                event.element.qp = self.qps[qp].handle.pointer();
            }
        }
        Ok(event)
    }

    pub fn alloc_pd(&mut self, context: ContextKey) -> Outcome<*mut ibv_pd> {
        let process = self.attempt_on(context, Verb::AllocPd)?;
        let public = ibv_pd { context: self.contexts[context].handle.pointer(), handle: 0 };
        let origin = self.origin(process);
        let handle = |key| Handle::new(public, origin, key);
        let pd = self.pds.insert_with_key(|key| Pd { handle: handle(key), context, children: 0 });
        Ok(self.pds[pd].handle.pointer())
    }

    pub fn dealloc_pd(&mut self, pd: PdKey) -> Outcome {
        if self.pds[pd].children > 0 {
            return Rule::TeardownOrder
                .refuse(libc::EBUSY, "a PD still has regions, windows or queues");
        }
        let pd = self.pds.remove(pd).expect("indexed above");
        self.bury(pd.handle, ());
        Ok(())
    }
}
