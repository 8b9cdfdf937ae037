//! Runs the threads of all nodes on one, in a seeded order.
//!
//! A thread that sleeps runs again only when its waker is woken, its descriptor is really readable
//! or its time has come. Nothing here makes up for a wake-up that a node forgot.

use std::{
    future::poll_fn,
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::event::{Timespec, epoll};
use verbline_core::{Control, Driver, Mailbox, Runtime};
use verbline_ib_model::Fabric;

use crate::{
    clock::{Clock, Time, micros},
    pauses::{Pauses, Thread},
    scenario::Scenario,
};

/// A thread that has work left after this many steps in a row is slowed down, so that time passes
/// while it spins, as it does on the descriptors of a removed device.
const FREE_STEPS: u32 = 8;
/// The most that this delays one step.
pub(crate) const LONGEST_STEP: Duration = micros(2000);
/// About a second of spinning.
const MOST_STEPS_WITHOUT_REST: u32 = 500;

pub(crate) struct Scheduler {
    clock: Arc<Clock>,
    rng: Rng,
    step_time: Duration,
    pauses: Vec<Pauses>,
    epoll: Arc<OwnedFd>,
    /// Sorted by id.
    actors: Vec<Actor>,
    spawned: usize,
    runnable: Vec<usize>,
    pub(crate) steps: Vec<(Time, usize)>,
}

struct Actor {
    id: usize,
    node: usize,
    thread: Thread,
    body: Body,
    alarm: Arc<Alarm>,
    steps_without_rest: u32,
    not_before: Time,
}

enum Body {
    Control(Box<Control>),
    Future(Pin<Box<dyn Future<Output = ()>>>),
}

/// The reasons for an actor to run.
#[derive(Debug, Default)]
struct Alarm {
    woken: AtomicBool,
    readable: AtomicBool,
    until: Mutex<Option<Time>>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Relaxed);
    }
}

impl Scheduler {
    pub(crate) fn new(scenario: &Scenario, clock: Arc<Clock>, rng: Rng) -> Self {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).expect("a descriptor"));
        let (step_time, pauses) = (scenario.step_time, scenario.pauses.clone());
        let (actors, spawned, runnable, steps) = Default::default();
        Self { clock, rng, step_time, pauses, epoll, actors, spawned, runnable, steps }
    }

    pub(crate) fn spawn_control(&mut self, node: usize, control: Control) {
        watch(&self.epoll, control.fd(), self.spawned);
        self.add(node, Thread::Control, Body::Control(Box::new(control)), Arc::default());
    }

    pub(crate) fn spawn_driver(&mut self, node: usize, engine: usize, driver: Driver) {
        let alarm = Arc::<Alarm>::default();
        let unwatched = Some((self.epoll.clone(), self.spawned));
        let runtime = Simulated { clock: self.clock.clone(), alarm: alarm.clone(), unwatched };
        self.add(node, Thread::Driver(engine), Body::Future(Box::pin(driver.run(runtime))), alarm);
    }

    pub(crate) fn spawn_user(&mut self, node: usize, task: impl Future<Output = ()> + 'static) {
        self.add(node, Thread::User, Body::Future(Box::pin(task)), Arc::default());
    }

    fn add(&mut self, node: usize, thread: Thread, body: Body, alarm: Arc<Alarm>) {
        alarm.woken.store(true, Relaxed);
        let (id, steps_without_rest, not_before) = (self.spawned, 0, Time::ZERO);
        self.actors.push(Actor { id, node, thread, body, alarm, steps_without_rest, not_before });
        self.spawned += 1;
    }

    /// Drops the threads of `node` as they are.
    pub(crate) fn remove(&mut self, node: usize) {
        self.actors.retain(|actor| actor.node != node);
    }

    pub(crate) fn has_users(&self) -> bool {
        self.actors.iter().any(|actor| actor.thread == Thread::User)
    }

    /// Runs one thread that has work. If none has, moves time on, but not beyond `limit`.
    pub(crate) fn step(&mut self, fabric: &Fabric, limit: Time) {
        let now = self.clock.now();
        let mut next = self.find_runnable(now).min(limit);
        if let Some(&place) = self.rng.choice(&self.runnable) {
            self.steps.push((now, self.actors[place].id));
            // Work that arrives while a step takes its time would pass for spinning.
            let is_suspect = self.actors[place].steps_without_rest >= FREE_STEPS / 2;
            let takes = if is_suspect { Duration::ZERO } else { self.step_time };
            if self.actors[place].run(&self.clock).is_ready() {
                self.actors.remove(place);
            }
            next = limit.min(now + takes.mul_f32(self.rng.f32()));
        } else {
            let packet = fabric.next_event().map(|due| self.clock.time(due));
            next = packet.into_iter().chain(self.clock.next_timer()).fold(next, Time::min);
        }
        fabric.advance_to(self.clock.instant(next));
        self.clock.advance_to(next);
    }

    /// Lists the actors that can run now, and returns when the next of the others can.
    fn find_runnable(&mut self, now: Time) -> Time {
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); 32];
        let (readable, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
            .expect("a wait that does not block");
        let mut next = Time::MAX;
        self.runnable.clear();
        for (place, actor) in self.actors.iter_mut().enumerate() {
            let is_readable = readable.iter().any(|event| event.data.u64() == actor.id as u64);
            actor.alarm.readable.store(is_readable, Relaxed);
            let due = actor.due(now);
            if due != Some(now) {
                actor.steps_without_rest = 0;
            }
            let Some(due) = due.map(|due| due.max(actor.not_before)) else { continue };
            match self.pauses[actor.node].after_running(actor.thread, due, Duration::ZERO) {
                due if due == now => self.runnable.push(place),
                due => next = next.min(due),
            }
        }
        next
    }
}

impl Actor {
    fn due(&self, now: Time) -> Option<Time> {
        let Alarm { woken, readable, until } = &*self.alarm;
        let has_commands = matches!(&self.body, Body::Control(control) if control.has_commands());
        if has_commands || woken.load(Relaxed) || readable.load(Relaxed) {
            return Some(now);
        }
        until.lock().unwrap().map(|until| until.max(now))
    }

    fn run(&mut self, clock: &Clock) -> Poll<()> {
        self.steps_without_rest += 1;
        let Self { node, thread, steps_without_rest: steps, .. } = *self;
        let (now, alarm) = (clock.now(), &self.alarm);
        assert!(
            steps < MOST_STEPS_WITHOUT_REST,
            "at {now:?}, {thread:?} of node {node} never sleeps: {alarm:?}"
        );
        if let Some(excess) = steps.checked_sub(FREE_STEPS) {
            self.not_before = now + LONGEST_STEP.min(micros(1 << excess.min(16)));
        }
        self.alarm.woken.store(false, Relaxed);
        match &mut self.body {
            Body::Control(control) => {
                let Some(next) = control.step(clock.read()) else { return Poll::Ready(()) };
                *self.alarm.until.lock().unwrap() = Some(clock.time(next));
                Poll::Pending
            }
            Body::Future(future) => {
                future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.alarm.clone())))
            }
        }
    }
}

/// What a driver runs on.
struct Simulated {
    clock: Arc<Clock>,
    alarm: Arc<Alarm>,
    /// The scheduler's epoll and the actor's id, until the first sleep names the descriptor.
    unwatched: Option<(Arc<OwnedFd>, usize)>,
}

impl Runtime for Simulated {
    const SHARED: bool = false;

    async fn pause(&mut self) {
        self.alarm.woken.store(true, Relaxed);
        futures::pending!();
    }

    async fn sleep(&mut self, mailbox: &Mailbox, fd: BorrowedFd<'_>, until: Instant) -> bool {
        if let Some((epoll, id)) = self.unwatched.take() {
            watch(&epoll, fd, id);
        }
        *self.alarm.until.lock().unwrap() = Some(self.clock.time(until));
        if poll_fn(|cx| Poll::Ready(mailbox.poll_raised(cx).is_ready())).await {
            self.alarm.woken.store(true, Relaxed);
        }
        // The scheduler polls again only for one of the three reasons.
        futures::pending!();
        self.alarm.readable.load(Relaxed)
    }
}

fn watch(epoll: &OwnedFd, fd: BorrowedFd<'_>, id: usize) {
    epoll::add(epoll, fd, epoll::EventData::new_u64(id as u64), epoll::EventFlags::IN)
        .expect("room for a descriptor");
}
