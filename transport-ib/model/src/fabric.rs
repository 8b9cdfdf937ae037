//! What a test holds: a fabric, and the hosts, devices and processes on it.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, OnceLock, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use verbline_ib_sys::{Api, IBV_QPS_RTS};

use crate::{
    Audit, Breach, Config, Counters, Network, Verb,
    entry::Lease,
    shared::{Shared, inside},
    world::{self, Clock, DeviceKey, Failure, HostKey, ProcessKey, QpKey, World},
};

/// Keeps a fabric running for as long as the test holds any part of it.
struct Owner {
    shared: Arc<Shared>,
    timers: OnceLock<JoinHandle<()>>,
    leases: Mutex<Vec<Lease>>,
}

impl Owner {
    fn with<R>(&self, work: impl FnOnce(&mut World) -> R) -> R {
        self.shared.with(work)
    }

    fn assert_no_breach(&self) {
        let breaches = self.with(|world| std::mem::take(&mut world.breaches));
        if !breaches.is_empty() && !thread::panicking() {
            let list: String = breaches.iter().map(|breach| format!("\n  {breach}")).collect();
            panic!("the verbs contract was broken:{list}");
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.stop_timers();
        let timers_ran = self.timers.take().is_none_or(|timers| timers.join().is_ok());
        // The objects that are still out point into the fabric, so it must outlive them.
        if !self.with(|world| world.audit(|_| true).is_empty()) {
            std::mem::forget(self.shared.clone());
        }
        self.assert_no_breach();
        assert!(timers_ran || thread::panicking(), "the model's timer thread panicked");
    }
}

/// One InfiniBand subnet. Dropping it panics if a breach was recorded and not taken.
pub struct Fabric {
    owner: Arc<Owner>,
}

impl Fabric {
    /// A fabric for threads on the real clock. A call has all its effects before it returns, except
    /// for retries and timeouts, which a thread of the fabric serves.
    pub fn immediate(config: Config) -> Self {
        let fabric = Self::simulated(0, config);
        fabric.make_immediate();
        fabric
    }

    /// A fabric on a virtual clock, where packets move only in [`advance_to`](Self::advance_to).
    /// The same seed and the same calls give the same run.
    pub fn simulated(seed: u64, config: Config) -> Self {
        inside(|| {
            let shared = Shared::new(seed, config);
            Self {
                owner: Arc::new(Owner {
                    shared,
                    timers: OnceLock::new(),
                    leases: Mutex::default(),
                }),
            }
        })
    }

    /// Ends a simulation: from here on this is an [immediate](Self::immediate) fabric with no delay
    /// or loss. Call it before dropping anything that waits for the adapter.
    pub fn make_immediate(&self) {
        self.owner.with(|world| {
            world.agenda.follow_real_clock();
            world.network = Network::INSTANT;
            let shared = self.owner.shared.clone();
            self.owner
                .timers
                .get_or_init(|| thread::spawn(move || inside(|| shared.serve_timers())));
        });
    }

    /// Adds a host with one device. Subnets are /16 for IPv4 and /64 for IPv6.
    pub fn add_host(&self, address: IpAddr) -> Host {
        let key = self.owner.with(|world| {
            let host = world.hosts.len();
            world.hosts.push(world::Host::default());
            world.add_device(host, address);
            host
        });
        Host { owner: self.owner.clone(), key }
    }

    /// Changes the delay and loss of the packets that are sent from now on.
    pub fn set_network(&self, network: Network) {
        self.owner.with(|world| world.network = network);
    }

    /// Drops everything between two hosts, without an event at either.
    pub fn partition(&self, a: &Host, b: &Host) {
        self.owner.with(|world| world.partitions.extend([(a.key, b.key), (b.key, a.key)]));
    }

    /// Ends every partition.
    pub fn heal(&self) {
        self.owner.with(|world| world.partitions.clear());
    }

    /// The fabric's clock. In a simulation, only the differences between its values repeat.
    pub fn now(&self) -> Instant {
        self.owner.with(|world| world.agenda.epoch + world.agenda.now)
    }

    /// When the next packet arrives or timer expires.
    pub fn next_event(&self) -> Option<Instant> {
        self.owner.with(|world| world.agenda.next_due().map(|due| world.agenda.epoch + due))
    }

    /// Moves the virtual clock forward, doing all that falls due on the way.
    ///
    /// # Panics
    ///
    /// On an immediate fabric.
    pub fn advance_to(&self, time: Instant) {
        self.owner.with(|world| {
            assert!(world.agenda.clock == Clock::Virtual, "the real clock cannot be advanced");
            world.run_until(time.saturating_duration_since(world.agenda.epoch));
        });
    }

    /// As [`advance_to`](Self::advance_to), counting from now.
    pub fn advance(&self, by: Duration) {
        self.advance_to(self.now() + by);
    }

    /// Says that the test is about to use these bytes for something else. It is a breach if an
    /// unfinished request or a bound window still lets a working QP read or write them.
    pub fn declare_reused(&self, bytes: *const [u8]) {
        self.owner.with(|world| world.declare_reused(bytes.addr()..bytes.addr() + bytes.len()));
    }

    /// The live objects of all processes.
    pub fn audit(&self) -> Audit {
        self.owner.with(|world| world.audit(|_| true))
    }

    /// The traffic so far.
    pub fn counters(&self) -> Counters {
        self.owner.with(|world| world.counters)
    }

    /// Takes the breaches recorded so far, which then no longer fail the test.
    pub fn take_breaches(&self) -> Vec<Breach> {
        self.owner.with(|world| std::mem::take(&mut world.breaches))
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.owner.assert_no_breach();
    }
}

/// A machine on a [`Fabric`].
#[derive(Clone)]
pub struct Host {
    owner: Arc<Owner>,
    key: HostKey,
}

impl Host {
    /// Adds a device. Devices are named `model0`, `model1` and so on, and have one port each.
    pub fn add_device(&self, address: IpAddr) -> Device {
        let key = self.owner.with(|world| world.add_device(self.key, address));
        Device { owner: self.owner.clone(), key }
    }

    /// Adds an interface that has no RDMA device, as for a management network.
    pub fn add_plain_address(&self, address: IpAddr) {
        self.owner.with(|world| world.hosts[self.key].plain_addresses.push(address));
    }

    /// The device `model{index}`.
    pub fn device(&self, index: usize) -> Device {
        let key = self.owner.with(|world| world.hosts[self.key].devices[index]);
        Device { owner: self.owner.clone(), key }
    }

    /// Starts a process.
    ///
    /// # Panics
    ///
    /// If the live fabrics have started 1,024 between them. Several nodes may share one.
    pub fn spawn(&self) -> Process {
        let (key, origin) = self.owner.with(|world| {
            let key = world.spawn(self.key);
            (key, world.origin(key))
        });
        inside(|| {
            let lease = Lease::new(origin);
            let api = lease.api();
            self.owner.leases.lock().unwrap_or_else(PoisonError::into_inner).push(lease);
            Process { owner: self.owner.clone(), key, api }
        })
    }

    /// Cuts the power: every process is [killed](Process::kill), and no peer is told.
    pub fn crash(&self) {
        self.owner.with(|world| world.crash(self.key));
    }

    /// Brings a crashed host back, with no process.
    pub fn boot(&self) {
        self.owner.with(|world| world.hosts[self.key].powered_off = false);
    }

    /// The live objects of the host's processes.
    pub fn audit(&self) -> Audit {
        self.owner.with(|world| world.audit(|process| world.processes[process].host == self.key))
    }
}

/// An adapter in a [`Host`].
#[derive(Clone)]
pub struct Device {
    owner: Arc<Owner>,
    key: DeviceKey,
}

impl Device {
    /// Gives the port another address, of either family.
    pub fn add_address(&self, address: IpAddr) {
        self.owner.with(|world| world.add_address(self.key, address));
    }

    /// Pulls the cable. QPs stay as they are, and outlive an outage shorter than their retries.
    pub fn port_down(&self) {
        self.owner.with(|world| world.set_port(self.key, false));
    }

    /// Puts the cable back.
    pub fn port_up(&self) {
        self.owner.with(|world| world.set_port(self.key, true));
    }

    /// Unplugs the adapter. Nothing on it completes again, and its objects can only be destroyed.
    pub fn remove(&self) {
        self.owner.with(|world| world.remove_device(self.key));
    }

    /// Plugs the adapter back in. Each process gets a new context for it.
    pub fn restore(&self) {
        self.owner.with(|world| world.devices[self.key].present = true);
    }
}

/// A user of the adapters of a [`Host`], with its own contexts and limits.
#[derive(Clone)]
pub struct Process {
    owner: Arc<Owner>,
    key: ProcessKey,
    api: &'static Api,
}

impl Process {
    /// This process's libibverbs and librdmacm, for any thread, until the fabric and all its hosts,
    /// devices and processes have been dropped.
    pub fn api(&self) -> &'static Api {
        self.api
    }

    /// As `kill -9`: the peers are disconnected. The process's objects go dead and silent, and the
    /// test may then drop whatever holds them without a breach.
    pub fn kill(&self) {
        self.owner.with(|world| world.kill(self.key));
    }

    /// As `ulimit -l`, in bytes. Queues count, as well as regions.
    pub fn limit_locked_memory(&self, bytes: usize) {
        self.owner.with(|world| world.processes[self.key].locked_limit = bytes);
    }

    /// Lets `successes` calls of `verb` pass, and fails the next with `errno`.
    pub fn fail_once(&self, verb: Verb, successes: u32, errno: i32) {
        self.inject(verb, Failure::After(successes), errno);
    }

    /// Fails each call of `verb` with this probability. Replaces what was asked for that verb.
    pub fn fail_at_random(&self, verb: Verb, probability: f64, errno: i32) {
        self.inject(verb, Failure::AtRandom(probability), errno);
    }

    fn inject(&self, verb: Verb, failure: Failure, errno: i32) {
        self.owner.with(|world| world.processes[self.key].failures.insert(verb, (failure, errno)));
    }

    /// The QPs that are ready to send, in an order that repeats with the seed.
    pub fn queue_pairs(&self) -> Vec<QueuePair> {
        let keys: Vec<QpKey> = self.owner.with(|world| {
            let qps = world.qps.iter().filter(|(_, qp)| qp.process == self.key);
            qps.filter(|(_, qp)| qp.state == IBV_QPS_RTS).map(|(key, _)| key).collect()
        });
        let qps = keys.iter().map(|&key| QueuePair { owner: self.owner.clone(), key }).collect();
        inside(|| drop(keys));
        qps
    }

    /// The live objects of this process.
    pub fn audit(&self) -> Audit {
        self.owner.with(|world| world.audit(|process| process == self.key))
    }
}

/// A QP of a [`Process`].
#[derive(Clone)]
pub struct QueuePair {
    owner: Arc<Owner>,
    key: QpKey,
}

impl QueuePair {
    /// Forces the QP into the error state, with a `QP_FATAL` event, unless it is there or gone.
    pub fn fail(&self) {
        self.owner.with(|world| world.fail_fatally(self.key));
    }
}
