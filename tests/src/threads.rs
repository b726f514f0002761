//! Several threads of each rank send, receive and await on one communicator.

use fastrand::Rng;
use pollster::block_on;
use rmpi::op::Sum;
use rmpi::{Any, Comm, Result, SharedComm, Tag};

use crate::numbers;

const THREADS: u32 = 8;
/// Any thread may take a message with this tag.
const COMMON: Tag = Tag(THREADS);

/// Each thread makes `rounds` exchanges of up to `max_bytes`, in ways drawn from `seed`.
pub fn mix(world: &Comm, seed: u64, rounds: usize, max_bytes: usize) -> Result<()> {
    let shared = world.share()?;
    let own: Vec<SharedComm> = (0..THREADS)
        .map(|_| shared.duplicate())
        .collect::<Result<_>>()?;
    std::thread::scope(|scope| {
        let spawn = |(thread, own)| {
            let shared = &shared;
            scope.spawn(move || {
                let random = &mut Rng::with_seed(seed * 100 + u64::from(thread));
                let len = |random: &mut Rng| {
                    1 + random.usize(..=max_bytes / 8) / [1, 100, 10_000][random.usize(..3)]
                };
                for _ in 0..rounds / 8 {
                    share_out(shared, len(random))?;
                }
                (0..rounds).try_for_each(|round| match random.u8(..8) {
                    0 => sum(own, round, len(random), random),
                    _ => exchange(shared, Tag(thread), round, len(random), random),
                })
            })
        };
        let threads: Vec<_> = (0..).zip(&own).map(spawn).collect();
        // The rank's first communicator stays usable beside them.
        for round in 0..rounds / 4 {
            assert_eq!(world.allreduce_one(round, Sum)?, round * world.size());
        }
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

fn exchange(comm: &SharedComm, tag: Tag, round: usize, len: usize, random: &mut Rng) -> Result<()> {
    let distance = random.usize(..comm.size());
    let to = (comm.rank() + distance) % comm.size();
    let from = (comm.rank() + comm.size() - distance) % comm.size();
    let data = |rank: usize| numbers(rank * 1000 + tag.0 as usize * 100_000 + round, len);
    let (mine, mut got) = (data(comm.rank()), vec![0; len]);
    match random.u8(..6) {
        0 => drop(comm.sendrecv(to, &mine, from, &mut got, tag)?),
        1 => {
            let receive = comm.start_recv(from, tag, got)?;
            comm.send(to, tag, &mine)?;
            got = block_on(receive)?.0;
        }
        2 => {
            let send = comm.start_send(to, tag, mine)?;
            got = comm.recv_vec(from, tag)?.0;
            block_on(send)?;
        }
        3 => {
            drop(comm.start_send_value(to, tag, &mine)?);
            got = block_on(comm.start_recv_value(from, tag)?)?.0;
        }
        4 => got = comm.sendrecv_value(to, &mine, from, tag)?.0,
        _ => comm.scope(|s| {
            s.irecv(from, tag, &mut got);
            s.issend(to, tag, &mine);
            Ok(())
        })?,
    }
    assert!(
        got == data(from),
        "{len} numbers from rank {from}, {tag:?}, round {round}"
    );
    Ok(())
}

/// Threads wait at once for messages whose lengths they do not know.
fn share_out(comm: &SharedComm, len: usize) -> Result<()> {
    let send = comm.start_send((comm.rank() + 1) % comm.size(), COMMON, numbers(len, len))?;
    let got = comm.recv_vec::<u64>(Any, COMMON)?.0;
    assert!(got == numbers(got.len(), got.len()));
    // No thread of the receiver need come for it before this one goes on.
    drop(send);
    Ok(())
}

fn sum(comm: &SharedComm, round: usize, len: usize, random: &mut Rng) -> Result<()> {
    let mut data = vec![round + comm.rank(); len];
    match random.u8(..3) {
        0 => comm.allreduce(&mut data, Sum)?,
        1 => comm.allreduce(&mut data, |a: usize, b: usize| a + b)?,
        _ => data = block_on(comm.start_allreduce(data, |a: usize, b: usize| a + b)?)?,
    }
    assert!(data == vec![(0..comm.size()).map(|rank| round + rank).sum(); len]);
    Ok(())
}
