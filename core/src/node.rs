//! Puts engines, drivers and the control thread together.

use std::{
    fmt,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use crate::{
    Connection, Destination, Engines, Error, ErrorKind, Health, Keyring, Metrics, Route, Service,
    Settings, Task,
    control::{Command, Control, Dialler, Postbox},
    driver::{Driver, Gate, Running, Services, Tallies, start_on_tokio, start_pinned},
    engine::Engine,
    fork::Birthplace,
    health::Unwell,
    settings::LONGEST_TIMEOUT,
    transport::{Address, Transport},
};

/// Tells the time. A simulation supplies its own.
pub type Clock = Arc<dyn Fn() -> Instant + Send + Sync>;

/// A set of engines over given transports. `verbline::Node` adds addresses and defaults.
#[derive(Clone)]
pub struct Node(Arc<Shared>);

/// Refers to a node without keeping it running.
#[derive(Clone, Debug)]
pub struct WeakNode(Weak<Shared>);

impl WeakNode {
    /// The node, unless its handles and connections are all dropped.
    pub fn upgrade(&self) -> Option<Node> {
        self.0.upgrade().map(Node)
    }
}

struct Shared {
    settings: Settings,
    engines: Vec<Arc<Engine>>,
    unwell: Unwell,
    tallies: Arc<Tallies>,
    /// The drivers own the services, which may in turn hold connections of this node.
    services: Weak<Services>,
    control: Postbox,
    control_thread: Mutex<Option<JoinHandle<()>>>,
    birthplace: Birthplace,
    dials: AtomicU64,
    spawns: AtomicU64,
}

/// A node that nothing runs yet, for a caller that brings its own threads or clock.
#[expect(missing_docs)]
pub struct Parts {
    pub node: Node,
    pub control: Control,
    pub drivers: Vec<Driver>,
}

/// What a node holds at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Sessions with peers that dialled this node.
    pub clients: usize,
    /// Open links, admitted or not.
    pub links: usize,
    /// Calls made by this node that are unanswered or not yet collected.
    pub calls_made: usize,
    /// Calls made to this node that are unanswered.
    pub calls_served: usize,
    /// The ends of streaming calls that are not dropped.
    pub streams: usize,
    /// The grants that it has made, and the large messages that it has lent, until they are shut.
    pub grants: usize,
    /// One-sided operations under way, dropped ones included.
    pub operations: usize,
    /// How often a session has moved to a new link, since the node started.
    pub links_replaced: u64,
}

impl Parts {
    /// Builds a node. `seed` decides the jitter of its back-off.
    pub fn new(
        settings: Settings,
        mut transports: Vec<Box<dyn Transport>>,
        clock: Clock,
        seed: u64,
    ) -> Result<Self, Error> {
        let settings = settings.checked()?;
        let (postbox, commands) = Postbox::new()?;
        let mut engines = Vec::new();
        let schemes: Vec<_> = transports.iter().map(|transport| transport.scheme()).collect();
        for index in 0..settings.engines.count() {
            let mut lanes = Vec::new();
            for _ in &settings.classes {
                for transport in &mut transports {
                    lanes.push(transport.add_lane()?);
                }
            }
            let (control, clock) = (postbox.clone(), clock.clone());
            engines.push(Arc::new(Engine::new(index, lanes, &schemes, &settings, control, clock)?));
        }
        let (gate, tallies) = (Arc::new(Gate::new(settings.max_running_calls)), Arc::default());
        let services = Arc::new(Services::new(gate.clone(), Arc::clone(&tallies)));
        let unwell = Unwell::default();
        services.add(Box::new(unwell.clone()))?;
        let drivers = engines.iter().map(|engine| Driver::new(engine.clone(), services.clone()));
        let drivers = drivers.collect();
        let node = Node(Arc::new(Shared {
            settings: settings.clone(),
            engines: engines.clone(),
            unwell,
            tallies,
            services: Arc::downgrade(&services),
            control: postbox.clone(),
            control_thread: Mutex::new(None),
            birthplace: Birthplace::here(),
            dials: 0.into(),
            spawns: 0.into(),
        }));
        let control =
            Control::new(settings, engines, transports, (postbox, commands), gate, seed, clock())?;
        Ok(Self { node, control, drivers })
    }
}

impl Node {
    /// Starts the control thread and the drivers.
    pub fn start(settings: Settings, transports: Vec<Box<dyn Transport>>) -> Result<Self, Error> {
        let seed = u64::from_le_bytes(crate::key::random_bytes()?);
        let Parts { node, control, drivers } =
            Parts::new(settings, transports, Arc::new(Instant::now), seed)?;
        match &node.settings().engines {
            Engines::Tokio(_) => start_on_tokio(drivers)?,
            Engines::Pinned(cores) => start_pinned(drivers, cores)?,
        }
        let thread = thread::Builder::new().name("verbline-ctl".into()).spawn(|| control.run());
        let thread = thread.map_err(|cause| Error::system("start a thread", cause))?;
        *node.0.control_thread.lock().unwrap_or_else(PoisonError::into_inner) = Some(thread);
        Ok(node)
    }

    /// A reference that does not keep the node running.
    pub fn downgrade(&self) -> WeakNode {
        WeakNode(Arc::downgrade(&self.0))
    }

    /// What the node was started with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Accepts peers at `address`, and returns it with any port 0 filled in.
    pub async fn listen(&self, address: Address) -> Result<Address, Error> {
        self.ask(|reply| Command::Listen(address, reply)).await?
    }

    /// Stops accepting peers at an address that [`listen`](Self::listen) returned.
    pub async fn unlisten(&self, address: Address) {
        _ = self.ask(|reply| Command::Unlisten(address, reply)).await;
    }

    /// Connects through the first address that takes a link. Errors call the server `name`.
    pub async fn connect(
        &self,
        name: &str,
        to: impl Into<Destination>,
    ) -> Result<Connection, Error> {
        self.check_process()?;
        let to = to.into();
        let class = self.settings().class(&to.class).ok_or_else(|| {
            let message = format!("this node has no traffic class {:?}; declare it", to.class);
            Error::new(ErrorKind::Config, message)
        })?;
        let dial = self.0.dials.fetch_add(1, Relaxed);
        let index = self.choose_engine(dial);
        let engine = self.0.engines[index].clone();
        let now = (engine.clock)();
        let connection = Connection::dialled(self.clone(), engine, dial, name.into());
        let (reply, connected) = oneshot::channel();
        let dialler = Box::new(Dialler::new((index, class), connection.peer, to, reply, now));
        self.control().post(Command::Connect(dial, dialler));
        let result = connected.await.unwrap_or_else(|_| Err(Error::closed()));
        result.map_err(|error| error.context(format_args!("cannot connect to {name}")))?;
        Ok(connection)
    }

    /// A connection whose calls go to `route`. Errors call it `name`.
    pub fn route(&self, name: &str, route: impl Route) -> Connection {
        Connection::routed(self.clone(), self.0.engines[0].clone(), name.into(), route)
    }

    /// Answers calls to the methods of `service`, on every engine.
    pub fn serve(&self, service: impl Service) -> Result<(), Error> {
        self.check_process()?;
        self.0.services.upgrade().ok_or_else(Error::closed)?.add(Box::new(service))
    }

    /// Runs `future` on an engine's driver.
    pub fn spawn<F>(&self, future: F) -> Task<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let engine = &self.0.engines[self.choose_engine(self.0.spawns.fetch_add(1, Relaxed))];
        Task::spawn(engine, future)
    }

    /// Counts what the node holds.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        if self.check_process().is_ok() {
            self.0.engines.iter().for_each(|engine| engine.state.lock().add_to_stats(&mut stats));
        }
        stats
    }

    /// Adds up what the node has counted.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::default();
        if self.check_process().is_ok() {
            self.0.engines.iter().for_each(|it| it.state.lock().add_to_metrics(&mut metrics));
            self.0.tallies.add_to(&mut metrics);
        }
        metrics
    }

    /// Sets what the node answers to health checks.
    pub fn set_health(&self, health: Health) {
        self.0.unwell.set(health);
    }

    /// Replaces the keys for links made from now on.
    pub async fn set_keys(&self, keys: Keyring) -> Result<(), Error> {
        if keys.is_empty() != self.settings().keys.is_empty() {
            let rule = "a running node cannot gain its first key or lose its last";
            return Err(Error::new(ErrorKind::Config, rule));
        }
        self.ask(|reply| Command::SetKeys(keys, reply)).await
    }

    /// Ends the sessions of the clients that proved the key of this name, and counts them.
    pub fn expel(&self, key_name: &str) -> usize {
        let engines = self.0.engines.iter();
        engines.flat_map(|it| it.update_unless_forked(|state| Ok(state.expel(key_name)))).sum()
    }

    /// Refuses new calls, waits up to `limit` for the others, and shuts down.
    pub async fn drain(&self, limit: Duration) -> Result<(), Error> {
        let deadline = (self.0.engines[0].clock)() + limit.min(LONGEST_TIMEOUT);
        let finished = self.ask(|reply| Command::Drain(deadline, reply)).await?;
        self.shutdown();
        let message = format!("calls were still running after {limit:?}, and were cut off");
        finished.then_some(()).ok_or(Error::new(ErrorKind::DeadlineExceeded, message))
    }

    /// Ends every session and stops listening, before it returns.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, Error> {
        self.check_process()?;
        let (reply, answer) = oneshot::channel();
        self.control().post(command(reply));
        answer.await.map_err(|_| Error::closed())
    }

    pub(crate) fn control(&self) -> &Postbox {
        &self.0.control
    }

    /// The engine whose task is running, so that nothing crosses threads, or else each in turn.
    fn choose_engine(&self, turn: u64) -> usize {
        let engines = &self.0.engines;
        let running = engines.iter().position(|engine| Running::now().is_on(engine));
        running.unwrap_or(turn as usize % engines.len())
    }

    fn check_process(&self) -> Result<(), Error> {
        if self.0.birthplace.is_elsewhere() { Err(Error::forked()) } else { Ok(()) }
    }
}

impl Shared {
    fn shutdown(&self) {
        if self.birthplace.is_elsewhere() {
            return;
        }
        self.control.post(Command::Stop);
        // Held while joining, so that a second caller waits too.
        let mut thread = self.control_thread.lock().unwrap_or_else(PoisonError::into_inner);
        // The control thread wakes tasks, and so can be the one that drops the last handle.
        if let Some(thread) =
            thread.take().filter(|thread| thread.thread().id() != thread::current().id())
        {
            _ = thread.join();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.shutdown();
        // Left only in a forked child, where the thread does not exist to be detached.
        std::mem::forget(self.control_thread.get_mut().map(Option::take));
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(self.settings()).finish()
    }
}
