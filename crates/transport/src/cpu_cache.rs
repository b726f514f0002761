//! The size of the processor's caches, from which the sizes of buffers and of collectives' steps follow.

/// The level-2 cache of one core. It is the largest cache that a rank has to itself, however many cores its node has.
/// A job takes the smallest of its ranks', so that all of them agree.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    bytes: usize,
    non_temporal_bytes: usize,
}

impl Cache {
    /// What to assume if the kernel does not say: the middle of the range that [`Self::new`] accepts.
    pub(crate) const USUAL_BYTES: usize = 1 << 20;
    /// What other data is assumed to hold of level 3, which is shared with other ranks and often other guests.
    const TAKEN_LEVEL3_BYTES: usize = 16 << 20;

    /// Server cores have from 512 KiB to 2 MiB. A larger figure is for a group of cores, or a hypervisor's invention.
    pub(crate) fn new(level2_bytes: usize, level3_bytes: Option<usize>) -> Self {
        let bytes = 1 << level2_bytes.clamp(512 << 10, 2 << 20).ilog2();
        let free_bytes = level3_bytes.map_or(usize::MAX, |all| {
            all.saturating_sub(Self::TAKEN_LEVEL3_BYTES)
        });
        // A level 3 of over 64 level-2 caches is shared by too many cores to count on.
        let non_temporal_bytes = (free_bytes / 2).clamp(8 * bytes, 32 * bytes);
        Self {
            bytes,
            non_temporal_bytes,
        }
    }

    /// Its size, as a power of two.
    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// A copy this long should use non-temporal stores. Source and target cannot both stay in level 3, so ordinary
    /// stores would read each line from memory only to overwrite it. Ranks need not agree on this size.
    #[inline]
    pub fn non_temporal_bytes(self) -> usize {
        self.non_temporal_bytes
    }

    /// How much data a rank works on at once. With a small cache, steps would be too short for what each costs.
    #[inline]
    pub fn working_bytes(self) -> usize {
        self.bytes.max(Self::USUAL_BYTES)
    }
}
