//! The node's shared memory: one anonymous file, so nothing is left in `/dev/shm`, and where things lie in it.
//!
//! The file is sparse, so only what is touched takes memory.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use nix::sys::resource::Resource;
use rmpi_control::system;

use super::area::Area;
use super::cma;
use super::mapping::{self, Mapping};
use super::queue::{Padded, Queue};
use super::ring::Rings;
use super::sleep::SleepFlag;
use crate::span::RawSpanMut;
use crate::topology::Topology;
use crate::tuning::{AREAS, SHM_GROUP, shm_pool_bytes, shm_reply_bytes};

/// What every rank of the node may use of one rank.
#[repr(C)]
pub struct Mailbox {
    pub sleep_flag: Padded<SleepFlag>,
    pub cma: cma::Shared,
    /// For the senders that have no ring to this rank.
    pub shared_queue: Queue,
    /// In the mailbox of the first rank: how much of the file behind the segment has been handed out.
    reserved: Padded<AtomicU64>,
}

/// What one rank uses to talk to another.
pub struct Parts {
    /// The other rank's bounce buffers.
    pub pool: RawSpanMut,
    pub mailbox: &'static Mailbox,
    /// The rings of the two, with their reply buffers, if they have any.
    pub rings: Option<(&'static Rings, RawSpanMut)>,
}

/// The sizes of a node's segment, on which its ranks agree.
#[derive(Clone, Copy)]
pub struct Sizes {
    ranks: usize,
    pool_bytes: usize,
    reply_bytes: usize,
    /// How many each rank has.
    areas: usize,
}

impl Sizes {
    pub fn new(ranks: usize, topology: &Topology) -> Self {
        let pool_bytes = shm_pool_bytes(topology.cache, ranks, topology.is_oversubscribed);
        Self {
            ranks,
            pool_bytes,
            reply_bytes: shm_reply_bytes(pool_bytes, ranks),
            areas: AREAS * usize::from(ranks <= Area::MAX_RANKS),
        }
    }

    fn total_bytes(self) -> usize {
        self.frame_bytes() + self.ranks * self.areas * size_of::<Area>()
    }

    /// What comes before the areas.
    #[inline]
    fn frame_bytes(self) -> usize {
        let ring_bytes = self.reply_bytes + size_of::<Rings>();
        self.ranks
            * (self.pool_bytes + size_of::<Mailbox>() + rings_per_rank(self.ranks) * ring_bytes)
    }
}

fn rings_per_rank(ranks: usize) -> usize {
    SHM_GROUP + 1 + ranks.div_ceil(SHM_GROUP).next_power_of_two().ilog2() as usize
}

/// Which of `low`'s rings leads to `high`. Only neighbours and the partners of tree algorithms have one, so the cost of
/// a poll grows with the logarithm of the ranks.
fn ring_index(low: usize, high: usize) -> Option<usize> {
    const {
        assert!(
            SHM_GROUP.is_power_of_two(),
            "groups are told apart by their high bits"
        )
    };
    match low ^ high {
        0 => None,
        distance if distance < SHM_GROUP => Some(distance),
        _ if low + 1 == high => Some(SHM_GROUP),
        distance => distance
            .is_power_of_two()
            .then(|| SHM_GROUP + 1 + (distance / SHM_GROUP).ilog2() as usize),
    }
}

/// Pools, reply buffers, mailboxes, rings and areas, in that order: what one rank touches of the others lies close together.
pub struct Segment {
    start: NonNull<c_void>,
    areas: NonNull<Area>,
    sizes: Sizes,
    file: File,
}

impl Segment {
    pub fn create_file(sizes: Sizes) -> io::Result<File> {
        // Past this limit the kernel would also send SIGXFSZ.
        let bytes = sizes.total_bytes() as u64;
        if system::soft_limit(Resource::RLIMIT_FSIZE).is_some_and(|limit| limit < bytes) {
            return Err(Errno::EFBIG.into());
        }
        let file = File::from(memfd_create("rmpi", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(bytes)?;
        Ok(file)
    }

    pub fn map(file: File, sizes: Sizes) -> io::Result<Self> {
        let file_bytes = file.metadata()?.len();
        let bytes =
            NonZeroUsize::new(sizes.total_bytes()).filter(|bytes| bytes.get() as u64 <= file_bytes);
        let bytes =
            bytes.ok_or_else(|| io::Error::other("the ranks have different builds of rmpi"))?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe { mmap(None, bytes, access, MapFlags::MAP_SHARED, &file, 0)? };
        // SAFETY: the offset lies within the mapping, or at its end.
        let areas = unsafe { start.byte_add(sizes.frame_bytes()) }.cast::<Area>();
        assert!(areas.is_aligned());
        Ok(Self {
            start,
            areas,
            sizes,
            file,
        })
    }

    /// Sets room aside for [`Self::map_more`], and gives its offset. For too many `bytes` it is that which fails.
    pub fn reserve(&self, bytes: usize) -> u64 {
        let total = mapping::total_bytes(bytes).map_or(0, |it| it.get() as u64);
        // SAFETY: the mailbox is not kept.
        let reserved = &unsafe { self.parts(0, 0) }.mailbox.reserved.0;
        let start = self
            .sizes
            .total_bytes()
            .next_multiple_of(system::page_bytes());
        // Relaxed: pairs with nothing. It only gives each caller another range.
        start as u64 + reserved.fetch_add(total, Ordering::Relaxed)
    }

    pub fn map_more(&self, offset: u64, bytes: usize) -> io::Result<Mapping> {
        Mapping::shared(&self.file, offset, bytes)
    }

    /// Those of the rank with this `index` on the node.
    #[inline]
    pub fn areas(&self, index: usize) -> &[Area] {
        let Sizes { ranks, areas, .. } = self.sizes;
        // SAFETY: they end the mapping. Zeros are a valid area, which is changed only through atomics and cells.
        let all = unsafe { std::slice::from_raw_parts(self.areas.as_ptr(), ranks * areas) };
        &all[index * areas..][..areas]
    }

    /// Gives a rank's pool its pages at once. Otherwise each costs a fault in its writer and in every reader.
    #[cold]
    pub fn populate_pool(&self, rank: usize) {
        let Sizes {
            ranks, pool_bytes, ..
        } = self.sizes;
        assert!(rank < ranks);
        // SAFETY: the pool lies within the mapping, and the advice changes no contents. An old kernel refuses it.
        let _ = unsafe {
            madvise(
                self.start.byte_add(rank * pool_bytes),
                pool_bytes,
                MmapAdvise::MADV_POPULATE_WRITE,
            )
        };
    }

    /// What the rank with index `me` on the node uses to talk to the one with index `other`.
    ///
    /// # Safety
    /// None of it may be used once the segment is dropped.
    pub unsafe fn parts(&self, me: usize, other: usize) -> Parts {
        let Sizes {
            ranks,
            pool_bytes,
            reply_bytes,
            ..
        } = self.sizes;
        assert!(me < ranks && other < ranks);
        let low = me.min(other);
        let ring = ring_index(low, me.max(other)).map(|index| low * rings_per_rank(ranks) + index);
        // SAFETY: all lie within `total_bytes`, at multiples of their alignment. Zeros are valid for both types, and
        // they are changed only through atomics and cells.
        unsafe {
            let pools = self.start.cast::<u8>();
            let replies = pools.add(ranks * pool_bytes);
            let mailboxes = replies
                .add(ranks * rings_per_rank(ranks) * reply_bytes)
                .cast::<Mailbox>();
            let rings = mailboxes.add(ranks).cast::<Rings>();
            let reply = |index: usize| {
                RawSpanMut::new(replies.add(index * reply_bytes).as_ptr(), reply_bytes)
            };
            Parts {
                pool: RawSpanMut::new(pools.add(other * pool_bytes).as_ptr(), pool_bytes),
                mailbox: mailboxes.add(other).as_ref(),
                rings: ring.map(|index| (rings.add(index).as_ref(), reply(index))),
            }
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and `parts` forbids any later use.
        let _ = unsafe { munmap(self.start, self.sizes.total_bytes()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_are_distinct_and_few() {
        for ranks in [1, 2, 8, 9, 17, 48, 256, 1000] {
            for rank in 0..ranks {
                let mut own: Vec<_> = (rank..ranks)
                    .filter_map(|high| ring_index(rank, high))
                    .collect();
                let partners =
                    own.len() + (0..rank).filter_map(|low| ring_index(low, rank)).count();
                own.sort();
                assert!(
                    own.is_sorted_by(|a, b| a < b) && own.last() < Some(&rings_per_rank(ranks))
                );
                assert!(
                    partners <= 15,
                    "rank {rank} of {ranks} polls {partners} rings"
                );
            }
        }
    }
}
