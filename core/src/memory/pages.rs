//! Memory that an adapter or another process may reach, and so is handled by address.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    io::Errno,
    mm::{self, Advice, MapFlags, ProtFlags},
};

use crate::Error;

/// With these, no process can cut the memory short and make another's access raise SIGBUS.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// Zeroed or adopted memory that stays in place until it is dropped.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
    file: Option<OwnedFd>,
}

// SAFETY: the memory belongs to no thread, and safe code gets only its address.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// Page-aligned zeroed memory of at least one byte.
    pub fn allocate(len: usize) -> Result<Self, Error> {
        let failed = |cause: Errno| Error::system("allocate a region", cause);
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("verbline-region", flags).map_err(failed)?;
        fs::ftruncate(&file, len as u64).map_err(failed)?;
        fs::fcntl_add_seals(&file, SEALS).map_err(failed)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0) };
        let start = NonNull::new(start.map_err(failed)?.cast()).expect("mmap never gives 0");
        let pages = Self { start, len, file: Some(file) };
        // SAFETY: the range is ours, and a forked child is refused the use of it.
        unsafe { mm::madvise(start.as_ptr().cast(), len, Advice::LinuxDontFork) }
            .map_err(failed)?;
        Ok(pages)
    }

    /// The first byte. It is aligned to a page unless the memory was adopted from the user.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// The file behind the memory, which another process can map.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and every borrow of it has ended.
        _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
