//! The queue behind each pollable descriptor, and the count of events that await their ack.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::{AsRawFd, OwnedFd, RawFd},
    thread::{self, ThreadId},
};

use rustix::event::{EventfdFlags, eventfd};

use crate::breach::{Outcome, Rule, fail};

/// Events in order, each about an owner. The descriptor is readable while any is queued.
pub(crate) struct EventQueue<O, T> {
    fd: OwnedFd,
    pushed: u64,
    events: BTreeMap<u64, (O, T)>,
    by_owner: BTreeSet<(O, u64)>,
    /// The device is gone: the descriptor stays readable, and reading past the end fails.
    hung_up: bool,
}

impl<O: Copy + Ord, T> EventQueue<O, T> {
    pub fn new() -> Outcome<Self> {
        // Blocking, as the real ones are until their user changes that.
        let fd = eventfd(0, EventfdFlags::CLOEXEC).or_else(|errno| fail(errno.raw_os_error()))?;
        Ok(Self { fd, pushed: 0, events: [].into(), by_owner: [].into(), hung_up: false })
    }

    pub fn fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    pub fn push(&mut self, owner: O, event: T) {
        self.pushed += 1;
        self.events.insert(self.pushed, (owner, event));
        self.by_owner.insert((owner, self.pushed));
        // Every event signals, so that an edge-triggered poller hears of each.
        self.signal();
    }

    /// Takes the oldest event. `EAGAIN` if there is none.
    pub fn pop(&mut self) -> Outcome<(O, T)> {
        match self.events.first_key_value() {
            Some((&number, _)) => Ok(self.remove(number)),
            None => fail(if self.hung_up { libc::EIO } else { libc::EAGAIN }),
        }
    }

    /// Takes the events of an object that is being destroyed.
    pub fn withdraw(&mut self, owner: O) -> Vec<T> {
        let owned = self.by_owner.range((owner, 0)..=(owner, u64::MAX));
        let numbers: Vec<u64> = owned.map(|&(_, number)| number).collect();
        numbers.into_iter().map(|number| self.remove(number).1).collect()
    }

    pub fn hang_up(&mut self) {
        self.hung_up = true;
        self.signal();
    }

    fn signal(&self) {
        rustix::io::write(&self.fd, &1u64.to_ne_bytes()).expect("the user closed a model's fd");
    }

    fn remove(&mut self, number: u64) -> (O, T) {
        let (owner, event) = self.events.remove(&number).expect("both indexes hold every event");
        self.by_owner.remove(&(owner, number));
        if self.events.is_empty() && !self.hung_up {
            rustix::io::read(&self.fd, &mut [0; 8]).expect("the user read or closed a model's fd");
        }
        (owner, event)
    }
}

/// The events of one object that were read and not yet acknowledged.
#[derive(Default)]
pub(crate) struct Unacknowledged {
    pub count: u32,
    reader: Option<ThreadId>,
}

impl Unacknowledged {
    pub fn add(&mut self) {
        self.count += 1;
        self.reader = Some(thread::current().id());
    }

    pub fn acknowledge(&mut self, events: u32) -> Outcome {
        let Some(rest) = self.count.checked_sub(events) else {
            let detail = "more events were acknowledged than read";
            return Rule::UnacknowledgedEvent.refuse(libc::EINVAL, detail);
        };
        self.count = rest;
        Ok(())
    }

    /// Whether a destroy must wait for another thread's ack, as the real one does.
    pub fn held_elsewhere(&self) -> bool {
        self.count > 0 && self.reader != Some(thread::current().id())
    }
}
