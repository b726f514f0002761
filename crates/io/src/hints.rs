//! What a program may say about how collective calls should move their data, and the defaults.

use bytemuck::{Pod, Zeroable};

/// The shortest default stripe. Two of them stay in a core's caches, and one is long enough for a system call.
const STRIPE_BYTES: usize = 1 << 20;
/// The most that a file system's block size counts for, so that scratch memory stays small.
const MAX_BLOCK_BYTES: usize = 16 << 20;
/// The most that a hint counts for. A [`Piece`](crate::region::Piece) has 32 bits.
const MAX_HINTED_BYTES: usize = 256 << 20;
/// From this length on, a system call for each run costs less than passing the data to another rank. Writes need
/// longer runs than reads, since a file system lets only one rank write at a time.
const LONG_RUN_BYTES: [usize; 2] = [16 << 10, 128 << 10];

/// A field is zero if the program has not said.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Hints {
    /// How much of the file an aggregator has at a time.
    pub buffer_bytes: usize,
    /// What stripes are aligned to.
    pub block_bytes: usize,
    /// The number of aggregators.
    pub aggregators: usize,
    /// A rank whose runs are this long moves them itself, for reading and for writing.
    pub long_run_bytes: [usize; 2],
    /// Those of a new file, before the umask.
    pub permissions: usize,
}

impl Hints {
    /// These hints, with defaults for what they do not say. `ranks` may be aggregators, and `few` of them are by default.
    pub(crate) fn completed(self, disk_block_bytes: usize, few: usize, ranks: usize) -> Self {
        let or = |hint, default| if hint == 0 { default } else { hint };
        let block_bytes =
            or(self.block_bytes, disk_block_bytes.clamp(1, MAX_BLOCK_BYTES)).min(MAX_HINTED_BYTES);
        let buffer_bytes = or(self.buffer_bytes, STRIPE_BYTES).min(MAX_HINTED_BYTES);
        Self {
            buffer_bytes: buffer_bytes.next_multiple_of(block_bytes),
            block_bytes,
            aggregators: or(self.aggregators, few).min(ranks),
            long_run_bytes: [0, 1].map(|way| {
                or(
                    self.long_run_bytes[way],
                    block_bytes.max(LONG_RUN_BYTES[way]),
                )
            }),
            permissions: self.permissions,
        }
    }
}
