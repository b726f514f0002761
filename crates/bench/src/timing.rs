//! Times a step that all ranks repeat together.

use std::time::{Duration, Instant};

use rmpi::{Comm, Result, op::Max};

/// Steps are timed in samples at least this long, so that reading the clock does not show.
const MIN_SAMPLE: Duration = Duration::from_micros(20);
const SAMPLES: std::ops::RangeInclusive<usize> = 5..=100_000;

/// The median and the 99th percentile of a step's time in microseconds, each sample taken on its slowest rank.
/// `step` gets its own number, and a sample is a multiple of `period` steps.
pub fn time(
    comm: &Comm,
    budget: Duration,
    period: usize,
    mut step: impl FnMut(u64) -> Result<()>,
) -> Result<(f64, f64)> {
    let mut number = 0;
    let mut run = |samples: usize, steps: usize| {
        let mut times = vec![0.0; samples];
        comm.barrier()?;
        for time in &mut times {
            let start = Instant::now();
            for _ in 0..steps {
                number += 1;
                step(number)?;
            }
            *time = start.elapsed().as_secs_f64();
        }
        comm.allreduce(&mut times, Max)?;
        times.sort_by(f64::total_cmp);
        Ok::<_, rmpi::Error>(times)
    };
    let mut steps = period;
    let estimate = loop {
        match run(2, steps)?[0] {
            time if time < MIN_SAMPLE.as_secs_f64() => steps *= 2,
            time => break time,
        }
    };
    let samples =
        ((budget.as_secs_f64() / estimate) as usize).clamp(*SAMPLES.start(), *SAMPLES.end());
    // The first tenth makes connections and touches memory.
    run(samples / 10, steps)?;
    let times = run(samples, steps)?;
    Ok([50, 99]
        .map(|percent| times[samples * percent / 100] * 1e6 / steps as f64)
        .into())
}
