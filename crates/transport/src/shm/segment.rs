//! The node's shared memory: one anonymous file, so nothing is left in `/dev/shm`, and where things lie in it.
//!
//! The file is sparse, so only what is touched takes memory.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};

use super::bell::Bell;
use super::door::Door;
use super::pair::Pair;
use super::queue::{Padded, Queue};
use crate::RawSpanMut;
use crate::tuning::{Cache, SHM_GROUP};

/// Where any rank of the node can reach one.
#[repr(C)]
pub struct Mailbox {
    pub bell: Padded<Bell>,
    pub door: Door,
    pub inbox: Queue,
}

/// Arenas, trays, mailboxes and pairs, in that order: what one rank touches of the others lies close together.
pub struct Segment {
    start: NonNull<c_void>,
    ranks: usize,
    cache: Cache,
}

impl Segment {
    pub fn create_file(ranks: usize, cache: Cache) -> io::Result<File> {
        let file = File::from(memfd_create("rmpi", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(Self::bytes(ranks, cache) as u64)
            .map(|()| file)
    }

    pub fn map(file: &File, ranks: usize, cache: Cache) -> io::Result<Self> {
        let is_whole = |bytes: &NonZeroUsize| {
            file.metadata()
                .is_ok_and(|it| it.len() == bytes.get() as u64)
        };
        let bytes = NonZeroUsize::new(Self::bytes(ranks, cache)).filter(is_whole);
        let bytes = bytes.ok_or_else(|| {
            io::Error::other("the ranks were built with different releases of rmpi")
        })?;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe {
            mmap(
                None,
                bytes,
                ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
                MapFlags::MAP_SHARED,
                file,
                0,
            )?
        };
        Ok(Self {
            start,
            ranks,
            cache,
        })
    }

    fn pairs_per_rank(ranks: usize) -> usize {
        SHM_GROUP + 1 + ranks.div_ceil(SHM_GROUP).next_power_of_two().ilog2() as usize
    }

    fn bytes(ranks: usize, cache: Cache) -> usize {
        let pair_bytes = cache.tray_bytes(ranks) + size_of::<Pair>();
        ranks
            * (cache.arena_bytes(ranks)
                + size_of::<Mailbox>()
                + Self::pairs_per_rank(ranks) * pair_bytes)
    }

    /// Which of `low`'s pairs leads to `high`. Only neighbours and the partners of tree algorithms have one, so the
    /// cost of a poll grows with the logarithm of the ranks.
    fn pair_index(low: usize, high: usize) -> Option<usize> {
        match low ^ high {
            0 => None,
            distance if distance < SHM_GROUP => Some(distance),
            _ if low + 1 == high => Some(SHM_GROUP),
            distance => distance
                .is_power_of_two()
                .then(|| SHM_GROUP + 1 + (distance / SHM_GROUP).ilog2() as usize),
        }
    }

    /// Gives a rank's arena its pages at once. Otherwise each costs a fault in its writer and in every reader.
    #[cold]
    pub fn populate_arena(&self, rank: usize) {
        assert!(rank < self.ranks);
        let arena_bytes = self.cache.arena_bytes(self.ranks);
        // SAFETY: the arena lies within the mapping, and the advice changes no contents. An old kernel refuses it.
        let _ = unsafe {
            madvise(
                self.start.byte_add(rank * arena_bytes),
                arena_bytes,
                MmapAdvise::MADV_POPULATE_WRITE,
            )
        };
    }

    /// A rank's arena and mailbox, and the pair between it and `me` with its tray, if they have one.
    ///
    /// # Safety
    /// None of them may be used once the segment is dropped.
    pub unsafe fn parts(
        &self,
        me: usize,
        rank: usize,
    ) -> (
        RawSpanMut,
        &'static Mailbox,
        Option<(&'static Pair, RawSpanMut)>,
    ) {
        assert!(me < self.ranks && rank < self.ranks);
        let (low, high) = (me.min(rank), me.max(rank));
        let pair =
            Self::pair_index(low, high).map(|index| low * Self::pairs_per_rank(self.ranks) + index);
        // SAFETY: all lie within `Self::bytes`, at multiples of their alignment. Zeros are valid for both types, and
        // they are changed only through atomics and cells.
        unsafe {
            let (arenas, arena_bytes) =
                (self.start.cast::<u8>(), self.cache.arena_bytes(self.ranks));
            let (trays, tray_bytes) = (
                arenas.add(self.ranks * arena_bytes),
                self.cache.tray_bytes(self.ranks),
            );
            let mailboxes = trays
                .add(self.ranks * Self::pairs_per_rank(self.ranks) * tray_bytes)
                .cast::<Mailbox>();
            let pairs = mailboxes.add(self.ranks).cast::<Pair>();
            let arena = RawSpanMut::new(arenas.add(rank * arena_bytes).as_ptr(), arena_bytes);
            let tray =
                |index: usize| RawSpanMut::new(trays.add(index * tray_bytes).as_ptr(), tray_bytes);
            (
                arena,
                mailboxes.add(rank).as_ref(),
                pair.map(|index| (pairs.add(index).as_ref(), tray(index))),
            )
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and `parts` forbids any later use.
        let _ = unsafe { munmap(self.start, Self::bytes(self.ranks, self.cache)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_are_distinct_and_few() {
        for ranks in [1, 2, 8, 9, 17, 48, 256, 1000] {
            for rank in 0..ranks {
                let mut own: Vec<_> = (rank..ranks)
                    .filter_map(|high| Segment::pair_index(rank, high))
                    .collect();
                let partners = own.len()
                    + (0..rank)
                        .filter_map(|low| Segment::pair_index(low, rank))
                        .count();
                own.sort();
                assert!(
                    own.is_sorted_by(|a, b| a < b)
                        && own.last() < Some(&Segment::pairs_per_rank(ranks))
                );
                assert!(
                    partners <= 15,
                    "rank {rank} of {ranks} polls {partners} pairs"
                );
            }
        }
    }
}
