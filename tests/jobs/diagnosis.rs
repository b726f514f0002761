//! What the launcher says when a job goes wrong, and that it says nothing otherwise.

use std::collections::HashSet;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::c::with_prefix;
use crate::harness::{DEADLOCKS, eventually, process, run, signal, start};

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

/// Runs a job until it has printed a standstill's notice, waits for as long again, and ends it.
pub fn until_notice(job: &str) -> String {
    format!(
        "log=$(mktemp); {job} 2>$log <&0 & until grep -q 'job goes on' $log || ! kill -0 $!; do sleep 0.1; done
         sleep 4; kill $!; wait $!; status=$?; cat $log >&2; rm $log; exit $status"
    )
}

#[test]
fn a_standstill_without_proof_is_reported_once_and_the_job_goes_on() {
    let every = "warning: every rank has only waited or polled";
    let cases: [(&str, usize, &[&str]); 4] = [
        (
            "poll-first",
            2,
            &[
                every,
                "rank 0  is_done for start_recv from rank 1, tag 7 (polling)",
            ],
        ),
        (
            "doze-first",
            3,
            &[
                every,
                "ranks 0-2  is_done for start_recv from own rank + 1, tag 7 (polling)",
            ],
        ),
        (
            "receive-beside-timer",
            2,
            &[every, "rank 1  recv from rank 0, tag 7"],
        ),
        (
            "cycle",
            4,
            &["could end the wait of ranks 0-2", "running, not waiting"],
        ),
    ];
    let start = |(mistake, ranks, _)| {
        start(&until_notice(&format!(
            "rmpirun -n {ranks} --peer-timeout 4 scenario {mistake}"
        )))
    };
    for (job, (_, _, words)) in cases.map(start).into_iter().zip(cases) {
        let err = job.finish().exited(143, words).err;
        assert_eq!(err.matches("job goes on").count(), 1, "{err}");
    }
}

#[test]
fn ranks_that_wait_for_one_that_computes_draw_no_warning() {
    for job in ["manage", "straggle"].map(|name| {
        start(&format!(
            "rmpirun -n 3 --peer-timeout 4 scenario {name} 8000"
        ))
    }) {
        assert_eq!(job.finish().succeeded().err, "");
    }
}

#[test]
fn polling_counts_as_waiting_in_the_report_and_the_trace() {
    let job = run("rmpirun -n 3 --report --trace t scenario poll 1500; cat t").succeeded();
    let mut shares = job.err.lines().filter(|line| line.contains("%  "));
    let most = shares.next_back().unwrap();
    assert!(most.ends_with("rank 0"), "{}", job.err);
    let longest = job
        .err
        .lines()
        .skip_while(|line| !line.contains("waited longest"))
        .nth(1)
        .unwrap();
    assert!(
        longest.contains("try_probe  tests/src/bin/scenario.rs:"),
        "{}",
        job.err
    );
    let busiest = job
        .err
        .lines()
        .skip_while(|line| !line.contains("most traffic"))
        .nth(1)
        .unwrap();
    assert_eq!(busiest, "  2 KiB  from rank 2 to rank 1");
    assert_eq!(
        job.out.matches("try_probe (polling)").count(),
        2,
        "{}",
        job.out
    );
}

#[test]
fn status_shows_a_running_job() {
    let mut job = start("exec rmpirun -n 3 scenario straggle 600000");
    job.ready(3);
    let heading = format!("scenario: 3 ranks, started by process {} on ", job.pid());
    eventually("the status shows the barrier", || {
        let out = run("rmpirun --status").out;
        let mut own = out.lines().skip_while(|line| !line.starts_with(&heading));
        out.matches(&heading).count() == 1
            && own.nth(1).unwrap().starts_with("  ranks 0-1  barrier")
    });
}

/// Runs `line` with the C program of mistakes as `./t`.
fn with_mistakes(line: &str) -> crate::harness::Finished {
    with_prefix(&format!("$P/bin/rmpicc -g $C/mistakes.c -o t && {line}"))
}

#[test]
fn a_c_program_that_polls_shows_what_for_and_where() {
    for (mistake, words) in [
        (
            "test",
            "rank 0  MPI_Test for MPI_Irecv from rank 1, tag 7 (polling",
        ),
        (
            "testall",
            "rank 0  MPI_Testall for MPI_Irecv from rank 1, tag 7 (polling",
        ),
    ] {
        let err = with_mistakes(&format!("rmpirun -n 2 --timeout 2 ./t {mistake}"))
            .failed(124, &[words])
            .err;
        let offset = err.split(" t+").nth(1).unwrap().lines().next().unwrap();
        let line = format!(
            "sed -n $(addr2line -e t {offset} | sed 's/.*:\\([0-9]*\\).*/\\1/')p $C/mistakes.c | grep MPI_Test"
        );
        with_mistakes(&line).succeeded();
    }
}

#[test]
#[ignore = "needs gdb, which tests/run installs"]
fn a_crash_names_its_call_and_leads_to_a_backtrace() {
    let crash = "rank 0 on ";
    let words = [
        crash,
        "killed by SIGSEGV in MPI_Send (process ",
        "--debug '0:gdb -batch -ex run -ex bt'",
    ];
    with_mistakes("ulimit -c 0; RMPI_KERNEL_COPY=0 rmpirun -n 2 ./t buffer").failed(139, &words);
    with_mistakes("ulimit -c 0; rmpirun -n 2 ./t null")
        .failed(139, &[crash, "killed by SIGSEGV (process "]);
    with_mistakes("rmpirun -n 2 --transport tcp ./t buffer")
        .failed(1, &[crash, "is not valid memory"]);
    let debugged = with_mistakes("rmpirun -n 2 --debug '0:gdb -batch -ex run -ex bt' ./t null");
    assert!(debugged.exited(1, &[]).out.contains("in main ("));
    let commands = with_mistakes(
        "printf 'break main\\nrun\\ncontinue\\n' | rmpirun -n 2 --debug 1:gdb ./t none",
    );
    assert!(commands.succeeded().out.contains("Breakpoint 1, main"));
    run("rmpirun -n 2 --debug 2:gdb true").failed(2, &["--debug 2: the job has only 2 ranks"]);
    run("rmpirun -n 2 --debug 1:no-such-tool true").failed(1, &["cannot run no-such-tool"]);

    let dumped = with_mistakes(
        "ulimit -c unlimited; rmpirun -n 2 ./t null 2>err; cat err >&2; eval $(sed -n 's/.*run there: //p' err)",
    );
    if std::fs::read_to_string("/proc/sys/kernel/core_pattern")
        .unwrap()
        .starts_with(['|', '@'])
    {
        assert!(dumped.err.contains("handed its core file") || dumped.err.contains("coredumpctl"));
    } else {
        assert!(
            dumped
                .exited(0, &["Its core file is "])
                .out
                .contains("in main (")
        );
    }
}

#[test]
#[ignore = "needs Valgrind, which tests/run installs"]
fn valgrind_reports_nothing_false() {
    for transport in ["shm", "tcp"] {
        let job = with_mistakes(&format!(
            "rmpirun -n 2 --transport {transport} --debug '1:valgrind -q' ./t long"
        ));
        assert_eq!(job.succeeded().err, "");
    }
}
