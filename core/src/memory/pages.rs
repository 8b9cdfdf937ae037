//! Memory that an adapter or another process may reach, and so is handled by address.
#![allow(unsafe_code)]

use std::{
    hint::black_box,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
    sync::atomic::AtomicU64,
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    io::Errno,
    mm::{self, Advice, MapFlags, ProtFlags},
};

use crate::{Error, fork::Birthplace};

/// With these, no process can cut the memory short and make another's access raise SIGBUS.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
const HUGE_PAGE: usize = 2 << 20;

/// Memory that stays in place until it is dropped.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
    backing: Backing,
}

enum Backing {
    /// A forked child lacks the mapping.
    Mapping {
        file: Option<OwnedFd>,
        birthplace: Birthplace,
    },
    Heap(#[expect(dead_code, reason = "reached through `start`")] Vec<u8>),
}

// SAFETY: the memory belongs to no thread, and safe code reaches it only by atomics and `copy`.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// At least `len` zeroed bytes from the start of a page, which another process can map.
    pub fn allocate(len: usize) -> Result<Self, Error> {
        // Mapping fails unless the system has that many huge pages set aside.
        let huge = len.checked_next_multiple_of(HUGE_PAGE).filter(|_| len >= HUGE_PAGE);
        let huge = huge
            .and_then(|len| Self::in_file(len, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB).ok());
        huge.map_or_else(|| Self::allocate_plain(len).map(Self::wishing_for_huge_pages), Ok)
    }

    /// The same in small pages, for memory of which little is touched.
    pub(crate) fn allocate_plain(len: usize) -> Result<Self, Error> {
        Self::in_file(len.max(1), MemfdFlags::empty()).map_err(unallocated(len))
    }

    fn in_file(len: usize, flags: MemfdFlags) -> Result<Self, Errno> {
        let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("verbline-region", flags)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SEALS)?;
        let mut pages = Self::map(len, Some(file.as_fd()))?;
        pages.backing = Backing::Mapping { file: Some(file), birthplace: Birthplace::here() };
        Ok(pages)
    }

    /// The same for this process alone, which takes no descriptor.
    pub(crate) fn private(len: usize) -> Result<Self, Error> {
        Self::map(len, None).map(Self::wishing_for_huge_pages).map_err(unallocated(len))
    }

    /// Maps a peer's file.
    pub(crate) fn open(file: OwnedFd) -> Option<Self> {
        fs::fcntl_get_seals(&file).ok().filter(|seals| seals.contains(SEALS))?;
        Self::map(fs::fstat(&file).ok()?.st_size as usize, Some(file.as_fd())).ok()
    }

    pub(crate) fn adopt(mut bytes: Vec<u8>) -> Self {
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's pointer is never null");
        Self { start, len: bytes.len(), backing: Backing::Heap(bytes) }
    }

    fn map(len: usize, file: Option<BorrowedFd<'_>>) -> Result<Self, Errno> {
        let (anywhere, access) = (ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe {
            match file {
                Some(file) => mm::mmap(anywhere, len, access, MapFlags::SHARED, file, 0),
                None => mm::mmap_anonymous(anywhere, len, access, MapFlags::PRIVATE),
            }
        }?;
        let backing = Backing::Mapping { file: None, birthplace: Birthplace::here() };
        let pages =
            Self { start: NonNull::new(start.cast()).expect("mmap never gives 0"), len, backing };
        // SAFETY: the range is ours, and `at` keeps a forked child from using it.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(pages)
    }

    fn wishing_for_huge_pages(self) -> Self {
        // SAFETY: the range is ours, and keeps its contents. A kernel without them refuses.
        _ = unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxHugepage) };
        self
    }

    /// The first byte. It is aligned to a page unless the memory was adopted from the user.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether it is the user's buffer, whose first and last pages may hold other data too.
    pub fn is_adopted(&self) -> bool {
        matches!(self.backing, Backing::Heap(_))
    }

    /// The file behind the memory, which another process can map.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        let Backing::Mapping { file, .. } = &self.backing else { return None };
        file.as_ref().map(AsFd::as_fd)
    }

    /// Asks for the pages to lie on a NUMA node, and moves those that do not. It is only a wish.
    pub(crate) fn prefer_node(&self, node: u32) {
        const MOVE: libc::c_uint = 1 << 1;
        let (Backing::Mapping { .. }, Some(nodes)) = (&self.backing, 1_u64.checked_shl(node))
        else {
            return;
        };
        let (start, preferred) = (self.start.as_ptr(), libc::MPOL_PREFERRED);
        // SAFETY: the range is ours, and keeps its address and contents. The kernel reads one bit
        // fewer than it is told.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                self.len,
                preferred,
                &raw const nodes,
                65_usize,
                MOVE,
            )
        };
    }

    /// The address of `range`, which must be within bounds.
    #[inline]
    pub(crate) fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        assert!(!self.is_inherited(), "a region belongs to the parent process, and not to a fork");
        self.start.as_ptr().wrapping_add(range.start)
    }

    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        let word = self.at(&(offset..offset + size_of::<u64>())).cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: the word is aligned and mapped for as long as `self` lives, and any bits are
        // valid. No caller has lent it as a slice.
        unsafe { AtomicU64::from_ptr(word) }
    }

    /// Copies out bytes that others may be changing.
    #[inline]
    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: both ranges are valid, and a slice that is borrowed mutably overlaps nothing.
        unsafe { copy(self.at(&(offset..offset + into.len())), into.as_mut_ptr(), into.len()) }
    }

    /// Appends `range` to `to`.
    pub(crate) fn append_to(&self, range: Range<usize>, to: &mut Vec<u8>) {
        to.reserve(range.len());
        // SAFETY: the vector has room for the bytes, which are initialised before they count.
        unsafe {
            copy(self.at(&range), to.as_mut_ptr().add(to.len()), range.len());
            to.set_len(to.len() + range.len());
        }
    }

    /// Copies in bytes that others may be reading or changing.
    #[inline]
    pub(crate) fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: both ranges are valid, and no caller writes a range that is lent as a slice.
        unsafe { copy(from.as_ptr(), self.at(&(offset..offset + from.len())), from.len()) }
    }

    #[inline]
    fn is_inherited(&self) -> bool {
        matches!(self.backing, Backing::Mapping { birthplace, .. } if birthplace.is_elsewhere())
    }
}

/// Copies through a call that the compiler cannot see into. It can then assume nothing of the
/// bytes, and a race gives each of them one of the values that were written, as atomics would.
///
/// # Safety
///
/// Both ranges must be valid, and must not overlap.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let memcpy = black_box(libc::memcpy as unsafe extern "C" fn(_, _, _) -> _);
    #[cfg(target_arch = "x86_64")]
    if len >= BEYOND_ANY_CACHE {
        let head = to.align_offset(64);
        let (lines, tail) = ((len - head) / 64, (len - head) % 64);
        // SAFETY: these are the three parts of the caller's ranges, and the middle one is aligned.
        return unsafe {
            copy(from, to, head);
            stream_lines(from.add(head), to.add(head), lines);
            copy(from.add(len - tail), to.add(len - tail), tail);
        };
    }
    let match_within_a_page = (from.addr() ^ to.addr()).is_multiple_of(4096);
    let step = if match_within_a_page { len.max(1) } else { crate::buffer::COPY_STEP };
    for at in (0..len).step_by(step) {
        // SAFETY: this is a part of the caller's ranges.
        unsafe { memcpy(to.add(at).cast(), from.add(at).cast(), step.min(len - at)) };
    }
}

/// A copy this long bypasses the cache. glibc's own threshold can be above the longest step of a
/// transfer.
#[cfg(target_arch = "x86_64")]
const BEYOND_ANY_CACHE: usize = 32 << 20;

/// Copies cache lines without reading the old contents of their destination.
///
/// # Safety
///
/// As for [`copy`], with at least one line, and with `to` aligned to 64 bytes.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_lines(from: *const u8, to: *mut u8, lines: usize) {
    // SAFETY: it touches only those lines, and the fence orders its stores as plain ones are.
    unsafe {
        std::arch::asm!(
            "2:",
            ".irp at, 0, 16, 32, 48",
            "movdqu {block}, [{from} + \\at]",
            "movntdq [{to} + \\at], {block}",
            ".endr",
            "add {from}, 64",
            "add {to}, 64",
            "dec {lines}",
            "jnz 2b",
            "sfence",
            from = inout(reg) from => _,
            to = inout(reg) to => _,
            lines = inout(reg) lines => _,
            block = out(xmm_reg) _,
            options(nostack),
        );
    }
}

fn unallocated(len: usize) -> impl Fn(Errno) -> Error {
    move |cause| {
        let error = Error::system(&format!("allocate a region of {len} bytes"), cause);
        match cause {
            Errno::MFILE => {
                error.context("each region takes a descriptor, so split a few large ones")
            }
            _ => error,
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if matches!(self.backing, Backing::Mapping { .. }) && !self.is_inherited() {
            // SAFETY: this is the range that was mapped, and every borrow of it has ended.
            _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_bypasses_the_cache_moves_exactly_its_bytes_at_any_alignment() {
        let (pages, len) = (Pages::private(33 << 20).unwrap(), (32 << 20) + 77);
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let mut around = vec![1; len + 2];
        pages.write(5, &bytes);
        pages.read(4, &mut around);
        assert!(around[1..=len] == bytes && [around[0], around[len + 1]] == [0, 0]);
    }
}
