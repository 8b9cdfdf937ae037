//! One process, from its start to its end, with one node in it.

use std::sync::Arc;

use verbline_core::{Node, Parts};
use verbline_ib::{Options, Rdma};
use verbline_ib_model::Process;

use crate::{
    clock::millis,
    observer::{Observer, Sabotage},
    record::Recorder,
    scheduler::Scheduler,
    service::{Performer, ScriptedServer},
    user::{User, address_of},
    workload::Visit,
};

/// The receive buffers of the smallest pool.
const FEWEST_RECEIVES: usize = 18;

pub(crate) struct Member {
    pub(crate) node: Node,
    /// The program's own, and that of its handlers.
    pub(crate) users: [Arc<User>; 2],
    pub(crate) observer: Arc<Observer>,
    pub(crate) process: Process,
    index: usize,
}

impl Member {
    pub(crate) fn start(
        index: usize,
        process: Process,
        scheduler: &mut Scheduler,
        recorder: &Arc<Recorder>,
        seed: u64,
        sabotage: Option<Sabotage>,
    ) -> Self {
        let plan = recorder.record().scenario.nodes[index].clone();
        let options = Options { pool_bytes: Some(plan.pool_bytes), ..Options::default() };
        let rdma = Rdma::with_api(process.api(), options).expect("descriptors");
        let observer = Observer::new(rdma, recorder.clone(), sabotage);
        let clock = recorder.clock.clone();
        let Parts { node, control, drivers } = Parts::new(
            plan.settings,
            vec![observer.transport()],
            Arc::new(move || clock.read()),
            seed,
        )
        .expect("valid settings");
        scheduler.spawn_control(index, control);
        for (engine, driver) in drivers.into_iter().enumerate() {
            scheduler.spawn_driver(index, engine, driver);
        }

        let users = [(); 2].map(|()| User::new(node.clone(), index, recorder.clone()));
        node.serve(ScriptedServer::new(Performer(users[1].clone()))).expect("one service");
        let (listener, clock) = (node.clone(), recorder.clock.clone());
        scheduler.spawn_user(index, async move {
            while listener.listen(address_of(index)).await.is_err() {
                clock.sleep(millis(100)).await;
            }
        });
        Self { node, users, observer, process, index }
    }

    pub(crate) fn visit(&self, visit: &Visit, scheduler: &mut Scheduler) {
        let (node, on_driver) = (self.node.clone(), visit.on_driver);
        let visit = self.users[0].clone().visit(visit.clone());
        scheduler.spawn_user(self.index, async move {
            if on_driver {
                // It fails only with its node, or by a panic that the call itself reports.
                _ = node.spawn(visit).await;
            } else {
                visit.await;
            }
        });
    }

    /// What it still holds for calls, which an idle connection has no need of.
    pub(crate) fn held_for_calls(&self) -> Option<String> {
        let (stats, credits) = (self.node.stats(), self.observer.credits_lent());
        (stats.calls_made + stats.calls_served > 0 || credits > 0)
            .then(|| format!("node {} has lent {credits} credits and holds {stats:?}", self.index))
    }

    /// What it still holds for connections. Its listener and its pools may stay.
    pub(crate) fn held_for_connections(&self) -> Option<String> {
        let (stats, audit) = (self.node.stats(), self.process.audit());
        // The listener's id, and one that keeps the device open.
        let holds = audit.cm_ids > 2
            || stats.clients + stats.links + audit.queue_pairs + audit.posted_sends > 0
            || audit.posted_receives < audit.shared_receive_queues * FEWEST_RECEIVES;
        let held = holds.then(|| format!("node {} holds {stats:?} and {audit:?}", self.index));
        held.or_else(|| self.held_for_calls())
    }

    /// As `kill -9`.
    pub(crate) fn kill(self, scheduler: &mut Scheduler) {
        self.process.kill();
        scheduler.remove(self.index);
        self.observer.expire_links();
    }
}
