//! The control lines of a [shared area](super::area), by which ranks *meet*.
//!
//! Each rank posts a note on its own board, and arrives at a counter that it shares with a few others. The last to arrive goes
//! on for them all, to the counter of the next level. The last of all ends the meeting. What a rank has written before it
//! arrived can be read by one that has seen its note, by one that was last after it, and by all after the end.
//!
//! Meetings are counted from 1. Several may be open at once, so each has one of a few *turns* at the notes and the counters.

use super::queue::Padded;
use super::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::sync::{AtomicU64, note_load, note_store};
use crate::frame::Header;
use crate::tuning::{AREA_LEVELS, AREA_TURNS};

/// All zeros is a free one.
#[derive(Default)]
#[repr(C)]
pub struct Board {
    /// The ranks that have not left it yet.
    users: Padded<AtomicU64>,
    notes: [Padded<Note>; AREA_TURNS],
    /// For each level and turn, of the group whose first rank is the owner.
    arrivals: [Padded<[AtomicU64; AREA_TURNS]>; AREA_LEVELS],
    /// The last meeting of each turn that has ended, if the owner is the first rank of all.
    ended: Padded<[AtomicU64; AREA_TURNS]>,
}

#[derive(Default)]
#[repr(C)]
struct Note {
    meeting: AtomicU64,
    header: [AtomicU64; 4],
}

#[inline]
pub fn turn(meeting: u64) -> usize {
    meeting as usize % AREA_TURNS
}

impl Board {
    /// Its owner takes it for so many `users`, unless some rank still uses it. They must learn of that by a frame.
    pub fn claim(&self, users: usize) -> bool {
        // Acquire: pairs with the Release in `leave`.
        let is_free = self.users.0.load(Acquire) == 0;
        if is_free {
            let counters = self.arrivals.iter().flat_map(|it| &it.0);
            let numbers = self.notes.iter().map(|it| &it.0.meeting);
            // Relaxed, twice: the frame orders these before any use.
            for word in counters.chain(numbers).chain(&self.ended.0) {
                word.store(0, Relaxed);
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

    /// Its owner says what it comes to `meeting` for. The last meeting of the same turn must have ended.
    #[inline]
    pub fn post(&self, meeting: u64, header: Header) {
        let note = &self.notes[turn(meeting)].0;
        note_store(note);
        let words: [u64; 4] = bytemuck::cast(header);
        for (place, word) in note.header.iter().zip(words) {
            // Relaxed: published by the next store.
            place.store(word, Relaxed);
        }
        // Release: pairs with the Acquire in `note`.
        note.meeting.store(meeting, Release);
    }

    /// What its owner has posted for `meeting`, if it has.
    #[inline]
    pub fn note(&self, meeting: u64) -> Option<Header> {
        let note = &self.notes[turn(meeting)].0;
        note_load(note);
        // Acquire: pairs with the Release in `post`, and orders the Relaxed loads.
        let is_posted = note.meeting.load(Acquire) == meeting;
        is_posted.then(|| bytemuck::cast(note.header.each_ref().map(|it| it.load(Relaxed))))
    }

    /// Counts an arrival at its group of `level`, which has so many `members`. Says whether that was the last.
    #[inline]
    pub fn arrive(&self, meeting: u64, level: usize, members: usize) -> bool {
        let counter = &self.arrivals[level].0[turn(meeting)];
        note_store(counter);
        // AcqRel: pairs with the same of the other members.
        let earlier = counter.fetch_add(1, AcqRel);
        (earlier + 1).is_multiple_of(members as u64)
    }

    /// Ends `meeting`. The caller must then [wake](crate::Transport::wake) the others.
    #[inline]
    pub fn end(&self, meeting: u64) {
        let ended = &self.ended.0[turn(meeting)];
        note_store(ended);
        // Release: pairs with the Acquire in `has_ended`.
        ended.store(meeting, Release);
    }

    /// Whether `meeting` has ended. They end in order.
    #[inline]
    pub fn has_ended(&self, meeting: u64) -> bool {
        let ended = &self.ended.0[turn(meeting)];
        note_load(ended);
        // Acquire: pairs with the Release in `end`.
        ended.load(Acquire) >= meeting
    }
}
