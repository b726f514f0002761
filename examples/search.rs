//! A breadth-first search for the fewest steps that turn 1 into each number, where a step adds 1 or doubles. Each rank owns
//! a range of the numbers. In a round it sends to a few ranks, and does not know which will send to it.

use std::collections::BTreeMap;

use rmpi::{Result, op::Sum};

const NUMBERS: usize = 100_000;

fn main() -> Result<()> {
    rmpi::run(|world| {
        let owner = |number: usize| number * world.size() / NUMBERS;
        let mut steps = BTreeMap::new();
        let mut reached = Vec::from_iter((owner(1) == world.rank()).then_some(1usize));
        for round in 0.. {
            let mut outgoing = BTreeMap::<usize, Vec<usize>>::new();
            for number in reached {
                if *steps.entry(number).or_insert(round) == round {
                    for next in [number + 1, 2 * number]
                        .into_iter()
                        .filter(|&it| it < NUMBERS)
                    {
                        outgoing.entry(owner(next)).or_default().push(next);
                    }
                }
            }
            if world.allreduce_one(outgoing.len(), Sum)? == 0 {
                break;
            }
            let parts: Vec<_> = outgoing.iter().map(|(&to, part)| (to, &part[..])).collect();
            reached = world
                .sparse_alltoall(&parts)?
                .into_iter()
                .flat_map(|(_, part)| part)
                .collect();
            reached.sort_unstable();
            reached.dedup();
        }
        // Each binary digit after the first takes a doubling, and each 1 among them an addition.
        for (number, &count) in &steps {
            assert_eq!(count, number.ilog2() + number.count_ones() - 1);
        }
        let found = world.allreduce_one(steps.len(), Sum)?;
        if world.rank() == 0 {
            println!("found the way to {found} numbers");
        }
        Ok(())
    })
}
