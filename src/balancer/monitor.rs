//! Connects to one server of a balancer, and checks its health for as long as it is a member.

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::select;
use tokio::time::{sleep, timeout};
use verbline_core::{Error, ErrorKind, Health};

use super::roster::{Removed, Roster, Server};
use crate::Node;

/// Between the checks of a server that is well. Calls notice most trouble sooner.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// Also how long a server rests after it was overloaded.
const FIRST_BACK_OFF: Duration = Duration::from_millis(10);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(1);

pub(super) struct Monitor {
    pub(super) node: Node,
    pub(super) class: Arc<str>,
    pub(super) server: Arc<Server>,
    pub(super) roster: Weak<Roster>,
}

impl Monitor {
    pub(super) async fn run(self, removed: Removed) {
        select(removed, pin!(self.watch())).await;
    }

    async fn watch(&self) {
        let mut back_off = FIRST_BACK_OFF;
        loop {
            let trouble = self.check().await.err();
            let is_well = trouble.is_none();
            self.roster.upgrade().inspect(|roster| roster.report(&self.server, trouble));
            if is_well {
                back_off = FIRST_BACK_OFF;
                if timeout(CHECK_INTERVAL, self.server.suspected.notified()).await.is_err() {
                    continue;
                }
            }
            // Less up to half at random, so that clients do not come back in step.
            sleep(back_off.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
            back_off = LONGEST_BACK_OFF.min(2 * back_off);
        }
    }

    async fn check(&self) -> Result<(), Error> {
        let Server { address, connection, .. } = &*self.server;
        let connection = match connection.get() {
            Some(connection) => connection,
            None => {
                let first = self.node.connect_in(&self.class, address).await?;
                connection.get_or_init(|| first)
            }
        };
        match connection.health().await? {
            Health::Serving => Ok(()),
            Health::NotServing => {
                Err(Error::new(ErrorKind::Rejected, format!("{address} says it is not serving")))
            }
        }
    }
}
