//! More memory that a node's ranks map together after the start. It lies in the node's file, behind the [segment](super::segment).

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use nix::sys::resource::Resource;
use nix::unistd::Pid;
use rmpi_control::system::{page_bytes, soft_limit};

use crate::span::RawSpanMut;

const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Pages that start as zeros. They stay for as long as this does, even if the job ends.
///
/// A page before them counts the ranks that have them, and the last of those gives them back to the system.
pub struct Mapping {
    start: NonNull<c_void>,
    total_bytes: usize,
    /// The process that is counted. A forked child is not, and nobody is for private memory.
    user: Option<Pid>,
}

// SAFETY: it only owns memory, which it hands out as spans.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// What `bytes` take, with the page of the count. More than the node has is refused, as `malloc` would.
pub(super) fn total_bytes(bytes: usize) -> io::Result<NonZeroUsize> {
    let memory = nix::sys::sysinfo::sysinfo()?;
    let is_possible = bytes as u64 <= memory.ram_total() + memory.swap_total();
    let total = is_possible.then(|| bytes.next_multiple_of(page_bytes()) + page_bytes());
    total
        .and_then(NonZeroUsize::new)
        .ok_or(Errno::ENOMEM.into())
}

impl Mapping {
    /// Memory for this rank alone.
    pub fn private(bytes: usize) -> io::Result<Self> {
        let total = total_bytes(bytes)?;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe { mmap_anonymous(None, total, ACCESS, MapFlags::MAP_PRIVATE)? };
        Ok(Self {
            start,
            total_bytes: total.get(),
            user: None,
        })
    }

    /// Maps the part of `file` at `offset`. Every rank that is to do so must have, before any drops it.
    pub(super) fn shared(file: &File, offset: u64, bytes: usize) -> io::Result<Self> {
        let total = total_bytes(bytes)?;
        let end = offset + total.get() as u64;
        // Past this limit the kernel would also send SIGXFSZ.
        if soft_limit(Resource::RLIMIT_FSIZE).is_some_and(|limit| limit < end) {
            return Err(Errno::EFBIG.into());
        }
        // Unlike a truncation, this cannot undo another rank's growing of the file.
        while fallocate(file, FallocateFlags::empty(), end as i64 - 1, 1)
            .map(|()| false)
            .or_else(again)?
        {}
        // SAFETY: as in `private`.
        let start = unsafe {
            mmap(
                None,
                total,
                ACCESS,
                MapFlags::MAP_SHARED,
                file,
                offset as i64,
            )?
        };
        let mapping = Self {
            start,
            total_bytes: total.get(),
            user: Some(Pid::this()),
        };
        // Relaxed: whatever tells the ranks that all have mapped it orders this before any drop.
        mapping.users().fetch_add(1, Ordering::Relaxed);
        Ok(mapping)
    }

    fn users(&self) -> &AtomicU64 {
        // SAFETY: the first page is aligned, and used for nothing else.
        unsafe { self.start.cast().as_ref() }
    }

    /// All its bytes. They start on a page.
    ///
    /// # Safety
    /// The span may not outlive the mapping. Other ranks may be using the same bytes.
    pub unsafe fn bytes(&self) -> RawSpanMut {
        // SAFETY: the caller's.
        unsafe { RawSpanMut::new(self.start.as_ptr().cast(), self.total_bytes) }
            .part(page_bytes()..self.total_bytes)
    }
}

/// Whether a call that has failed with `error` was only interrupted.
fn again(error: Errno) -> nix::Result<bool> {
    if error == Errno::EINTR {
        Ok(true)
    } else {
        Err(error)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // AcqRel: pairs with the same of the other ranks, whose uses of the pages are then over.
        let is_last =
            self.user == Some(Pid::this()) && self.users().fetch_sub(1, Ordering::AcqRel) == 1;
        // SAFETY: this is the whole mapping, and `bytes` forbids any later use. No part of the file is handed out twice.
        unsafe {
            if is_last {
                let _ = madvise(self.start, self.total_bytes, MmapAdvise::MADV_REMOVE);
            }
            let _ = munmap(self.start, self.total_bytes);
        }
    }
}
