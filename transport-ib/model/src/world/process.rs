//! A process: its locked memory, its injected failures and its death.

use std::collections::BTreeMap;

use super::{ContextKey, DeviceKey, HostKey, ProcessKey, World};
use crate::breach::{Outcome, fail};

/// The unit in which memory is locked.
pub(crate) const PAGE: usize = 4096;

/// A call that a test can make fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its function")]
pub enum Verb {
    QueryDevice,
    QueryPort,
    AllocPd,
    RegMr,
    AllocMw,
    CreateCompChannel,
    CreateCq,
    ReqNotifyCq,
    CreateSrq,
    CreateQp,
    /// Any transition but that to the error state.
    ModifyQp,
    /// Each request of a chain counts as a call.
    PostSend,
    /// Each request of a chain, to a QP or an SRQ, counts as a call.
    PostRecv,
    GetDevices,
    CreateEventChannel,
    CreateId,
    SetOption,
    BindAddr,
    Listen,
    ResolveAddr,
    ResolveRoute,
    InitQpAttr,
    Connect,
    Accept,
    Establish,
    Reject,
}

pub(crate) enum Failure {
    /// Once, after this many more calls.
    After(u32),
    AtRandom(f64),
}

pub(crate) struct Process {
    pub host: HostKey,
    pub killed: bool,
    /// The context that librdmacm has open on each device that is present.
    pub contexts: BTreeMap<DeviceKey, ContextKey>,
    pub locked_bytes: usize,
    pub locked_limit: usize,
    pub failures: BTreeMap<Verb, (Failure, i32)>,
    /// The start and end of each buffer that is posted to receive.
    pub receiving: BTreeMap<usize, usize>,
}

impl Process {
    pub fn lock_memory(&mut self, bytes: usize) -> Outcome<usize> {
        let bytes = bytes.next_multiple_of(PAGE);
        if self.locked_bytes + bytes > self.locked_limit {
            return fail(libc::ENOMEM);
        }
        self.locked_bytes += bytes;
        Ok(bytes)
    }
}

impl World {
    pub fn spawn(&mut self, host: HostKey) -> ProcessKey {
        self.processes.push(Process {
            host,
            killed: false,
            contexts: BTreeMap::new(),
            locked_bytes: 0,
            locked_limit: usize::MAX,
            failures: BTreeMap::new(),
            receiving: BTreeMap::new(),
        });
        self.processes.len() - 1
    }

    /// Fails if the process is dead or the test has asked for that.
    pub fn attempt(&mut self, process: ProcessKey, verb: Verb) -> Outcome {
        if self.processes[process].killed {
            return fail(libc::EIO);
        }
        self.inject_failure(process, verb)
    }

    pub fn inject_failure(&mut self, process: ProcessKey, verb: Verb) -> Outcome {
        let failures = &mut self.processes[process].failures;
        match failures.get_mut(&verb) {
            Some(&mut (Failure::After(0), errno)) => {
                failures.remove(&verb);
                return fail(errno);
            }
            Some((Failure::After(calls), _)) => *calls -= 1,
            Some(&mut (Failure::AtRandom(rate), errno)) if self.dice.chance(rate) => {
                return fail(errno);
            }
            _ => {}
        }
        Ok(())
    }

    /// The kernel ends the process's connections and takes its objects off the adapter.
    pub fn kill(&mut self, process: ProcessKey) {
        self.processes[process].killed = true;
        self.abandon_ids(|id| id.process == process);
        for context in std::mem::take(&mut self.processes[process].contexts).into_values() {
            self.disassociate(context);
        }
    }
}
