//! Hands a device's asynchronous events to every node that uses it.
//!
//! The nodes of a process share one context per device, and each event goes to just one reader.
//! So whichever node reads an event passes it to all of them.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use verbline_ib_sys::*;

use super::{Device, Moment, check, set_nonblocking};
use crate::{
    fork,
    mail::{Notice, Notifier},
};

static SUBSCRIBERS: Mutex<Vec<(Arc<Device>, Notifier)>> = Mutex::new(Vec::new());

fn subscribers() -> MutexGuard<'static, Vec<(Arc<Device>, Notifier)>> {
    SUBSCRIBERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An event, copied out and already acknowledged. QPs go by number, queues by address.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AsyncEvent {
    FirstPacket(u32),
    /// A QP in the error state will take nothing more from its SRQ.
    LastReceive(u32),
    QpFailed(u32),
    QueueFailed(usize),
    PortDown(u8),
    DeviceFailed,
}

pub(crate) struct Subscription(Arc<Device>);

impl Subscription {
    pub(crate) fn new(device: Arc<Device>, notifier: Notifier) -> io::Result<Self> {
        set_nonblocking(device.async_fd())?;
        subscribers().push((device.clone(), notifier));
        Ok(Self(device))
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.0
    }

    /// Sends the waiting events to the subscribers. An error means that no more will come.
    pub(crate) fn distribute(&self) -> io::Result<()> {
        let device = &self.0;
        loop {
            let mut raw = ibv_async_event::default();
            // SAFETY: the context is open, and the output is ours.
            match check(unsafe { (device.api.ibv_get_async_event)(device.context(), &mut raw) }) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
            // SAFETY: the event is acknowledged only below.
            if let Some(event) = unsafe { translate(&raw) } {
                for (_, notifier) in subscribers().iter().filter(|(d, _)| d.id() == device.id()) {
                    notifier.send(Notice::Device(device.id(), event, Moment::now()));
                }
            }
            // Only now can the object be destroyed, and its number or address be used again.
            // SAFETY: the event came from `ibv_get_async_event`.
            unsafe { (device.api.ibv_ack_async_event)(&mut raw) };
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // In a child, the lock may belong to a thread that did not come along.
        if !fork::in_child() {
            subscribers().retain(|(device, _)| !Arc::ptr_eq(device, &self.0));
        }
    }
}

/// # Safety
///
/// `event` is not acknowledged yet, which keeps its object alive.
unsafe fn translate(event: &ibv_async_event) -> Option<AsyncEvent> {
    let element = event.element;
    // SAFETY: the type of the event says which member of the union is set.
    unsafe {
        Some(match event.event_type {
            IBV_EVENT_COMM_EST => AsyncEvent::FirstPacket((*element.qp).qp_num),
            IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::LastReceive((*element.qp).qp_num),
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                AsyncEvent::QpFailed((*element.qp).qp_num)
            }
            IBV_EVENT_CQ_ERR => AsyncEvent::QueueFailed(element.cq.addr()),
            IBV_EVENT_SRQ_ERR => AsyncEvent::QueueFailed(element.srq.addr()),
            IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(element.port_num as u8),
            IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed,
            _ => return None,
        })
    }
}
