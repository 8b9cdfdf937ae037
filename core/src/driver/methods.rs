//! A node's services, and each driver's index of their methods.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::gate::Gate;
use crate::{
    Error, ErrorKind, Handler, Method, Metrics, Served, Service,
    metrics::{Sampler, add_counts},
};

/// Only ever grows, so handlers can borrow their service and a call touches no reference count.
pub(crate) struct Services {
    list: boxcar::Vec<Box<dyn Service>>,
    served: Mutex<FxHashMap<u64, &'static Method>>,
    pub(crate) gate: Arc<Gate>,
    tallies: Arc<Tallies>,
}

/// The counts of each method on each driver.
#[derive(Default)]
pub(crate) struct Tallies(Mutex<Vec<(&'static str, Arc<Tally>)>>);

/// Only its driver changes it.
#[derive(Default)]
pub(super) struct Tally {
    calls: AtomicU64,
    pub(super) rest: Mutex<Served>,
}

impl Tally {
    /// Counts a call, and returns how many came before it.
    #[inline(always)]
    pub(super) fn count(&self) -> u64 {
        let before = self.calls.load(Relaxed);
        self.calls.store(before + 1, Relaxed);
        before
    }
}

impl Tallies {
    fn add(&self, name: &'static str) -> Arc<Tally> {
        let tally = Arc::<Tally>::default();
        self.0.lock().push((name, tally.clone()));
        tally
    }

    pub(crate) fn add_to(&self, metrics: &mut Metrics) {
        for (name, tally) in self.0.lock().iter() {
            let (served, rest) = (metrics.served.entry(name).or_default(), tally.rest.lock());
            served.calls += tally.calls.load(Relaxed);
            served.latency += &rest.latency;
            add_counts(&mut served.failures, &rest.failures);
        }
    }
}

impl Services {
    pub(crate) fn new(gate: Arc<Gate>, tallies: Arc<Tallies>) -> Self {
        Self { list: boxcar::Vec::new(), served: Mutex::default(), gate, tallies }
    }

    pub(crate) fn add(&self, service: Box<dyn Service>) -> Result<(), Error> {
        let with_id = |method: &'static Method| {
            let id = method.id().map_err(|why| why.context(format_args!("cannot serve {method}")));
            Ok((id?, method))
        };
        let methods: Vec<_> =
            service.methods().iter().map(with_id).collect::<Result<_, Error>>()?;
        let mut served = self.served.lock();
        if let Some(taken) = methods.iter().find_map(|(id, _)| served.get(id)) {
            return Err(Error::new(ErrorKind::Config, format!("this node already serves {taken}")));
        }
        served.extend(methods);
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
    unknown: Arc<Tally>,
}

pub(super) struct Entry<'s> {
    service: &'s dyn Service,
    pub(super) method: &'static Method,
    /// The handler for the next call, which usually finishes without leaving.
    pub(super) next: Box<dyn Handler + 's>,
    /// Other handlers that run no call.
    pub(super) spare: Vec<Box<dyn Handler + 's>>,
    pub(super) tally: Arc<Tally>,
    sampler: Sampler,
}

impl<'s> Methods<'s> {
    pub(super) fn new(services: &'s Services) -> Self {
        let (by_id, entries) = Default::default();
        let unknown = services.tallies.add("unknown");
        Self { services, known: 0, by_id, latest: None, entries, unknown }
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
                self.by_id.insert(method.cached_id(), self.entries.len());
                self.entries.push(Entry {
                    service: &**service,
                    method,
                    next: service.handler(method),
                    spare: Vec::new(),
                    tally: self.services.tallies.add(method.name()),
                    sampler: Sampler::default(),
                });
            }
        }
    }

    #[inline(always)]
    pub(super) fn entry(&mut self, method: usize) -> &mut Entry<'s> {
        &mut self.entries[method]
    }

    pub(super) fn tally(&self, method: Option<usize>) -> &Tally {
        method.map_or(&self.unknown, |method| &self.entries[method].tally)
    }

    /// Why no method has this id, and any that has its name.
    pub(super) fn explain_unknown(&self, id: u64) -> (Option<usize>, Error) {
        let namesakes =
            || (0..).zip(&self.entries).filter(|(_, it)| it.method.shares_name_with(id));
        let Some((first, _)) = namesakes().next() else {
            let message = "the server serves no method of that name";
            return (None, Error::new(ErrorKind::UnknownMethod, message));
        };
        let signatures = namesakes().filter_map(|(_, entry)| entry.method.signature().ok());
        let signatures: Vec<_> = signatures.map(|signature| signature.text.as_str()).collect();
        let message = format!("the types differ, and the server has {}", signatures.join(" or "));
        (Some(first), Error::new(ErrorKind::TypeMismatch, message))
    }
}

impl<'s> Entry<'s> {
    /// Counts the call, unless it is one to time.
    #[inline(always)]
    pub(super) fn count_unless_sampled(&self) -> bool {
        let sampled = self.sampler.is_due(self.tally.calls.load(Relaxed));
        if !sampled {
            self.tally.count();
        }
        !sampled
    }

    /// Counts the call, and returns how many it stands for if it is one to time.
    pub(super) fn count_or_sample(&mut self, now: Instant) -> Option<u32> {
        let before = self.tally.count();
        self.sampler.is_due(before).then(|| self.sampler.take(before, now))
    }

    /// Takes the next handler away, with the call that it has started.
    pub(super) fn take_handler(&mut self) -> Box<dyn Handler + 's> {
        let spare = self.spare.pop().unwrap_or_else(|| self.service.handler(self.method));
        mem::replace(&mut self.next, spare)
    }
}
