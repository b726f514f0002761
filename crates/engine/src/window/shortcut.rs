//! The way to mapped memory for a face, without the engine and its lock. That takes a tenth of the instructions.
//!
//! It only takes what is plain and right. The face gives the rest to the engine, which also words any error.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use rmpi_transport::{Mapping, RawSpanMut, Span};

use super::access::Update;
use super::memory::Memory;
use super::state::Window;
use crate::layout::Stripe;
use crate::tuning::{SAMPLED_CALLS, SHORTCUT_CALLS};

/// It may be used only while its window is open.
#[derive(Default)]
pub struct Shortcut {
    first_rank: usize,
    /// The ranks from that one on that are mapped.
    targets: Box<[Mapped]>,
    /// Relaxed is enough, and a lost count does no harm.
    calls: AtomicU32,
    _mapping: Option<Arc<Mapping>>,
}

// SAFETY: the memory is made for other processes to use at the same time.
unsafe impl Send for Shortcut {}
// SAFETY: as above.
unsafe impl Sync for Shortcut {}

struct Mapped {
    memory: Memory,
    len: usize,
    unit: usize,
}

impl Shortcut {
    /// Its window's memory must lie in `mapping`.
    pub(super) fn new(window: &Window, mapping: &Arc<Mapping>) -> Self {
        let first_rank = window.neighbours[0].rank;
        let targets = window
            .neighbours
            .iter()
            .zip(first_rank..)
            .map_while(|(neighbour, rank)| {
                let (span, unit) = neighbour.mapped.filter(|_| neighbour.rank == rank)?;
                Some(Mapped {
                    memory: window.memory_of(neighbour, span),
                    len: span.len(),
                    unit,
                })
            });
        Self {
            first_rank,
            targets: targets.collect(),
            calls: AtomicU32::new(0),
            _mapping: Some(mapping.clone()),
        }
    }

    /// Now and then it leaves a few calls in a row to the engine, which so makes progress and notices a loop that polls.
    #[inline(always)]
    fn target(&self, rank: usize) -> Option<&Mapped> {
        let target = self.targets.get(rank.wrapping_sub(self.first_rank))?;
        let calls = self.calls.load(Relaxed);
        self.calls.store(
            calls
                .checked_sub(1)
                .unwrap_or(SHORTCUT_CALLS + SAMPLED_CALLS - 1),
            Relaxed,
        );
        (calls >= SAMPLED_CALLS).then_some(target)
    }

    #[inline(always)]
    fn place(&self, rank: usize, displacement: usize, bytes: usize) -> Option<(Memory, isize)> {
        let target = self.target(rank)?;
        let offset = displacement.checked_mul(target.unit)?;
        (offset.checked_add(bytes)? <= target.len).then_some((target.memory, offset as isize))
    }

    /// Each of these says whether it has made its access, which is then complete but for a flush.
    #[inline(always)]
    pub fn put(&self, rank: usize, displacement: usize, data: Span) -> bool {
        let Some((memory, offset)) = self.place(rank, displacement, data.len()) else {
            return false;
        };
        // SAFETY: the bytes lie within the mapping.
        unsafe { memory.span(offset, data.len()) }.copy_from(data);
        true
    }

    /// See [`Self::put`].
    #[inline(always)]
    pub fn get(&self, rank: usize, displacement: usize, buffer: RawSpanMut) -> bool {
        let Some((memory, offset)) = self.place(rank, displacement, buffer.len()) else {
            return false;
        };
        // SAFETY: the bytes lie within the mapping.
        buffer.copy_from(unsafe { memory.span(offset, buffer.len()) }.span());
        true
    }

    /// The same for an [`Action::Update`](super::Action::Update) of as many bytes as `result` has, or else `operand`.
    #[inline(always)]
    pub fn update(
        &self,
        rank: usize,
        displacement: usize,
        update: &Update,
        operand: Span,
        result: RawSpanMut,
    ) -> bool {
        let bytes = if result.is_empty() {
            operand.len()
        } else {
            result.len()
        };
        let Some((memory, offset)) = self.place(rank, displacement, bytes) else {
            return false;
        };
        // SAFETY: the bytes and the locks lie within the mapping.
        unsafe { memory.update(Stripe::block(offset, bytes), update, operand, result.into()) };
        true
    }

    /// Says whether it has completed the accesses to `rank`, at their target or not.
    #[inline(always)]
    pub fn flush(&self, rank: usize, is_remote: bool) -> bool {
        if is_remote {
            // SeqCst: pairs with the same in other ranks. Stores to mapped memory come before this rank's later loads.
            fence(SeqCst);
        }
        self.target(rank).is_some()
    }
}
