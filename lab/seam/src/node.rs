//! A transport with one lane, and the loop that runs several of them.

use std::{
    mem::MaybeUninit,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use verbline_core::transport::{Fault, LinkId, Target, Transport};

use crate::{Engine, PATIENCE, Record};

/// What engines do while they wait.
#[derive(Clone, Copy)]
pub enum Idle {
    /// They poll, and never arm, maintain or look at their descriptors.
    Spin,
    /// They sleep on their descriptors, so that a lost wake-up fails the test.
    Sleep,
}

/// A transport that listens, and its one lane.
pub struct Node {
    /// Dropped before the transport, as in core.
    pub engine: Engine,
    /// The transport under test.
    pub transport: Box<dyn Transport>,
    /// Where it listens.
    pub target: Target,
    /// How far its clock is ahead of the real one.
    pub ahead: Duration,
}

impl Node {
    /// Listens on `target`.
    pub fn new(mut transport: impl Transport + 'static, target: &Target) -> Self {
        let engine = Engine::new(&mut transport, Instant::now());
        let target = transport.listen(target).unwrap();
        Self { engine, transport: Box::new(transport), target, ahead: Duration::ZERO }
    }

    /// The events of one link.
    pub fn link(&self, link: LinkId) -> &Record {
        &self.engine.log.links[&link]
    }

    /// Polls the transport once, and returns how soon it wants that again.
    pub fn control(&mut self) -> Option<Duration> {
        self.engine.now = Instant::now() + self.ahead;
        let due = self.transport.poll(self.engine.now, &mut self.engine);
        due.map(|due| due.saturating_duration_since(self.engine.now))
    }

    /// Starts a dial.
    pub fn dial(&mut self, target: &Target, hint: u32) {
        self.transport.dial(target, hint, self.engine.ticket(), &mut self.engine);
    }

    /// Dials `server` at `target`. Returns the new link's id here and there.
    pub fn try_connect(
        &mut self,
        server: &mut Self,
        target: &Target,
        hint: u32,
    ) -> Result<(LinkId, LinkId), Fault> {
        [&mut *self, server].iter_mut().for_each(|node| node.engine.log.opened.clear());
        self.dial(target, hint);
        let mut outcome = None;
        run_until(Idle::Sleep, [self, server], |[client, server]| {
            let link = client.engine.log.opened.last().zip(server.engine.log.opened.last());
            let failure = client.engine.failures.pop().map(Err);
            outcome = failure.or(link.map(|(&near, &far)| Ok((near, far))));
            outcome.is_some()
        });
        outcome.unwrap()
    }

    /// Dials `server` where it listens. Returns the new link's id here and there.
    pub fn connect(&mut self, server: &mut Self) -> (LinkId, LinkId) {
        let target = server.target.clone();
        self.try_connect(server, &target, 0).unwrap()
    }

    /// Runs until the link has ended, and returns why.
    #[track_caller]
    pub fn await_closed(&mut self, link: LinkId) -> Fault {
        run_until(Idle::Sleep, [self], |[node]| node.link(link).closed.is_some());
        self.link(link).closed.clone().unwrap()
    }

    /// Runs until a ticket has come back, and returns why.
    #[track_caller]
    pub fn await_failure(&mut self) -> Fault {
        run_until(Idle::Sleep, [self], |[node]| !node.engine.failures.is_empty());
        self.engine.failures.remove(0)
    }
}

/// Runs the nodes until `done`, which may give them work.
#[track_caller]
pub fn run_until<const N: usize>(
    idle: Idle,
    mut nodes: [&mut Node; N],
    mut done: impl FnMut(&mut [&mut Node; N]) -> bool,
) {
    let deadline = Instant::now() + PATIENCE;
    let sleeper = matches!(idle, Idle::Sleep).then(|| sleeper(&nodes));
    loop {
        let mut wait =
            nodes.iter_mut().filter_map(|node| node.control()).fold(PATIENCE, Duration::min);
        for node in &mut nodes {
            if let Idle::Sleep = idle {
                node.engine.maintain();
            }
            node.engine.poll();
        }
        if done(&mut nodes) {
            return;
        }
        if let Some(sleeper) = &sleeper {
            if !nodes.iter_mut().all(|node| node.engine.lane.arm()) {
                wait = Duration::ZERO;
            }
            _ = epoll::wait(
                sleeper,
                &mut [MaybeUninit::uninit(); 64],
                Some(&wait.try_into().unwrap()),
            );
        }
        assert!(Instant::now() < deadline, "timed out");
    }
}

/// Watches the lanes by their edges, as tokio does.
fn sleeper(nodes: &[&mut Node]) -> OwnedFd {
    let (set, data) = (epoll::create(CreateFlags::CLOEXEC).unwrap(), EventData::new_u64(0));
    for node in nodes {
        epoll::add(&set, node.transport.fd(), data, EventFlags::IN).unwrap();
        epoll::add(&set, node.engine.lane.fd(), data, EventFlags::IN | EventFlags::ET).unwrap();
    }
    set
}
