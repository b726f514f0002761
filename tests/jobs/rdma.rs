//! Long messages over real verbs: the registration cache, credits and connections. See `rig/guests`.

use crate::harness::{Finished, Rig, run};

/// The folders of the programs that link libibverbs through the `verbs` feature, and of those that load it.
const BUILDS: [&str; 2] = ["$BIN", "$BIN/default-build"];

/// The number after `label` in a job's report.
fn reported(job: &Finished, label: &str) -> u64 {
    let (_, rest) = job.err.split_once(label).expect(&job.err);
    let digits = rest.split(|it: char| !it.is_ascii_digit()).next();
    digits.unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_repeated_long_pingpong_registers_only_at_first() {
    let rig = Rig::guests();
    for build in BUILDS {
        let line = format!("rmpirun -H node1,node2 --report {build}/scenario repeat 1000000");
        let job = rig.run(&line).printed(&["0"]);
        assert!(reported(&job, "cache hits: ") >= 40, "{}", job.err);
        assert!(reported(&job, "no copy: ") >= 19, "{}", job.err);
        assert_eq!(reported(&job, "failed: "), 0);
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn without_the_cache_or_room_to_lock_the_job_runs_and_the_report_says_why() {
    let rig = Rig::guests();
    let job = |words: &str| rig.run(&format!("rmpirun -H node1,node2 --report {words}"));
    job("without userfaultfd $BIN/scenario repeat 200000").exited(
        0,
        &["the cache is off on ranks 0-1: userfaultfd is refused"],
    );
    job("-x RMPI_REG_CACHE=0 scenario repeat 200000")
        .exited(0, &["cache hits: 0;", "RMPI_REG_CACHE is 0"]);
    job("sh -c 'ulimit -l 4096; exec scenario repeat 3000000'")
        .exited(0, &["was copied. Raise `ulimit -l`, which is 4 MiB"]);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn no_send_finds_its_receiver_not_ready() {
    let rig = Rig::guests();
    let counters = || {
        let file = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err";
        let line = format!("ssh node1 cat {file} && ssh node2 cat {file}");
        rig.run(&line).succeeded().out
    };
    let before = counters();
    let job = |words: &str| {
        let line = format!("rmpirun -H node1:2,node2:2 --transport rc --report scenario {words}");
        rig.run(&line).succeeded()
    };
    job("alltoall 131072");
    assert!(reported(&job("burst 600 4096"), "busy receiver: ") > 0);
    assert_eq!(counters(), before);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_long_message_moves_while_its_sender_computes() {
    let rig = Rig::guests();
    // The second is more than its sender may lock.
    for bytes in [200_000, 12_000_000] {
        let line = format!("rmpirun -H node1,node2 scenario compute-while-sending {bytes}");
        rig.run(&line)
            .failed(1, &["rank 1 on node2 returned an error: it has arrived"]);
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn an_idle_connection_yields_to_a_busier_peer() {
    let job = Rig::guests()
        .run("rmpirun -H node1,node2:2 -x RMPI_RC_LIMIT=1 --report scenario change-partner")
        .succeeded();
    assert_eq!(reported(&job, "given back: "), 1, "{}", job.err);
    assert_eq!(reported(&job, "RC connections: "), 1, "{}", job.err);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_default_build_uses_verbs_and_starts_without_the_library() {
    let rig = Rig::guests();
    let job = |options: &str| {
        rig.run(&format!(
            "$BIN/default-build/rmpirun -H node1:2,node2 {options} $BIN/default-build/conformance 7 300000"
        ))
    };
    job("").printed(&["3 ranks conform over verbs with seed 7"]);
    let library = "/usr/lib/x86_64-linux-gnu/libibverbs.so.1";
    let _hidden = rig.with(
        &format!("ssh root@node2 mount --bind /dev/null {library}"),
        &format!("ssh root@node2 umount {library}"),
    );
    job("--transport shm,tcp").printed(&["3 ranks conform over tcp with seed 7"]);
    let remedy = ["cannot load libibverbs", "Install libibverbs1"];
    job("").failed(1, &remedy);
    let check = rig
        .run("$BIN/default-build/rmpirun -H node1,node2 --check")
        .exited(1, &[])
        .out;
    assert!(remedy.iter().all(|words| check.contains(words)), "{check}");
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn fabric_checks_every_path_and_names_the_limit() {
    let rig = Rig::guests();
    let text = rig
        .run("rmpirun -H node1,node2 rmpi-bench fabric --seconds 0")
        .succeeded()
        .out;
    let expected = [
        "node1 to node2, over verbs on rxe0:1",
        "long, reused buffer",
        "The data was right on every path",
        "The adapter may be software",
    ];
    assert!(expected.iter().all(|words| text.contains(words)), "{text}");
    rig.run("rmpirun -H node1,node2 --transport tcp rmpi-bench fabric")
        .failed(1, &["fabric measures RDMA", "talk over tcp"]);
}

/// The model is InfiniBand, with LIDs and with the send queues of hardware, which Soft-RoCE is not.
#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn both_builds_conform_on_the_model_adapter() {
    for (build, settings) in BUILDS.into_iter().zip(["", "RMPI_REG_CACHE=0"]) {
        run(&format!(
            "{settings} XDG_CACHE_HOME=$BIN $ROOT/crates/bench/model/on-model \
             rmpirun -n 3 --transport verbs {build}/conformance 8 2000000"
        ))
        .printed(&["3 ranks conform over verbs with seed 8"]);
    }
}
