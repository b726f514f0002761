//! Job scripts that were written for other launchers, and the limits of the machines that they run on.

use crate::c::with_prefix;
use crate::harness::{run, start};

/// The hosts of a dry run, in rank order.
fn hosts(line: &str) -> String {
    let job = run(&format!("echo a:2 >hosts; echo b:2 >>hosts; {line}")).succeeded();
    job.out
        .lines()
        .map(|line| line.rsplit(' ').next().unwrap())
        .collect()
}

#[test]
fn published_lines_run() {
    for line in [
        "-n 8 --bind-to core --map-by socket:PE=4 -report-bindings",
        "-np 8 -H localhost:4,localhost:4 -bind-to none -map-by slot -x PATH -mca pml ob1 -mca btl ^openib",
        "-n 8 --hostfile hosts --map-by ppr:2:socket:pe=4",
        "-n 8 --map-by ppr:2:node",
        "-np 1 hello : -np 7 -env A 1",
        "-bootstrap slurm -genvall -n 8",
        "-n 8 --ppn 4 --depth 2 --cpu-bind depth",
        "-np 8 --use-hwthread-cpus --output-filename out",
        "-ln8 -xA=1 -fhosts --prefix /opt/mpi",
    ] {
        let job = format!(
            "echo localhost >hosts; mkdir out; touch out/none; rmpirun {line} hello; cat out/*"
        );
        assert_eq!(
            run(&format!("({job}) | grep -c 'of 8'")).number(),
            8,
            "{line}"
        );
    }
    let ignored = run("rmpirun -n 1 -mca pml ob1 -genvall --mca btl tcp,self true")
        .succeeded()
        .err;
    assert!(
        ignored.lines().count() == 1
            && ignored.contains("-mca pml ob1, -genvall, --mca btl tcp,self"),
        "{ignored}"
    );
    run("rmpirun -n 1 --report-bindings true").exited(0, &["rank 0 on ", " is bound to CPUs "]);
    run("rmpirun -n 2 -mca btl_tcp_if_include eth9 --transport tcp hello")
        .failed(1, &["no address is on eth9"]);
}

#[test]
fn an_option_that_cannot_be_followed_is_refused_by_its_whole_name() {
    for option in [
        "-host-file",
        "-hosts-group",
        "-hybrid-hosts",
        "-hx",
        "-nolocal",
        "-np4",
        "-lh",
        "-Verbose",
        "-fwd-port",
        "-xml",
        "--rankfile",
        "-configfile",
        "--map-by ppr:1:core",
        "--map-by socket:span",
        "--cpu-bind list:0",
        "-mca rmaps seq",
    ] {
        assert_eq!(
            run(&format!("rmpirun -n 1 {option} echo ran"))
                .exited(2, &[option])
                .out,
            ""
        );
    }
    assert!(
        run("rmpirun -help")
            .succeeded()
            .out
            .contains("--cpus-per-rank")
    );
}

#[test]
fn each_program_has_its_own_count_hosts_variables_and_directory() {
    let show = "sh -c 'echo $RMPI_RANK $RMPI_APPNUM $A $G ${PWD##*/}'";
    run(&format!("mkdir x y; rmpirun -genv G g -n 1 -x A=1 -wdir x {show} : -env A 2 --np 2 -wdir y {show} : -H localhost -wdir / {show}"))
        .printed(&["0 0 1 g x", "1 1 2 g y", "2 1 2 g y", "3 2 g"]);
    assert_eq!(
        hosts("rmpirun --dry-run -f hosts -n 1 x : -host c -np 2 y : -n 2 z"),
        "accab"
    );
    let program = "#include <mpi.h>\n#include <stdio.h>\nint main() { int *n, has; MPI_Init(0, 0); MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &n, &has); printf(\"%d\\n\", *n); MPI_Finalize(); }";
    with_prefix(&format!(
        "echo '{program}' | $P/bin/mpicc -xc - && rmpirun -n 1 ./a.out : -n 2 env -i ./a.out"
    ))
    .printed(&["0", "1", "1"]);

    run("rmpirun -n 1 -- echo a : b").printed(&["a : b"]);
    run("rmpirun -n 1 echo a : b").failed(2, &["\"b\" needs -n or -H", "put `--` before"]);
    run("rmpirun -n 1 echo a :").failed(2, &["no program follows"]);
    run("rmpirun -n 1 true : -n 1 --bind-to core true")
        .failed(2, &["--bind-to", "before the first"]);
}

#[test]
fn hosts_and_limits_may_come_from_variables() {
    for name in [
        "OMPI_MCA_orte_default_hostfile",
        "HYDRA_HOST_FILE",
        "I_MPI_HYDRA_HOST_FILE",
    ] {
        assert_eq!(hosts(&format!("{name}=hosts rmpirun --dry-run")), "aabb");
        assert_eq!(hosts(&format!("{name}=hosts rmpirun --dry-run -H c")), "c");
        run(&format!("echo '# none yet' >empty; for file in none empty; do {name}=$file rmpirun true || exit; done")).succeeded();
        run(&format!("{name}=missing rmpirun true")).failed(2, &[name]);
    }
    assert_eq!(
        hosts("I_MPI_HYDRA_HOST_FILE=hosts I_MPI_PERHOST=1 rmpirun --dry-run"),
        "ab"
    );
    let components = "SLURM_JOB_NODELIST=a SLURM_JOB_NODELIST_HET_GROUP_0=a SLURM_JOB_NODELIST_HET_GROUP_1=b,c SLURM_TASKS_PER_NODE_HET_GROUP_1=2,1";
    assert_eq!(hosts(&format!("{components} rmpirun --dry-run")), "abbc");
    run("MPIEXEC_TIMEOUT=0.5 rmpirun -n 1 sleep 600").failed(124, &["MPIEXEC_TIMEOUT has passed"]);
    run("I_MPI_JOB_TIMEOUT=soon rmpirun true").failed(2, &["I_MPI_JOB_TIMEOUT=\"soon\""]);
}

#[test]
fn too_many_ranks_or_threads_draw_a_warning() {
    let warning = |line: &str| {
        run(&format!("unset OMPI_MCA_rmaps_base_oversubscribe; {line}"))
            .succeeded()
            .err
    };
    assert!(warning("taskset -c 0 rmpirun -n 2 true").contains("2 ranks share 1 CPU\n"));
    assert!(
        warning("OMP_NUM_THREADS=2,1 taskset -c 0 rmpirun true")
            .contains("OMP_NUM_THREADS is 2, but")
    );
    assert_eq!(
        warning("rmpirun true; taskset -c 0 rmpirun -n 2 --oversubscribe true"),
        ""
    );
}

#[test]
#[ignore = "needs root, for a mount namespace"]
fn a_cgroups_quota_counts_as_cores() {
    // A pretended cgroup, of either version.
    let quota = "mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; touch cgroup.controllers; echo 100000 100000 >cpu.max
        for group in $(cut -d: -f3 /proc/self/cgroup); do mkdir -p ./$group cpu/$group; cp cgroup.controllers cpu.max ./$group 2>&-
        echo 100000 | tee cpu/$group/cpu.cfs_quota_us >cpu/$group/cpu.cfs_period_us; done; unset OMPI_MCA_rmaps_base_oversubscribe";
    run(&format!(
        "unshare -m bash -c '{quota}; rmpirun echo only; rmpirun -n 2 printenv RMPI_OVERSUBSCRIBED'"
    ))
    .exited(0, &["2 ranks share 1 CPU (the cgroup's quota)"])
    .printed(&["only", "1", "1"]);
}

#[test]
fn a_progress_bar_shows_while_it_is_redrawn() {
    let bar = "until [ -e $file ]; do printf \"\\r50%%\"; sleep 0.05; done";
    let mut job = start(&format!(
        "export file=$(mktemp -u); rmpirun -n 1 sh -c '{bar}' | {{ head -c 4 | tr -d '\\r'; echo; touch $file; cat >/dev/null; rm $file; }}"
    ));
    assert_eq!(job.line(), "50%");
    job.finish().succeeded();
}

#[test]
fn a_limit_that_is_in_the_way_is_named() {
    run("ulimit -n 64; rmpirun -n 40 hello").failed(1, &["Raise `ulimit -n`, which is 64."]);
    run("ulimit -f 8; rmpirun -n 2 hello")
        .failed(1, &["shared memory", "Raise `ulimit -f`, which is 8 KiB."]);
    run("ulimit -f 8; rmpirun -n 1 seq 99999 >out").failed(1, &["Raise `ulimit -f`"]);
    run("rmpirun -n 100 sh -c 'ulimit -v 30000; exec hello'").exited(1, &["Raise `ulimit -v`"]);
    run("rmpirun -n 30 --transport tcp sh -c 'ulimit -n 24; exec scenario alltoall-memory 4096'")
        .exited(1, &["Raise `ulimit -n`, which is 24."]);
    run("without sched_setaffinity rmpirun -n 2 scenario nodes")
        .exited(0, &["run unbound, since sched_setaffinity is denied"])
        .printed(&["[2, 2]"]);
    run("rmpirun -n 2 --transport tcp --report hello").exited(0, &["tcp on lo"]);
}
