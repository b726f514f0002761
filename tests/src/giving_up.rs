//! Receives that are given up, of each kind and at each stage, leave their messages in their places.

use std::time::Duration;

use fastrand::Rng;
use rmpi::{Any, Comm, Error, Result, Tag, ViewMut};

use crate::numbers;

const TAGS: usize = 3;

/// Each rank sends the next one a row of messages. The receiver takes them in order with wildcards, and before each it
/// gives up some receives of any of the tags.
pub fn receives_lose_nothing(world: &Comm, random: &mut Rng, max_bytes: usize) -> Result<()> {
    let world = &world.duplicate()?;
    let (me, size) = (world.rank(), world.size());
    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
    let longest = max_bytes / 8;
    let lengths: Vec<_> = (0..24).map(|_| longest >> random.u8(..20)).collect();
    let tag = |index: usize| Tag((index % TAGS) as u32);
    let mut sends = Vec::new();
    for (index, &len) in lengths.iter().enumerate() {
        sends.push(world.start_send(next, tag(index), numbers(index, len))?);
    }
    for (index, &len) in lengths.iter().enumerate() {
        let mut receives = Vec::new();
        for _ in 0..random.usize(..4) {
            let tag = tag(random.usize(..));
            if random.u8(..4) == 0 {
                fail_a_scope(world, tag, longest, random.bool());
                continue;
            }
            let receive = world.start_recv(Any, tag, vec![0u64; longest])?;
            // Before its message, in the middle of it, or after.
            match random.u8(..3) {
                0 => {}
                1 => _ = receive.is_done(),
                _ => _ = receive.wait_for(Duration::from_millis(2)),
            }
            receives.push(receive);
        }
        random.shuffle(&mut receives);
        drop(receives);
        let (got, status) = world.recv_vec::<u64>(previous, Any)?;
        assert!(
            status.tag == tag(index) && got == numbers(index, len),
            "message {index}"
        );
    }
    for send in sends {
        send.wait()?;
    }
    values_lose_nothing(world, next, previous, longest)
}

/// Posts a receive, perhaps into a view, in a scope that then fails.
fn fail_a_scope(world: &Comm, tag: Tag, len: usize, is_strided: bool) {
    let mut buffer = vec![0u64; 2 * len];
    let result = world.scope(|s| {
        match is_strided {
            true => s
                .irecv_view(Any, tag, ViewMut::strided(&mut buffer, 0, &[(len, 2)])?)
                .is_done(),
            false => s.irecv(Any, tag, &mut buffer).is_done(),
        };
        Err::<(), _>(Error::other("planted"))
    });
    assert_eq!(result.unwrap_err().to_string(), "planted");
}

fn values_lose_nothing(world: &Comm, next: usize, previous: usize, len: usize) -> Result<()> {
    world.barrier()?;
    let send = world.start_send_value(next, Tag(0), &numbers(7, len))?;
    let first = world.start_recv_value::<Vec<u64>>(previous, Tag(0))?;
    let second = world.start_recv_value::<Vec<u64>>(previous, Tag(0))?;
    assert!(first.wait_for(Duration::MAX));
    drop(first);
    let (value, _) = second
        .cancel()?
        .expect("the first has passed its message on");
    assert!(value == numbers(7, len));
    send.wait().map(drop)
}
