//! Puts engines, drivers and the control thread together.

use std::{
    fmt,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use tokio::sync::oneshot;

use crate::{
    Connection, Engines, Error, ErrorKind, Service, Settings, Task,
    control::{Command, Control, Dialler, Postbox},
    driver::{Driver, Running, Services, start_on_tokio, start_pinned},
    engine::Engine,
    fork::Birthplace,
    transport::{Address, Transport},
};

/// Tells the time. A simulation supplies its own.
pub type Clock = Arc<dyn Fn() -> Instant + Send + Sync>;

/// A set of engines over given transports. `verbline::Node` adds addresses and defaults.
#[derive(Clone)]
pub struct Node(Arc<Shared>);

struct Shared {
    settings: Settings,
    engines: Vec<Arc<Engine>>,
    /// By lane.
    schemes: Vec<&'static str>,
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
        for index in 0..settings.engines.count() {
            let lanes = transports.iter_mut().map(|transport| transport.add_lane());
            let lanes = lanes.collect::<Result<_, _>>()?;
            engines.push(Arc::new(Engine::new(
                index,
                lanes,
                &settings,
                postbox.clone(),
                clock.clone(),
            )?));
        }
        let services = Arc::<Services>::default();
        let drivers = engines.iter().map(|engine| Driver::new(engine.clone(), services.clone()));
        let drivers = drivers.collect();
        let node = Node(Arc::new(Shared {
            settings: settings.clone(),
            engines: engines.clone(),
            schemes: transports.iter().map(|transport| transport.scheme()).collect(),
            services: Arc::downgrade(&services),
            control: postbox.clone(),
            control_thread: Mutex::new(None),
            birthplace: Birthplace::here(),
            dials: 0.into(),
            spawns: 0.into(),
        }));
        let control =
            Control::new(settings, engines, transports, (postbox, commands), seed, clock())?;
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

    /// What the node was started with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Accepts peers at `address`, and returns it with any port 0 filled in.
    pub async fn listen(&self, address: Address) -> Result<Address, Error> {
        self.check_process()?;
        let (reply, bound) = oneshot::channel();
        self.control().post(Command::Listen(address, reply));
        bound.await.map_err(|_| Error::closed())?
    }

    /// Connects through the first address of `route` that takes a link. Errors call it `name`.
    pub async fn connect(&self, name: &str, route: Vec<Address>) -> Result<Connection, Error> {
        self.check_process()?;
        if route.is_empty() {
            return Err(Error::new(ErrorKind::Config, format!("{name} has no address")));
        }
        let dial = self.0.dials.fetch_add(1, Relaxed);
        let index = self.choose_engine(dial);
        let engine = self.0.engines[index].clone();
        let now = (engine.clock)();
        let connection = Connection::new(self.clone(), engine, dial, name.into());
        let (reply, connected) = oneshot::channel();
        let dialler = Dialler::new(index, connection.peer, route, reply, now);
        self.control().post(Command::Connect(dial, dialler));
        let result = connected.await.unwrap_or_else(|_| Err(Error::closed()));
        result.map_err(|error| error.context(format_args!("cannot connect to {name}")))?;
        Ok(connection)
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
            self.0.engines.iter().for_each(|engine| engine.state.lock().add_to(&mut stats));
        }
        stats
    }

    /// Ends every session and stops listening, before it returns.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    pub(crate) fn scheme(&self, lane: usize) -> &'static str {
        self.0.schemes[lane]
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
