//! Where a rank notes the call that it is in. The memory is its agent's, so the note outlives a crash, and rmpi needs no
//! signal handler to name the call.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use serde::{Deserialize, Serialize};

use crate::system;

/// A byte with the name's length, which is zero between calls, and then the name. Each rank has its own cache lines.
#[repr(C, align(128))]
struct Note([AtomicU64; NOTE_BYTES / 8]);

const NOTE_BYTES: usize = 40;

/// How a rank finds its note.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct SlotAddress {
    /// The agent's descriptor, under `/proc`.
    pub path: String,
    /// The device and the inode of that file. In another PID namespace the path may lead elsewhere.
    pub identity: (u64, u64),
    /// The rank's number on its node.
    pub index: usize,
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
        let mut note = [0; NOTE_BYTES];
        self.0
            .read_exact_at(&mut note, (local_rank * size_of::<Note>()) as u64)
            .ok()?;
        // The crashing program may have written over it.
        let name = str::from_utf8(note[1..].get(..note[0].into())?).ok()?;
        let is_name = !name.is_empty() && name.chars().all(|it| it.is_ascii_graphic() || it == ' ');
        is_name.then(|| name.into())
    }
}

/// A rank's own note.
#[derive(Clone, Copy)]
pub struct CallSlot(&'static Note);

impl CallSlot {
    /// A note that nobody reads, so that a call need not test whether it has one.
    pub fn unread(rank: usize) -> Self {
        // Several, so that ranks which are threads of one process seldom share a cache line.
        static NOTES: [Note; 64] = [const { Note([const { AtomicU64::new(0) }; _]) }; _];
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

    /// For a constant `name` this is a few stores.
    #[inline(always)]
    pub fn enter(self, name: &str) {
        let Note(words) = self.0;
        let length = name.len().min(NOTE_BYTES - 1);
        let mut bytes = [0; NOTE_BYTES];
        bytes[0] = length as u8;
        bytes[1..=length].copy_from_slice(&name.as_bytes()[..length]);
        for (word, part) in words[..=length / 8].iter().zip(bytes.as_chunks().0) {
            // Relaxed: it pairs with nothing, since the agent reads only after this process has died.
            word.store(u64::from_ne_bytes(*part), Ordering::Relaxed);
        }
    }

    /// Like [`Self::leave`], but gives what [`Self::restore`] needs to undo that. It is zero if there was no note.
    #[inline]
    pub fn take(self) -> u64 {
        // Relaxed: as in `enter`.
        let word = self.0.0[0].load(Ordering::Relaxed);
        self.leave();
        word
    }

    /// See [`Self::take`].
    #[inline]
    pub fn restore(self, word: u64) {
        // Relaxed: as in `enter`.
        self.0.0[0].store(word, Ordering::Relaxed);
    }

    /// Notes that the call has returned.
    #[inline(always)]
    pub fn leave(self) {
        let Note(words) = self.0;
        // Relaxed: as in `enter`.
        words[0].store(0, Ordering::Relaxed);
    }
}
