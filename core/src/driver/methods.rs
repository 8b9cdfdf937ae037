//! A node's services, and each driver's index of their methods.

use std::{
    mem,
    sync::{Mutex, PoisonError},
};

use rustc_hash::FxHashMap;

use crate::{Error, ErrorKind, Handler, Method, Service};

/// Only ever grows, so handlers can borrow their service and a call touches no reference count.
#[derive(Default)]
pub(crate) struct Services {
    list: boxcar::Vec<Box<dyn Service>>,
    served: Mutex<FxHashMap<u64, &'static Method>>,
}

impl Services {
    pub(crate) fn add(&self, service: Box<dyn Service>) -> Result<(), Error> {
        let mut served = self.served.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(taken) = service.methods().iter().find_map(|method| served.get(&method.id())) {
            return Err(Error::new(ErrorKind::Config, format!("this node already serves {taken}")));
        }
        served.extend(service.methods().iter().map(|method| (method.id(), method)));
        self.list.push(service);
        Ok(())
    }
}

pub(super) struct Methods<'s> {
    services: &'s Services,
    /// How many of the services are indexed.
    known: usize,
    by_id: FxHashMap<u64, usize>,
    /// The last method found, which is usually the next one wanted.
    latest: Option<(u64, usize)>,
    entries: Vec<Entry<'s>>,
}

struct Entry<'s> {
    service: &'s dyn Service,
    method: &'static Method,
    /// The handler for the next call, which usually finishes without leaving.
    next: Box<dyn Handler + 's>,
    /// Other handlers that run no call.
    spare: Vec<Box<dyn Handler + 's>>,
}

impl<'s> Methods<'s> {
    pub(super) fn new(services: &'s Services) -> Self {
        Self { services, known: 0, by_id: FxHashMap::default(), latest: None, entries: Vec::new() }
    }

    #[inline]
    pub(super) fn find(&mut self, id: u64) -> Option<usize> {
        match self.latest {
            Some((latest, method)) if latest == id => Some(method),
            _ => self.look_up(id),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, id: u64) -> Option<usize> {
        let method = self.by_id.get(&id).copied().or_else(|| {
            self.index_new_services();
            self.by_id.get(&id).copied()
        })?;
        self.latest = Some((id, method));
        Some(method)
    }

    fn index_new_services(&mut self) {
        while let Some(service) = self.services.list.get(self.known) {
            self.known += 1;
            for method in service.methods() {
                self.by_id.insert(method.id(), self.entries.len());
                let next = service.handler(method);
                self.entries.push(Entry { service: &**service, method, next, spare: Vec::new() });
            }
        }
    }

    #[inline]
    pub(super) fn next_handler(&mut self, method: usize) -> &mut (dyn Handler + 's) {
        &mut *self.entries[method].next
    }

    /// Takes the next handler away, with the call that it has started.
    pub(super) fn take_handler(&mut self, method: usize) -> Box<dyn Handler + 's> {
        let entry = &mut self.entries[method];
        let spare = entry.spare.pop().unwrap_or_else(|| entry.service.handler(entry.method));
        mem::replace(&mut entry.next, spare)
    }

    pub(super) fn return_handler(&mut self, method: usize, handler: Box<dyn Handler + 's>) {
        self.entries[method].spare.push(handler);
    }
}
