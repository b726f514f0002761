//! What an origin asks of a window, and what it may have to wait for.

use std::ops::Range;

use super::locks::LockKind;
use crate::layout::{Layout, RecvBuffer, SendBuffer, Stripes};
use crate::reduction::Reducer;

/// One put, get or update.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    /// The target, in the window's communicator.
    pub rank: usize,
    /// Where its elements start, in the target's units.
    pub displacement: isize,
    /// How they lie there. They have room for all that `action` moves.
    pub shape: Shape<'a>,
    /// What is done with them.
    pub action: Action,
}

/// How the bytes of an access lie at its target.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    /// One after the other.
    Block,
    /// As so many elements of a layout.
    Elements(&'a Layout, usize),
}

/// What an access does.
#[derive(Clone, Copy)]
pub enum Action {
    /// Writes these bytes.
    Put(SendBuffer),
    /// Reads into these.
    Get(RecvBuffer),
    /// Changes each element atomically. One origin's updates take effect in order.
    Update {
        /// How.
        update: Update,
        /// With what.
        operand: SendBuffer,
        /// Where the old values go. It is empty if they are not wanted.
        result: RecvBuffer,
    },
}

/// An atomic change of an element. No block of its access may cut an element.
#[derive(Clone, Copy)]
pub enum Update {
    /// Combines it with the operand. The target finds the same operation by this code, in the window's `Kernels`.
    Reduce(u16, Reducer),
    /// Replaces one of so many bytes.
    Replace(u8),
    /// Leaves it as it is, and needs no operand.
    Fetch(u8),
    /// For a single element. The operand is two: if it equals the first, it becomes the second.
    CompareSwap,
}

/// Gives the operation that a face has a code for. It may run on the progress thread.
pub type Kernels = fn(u16) -> Option<Reducer>;

impl Update {
    /// Where an access of `bytes` may be cut.
    #[inline(always)]
    pub(super) fn element_bytes(&self, bytes: usize) -> usize {
        match *self {
            Self::Reduce(_, reducer) => reducer.element_bytes,
            Self::Replace(bytes) | Self::Fetch(bytes) => bytes.into(),
            Self::CompareSwap => bytes,
        }
    }

    /// The part of the operand that goes with some bytes of the access.
    #[inline(always)]
    pub(super) fn operand_of(&self, bytes: Range<usize>) -> Range<usize> {
        match self {
            Self::Reduce(..) | Self::Replace(_) => bytes,
            Self::Fetch(_) => 0..0,
            Self::CompareSwap => 0..2 * bytes.end,
        }
    }
}

impl<'a> Access<'a> {
    /// How many of the target's bytes it touches.
    #[inline(always)]
    pub(super) fn bytes(&self) -> usize {
        match self.action {
            Action::Put(data) => data.len(),
            Action::Get(buffer) => buffer.len(),
            Action::Update {
                update: Update::Fetch(_) | Update::CompareSwap,
                result,
                ..
            } => result.len(),
            Action::Update { operand, .. } => operand.len(),
        }
    }

    /// Where its elements start, in a window of such a `unit`.
    #[inline(always)]
    pub(super) fn origin(&self, unit: usize) -> isize {
        self.displacement.saturating_mul(unit as isize)
    }

    /// The offsets between which they lie. It saturates, but never to an empty range.
    #[inline(always)]
    pub(super) fn bounds(&self, unit: usize) -> Range<isize> {
        let Range { start, end } = match self.shape {
            Shape::Block => 0..self.bytes() as isize,
            Shape::Elements(layout, count) => layout.bounds_of(count),
        };
        let [start, end] = [start, end].map(|it| self.origin(unit).saturating_add(it));
        start.min(isize::MAX - 1)..end.max(isize::MIN + 1)
    }

    /// Its bounds must have been checked.
    #[inline(always)]
    pub(super) fn stripes(&self, unit: usize) -> Stripes<'a> {
        match self.shape {
            Shape::Block => Stripes::block(self.origin(unit), self.bytes()),
            Shape::Elements(layout, count) => layout.stripes(count, self.origin(unit)),
        }
    }
}

/// Why a call on a window cannot go on yet. It tries again when its windows have had news.
#[derive(Clone, Copy)]
pub enum Need {
    /// An answer from this world rank, or room for what goes to it.
    Answer(u32),
    /// A lock of this world rank.
    Lock(u32, LockKind),
    /// The program itself waits for some rank to change a window.
    Change,
}
