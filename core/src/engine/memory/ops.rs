//! The one-sided operations that an engine has under way.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use crate::{
    Error, ErrorKind,
    engine::{
        Engine, PeerKey, State,
        peers::Hub,
        slot::{Outcome, Stage},
    },
    memory::{
        protocol::{Access, GrantId},
        revoked,
        staging::Staged,
        store::{Held, Store},
        transfer::Direction,
    },
    session::Weight,
    transport::{Atomic, Fault, Span, Work},
};

/// After this many links have failed under an operation, it goes through messages.
const MOST_POSTS: u8 = 3;

pub(crate) enum Job {
    /// The local offsets count from the start of the store.
    Transfer { direction: Direction, spans: Vec<Span> },
    Atomic {
        offset: u64,
        atomic: Atomic,
        /// The adapter that was found able to apply it.
        adapter: Option<u64>,
    },
}

pub(super) struct Op {
    peer: PeerKey,
    pub(super) grant: GrantId,
    pub(super) job: Job,
    pub(super) local: Option<Held<Store>>,
    pub(super) owner: Owner,
    pub(super) place: Place,
    /// The number of times that an adapter has had it, and the epoch of the last.
    posts: (u8, u32),
    /// Whether any of it may have reached the peer.
    pub(super) began: bool,
    value: u64,
    /// While it is emulated: its requests that are unanswered, and one for any still to send.
    pub(super) threads: u32,
}

pub(super) enum Owner {
    /// The future that waits on this slot of the call table.
    Caller(u32),
    /// A large message, whose blob lands here.
    Pull(Staged),
    Nobody,
}

/// Who has yet to let go of an operation, besides its owner.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// Its peer's queues.
    Queued,
    /// The adapter, which may touch the local memory.
    Posted,
    /// The adapter, though the session has ended.
    Orphaned,
    /// Nobody.
    Done,
}

impl Engine {
    /// Ends an operation, and gives its result and whether the adapter may yet touch its memory.
    pub(crate) fn poll_op(
        &self,
        op: u32,
        cx: &mut Context<'_>,
    ) -> Poll<(Result<u64, Error>, bool)> {
        loop {
            let Ok(mut state) = self.lock_here() else {
                return Poll::Ready((Err(Error::forked().with_may_have_run(true)), true));
            };
            let Op { owner: Owner::Caller(call), began, value, .. } =
                state.hub.memory.ops[op as usize]
            else {
                unreachable!("an operation is its future's until that lets go");
            };
            let slot = state.hub.calls.slot(call);
            let _dropped_after_the_lock = slot.forget_waiter();
            if let Some(ending) = slot.ending() {
                let (_, in_use) = state.abandon_op(op);
                drop(state);
                let result = ending.map(|()| value).map_err(|error| error.with_may_have_run(began));
                return Poll::Ready((result, in_use));
            }
            if state.hub.calls.wanted == 1 {
                state.flush();
            }
            if !state.hub.calls.slot(call).is_pending() {
                // The flush may have left work for a driver that is asleep.
                drop(state);
                self.update(|_| ());
            } else if !self.wait(state, call, cx) {
                return Poll::Pending;
            }
        }
    }
}

impl State {
    /// Starts an operation whose bounds and rights are checked, and returns its number.
    pub(crate) fn start_op(
        &mut self,
        key: PeerKey,
        grant: GrantId,
        job: Job,
        local: Option<Arc<Store>>,
        timeout: Duration,
    ) -> Result<u32, Error> {
        self.hub.check_session(key)?;
        self.solitude.count_call(self.hub.calls.wanted == 0);
        self.hub.memory.started += 1;
        self.hub.calls.expect(timeout.into());
        let call =
            self.hub.calls.open(key.index, Stage::Working, Weight::SMALL, timeout.into(), None);
        Ok(self.hub.add_op(key, grant, job, local, Owner::Caller(call)))
    }

    /// Lets go of an operation. Returns its waker, and whether the adapter may yet touch its memory.
    pub(crate) fn abandon_op(&mut self, index: u32) -> (Option<Waker>, bool) {
        let hub = &mut self.hub;
        let op = &mut hub.memory.ops[index as usize];
        let Owner::Caller(call) = mem::replace(&mut op.owner, Owner::Nobody) else {
            unreachable!("an operation is its future's until that lets go");
        };
        let in_use = matches!(op.place, Place::Posted | Place::Orphaned);
        match op.place {
            Place::Done => _ = hub.memory.ops.remove(index as usize),
            Place::Queued => op.local = None,
            Place::Posted | Place::Orphaned => {}
        }
        let waker = hub.calls.slot(call).forget_waiter();
        if hub.calls.slot(call).stage != Stage::Settled {
            hub.calls.settle(call);
        }
        hub.calls.release(call, Vec::new());
        (waker, in_use)
    }

    pub(super) fn start_fresh_ops(&mut self, index: u32) {
        while let Some(op) = self.hub.memory_of(index).fresh.pop_front() {
            self.dispatch(index, op);
        }
    }

    fn dispatch(&mut self, index: u32, number: u32) {
        if !self.hub.is_wanted(number) {
            return self.hub.finish_op(number, Ok(0));
        }
        let (peer, op) =
            (&mut self.hub.peers[index as usize], &mut self.hub.memory.ops[number as usize]);
        let (link, epoch, adapter) =
            (peer.session.channel.link(), peer.epoch, peer.adapter().cloned());
        let memory = peer.memory().expect("it has an operation");
        let Some(remote) = memory.given.grants.get(&op.grant) else {
            return self.hub.finish_op(number, Err(revoked()));
        };
        let Access::Window { key: window, epoch: granted_on, atomics } = remote.access else {
            return memory.emulation.asking.enqueue(number);
        };
        let has_failed_here = op.posts.0 > 0 && op.posts.1 == epoch;
        let Some(link) = link.filter(|_| granted_on == epoch && !has_failed_here) else {
            return memory.stalled.push(number);
        };
        let local = adapter
            .as_deref()
            .zip(op.local.as_ref())
            .and_then(|(it, store)| store.registration(it));
        let work = match (&op.job, local) {
            _ if op.posts.0 >= MOST_POSTS => None,
            (&Job::Atomic { offset, atomic, adapter: able }, _)
                if atomics && adapter.is_some_and(|it| Some(it.id()) == able) =>
            {
                Some(Work::Atomic { window, offset, atomic })
            }
            (Job::Transfer { direction, spans }, Some(local)) if !spans.is_empty() => {
                Some(match direction {
                    Direction::Read => Work::Read { window, local, spans: spans.clone() },
                    Direction::Write { .. } => Work::Write { window, local, spans: spans.clone() },
                })
            }
            _ => None,
        };
        let Some(work) = work else { return memory.emulation.asking.enqueue(number) };
        (op.place, op.began, op.posts) = (Place::Posted, true, (op.posts.0 + 1, epoch));
        self.lanes[link.lane].submit(link.id, number.into(), work);
    }
}

impl Hub {
    pub(super) fn add_op(
        &mut self,
        peer: PeerKey,
        grant: GrantId,
        job: Job,
        local: Option<Arc<Store>>,
        owner: Owner,
    ) -> u32 {
        let local = local.map(|store| self.memory.hold(store));
        let op = Op {
            peer,
            grant,
            job,
            local,
            owner,
            place: Place::Queued,
            posts: (0, 0),
            began: false,
            value: 0,
            threads: 1,
        };
        let number = self.memory.ops.insert(op) as u32;
        let memory = self.memory_of(peer.index);
        memory.ops += 1;
        memory.fresh.push_back(number);
        number
    }

    /// One that has timed out or been dropped must not start, nor touch local memory.
    pub(super) fn is_wanted(&mut self, op: u32) -> bool {
        match self.memory.ops[op as usize].owner {
            Owner::Caller(call) => self.calls.slot(call).is_pending(),
            Owner::Pull(_) => true,
            Owner::Nobody => false,
        }
    }

    /// Gives the result to the owner of an operation, unless that has one.
    pub(super) fn conclude_op(&mut self, number: u32, result: Result<u64, Error>) {
        let op = &mut self.memory.ops[number as usize];
        if let Owner::Caller(call) = op.owner {
            let slot = self.calls.slot(call);
            match result {
                Ok(value) if slot.is_pending() => {
                    op.value = value;
                    slot.conclude(Outcome::Ended, &mut self.inbox);
                }
                Ok(_) => {}
                Err(error) => slot.fail(error, &mut self.inbox),
            }
        } else if let Owner::Pull(landing) = mem::replace(&mut op.owner, Owner::Nobody) {
            let (index, grant) = (op.peer.index, op.grant);
            op.local = None;
            self.handle_pulled(index, grant, result.map(|_| landing));
        }
    }

    /// Ends an operation that its session has finished with.
    pub(super) fn finish_op(&mut self, number: u32, result: Result<u64, Error>) {
        self.conclude_op(number, result);
        let index = self.memory.ops[number as usize].peer.index;
        self.peers[index as usize].memory().expect("it has an operation").ops -= 1;
        self.drop_op(number);
    }

    pub(super) fn handle_op_completed(&mut self, number: u32, outcome: Result<u64, Fault>) {
        let op = &mut self.memory.ops[number as usize];
        if op.place == Place::Orphaned {
            return self.drop_op(number);
        }
        op.place = Place::Queued;
        match (&mut op.job, outcome) {
            (Job::Transfer { direction: Direction::Write { notify: Some(_) }, spans }, Ok(_)) => {
                spans.clear()
            }
            (_, Ok(value)) => return self.finish_op(number, Ok(value)),
            (Job::Atomic { .. }, Err(fault)) => {
                let message =
                    format!("the link failed, and the adapter may have applied it: {fault}");
                return self.finish_op(number, Err(Error::new(ErrorKind::OutcomeUnknown, message)));
            }
            (Job::Transfer { .. }, Err(_)) => {}
        }
        let (peer, only_notifies) =
            (op.peer, matches!(&op.job, Job::Transfer { spans, .. } if spans.is_empty()));
        let memory = self.memory_of(peer.index);
        if only_notifies {
            memory.emulation.asking.enqueue(number)
        } else {
            memory.fresh.push_back(number)
        }
    }

    /// Fails the operations of a session that has ended. An adapter keeps those that it has.
    pub(super) fn orphan_ops(&mut self, peer: PeerKey, why: &Error) {
        let of_peer = self.memory.ops.iter().filter(|(_, op)| op.peer == peer);
        for (number, place) in of_peer.map(|(number, op)| (number, op.place)).collect::<Vec<_>>() {
            if let Owner::Caller(call) = self.memory.ops[number].owner {
                self.calls.slot(call).fail(why.clone(), &mut self.inbox);
            }
            match place {
                Place::Posted => self.memory.ops[number].place = Place::Orphaned,
                Place::Queued => self.drop_op(number as u32),
                Place::Orphaned | Place::Done => {}
            }
        }
    }

    fn drop_op(&mut self, number: u32) {
        match &mut self.memory.ops[number as usize] {
            Op { owner: Owner::Caller(_), place, .. } => *place = Place::Done,
            _ => _ = self.memory.ops.remove(number as usize),
        }
    }
}
