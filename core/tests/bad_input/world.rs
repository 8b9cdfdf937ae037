//! A real server and a real client with an honest connection between them, on one thread and a
//! virtual clock.

use std::{
    future::poll_fn,
    mem,
    os::fd::BorrowedFd,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use verbline_core::{
    ClusterKey, Connection, Control, Error, Idle, Mailbox, Node, Parts, Runtime, Settings,
    transport::{Address, Target},
};

use crate::{
    network::Network,
    service::{Bytes, ECHO, Served},
};

pub const SERVER: &str = "server";
pub const MAX_MESSAGE: usize = 40_000;
pub const MAX_CALLS: usize = 8;
pub const TIMEOUT: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);
/// A server may hold 1 MiB of replies for a peer that does not read. A flood is several times this.
const MOST_HEAP: u64 = 4 << 20;

pub type Pending<T> = Pin<Box<dyn Future<Output = T>>>;

pub fn poll<T>(future: &mut Pending<T>) -> Poll<T> {
    future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
}

pub fn call(connection: &Connection, request: Vec<u8>) -> Pending<Result<Vec<u8>, Error>> {
    let connection = connection.clone();
    Box::pin(async move { connection.call(ECHO, Bytes(request)).await })
}

/// Gives the thread back at each pause and sleep.
struct Stepped;

impl Runtime for Stepped {
    const SHARED: bool = false;

    async fn pause(&mut self) {
        let mut paused = false;
        poll_fn(|_| if mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending })
            .await;
    }

    async fn sleep(&mut self, _: &Mailbox, _: BorrowedFd<'_>, _: Instant) -> bool {
        self.pause().await;
        true
    }
}

struct Member {
    node: Node,
    control: Control,
    driver: Pending<()>,
}

pub struct World {
    pub network: Network,
    /// As in a long handler: only the control threads run.
    pub drivers_held: bool,
    honest: Option<Connection>,
    server: Member,
    client: Member,
    now: Arc<Mutex<Instant>>,
}

impl World {
    /// Lets `misbehave` loose, and checks that it did no harm and left nothing behind.
    pub fn endure(
        shares_buffers: bool,
        key: Option<ClusterKey>,
        misbehave: impl FnOnce(&mut Self),
    ) {
        let heap = allocation_counter::measure(|| {
            let mut world = Self::new(shares_buffers, key);
            let connecting = world.connect(SERVER);
            world.honest = Some(world.finish(connecting).unwrap());
            misbehave(&mut world);
            world.wait(TIMEOUT + 2 * TICK);
            world.call_honestly(MAX_MESSAGE);
            let (server, client) = (world.server.node.stats(), world.client.node.stats());
            assert_eq!((server.clients, server.links, server.calls_served), (1, 1, 0));
            assert_eq!((client.links, client.calls_made), (1, 0));
            for stats in [server, client] {
                assert_eq!((stats.grants, stats.operations, stats.streams), (0, 0, 0));
            }
        });
        assert!(heap.bytes_max < MOST_HEAP, "the heap grew to {} bytes", heap.bytes_max);
    }

    fn new(shares_buffers: bool, key: Option<ClusterKey>) -> Self {
        let (network, now) = (Network::default(), Arc::new(Mutex::new(Instant::now())));
        let settings = Settings {
            idle: Idle::SpinThenSleep(Duration::ZERO),
            keys: key.map(Into::into).unwrap_or_default(),
            call_timeout: TIMEOUT,
            connect_timeout: TIMEOUT,
            peer_timeout: TIMEOUT,
            max_message_size: MAX_MESSAGE,
            max_concurrent_calls: MAX_CALLS,
            ..Settings::default()
        };
        let [server, client] = [SERVER, "client"].map(|name| {
            let (now, transports) = (now.clone(), vec![network.transport(name, shares_buffers)]);
            let clock = Arc::new(move || *now.lock().unwrap());
            let Parts { node, control, mut drivers } =
                Parts::new(settings.clone(), transports, clock, 1).unwrap();
            Member { node, control, driver: Box::pin(drivers.remove(0).run(Stepped)) }
        });
        server.node.serve(Served).unwrap();
        Self { network, drivers_held: false, honest: None, server, client, now }
    }

    /// Has the client dial `name`.
    pub fn connect(&self, name: &'static str) -> Pending<Result<Connection, Error>> {
        let node = self.client.node.clone();
        let route = vec![Address { scheme: "memory", target: Target::Name(name.into()) }];
        Box::pin(async move { node.connect(name, route).await })
    }

    /// Moves time on, and gives each thread enough turns to answer what has arrived.
    pub fn step(&mut self, time: Duration) {
        *self.now.lock().unwrap() += time;
        let now = *self.now.lock().unwrap();
        for _ in 0..3 {
            for Member { control, driver, .. } in [&mut self.server, &mut self.client] {
                control.step(now).expect("the node runs");
                assert!(self.drivers_held || poll(driver).is_pending(), "an engine stopped");
            }
        }
    }

    pub fn settle(&mut self) {
        self.step(Duration::ZERO);
    }

    pub fn wait(&mut self, time: Duration) {
        (0..time.div_duration_f32(TICK).round() as u32).for_each(|_| self.step(TICK));
    }

    /// Everything that a node is asked to do ends within its timeout.
    pub fn finish<T>(&mut self, mut future: Pending<T>) -> T {
        for turn in 0..25 {
            if let Poll::Ready(output) = poll(&mut future) {
                return output;
            }
            self.step(if turn < 10 { Duration::ZERO } else { TICK });
        }
        panic!("a call or a dial outlived its timeout");
    }

    pub fn call_honestly(&mut self, len: usize) {
        let request = vec![len as u8; len];
        let reply = call(self.honest.as_ref().expect("it is made first"), request.clone());
        assert!(self.finish(reply).unwrap() == request, "the honest peer got a wrong reply");
    }
}
