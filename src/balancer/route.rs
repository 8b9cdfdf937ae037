//! Takes one call to a server, and on to others while that is safe.

use std::{sync::Arc, time::Instant};

use verbline_core::{Error, ErrorKind, Method, Node, Request, Response, Route};

use super::roster::{Lease, Roster};
use crate::{handler::Answer, timer};

/// A call that did not run is sent again once for each server, and this many times more.
const SPARE_RETRIES: usize = 2;
/// The repeats of an idempotent call that may have run. It could be what kills its servers.
const MOST_REPEATS: usize = 2;
/// The servers that one error describes.
const MOST_NAMED: usize = 8;

#[derive(Clone)]
pub(super) struct Balanced {
    pub(super) node: Node,
    pub(super) name: Arc<str>,
    pub(super) roster: Arc<Roster>,
}

/// What an error says about its server.
#[derive(PartialEq)]
enum Fault {
    /// It is no use to any call just now.
    Unwell,
    /// It runs another version of the service, as during an upgrade.
    LacksMethod,
    /// Another would do no better.
    Blameless,
}

impl Fault {
    fn of(error: &Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            PeerLost | Unreachable | Unavailable | Resources | Refused | Protocol => Self::Unwell,
            Overloaded | ShuttingDown => Self::Unwell,
            UnknownMethod | TypeMismatch => Self::LacksMethod,
            _ => Self::Blameless,
        }
    }
}

impl Route for Balanced {
    fn call(&self, request: Request) -> Answer {
        let balanced = self.clone();
        Box::pin(async move {
            let mut repeats = 0;
            let outcome = balanced.send(request, &mut repeats).await;
            outcome.map_err(|error| match repeats {
                0 => error,
                _ => error.with_may_have_run(true),
            })
        })
    }
}

impl Balanced {
    async fn send(&self, request: Request, repeats: &mut usize) -> Result<Response, Error> {
        let method = request.method;
        let usual = || Instant::now() + self.node.settings().call_timeout;
        let deadline = request.deadline.unwrap_or_else(usual);
        let (mut retries, mut lacking) = (0, Vec::new());
        let mut lease = self.lease(method, deadline).await?;
        loop {
            let server = lease.0.clone();
            let connection = server.connection.get().expect("it has passed a health check");
            let error = match connection.send(request.clone()).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            drop(lease);
            let fault = Fault::of(&error);
            if fault == Fault::Unwell {
                self.roster.report(&server, Some(error.clone()));
                server.suspected.notify_one();
            }
            let may_repeat = method.is_idempotent() && error.kind() == ErrorKind::PeerLost;
            match error.may_have_run() {
                false if retries < self.roster.len() + SPARE_RETRIES => retries += 1,
                true if may_repeat && *repeats < MOST_REPEATS => *repeats += 1,
                _ => return Err(error),
            }
            lease = match fault {
                Fault::Unwell => match self.roster.pick(&lacking) {
                    Some(lease) => lease,
                    None => self.lease(method, deadline).await?,
                },
                Fault::LacksMethod => {
                    lacking.push(server);
                    self.roster.pick(&lacking).ok_or(error)?
                }
                Fault::Blameless => return Err(error),
            };
        }
    }

    /// Waits for a server.
    async fn lease(&self, method: &Method, deadline: Instant) -> Result<Lease, Error> {
        if let Some(lease) = self.roster.pick(&[]) {
            return Ok(lease);
        }
        let available = async {
            loop {
                // Before looking, so that no news is missed.
                let grown = self.roster.grown.notified();
                match self.roster.pick(&[]) {
                    Some(lease) => return lease,
                    None => grown.await,
                }
            }
        };
        let lease = timer::before(&self.node, deadline, available).await;
        let lease = lease.and_then(|lease| lease.ok_or_else(|| self.nobody_available()));
        lease.map_err(|error| error.context(format_args!("{method} to {}", self.name)))
    }

    fn nobody_available(&self) -> Error {
        let statuses = self.roster.statuses();
        let troubles = statuses.iter().filter_map(|status| status.trouble.as_ref());
        let mut causes = Vec::from_iter(troubles.take(MOST_NAMED).map(Error::to_string));
        match statuses.len() {
            0 => causes.push("the set is empty; add a server".into()),
            1..=MOST_NAMED => {}
            count => causes.push(format!("and {} more", count - MOST_NAMED)),
        }
        let causes = causes.join("; ");
        let message = format!("no server was available within the call's timeout: {causes}");
        Error::new(ErrorKind::DeadlineExceeded, message)
    }
}
