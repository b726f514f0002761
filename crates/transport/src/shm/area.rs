//! A shared area: memory of one rank that others of its node work on with it, without frames.
//!
//! Ranks that have an area each can *meet*: each posts a note in its own, and arrives at a counter that it shares with a few
//! others. The last to arrive goes on for them all, to the counter of the next level. The last of all releases everyone.
//! What any rank has written before it arrived can be read by one that was last after it, and by all after the release.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::queue::Padded;
use crate::frame::Header;
use crate::span::RawSpanMut;
use crate::tuning::{AREA_BUFFER_BYTES, AREA_LEVELS, SHM_GROUP};

/// All zeros is a free one.
#[repr(C)]
pub struct Area {
    /// The ranks that have not left it yet.
    users: Padded<AtomicU64>,
    note: Padded<Note>,
    /// For each level, of the group whose first rank is the owner.
    arrivals: [Padded<AtomicU64>; AREA_LEVELS],
    /// The last meeting that has ended, if the owner is the first rank of all.
    released: Padded<AtomicU64>,
    buffers: [UnsafeCell<[u8; AREA_BUFFER_BYTES]>; Self::BUFFERS],
}

#[repr(C)]
struct Note {
    meeting: AtomicU64,
    header: [AtomicU64; 4],
}

impl Area {
    /// One is being filled, one worked on, and one emptied.
    pub const BUFFERS: usize = 3;
    /// The length of each.
    pub const BUFFER_BYTES: usize = AREA_BUFFER_BYTES;
    /// The most ranks that share a counter.
    pub const GROUP: usize = SHM_GROUP;
    /// The most ranks that can meet.
    pub const MAX_RANKS: usize = Self::GROUP.pow(AREA_LEVELS as u32);

    /// Its owner takes it for so many `users`, unless some rank still uses it. They must learn of that by a frame.
    pub fn claim(&self, users: usize) -> bool {
        // Acquire: pairs with the Release in `leave`.
        let is_free = self.users.0.load(Acquire) == 0;
        if is_free {
            let counters = self.arrivals.iter().map(|it| &it.0);
            // Relaxed, twice: the frame orders these before any use.
            for counter in counters.chain([&self.released.0, &self.note.0.meeting]) {
                counter.store(0, Relaxed);
            }
            self.users.0.store(users as u64, Relaxed);
        }
        is_free
    }

    /// Says that this rank, which is one of its users, will not touch it again.
    pub fn leave(&self) {
        // Release: pairs with the Acquire in `claim`.
        self.users.0.fetch_sub(1, Release);
    }

    /// Its owner says what it comes to a `meeting` for. Those are counted from 1.
    #[inline]
    pub fn post(&self, meeting: u64, header: Header) {
        let words: [u64; 4] = bytemuck::cast(header);
        // Relaxed, twice: `arrive` orders these.
        for (place, word) in self.note.0.header.iter().zip(words) {
            place.store(word, Relaxed);
        }
        self.note.0.meeting.store(meeting, Relaxed);
    }

    /// What its owner has posted, for a rank that has arrived after it.
    #[inline]
    pub fn note(&self) -> Header {
        // Relaxed: `arrive` orders this.
        bytemuck::cast(self.note.0.header.each_ref().map(|it| it.load(Relaxed)))
    }

    /// Whether its owner seems to have come to `meeting`. It is only good for a diagnosis.
    pub fn has_come_to(&self, meeting: u64) -> bool {
        // Relaxed: pairs with nothing.
        self.note.0.meeting.load(Relaxed) == meeting
    }

    /// Counts an arrival at its group of `level`, which has so many `members`. Says whether that was the last.
    #[inline]
    pub fn arrive(&self, level: usize, members: usize) -> bool {
        // AcqRel: pairs with the same of the other members.
        let earlier = self.arrivals[level].0.fetch_add(1, AcqRel);
        (earlier + 1).is_multiple_of(members as u64)
    }

    /// Ends `meeting`. The caller must then [wake](crate::Router::wake) the others.
    #[inline]
    pub fn release(&self, meeting: u64) {
        // Release: pairs with the Acquire in `is_released`.
        self.released.0.store(meeting, Release);
    }

    /// Whether `meeting` has ended.
    #[inline]
    pub fn is_released(&self, meeting: u64) -> bool {
        // Acquire: pairs with the Release in `release`.
        self.released.0.load(Acquire) == meeting
    }

    /// The buffer whose `turn` it is.
    ///
    /// # Safety
    /// The span may not be used after the transports' shutdown. A meeting must lie between a write to it and any other
    /// rank's use of those bytes.
    #[inline]
    pub unsafe fn buffer(&self, turn: usize) -> RawSpanMut {
        // SAFETY: the caller's.
        unsafe {
            RawSpanMut::new(
                self.buffers[turn % Self::BUFFERS].get().cast(),
                AREA_BUFFER_BYTES,
            )
        }
    }
}
