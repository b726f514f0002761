//! Every collective against a serial reference.

use fastrand::Rng;
use rmpi::op::{BitXor, Max, Sum};
use rmpi::{Comm, Result};

use crate::numbers;

/// An affine map of 32-bit numbers after another, each packed in 64 bits. It is associative and does not commute.
fn compose(first: u64, second: u64) -> u64 {
    let ([a, b], [c, d]): ([u32; 2], [u32; 2]) = (bytemuck::cast(first), bytemuck::cast(second));
    bytemuck::cast([
        (a | 1).wrapping_mul(c | 1),
        b.wrapping_mul(c | 1).wrapping_add(d),
    ])
}

fn serial(ranks: usize, len: usize, op: impl Fn(u64, u64) -> u64) -> Vec<u64> {
    (1..ranks).fold(numbers(0, len), |so_far, rank| {
        so_far
            .into_iter()
            .zip(numbers(rank, len))
            .map(|(a, b)| op(a, b))
            .collect()
    })
}

pub fn all_match_their_references(comm: &Comm, random: &mut Rng, max_bytes: usize) -> Result<()> {
    comm.barrier()?;
    // In elements, on both sides of the thresholds between algorithms.
    for len in [0, 1, 32, 33, 600, 2049, 17_000, 40_000 * comm.size()]
        .into_iter()
        .filter(|len| len * 8 <= max_bytes)
    {
        let root = random.usize(..) % comm.size();
        reductions(comm, root, len)?;
        let mut data = numbers(comm.rank(), len);
        comm.broadcast(root, &mut data)?;
        assert!(data == numbers(root, len), "broadcast of {len}");
        if len * 8 * comm.size() <= max_bytes {
            parts(comm, root, &vec![len; comm.size()], true)?;
            let mut uneven = random.fork();
            parts(
                comm,
                root,
                &(0..comm.size())
                    .map(|_| uneven.usize(..=len) * uneven.usize(..2))
                    .collect::<Vec<_>>(),
                false,
            )?;
        }
    }
    let root = comm.size() / 2;
    let words = |rank: usize| ("é".repeat(rank), Some(rank));
    let mut value = words(comm.rank());
    let all = (0..comm.size()).map(words).collect::<Vec<_>>();
    assert_eq!(comm.allgather_value(&value)?, all);
    assert_eq!(
        comm.gather_value(root, &value)?,
        (comm.rank() == root).then_some(all)
    );
    comm.broadcast_value(root, &mut value)?;
    assert_eq!(value, words(root));
    Ok(())
}

fn reductions(comm: &Comm, root: usize, len: usize) -> Result<()> {
    let me = comm.rank();
    let size = comm.size();
    let mine = numbers(comm.rank(), len);
    let composed = serial(size, len, compose);
    let summed = serial(size, len, u64::wrapping_add);
    let check = |name: &str, call: &dyn Fn(&mut [u64]) -> Result<()>, expected: &[u64]| {
        let mut data = mine.clone();
        call(&mut data).map(|()| {
            assert!(
                data == expected,
                "{name} of {len} on rank {me} of {size}, root {root}"
            )
        })
    };
    check("allreduce", &|data| comm.allreduce(data, Sum), &summed)?;
    check(
        "allreduce_into",
        &|data| comm.allreduce_into(&mine, data, compose),
        &composed,
    )?;
    check(
        "reduce",
        &|data| comm.reduce(root, data, compose),
        if me == root { &composed } else { &mine },
    )?;
    check(
        "reduce",
        &|data| comm.reduce(root, data, Sum),
        if me == root { &summed } else { &mine },
    )?;
    check(
        "scan",
        &|data| comm.scan(data, compose),
        &serial(me + 1, len, compose),
    )?;
    check(
        "exclusive_scan",
        &|data| comm.exclusive_scan(data, Max),
        &serial(me, len, u64::max),
    )?;

    let [mut first, mut second, mut third] = [(); 3].map(|()| mine.clone());
    comm.scope(|s| {
        let reduction = s.iallreduce(&mut first, compose);
        let barrier = s.ibarrier();
        s.ibroadcast(root, &mut second);
        s.iallreduce(&mut third, Sum);
        assert_eq!(comm.allreduce_one(1, Sum)?, size);
        assert!(
            s.wait_any(&[&reduction, &barrier])? < 2 && reduction.wait()? == composed,
            "iallreduce of {len}"
        );
        Ok(())
    })?;
    assert!(
        second == numbers(root, len) && third == summed,
        "non-blocking collectives of {len}"
    );
    Ok(())
}

/// The collectives that deal in parts, with the even or the variable-count form.
fn parts(comm: &Comm, root: usize, counts: &[usize], is_even: bool) -> Result<()> {
    let me = comm.rank();
    let size = comm.size();
    let mine = numbers(me, counts[me]);
    let all = (0..size)
        .flat_map(|rank| numbers(rank, counts[rank]))
        .collect::<Vec<_>>();
    let check = |name: &str, call: &dyn Fn(&mut [u64]) -> Result<()>, expected: &[u64]| {
        let mut out = vec![0; expected.len()];
        call(&mut out).map(|()| {
            assert!(
                out == expected,
                "{name} of {counts:?} on rank {me}, root {root}"
            )
        })
    };
    let (at_root, root_counts) = if me == root {
        (&all[..], counts)
    } else {
        Default::default()
    };
    check(
        "gather",
        &|out| {
            if is_even {
                comm.gather(root, &mine, out)
            } else {
                comm.gatherv(root, &mine, out, root_counts)
            }
        },
        at_root,
    )?;
    check(
        "scatter",
        &|out| {
            if is_even {
                comm.scatter(root, at_root, out)
            } else {
                comm.scatterv(root, at_root, root_counts, out)
            }
        },
        &mine,
    )?;
    check(
        "allgather",
        &|out| {
            if is_even {
                comm.allgather(&mine, out)
            } else {
                comm.allgatherv(&mine, out, counts)
            }
        },
        &all,
    )?;

    let input = numbers(me, all.len());
    let own = counts[..me].iter().sum::<usize>()..counts[..=me].iter().sum();
    match is_even {
        true => check(
            "reduce_scatter",
            &|out| comm.reduce_scatter(&input, out, compose),
            &serial(size, all.len(), compose)[own],
        )?,
        false => check(
            "reduce_scatterv",
            &|out| comm.reduce_scatterv(&input, counts, out, BitXor),
            &serial(size, all.len(), |a, b| a ^ b)[own],
        )?,
    }

    let part = |from: usize, to: usize| numbers(from * size + to, counts[(from + 2 * to) % size]);
    let (sent, received): (Vec<_>, Vec<_>) = (0..size)
        .map(|peer| (part(me, peer), part(peer, me)))
        .unzip();
    let [sent_counts, received_counts] =
        [&sent, &received].map(|parts| parts.iter().map(Vec::len).collect::<Vec<_>>());
    let exchange = |out: &mut [u64]| {
        if is_even {
            comm.alltoall(&sent.concat(), out)
        } else {
            comm.alltoallv(&sent.concat(), &sent_counts, out, &received_counts)
        }
    };
    check("alltoall", &exchange, &received.concat())
}

/// The promised tree: split at the largest power of two below the number of ranks.
fn tree(terms: &[f64]) -> f64 {
    match terms.split_at(terms.len().next_power_of_two() / 2) {
        ([], only) => only[0],
        (left, right) => tree(left) + tree(right),
    }
}

pub fn sums_have_the_bits_of_one_tree(comm: &Comm, seed: u64, max_bytes: usize) -> Result<()> {
    const KINDS: usize = 61;
    let mut random = Rng::with_seed(seed);
    let mut term = |_| (random.f64() - 0.5) * 10f64.powi(random.i32(-8..8));
    let terms: Vec<Vec<f64>> = (0..KINDS)
        .map(|_| (0..comm.size()).map(&mut term).collect())
        .collect();
    let sums: Vec<u64> = terms.iter().map(|terms| tree(terms).to_bits()).collect();
    let is_right = |data: &[f64]| {
        data.iter()
            .zip(sums.iter().cycle())
            .all(|(got, sum)| got.to_bits() == *sum)
    };
    for len in [1, KINDS, 2000, 2049, 70_001]
        .into_iter()
        .filter(|len| len * 8 <= max_bytes)
    {
        let mine: Vec<f64> = terms
            .iter()
            .cycle()
            .take(len)
            .map(|terms| terms[comm.rank()])
            .collect();
        let [mut built_in, mut custom, mut rooted] = [(); 3].map(|()| mine.clone());
        comm.allreduce(&mut built_in, Sum)?;
        comm.allreduce(&mut custom, |a: f64, b: f64| a + b)?;
        comm.reduce(comm.size() - 1, &mut rooted, Sum)?;
        assert!(
            is_right(&built_in)
                && is_right(&custom)
                && (comm.rank() + 1 < comm.size() || is_right(&rooted)),
            "sums of {len}"
        );
    }
    Ok(())
}
