//! Finds out whether one kind of message from one rank of the node is better staged or copied by the kernel.
//!
//! No threshold can tell. The kernel's single copy is several times slower than two ordinary ones on some processors
//! and faster on others, and it depends on which cache the program has left its data in. So the receiver times both
//! ways now and then, and grants the sender a number of direct messages. When those are used up it times them again.

use crate::tuning::{DIRECT_COLD, DIRECT_GRANTS, DIRECT_PAUSES, DIRECT_SAMPLES};

/// The latest costs of one way, in the receiver's seconds for each byte.
#[derive(Default)]
struct Costs {
    latest: [f32; DIRECT_SAMPLES],
    count: usize,
}

impl Costs {
    fn note(&mut self, cost: f32) {
        self.latest[self.count % DIRECT_SAMPLES] = cost;
        self.count += 1;
    }

    /// Interrupts and page faults only ever add.
    fn least(&self) -> f32 {
        self.latest
            .iter()
            .take(self.count)
            .copied()
            .fold(f32::INFINITY, f32::min)
    }
}

#[derive(Default)]
pub struct Contest {
    staged: Costs,
    direct: Costs,
    is_granted: bool,
    /// How many timings of staging in a row have confirmed a win.
    confirmations: usize,
    trials_since_win: usize,
    /// Staged messages to let pass before any is timed.
    pause: u32,
}

impl Contest {
    /// Says whether to time a staged message that has begun to arrive.
    pub fn should_time(&mut self) -> bool {
        self.pause = self.pause.saturating_sub(1);
        self.pause == 0
    }

    /// Takes the cost of a staged message, and gives the sender's new grant if it has one. A trial gets `trials`.
    pub fn on_staged(&mut self, cost: f32, trials: usize) -> Option<usize> {
        // Many may have begun before the first three ended.
        (self.pause == 0).then(|| self.staged.note(cost))?;
        self.staged
            .count
            .is_multiple_of(DIRECT_SAMPLES)
            .then_some(())?;
        // The grant that has just run out was trial enough.
        let trials = if self.is_granted && self.direct.count >= DIRECT_SAMPLES {
            0
        } else {
            trials
        };
        // Each win earns one grant, so a sender that has stopped using them is soon left in peace.
        let has_won = std::mem::take(&mut self.direct).least() < self.staged.least();
        self.confirmations = if has_won {
            (self.confirmations + 1).min(DIRECT_GRANTS.len() - 1)
        } else {
            0
        };
        Some(self.decide(has_won).max(trials))
    }

    /// The same for a direct message.
    pub fn on_direct(&mut self, cost: f32) -> Option<usize> {
        self.direct.note(cost);
        if self.is_granted && self.direct.count >= DIRECT_GRANTS[self.confirmations] {
            self.pause = 0;
            return None;
        }
        let has_won = self.direct.least() < self.staged.least();
        let is_news =
            has_won != self.is_granted && (has_won || self.direct.count >= DIRECT_SAMPLES);
        if is_news {
            return Some(self.decide(has_won));
        }
        let may_yet_win = !has_won
            && self.direct.count < DIRECT_SAMPLES
            && cost < DIRECT_COLD * self.staged.least();
        (may_yet_win && !self.is_granted).then(|| DIRECT_SAMPLES - self.direct.count)
    }

    fn decide(&mut self, has_won: bool) -> usize {
        self.trials_since_win = if has_won {
            0
        } else {
            (self.trials_since_win + 1).min(DIRECT_PAUSES.len() - 1)
        };
        (self.is_granted, self.pause) = (has_won, DIRECT_PAUSES[self.trials_since_win]);
        if has_won {
            DIRECT_GRANTS[self.confirmations].saturating_sub(self.direct.count)
        } else {
            0
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Sends 20,000 messages at each pair of a staged and a direct cost, with `window` under way and, if there are
    /// several `trials`, a tenth of the timings spoiled. Gives each phase's time over the least possible.
    fn regrets(seed: u64, window: usize, trials: usize, phases: &[(f32, f32)]) -> Vec<f32> {
        let (mut random, mut contest) = (fastrand::Rng::with_seed(seed), Contest::default());
        let (mut grant, mut under_way) = (0usize, VecDeque::new());
        let run = |&(staged, direct): &(f32, f32)| {
            let mut total = 0.0;
            for _ in 0..20_000 {
                while under_way.len() < window {
                    under_way.push_back(grant > 0);
                    grant = grant.saturating_sub(1);
                }
                let noise = if trials > 1 && random.u8(..10) == 0 {
                    20.0
                } else {
                    1.0
                };
                let (cost, news) = match under_way.pop_front().unwrap() {
                    true => (direct, contest.on_direct(direct * noise)),
                    false => (
                        staged,
                        contest
                            .should_time()
                            .then(|| contest.on_staged(staged * noise, trials))
                            .flatten(),
                    ),
                };
                (total, grant) = (total + cost, news.unwrap_or(grant));
            }
            total / 20_000.0 / staged.min(direct)
        };
        phases.iter().map(run).collect()
    }

    #[test]
    fn a_single_trial_is_extended_only_if_it_may_have_been_cold() {
        let grants = |direct: &[f32]| {
            let mut contest = Contest::default();
            assert_eq!(
                [1.0; 3].map(|cost| contest.on_staged(cost, 1)),
                [None, None, Some(1)]
            );
            direct
                .iter()
                .map(|&cost| contest.on_direct(cost))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            grants(&[1.2, 1.4, 0.6]),
            [Some(2), Some(1), Some(DIRECT_GRANTS[0] - 3)]
        );
        assert_eq!(grants(&[1.2, 1.2, 1.2]), [Some(2), Some(1), None]);
        assert_eq!(grants(&[4.0]), [None]);
    }

    #[test]
    fn a_win_over_cold_messages_is_soon_undone() {
        let (mut contest, mut grant, mut direct_messages) = (Contest::default(), 0, 0);
        for staged in [5.0, 2.5, 1.8].into_iter().chain([1.0; 60]) {
            let news = if grant > 0 {
                (grant, direct_messages) = (grant - 1, direct_messages + 1);
                contest.on_direct(1.5)
            } else {
                contest
                    .should_time()
                    .then(|| contest.on_staged(staged, DIRECT_SAMPLES))
                    .flatten()
            };
            grant = news.unwrap_or(grant);
        }
        assert_eq!(direct_messages, DIRECT_GRANTS[0]);
    }

    #[test]
    fn it_follows_the_cheaper_way_through_noise_and_changes() {
        for (seed, window) in (0..20).zip([1, 64].into_iter().cycle()) {
            let phases = [(1.0, 4.0), (2.0, 1.0), (2.0, 3.0), (2.0, 1.0), (0.7, 1.0)];
            let regrets = [1, DIRECT_SAMPLES]
                .map(|trials| regrets(seed, window, trials, &phases))
                .concat();
            assert!(
                regrets.iter().all(|&regret| regret < 1.15),
                "seed {seed}: {regrets:?}"
            );
        }
    }
}
