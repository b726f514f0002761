//! Point-to-point checks.

use fastrand::Rng;
use rmpi::{Any, Comm, ErrorKind, Result, Status, Tag};

use crate::numbers;

fn bytes(key: usize, len: usize) -> Vec<u8> {
    bytemuck::cast_slice(&numbers(key, len.div_ceil(8)))[..len].to_vec()
}

/// Sizes on both sides of every threshold go round the ring: into a posted receive, unexpectedly, and registered.
pub fn every_size_arrives(world: &Comm, max_bytes: usize) -> Result<()> {
    let me = world.rank();
    let size = world.size();
    let next = (me + 1) % size;
    let previous = (me + size - 1) % size;
    let sizes = [
        0,
        1,
        8,
        9,
        80,
        81,
        193,
        4032,
        4033,
        8192,
        8193,
        40_001,
        128 << 10,
        (128 << 10) + 1,
        (512 << 10) + 1,
        max_bytes,
    ];
    for len in sizes.into_iter().filter(|&len| len <= max_bytes) {
        let mine = bytes(me + len, len);
        let theirs = bytes(previous + len, len);
        let mut got = vec![0; len + 1];
        let status = world.sendrecv(next, &mine, previous, &mut got, Tag(1))?;
        assert!(
            (status.source, status.tag, status.bytes) == (previous, Tag(1), len)
                && got[..len] == theirs
                && got[len] == 0,
            "{len} bytes"
        );
        if len <= 1 << 20 {
            let mut outgoing = world.buffer::<u8>(len)?;
            let mut incoming = world.buffer::<u8>(len)?;
            outgoing.copy_from_slice(&mine);
            world.scope(|s| {
                s.issend(next, Tag(2), &outgoing);
                assert_eq!(world.probe(previous, Tag(2))?.bytes, len);
                world.recv(previous, Tag(2), &mut incoming)
            })?;
            assert!(*incoming == theirs, "{len} registered bytes");
        }
    }
    Ok(())
}

/// One rank gets messages from all, with every kind of wildcard, and checks each match against MPI's rules: it must
/// be the earliest message of its sender that is left and that the receive accepts.
pub fn matching_follows_the_model(world: &Comm, random: &mut Rng, max_bytes: usize) -> Result<()> {
    let receiver = random.usize(..world.size());
    let longest = max_bytes.min(200_000) / 8;
    let message = |index| {
        (
            index,
            random.usize(..world.size()),
            random.u32(..4),
            if random.u8(..20) == 0 {
                longest
            } else {
                random.usize(1..20)
            },
        )
    };
    let mut left: Vec<(usize, usize, u32, usize)> = (0..120).map(message).collect();
    let mine: Vec<_> = left
        .iter()
        .filter(|it| it.1 == world.rank())
        .map(|it| (Tag(it.2), numbers(it.0, it.3)))
        .collect();
    let mut choices = random.fork();
    world.scope(|s| {
        mine.iter()
            .for_each(|(tag, data)| drop(s.isend(receiver, *tag, data)));
        while world.rank() == receiver && !left.is_empty() {
            // Several of one pattern at once, so that posted receives must match in order too.
            let (_, source, tag, _) = left[choices.usize(..left.len())];
            let source = Some(source).filter(|_| choices.bool());
            let tag = Some(tag).filter(|_| choices.bool());
            let accepts = |it: &(usize, usize, u32, usize)| {
                source.is_none_or(|source| source == it.1) && tag.is_none_or(|tag| tag == it.2)
            };
            let mut buffers = vec![
                vec![0u64; longest.max(20)];
                left.iter()
                    .filter(|it| accepts(it))
                    .count()
                    .min(choices.usize(1..4))
            ];
            let statuses: Vec<Status> = world.scope(|s| {
                let post = |buffer| match (source, tag.map(Tag)) {
                    (Some(source), Some(tag)) => s.irecv(source, tag, buffer),
                    (Some(source), None) => s.irecv(source, Any, buffer),
                    (None, Some(tag)) => s.irecv(Any, tag, buffer),
                    (None, None) => s.irecv(Any, Any, buffer),
                };
                let requests: Vec<_> = buffers
                    .iter_mut()
                    .map(|buffer| &mut buffer[..])
                    .map(post)
                    .collect();
                requests
                    .into_iter()
                    .map(|request| Ok(request.wait()?.1))
                    .collect()
            })?;
            for (status, buffer) in statuses.into_iter().zip(buffers) {
                let (index, _, tag, len) = left.remove(
                    left.iter()
                        .position(|it| accepts(it) && it.1 == status.source)
                        .unwrap(),
                );
                assert!(
                    status.tag == Tag(tag)
                        && buffer[..status.count::<u64>()] == numbers(index, len),
                    "message {index}"
                );
            }
        }
        Ok(())
    })?;
    // No wildcard may meet the next check's messages.
    world.barrier()
}

pub fn errors_consume_their_message(world: &Comm, max_bytes: usize) -> Result<()> {
    let next = (world.rank() + 1) % world.size();
    let previous = (world.rank() + world.size() - 1) % world.size();
    for len in [3, max_bytes.min(600_000) / 8] {
        let data = numbers(7, len);
        let mut short = vec![0u64; len - 1];
        world.scope(|s| {
            (0..3).for_each(|_| drop(s.isend(next, Tag(3), &data)));
            assert_eq!(
                world.recv(previous, Tag(3), &mut short).unwrap_err().kind(),
                ErrorKind::Truncated
            );
            assert_eq!(
                world.recv_vec::<f64>(previous, Tag(3)).unwrap_err().kind(),
                ErrorKind::TypeMismatch
            );
            assert!(world.recv_vec::<u64>(previous, Tag(3))?.0 == data && short == data[..len - 1]);
            Ok(())
        })?;
    }
    Ok(())
}
