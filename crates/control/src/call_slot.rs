//! Where a rank notes the call that it is in. The memory is its agent's, so the note outlives a crash, and rmpi needs no
//! signal handler to name the call. The agent can also read it while the rank waits for a disk, and so answers no query.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

use crate::message::{SlotAddress, Waiting};
use crate::system;
use crate::termination::Tally;

/// Each text follows a byte with its length, which is zero if there is none. Each rank has its own cache lines.
#[repr(C, align(512))]
struct Note {
    call: [AtomicU64; CALL_BYTES / 8],
    /// The call that waits for a disk, and the path.
    disk_call: [AtomicU64; CALL_BYTES / 8],
    disk_path: [AtomicU64; PATH_BYTES / 8],
}

const CALL_BYTES: usize = 40;
const PATH_BYTES: usize = 256;

/// Stores as much of the end of `text` as fits. For a constant this is a few stores.
#[inline(always)]
fn store<const BYTES: usize>(words: &[AtomicU64], text: &[u8]) {
    let length = text.len().min(BYTES - 1);
    let mut bytes = [0; BYTES];
    bytes[0] = length as u8;
    bytes[1..=length].copy_from_slice(&text[text.len() - length..]);
    for (word, part) in words[..=length / 8].iter().zip(bytes.as_chunks().0) {
        // Relaxed: it pairs with nothing. The agent reads a copy of the file, and at worst shows a torn text.
        word.store(u64::from_ne_bytes(*part), Ordering::Relaxed);
    }
}

/// The agent's file of all its ranks' notes.
pub struct CallSlots(File);

impl CallSlots {
    /// Empty notes for this many ranks.
    pub fn new(ranks: usize) -> io::Result<Self> {
        let file = File::from(memfd_create("rmpi-calls", MFdFlags::MFD_CLOEXEC)?);
        file.set_len((ranks * size_of::<Note>()) as u64)?;
        Ok(Self(file))
    }

    /// What to tell a rank.
    pub fn address(&self, local_rank: usize) -> io::Result<SlotAddress> {
        let metadata = self.0.metadata()?;
        Ok(SlotAddress {
            path: format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()),
            identity: (metadata.dev(), metadata.ino()),
            index: local_rank,
        })
    }

    /// The call that a rank was in when it died.
    pub fn call(&self, local_rank: usize) -> Option<String> {
        // The crashing program may have written over it.
        self.text::<CALL_BYTES>(local_rank, offset_of!(Note, call))
            .filter(|name| name.chars().all(|it| it.is_ascii_graphic() || it == ' '))
    }

    /// What a rank waits for, if that is a disk.
    pub fn disk_wait(&self, local_rank: usize) -> Option<Waiting> {
        let path = self.text::<PATH_BYTES>(local_rank, offset_of!(Note, disk_path))?;
        Some(Waiting {
            tally: Tally {
                blocked: 1,
                ..Tally::default()
            },
            call: self.text::<CALL_BYTES>(local_rank, offset_of!(Note, disk_call))?,
            detail: format!(", waiting for the disk: {path}"),
            is_computing: true,
            ..Waiting::default()
        })
    }

    fn text<const BYTES: usize>(&self, local_rank: usize, field: usize) -> Option<String> {
        let mut bytes = [0; BYTES];
        let offset = local_rank * size_of::<Note>() + field;
        self.0.read_exact_at(&mut bytes, offset as u64).ok()?;
        let text = bytes[1..].get(..bytes[0].into())?;
        (!text.is_empty()).then(|| String::from_utf8_lossy(text).into())
    }
}

/// A rank's own note.
#[derive(Clone, Copy)]
pub struct CallSlot(&'static Note);

impl CallSlot {
    /// A note that nobody reads, so that a call need not test whether it has one.
    pub fn unread(rank: usize) -> Self {
        // Several, so that ranks which are threads of one process seldom share a cache line.
        static NOTES: [Note; 64] = [const {
            Note {
                call: [const { AtomicU64::new(0) }; _],
                disk_call: [const { AtomicU64::new(0) }; _],
                disk_path: [const { AtomicU64::new(0) }; _],
            }
        }; _];
        Self(&NOTES[rank % NOTES.len()])
    }

    /// Maps the note for good. A container may not reach it, and then a crash is reported without its call.
    pub(crate) fn open(address: &SlotAddress) -> Self {
        let map = || {
            let metadata = std::fs::metadata(&address.path).ok()?;
            let offset = address.index.checked_mul(size_of::<Note>())?;
            if (metadata.dev(), metadata.ino()) != address.identity
                || offset as u64 >= metadata.len()
            {
                return None;
            }
            let file = File::options()
                .read(true)
                .write(true)
                .open(&address.path)
                .ok()?;
            let page_bytes = NonZeroUsize::new(system::page_bytes())?;
            let within = offset % page_bytes;
            let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            // SAFETY: the kernel picks the address, and the page is never unmapped. A note is aligned to its size, so it
            // lies within the page, and any bytes are valid for it.
            unsafe {
                let page = mmap(
                    None,
                    page_bytes,
                    access,
                    MapFlags::MAP_SHARED,
                    file,
                    (offset - within) as _,
                )
                .ok()?;
                Some(page.byte_add(within).cast::<Note>().as_ref())
            }
        };
        map().map_or(Self::unread(0), Self)
    }

    /// Notes that a call has begun.
    #[inline(always)]
    pub fn enter(self, name: &str) {
        store::<CALL_BYTES>(&self.0.call, name.as_bytes());
    }

    /// Notes that `call` waits for the disk that has `path`. An empty path ends that.
    pub fn wait_for_disk(self, call: &str, path: &str) {
        store::<CALL_BYTES>(&self.0.disk_call, call.as_bytes());
        store::<PATH_BYTES>(&self.0.disk_path, path.as_bytes());
    }

    /// Like [`Self::leave`], but gives what [`Self::restore`] needs to undo that. It is zero if there was no note.
    #[inline]
    pub fn take(self) -> u64 {
        // Relaxed: as in `store`.
        let word = self.0.call[0].load(Ordering::Relaxed);
        self.leave();
        word
    }

    /// See [`Self::take`].
    #[inline]
    pub fn restore(self, word: u64) {
        // Relaxed: as in `store`.
        self.0.call[0].store(word, Ordering::Relaxed);
    }

    /// Notes that the call has returned.
    #[inline(always)]
    pub fn leave(self) {
        // Relaxed: as in `store`.
        self.0.call[0].store(0, Ordering::Relaxed);
    }
}
