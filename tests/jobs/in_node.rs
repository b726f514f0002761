//! Collectives on shared areas.

use std::time::Duration;

use fastrand::Rng;
use rmpi::op::{Max, Sum};
use rmpi::{Comm, ErrorKind, Result, Tag, local};
use rmpi_tests::in_node::{earn_areas, random_calls};

use crate::api::assert_error;
use crate::harness::run;

#[test]
fn every_shape_of_group_gives_the_trees_result() {
    for (ranks, calls) in [(3, 200), (8, 100), (9, 100), (21, 60), (73, 30)] {
        println!("{ranks} ranks, which is the seed");
        local(ranks, |world| {
            earn_areas(world)?;
            random_calls(world, &mut Rng::with_seed(ranks as u64), calls, 700_000)
        })
        .unwrap();
    }
}

/// The messages that a job of `scenario NAME` sends.
fn messages(launch: &str, name: &str) -> u64 {
    let job = run(&format!("{launch} --report scenario {name}")).succeeded();
    let row = job
        .err
        .lines()
        .find_map(|it| it.trim().strip_prefix("shm "));
    let count = row.unwrap().split_whitespace().next().unwrap();
    count.parse().unwrap()
}

#[test]
fn a_busy_communicator_needs_few_messages() {
    // With cores of their own, the shortest calls stay with messages.
    for (is_shared, most) in [(0, 3500), (1, 1500)] {
        let launch = format!("RMPI_OVERSUBSCRIBED={is_shared} rmpirun -n 10");
        let count = messages(&launch, "in-node 60");
        assert!(count < most, "{count}");
    }
}

#[test]
fn areas_come_back_from_dropped_communicators() {
    let count = messages("rmpirun -n 10", "in-node-duplicates 12 500");
    // Without areas, one duplicate's barriers would take about 10,000.
    assert!(count < 8000, "{count}");
}

#[test]
fn communicators_beyond_a_ranks_areas_go_by_messages() {
    local(9, |world| {
        let uneven = world.split(u32::from(world.rank() < 3), 0)?;
        if world.rank() < 3 {
            earn_areas(&uneven)?;
        }
        let copies = (0..7).map(|_| world.duplicate());
        let copies = copies.collect::<Result<Vec<_>>>()?;
        let random = &mut Rng::with_seed(1);
        for copy in copies.iter().chain(&copies) {
            random_calls(copy, random, 30, 100_000)?;
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn threads_meet_on_several_communicators_while_ranks_sleep() {
    local(9, |world| {
        let shared = [world.share()?, world.share()?];
        std::thread::scope(|scope| {
            let threads = shared.each_ref().map(|comm| {
                scope.spawn(move || {
                    for call in 0..60 {
                        if call % 10 == comm.rank() {
                            std::thread::sleep(Duration::from_millis(20));
                        }
                        assert_eq!(comm.allreduce_one(call, Sum)?, 9 * call);
                    }
                    Ok(())
                })
            });
            threads.into_iter().try_for_each(|it| it.join().unwrap())
        })
    })
    .unwrap();
}

/// What comes of the last rank of 10 doing `odd`, and the others an allreduce.
fn with_odd_rank(odd: impl Fn(&Comm) -> Result<()> + Sync) -> Result<Vec<()>> {
    local(10, |world| {
        earn_areas(world)?;
        match world.rank() {
            9 => odd(world),
            _ => world.allreduce(&mut [1.0; 4], Sum),
        }
    })
}

#[test]
fn a_meeting_finds_any_mismatch() {
    let kind = ErrorKind::CollectiveMismatch;
    let result = with_odd_rank(|world| world.allreduce(&mut [1.0; 4], Max));
    assert_error(result, kind, "allreduce of 4 f64 with Max");
    let result = with_odd_rank(|world| world.allreduce(&mut [1.0; 40_000], Sum));
    assert_error(result, kind, "allreduce of 40000 f64 with Sum");
    assert_error(
        with_odd_rank(|world| world.barrier()),
        kind,
        "called barrier",
    );
    let result = with_odd_rank(|world| world.broadcast(9, &mut [0u8]));
    assert_error(result, kind, "called broadcast");
    let result = with_odd_rank(|world| world.broadcast(0, &mut [0u8]));
    assert_error(result, kind, "called broadcast");
}

#[test]
fn ranks_that_would_cut_a_reduction_differently_are_a_mismatch() {
    let result = local(10, |world| {
        earn_areas(world)?;
        match world.rank() {
            9 => world.allreduce(&mut vec![[1.0; 2]; 20_001], |left: [f64; 2], _| left),
            _ => world.allreduce(&mut vec![1.0; 40_002], |left: f64, _| left),
        }
    });
    assert_error(result, ErrorKind::CollectiveMismatch, " 2 f64");
}

#[test]
fn a_deadlock_in_a_meeting_is_proved_and_names_the_absent_rank() {
    let result = with_odd_rank(|world| world.recv(0, Tag(7), &mut [0u8]).map(drop));
    assert_error(result, ErrorKind::Deadlock, "allreduce of 4 f64 with Sum");
    let result = with_odd_rank(|_| Ok(()));
    assert_error(result, ErrorKind::Deadlock, "deadlock: rank 9 on ");
}

#[test]
fn a_panic_of_the_rank_that_combines_ends_the_job() {
    let job = || {
        local(10, |world| {
            earn_areas(world)?;
            world.allreduce_one(1u8, |_: u8, _: u8| panic!("no sums today"))
        })
    };
    let payload = std::panic::catch_unwind(job).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"no sums today"));
}

#[test]
fn non_blocking_calls_meet_in_the_order_of_their_starts() {
    local(10, |world| {
        earn_areas(world)?;
        let (mut sums, mut long, mut word) = ([world.rank(); 3], vec![1u64; 9000], [world.rank()]);
        world.scope(|scope| {
            scope.iallreduce(&mut sums, Sum);
            scope.ibroadcast(7, &mut word);
            scope.ibarrier();
            scope.iallreduce(&mut long, Sum);
            assert_eq!(world.allreduce_one(world.rank(), Max)?, 9);
            Ok(())
        })?;
        assert_eq!((sums, word), ([45; 3], [7]));
        assert!(long.iter().all(|&it| it == 10));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_broadcast_that_only_its_root_calls_is_found_at_the_end() {
    let result = local(5, |world| {
        earn_areas(world)?;
        match world.rank() {
            0 => world.broadcast(0, &mut [0u8]),
            _ => Ok(()),
        }
    });
    assert_error(result, ErrorKind::CollectiveMismatch, "broadcast");
}

#[test]
fn a_value_of_many_pieces_is_broadcast_whole() {
    let table = || -> Vec<_> { (0..90_000).map(|it| format!("{it:100}")).collect() };
    local(3, |world| {
        let mut value = if world.rank() == 1 { table() } else { vec![] };
        world.broadcast_value(1, &mut value)?;
        assert!(value == table());
        Ok(())
    })
    .unwrap();
}
