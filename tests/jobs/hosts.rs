//! Jobs over real ssh, on hosts that are namespaces. See `rig/hosts`.

use nix::sys::signal::Signal;

use crate::harness::{DEADLOCKS, Rig, all_end, eventually, process, run, signal};
use crate::{diagnosis, launch};

/// `line` on another host of the rig.
fn on(host: &str, line: &str) -> String {
    format!("$ROOT/tests/rig/hosts on {host} sh -c \"{line}\"")
}

/// A change that drops the packets that fit `rule` as they come to `host`, and its undoing.
fn dropping(host: &str, rule: &str) -> (String, String) {
    (
        on(
            host,
            &format!(
                "nft 'table inet t {{ chain c {{ type filter hook input priority 0; {rule} drop; }}; }}'"
            ),
        ),
        on(host, "nft delete table inet t"),
    )
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn conforms_in_any_placement() {
    let rig = Rig::hosts();
    for options in [
        "-H n1:4,n2:3",
        "-H n1:3,n2:3,head --map-by node",
        "-H n1:2,head:4,n2 --data-net ib0",
    ] {
        assert_eq!(
            rig.run(&format!("rmpirun {options} conformance 5 4000000"))
                .printed(&["7 ranks conform over tcp with seed 5"])
                .err,
            ""
        );
    }
    // More than eight ranks, so that short parts go up and down trees.
    for options in [
        "-H n1:5,n2:7,head:3",
        "-H n1:5,n2:5,head:5 --map-by node -x RMPI_SYNC_SENDS=1",
    ] {
        rig.run(&format!("rmpirun {options} conformance 6 1000000"))
            .printed(&["15 ranks conform over tcp with seed 6"]);
    }
    rig.run("rmpirun -H n1,n2 --transport shm hello")
        .failed(1, &["cannot join n1, n2"]);
    rig.run("rmpirun -H n1,n2 --transport shm,verbs hello")
        .failed(1, &["no RDMA port is active on n1, n2"]);
    rig.run("rmpirun -H n1,n2 --data-net eth9 hello")
        .failed(1, &["no address is on eth9", "ib0"]);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn two_names_are_one_node_and_the_report_shows_the_networks() {
    let rig = Rig::hosts();
    let job = rig
        .run("rmpirun -H n1,second,n1-ib --data-net 10.92.0.0/24 --report scenario nodes")
        .printed(&["[2, 1, 2]"]);
    job.exited(
        0,
        &[
            "3 ranks on 2 nodes",
            "shm, tcp on ib0",
            "TCP ring over eth0 (10.91.0.0/24)",
        ],
    );
    rig.run("rmpirun -H n1,n2 --control-net ib0 --report hello")
        .exited(0, &["TCP ring over ib0", "tcp on ib0"]);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn any_login_gets_the_same_bytes_and_runs_none_of_them() {
    let line = r#"cd "$(mktemp -d)" && mkdir "a b's !\$x" && cp $BIN/rmpirun "a b's !\$x/"
        export ODD=$'`touch run` $(touch run) "\'\n\xff' LONG=$(printf %0100000d 1) EMPTY= SSH_AUTH_SOCK=mine
        show='printf "[%s]" "$@" "$ODD" "$LONG" "${EMPTY-unset}" | cksum; echo ${SSH_AUTH_SOCK-left behind}'
        expected=$(sh -c "$show" - "" "$ODD" "$LONG" | head -1)
        ./a*/rmpirun -H csh@n1,noisy@n2 sh -c "$show" - "" "$ODD" "$LONG" | sed "s/$expected/same/"; test ! -e run && rm -r "$PWD""#;
    assert_eq!(
        Rig::hosts()
            .run(line)
            .printed(&["same", "same", "left behind", "left behind"])
            .err,
        ""
    );
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn a_login_that_fails_is_named_with_its_own_words() {
    let rig = Rig::hosts();
    rig.run("rmpirun -H n1,nowhere true")
        .failed(1, &["nowhere: ", "Could not resolve hostname"]);
    rig.run("rmpirun -H n1,n2 --rsh 'ssh -o UserKnownHostsFile=/dev/null' true")
        .failed(1, &["Host key verification failed"]);
    rig.run("rmpirun -H n1,stranger@n2 true")
        .failed(1, &["n2: ", "Permission denied"]);
    let (change, undo) = dropping("n2", "tcp dport 22");
    let _firewall = rig.with(&change, &undo);
    rig.run("rmpirun -H n1,n2 --peer-timeout 3 true")
        .failed(1, &["n2: no answer"]);
    let on_terminal = rig.run("script -qec 'rmpirun -H n1,n2 --peer-timeout 4 true' /dev/null");
    assert!(
        on_terminal.out.contains("waiting for n2"),
        "{on_terminal:#?}"
    );
    let check = rig
        .run("rmpirun -H n1,n2 --check --peer-timeout 3")
        .exited(1, &[])
        .out;
    assert!(
        check.contains("FAILED") && check.contains("n2: no answer") && check.contains("none"),
        "{check}"
    );

    let mut starting = rig.start("exec rmpirun -H n1,n2 true");
    let children = || {
        std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
    };
    let logins = || {
        children()
            .filter(|&pid| process(pid).is_some_and(|(_, parent)| parent == starting.pid()))
            .collect::<Vec<i32>>()
    };
    let is_ssh = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "ssh\n")
    };
    eventually("both logins run", || {
        logins().into_iter().filter(is_ssh).count() == 2
    });
    let logins = logins();
    starting.child.kill().unwrap();
    all_end(&logins);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn a_bare_node_needs_stage_and_is_left_clean() {
    let rig = Rig::hosts();
    rig.run("rmpirun -H n1,n3 hello")
        .failed(1, &["n3: rmpirun is neither at /", "--stage"]);
    rig.run("cd $(mktemp -d); cp $BIN/rmpirun .; ./rmpirun -H n1,n3 hello; status=$?; rm -r $PWD; exit $status")
        .failed(1, &["n3: cannot find the program hello", "--stage"]);
    let old =
        r#"rmpirun -H n1 --rsh "sh -c 'printf \"\\0rmpi-ag\\7\\0\\0\\0\"; cat >/dev/null' -" true"#;
    rig.run(old)
        .failed(1, &["n1: ", "its protocol is 00000007", "--stage"]);
    rig.run("rmpirun -H n1,csh@n3:2 --stage scenario nodes")
        .printed(&["[1, 2, 2]"]);
    let mut job = rig.start("exec rmpirun -H n3 --stage scenario straggle 600000");
    let copy = std::fs::read_link(format!("/proc/{}/exe", job.ready(1)[0])).unwrap();
    assert!(copy.starts_with("/tmp"));
    signal(job.pid(), Signal::SIGKILL);
    eventually("the copies are removed", || {
        !copy.parent().unwrap().exists()
    });
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn a_firewall_in_the_ring_is_named_and_a_port_range_gets_through() {
    let rig = Rig::hosts();
    let (change, undo) = dropping(
        "n2",
        "tcp flags syn / syn,ack tcp dport != { 22, 20000-20009 }",
    );
    let _firewall = rig.with(&change, &undo);
    rig.run("rmpirun -H n1,n2 --peer-timeout 4 hello")
        .failed(1, &["n1: cannot reach n2", "10.91.0.12:", "--port-range"]);
    rig.run("rmpirun -H n1:2,n2:2 --port-range 20000-20009 pi")
        .printed(&["pi is about 3.141592654"]);
}

/// The message takes twice the peer timeout, nearly all of it in one window.
#[test]
#[ignore = "needs the hosts of tests/run"]
fn a_slow_link_is_no_failed_fabric() {
    let rig = Rig::hosts();
    let change = on(
        "n1",
        "tc qdisc add dev ib0 root tbf rate 800kbit burst 4k latency 1s",
    );
    let _slow = rig.with(&change, &on("n1", "tc qdisc del dev ib0 root"));
    rig.run("rmpirun -H n1,n2 --data-net ib0 --peer-timeout 4 scenario transfer 960000")
        .printed(&["960000 bytes are intact"]);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn a_node_that_is_frozen_or_cut_off_is_named_and_cleans_up() {
    let rig = Rig::hosts();
    let line = "exec rmpirun -H n1,n2 --peer-timeout 4 scenario busy";
    let mut job = rig.start(line);
    let pids = job.ready(2);
    let agent = process(pids[1]).unwrap().1;
    signal(agent, Signal::SIGSTOP);
    job.wait()
        .failed(1, &["n2: no answer", "frozen or cut off"]);
    process(agent).inspect(|_| signal(agent, Signal::SIGCONT));
    all_end(&pids);

    let mut job = rig.start(line);
    let pids = job.ready(2);
    let (change, undo) = dropping("n2", "");
    let _cut = rig.with(&change, &undo);
    job.wait().failed(1, &["n2: no answer"]);
    all_end(&pids);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn strangers_at_the_listeners_change_nothing() {
    let rig = Rig::hosts();
    // The last host logs in late, which keeps the others' ring listeners open. The ranks' stay open throughout.
    let slow_ssh = r#"sh -c 'test $0 != n2 || sleep 3; exec ssh $0 "$1"'"#;
    let line = "exec rmpirun -H n1:2,n2 --rsh \"$SLOW\" --port-range 21000-21002 scenario busy";
    let mut job = rig.start(&format!("read -r SLOW <<'END'\n{slow_ssh}\nEND\n{line}"));
    let pester = |ports: &str| {
        let wait = "until (: >/dev/tcp/n1/$port) 2>/dev/null; do sleep 0.05; done; exec {silent}<>/dev/tcp/n1/$port";
        let garbage =
            "for bytes in 5 36 100000; do head -c $bytes /dev/urandom >/dev/tcp/n1/$port; done";
        let mut pest = rig.start(&format!(
            "for port in {ports}; do {wait}; {garbage}; done; echo \"done\"; cat"
        ));
        assert_eq!(pest.line(), "done");
        pest
    };
    let _at_ring = pester("21000");
    job.ready(3);
    let _at_ranks = pester("$(ssh n1 ss -Htln | grep -o ':2100.' | tr -d :)");
    rig.run(&on("n1", r"grep -o '@rmpi-[0-9a-f]\{16\}' /proc/net/unix | python3 -c 'import socket, sys; [socket.socket(1, 2).sendto(bytes(99), chr(0) + name[1:-1]) for name in sys.stdin]'")).succeeded();
    assert_eq!(job.finish().succeeded().err, "");
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn deadlocks_and_first_causes_are_found_across_hosts() {
    let rig = Rig::hosts();
    for (mistake, words) in DEADLOCKS {
        rig.run(&format!("rmpirun -H n1,head,n2:2 scenario {mistake}"))
            .failed(1, words);
    }
    rig.run("ulimit -c 0; rmpirun -H n1:2,n2:2 scenario crash")
        .failed(134, &["rank 3 on n2 was killed by SIGABRT"]);
    diagnosis::check_trace(
        &rig.run("t=$(mktemp); rmpirun -H n1:2,n2 --trace $t ring >/dev/null && cat $t && rm $t")
            .succeeded()
            .out,
        3,
    );
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn streams_signals_and_clean_up_work_across_hosts() {
    let rig = Rig::hosts();
    launch::check_output(&|line| rig.run(line), "-H n1:2,n2:2");
    launch::check_signals(&|line| rig.start(line), "-H n1,n2");
    launch::check_clean_up(&|line| rig.start(line), "-H n1,n2");
}

#[test]
#[ignore = "needs the crowd of tests/run"]
fn a_job_on_128_hosts_starts_reduces_and_ends() {
    let _turn = crate::harness::crowd();
    let job = run("rmpirun -H 'c[1-128]' --rsh \"$ROOT/tests/rig/crowd on\" --report pi")
        .printed(&["pi is about 3.141592654"]);
    assert!(
        job.exited(0, &["128 ranks on 128 nodes", "tcp on eth0"])
            .err
            .lines()
            .count()
            < 24
    );
}

/// The most requests, and the most bytes of answers, that a rank has needed to reach its two neighbours.
fn start_up_costs(launcher: &str, ranks: usize) -> [u64; 2] {
    let hosts = (1..=ranks / 8).map(|host| format!("c{host}:8"));
    let hosts = hosts.collect::<Vec<_>>().join(",");
    let job = run(&format!(
        "printf '#!/bin/sh\\n[ $1 = -x ] && shift; h=$1; shift; exec $ROOT/tests/rig/crowd on $h \"$*\"' >rsh; chmod +x rsh
         {launcher} -hosts {hosts} env RMPI_LOG=debug RMPI_TRANSPORT=shm,tcp scenario neighbours 2>&1"
    ));
    let out = job.succeeded().out;
    let lines: Vec<&str> = out
        .lines()
        .filter(|line| line.contains("leaving"))
        .collect();
    assert_eq!(lines.len(), ranks, "{out}");
    ["requests=", "bytes="].map(|field| {
        let value = |line: &&str| {
            line.split(field)
                .nth(1)
                .unwrap()
                .split(' ')
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        lines.iter().map(value).max().unwrap()
    })
}

#[test]
#[ignore = "needs the crowd and MPICH of tests/run"]
fn a_ranks_start_up_does_not_grow_with_the_job() {
    let _turn = crate::harness::crowd();
    let hydra = "nsenter --net=/run/netns/rmpi-c1 $RMPI_TEST_MPICH/bin/mpiexec -localhost 10.93.0.1 -launcher rsh -launcher-exec $PWD/rsh";
    for launcher in ["rmpirun --peer-timeout 300 --rsh ./rsh", hydra] {
        let costs = [64, 256, 1024].map(|ranks| start_up_costs(launcher, ranks));
        println!("{launcher}: {costs:?}");
        for index in 0..2 {
            assert!(
                2 * costs[2][index] < 3 * costs[0][index],
                "{launcher}: {costs:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn limits_and_several_programs_reach_remote_ranks() {
    let rig = Rig::hosts();
    rig.run("ulimit -Sc 1000; ulimit -Ss 4000; umask 027; rmpirun -H n1 bash -c 'ulimit -c; ulimit -s; umask'")
        .printed(&["1000", "4000", "0027"]);
    rig.run("rmpirun --stage -H n3 /bin/echo one : -H n3,n1 /bin/hostname")
        .printed(&["one", "n3", "n1"]);
    let config = "cd $(mktemp -d); trap 'rm -r $PWD' EXIT; cat /etc/ssh/ssh_config - >config <<<'RemoteCommand tmux'";
    rig.run(&format!(
        "{config}; rmpirun --rsh 'ssh -F config' -H n1 hostname"
    ))
    .printed(&["n1"]);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn logins_that_sshd_drops_are_tried_again() {
    let rig = Rig::hosts();
    // Only one login at a time gets past this server.
    let server = "/usr/sbin/sshd -De -f /dev/null -p 2222 -h $S/host_key -o AuthorizedKeysFile=$S/key.pub -o StrictModes=no -o MaxStartups=1";
    rig.run(&format!(
        "S=${{RMPI_RIG_STATE:-/var/tmp/rmpi-rig}}/hosts; {server} & trap 'kill $!' EXIT; until ssh -qp 2222 head true; do sleep 0.1; done
         rmpirun --rsh 'ssh -p 2222' -H 'root@127.0.1.[1-6]' echo in"
    ))
    .exited(0, &["MaxStartups"])
    .printed(&["in"; 6]);
}
