//! Registered memory, and the buffers that requests lend to the adapter. All DMA happens here.

use std::{ops::Range, ptr, slice};

use rustix::mm::{MsyncFlags, msync};
use verbline_ib_sys::*;

use super::{window::overlap, wire::Change};
use crate::{
    Rule, Verb,
    breach::{Outcome, fail, require},
    handle::Handle,
    world::*,
};

/// Fills what the user must not read.
pub(crate) const POISON: u8 = 0xdb;
/// The head of a posted receive buffer that is poisoned and watched. More would touch every page.
const WATCHED_HEAD: usize = 256;

pub(crate) struct Region {
    handle: Handle<ibv_mr>,
    pub context: ContextKey,
    pd: PdKey,
    pub bytes: Range<usize>,
    access: ibv_access_flags,
    locked_bytes: usize,
    /// Segments of posted requests that lie in this region.
    loans: usize,
    pub(super) windows: usize,
}

impl MrKey {
    // The two keys differ, so that mixing them up fails.
    fn lkey(self) -> u32 {
        self.0 << 1
    }

    fn rkey(self) -> u32 {
        self.0 << 1 | 1
    }

    fn of(key: u32) -> Self {
        Self(key >> 1)
    }
}

/// Bytes that lie in a live region. Registering them was the user's promise that they are valid.
pub(super) struct Span(Range<usize>);

impl Span {
    fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0.start)
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.0.len());
        Self(self.0.start + offset..self.0.start + offset + len)
    }

    pub fn read_into(&self, out: &mut Vec<u8>) {
        if !self.0.is_empty() {
            // SAFETY: the bytes are registered.
            out.extend_from_slice(unsafe { slice::from_raw_parts(self.pointer(), self.0.len()) });
        }
    }

    pub fn write(&self, data: &[u8]) {
        assert_eq!(data.len(), self.0.len());
        // SAFETY: the bytes are registered with write access, and `data` is the model's own.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), self.pointer(), data.len()) }
    }

    /// Returns the old value of a word. As through one adapter, it is atomic only with its like.
    pub fn change(&self, change: Change) -> u64 {
        let mut bytes = Vec::new();
        self.read_into(&mut bytes);
        let old = u64::from_ne_bytes(bytes.try_into().expect("an atomic has 8 bytes"));
        let new = match change {
            Change::Add(addend) => old.wrapping_add(addend),
            Change::Swap { expected, new } if expected == old => new,
            Change::Swap { .. } => old,
        };
        self.write(&new.to_ne_bytes());
        old
    }
}

/// What the adapter does with a request's buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Source,
    ReadTarget,
    Receive,
}

/// The buffers of one request, which are the adapter's until the request is retired.
pub(super) struct Loan {
    pd: PdKey,
    role: Role,
    segments: Vec<ibv_sge>,
    pub len: usize,
    /// The keys were good at the post, so the regions count this loan.
    counted: bool,
    /// What the first bytes held at the post.
    image: Vec<u8>,
}

impl Loan {
    pub fn touches(&self, bytes: &Range<usize>) -> bool {
        self.segments.iter().any(|segment| overlap(&range_of(segment), bytes))
    }
}

fn range_of(segment: &ibv_sge) -> Range<usize> {
    segment.addr as usize..(segment.addr as usize).saturating_add(segment.length as usize)
}

fn is_mapped(bytes: &Range<usize>) -> bool {
    let start = bytes.start & !(rustix::param::page_size() - 1);
    // SAFETY: an asynchronous msync touches no memory, and fails on a hole.
    unsafe { msync(ptr::without_provenance_mut(start), bytes.end - start, MsyncFlags::ASYNC) }
        .is_ok()
}

impl World {
    pub fn reg_mr(&mut self, pd: PdKey, bytes: Range<usize>, access: u32) -> Outcome<*mut ibv_mr> {
        let context = self.pds[pd].context;
        let process = self.attempt_on(context, Verb::RegMr)?;
        let remote_changes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        let writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
        require(writable || !remote_changes, "remote write access needs local write access")?;
        require(!bytes.is_empty(), "an empty region")?;
        if access & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND) != 0 {
            return Rule::NotModelled.refuse(libc::EOPNOTSUPP, "zero-based or on-demand regions");
        }
        if !is_mapped(&bytes) {
            return fail(libc::EFAULT);
        }
        let locked_bytes = self.processes[process].lock_memory(bytes.len() + bytes.start % PAGE)?;
        self.last_region.0 += 1;
        let key = self.last_region;
        let public = ibv_mr {
            context: self.contexts[context].handle.pointer(),
            pd: self.pds[pd].handle.pointer(),
            addr: ptr::with_exposed_provenance_mut(bytes.start),
            length: bytes.len(),
            handle: 0,
            lkey: key.lkey(),
            rkey: key.rkey(),
        };
        let handle = Handle::new(public, self.origin(process), key);
        let pointer = handle.pointer();
        self.pds[pd].children += 1;
        let region =
            Region { handle, context, pd, bytes, access, locked_bytes, loans: 0, windows: 0 };
        self.regions.insert(key, region);
        Ok(pointer)
    }

    pub fn dereg_mr(&mut self, key: MrKey) -> Outcome {
        if self.regions[&key].windows > 0 {
            return Rule::TeardownOrder
                .refuse(libc::EBUSY, "a region still has windows bound to it");
        }
        let region = self.regions.remove(&key).expect("a live handle has an object");
        let super::Context { process, dead, .. } = self.contexts[region.context];
        if region.loans > 0 && !dead {
            let detail = format!("a region was deregistered with {} buffers posted", region.loans);
            self.breach(process, Rule::BufferFreed, detail);
        }
        if !is_mapped(&region.bytes) {
            self.breach(process, Rule::BufferFreed, "a region was unmapped while registered");
        }
        self.processes[process].locked_bytes -= region.locked_bytes;
        self.pds[region.pd].children -= 1;
        self.bury(region.handle, ());
        Ok(())
    }

    pub(super) fn span(
        &self,
        pd: PdKey,
        key: MrKey,
        bytes: Range<usize>,
        access: u32,
    ) -> Option<Span> {
        let region = self.regions.get(&key)?;
        let within = region.bytes.start <= bytes.start && bytes.end <= region.bytes.end;
        let allowed = region.pd == pd && region.access & access == access;
        (within && allowed && !self.contexts[region.context].dead).then_some(Span(bytes))
    }

    /// The bytes that a peer asks for, if it may have them. An empty range needs no key.
    pub(super) fn remote_span(&self, qp: QpKey, remote: ibv_sge, access: u32) -> Option<Span> {
        let (pd, key, bytes) = (self.qps[qp].pd, MrKey::of(remote.lkey), range_of(&remote));
        if remote.length == 0 {
            return Some(Span(0..0));
        }
        if let Some(window) = self.binding_of(qp, remote.lkey) {
            let within = window.bytes.start <= bytes.start && bytes.end <= window.bytes.end;
            let allowed = within && window.access & access == access;
            return self.span(pd, window.region, bytes, 0).filter(|_| allowed);
        }
        self.span(pd, key, bytes, access).filter(|_| key.rkey() == remote.lkey)
    }

    fn local_span(&self, loan: &Loan, segment: &ibv_sge) -> Option<Span> {
        let key = MrKey::of(segment.lkey);
        let access = if loan.role == Role::Source { 0 } else { IBV_ACCESS_LOCAL_WRITE };
        self.span(loan.pd, key, range_of(segment), access).filter(|_| key.lkey() == segment.lkey)
    }

    /// Visits a part of a loan's bytes. Keys are checked at each access, as the adapter does.
    fn visit(&self, loan: &Loan, part: Range<usize>, mut each: impl FnMut(Span)) -> Option<()> {
        let mut start = 0;
        for segment in &loan.segments {
            let span = self.local_span(loan, segment)?;
            let (from, to) = (part.start.max(start), part.end.min(start + span.0.len()));
            if from < to {
                each(span.part(from - start, to - from));
            }
            start += span.0.len();
        }
        Some(())
    }

    pub(super) fn is_accessible(&self, loan: &Loan) -> bool {
        self.visit(loan, 0..0, drop).is_some()
    }

    pub(super) fn gather(&self, loan: &Loan, part: Range<usize>) -> Option<Vec<u8>> {
        let mut data = Vec::with_capacity(part.len());
        self.visit(loan, part, |span| span.read_into(&mut data)).map(|()| data)
    }

    pub(super) fn scatter(&self, loan: &Loan, offset: usize, mut data: &[u8]) -> Option<()> {
        self.visit(loan, offset..offset + data.len(), |span| {
            let (head, rest) = data.split_at(span.0.len());
            span.write(head);
            data = rest;
        })
    }

    fn owner_of(&self, loan: &Loan) -> ProcessKey {
        self.contexts[self.pds[loan.pd].context].process
    }

    /// Takes over a request's buffers. A bad key fails the request only when it is executed.
    pub(super) fn borrow(&mut self, pd: PdKey, role: Role, segments: &[ibv_sge]) -> Loan {
        let segments: Vec<_> = segments.iter().filter(|it| it.length > 0).copied().collect();
        let len = segments.iter().map(|segment| segment.length as usize).sum();
        let mut loan = Loan { pd, role, segments, len, counted: false, image: Vec::new() };
        let process = self.owner_of(&loan);
        if !self.is_accessible(&loan) {
            if !self.contexts[self.pds[pd].context].dead {
                let detail = "a buffer is not in a region of this PD with that key and access";
                self.breach(process, Rule::LocalKey, detail);
            }
            return loan;
        }
        loan.counted = true;
        for segment in &loan.segments {
            self.regions.entry(MrKey::of(segment.lkey)).and_modify(|region| region.loans += 1);
        }
        if self.config.watch_buffers {
            self.watch(process, &mut loan);
        }
        loan
    }

    fn watch(&mut self, process: ProcessKey, loan: &mut Loan) {
        for bytes in loan.segments.iter().map(range_of) {
            let receiving = &mut self.processes[process].receiving;
            if receiving.range(..bytes.end).next_back().is_some_and(|(_, &end)| end > bytes.start) {
                let detail = "a buffer was posted while it was posted to receive";
                self.breach(process, Rule::BufferReused, detail);
            } else if loan.role == Role::Receive {
                receiving.insert(bytes.start, bytes.end);
            }
        }
        match loan.role {
            Role::Source | Role::ReadTarget => {
                loan.image = self.gather(loan, 0..loan.len).unwrap_or_default()
            }
            Role::Receive => {
                loan.image = vec![POISON; loan.len.min(WATCHED_HEAD)];
                self.scatter(loan, 0, &loan.image);
            }
        }
    }

    /// Whether a read's `data` would land on bytes that were written while it was posted. Another
    /// read of the same data does not count.
    pub(super) fn would_overwrite(&self, loan: &Loan, offset: usize, data: &[u8]) -> bool {
        let part = offset..offset + data.len();
        let Some(image) = loan.image.get(part.clone()) else { return false };
        let now = self.gather(loan, part).filter(|now| now != image).unwrap_or_default();
        now.iter().zip(image).zip(data).any(|((now, old), new)| now != old && now != new)
    }

    /// Checks, as its completion is polled, that a request's buffers were left alone.
    pub(super) fn check_untouched(&mut self, loan: &Loan, wr_id: u64) {
        if loan.role != Role::ReadTarget
            && self.gather(loan, 0..loan.image.len()).is_some_and(|now| now != loan.image)
        {
            let detail = format!("the buffer of request {wr_id:#x} changed while it was posted");
            self.breach(self.owner_of(loan), Rule::BufferReused, detail);
        }
    }

    pub(super) fn give_back(&mut self, loan: Loan) {
        let process = self.owner_of(&loan);
        for segment in loan.segments.iter().filter(|_| loan.counted) {
            self.regions.entry(MrKey::of(segment.lkey)).and_modify(|region| region.loans -= 1);
            if loan.role == Role::Receive {
                self.processes[process].receiving.remove(&range_of(segment).start);
            }
        }
    }
}
