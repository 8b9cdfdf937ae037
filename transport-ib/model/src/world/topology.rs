//! Hosts, their devices, and what can reach what.

use std::{collections::BTreeMap, net::IpAddr};

use verbline_ib_sys::*;

use super::{DeviceKey, HostKey, IdKey, QpKey, World};
use crate::verbs::Subject;

/// Unicast LIDs end here.
const MAX_LID: usize = 0xbfff;

#[derive(Default)]
pub(crate) struct Host {
    pub devices: Vec<DeviceKey>,
    /// Those of its interfaces that have no RDMA device.
    pub plain_addresses: Vec<IpAddr>,
    pub powered_off: bool,
    /// The ids that hold each rdma_cm port.
    pub ports: BTreeMap<u16, Vec<IdKey>>,
    pub ephemeral_ports_used: usize,
}

/// An adapter with one port.
pub(crate) struct Device {
    pub host: HostKey,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub present: bool,
    pub port_up: bool,
    pub qps: BTreeMap<u32, QpKey>,
    pub next_qp_num: u32,
    pub freed_qp_nums: Vec<u32>,
}

pub(crate) fn lid_of(device: DeviceKey) -> u16 {
    device as u16 + 1
}

/// The inverse of [`lid_of`]. There need be no such device.
pub(crate) fn device_of(lid: u16) -> DeviceKey {
    usize::from(lid).wrapping_sub(1)
}

impl World {
    pub fn add_device(&mut self, host: HostKey, address: IpAddr) -> DeviceKey {
        let device = self.devices.len();
        assert!(device < MAX_LID, "the subnet has run out of LIDs");
        self.devices.push(Device {
            host,
            name: format!("model{}", self.hosts[host].devices.len()),
            addresses: Vec::new(),
            present: true,
            port_up: true,
            qps: BTreeMap::new(),
            // Devices count from different numbers, so that a local number never passes for the peer's.
            next_qp_num: 0x100 + (device as u32 % 0x100) * 0x1000,
            freed_qp_nums: Vec::new(),
        });
        self.hosts[host].devices.push(device);
        self.add_address(device, address);
        device
    }

    pub fn add_address(&mut self, device: DeviceKey, address: IpAddr) {
        assert!(!self.addresses.contains_key(&address), "{address} is already on the fabric");
        self.addresses.insert(address, device);
        self.devices[device].addresses.push(address);
    }

    pub fn is_active(&self, device: DeviceKey) -> bool {
        let device = self.devices.get(device);
        device.is_some_and(|it| it.present && it.port_up && !self.hosts[it.host].powered_off)
    }

    pub fn reaches(&self, from: DeviceKey, to: DeviceKey) -> bool {
        self.is_active(from)
            && self.is_active(to)
            && !self.partitions.contains(&(self.devices[from].host, self.devices[to].host))
    }

    /// Decides whether something that is sent now is lost on the way.
    pub fn loses(&mut self, from: DeviceKey, to: DeviceKey, loss: f64) -> bool {
        let lost = !self.reaches(from, to) || self.dice.chance(loss);
        self.counters.lost += u64::from(lost);
        lost
    }

    pub fn set_port(&mut self, device: DeviceKey, up: bool) {
        if std::mem::replace(&mut self.devices[device].port_up, up) != up {
            let event = if up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR };
            for context in self.contexts.values_mut().filter(|it| it.device == device) {
                context.raise(Subject::Port, event);
            }
        }
    }

    pub fn remove_device(&mut self, device: DeviceKey) {
        // First, while the peers can still be told.
        self.abandon_ids(|id| id.device == Some(device));
        self.devices[device].present = false;
        for process in 0..self.processes.len() {
            if let Some(context) = self.processes[process].contexts.remove(&device) {
                self.contexts[context].raise(Subject::Device, IBV_EVENT_DEVICE_FATAL);
                self.hang_up(context);
                self.disassociate(context);
            }
        }
    }

    pub fn crash(&mut self, host: HostKey) {
        // First, so that no peer is told.
        self.hosts[host].powered_off = true;
        for process in 0..self.processes.len() {
            if self.processes[process].host == host {
                self.kill(process);
            }
        }
    }
}
