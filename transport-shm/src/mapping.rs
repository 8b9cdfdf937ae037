//! Memory that two processes share through a sealed memfd.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, OwnedFd},
    ptr::{self, NonNull},
    sync::atomic::AtomicU32,
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    mm::{self, Advice, MapFlags, ProtFlags},
};
use verbline_core::transport::{Fault, FaultKind};

use crate::failed;

/// With these, no process can cut the memory short and make another's access raise SIGBUS.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// `LEN` bytes, page aligned.
pub(crate) struct Mapping<const LEN: usize>(NonNull<u8>);

// SAFETY: the memory belongs to no thread.
unsafe impl<const LEN: usize> Send for Mapping<LEN> {}

impl<const LEN: usize> Mapping<LEN> {
    /// New zeroed memory, and the descriptor that lets a peer map it.
    pub(crate) fn create() -> Result<(Self, OwnedFd), Fault> {
        let failed = failed("make shared memory");
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = fs::memfd_create("verbline", flags).map_err(&failed)?;
        fs::ftruncate(&fd, LEN as u64).map_err(&failed)?;
        fs::fcntl_add_seals(&fd, SEALS).map_err(&failed)?;
        Ok((Self::open(&fd)?, fd))
    }

    pub(crate) fn open(fd: impl AsFd) -> Result<Self, Fault> {
        let sealed = fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SEALS));
        if !sealed || !fs::fstat(&fd).is_ok_and(|stat| stat.st_size as usize == LEN) {
            return Err(Fault::new(
                FaultKind::Garbage,
                "its memory is not sealed at the right size",
            ));
        }
        let (failed, access) = (failed("map shared memory"), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, fd, 0) };
        let mapping =
            Self(NonNull::new(start.map_err(&failed)?.cast()).expect("mmap never gives 0"));
        // SAFETY: the range is ours. A forked child, which would lack it, never uses a node's lanes.
        unsafe { mm::madvise(mapping.0.as_ptr().cast(), LEN, Advice::LinuxDontFork) }
            .map_err(failed)?;
        Ok(mapping)
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    pub(crate) fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= LEN && offset <= LEN - len);
        self.0.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(size_of::<u32>()));
        // SAFETY: the word is aligned and mapped for as long as `self` lives, and any bits are valid.
        unsafe { AtomicU32::from_ptr(self.range(offset, size_of::<u32>()).cast()) }
    }
}

impl<const LEN: usize> Drop for Mapping<LEN> {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and every borrow of it has ended.
        _ = unsafe { mm::munmap(self.0.as_ptr().cast(), LEN) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_could_shrink_or_is_too_short_is_refused() {
        let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&unsealed, 8192).unwrap();
        let (_, short) = Mapping::<4096>::create().unwrap();
        assert!(fs::ftruncate(&short, 0).is_err());
        for fd in [unsealed, short] {
            assert_eq!(Mapping::<8192>::open(fd).err().unwrap().kind, FaultKind::Garbage);
        }
    }
}
