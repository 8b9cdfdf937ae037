//! Which servers a balancer has, and which of them take calls.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::sync::{Notify, oneshot};
use verbline_core::{Connection, Error, ErrorKind};

use crate::lock;

/// How one server of a [`Balancer`](super::Balancer) stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStatus {
    /// As it was added.
    pub address: String,
    /// Why it gets no calls just now. `None` while it does.
    pub trouble: Option<Error>,
    /// The balancer's calls that wait for it.
    pub calls: usize,
}

#[derive(Debug, Default)]
pub(super) struct Roster {
    state: Mutex<State>,
    /// Told when a server becomes available.
    pub(super) grown: Notify,
}

#[derive(Debug, Default)]
struct State {
    members: BTreeMap<String, Member>,
    /// Those without trouble.
    available: Vec<Arc<Server>>,
}

#[derive(Debug)]
struct Member {
    server: Arc<Server>,
    trouble: Option<Error>,
    _membership: oneshot::Sender<()>,
}

/// Ends when its server leaves the roster, or the roster is dropped.
pub(super) type Removed = oneshot::Receiver<()>;

#[derive(Debug, Default)]
pub(super) struct Server {
    pub(super) address: String,
    /// Set before the server is first available. It connects again by itself.
    pub(super) connection: OnceLock<Connection>,
    /// Tells its monitor that a call has found it in trouble.
    pub(super) suspected: Notify,
    calls: AtomicUsize,
}

/// Counts as a call of its server, and keeps the connection to a removed one open.
pub(super) struct Lease(pub(super) Arc<Server>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

impl Roster {
    /// Returns the servers that are new, each of which needs a monitor.
    pub(super) fn change(
        &self,
        add: &[&str],
        keep: impl Fn(&str) -> bool,
    ) -> Vec<(Arc<Server>, Removed)> {
        let mut state = lock(&self.state);
        state.available.retain(|server| keep(&server.address));
        let gone = Vec::from_iter(state.members.extract_if(.., |address, _| !keep(address)));
        let mut added = Vec::new();
        for &address in add {
            state.members.entry(address.into()).or_insert_with(|| {
                let server = Arc::new(Server { address: address.into(), ..Server::default() });
                let (_membership, removed) = oneshot::channel();
                added.push((server.clone(), removed));
                let why = format!("still connecting to {address}");
                Member {
                    server,
                    trouble: Some(Error::new(ErrorKind::Unreachable, why)),
                    _membership,
                }
            });
        }
        // Closing a connection wakes tasks, which must not happen under the lock.
        drop((state, gone));
        added
    }

    /// Records why `server` should get no calls, or with `None` that it should.
    pub(super) fn report(&self, server: &Arc<Server>, trouble: Option<Error>) {
        let mut state = lock(&self.state);
        let State { members, available } = &mut *state;
        let is_same = |known: &Arc<Server>| Arc::ptr_eq(known, server);
        let member = members.get_mut(&server.address).filter(|member| is_same(&member.server));
        let Some(member) = member else { return };
        let (address, before) = (&server.address, std::mem::replace(&mut member.trouble, trouble));
        match (before, member.trouble.clone()) {
            (Some(_), None) => {
                available.push(server.clone());
                drop(state);
                tracing::debug!(address, "a balancer's server is available");
                self.grown.notify_waiters();
            }
            (None, Some(error)) => {
                available.retain(|known| !is_same(known));
                drop(state);
                tracing::debug!(address, %error, "a balancer is skipping a server");
            }
            _ => {}
        }
    }

    /// The less busy of two available servers, other than those in `except`.
    pub(super) fn pick(&self, except: &[Arc<Server>]) -> Option<Lease> {
        let available = &lock(&self.state).available;
        if except.is_empty() {
            return better_of_two(available);
        }
        let is_wanted = |server: &&Arc<_>| !except.iter().any(|other| Arc::ptr_eq(server, other));
        better_of_two(&Vec::from_iter(available.iter().filter(is_wanted).cloned()))
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.state).members.len()
    }

    pub(super) fn statuses(&self) -> Vec<ServerStatus> {
        let status = |Member { server, trouble, .. }: &Member| ServerStatus {
            address: server.address.clone(),
            trouble: trouble.clone(),
            calls: server.calls.load(Relaxed),
        };
        lock(&self.state).members.values().map(status).collect()
    }
}

fn better_of_two(servers: &[Arc<Server>]) -> Option<Lease> {
    let first = fastrand::choice(0..servers.len())?;
    let second = (first + fastrand::choice(1..servers.len()).unwrap_or(0)) % servers.len();
    let pair = [&servers[first], &servers[second]];
    let server = pair.into_iter().min_by_key(|server| server.calls.load(Relaxed))?;
    server.calls.fetch_add(1, Relaxed);
    Some(Lease(server.clone()))
}
