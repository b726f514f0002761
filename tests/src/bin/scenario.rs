//! Programs that misbehave, or that show something about themselves: `scenario NAME [NUMBERS...]`.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, raise};
use rmpi::op::{Max, Sum};
use rmpi::{Any, Comm, Error, Result, Tag};
use rmpi_tests::{
    in_node, long_messages, lost_pages, numbers, random_program, rdma, threads, windows,
};

fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().unwrap_or_default();
    if name == "mpi-init" {
        return rmpi::run(|_| init_in_c(arguments.next().unwrap()));
    }
    let numbers: Vec<usize> = arguments.map(|text| text.parse().unwrap()).collect();
    rmpi::run(|world| {
        if name == "causes" && world.rank() == world.size() - 1 {
            return Err(anyhow::anyhow!("out of cheese").context("no lunch"));
        }
        Ok(mistake(world, &name).unwrap_or_else(|| behaviour(world, &name, &numbers))?)
    })
}

/// Calls `MPI_Init` of the library at `path`.
fn init_in_c(path: String) -> anyhow::Result<()> {
    use nix::libc::{RTLD_NOW, dlopen, dlsym};
    let path = std::ffi::CString::new(path)?;
    // SAFETY: the library is rmpi's, whose `MPI_Init` takes two pointers that may be null.
    let init: Option<extern "C" fn(usize, usize) -> i32> = unsafe {
        std::mem::transmute(dlsym(dlopen(path.as_ptr(), RTLD_NOW), c"MPI_Init".as_ptr()))
    };
    init.expect("the library loads")(0, 0);
    Ok(())
}

/// The last rank is the odd one out.
fn mistake(world: &Comm, name: &str) -> Option<Result<()>> {
    let me = world.rank();
    let last = world.size() - 1;
    let is_odd = me == last;
    let next = (me + 1) % world.size();
    Some(match name {
        "receive-first" => world.recv(next, Tag(7), &mut [0u8]).map(drop),
        "receive-shared" => world
            .share()
            .and_then(|it| it.recv(next, Tag(7), &mut [0u8]))
            .map(drop),
        "receive-beside-timer" => {
            std::thread::spawn(|| sleep(Duration::from_secs(600)));
            return mistake(world, "receive-shared");
        }
        "poll-first" | "doze-first" => world.start_recv(next, Tag(7), vec![0u8]).map(|receive| {
            while !receive.is_done() {
                sleep(Duration::from_millis(if name == "doze-first" {
                    5
                } else {
                    0
                }));
            }
        }),
        "await-first" => world
            .share()
            .and_then(|it| pollster::block_on(it.start_recv(next, Tag(7), vec![0u8])?))
            .map(drop),
        "cycle" if is_odd => loop {
            sleep(Duration::from_secs(1));
        },
        "cycle" => world
            .recv(usize::from(me == 0), Tag(7), &mut [0u8])
            .map(drop),
        "send-first" => world
            .send(next, Tag(7), &[0u8])
            .and_then(|()| world.recv(Any, Tag(7), &mut [0u8]).map(drop)),
        "wrong-tag" if is_odd => world.send(0, Tag(8), &[1u8]).and_then(|()| world.barrier()),
        "wrong-tag" | "finalize-early" if me == 0 => world.recv(last, Tag(7), &mut [0u8]).map(drop),
        "wrong-call" if is_odd => world.broadcast(0, &mut [0u8]),
        "wrong-op" if is_odd => world.allreduce(&mut [1.0; 4], Max),
        "wrong-type" if is_odd => world.allreduce(&mut [1i64; 4], Sum),
        "wrong-length" if is_odd => world.allreduce(&mut [1.0; 50_000], Sum),
        "wrong-op" | "wrong-type" | "wrong-length" => world
            .allreduce(&mut [1.0; 4], Sum)
            .map(|()| println!("got a result")),
        "two-roots" => world.broadcast(if is_odd { last } else { 0 }, &mut [1u32]),
        "no-root" => world.broadcast(if is_odd { 0 } else { last }, &mut [1u32]),
        "extra-call" if is_odd => world.broadcast(last, &mut [1u32]),
        "lock-circle" => windows::locks_in_a_circle(world),
        "poll-flag" => windows::poll_a_flag(world),
        "unreceived" => world.send(next, Tag(9), &[1.5, 2.5]),
        "finalize-early" | "extra-call" => Ok(()),
        "panic" if is_odd => panic!("out of cheese"),
        "error" if is_odd => Err(Error::other("out of cheese")),
        "crash" if is_odd => raise(Signal::SIGABRT).map_err(Error::other),
        "exit" if is_odd => std::process::exit(0),
        "abandon" if is_odd => {
            let data = numbers(0, 1 << 20);
            let _swallowed = world.scope(|s| {
                Err::<(), _>(Error::other(format!(
                    "out of cheese {}",
                    s.isend(0, Tag(0), &data).is_done()
                )))
            });
            world.barrier()
        }
        "wrong-tag" | "wrong-call" | "panic" | "error" | "causes" | "crash" | "exit"
        | "abandon" => world.barrier(),
        _ => return None,
    })
}

/// A line of this process's status or memory summary, in KiB.
fn kib(file: &str, field: &str) -> usize {
    let text = std::fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    text.lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap()
        .trim()
        .trim_end_matches(" kB")
        .parse()
        .unwrap()
}

fn cpu_microseconds() -> i64 {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    [usage.user_time(), usage.system_time()]
        .iter()
        .map(|time| time.tv_sec() * 1_000_000 + time.tv_usec())
        .sum()
}

fn behaviour(world: &Comm, name: &str, given: &[usize]) -> Result<()> {
    let me = world.rank();
    let size = world.size();
    let last = world.size() - 1;
    let milliseconds = |index: usize| Duration::from_millis(given[index] as u64);
    let say = |value: &dyn std::fmt::Display| (me == 0).then(|| println!("{value}"));
    match name {
        "in-node" => {
            in_node::earn_areas(world)?;
            in_node::random_calls(world, &mut fastrand::Rng::with_seed(5), given[0], 400_000)?;
        }
        "in-node-duplicates" => {
            for _ in 0..given[0] {
                let copy = world.duplicate()?;
                (0..given[1]).try_for_each(|_| copy.barrier())?;
            }
        }
        // The last rank computes for a while, and rank 0 tells how much CPU time its wait took.
        "straggle" => {
            world.barrier()?;
            println!("ready {me} {}", std::process::id());
            let before = cpu_microseconds();
            sleep(if me == last {
                milliseconds(0)
            } else {
                Duration::ZERO
            });
            world.barrier()?;
            say(&(cpu_microseconds() - before));
        }
        // As "straggle", with a loop of probes. Rank 1 also computes in its loop.
        "poll" if me == last => {
            sleep(milliseconds(0));
            (0..last).try_for_each(|rank| world.send(rank, Tag(0), &vec![0u8; 1024 << rank]))?;
        }
        "poll" => {
            while world.try_probe(last, Tag(0))?.is_none() {
                let until = cpu_microseconds() + 1000;
                while me == 1 && cpu_microseconds() < until {}
            }
            world.recv_vec::<u8>(last, Tag(0))?;
        }
        // Rank 0 polls for each of the others in turn. They wait for it, except the last, which computes.
        "manage" if me == 0 => {
            let start = |rank| world.start_recv(rank, Tag(0), vec![0u8]);
            let receives = (1..size).map(start).collect::<Result<Vec<_>>>()?;
            while !receives.iter().any(|receive| receive.is_done()) {}
            // The last rank's has come, and the others' never will.
            receives
                .into_iter()
                .try_for_each(|it| it.cancel().map(drop))?;
            (1..last).try_for_each(|rank| world.send(rank, Tag(0), &[0u8]))?;
        }
        "manage" if me == last => {
            sleep(milliseconds(0));
            world.send(0, Tag(0), &[0u8])?;
        }
        "manage" => drop(world.recv(0, Tag(0), &mut [0u8])?),
        // When rank 0 has read a line, it sends this many bytes to the last, which polls for them.
        "poll-later" => {
            world.barrier()?;
            if me == 0 {
                // It is registered, so that a long message is read by the adapter.
                let data = world.buffer::<u8>(given[0])?;
                println!("ready");
                std::io::stdin().lines().next();
                world.send(last, Tag(0), &data)?;
            }
            let receive =
                world.start_recv(if me == 0 { last } else { 0 }, Tag(0), vec![0u8; given[0]])?;
            while !receive.is_done() {
                sleep(Duration::from_millis(1));
            }
        }
        "local" => drop(rmpi::local(given[0], Comm::barrier)?),
        // As "straggle", with a future.
        "await" => {
            let (shared, before) = (world.share()?, cpu_microseconds());
            if me == last {
                sleep(milliseconds(0));
            }
            pollster::block_on(shared.start_barrier()?)?;
            say(&(cpu_microseconds() - before));
        }
        "threads" => {
            // Other threads would wait for one that has panicked.
            let seed = given[0] as u64;
            std::panic::set_hook(Box::new(move |panic| {
                eprintln!("seed {seed}: {panic}");
                std::process::exit(101)
            }));
            threads::mix(world, seed, given[1], given[2])?;
            say(&"mixed");
        }
        // Reduces until rank 0's standard input ends.
        "busy" => {
            let reader = std::thread::spawn(|| std::io::stdin().lines().count());
            world.barrier()?;
            println!("ready {me} {}", std::process::id());
            while world.allreduce_one(usize::from(!reader.is_finished()), Sum)? > 0 {
                assert_eq!(world.allreduce_one(me, Sum)?, size * last / 2);
            }
        }
        // Rank 0 sends when it reads a line, and then never calls again. The arrival ends the job.
        "send-and-compute" => {
            world.barrier()?;
            if me == 0 {
                println!("ready");
                std::io::stdin().lines().next();
                world.send(last, Tag(0), &[42u8])?;
                println!("sent");
                sleep(Duration::from_secs(600));
            }
            return Err(Error::other(format!(
                "got {:?}",
                world.recv_vec::<u8>(0, Tag(0))?.0
            )));
        }
        "flood" if me > 0 => {
            (0..given[0]).try_for_each(|number| world.send(0, Tag(0), &[number; 8]))?
        }
        "flood" => {
            // While this waits for something else, all that comes is stored.
            let until = std::time::Instant::now() + milliseconds(1);
            while std::time::Instant::now() < until {
                world.try_probe(Any, Tag(1))?;
            }
            let mut next = vec![0; size];
            let mut message = [0usize; 8];
            for _ in 0..given[0] * last {
                let source = world.recv(Any, Tag(0), &mut message)?.source;
                assert_eq!(message, [next[source]; 8]);
                next[source] += 1;
            }
            say(&kib("status", "VmHWM:"));
        }
        "flood-in-vain" if me > 0 => loop {
            world.send(0, Tag(0), &[0u8; 64])?;
        },
        "flood-in-vain" => drop(world.recv(1, Tag(1), &mut [0u8])?),
        "run-ahead" => {
            let until =
                std::time::Instant::now() + Duration::from_millis(if me == 0 { 500 } else { 0 });
            while std::time::Instant::now() < until {
                world.try_probe(Any, Any)?;
            }
            let mut data = [0u8; 4096];
            (0..given[0]).try_for_each(|_| world.broadcast(last, &mut data))?;
            say(&kib("status", "VmHWM:"));
        }
        "churn" => {
            let churn = |rounds: usize| {
                (0..rounds)
                    .try_for_each(|_| world.duplicate()?.split(0, 0)?.barrier())
                    .map(|()| kib("status", "VmRSS:"))
            };
            let before = churn(1000)?;
            say(&churn(given[0])?.saturating_sub(before));
        }
        "alltoall-memory" => {
            let mut output = vec![0; given[0] / 8 * size];
            (0..3).try_for_each(|_| world.alltoall(&numbers(me, output.len()), &mut output))?;
            world.barrier()?;
            say(&(world.allreduce_one(kib("smaps_rollup", "Pss:"), Sum)? / size));
        }
        "locked" => {
            (0..100).try_for_each(|_| world.alltoall(&vec![0u8; size], &mut vec![0; size]))?;
            say(&world.allreduce_one(kib("status", "VmPin:") + kib("status", "VmLck:"), Max)?);
        }
        "transfer" if me == 0 => world.send(last, Tag(0), &numbers(1, given[0] / 8))?,
        "transfer" if me == last => {
            let (got, status) = world.recv_vec::<u64>(0, Tag(0))?;
            assert!(
                status.bytes == given[0]
                    && got.iter().zip(1u64..).all(|(&got, index)| got
                        == (index + (1 << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15))
            );
            println!("{} bytes are intact", status.bytes);
        }
        "transfer" => {}
        "neighbours" => {
            let before = (me + last) % size;
            let (got, _) =
                world.sendrecv_value::<_, usize>((me + 1) % size, &me, before, Tag(0))?;
            assert_eq!(got, before);
        }
        "nodes" => drop(say(&format!(
            "{:?}",
            world.allgather_value(&world.split_by_node()?.size())?
        ))),
        "random" => random_program::run(
            world,
            given[0] as u64,
            milliseconds(1),
            given.get(2).copied(),
        )?,
        "long-messages" => long_messages::run(world, given[0] as u64, given[1])?,
        "target-away" => windows::target_is_away(world, milliseconds(0), given[1] == 1)?,
        "node-table" => {
            let table = world.broadcast_per_node(last, given[0], |table: &mut [u8]| {
                table.fill(1);
                Ok(())
            })?;
            assert!(table.iter().all(|&it| it == 1));
            world.barrier()?;
            say(&world.allreduce_one(kib("smaps_rollup", "Pss:"), Sum)?);
        }
        "lost-pages" => lost_pages::run(world)?,
        "repeat" => drop(say(&rdma::late_registrations(world, given[0])?)),
        "alltoall" => rdma::alltoall(world, given[0])?,
        "burst" => rdma::burst_at_a_computing_receiver(world, given[0], given[1])?,
        "compute-while-sending" => rdma::compute_while_sending(world, given[0])?,
        "change-partner" => rdma::change_partner(world)?,
        // The child returns from `run`, as one that a library has forked may.
        "fork" => {
            // SAFETY: the process has one thread.
            if unsafe { nix::unistd::fork() }.unwrap().is_child() {
                let error = world.barrier().unwrap_err().to_string();
                assert!(error.contains("a forked child"), "{error}");
                println!("a forked child");
                return Ok(());
            }
            let status = nix::sys::wait::wait().unwrap();
            assert!(matches!(status, nix::sys::wait::WaitStatus::Exited(_, 0)));
            assert_eq!(world.allreduce_one(1, Sum)?, size);
        }
        "twice" => drop(say(&rmpi::run(|_| Result::<()>::Ok(())).unwrap_err())),
        _ => panic!("there is no scenario {name}"),
    }
    Ok(())
}
