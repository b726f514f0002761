//! Copies payloads into bounce buffers, through the cache or past it, whichever is faster at the moment.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as non-temporal ones. Between cores that do not,
//! each line must first be won back from its last reader, and non-temporal stores are more than twice as fast. A guest
//! is not told which it has, and its host may move it, so now and then one fragment is timed each way.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::prefetch::LINE_BYTES;
use crate::span::{Span, SpanMut};
use crate::tuning::{
    SAMPLES, SHM_FRAGMENTS_PER_TRIAL, SHM_MAX_FRAGMENT_BYTES, SHM_NON_TEMPORAL_BYTES,
    SHM_NON_TEMPORAL_HANDICAP_PERCENT,
};

pub struct CopyIn {
    is_non_temporal: bool,
    fragments_until_trial: u32,
    /// In the middle of a trial, what the stores in use have cost.
    usual_cost: Option<u64>,
    /// Trials in a row that the stores in use have lost.
    trials_lost: usize,
}

impl CopyIn {
    /// The first trial waits until the receivers have read all of a pool of this length. Until then it is cold.
    pub fn new(pool_bytes: usize) -> Self {
        Self {
            is_non_temporal: false,
            fragments_until_trial: (pool_bytes / SHM_MAX_FRAGMENT_BYTES) as u32,
            usual_cost: None,
            trials_lost: 0,
        }
    }

    /// `target` has the length of `source`.
    #[inline]
    pub fn copy(&mut self, target: SpanMut, source: Span) {
        if source.len() < SHM_NON_TEMPORAL_BYTES || !cfg!(target_arch = "x86_64") {
            return target.copy_from(source);
        }
        if self.fragments_until_trial == 0 {
            return self.copy_on_trial(target, source);
        }
        self.fragments_until_trial -= 1;
        if self.is_non_temporal {
            target.copy_non_temporal(source)
        } else {
            target.copy_from(source)
        }
    }

    /// Whether the receivers seem to share no cache with this rank.
    #[inline]
    pub fn are_receivers_far(&self) -> bool {
        self.is_non_temporal
    }

    #[cold]
    fn copy_on_trial(&mut self, target: SpanMut, source: Span) {
        let time = if self.is_next_non_temporal() {
            // The receiver will have to read from memory, and the slower of the two ranks sets the pace.
            timed(|| target.copy_non_temporal(source)).max(timed(|| touch(target.span())))
        } else {
            timed(|| target.copy_from(source))
        };
        self.judge(cost(time, source.len()));
    }

    /// A trial times the stores in use first, and then the others.
    fn is_next_non_temporal(&self) -> bool {
        self.is_non_temporal != self.usual_cost.is_some()
    }

    /// Takes the cost of one half of a trial.
    fn judge(&mut self, cost: u64) {
        let Some(usual) = self.usual_cost.take() else {
            self.usual_cost = Some(cost);
            return;
        };
        let (ordinary, non_temporal) = if self.is_non_temporal {
            (cost, usual)
        } else {
            (usual, cost)
        };
        let non_temporal_wins = non_temporal * SHM_NON_TEMPORAL_HANDICAP_PERCENT < ordinary * 100;
        self.trials_lost = if non_temporal_wins == self.is_non_temporal {
            0
        } else {
            self.trials_lost + 1
        };
        if self.trials_lost == SAMPLES {
            self.is_non_temporal = non_temporal_wins;
            self.trials_lost = 0;
        }
        if self.trials_lost == 0 {
            self.fragments_until_trial = SHM_FRAGMENTS_PER_TRIAL;
        }
    }
}

/// Nanoseconds a MiB. It is an integer, since the program may trap floating-point errors. The cap lets it be scaled.
pub fn cost(time: Duration, bytes: usize) -> u64 {
    ((time.as_nanos() << 20) / bytes.max(1) as u128).min(1 << 48) as u64
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Reads a byte of each line.
fn touch(bytes: Span) {
    black_box(
        (0..bytes.len())
            .step_by(LINE_BYTES)
            .fold(0, |all, offset| all | bytes.read::<u8>(offset)),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_lasting_change_but_not_one_slow_fragment() {
        let mut copy_in = CopyIn::new(0);
        let mut trial = |ordinary: u64, non_temporal: u64| {
            for _ in 0..2 {
                copy_in.judge(if copy_in.is_next_non_temporal() {
                    non_temporal
                } else {
                    ordinary
                });
            }
            copy_in.is_non_temporal
        };
        let near = (10, 20);
        let far = (50, 20);
        let costs = [
            near, far, far, near, far, far, far, near, far, near, near, near, far, far, near,
        ];
        let chosen = costs.map(|(ordinary, non_temporal)| u8::from(trial(ordinary, non_temporal)));
        assert_eq!(chosen, [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0]);
        assert!(
            !(0..10).any(|_| trial(14, 10)),
            "a narrow win is not enough"
        );
    }

    #[test]
    fn no_trial_is_made_on_a_cold_pool() {
        let mut copy_in = CopyIn::new(8 * SHM_MAX_FRAGMENT_BYTES);
        let source = vec![0u8; SHM_MAX_FRAGMENT_BYTES];
        let mut target = source.clone();
        let first_trial = (0..20).position(|_| {
            // SAFETY: the memory outlives the copy.
            copy_in.copy(unsafe { SpanMut::of(&mut target) }, source[..].into());
            copy_in.usual_cost.is_some()
        });
        assert_eq!(first_trial, cfg!(target_arch = "x86_64").then_some(8));
    }
}
