//! Long messages between neighbours, with fresh contents and irregular timing, so that each way of copying them within
//! a node meets receives that are early, just in time, and late.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rmpi::{Any, Comm, ErrorKind, Result, Tag};

use crate::numbers;

/// The longest message, in numbers, whose send needs no receive.
const BUFFERED: usize = (128 << 10) / 8;

/// Ranks take turns in pairs. The last of an odd number sits out.
pub fn run(world: &Comm, seed: u64, turns: usize) -> Result<()> {
    let me = world.rank();
    let peer = world.rank() ^ 1;
    let mut common = Rng::with_seed(seed);
    let mut own = Rng::with_seed(seed ^ (me as u64 + 1) << 32);
    for turn in (0..turns).filter(|_| peer < world.size()) {
        let len = 2048 + (common.usize(..40_000) >> common.u8(..6));
        let is_sender = common.usize(..2) == me % 2;
        let [mine, theirs] = [me, peer].map(|rank| numbers(2 * turn + rank % 2, len));
        let mut got = vec![0; len + 1];
        world.sendrecv(peer, &[0u8], peer, &mut [0u8], Tag(0))?;
        let until = Instant::now() + Duration::from_nanos(own.u64(..20_000) >> own.u8(..8));
        while Instant::now() < until {}
        match common.u8(..5) {
            0 => drop(world.sendrecv(peer, &mine, peer, &mut got, Tag(1))?),
            1 if len <= BUFFERED => world
                .send(peer, Tag(1), &mine)
                .and(world.recv(peer, Tag(1), &mut got).map(drop))?,
            way if is_sender => {
                // The short message must not overtake, and the long one must be safe from what follows its send.
                let mut mine = mine;
                world
                    .send(peer, Tag(1), &mine)
                    .map(|()| std::hint::black_box(&mut mine).fill(0))?;
                world.send(peer, Tag(2), &[way])?;
                continue;
            }
            way => {
                if way == 2 {
                    let error = world.recv(peer, Any, &mut got[..len - 1]).unwrap_err();
                    assert_eq!(
                        (error.kind(), got[len - 1]),
                        (ErrorKind::Truncated, 0),
                        "seed {seed}, turn {turn}"
                    );
                    got[len - 1] = theirs[len - 1];
                } else {
                    world.recv(peer, Any, &mut got)?;
                }
                assert_eq!(
                    world.recv_vec::<u8>(peer, Any)?.0,
                    [way],
                    "seed {seed}, turn {turn}"
                );
            }
        }
        assert!(
            got[..len] == theirs && got[len] == 0,
            "seed {seed}, turn {turn}"
        );
    }
    if peer < world.size() {
        pause_midway(world, peer)
    } else {
        Ok(())
    }
}

/// A sender posts more than shared memory holds, and then computes. So its receiver runs dry within a message.
fn pause_midway(world: &Comm, peer: usize) -> Result<()> {
    for len in (BUFFERED / 2..BUFFERED).step_by(1000) {
        let messages: Vec<_> = (0..64).map(|index| numbers(index, len)).collect();
        world.sendrecv(peer, &[0u8], peer, &mut [0u8], Tag(0))?;
        if world.rank() < peer {
            world.scope(|scope| {
                messages
                    .iter()
                    .for_each(|message| drop(scope.isend(peer, Tag(1), message)));
                thread::sleep(Duration::from_millis(20));
                Result::Ok(())
            })?;
            continue;
        }
        thread::sleep(Duration::from_millis(10));
        for (index, message) in messages.iter().enumerate() {
            let mut got = vec![0; len];
            assert_eq!(
                world.recv(peer, Tag(1), &mut got)?.bytes,
                size_of_val(&got[..])
            );
            assert!(got == *message, "message {index} of {len} numbers");
        }
    }
    Ok(())
}
