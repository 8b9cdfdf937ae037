//! Which addresses one attempt to connect tries, in what order, and what became of each.

use std::{fmt, sync::Arc, time::Instant};

use crate::{Boxed, Class, Error, ErrorKind, transport::Address};

/// Finds a server's addresses, fastest first.
pub type Resolver = Arc<dyn Fn() -> Boxed<Result<Vec<Address>, Error>> + Send + Sync>;

/// Where and how to connect.
#[derive(Clone)]
pub struct Destination {
    /// Asked for each new session, on a driver.
    pub(super) resolver: Option<Resolver>,
    pub(super) addresses: Vec<Address>,
    pub(super) automatic: bool,
    pub(crate) class: Arc<str>,
}

impl Destination {
    /// A server whose addresses may change.
    pub fn resolved_by(resolver: Resolver) -> Self {
        Self { resolver: Some(resolver), ..Vec::new().into() }
    }

    /// Lets a server that is reached over a network name its addresses on a fabric instead.
    #[must_use]
    pub fn automatic(self, automatic: bool) -> Self {
        Self { automatic, ..self }
    }

    /// Puts the connection in a traffic class.
    #[must_use]
    pub fn in_class(self, class: &str) -> Self {
        Self { class: class.into(), ..self }
    }
}

/// A server at these addresses, fastest first.
impl From<Vec<Address>> for Destination {
    fn from(addresses: Vec<Address>) -> Self {
        Self { resolver: None, addresses, automatic: false, class: Class::DEFAULT.into() }
    }
}

#[derive(Default)]
pub(super) struct Itinerary {
    stops: Vec<Stop>,
    /// The stop being tried, or the one that worked.
    current: usize,
    /// Why those before it failed.
    failures: Vec<Error>,
    /// Whether the server has named its other addresses.
    pub(super) enquired: bool,
}

struct Stop {
    address: Address,
    /// The node that named this address as its own.
    named_by: Option<u128>,
}

impl Itinerary {
    pub(super) fn new(addresses: &[Address]) -> Self {
        let stops =
            addresses.iter().map(|address| Stop { address: address.clone(), named_by: None });
        Self { stops: stops.collect(), ..Self::default() }
    }

    pub(super) fn address(&self) -> Option<&Address> {
        self.stops.get(self.current).map(|stop| &stop.address)
    }

    pub(super) fn named_by(&self) -> Option<u128> {
        self.stops.get(self.current)?.named_by
    }

    /// Keeps only the stop that worked, for a session to resume through.
    pub(super) fn stay(&mut self) {
        self.stops.truncate(self.current + 1);
        self.failures.clear();
    }

    /// When to give up on the current stop: an even share of the time, so that one that is silent
    /// leaves the others their chance.
    pub(super) fn share(&self, now: Instant, deadline: Instant) -> Instant {
        let left = (self.stops.len() - self.current).max(1) as u32;
        now + deadline.saturating_duration_since(now) / left
    }

    /// Records why the current stop failed, and returns whether there is another.
    pub(super) fn fail(&mut self, error: Error, goes_on: bool) -> bool {
        let address = self.address().filter(|_| self.stops.len() > 1 || self.enquired);
        self.failures.push(address.iter().fold(error, |error, address| error.context(address)));
        let has_next = goes_on && self.current + 1 < self.stops.len();
        self.current += usize::from(has_next);
        has_next
    }

    /// Puts the untried addresses that `node` has named before the current stop, which stays as the
    /// last resort if `falls_back`. Returns whether anything is left to try.
    pub(super) fn detour(&mut self, node: u128, named: Vec<Address>, falls_back: bool) -> bool {
        let is_new = |address: &Address| self.stops.iter().all(|stop| stop.address != *address);
        let named = named.into_iter().filter(is_new);
        let named: Vec<_> = named.map(|address| Stop { address, named_by: Some(node) }).collect();
        self.stops.truncate(self.current + usize::from(falls_back));
        self.stops.splice(self.current..self.current, named);
        self.enquired = true;
        self.current < self.stops.len()
    }

    pub(super) fn note(&mut self, error: Error) {
        self.failures.push(error);
    }

    /// Whether a faster transport was there to be had, and failed.
    pub(super) fn missed_a_chance(&self) -> bool {
        self.enquired && self.failures.iter().any(|error| error.kind() == ErrorKind::Unreachable)
    }

    /// One error for all the stops, of the kind that got furthest.
    pub(super) fn summary(&self) -> Error {
        let kind = self.failures.iter().map(Error::kind).max_by_key(|kind| match kind {
            ErrorKind::Unavailable => 0,
            ErrorKind::Unreachable => 1,
            _ => 2,
        });
        Error::new(kind.unwrap_or(ErrorKind::Unreachable), self.to_string())
    }
}

/// The failures.
impl fmt::Display for Itinerary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().map(Error::to_string).collect::<Vec<_>>().join("; ").fmt(f)
    }
}
