//! A shared area: memory of one rank that others of its node work on with it, without frames.

use std::cell::UnsafeCell;

use super::board::{Board, turn};
use crate::span::RawSpanMut;
use crate::tuning::{AREA_BUFFER_BYTES, AREA_LEVELS, AREA_TURNS, SHM_GROUP};

/// A buffer for each turn, and the board that says when those may be used.
#[repr(C)]
pub struct Area {
    /// By which its users meet.
    pub board: Board,
    buffers: [UnsafeCell<[u8; AREA_BUFFER_BYTES]>; AREA_TURNS],
}

// SAFETY: it consists of atomic integers and bytes.
unsafe impl bytemuck::Zeroable for Area {}

impl Area {
    /// After so many meetings, a note, a counter and a buffer are used again.
    pub const TURNS: u64 = AREA_TURNS as u64;
    /// The length of each buffer.
    pub const BUFFER_BYTES: usize = AREA_BUFFER_BYTES;
    /// The most ranks that share a counter.
    pub const GROUP: usize = SHM_GROUP;
    /// The levels of counters.
    pub const LEVELS: usize = AREA_LEVELS;
    /// The most ranks that can meet.
    pub const MAX_RANKS: usize = Self::GROUP.pow(AREA_LEVELS as u32);

    /// The buffer of `meeting`.
    ///
    /// # Safety
    /// The span may not be used after the transports' shutdown. The board must order a write to it and any other rank's
    /// use of those bytes.
    #[inline]
    pub unsafe fn buffer(&self, meeting: u64) -> RawSpanMut {
        // SAFETY: the caller's.
        unsafe { RawSpanMut::new(self.buffers[turn(meeting)].get().cast(), AREA_BUFFER_BYTES) }
    }
}
