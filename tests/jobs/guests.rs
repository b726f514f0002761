//! Jobs over real verbs, as an unprivileged user with 8 MiB of lockable memory. See `rig/guests`.

use std::io::Write;

use crate::harness::{Rig, Undo};
use crate::programs::{readme_command, recipe};

const FABRIC_RULES: &str = "nft 'table bridge t { chain c { type filter hook forward priority 0; iifname \"fabric*\" RULE drop; }; }'";

/// Drops the fabric's packets that fit `rule`.
fn dropping<'a>(rig: &'a Rig, rule: &str) -> Undo<'a> {
    rig.with(
        &FABRIC_RULES.replace("RULE", rule),
        "nft delete table bridge t",
    )
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn every_size_crosses_the_fabric_and_not_the_management_network() {
    let rig = Rig::guests();
    let counters = || -> Vec<u64> {
        let files = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts /sys/class/net/eth1/statistics/rx_bytes /sys/class/net/eth0/statistics/rx_bytes";
        rig.run(&format!("ssh node2 cat {files}"))
            .succeeded()
            .out
            .lines()
            .map(|line| line.parse().unwrap())
            .collect()
    };
    rig.run("ssh node2 'id -u; ulimit -l'")
        .printed(&["1000", "8192"]);
    for transport in ["verbs", "rc", "ud"] {
        let before = counters();
        let job = rig.run(&format!(
            "rmpirun -H node1:2,node2:2 --transport shm,{transport} --report conformance"
        ));
        let job = job
            .printed(&[&format!("4 ranks conform over {transport} with seed 1")])
            .exited(0, &[&format!("shm, {transport} on rxe0:1")]);
        let is_unused = |lane: &str| {
            job.err
                .lines()
                .any(|line| line.split_whitespace().eq([lane, "0", "0", "B"]))
        };
        assert_eq!(
            (is_unused("ud"), is_unused("rc")),
            (transport == "rc", transport == "ud"),
            "{}",
            job.err
        );
        let grown: Vec<u64> = counters()
            .into_iter()
            .zip(before)
            .map(|(after, before)| after - before)
            .collect();
        assert!(
            grown[0] > (16 << 20) / 4096 && grown[1] > 16 << 20 && grown[2] < 1 << 20,
            "{grown:?}"
        );
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn eight_threads_mix_calls_and_futures_over_verbs() {
    let rig = Rig::guests();
    for (seed, transport) in ["verbs", "rc", "ud"].iter().enumerate() {
        rig.run(&format!(
            "rmpirun -H node1,node2 --transport {transport} scenario threads {seed} 24 400000"
        ))
        .printed(&["mixed"]);
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn the_readme_commands_check_the_hosts_and_use_rdma() {
    let rig = Rig::guests();
    let check = rig
        .run(&readme_command("rmpirun -H node1:2,node2:2 --check"))
        .succeeded()
        .out;
    assert!(
        [
            "node1, node2",
            "8 MiB",
            "rxe0:1",
            "ACTIVE",
            "RoCE",
            "4096",
            "will use verbs"
        ]
        .iter()
        .all(|words| check.contains(words)),
        "{check}"
    );
    rig.run(&readme_command("rmpirun -H node1:2,node2:2 --report").replace("./app", "hello"))
        .exited(0, &["verbs on rxe0:1", "ud and rc are RDMA"]);
    let table = rig
        .run(&format!(
            "{} --sizes 8,256K --seconds 0",
            readme_command("rmpirun -H node1:2,node2:2 rmpi-bench")
        ))
        .succeeded()
        .out;
    assert!(
        table.starts_with("# allreduce: 4 ranks on node1 node2, over shm + verbs on rxe0:1"),
        "{table}"
    );
    // Emulated guests may well be slower in one direction.
    let links = rig.run("rmpirun -H node1,node2 rmpi-bench links --seconds 0 --csv");
    assert!(
        links
            .out
            .contains("\"node2\",\"node1\",\"verbs on rxe0:1\"")
            && !links.err.contains("no message"),
        "{links:#?}"
    );
    crate::diagnosis::check_trace(
        &rig.run(
            "t=$(mktemp); rmpirun -H node1,node2 --trace $t ring >/dev/null && cat $t && rm $t",
        )
        .succeeded()
        .out,
        2,
    );
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn nothing_is_wrong_with_three_percent_lost() {
    let rig = Rig::guests();
    // A lost RC packet can cost half a second, so that job is the shorter.
    let _loss = dropping(&rig, "numgen random mod 100 < 3");
    let job = rig
        .run("rmpirun -H node1:2,node2 --transport shm,ud --report conformance 2 200000")
        .printed(&["3 ranks conform over ud with seed 2"]);
    assert!(!job.err.contains("resent: 0"), "{}", job.err);
    rig.run("rmpirun -H node1,node2 conformance 3 200000")
        .printed(&["2 ranks conform over verbs with seed 3"]);
    assert_eq!(
        rig.run("rmpirun -H node1:2,node2:2 scenario random 5 1000")
            .succeeded()
            .err,
        ""
    );
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_datagram_lost_before_a_long_computation_arrives() {
    let rig = Rig::guests();
    let mut job = rig.start("rmpirun -H node1,node2 --transport shm,ud scenario send-and-compute");
    assert_eq!(job.line(), "ready");
    let loss = dropping(&rig, "udp dport 4791 counter");
    writeln!(job.child.stdin.as_ref().unwrap()).unwrap();
    assert_eq!(job.line(), "sent");
    rig.run("until nft list table bridge t | grep -q 'packets [1-9]'; do sleep 0.1; done")
        .succeeded();
    drop(loss);
    job.finish()
        .failed(1, &["rank 1 on node2 returned an error: got [42]"]);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_dead_fabric_or_a_port_that_goes_down_names_the_hosts() {
    let rig = Rig::guests();
    let dead = dropping(&rig, "udp dport 4791");
    rig.run("rmpirun -H node1,node2 --peer-timeout 10 pi")
        .failed(1, &["the fabric has failed", "from node1 to node2"]);
    drop(dead);
    let mut job = rig.start("rmpirun -H node1,node2 scenario busy");
    job.ready(2);
    let _down = rig.with(
        "ssh root@node2 ip link set eth1 down",
        "ssh root@node2 'ip link set eth1 up; until rdma link | grep -q ACTIVE; do sleep 0.1; done'",
    );
    job.wait().failed(1, &["rank 1 on node2", "rxe0:1"]);
    let check = rig.run("rmpirun -H node1,node2 --check").exited(1, &[]).out;
    assert!(check.contains("node2: rxe0:1 is down"), "{check}");
    let fallen_back = rig
        .run("rmpirun -H node1:2,node2:2 pi")
        .printed(&["pi is about 3.141592654"]);
    fallen_back.failed(
        0,
        &["warning: using TCP between nodes, because no RDMA port is active on node2"],
    );
    rig.run("rmpirun -H node1,node2 --transport shm,verbs pi")
        .failed(1, &["no RDMA port is active on node2"]);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_port_may_gain_an_address_but_not_lose_the_one_in_use() {
    let rig = Rig::guests();
    let address = |change: &str, host: u8| {
        format!("ssh root@node2 ip address {change} 10.{host}.0.2/24 dev eth1")
    };
    let mut job = rig.start("rmpirun -H node1,node2 scenario busy");
    job.ready(2);
    drop(rig.with(&address("add", 79), &address("delete", 79)));
    job.finish().succeeded();
    let mut job = rig.start("rmpirun -H node1,node2 scenario busy");
    job.ready(2);
    let _gone = rig.with(&address("delete", 78), &address("add", 78));
    job.wait()
        .failed(1, &["rank 1 on node2", "GID or P_Key has changed"]);
    rig.run("rmpirun -H node1,node2 pi")
        .failed(1, &["different kinds of RoCE", "10.78.0.1", "fe80::"]);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn unusable_rdma_is_an_error_and_never_a_fallback() {
    let rig = Rig::guests();
    rig.run("rmpirun -H node1:2,node2:2 sh -c 'ulimit -l 64; exec pi'")
        .failed(
            1,
            &[
                "rxe0:1: cannot lock 4 MiB: the limit is 64 KiB",
                "ulimit -l",
                "--transport shm,tcp",
            ],
        );
    rig.run("rmpirun -H node1,node2 --device mlx5_0 pi")
        .failed(1, &["no RDMA port mlx5_0", "rxe0:1"]);
    let _closed = rig.with(
        "ssh root@node2 'chmod 600 /dev/infiniband/*'",
        "ssh root@node2 'chmod 666 /dev/infiniband/*'",
    );
    rig.run("rmpirun -H node1,node2 pi")
        .failed(1, &["rank 1 on node2", "/dev/infiniband"]);
    let check = rig.run("rmpirun -H node1,node2 --check").exited(1, &[]).out;
    assert!(
        check.contains("unusable") && check.contains("node2: rxe0:1: "),
        "{check}"
    );
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_job_rides_out_a_flap() {
    let rig = Rig::guests();
    for transport in ["rc", "ud"] {
        let line = format!("rmpirun -H node1,node2 --transport {transport} scenario busy");
        let mut job = rig.start(&line);
        job.ready(2);
        let cable = |state: &str| format!("$ROOT/tests/rig/guests cable 2 {state}");
        let pulled = rig.with(&cable("off"), &cable("on"));
        rig.run("ssh node2 'until grep -q DOWN /sys/class/infiniband/rxe0/ports/1/state; do sleep 0.1; done'")
            .succeeded();
        drop(pulled);
        // This outlasts the grace that a port gets.
        std::thread::sleep(std::time::Duration::from_secs(5));
        job.finish().succeeded();
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn of_two_fabrics_the_job_takes_one_that_all_ranks_reach() {
    let rig = Rig::guests();
    // It is on the management network, and comes first by its name.
    let _second = rig.with(
        "ssh root@node2 'rdma link add a0 type rxe netdev eth0 && chmod 666 /dev/infiniband/*'",
        "ssh root@node2 rdma link delete a0",
    );
    let job = rig
        .run("rmpirun -H node1,node2:2 --report pi")
        .exited(0, &["verbs on rxe0:1"]);
    assert!(!job.err.contains("a0:1"), "{}", job.err);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_job_takes_roce_if_infiniband_does_not_join_its_hosts() {
    let rig = Rig::guests();
    let on_both =
        |line: &str| format!("for node in node1 node2; do ssh root@$node '{line}' || exit; done");
    // Each node gets an adapter that leads nowhere, and that sysfs shows as InfiniBand.
    let port = "/sys/class/infiniband/ib0/ports/1";
    let _inner = rig.with(
        &on_both(&format!(
            "rdma link add ib0 type rxe netdev lo && chmod 666 /dev/infiniband/* && cd /tmp && echo InfiniBand >link_layer && \
             echo 0x1 >lid && mount --bind link_layer {port}/link_layer && mount --bind lid {port}/lid"
        )),
        &on_both(&format!("umount {port}/link_layer {port}/lid; rdma link delete ib0")),
    );
    let job = |options| rig.run(&format!("rmpirun -H node1,node2:2 {options}"));
    job("--report pi").exited(0, &["verbs on rxe0:1"]);
    let dead = dropping(&rig, "udp dport 4791");
    job("pi").failed(1, &["no RDMA port of node2 reaches one of node1"]);
    drop(dead);
    let check = job("--check").succeeded().out;
    assert!(check.contains("over verbs on rxe0:1"), "{check}");
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn the_lock_limit_does_not_bind_a_rank_with_cap_ipc_lock() {
    let in_pod = |capabilities: &str, line: &str| {
        Rig::guests().run(&format!(
            "ssh root@node1 \"cd /tmp; ulimit -l 64; PATH=$BIN:$BIN/examples:/usr/bin setpriv --reuid 1000 \
             --inh-caps {capabilities} --ambient-caps {capabilities} rmpirun --transport verbs {line}\""
        ))
    };
    in_pod("-ipc_lock", "-n 2 --oversubscribe pi").exited(1, &["the limit is 64 KiB"]);
    in_pod(
        "+ipc_lock",
        "-n 2 --oversubscribe --report scenario repeat 3000000",
    )
    .exited(0, &["verbs on rxe0:1", "failed: 0"]);
    let check = in_pod("+ipc_lock", "--check").succeeded().out;
    assert!(check.contains("64 KiB, waived"), "{check}");
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn tcp_draws_a_warning_only_if_some_node_has_an_adapter() {
    let rig = Rig::guests();
    let on_both = |line: &str| {
        format!(
            "for node in node1 node2; do ssh root@$node {line} /sys/class/infiniband || exit; done"
        )
    };
    let _hidden = rig.with(&on_both("mount -t tmpfs none"), &on_both("umount"));
    assert_eq!(rig.run("rmpirun -H node1,node2 pi").succeeded().err, "");
    let files = "echo 1: CA >a/node_type; echo 2: INIT >a/ports/1/state; echo InfiniBand >a/ports/1/link_layer";
    rig.run(&format!(
        "ssh root@node2 'cd /sys/class/infiniband; mkdir -p a/ports/1; {files}'"
    ))
    .succeeded();
    rig.run("rmpirun -H node1,node2 pi")
        .failed(0, &["warning: using TCP", "no subnet manager, on node2"]);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn ranks_lock_little_sleep_soundly_and_ignore_other_jobs() {
    let rig = Rig::guests();
    assert!(
        (1000..=4096).contains(
            &rig.run("rmpirun -H node1:2,node2:2 scenario locked")
                .number()
        )
    );
    for transport in ["rc", "ud"] {
        let line = format!("rmpirun -H node1,node2 --transport {transport} scenario straggle 5000");
        assert!(
            rig.run(&line).number() < 250_000,
            "even emulated, a rank that spun would use all five seconds"
        );
    }
    rig.run("rmpirun -H node1,node2 scenario receive-first")
        .failed(1, &["deadlock: every rank is waiting", "node2"]);
    let mut other = rig.start("rmpirun -H node1,node2 --transport ud scenario busy");
    other.ready(2);
    rig.run("rmpirun -H node1,node2:2 -x RMPI_RC_LIMIT=1 -x RMPI_MTU=1024 conformance 4 20000")
        .printed(&["3 ranks conform over verbs with seed 4"]);
    other.finish().succeeded();
}

/// MPICH's `mpiexec` serves the same PMI as `srun --mpi=pmi2`, and needs no daemon in the guests.
#[test]
#[ignore = "needs the guests of tests/run"]
fn pmi_works_with_shared_memory_and_verbs() {
    let line = "$RMPI_TEST_MPICH/bin/mpiexec -launcher ssh -localhost 10.77.0.254 -hosts node1:2,node2:2 $BIN/conformance 6 200000";
    Rig::guests()
        .run(line)
        .printed(&["4 ranks conform over verbs with seed 6"]);
}

/// The guests have Yama, which Ubuntu sets to 1. At 2, only root may trace.
#[test]
#[ignore = "needs the guests of tests/run"]
fn the_kernel_copies_between_ranks_unless_tracing_is_forbidden() {
    let rig = Rig::guests();
    let set =
        |scope: u8| format!("ssh root@node1 'echo {scope} >/proc/sys/kernel/yama/ptrace_scope'");
    for (scope, is_allowed) in [(1, true), (2, false)] {
        let _scope = rig.with(&set(scope), &set(0));
        let job = rig
            .run("rmpirun -H node1:2 -x RMPI_KERNEL_COPY=1 --report scenario long-messages 1 40")
            .succeeded();
        assert_eq!(job.err.contains("kernel copy"), is_allowed, "{}", job.err);
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_dead_fabric_and_a_stuck_transfer_are_named_for_ranks_that_poll() {
    let rig = Rig::guests();
    // The second rule lets the RTS through, and drops the data.
    for (transport, bytes, rule, words) in [
        (
            "ud",
            8,
            "",
            "the fabric may have failed: nothing arrives from node1 to node2",
        ),
        (
            "rc",
            1_000_000,
            "udp dport 4791 udp length > 2000",
            "Rank 1 has not finished an RDMA transfer of 976.6 KiB from rank 0 on node1",
        ),
    ] {
        let job = format!(
            "rmpirun -H node1,node2 --transport {transport} --peer-timeout 10 scenario poll-later {bytes}"
        );
        let mut job = rig.start(&crate::diagnosis::until_notice(&job));
        assert_eq!(job.line(), "ready");
        let _loss = dropping(&rig, rule);
        writeln!(job.child.stdin.as_ref().unwrap()).unwrap();
        let job = job.wait();
        assert!(job.err.contains(words), "{job:#?}");
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn the_manuals_last_step_for_a_new_guest_measures_its_link() {
    let commands = recipe("--stage --check").replace("fabric ", "fabric --seconds 0 ");
    let out = Rig::guests()
        .run(&format!("set -e\n{commands}"))
        .succeeded()
        .out;
    assert!(
        out.contains("will use verbs") && out.contains("Gb/s"),
        "{out}"
    );
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn check_finds_a_fabric_that_carries_nothing() {
    let rig = Rig::guests();
    let _dead = dropping(&rig, "udp dport 4791");
    let check = rig.run("rmpirun -H node1,node2 --check").exited(1, &[]).out;
    assert!(
        check.contains("no message gets through over verbs on rxe0:1"),
        "{check}"
    );
}
