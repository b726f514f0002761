//! Windows, counters and tables. The conformance suite has their random programs, on every transport.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use rmpi::{Error, ErrorKind, local};
use rmpi_tests::windows::accesses_follow_the_model;

use crate::api::assert_error;
use crate::c::with_prefix;
use crate::diagnosis::until_notice;
use crate::harness::{Rig, run};

const TCP: &str = "--transport tcp --data-net lo";

#[test]
fn no_access_waits_for_a_target_that_sleeps_or_computes() {
    for options in ["", TCP] {
        let launch = format!("rmpirun -n 2 {options}");
        run(&format!(
            "{launch} scenario target-away 2000 0 && {launch} scenario target-away 2000 1"
        ))
        .succeeded();
        with_prefix(&format!("$P/bin/rmpicc -Wall -Wextra -Werror -pthread $C/one_sided.c -o t && {launch} ./t away 0")).succeeded();
    }
}

#[test]
#[ignore = "needs the guests; tests/run runs it"]
fn no_access_waits_for_its_target_on_verbs() {
    let rig = Rig::guests();
    for (transport, is_computing) in [("verbs", 0), ("rc", 1), ("ud", 0)] {
        rig.run(&format!("rmpirun -H node1,node2 --transport {transport} scenario target-away 10000 {is_computing}")).succeeded();
    }
}

#[test]
fn c_windows_refuse_mistakes_and_serve_threads() {
    let tests = "'mistakes 0' 'threads 300' 'freed_types 20000' 'pairs 0'";
    with_prefix(&format!(
        "$P/bin/rmpicc -pthread $C/one_sided.c -o t && for test in {tests}; do \
         for options in '' '{TCP}'; do rmpirun -n 3 $options ./t $test || exit; done; done"
    ))
    .succeeded();
}

#[test]
fn threads_have_windows_and_share_a_counter() {
    let totals = local(3, |world| {
        let comms = [world.share()?, world.share()?];
        let counter = &comms[0].counter()?;
        std::thread::scope(|scope| {
            for (comm, seed) in comms.iter().zip(0..) {
                scope.spawn(move || {
                    accesses_follow_the_model(comm, &mut Rng::with_seed(seed), 100_000).unwrap();
                    (0..1000).for_each(|_| _ = counter.fetch_add(1).unwrap());
                });
            }
        });
        world.barrier()?;
        counter.fetch_add(0)
    });
    assert_eq!(totals.unwrap(), [6000; 3]);
}

#[test]
fn an_access_outside_names_the_rank_and_the_range() {
    let result = local(2, |world| {
        world
            .window::<u32>(5)?
            .epoch(|epoch| epoch.at(1).put(4, &[1, 2]))
    });
    assert_error(
        result,
        ErrorKind::InvalidArgument,
        "elements 4..6 lie outside the window of rank 1, which has 5",
    );
}

#[test]
fn mismatched_windows_and_impossible_ones_fail_on_all_ranks() {
    let result = local(2, |world| match world.rank() {
        0 => world.window::<u32>(1).map(drop),
        _ => world.window::<f32>(1).map(drop),
    });
    assert_error(
        result,
        ErrorKind::CollectiveMismatch,
        "windows of different",
    );
    local(3, |world| {
        let error = world
            .window::<u64>(usize::MAX / (1 + 1000 * world.rank()))
            .unwrap_err();
        assert!(error.to_string().contains("cannot map"), "{error}");
        let table = world.broadcast_per_node::<u8>(1, 1, |_| Err(Error::other("no data today")));
        assert!(table.unwrap_err().to_string().contains("no data today"));
        world.barrier()
    })
    .unwrap();
}

#[test]
fn a_window_lends_nothing_after_an_epoch_that_has_panicked() {
    local(1, |world| {
        let mut window = world.window::<u8>(1)?;
        assert!(
            window
                .epoch(|_| Err::<(), _>(Error::other("no luck")))
                .is_err()
        );
        assert_eq!(window.local_mut()?, [0]);
        assert!(
            catch_unwind(AssertUnwindSafe(
                || window.epoch::<()>(|_| panic!("no luck"))
            ))
            .is_err()
        );
        assert!(window.local_mut().is_err());
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_deadlock_on_locks_names_the_holders() {
    for options in ["", TCP] {
        run(&format!("rmpirun -n 2 {options} scenario lock-circle")).failed(
            1,
            &[
                "deadlock",
                "for the exclusive lock of rank 1",
                "Rank 1 holds the exclusive lock of rank 1.",
            ],
        );
    }
}

#[test]
fn a_loop_on_a_flag_counts_as_polling() {
    for options in ["", TCP] {
        let line = format!("rmpirun -n 2 {options} --peer-timeout 4 scenario poll-flag");
        let words = [
            "every rank has only waited or polled",
            "get on a window (polling)",
        ];
        run(&until_notice(&line)).exited(143, &words);
    }
}

#[test]
fn the_report_shows_each_path_and_why() {
    let benchmarks = "--report rmpi-bench put get fetch-and-add --sizes 8,100K --seconds 0";
    run(&format!("rmpirun -n 2 {benchmarks}")).exited(0, &["path to a window", "loads and stores"]);
    run(&format!("rmpirun -n 2 {TCP} {benchmarks}"))
        .exited(0, &["frames: atomic", "the transport has no RDMA writes"]);
}

#[test]
fn a_node_holds_one_copy_of_a_table() {
    let kib = |bytes: usize| run(&format!("rmpirun -n 6 scenario node-table {bytes}")).number();
    let growth = kib(64 << 20) - kib(1);
    assert!((60 << 10..70 << 10).contains(&growth), "{growth}");
}
