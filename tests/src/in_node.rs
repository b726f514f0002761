//! Collectives on a communicator that has earned its shared areas.

use fastrand::Rng;
use rmpi::op::Sum;
use rmpi::{Comm, Result};

use crate::numbers;

/// More calls than it takes.
pub fn earn_areas(comm: &Comm<impl rmpi::Access>) -> Result<()> {
    (0..40).try_for_each(|_| comm.barrier())
}

/// It is not even associative, so only the promised tree gives the expected result.
fn mix(left: [u64; 3], right: [u64; 3]) -> [u64; 3] {
    [0, 1, 2].map(|it| (left[it].rotate_left(7) ^ right[it]).wrapping_mul(0x2545_f491_4f6c_dd1d))
}

fn tree(values: &[[u64; 3]]) -> [u64; 3] {
    match values.split_at(values.len().next_power_of_two() / 2) {
        ([], [one]) => *one,
        (left, right) => mix(tree(left), tree(right)),
    }
}

/// Makes calls of random kinds and lengths back to back, so that each uses buffers that the last has just left.
pub fn random_calls(comm: &Comm, random: &mut Rng, calls: usize, max_bytes: usize) -> Result<()> {
    let (me, size) = (comm.rank(), comm.size());
    for call in 0..calls {
        let len = random.usize(..=max_bytes / 24) >> random.u8(..12).saturating_sub(3);
        let root = random.usize(..size);
        let item = |rank: usize, index: usize| [call, rank, index].map(|it| it as u64 + 1);
        let items = |rank: usize| (0..len).map(|index| item(rank, index)).collect::<Vec<_>>();
        let is_reduced = |result: &[[u64; 3]], start: usize| {
            // A stride keeps the reference quick with many ranks.
            (0..result.len()).rev().step_by(1 + size / 4).all(|index| {
                let values: Vec<_> = (0..size).map(|rank| item(rank, start + index)).collect();
                result[index] == tree(&values)
            })
        };
        let mut counts: Vec<usize> = (0..size).map(|_| random.usize(..=len / size)).collect();
        counts[root] += len - counts.iter().sum::<usize>();
        let start: usize = counts[..me].iter().sum();
        let mut data = items(me);
        match random.u8(..7) {
            0 => comm.barrier()?,
            1 => {
                comm.broadcast(root, &mut data)?;
                assert!(data == items(root), "call {call}");
            }
            2 => {
                comm.allreduce(&mut data, mix)?;
                assert!(is_reduced(&data, 0), "call {call}");
            }
            3 => {
                comm.reduce(root, &mut data, mix)?;
                assert!(me != root || is_reduced(&data, 0), "call {call}");
            }
            4 => {
                let mut mine = vec![[0; 3]; counts[me]];
                comm.reduce_scatterv(&data, &counts, &mut mine, mix)?;
                assert!(is_reduced(&mine, start), "call {call}");
            }
            5 => {
                comm.allgatherv(&items(0)[start..][..counts[me]], &mut data, &counts)?;
                assert!(data == items(0), "call {call}");
            }
            _ => {
                let (input, mut sums) = (numbers(call, 3 * len), vec![0; 3 * len]);
                comm.allreduce_into(&input, &mut sums, Sum)?;
                let expected = input.iter().map(|it| it.wrapping_mul(size as u64));
                assert!(expected.eq(sums), "call {call}");
            }
        }
    }
    Ok(())
}
