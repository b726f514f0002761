//! Patterns of traffic whose handling by the verbs transport the guests' tests examine.

use std::thread::sleep;
use std::time::Duration;

use rmpi::op::Sum;
use rmpi::{Comm, Error, Result, Tag};

use crate::numbers;

/// Two ranks play pingpong with the same buffers. Returns how often they have registered after the first 20 rounds.
pub fn late_registrations(world: &Comm, bytes: usize) -> Result<u64> {
    let peer = 1 - world.rank();
    let mut message = vec![0; bytes / 8];
    let mut play = |rounds: std::ops::Range<usize>| {
        for round in rounds {
            let expected = numbers(round, message.len());
            if round % 2 == world.rank() {
                message.copy_from_slice(&expected);
                world.send(peer, Tag(0), &message)?;
            } else {
                world.recv(peer, Tag(0), &mut message)?;
                assert!(message == expected, "round {round}");
            }
        }
        Ok::<_, Error>(world.rdma_statistics()?.expect("verbs").registrations)
    };
    let early = play(0..20)?;
    let late = play(20..40)? - early;
    world.allreduce_one(late, Sum)
}

/// A few alltoalls with parts of `bytes`.
pub fn alltoall(world: &Comm, bytes: usize) -> Result<()> {
    let len = bytes / 8;
    let mut output = vec![0; len * world.size()];
    for round in 0..8 {
        world.alltoall(&numbers(round + world.rank(), output.len()), &mut output)?;
        for (rank, part) in output.chunks(len).enumerate() {
            let theirs = numbers(round + rank, output.len());
            assert!(*part == theirs[world.rank() * len..][..len]);
        }
    }
    Ok(())
}

/// Every other rank sends rank 0 `count` messages of `bytes`, while that computes.
pub fn burst_at_a_computing_receiver(world: &Comm, count: usize, bytes: usize) -> Result<()> {
    let len = bytes / 8;
    if world.rank() > 0 {
        return (0..count).try_for_each(|key| world.send(0, Tag(0), &numbers(key, len)));
    }
    for key in 0..count {
        if key % (count / 3) == 0 {
            sleep(Duration::from_secs(1));
        }
        for source in 1..world.size() {
            assert!(world.recv_vec::<u64>(source, Tag(0))?.0 == numbers(key, len));
        }
    }
    Ok(())
}

/// Rank 0 starts a send of `bytes`, and never calls again. The arrival ends the job.
pub fn compute_while_sending(world: &Comm, bytes: usize) -> Result<()> {
    let message = numbers(0, bytes / 8);
    if world.rank() == 0 {
        return world.scope(|scope| {
            let _request = scope.isend(1, Tag(0), &message);
            sleep(Duration::from_secs(600));
            Ok(())
        });
    }
    assert!(world.recv_vec::<u64>(0, Tag(0))?.0 == message);
    Err(Error::other("it has arrived"))
}

/// Rank 0 talks to rank 1 for a while, then at length to rank 2, and then to both. Every message has its number.
pub fn change_partner(world: &Comm) -> Result<()> {
    let partners = [vec![1; 100], vec![2; 1500], [1, 2].repeat(20)].concat();
    for (number, partner) in partners.into_iter().enumerate() {
        if let Some(peer) = [(0, partner), (partner, 0)]
            .into_iter()
            .find_map(|(rank, peer)| (rank == world.rank()).then_some(peer))
        {
            let mut got = [0];
            world.sendrecv(peer, &[number], peer, &mut got, Tag(0))?;
            assert_eq!(got, [number]);
        }
    }
    Ok(())
}
