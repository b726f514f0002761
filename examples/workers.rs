//! A manager deals out tasks to whichever worker is free. Tasks and answers are ordinary Rust values.

use std::ops::Range;

use rmpi::{Any, Comm, Result, Tag};
use serde::{Deserialize, Serialize};

const MANAGER: usize = 0;
const LIMIT: u32 = 50_000;

#[derive(Serialize, Deserialize)]
enum Task {
    FindPrimes(Range<u32>),
    Stop,
}

fn primes(numbers: Range<u32>) -> Vec<u32> {
    numbers
        .filter(|&number| {
            number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
        })
        .collect()
}

/// An answer, even an empty one, is also the request for the next task.
fn work(world: &Comm) -> Result<()> {
    let mut answer = Vec::new();
    loop {
        world.send_value(MANAGER, Tag(0), &answer)?;
        match world.recv_value(MANAGER, Tag(0))?.0 {
            Task::FindPrimes(numbers) => answer = primes(numbers),
            Task::Stop => return Ok(()),
        }
    }
}

fn manage(world: &Comm) -> Result<()> {
    let mut tasks = (0..LIMIT).step_by(1000).map(|start| start..start + 1000);
    let mut found = Vec::new();
    let mut workers = world.size() - 1;
    while workers > 0 {
        let (answer, status) = world.recv_value::<Vec<u32>>(Any, Tag(0))?;
        found.extend(answer);
        let task = tasks.next().map_or(Task::Stop, Task::FindPrimes);
        workers -= usize::from(matches!(task, Task::Stop));
        world.send_value(status.source, Tag(0), &task)?;
    }
    // With no workers, the manager is left with all of it.
    found.extend(tasks.flat_map(primes));
    found.sort();
    assert_eq!(found, primes(0..LIMIT));
    println!("there are {} primes below {LIMIT}", found.len());
    Ok(())
}

fn main() -> Result<()> {
    rmpi::run(|world| {
        if world.rank() == MANAGER {
            manage(world)
        } else {
            work(world)
        }
    })
}
