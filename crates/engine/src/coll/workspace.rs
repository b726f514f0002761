//! The memory and the requests of one collective.

use rmpi_transport::{RawSpan, RawSpanMut};

use crate::request::Request;
use crate::tuning::KEPT_SCRATCH_BYTES;

/// What a collective needs while it runs.
#[derive(Default)]
pub struct Workspace {
    pub(super) pending: Vec<Request>,
    /// Combinations that follow the next wait.
    pub(super) deferred: Vec<(RawSpanMut, RawSpan, RawSpan)>,
    /// Scratch memory. Blocks never move.
    blocks: Vec<Vec<u8>>,
    pub(super) mark: Mark,
    /// Whether its call is running an operation of the program's.
    pub(super) is_combining: bool,
}

/// How much scratch memory has been handed out.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    block: usize,
    bytes: usize,
}

impl Workspace {
    /// Whether its call may unwind from here, and leave the job as it is.
    pub fn may_be_abandoned(&self) -> bool {
        self.is_combining && self.pending.is_empty()
    }

    pub fn scratch(&mut self, bytes: usize) -> RawSpanMut {
        const LINE_BYTES: usize = 64;
        let needed = bytes.next_multiple_of(LINE_BYTES);
        while self
            .blocks
            .get(self.mark.block)
            .is_some_and(|block| self.mark.bytes + needed + LINE_BYTES > block.len())
        {
            self.mark = Mark {
                block: self.mark.block + 1,
                bytes: 0,
            };
        }
        if self.mark.block == self.blocks.len() {
            let doubled = self
                .blocks
                .last()
                .map_or(0, |last| (2 * last.len()).min(KEPT_SCRATCH_BYTES));
            self.blocks.push(vec![0; doubled.max(needed + LINE_BYTES)]);
        }
        let block = self.blocks[self.mark.block].as_mut_ptr();
        let start = block.wrapping_add(block.align_offset(LINE_BYTES) + self.mark.bytes);
        self.mark.bytes += needed;
        // SAFETY: the block has this room, and stays until `reset`, which follows the collective's last wait.
        unsafe { RawSpanMut::new(start, bytes) }
    }

    /// Keeps the last block, which is the largest, unless it is very large.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.mark = Mark::default();
        if self.blocks.len() > 1
            || self
                .blocks
                .first()
                .is_some_and(|block| block.len() > KEPT_SCRATCH_BYTES)
        {
            self.trim();
        }
    }

    #[cold]
    fn trim(&mut self) {
        self.blocks = self
            .blocks
            .pop()
            .filter(|block| block.len() <= KEPT_SCRATCH_BYTES)
            .into_iter()
            .collect();
    }
}
