//! Outgoing connections, until they are answered.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use rustix::io::Errno;
use verbline_core::transport::{Fault, FaultKind, Host, Ticket};

use crate::{
    failed,
    lane::NewLink,
    link,
    preamble::{self, Answer, Failure, Preamble, VERSION},
    socket::{Ended, Interest, Socket, Watcher},
};

pub(crate) struct Dials {
    pending: BTreeMap<u64, (Dial, Ticket)>,
    sources: Vec<IpAddr>,
    watcher: Watcher,
}

struct Dial {
    socket: Socket,
    source: Option<IpAddr>,
    /// Until the hello has gone.
    hint: Option<u32>,
    answer: Preamble,
}

impl Dials {
    pub(crate) fn new(watcher: Watcher, sources: Vec<IpAddr>) -> Self {
        Self { pending: BTreeMap::new(), sources, watcher }
    }

    pub(crate) fn start(
        &mut self,
        target: SocketAddr,
        hint: u32,
        ticket: Ticket,
        host: &mut dyn Host,
    ) {
        let source = source_for(target.ip(), &self.sources);
        let socket = Socket::connect(target, source.map(|ip| (ip, 0).into()), ticket.tos());
        let dial = socket.map_err(|cause| failed(&connecting(source))(cause)).and_then(|socket| {
            let mut dial = Dial { socket, source, hint: Some(hint), answer: Preamble::default() };
            dial.say_hello(&self.watcher).map(|()| dial)
        });
        match dial {
            Ok(dial) => _ = self.pending.insert(dial.socket.key(), (dial, ticket)),
            Err(fault) => host.failed(ticket, fault),
        }
    }

    /// Moves the dial with this key on, if there is one.
    pub(crate) fn advance(&mut self, key: u64, host: &mut dyn Host) -> Option<NewLink> {
        let (dial, _) = self.pending.get_mut(&key)?;
        let outcome = match dial.hint {
            Some(_) => Err(dial.say_hello(&self.watcher).err()?),
            None => dial.hear_answer()?,
        };
        let (Dial { mut socket, .. }, ticket) = self.pending.remove(&key)?;
        socket.unwatch();
        match outcome.and_then(|()| link::describe(&socket).map_err(failed("connect"))) {
            Ok(info) => Some(NewLink { socket, ticket, info }),
            Err(fault) => {
                host.failed(ticket, fault);
                None
            }
        }
    }

    /// Fails the dials that are late, and returns when the next will be.
    pub(crate) fn expire(&mut self, now: Instant, host: &mut dyn Host) -> Option<Instant> {
        let late = self.pending.extract_if(.., |_, (_, ticket)| ticket.deadline() <= now);
        for (_, (dial, ticket)) in late {
            let message = match dial.hint {
                Some(_) => "its host did not answer in time; check the address and any firewall",
                None => "it did not answer in time; it is stopped, or does not speak verbline",
            };
            host.failed(ticket, Fault::new(FaultKind::Lost, message));
        }
        self.pending.values().map(|(_, ticket)| ticket.deadline()).min()
    }
}

impl Dial {
    fn say_hello(&mut self, watcher: &Watcher) -> Result<(), Fault> {
        if let Some(hint) = self.hint
            && preamble::send_hello(&self.socket, hint).map_err(failed(&connecting(self.source)))?
        {
            self.hint = None;
        }
        let interest = if self.hint.is_some() { Interest::OUT } else { Interest::IN };
        self.socket.watch(watcher, self.socket.key(), interest)
    }

    /// Returns `None` until the answer is whole.
    fn hear_answer(&mut self) -> Option<Result<(), Fault>> {
        let (kind, message) = match self.answer.read_answer(&self.socket).transpose()? {
            Ok(Answer::Welcome) => return Some(Ok(())),
            Ok(Answer::Refused) => {
                (FaultKind::Busy, "the server takes no more connections for now".into())
            }
            // A dial to a free port of this host can be given that very port to dial from.
            Err(Failure::Foreign) if self.socket.local().ok() == self.socket.peer().ok() => {
                return Some(Err(failed("connect")(Errno::CONNREFUSED)));
            }
            Err(Failure::Foreign | Failure::Ended(Ended::Closed)) => (
                FaultKind::Garbage,
                "what listens there does not speak verbline; check the port".into(),
            ),
            Err(Failure::OtherVersion(theirs)) => (
                FaultKind::Garbage,
                format!(
                    "its TCP stream has version {theirs} and ours {VERSION}; upgrade the older end"
                ),
            ),
            // A listener that closes resets the connections that it has not accepted.
            Err(Failure::Ended(Ended::Broken(cause))) => (
                FaultKind::Lost,
                format!("it gave no answer ({cause}); it is stopping, or does not speak verbline"),
            ),
        };
        Some(Err(Fault::new(kind, message)))
    }
}

fn connecting(source: Option<IpAddr>) -> String {
    source.map_or("connect".into(), |source| format!("connect from {source}"))
}

fn source_for(target: IpAddr, sources: &[IpAddr]) -> Option<IpAddr> {
    let distance = |source: IpAddr| match (source, target) {
        _ if source.is_loopback() != target.is_loopback() => None,
        (IpAddr::V4(source), IpAddr::V4(target)) => {
            Some((source.to_bits() ^ target.to_bits()).into())
        }
        (IpAddr::V6(source), IpAddr::V6(target)) => Some(source.to_bits() ^ target.to_bits()),
        _ => None,
    };
    sources.iter().filter_map(|&source| Some((distance(source)?, source))).min().map(|(_, it)| it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_source_that_can_reach_the_target_is_used() {
        let sources = ["10.0.0.1", "10.0.1.1"].map(|ip| ip.parse().unwrap());
        let source = |target: &str| source_for(target.parse().unwrap(), &sources);
        assert_eq!([source("10.0.0.9"), source("10.0.1.9")], sources.map(Some));
        assert_eq!([source("127.0.0.1"), source("fd00::1")], [None, None]);
    }
}
