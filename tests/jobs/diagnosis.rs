//! What the launcher says when a job goes wrong, and that it says nothing otherwise.

use std::collections::HashSet;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::harness::{DEADLOCKS, process, run, signal, start};

#[test]
fn deadlocks_say_who_waits_for_whom() {
    for (mistake, words) in DEADLOCKS {
        run(&format!("rmpirun -n 4 scenario {mistake}")).failed(1, words);
    }
    run("rmpirun -n 2 scenario receive-first").failed(
        1,
        &[
            "rank 0  recv from rank 1, tag 7",
            "rank 1  recv from rank 0, tag 7",
        ],
    );
    run("scenario receive-first").exited(1, &["deadlock", "This is the only rank"]);
}

#[test]
fn synchronous_sends_expose_reliance_on_buffering() {
    run("rmpirun -n 2 scenario send-first").succeeded();
    run("RMPI_SYNC_SENDS=1 rmpirun -n 2 scenario send-first")
        .failed(1, &["send to rank 1, tag 7", "RMPI_SYNC_SENDS=1"]);
}

#[test]
fn mismatched_collectives_name_two_ranks_and_their_arguments() {
    for ranks in [2, 5, 11] {
        for (mistake, usual, odd) in [
            (
                "wrong-op",
                "allreduce of 4 f64 with Sum",
                "allreduce of 4 f64 with Max",
            ),
            (
                "wrong-type",
                "allreduce of 4 f64 with Sum",
                "allreduce of 4 i64 with Sum",
            ),
            (
                "wrong-length",
                "allreduce of 4 f64 with Sum",
                "allreduce of 50000 f64 with Sum",
            ),
            (
                "two-roots",
                "broadcast of 1 u32, root 0",
                "broadcast of 1 u32, root ",
            ),
            (
                "extra-call",
                "nothing that matches it",
                "broadcast of 1 u32",
            ),
        ] {
            let (usual, odd) = (
                format!("called {usual}, but"),
                format!("but rank {} called {odd}", ranks - 1),
            );
            let job = run(&format!("rmpirun -n {ranks} scenario {mistake}"))
                .failed(1, &["mismatched collectives", &usual, &odd]);
            assert_eq!(job.out, "");
        }
    }
}

#[test]
fn only_the_first_cause_is_blamed() {
    for transport in ["shm", "tcp"] {
        for (mistake, status, words) in [
            ("panic", 101, " panicked: out of cheese"),
            ("error", 1, " returned an error: out of cheese"),
            ("abandon", 1, " returned an error: out of cheese"),
            ("crash", 134, " was killed by SIGABRT"),
            ("exit", 1, " exited with status 0 without finalizing"),
        ] {
            run(&format!(
                "ulimit -c 0; rmpirun -n 4 --transport {transport} scenario {mistake}"
            ))
            .failed(status, &["rmpirun: rank 3 on ", words]);
        }
    }
    run("rmpirun -n 3 sh -c 'test $RMPI_RANK = 1 || exec hello'")
        .failed(1, &["rank 1 on ", "without joining"]);
}

#[test]
fn messages_never_received_draw_one_warning() {
    run("rmpirun -n 3 scenario unreceived").failed(
        0,
        &["warning: 3 messages were never received, such as 2 f64 from rank 2 to rank 0, tag 9"],
    );
}

#[test]
fn quit_and_timeout_show_what_the_ranks_are_doing() {
    let words = [
        "ranks 0-1  barrier",
        "rank 2     running, not waiting in rmpi",
    ];
    let mut job = start("exec rmpirun -n 3 scenario straggle 4000");
    job.ready(3);
    signal(job.pid(), Signal::SIGQUIT);
    job.finish().exited(0, &words);
    run("rmpirun -n 3 --timeout 3 scenario straggle 600000").failed(124, &words);
}

#[test]
fn a_blocked_rank_sleeps_and_a_straggler_stands_out() {
    for job in ["shm", "tcp"].map(|transport| {
        start(&format!(
            "rmpirun -n 2 --report --transport {transport} scenario straggle 5000"
        ))
    }) {
        let job = job.finish();
        let waits: Vec<&str> = job
            .err
            .lines()
            .filter(|line| line.contains("%  "))
            .collect();
        assert!(
            waits[0].ends_with("rank 1") && waits[1].ends_with("rank 0"),
            "{job:#?}"
        );
        assert!(job.number() < 50_000, "that is 1% of five seconds");
    }
}

#[test]
fn a_flood_is_held_back_in_order() {
    assert!(run("rmpirun -n 8 scenario flood 5000000 3000").number() < 128 << 10);
    assert!(
        run("RMPI_UNMATCHED_BUDGET=1M rmpirun -n 3 scenario run-ahead 50000").number() < 32 << 10
    );
    run("RMPI_UNMATCHED_BUDGET=1M rmpirun -n 3 scenario flood-in-vain").failed(
        1,
        &["deadlock", "budget of 1 MiB", "raise RMPI_UNMATCHED_BUDGET"],
    );
}

#[test]
fn correct_programs_raise_no_alarm_however_they_are_held_up() {
    for (seed, options) in [
        (1, "-n 32"),
        (2, "-n 5 --transport tcp"),
        (3, "-n 3 -x RMPI_SYNC_SENDS=1"),
        (4, "-n 4 -x RMPI_UNMATCHED_BUDGET=0"),
    ] {
        let ranks = options.split(' ').nth(1).unwrap().parse().unwrap();
        let mut job = start(&format!(
            "rmpirun {options} --peer-timeout 5 sh -c 'echo ready $RMPI_RANK $$; exec scenario random {seed} 700'"
        ));
        let (pids, mut random) = (job.ready(ranks), fastrand::Rng::with_seed(seed));
        for _ in 0..2 {
            let pid = pids[random.usize(..pids.len())];
            let _ = process(pid).map(|_| signal(pid, Signal::SIGSTOP));
            std::thread::sleep(Duration::from_millis(random.u64(500..900)));
            let _ = process(pid).map(|_| signal(pid, Signal::SIGCONT));
        }
        assert_eq!(job.finish().succeeded().err, "", "seed {seed}");
    }
}

#[test]
fn a_program_with_a_call_removed_never_hangs() {
    let mut diagnosed = 0;
    for seed in 1..=4 {
        let jobs: Vec<_> = (seed..40)
            .step_by(4)
            .map(|step| {
                start(&format!(
                    "rmpirun -n {} scenario random {seed} 0 {step}",
                    2 * seed
                ))
            })
            .collect();
        for job in jobs
            .into_iter()
            .map(|job| job.finish())
            .filter(|job| job.status != 0)
        {
            assert!(
                job.status == 1
                    && (job.err.contains("deadlock: ")
                        || job.err.contains("mismatched collectives")),
                "{job:#?}"
            );
            diagnosed += 1;
        }
    }
    assert!(diagnosed > 20, "{diagnosed}");
}

/// Checks a trace of `examples/ring`.
pub fn check_trace(json: &str, ranks: usize) {
    let trace: serde_json::Value = serde_json::from_str(json).unwrap();
    let of_kind = |kind: &'static str| {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(move |event| event["ph"] == kind)
    };
    let time = |event: &serde_json::Value| event["ts"].as_f64().unwrap();
    assert_eq!(
        of_kind("X")
            .filter(|call| call["name"] == "send")
            .map(|call| call["tid"].to_string())
            .collect::<HashSet<_>>()
            .len(),
        ranks
    );
    assert_eq!((of_kind("s").count(), of_kind("f").count()), (ranks, ranks));
    let id = |event: &serde_json::Value| {
        u64::from_str_radix(&event["id"].as_str().unwrap()[2..], 16).unwrap()
    };
    assert_eq!(
        of_kind("s").map(id).collect::<HashSet<_>>().len(),
        ranks,
        "Perfetto needs distinct 64-bit ids"
    );
    for end in of_kind("f") {
        assert!(
            time(of_kind("s").find(|start| start["id"] == end["id"]).unwrap())
                <= time(end) + 20_000.0
        );
        assert!(of_kind("X").any(|call| call["tid"] == end["tid"]
            && (0.0..=call["dur"].as_f64().unwrap() + 0.01).contains(&(time(end) - time(call)))));
    }
}

#[test]
fn a_trace_joins_each_send_to_its_receive() {
    check_trace(
        &run("rmpirun -n 3 --trace t.json ring >/dev/null && cat t.json")
            .succeeded()
            .out,
        3,
    );
    assert!(
        run("rmpirun -n 2 --trace /dev/null scenario churn 100000").number() < 2000,
        "a long trace does not pile up in a rank"
    );
    run("cp $BIN/examples/ring app; rmpirun --trace ./app 1000; ./app")
        .exited(0, &["this is a program"]);
    run("echo old >t; rmpirun --trace t ./missing; cat t").printed(&["old"]);
    check_trace(
        &run("seq 99999 >t; rmpirun -n 2 --trace t ring >/dev/null && cat t")
            .succeeded()
            .out,
        2,
    );
    run("rmpirun --trace /nowhere/t.json true").failed(2, &["--trace /nowhere/t.json"]);
}
