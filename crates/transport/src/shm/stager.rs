//! Copies payloads into the arena, through the cache or past it, whichever is faster at the moment.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as streaming ones. Between cores that do not,
//! each line must first be won back from its last reader, and streaming stores are more than twice as fast. A guest is
//! not told which it has, and its host may move it, so now and then one piece is timed each way.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::cache::LINE_BYTES;
use crate::tuning::{
    SHM_MAX_PIECE_BYTES, SHM_PIECES_PER_TRIAL, SHM_STREAMING_BYTES, SHM_STREAMING_HANDICAP,
    SHM_TRIALS_TO_SWITCH,
};
use crate::{RawSpan, RawSpanMut};

pub struct Stager {
    is_streaming: bool,
    pieces_until_trial: u32,
    /// In the middle of a trial, the seconds a byte that the usual way took.
    usual_cost: Option<f64>,
    trials_lost: u32,
}

impl Stager {
    /// The first trial waits until the receivers have read all of an arena of this length. Until then it is cold.
    pub fn new(arena_bytes: usize) -> Self {
        let pieces_until_trial = (arena_bytes / SHM_MAX_PIECE_BYTES) as u32;
        Self {
            is_streaming: false,
            pieces_until_trial,
            usual_cost: None,
            trials_lost: 0,
        }
    }

    /// `target` has the length of `source`.
    #[inline]
    pub fn copy(&mut self, target: RawSpanMut, source: RawSpan) {
        if source.len() < SHM_STREAMING_BYTES || !cfg!(target_arch = "x86_64") {
            return target.copy_from(source);
        }
        if self.pieces_until_trial == 0 {
            return self.copy_on_trial(target, source);
        }
        self.pieces_until_trial -= 1;
        if self.is_streaming {
            target.stream_from(source)
        } else {
            target.copy_from(source)
        }
    }

    /// Whether the receivers seem to share no cache with this rank.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    #[cold]
    fn copy_on_trial(&mut self, target: RawSpanMut, source: RawSpan) {
        let time = if self.streams_next() {
            // The receiver will have to read from memory, and the slower of the two ranks sets the pace.
            timed(|| target.stream_from(source)).max(timed(|| touch(target.span())))
        } else {
            timed(|| target.copy_from(source))
        };
        self.judge(time.as_secs_f64() / source.len() as f64);
    }

    fn streams_next(&self) -> bool {
        self.is_streaming != self.usual_cost.is_some()
    }

    /// Takes the cost of one half of a trial.
    fn judge(&mut self, cost: f64) {
        let Some(usual) = self.usual_cost.take() else {
            return self.usual_cost = Some(cost);
        };
        let (cached, streamed) = if self.is_streaming {
            (cost, usual)
        } else {
            (usual, cost)
        };
        let has_lost = self.is_streaming != (streamed * SHM_STREAMING_HANDICAP < cached);
        self.trials_lost = if has_lost { self.trials_lost + 1 } else { 0 };
        if self.trials_lost == SHM_TRIALS_TO_SWITCH {
            (self.is_streaming, self.trials_lost) = (!self.is_streaming, 0);
        }
        if self.trials_lost == 0 {
            self.pieces_until_trial = SHM_PIECES_PER_TRIAL;
        }
    }
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Reads a byte of each line.
fn touch(bytes: RawSpan) {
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
    fn it_follows_a_lasting_change_but_not_one_slow_piece() {
        let mut stager = Stager::new(0);
        let mut trial = |cached: f64, streamed: f64| {
            (0..2).for_each(|_| {
                stager.judge(if stager.streams_next() {
                    streamed
                } else {
                    cached
                })
            });
            stager.is_streaming
        };
        let (near, far) = ((1.0, 2.0), (5.0, 2.0));
        let costs = [
            near, far, far, near, far, far, far, near, far, near, near, near, far, far, near,
        ];
        let streaming: Vec<u8> = costs
            .iter()
            .map(|&(cached, streamed)| trial(cached, streamed).into())
            .collect();
        assert_eq!(streaming, [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0]);
        assert!(
            !(0..10).any(|_| trial(1.4, 1.0)),
            "a narrow win is not enough"
        );
    }

    #[test]
    fn no_trial_is_made_on_a_cold_arena() {
        let (mut stager, mut memory) = (
            Stager::new(8 * SHM_MAX_PIECE_BYTES),
            vec![0u8; 2 * SHM_MAX_PIECE_BYTES],
        );
        // SAFETY: the memory outlives the copies.
        let whole = unsafe { RawSpanMut::of(&mut memory) };
        let first_trial = (0..20).position(|_| {
            stager.copy(
                whole.part(SHM_MAX_PIECE_BYTES..whole.len()),
                whole.span().first(SHM_MAX_PIECE_BYTES),
            );
            stager.usual_cost.is_some()
        });
        assert_eq!(first_trial, cfg!(target_arch = "x86_64").then_some(8));
    }
}
