//! Runs on simulated adapters, which needs the `simulator` feature: `RMPI_SIMULATOR=SEED simulated conformance|count`.

use std::time::Duration;

use rmpi::{Comm, Error, Result, Tag};

fn main() -> Result<()> {
    // An adapter that finds a breach of its contract panics on a thread of its own.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101)
    }));
    let seed: u64 = std::env::var("RMPI_SIMULATOR")
        .map_err(Error::other)?
        .parse()
        .map_err(Error::other)?;
    let is_counting = std::env::args().nth(1).is_some_and(|name| name == "count");
    let ranks = rmpi::local(
        if is_counting {
            2
        } else {
            2 + seed as usize % 3
        },
        |world| {
            assert_eq!(
                world.route(1 - world.rank().min(1))?.device.as_deref(),
                Some("sim0:1")
            );
            if is_counting {
                pingpong(world)
            } else {
                rmpi_tests::conformance(world, seed, 3 << 20)
            }
        },
    )?;
    println!("{} ranks passed with seed {seed}", ranks.len());
    Ok(())
}

/// After a warm-up, rank 0 makes 100 counted calls of each kind. `tests/count` names them to callgrind.
fn pingpong(world: &Comm) -> Result<()> {
    let peer = 1 - world.rank();
    let mut number = [0u64];
    for turn in 0..200 {
        if world.rank() == 1 {
            world.recv(peer, Tag(0), &mut number)?;
            world.send(peer, Tag(0), &[number[0] + 1])?;
        } else if turn < 100 {
            world.sendrecv(peer, &[turn], peer, &mut number, Tag(0))?;
        } else {
            counted_send(world, &[turn])?;
            // The answer is then a completion that waits to be polled.
            std::thread::sleep(Duration::from_millis(30));
            counted_recv(world, &mut number)?;
        }
        assert_eq!(number, [turn + peer as u64]);
    }
    Ok(())
}

#[inline(never)]
fn counted_send(world: &Comm, number: &[u64]) -> Result<()> {
    world.send(1, Tag(0), number)
}

#[inline(never)]
fn counted_recv(world: &Comm, number: &mut [u64]) -> Result<()> {
    world.recv(1, Tag(0), number).map(drop)
}
