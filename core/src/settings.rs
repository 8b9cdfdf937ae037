//! What a node can be told.

use std::{cmp::Reverse, collections::BTreeSet, net::SocketAddr, time::Duration};

use crate::{Class, Error, ErrorKind, Keyring, session::TICK};

/// The settings of a node. `verbline::Builder` documents each.
#[derive(Clone, Debug)]
#[expect(missing_docs)]
pub struct Settings {
    pub engines: Engines,
    pub idle: Idle,
    pub keys: Keyring,
    pub require_encryption: bool,
    pub tcp_fallback: bool,
    pub advertise: Vec<SocketAddr>,
    pub classes: Vec<Class>,
    pub call_timeout: Duration,
    pub connect_timeout: Duration,
    pub peer_timeout: Duration,
    pub max_message_size: usize,
    pub max_concurrent_calls: usize,
    pub max_running_calls: usize,
    pub max_half_open: usize,
}

/// How many engines a node has, and what drives them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Engines {
    /// This many tasks on the tokio runtime that starts the node.
    Tokio(usize),
    /// One thread pinned to each of these cores.
    Pinned(Vec<usize>),
}

/// What an engine does when it has no work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Idle {
    /// Polls for this long, then sleeps until a peer or a caller wakes it.
    SpinThenSleep(Duration),
    /// Polls for ever, and so takes a whole core.
    BusyPoll,
}

impl Default for Idle {
    /// Long enough to span a round trip on any fabric, and several wake-ups of a sleeping peer.
    fn default() -> Self {
        Self::SpinThenSleep(Duration::from_micros(250))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            engines: Engines::Tokio(1),
            idle: Idle::default(),
            keys: Keyring::default(),
            require_encryption: false,
            tcp_fallback: true,
            advertise: Vec::new(),
            classes: Vec::new(),
            call_timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(5),
            peer_timeout: Duration::from_secs(3),
            max_message_size: 256 << 20,
            max_concurrent_calls: 16_384,
            max_running_calls: 65_536,
            max_half_open: 128,
        }
    }
}

/// A year: for ever in effect, and safe to add to any instant.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// Lengths travel as 32 bits.
const LARGEST_MESSAGE: usize = 3 << 30;
/// Each class has lanes of its own on every engine.
const MOST_CLASSES: usize = 16;

impl Engines {
    pub(crate) fn count(&self) -> usize {
        match self {
            Self::Tokio(tasks) => *tasks,
            Self::Pinned(cores) => cores.len(),
        }
    }
}

impl Settings {
    pub(crate) fn class(&self, name: &str) -> Option<usize> {
        self.classes.iter().position(|class| &*class.name == name)
    }

    pub(crate) fn checked(mut self) -> Result<Self, Error> {
        if self.class(Class::DEFAULT).is_none() {
            self.classes.push(Class::new(Class::DEFAULT));
        }
        self.classes.sort_by_key(|class| Reverse(class.priority));
        let tags: BTreeSet<_> = self.classes.iter().map(Class::tag).collect();
        let is_name = |class: &Class| (1..=64).contains(&class.name.len());
        let rules = [
            (self.classes.len() <= MOST_CLASSES, "a node has at most 16 traffic classes"),
            (self.classes.iter().all(is_name), "the name of a class has from 1 to 64 bytes"),
            (
                tags.len() == self.classes.len(),
                "two classes have one name, or its hash; rename one",
            ),
            (
                !self.require_encryption || !self.keys.is_empty(),
                "require_encryption needs a key; make one with `verbline keygen`",
            ),
            (self.engines.count() < 1 << 16, "a node has at most 65,535 engines"),
            (
                (1..=1 << 32).contains(&self.max_running_calls),
                "max_running_calls must be from 1 to 4,294,967,296",
            ),
            (self.engines.count() > 0, "a node needs at least one engine or core"),
            (self.peer_timeout >= 10 * TICK, "peer_timeout must be at least 1 s"),
            (!self.connect_timeout.is_zero(), "connect_timeout must be more than zero"),
            (self.max_message_size <= LARGEST_MESSAGE, "max_message_size must be at most 3 GiB"),
            (
                (1..=1 << 24).contains(&self.max_concurrent_calls),
                "max_concurrent_calls must be from 1 to 16,777,216",
            ),
            (self.max_half_open > 0, "max_half_open must be at least 1"),
        ];
        if let Some((_, rule)) = rules.into_iter().find(|(holds, _)| !holds) {
            return Err(Error::new(ErrorKind::Config, rule));
        }
        for timeout in [&mut self.call_timeout, &mut self.connect_timeout, &mut self.peer_timeout] {
            *timeout = LONGEST_TIMEOUT.min(*timeout);
        }
        Ok(self)
    }
}
