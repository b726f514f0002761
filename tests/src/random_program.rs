//! Random correct programs, for testing that a deadlock is reported when there is one, and only then.

use std::time::Duration;

use fastrand::Rng;
use rmpi::{Any, Comm, Result, Tag, op::Sum};

/// The number of steps in a program.
pub const STEPS: usize = 40;

/// Runs the program of `seed`. Now and then one rank pauses for `pause` while the others wait. At step `omitted`, one
/// rank leaves its call out. A program that pauses also polls, and receives on other threads.
pub fn run(world: &Comm, seed: u64, pause: Duration, omitted: Option<usize>) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let me = world.rank();
    let size = world.size();
    let shared = (!pause.is_zero()).then(|| world.share()).transpose()?;
    for step in 0..STEPS {
        let actor = random.usize(..size);
        let kind = random.u8(..if shared.is_some() { 10 } else { 7 });
        let is_long = random.u8(..5) == 0;
        let partner = (actor + random.usize(1..size)) % size;
        let tag = Tag(step as u32);
        let (mut data, is_partner_at_fault) =
            (vec![1u32; if is_long { 50_000 } else { 3 }], random.bool());
        if step % 16 == 7 && me == actor {
            std::thread::sleep(pause);
        }
        if omitted == Some(step) && me == if is_partner_at_fault { partner } else { actor } {
            continue;
        }
        match kind {
            0 | 1 if me == actor => world.send(partner, tag, &data)?,
            2 if me == actor => world.ssend(partner, tag, &data)?,
            0 | 2 if me == partner => drop(world.recv(actor, tag, &mut data)?),
            1 if me == partner => drop(world.recv(Any, tag, &mut data)?),
            3 => world.barrier()?,
            4 => world.broadcast(actor, &mut data)?,
            5 => world.scope(|s| s.iallreduce(&mut data[..3], Sum).wait().map(drop))?,
            6 => drop(world.sendrecv(
                (me + 1) % size,
                &[me],
                (me + size - 1) % size,
                &mut [0],
                tag,
            )?),
            7 | 8 if me == actor => world.send(partner, tag, &data)?,
            7 if me == partner => {
                let receive = world.start_recv(actor, tag, data)?;
                while !receive.is_done() {}
                receive.wait()?;
            }
            8 if me == partner => {
                while world.try_probe(actor, tag)?.is_none() {
                    std::thread::sleep(Duration::from_millis(1));
                }
                world.recv(actor, tag, &mut data)?;
            }
            9 => std::thread::scope(|scope| {
                let shared = shared.as_ref().expect("only then is there such a step");
                let receiver = scope.spawn(|| shared.recv((me + 1) % size, tag, &mut [0u8]));
                shared.send((me + size - 1) % size, tag, &[0u8])?;
                receiver.join().expect("it does not panic").map(drop)
            })?,
            _ => {}
        }
    }
    Ok(())
}
