//! The process's log of the addresses that have lost their pages.
//!
//! Writers never allocate, free or wait: one may be a signal handler, or may keep asleep a thread that holds the
//! allocator's lock.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// Changes that a cache may fall behind by before it must drop everything.
const LOG_LENGTH: usize = 1024;

pub const EVERYTHING: Range<usize> = 0..usize::MAX;

pub static CHANGES: Log = Log::new();

pub struct Log {
    /// The latest changes, as their first address and the one after.
    ranges: [[AtomicUsize; 2]; LOG_LENGTH],
    logged: AtomicUsize,
    is_being_written: AtomicBool,
    /// The changes whose writer found another at work. Each stands for [`EVERYTHING`].
    missed: AtomicUsize,
}

/// How far a reader has come.
#[derive(Clone, Copy, PartialEq)]
pub struct Position {
    logged: usize,
    missed: usize,
}

impl Log {
    const fn new() -> Self {
        Self {
            ranges: [const { [const { AtomicUsize::new(0) }; 2] }; LOG_LENGTH],
            logged: AtomicUsize::new(0),
            is_being_written: AtomicBool::new(false),
            missed: AtomicUsize::new(0),
        }
    }

    /// Its stores pair with the loads in [`Self::read`] and [`Self::end`].
    pub fn append(&self, change: Range<usize>) {
        // Acquire pairs with the last writer's Release below.
        if self.is_being_written.swap(true, Acquire) {
            self.missed.fetch_add(1, Release);
            return;
        }
        let logged = self.logged.load(Acquire);
        let [start, end] = &self.ranges[logged % LOG_LENGTH];
        start.store(change.start, Release);
        end.store(change.end, Release);
        self.logged.store(logged + 1, Release);
        self.is_being_written.store(false, Release);
    }

    /// Acquire pairs with the Release in [`Self::append`].
    #[inline]
    pub fn end(&self) -> Position {
        Position {
            logged: self.logged.load(Acquire),
            missed: self.missed.load(Acquire),
        }
    }

    /// Shows `each` the changes after `seen`, and returns how far that has come.
    pub fn read(&self, seen: Position, mut each: impl FnMut(Range<usize>)) -> Position {
        let end = self.end();
        for number in (seen.logged..end.logged).take(LOG_LENGTH) {
            // Acquire pairs with the Release in `append`, so that the check below notices an overwritten entry.
            let [start, end] = &self.ranges[number % LOG_LENGTH];
            each(start.load(Acquire)..end.load(Acquire));
        }
        if end.missed != seen.missed || self.end().logged - seen.logged >= LOG_LENGTH {
            each(EVERYTHING);
        }
        end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_the_log_cannot_hold_stands_for_everything() {
        let log = Log::new();
        let mut seen = log.end();
        let mut last_change = || {
            let mut last = None;
            seen = log.read(seen, |change| last = Some(change));
            last
        };
        log.append(1..2);
        assert_eq!([last_change(), last_change()], [Some(1..2), None]);
        (0..LOG_LENGTH).for_each(|_| log.append(1..2));
        assert_eq!([last_change(), last_change()], [Some(EVERYTHING), None]);
        log.is_being_written.store(true, Release);
        log.append(1..2);
        assert_eq!([last_change(), last_change()], [Some(EVERYTHING), None]);
    }
}
