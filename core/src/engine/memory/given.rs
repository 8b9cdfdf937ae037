//! The grants that a peer has made to this end, and the files behind them.

use std::{collections::BTreeSet, mem, sync::Arc};

use rustc_hash::FxHashMap;

use crate::{
    Error, ErrorKind,
    engine::{PeerKey, State, peers::Hub},
    memory::{
        ledger,
        mapped::Mapped,
        protocol::{Access, GrantId, LEDGER, MOST_FILES, MOST_GRANTS, Note},
        revoked,
        store::Held,
    },
    transport::{Adapter, Pages, Reach, Rights},
    wire::Violation,
};

#[derive(Default)]
pub(super) struct Given {
    pub(super) grants: FxHashMap<GrantId, Remote>,
    /// `None` for one that could not be mapped, whose grants go through messages.
    files: FxHashMap<u64, Option<Held<Pages>>>,
    /// The grants whose files have not been looked for, with those files.
    unmapped: Vec<(GrantId, u64)>,
    forgotten: BTreeSet<u64>,
}

pub(super) struct Remote {
    pub(super) len: u64,
    pub(super) rights: Rights,
    pub(super) access: Access,
    pub(super) mapped: Option<Arc<Mapped>>,
}

/// How an operation will reach a grant.
pub(crate) enum Way {
    Mapped(Arc<Mapped>),
    Adapter(Arc<dyn Adapter>),
    Messages,
}

impl Given {
    pub(super) fn is_empty(&self) -> bool {
        self.grants.is_empty() && self.files.is_empty() && self.unmapped.is_empty()
    }

    pub(super) fn forget_file(&mut self, file: u64) {
        self.files.remove(&file);
        // If it was never looked for, it still has to be taken from the link.
        if self.unmapped.iter().any(|(_, name)| *name == file) {
            self.forgotten.insert(file);
        }
    }
}

impl Hub {
    pub(super) fn handle_granted(
        &mut self,
        index: u32,
        id: GrantId,
        len: u64,
        rights: Rights,
        access: Access,
    ) -> Result<(), Violation> {
        self.memory.engaged = 1;
        let memory = self.memory_of(index);
        memory.given.grants.insert(id, Remote { len, rights, access, mapped: None });
        if let Access::Mapped { file, .. } = access {
            memory.given.unmapped.push((id, file));
        }
        memory.fresh.extend(memory.stalled.drain(..));
        let is_within = memory.given.grants.len() <= MOST_GRANTS;
        is_within.then_some(()).ok_or("it made more grants than a session may have")
    }

    pub(super) fn handle_revoked(&mut self, index: u32, id: GrantId) {
        let memory = self.memory_of(index);
        memory.given.grants.remove(&id);
        memory.fresh.extend(memory.stalled.drain(..));
    }
}

impl State {
    /// Checks that a grant stands and has `right`, and returns its length and the way to it.
    pub(crate) fn find_way(
        &mut self,
        key: PeerKey,
        id: GrantId,
        right: Rights,
    ) -> Result<(u64, Way), Error> {
        self.hub.check_session(key)?;
        self.map_files(key.index);
        let peer = &mut self.hub.peers[key.index as usize];
        let memory = peer.extras.as_ref().and_then(|extras| extras.memory.as_ref());
        let remote = memory.and_then(|memory| memory.given.grants.get(&id)).ok_or_else(revoked)?;
        if !remote.rights.allow(right) {
            let message = format!("the grant allows {}, and not {right}", remote.rights);
            return Err(Error::new(ErrorKind::NotPermitted, message));
        }
        let way = match (&remote.mapped, remote.access, peer.adapter()) {
            (Some(mapped), ..) => Way::Mapped(mapped.clone()),
            (None, Access::Window { atomics, .. }, Some(adapter))
                if atomics || right != Rights::ATOMIC =>
            {
                Way::Adapter(adapter.clone())
            }
            _ => Way::Messages,
        };
        Ok((remote.len, way))
    }

    /// Tells the owner that the last write of a revoked grant has ended.
    pub(crate) fn leave_grant(&mut self, key: PeerKey, id: GrantId) {
        if self.hub.check_session(key).is_ok() {
            self.tell(key.index, Note::Left(id));
        }
    }

    /// Maps the files of the grants that have arrived.
    pub(super) fn map_files(&mut self, index: u32) {
        let peer = &mut self.hub.peers[index as usize];
        let link = peer.session.channel.link().filter(|_| matches!(peer.reach, Reach::Mapping));
        let Some(Given { grants, files, unmapped, forgotten }) =
            peer.memory().map(|it| &mut it.given)
        else {
            return;
        };
        if unmapped.is_empty() {
            return;
        }
        let memory = &self.hub.memory;
        let mut file = |name: u64| {
            let link = link.filter(|_| files.len() < MOST_FILES || files.contains_key(&name))?;
            let mut take = || self.lanes[link.lane].take_file(link.id, name).and_then(Pages::open);
            let held = files
                .entry(name)
                .or_insert_with(|| take().map(|pages| memory.hold(Arc::new(pages))));
            held.as_ref().map(|pages| memory.hold(Arc::clone(pages)))
        };
        for (id, name) in unmapped.drain(..) {
            // Also for a grant that is revoked already, since its file is sent only once.
            let (ledger, pages) = (file(LEDGER), file(name));
            let Some(remote) = grants.get_mut(&id) else { continue };
            let Access::Mapped { offset, .. } = remote.access else { continue };
            remote.mapped = ledger.zip(pages).and_then(|(ledger, pages)| {
                let end =
                    offset.checked_add(remote.len).filter(|&end| end <= pages.size() as u64)?;
                let range = offset as usize..end as usize;
                (ledger.size() >= ledger::SIZE)
                    .then(|| Arc::new(Mapped { pages, range, ledger, id }))
            });
        }
        mem::take(forgotten).into_iter().for_each(|name| _ = files.remove(&name));
    }
}
