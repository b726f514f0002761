//! Sample sort. The ranks agree on splitters from a sample, and an alltoall sends each key to the rank that owns it.

use rmpi::Result;

const KEYS_PER_RANK: usize = 20_000;
const SAMPLES_PER_RANK: usize = 20;

fn keys_of(rank: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..KEYS_PER_RANK).map(|_| random.u64(..)).collect()
}

fn main() -> Result<()> {
    rmpi::run(|world| {
        let size = world.size();
        let mut keys = keys_of(world.rank());
        let mut samples = vec![0; SAMPLES_PER_RANK * size];
        world.allgather(&keys[..SAMPLES_PER_RANK], &mut samples)?;
        samples.sort();
        let splitters: Vec<u64> = samples
            .into_iter()
            .step_by(SAMPLES_PER_RANK)
            .skip(1)
            .collect();

        keys.sort();
        let mut sent = vec![0; size];
        let mut received = vec![0; size];
        keys.iter()
            .for_each(|key| sent[splitters.partition_point(|splitter| splitter <= key)] += 1);
        world.alltoall(&sent, &mut received)?;
        let mut mine = vec![0; received.iter().sum()];
        world.alltoallv(&keys, &sent, &mut mine, &received)?;
        mine.sort();

        if let Some(parts) = world.gather_value(0, &mine)? {
            let mut serial: Vec<u64> = (0..size).flat_map(keys_of).collect();
            serial.sort();
            assert!(parts.concat() == serial);
            println!("sorted {} keys, as in a serial run", serial.len());
        }
        Ok(())
    })
}
