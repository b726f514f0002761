//! The launcher on one machine.

use std::io::Write;

use nix::sys::signal::Signal;

use crate::harness::{Running, all_end, eventually, process, run, signal, start};

#[test]
fn ranks_get_their_place_the_environment_and_the_directory() {
    let script = "echo $RMPI_RANK $RMPI_SIZE $RMPI_LOCAL_RANK $RMPI_LOCAL_SIZE $A $B $C ${PWD##*/}";
    run(&format!("mkdir 'a b'; A=1 rmpirun -np 2 -x B=2 -genv C 3 -wdir 'a b' --oversubscribe --allow-run-as-root sh -c '{script}'"))
        .printed(&["0 2 0 2 1 2 3 a b", "1 2 1 2 1 2 3 a b"]);
    run("rmpirun -n 2 -l echo -np 3 --help").printed(&["[0] -np 3 --help", "[1] -np 3 --help"]);
}

#[test]
fn a_dry_run_follows_every_spelling_and_scheduler() {
    for line in [
        "rmpirun -H a:2,b:2",
        "rmpirun -hosts a,b -ppn 2",
        "rmpirun -host a -host b -N 2",
        "rmpirun --host=a,b -npernode 2",
        "rmpirun -hostfile file",
        "rmpirun -machinefile file -n 4",
        "PBS_NODEFILE=file rmpirun",
        "LSB_DJOB_HOSTFILE=file rmpirun",
        "LSB_MCPU_HOSTS='a 2 b 2' rmpirun",
        "SLURM_JOB_NODELIST=a,b SLURM_TASKS_PER_NODE='2(x2)' rmpirun",
        "SLURM_JOB_NODELIST=x rmpirun -f file",
    ] {
        let job = run(&format!(
            "printf 'a\\r\\na\\r\\nb SLOTS = 2' >file; {line} --dry-run"
        ))
        .succeeded();
        assert_eq!(
            job.out, "rank 0 host a\nrank 1 host a\nrank 2 host b\nrank 3 host b\n",
            "{line}"
        );
    }
}

#[test]
fn bad_usage_is_one_clear_error() {
    run("rmpirun --nonsense true").exited(2, &["--nonsense"]);
    run("rmpirun --check ./app").exited(2, &["'--check' cannot be used with"]);
    run("rmpirun --transport carrier-pigeon true")
        .exited(2, &["choose among shm, verbs, rc, ud and tcp"]);
    run("rmpirun -n 1000001 true").exited(2, &["limit of 1000000"]);
    run("rmpirun -H 'n[1-99999][1-99999]' true").failed(2, &["limit of 1000000 ranks"]);
    run("rmpirun -n 65536 true").failed(2, &["limit is 65535"]);
    run("cargo-rmpirun -n 2 stray").exited(2, &["after `--`"]);
    assert!(
        run("rmpirun --check --data-net eth9")
            .exited(1, &[])
            .out
            .contains("no address is on eth9")
    );
    run("RMPI_MTU=7 rmpirun true").failed(2, &["RMPI_MTU"]);
    run("printf 'a\\n-oProxyCommand=x' >hosts; rmpirun -f hosts --rsh 'touch reached' true || { test ! -e reached && exit 2; }").failed(2, &["hosts:2: "]);
    run("rmpirun -n 4 ./missing").failed(1, &["cannot find the program ./missing", "--stage"]);
    run("rmpirun -n 4 --wdir /nowhere true").failed(1, &["--wdir /nowhere"]);
}

#[test]
fn the_status_is_that_of_the_first_rank_to_fail() {
    run("rmpirun -n 3 sh -c 'test $RMPI_RANK = 1 && exit 7; sleep 600'").failed(7, &["rank 1 on "]);
    run("rmpirun -n 1 sh -c 'kill -40 $$'").failed(168, &["killed by signal 40"]);
}

#[test]
fn a_foreign_launcher_or_a_second_run_is_an_error() {
    run("OMPI_COMM_WORLD_SIZE=2 hello").exited(1, &["one of 2 tasks", "srun --mpi=pmi2"]);
    assert!(
        run("SLURM_PROCID=0 hello")
            .succeeded()
            .out
            .starts_with("hello from rank 0 of 1")
    );
    assert!(
        run("rmpirun -n 2 scenario twice")
            .succeeded()
            .out
            .contains("only once")
    );
}

/// `options` place four ranks.
pub fn check_output(run: &dyn Fn(&str) -> crate::harness::Finished, options: &str) {
    let fragments = "for line in 1 2 3; do for part in $(seq 200); do printf %0500d 0 | tr 0 $RMPI_RANK; done; echo; done";
    let ending = "printf last$RMPI_RANK >&2; scenario crash";
    let job = run(&format!(
        "ulimit -c 0; rmpirun {options} sh -c '{fragments}; {ending}'"
    ))
    .exited(134, &["last0", "last1", "last2", "last3"]);
    let mut lines: Vec<&str> = job.out.lines().collect();
    lines.sort();
    assert!(
        lines
            == (0..12)
                .map(|line| (line / 3).to_string().repeat(100_000))
                .collect::<Vec<_>>()
    );

    run(&format!("rmpirun {options} yes | head -1")).exited(141, &[]);
    let slow_reader = "(sleep 2; awk '/VmHWM/ {print $2}' /proc/$(cat $file)/status; wc -c)";
    let job = run(&format!(
        "export file=$(mktemp); sh -c 'echo $$ >$file; exec rmpirun {options} sh -c \"yes | head -c 50000000\"' | {slow_reader}; rm $file"
    ));
    assert!(
        job.out.lines().next().unwrap().parse::<u32>().unwrap() < 30_000
            && job.number() == 200_000_000
    );

    let input = "head -c 100000000 <(seq 20000000)";
    let expected = run(&format!("{input} | cksum")).out;
    run(&format!("{input} | rmpirun {options} --stdin 3 sh -c 'test $RMPI_RANK != 3 || {{ sleep 1; cksum; }}'"))
        .printed(&[expected.trim()]);
    run(&format!("rmpirun {options} true </dev/zero")).succeeded();
}

#[test]
fn streams_arrive_whole_and_nothing_hangs_on_them() {
    check_output(&run, "-n 4");
    run("rmpirun -n 2 --output-dir 'o/p' sh -c 'echo a$RMPI_RANK; echo b >&2'; cat o/p/rank-{0.out,1.out,1.err}")
        .printed(&["a0", "a1", "b"]);
    run("echo unread | rmpirun -n 1 --stdin none cat").printed(&[]);
}

#[test]
fn a_prompt_shows_before_its_answer() {
    // The filter ends the line that the prompt leaves open.
    let mut job = start(
        "rmpirun -n 1 sh -c 'printf \"name? \"; read name; echo $name' | { head -c 6; echo; cat; }",
    );
    assert_eq!(job.line(), "name?");
    writeln!(job.child.stdin.as_ref().unwrap(), "Ada").unwrap();
    job.finish().printed(&["Ada"]);
}

/// However the job is attacked, all its processes end. `options` place two ranks.
pub fn check_clean_up(start: &dyn Fn(&str) -> Running, options: &str) {
    use Signal::*;
    // Each rank ignores polite signals, and has a child that has left its process group.
    let rank = "trap \"\" INT TERM HUP; setsid sleep 600 & echo ready 0 $$; echo ready 1 $!; wait";
    // The tests themselves may run under nohup.
    let line = format!("exec env --default-signal=HUP rmpirun {options} sh -c '{rank}'");
    let attacks: [(&[Signal], usize); 7] = [
        (&[SIGINT], 0),
        (&[SIGINT, SIGTERM], 0),
        (&[SIGTERM], 0),
        (&[SIGHUP], 0),
        (&[SIGKILL], 0),
        (&[SIGKILL], 1),
        (&[SIGKILL], 2),
    ];
    for (signals, ancestor, mut job) in
        attacks.map(|(signals, ancestor)| (signals, ancestor, start(&line)))
    {
        let mut pids = job.ready(4);
        let agents: Vec<i32> = pids[..2]
            .iter()
            .map(|&pid| process(pid).unwrap().1)
            .collect();
        let victim = [job.pid(), agents[1], process(agents[1]).unwrap().1][ancestor];
        signals.iter().for_each(|&which| signal(victim, which));
        let job = job.finish();
        assert!(
            if ancestor == 0 {
                job.status == 128 + signals[0] as i32
            } else {
                job.status == 1 && job.err.contains("agent is gone")
            },
            "{job:#?}"
        );
        pids.extend(agents);
        all_end(&pids);
    }
}

#[test]
fn a_job_under_nohup_outlasts_a_hang_up() {
    let mut job = start("exec nohup rmpirun -n 1 sh -c 'echo ready; cat'");
    assert_eq!(job.line(), "ready");
    signal(job.pid(), Signal::SIGHUP);
    writeln!(job.child.stdin.as_ref().unwrap(), "alive").unwrap();
    job.finish().printed(&["alive"]);
}

#[test]
fn no_process_outlives_its_job() {
    check_clean_up(&start, "-n 2");
    let pid = run("rmpirun -n 1 sh -c 'setsid sleep 600 & echo $!'").number();
    all_end(&[pid as i32]);
}

/// `options` place two ranks.
pub fn check_signals(start: &dyn Fn(&str) -> Running, options: &str) {
    let traps = "for s in USR1 USR2; do trap \"echo $s\" $s; done; trap \"echo TERM; exit\" TERM";
    let mut job = start(&format!(
        "exec rmpirun {options} --peer-timeout 3 sh -c '{traps}; echo ready $RMPI_RANK $$; while :; do sleep 0.1; done 2>&-'"
    ));
    let pids = job.ready(2);
    // A shell that is starting a child waits for it, and then only the child shows as stopped.
    let are_stopped = || {
        pids.iter()
            .all(|&pid| "TD".contains(process(pid).unwrap().0))
    };
    signal(job.pid(), Signal::SIGTSTP);
    eventually("the job is paused", || {
        process(job.pid()).unwrap().0 == 'T' && are_stopped()
    });
    std::thread::sleep(std::time::Duration::from_secs(4));
    signal(job.pid(), Signal::SIGCONT);
    for which in [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTERM] {
        signal(job.pid(), which);
        assert_eq!([job.line(), job.line()], [&which.as_str()[3..]; 2]);
    }
    job.finish().failed(143, &["SIGTERM"]);
}

#[test]
fn signals_reach_the_ranks_and_a_pause_is_no_failure() {
    check_signals(&start, "-n 2");
}

#[test]
fn binding_stays_inside_the_mask_and_piles_nothing_up() {
    let cpus = |prefix: &str, options: &str| -> Vec<String> {
        let job = run(&format!(
            "{prefix} rmpirun {options} awk '/Cpus_allowed_list/ {{print $2}}' /proc/self/status"
        ))
        .succeeded();
        job.out.lines().map(String::from).collect()
    };
    let (all, cores) = (
        cpus("", "-n 1 --bind-to none").remove(0),
        std::thread::available_parallelism().unwrap().get(),
    );
    let mut own = cpus("", "");
    own.sort();
    own.dedup();
    assert!(
        own.len() >= cores && own.iter().all(|cpu| cpu.parse::<usize>().is_ok()),
        "{own:?}"
    );
    assert!(
        cpus("", "-n 1") == [&*all]
            && cpus("", &format!("-n {}", own.len() + 1))
                .iter()
                .all(|list| *list == all)
    );
    assert_eq!(
        cpus(&format!("taskset -c {}", own[1]), "-n 2"),
        [&*own[1]; 2]
    );
    let mut first = start(
        "exec rmpirun -n 1 --bind-to core sh -c 'grep Cpus_allowed_list /proc/self/status | cut -f 2; cat'",
    );
    assert_ne!([first.line()], *cpus("", "-n 1 --bind-to core"));
}

#[test]
fn a_report_of_many_ranks_fits_a_screen() {
    let job = run("rmpirun -n 200 --report pi").exited(0, &["200 ranks on 1 node", "0-199", "shm"]);
    assert!(job.err.lines().count() < 24, "{}", job.err);
}

#[test]
fn the_man_page_and_completions_have_the_options() {
    run("for page in man bash zsh fish; do rmpirun --generate $page | tr -d '\\\\' | grep -c peer-timeout; done")
        .succeeded();
}

#[test]
fn the_pages_have_the_variables_and_the_other_names() {
    let page = run("rmpirun --generate man").succeeded().out;
    let names =
        run(r#"grep -oh '"RMPI_[A-Z_]*[A-Z]"' $ROOT/crates/control/src/settings.rs | tr -d '"'"#)
            .succeeded()
            .out;
    let is_private = |name: &str| ["RMPI_REPORT", "RMPI_SIMULATOR"].contains(&name);
    assert!(
        names.lines().count() > 15
            && names
                .lines()
                .all(|name| page.contains(name) || is_private(name)),
        "{names}"
    );
    run("rmpi-bench --generate man | grep '^.TH rmpi-bench'").succeeded();
    run(
        ". <(rmpirun --generate bash); COMP_WORDS=(mpiexec --peer) COMP_CWORD=1
        $(complete -p mpiexec | sed 's/.*-F //; s/ .*//') mpiexec --peer mpiexec; echo $COMPREPLY",
    )
    .printed(&["--peer-timeout"]);
    run("for shell in zsh fish; do rmpirun --generate $shell | grep -q 'mpirun mpiexec\\|-c mpiexec' || exit; done").succeeded();
}

#[test]
fn lines_can_have_a_time_and_ranks_a_numa_node_each() {
    let out = run("rmpirun --map-by ppr:1:numa:pe=1 --timestamp-output -l echo hello")
        .succeeded()
        .out;
    let nodes = run("cat /sys/devices/system/node/node*/cpulist | grep -c .").number();
    let (time, rest) = out.split_once(' ').unwrap();
    assert!(
        time.len() == 24 && time.ends_with('Z') && rest.contains("[0] hello"),
        "{out}"
    );
    assert_eq!(out.lines().count() as u64, nodes);
}

#[test]
fn the_report_and_the_status_come_as_json() {
    let json = |line: &str| serde_json::from_str::<serde_json::Value>(line).unwrap();
    let job = run("rmpirun -n 2 --report --json sh -c 'pi; printf unfinished'").succeeded();
    let report = json(job.out.lines().last().unwrap());
    assert!(
        report["ranks"][1]["totals"]["sent"]["shm"]["messages"]
            .as_u64()
            .unwrap()
            > 0
            && job.err.is_empty(),
        "{job:#?}"
    );
    run("rmpirun --json true").exited(2, &["--check"]);

    let mut job = start("exec rmpirun -n 2 sh -c 'echo; cat'");
    job.line();
    let all = run("rmpirun --status --json").out;
    let own = all
        .lines()
        .map(json)
        .find(|it| it["pid"] == job.pid())
        .unwrap();
    assert!(
        own["size"] == 2 && own["states"][0]["is_waiting"] == false,
        "{own}"
    );
    job.finish().succeeded();
}
