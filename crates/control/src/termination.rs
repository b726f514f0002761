//! Decides from counts of frames whether a job is finished, deadlocked or cut apart.
//!
//! A wave asks every rank for its counts, and a rank answers only while it can do nothing but wait. One that computes
//! or is stopped holds the wave up, and so is never taken for dead. Counts only rise, so two waves with the same sums
//! prove that no rank moved between them.

use std::ops::Add;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The rest between waves of a job that is not closing. It costs a sleeping rank four wake-ups a second.
const PAUSE: Duration = Duration::from_millis(250);
/// The longest rest between waves of a closing job, in which the last frames can arrive.
const CLOSING_PAUSE: Duration = Duration::from_millis(10);

/// Counts for one rank, or their sums.
#[derive(Serialize, Deserialize, Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    /// Frames handed to a transport. Acknowledgements and resends are not frames.
    pub sent: u64,
    /// Frames taken from one.
    pub received: u64,
    /// Work that waits for a transport, not for a rank.
    pub pending: u64,
    /// Ranks that wait somewhere else than in the closing barrier.
    pub blocked: u64,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sent: self.sent.wrapping_add(other.sent),
            received: self.received.wrapping_add(other.received),
            pending: self.pending.wrapping_add(other.pending),
            blocked: self.blocked.wrapping_add(other.blocked),
        }
    }
}

/// What the waves have proved.
#[derive(Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Every rank is in the closing barrier, and every frame has arrived.
    Finished,
    /// Every rank waits, and no frame is under way.
    Deadlock,
    /// Every rank waits, and frames have been under way for too long.
    FabricFailed,
}

/// Paces the waves and judges their sums.
pub struct Detector {
    patience: Duration,
    is_closing: bool,
    /// When the next wave starts. Absent while one is out.
    due: Option<Instant>,
    /// The last sums, and for how long waves have found them.
    last: Option<(Tally, Duration)>,
}

impl Detector {
    /// `patience` is how long frames may be under way while nothing moves.
    pub fn new(patience: Duration, now: Instant) -> Self {
        Self {
            patience,
            is_closing: false,
            due: Some(now + PAUSE),
            last: None,
        }
    }

    /// Notes that every rank has entered the closing barrier, after which waves follow each other at once.
    pub fn close(&mut self, now: Instant) {
        self.is_closing = true;
        self.due = self.due.and(Some(now));
    }

    /// When to ask [`Self::start_wave`] again.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Whether to start a wave now.
    pub fn start_wave(&mut self, now: Instant) -> bool {
        self.due.take_if(|due| *due <= now).is_some()
    }

    /// Takes the sums of the wave that was out. No wave follows a verdict.
    pub fn judge(&mut self, sums: Tally, now: Instant) -> Option<Verdict> {
        let unchanged_for = self
            .last
            .filter(|(last, _)| *last == sums)
            .map(|(_, time)| time);
        let is_quiet = sums.sent == sums.received && sums.pending == 0;
        let pause = match unchanged_for {
            Some(_) if is_quiet && sums.blocked == 0 => return Some(Verdict::Finished),
            Some(_) if is_quiet => return Some(Verdict::Deadlock),
            Some(time) if time >= self.patience => return Some(Verdict::FabricFailed),
            _ if !self.is_closing => PAUSE,
            Some(_) => CLOSING_PAUSE,
            None => Duration::ZERO,
        };
        // Only the rests count towards patience: a slow wave means a stopped rank, not a dead fabric.
        self.last = Some((sums, unchanged_for.unwrap_or_default() + pause));
        self.due = Some(now + pause);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(waves: &[(u64, u64, u64, u64)]) -> Vec<Option<Verdict>> {
        let now = Instant::now();
        let mut census = Detector::new(2 * PAUSE, now);
        let judge = |&(sent, received, pending, blocked)| {
            census.judge(
                Tally {
                    sent,
                    received,
                    pending,
                    blocked,
                },
                now,
            )
        };
        waves.iter().map(judge).collect()
    }

    #[test]
    fn a_verdict_needs_two_equal_waves() {
        assert_eq!(
            verdicts(&[(1, 1, 0, 2), (2, 2, 0, 2), (2, 2, 0, 2)]),
            [None, None, Some(Verdict::Deadlock)]
        );
        assert_eq!(
            verdicts(&[(2, 2, 0, 1), (2, 2, 0, 0), (2, 2, 0, 0)]),
            [None, None, Some(Verdict::Finished)]
        );
    }

    #[test]
    fn frames_under_way_are_no_deadlock() {
        assert_eq!(
            verdicts(&[(2, 1, 0, 2); 3]),
            [None, None, Some(Verdict::FabricFailed)]
        );
        assert_eq!(
            verdicts(&[(2, 2, 1, 2); 3]),
            [None, None, Some(Verdict::FabricFailed)]
        );
    }
}
