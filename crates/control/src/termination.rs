//! Termination detection: decides from counts of frames whether a job has finished, is deadlocked, or has lost its
//! fabric. This is the four-counter method.
//!
//! A wave asks every rank for its counts, and a rank answers only while it can do nothing but wait. One that computes
//! or is stopped holds the wave up, and so is never taken for dead. Counts only rise, so two waves with the same sums
//! prove that no rank moved between them.

use std::ops::Add;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The pause between waves of a job that is not closing. It costs a sleeping rank four wake-ups a second.
const PAUSE: Duration = Duration::from_millis(250);
/// The pause between waves of a closing job whose sums have not changed, in which the last frames can arrive.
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
    fabric_timeout: Duration,
    is_closing: bool,
    /// When the next wave starts. Absent while one is under way.
    due: Option<Instant>,
    last_sums: Option<Tally>,
    /// For how long waves will have found `last_sums`, if the next one does too.
    unchanged_for: Duration,
}

impl Detector {
    /// `fabric_timeout` is how long frames may be under way while nothing moves.
    pub fn new(fabric_timeout: Duration, now: Instant) -> Self {
        Self {
            fabric_timeout,
            is_closing: false,
            due: Some(now + PAUSE),
            last_sums: None,
            unchanged_for: Duration::ZERO,
        }
    }

    /// Notes that every rank has entered the closing barrier, after which waves follow each other at once.
    pub fn close(&mut self, now: Instant) {
        self.is_closing = true;
        if self.due.is_some() {
            self.due = Some(now);
        }
    }

    /// When to ask [`Self::start_wave`] again.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Whether to start a wave now.
    pub fn start_wave(&mut self, now: Instant) -> bool {
        self.due.take_if(|due| *due <= now).is_some()
    }

    /// Takes the sums of the wave that has come back. No wave follows a verdict.
    pub fn judge(&mut self, sums: Tally, now: Instant) -> Option<Verdict> {
        let unchanged_for = (self.last_sums == Some(sums)).then_some(self.unchanged_for);
        let is_quiet = sums.sent == sums.received && sums.pending == 0;
        let pause = match unchanged_for {
            Some(_) if is_quiet && sums.blocked == 0 => return Some(Verdict::Finished),
            Some(_) if is_quiet => return Some(Verdict::Deadlock),
            Some(time) if time >= self.fabric_timeout => return Some(Verdict::FabricFailed),
            _ if !self.is_closing => PAUSE,
            Some(_) => CLOSING_PAUSE,
            None => Duration::ZERO,
        };
        // Only the pauses count towards the fabric's timeout: a slow wave means a stopped rank, not a dead fabric.
        self.unchanged_for = unchanged_for.unwrap_or_default() + pause;
        self.last_sums = Some(sums);
        self.due = Some(now + pause);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(waves: &[(u64, u64, u64, u64)]) -> Vec<Option<Verdict>> {
        let now = Instant::now();
        let mut detector = Detector::new(2 * PAUSE, now);
        let judge = |&(sent, received, pending, blocked)| {
            detector.judge(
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
