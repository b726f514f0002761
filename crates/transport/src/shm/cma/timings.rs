//! Finds out whether one kind of message comes faster by CMA or through bounce buffers.
//!
//! No threshold can tell. CMA's one copy is several times slower than two ordinary ones on some processors and faster
//! on others, and it depends on which cache the program has left its data in. So the receiver times the method in use,
//! and now and then tries the other.

use crate::tuning::{CMA_COLD_FACTOR, CMA_TRIAL_PERIODS, SAMPLES};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Method {
    Cma,
    BounceBuffers,
}

impl Method {
    fn other(self) -> Self {
        match self {
            Self::Cma => Self::BounceBuffers,
            Self::BounceBuffers => Self::Cma,
        }
    }
}

pub struct Timings {
    /// The latest costs of each method, newest first.
    samples: [[u64; SAMPLES]; 2],
    in_use: Method,
    /// Messages until the next trial, and then those that the trial has left.
    until_trial: u32,
    left_in_trial: usize,
    period: u32,
}

impl Default for Timings {
    fn default() -> Self {
        Self {
            samples: [[u64::MAX; SAMPLES]; 2],
            in_use: Method::BounceBuffers,
            until_trial: SAMPLES as u32,
            left_in_trial: 0,
            period: *CMA_TRIAL_PERIODS.start(),
        }
    }
}

impl Timings {
    /// Interrupts, page faults and a sender that pauses only ever add, so the least sample is the truest.
    fn least(&self, method: Method) -> u64 {
        self.samples[method as usize]
            .into_iter()
            .fold(u64::MAX, u64::min)
    }

    /// The cost of each method for the next message. The one on trial is said to cost nothing.
    pub fn quote(&mut self) -> [u64; 2] {
        if self.left_in_trial == 0 && self.least(self.in_use.other()) < self.least(self.in_use) {
            self.in_use = self.in_use.other();
            // The costs may still be changing, as they are over a program's first messages.
            self.until_trial = *CMA_TRIAL_PERIODS.start();
            self.period = self.until_trial;
        }
        if self.until_trial == 0 {
            self.samples[self.in_use.other() as usize] = [u64::MAX; SAMPLES];
            self.left_in_trial = SAMPLES;
            self.until_trial = self.period;
            self.period = (4 * self.period).min(*CMA_TRIAL_PERIODS.end());
        }
        let mut costs = [Method::Cma, Method::BounceBuffers].map(|it| self.least(it).max(1));
        if self.left_in_trial > 0 {
            self.left_in_trial -= 1;
            costs[self.in_use.other() as usize] = 0;
        } else {
            self.until_trial -= 1;
        }
        costs
    }

    pub fn record(&mut self, method: Method, cost: u64) {
        let samples = &mut self.samples[method as usize];
        samples.rotate_right(1);
        samples[0] = cost;
        if self.least(method) / CMA_COLD_FACTOR > self.least(self.in_use) {
            self.left_in_trial = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cheaper(timings: &mut Timings) -> Method {
        match timings.quote() {
            [cma, bounce] if cma < bounce => Method::Cma,
            _ => Method::BounceBuffers,
        }
    }

    #[test]
    fn it_follows_the_cheaper_method_through_noise_and_changes() {
        const MESSAGES: u64 = 20_000;
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut costs = Timings::default();
            for (cma, bounce) in [(40, 10), (10, 20), (30, 20), (10, 20), (10, 7)] {
                let mut total = 0;
                for _ in 0..MESSAGES {
                    let method = cheaper(&mut costs);
                    let cost = if method == Method::Cma { cma } else { bounce };
                    // A tenth of the timings are spoiled.
                    costs.record(
                        method,
                        if random.u8(..10) == 0 {
                            20 * cost
                        } else {
                            cost
                        },
                    );
                    total += cost;
                }
                let best = MESSAGES * u64::min(cma, bounce);
                assert!(
                    100 * total < 115 * best,
                    "seed {seed}, costs {cma} and {bounce}: {total} against {best}"
                );
            }
        }
    }

    #[test]
    fn a_clear_loser_gets_one_message_a_trial() {
        let mut costs = Timings::default();
        let is_tried = |_: &u32| {
            let method = cheaper(&mut costs);
            costs.record(method, if method == Method::Cma { 40 } else { 10 });
            method == Method::Cma
        };
        assert_eq!(
            (0..400).filter(is_tried).collect::<Vec<_>>(),
            [3, 20, 85, 342]
        );
    }
}
