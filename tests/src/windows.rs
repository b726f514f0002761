//! Windows, counters and tables for each node.

use std::time::{Duration, Instant};

use fastrand::Rng;
use rmpi::op::{BitXor, Sum};
use rmpi::{Access, Comm, ErrorKind, Result, Target};

use crate::numbers;

/// The numbers that all ranks raise: atomically, by compare and exchange, and two that are equal outside their lock.
const ADDED: usize = 0;
const EXCHANGED: usize = 1;
const LOCKED: usize = 2;
const FIRST_LANE: usize = 4;
const ROUNDS: usize = 3;
const ACCESSES: usize = 12;

/// Random accesses agree with a sequential model. In an epoch each rank has one lane of each slice to itself.
pub fn accesses_follow_the_model(
    world: &Comm<impl Access>,
    random: &mut Rng,
    window_bytes: usize,
) -> Result<()> {
    let (me, size) = (world.rank(), world.size());
    let lane = (window_bytes / 8 / size).clamp(8, 40_000);
    let len = |rank: usize| (FIRST_LANE + size * lane).max(window_bytes / 8) + rank;
    let mut window = world.window::<u64>(len(me))?;
    let mut model = vec![vec![0u64; size * lane]; size];
    for round in 0..ROUNDS {
        window.epoch(|epoch| {
            for (step, origin) in
                (0..ACCESSES).flat_map(|step| (0..size).map(move |origin| (step, origin)))
            {
                let (rank, count) = (
                    random.usize(..size),
                    random.usize(1..=lane).div_ceil(1 << random.u8(..14)),
                );
                let start = (origin + round) % size * lane + random.usize(..=lane - count);
                let there = (origin == me).then(|| epoch.at(rank));
                let (data, expected) = (numbers(step, count), &mut model[rank][start..][..count]);
                access(there, random.u8(..4), FIRST_LANE + start, &data, expected)?;
            }
            let beyond = epoch
                .at(size - 1)
                .put(len(size - 1) - 1, &[7, 7])
                .unwrap_err();
            assert_eq!(beyond.kind(), ErrorKind::InvalidArgument);
            raise(&epoch.at(round % size))
        })?;
        let mine = window.local_mut()?;
        assert!(mine[FIRST_LANE..][..size * lane] == model[me]);
        assert!(
            mine[FIRST_LANE + size * lane..]
                .last()
                .is_none_or(|&it| it == 0)
        );
        let raised = size * (0..=round).filter(|it| it % size == me).count();
        assert_eq!(mine[..FIRST_LANE], [raised as u64; FIRST_LANE]);
    }

    // A burst that is only completed by the end of its epoch.
    let (next, sent, mut got) = ((me + 1) % size, numbers(me, lane.min(300)), vec![0; lane]);
    let half = FIRST_LANE + lane / 2;
    window.epoch(|epoch| {
        for (index, item) in sent.chunks(1).enumerate().take(lane / 2) {
            epoch.at(next).iput(FIRST_LANE + index, item);
        }
        epoch.at(next).iget(half, &mut got[lane / 2..]);
        Ok(())
    })?;
    assert!(got[lane / 2..] == model[next][lane / 2..lane]);
    let count = sent.len().min(lane / 2);
    assert_eq!(
        window.local_mut()?[FIRST_LANE..][..count],
        numbers((me + size - 1) % size, count)
    );
    Ok(())
}

/// Changes the `model`, and makes the same access if it is this rank's.
fn access(
    there: Option<Target<u64, impl Access>>,
    kind: u8,
    offset: usize,
    data: &[u64],
    model: &mut [u64],
) -> Result<()> {
    if let Some(there) = there {
        let mut got = vec![0; data.len()];
        match kind {
            0 => there.put(offset, data)?,
            1 => there.accumulate(offset, data, BitXor)?,
            2 => assert_eq!(there.fetch_and_op(offset, data[0], Sum)?, model[0]),
            _ => there
                .get(offset, &mut got)
                .map(|()| assert!(got == model))?,
        }
        there.flush()?;
    }
    match kind {
        0 => model.copy_from_slice(data),
        1 => model
            .iter_mut()
            .zip(data)
            .for_each(|(it, item)| *it ^= item),
        2 => model[0] = model[0].wrapping_add(data[0]),
        _ => {}
    }
    Ok(())
}

fn raise(there: &Target<u64, impl Access>) -> Result<()> {
    there.accumulate(ADDED, &[1], Sum)?;
    let mut expected = 0;
    while let found = there.compare_exchange(EXCHANGED, expected, expected + 1)?
        && found != expected
    {
        expected = found;
    }
    let mut pair = [0; 2];
    there.exclusive(|there| {
        there.get(LOCKED, &mut pair)?;
        there.put(LOCKED, &[pair[0] + 1])?;
        there.put(LOCKED + 1, &[pair[1] + 1])
    })?;
    there.shared(|there| there.get(LOCKED, &mut pair))?;
    assert_eq!(pair[0], pair[1]);
    Ok(())
}

/// Each number of a counter goes to one rank, and a table reaches all.
pub fn counters_and_tables_are_shared(world: &Comm, max_bytes: usize) -> Result<()> {
    let (counter, mut taken) = (world.counter()?, [0u8; 200]);
    while let Some(times) = taken.get_mut(counter.fetch_add(1)? as usize) {
        *times += 1;
    }
    // Its owner may be the first.
    drop(counter);
    world.allreduce(&mut taken, Sum)?;
    assert_eq!(taken, [1; 200]);

    let (root, expected) = (world.size() - 1, numbers(5, max_bytes / 64));
    let len = if world.rank() == root {
        expected.len()
    } else {
        0
    };
    let table = world.broadcast_per_node(root, len, |table| {
        table.copy_from_slice(&expected);
        Ok(())
    })?;
    assert!(*table == *expected);
    Ok(())
}

/// The last rank makes no call until rank 0 has finished every kind of access to it, which it sees in the clock only.
pub fn target_is_away(world: &Comm, away: Duration, is_computing: bool) -> Result<()> {
    let (last, data) = (world.size() - 1, numbers(0, 100_000));
    let (mut window, counter) = (
        world.window::<u64>(FIRST_LANE + data.len())?,
        world.split(0, last - world.rank())?.counter()?,
    );
    window.epoch(|epoch| {
        let start = Instant::now();
        while world.rank() == last && start.elapsed() < away {
            std::thread::sleep(if is_computing { Duration::ZERO } else { away });
        }
        if world.rank() == 0 {
            let (there, mut got) = (epoch.at(last), vec![0; data.len()]);
            raise(&there)?;
            there.exclusive(|there| there.put(FIRST_LANE, &data))?;
            there.get(FIRST_LANE, &mut got)?;
            assert!(got == data && counter.fetch_add(1)? == 0);
        }
        // If any access had waited for the target, that would find no mark.
        if world.rank() == last {
            assert_eq!(counter.fetch_add(0)?, 1);
        }
        Ok(())
    })
}

/// Each rank takes its own lock, and then wants the next one's.
pub fn locks_in_a_circle(world: &Comm) -> Result<()> {
    world.window::<u8>(1)?.epoch(|epoch| {
        epoch.at(world.rank()).exclusive(|_| {
            world.barrier()?;
            epoch
                .at((world.rank() + 1) % world.size())
                .exclusive(|_| Ok(()))
        })
    })
}

/// Each rank waits for a flag that none sets.
pub fn poll_a_flag(world: &Comm) -> Result<()> {
    world.window::<u8>(1)?.epoch(|epoch| {
        let mut flag = [0];
        while flag == [0] {
            epoch
                .at((world.rank() + 1) % world.size())
                .get(0, &mut flag)?;
        }
        Ok(())
    })
}
