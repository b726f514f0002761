//! Work stealing. Rank 0 starts with all the tasks. A rank that runs out takes half of another's, while that one computes.

use std::ops::Range;

use rmpi::{Result, Target, op::Sum};

const TASKS: u64 = 500;
const NUMBERS_PER_TASK: u64 = 100;

/// Takes tasks from the end of a rank's queue, which is the two bounds of a range. `share` says how many of all.
fn take(queue: &Target<u64>, share: impl Fn(u64) -> u64) -> Result<Range<u64>> {
    queue.exclusive(|queue| {
        let mut bounds = [0; 2];
        queue.get(0, &mut bounds)?;
        let [start, end] = bounds;
        let cut = end - share(end - start);
        queue.put(1, &[cut])?;
        Ok(cut..end)
    })
}

fn primes_in(task: u64) -> usize {
    let is_prime = |&number: &u64| number > 1 && (2..=number.isqrt()).all(|it| number % it != 0);
    (task * NUMBERS_PER_TASK..(task + 1) * NUMBERS_PER_TASK)
        .filter(is_prime)
        .count()
}

fn main() -> Result<()> {
    rmpi::run(|world| {
        let (me, size) = (world.rank(), world.size());
        let mut queues = world.window::<u64>(2)?;
        if me == 0 {
            queues.local_mut()?[1] = TASKS;
        }
        let primes = queues.epoch(|queues| {
            let (mine, mut primes) = (queues.at(me), 0);
            'work: loop {
                while let Some(task) = take(&mine, |left| left.min(1))?.next() {
                    primes += primes_in(task);
                }
                for victim in (me + 1..size).chain(0..me) {
                    let loot = take(&queues.at(victim), |left| left / 2)?;
                    if !loot.is_empty() {
                        mine.exclusive(|mine| mine.put(0, &[loot.start, loot.end]))?;
                        continue 'work;
                    }
                }
                // Every rank finishes its own queue, so no task is lost if this one stops.
                return Ok(primes);
            }
        })?;
        let primes = world.allreduce_one(primes, Sum)?;
        if me == 0 {
            println!("{primes} primes below {}", TASKS * NUMBERS_PER_TASK);
        }
        Ok(())
    })
}
