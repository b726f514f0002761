//! Every rank joins its own job, or the job fails and says why.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use crate::c::with_prefix;
use crate::harness::{Finished, run};

/// Runs `line` as [`with_prefix`] does, with `$J` as the folder of these tests' programs.
fn with_programs(line: &str) -> Finished {
    with_prefix(&format!("J=$ROOT/tests/joining; {line}"))
}

#[test]
#[ignore = "needs Python, libibverbs-dev, and root or user namespaces"]
fn a_slow_pmi_server_loses_no_request() {
    let on_model = "RMPI_TRANSPORT=verbs XDG_CACHE_HOME=$BIN $ROOT/crates/bench/model/on-model";
    for fabric in ["RMPI_TRANSPORT=tcp", on_model] {
        for arguments in ["", "unreceived"] {
            with_programs(&format!(
                "$P/bin/rmpicc $J/last_message.c && {fabric} python3 $J/slow_pmi.py 2 ./a.out {arguments}"
            ))
            .succeeded();
        }
    }
}

#[test]
#[ignore = "needs a new OpenSSH, which tests/run installs"]
fn an_old_and_a_new_ssh_try_a_dropped_login_again() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let (report, logins) = mpsc::channel();
    std::thread::spawn(move || {
        for mut login in server.incoming().flatten() {
            report.send(()).unwrap();
            // With the client's banner read, the close is a clean one and not a reset.
            assert!(login.read(&mut [0; 256]).unwrap() > 0);
            login.write_all(b"Exceeded MaxStartups\r\n").unwrap();
        }
    });
    for ssh in ["ssh", "$RMPI_TEST_SSH"] {
        run(&format!(
            "rmpirun --rsh \"{ssh} -F none -p {port}\" -H me@127.0.0.1 true"
        ))
        .failed(1, &["Connection closed by"]);
        assert_eq!(logins.try_iter().count(), 6, "{ssh}");
    }
}

#[test]
fn frameworks_find_the_jobs_size_and_a_nested_program_is_not_misled() {
    run("rmpirun -n 2 sh -c 'echo $OMPI_COMM_WORLD_SIZE $PMI_SIZE'").printed(&["2 2"; 2]);
    run("rmpirun -n 2 sh -c 'unset RMPI_LINK; scenario nodes; rmpirun -n 3 scenario nodes'")
        .printed(&["[1]", "[1]", "[3, 3, 3]", "[3, 3, 3]"]);
    run("rmpirun -n 2 env -u RMPI_LINK -u RMPI_RANK -u RMPI_SIZE scenario nodes")
        .printed(&["[2, 2]"]);
    run("rmpirun -n 2 env -u RMPI_LINK OMPI_COMM_WORLD_SIZE=3 hello")
        .exited(1, &["one of 3 tasks"]);
}

/// Runs `line` with `./size` as a program of the MPI in `prefix`.
fn with_other_mpi(prefix: &str, library: &str, line: &str) -> Finished {
    with_programs(&format!(
        "O={prefix}; cc -I$O/include $J/size.c -L$O/lib -Wl,-rpath,$O/lib -l{library} -o size && \
         export UCX_TLS=self PATH=$PATH:$O/bin && {line}"
    ))
}

#[test]
#[ignore = "needs MPICH and Open MPI, which tests/run installs"]
fn a_program_of_another_mpi_ends_the_job() {
    let named = ["uses another MPI's library", "rmpicc"];
    for library in ["mpi", "mpi_abi"] {
        for command in ["./size", "sh -c './size; true'"] {
            let job = with_other_mpi("$M", library, &format!("rmpirun -n 2 {command}"));
            assert!(job.status != 0 && job.out.is_empty(), "{job:#?}");
            let status = job.status;
            job.failed(status, &named);
        }
    }
    with_other_mpi("$M", "mpi", "rmpirun -n 2 env -i UCX_TLS=self ./size").failed(1, &named);
    let open_mpi = |line| with_other_mpi("$RMPI_TEST_OPEN_MPI", "mpi", line);
    for (line, words) in [
        ("rmpirun -n 2 ./size", "library, libmpi.so.40,"),
        ("rmpirun -n 2 sh -c ./size", "Build it with rmpicc"),
    ] {
        let job = open_mpi(line);
        assert!(
            job.status != 0 && job.out.is_empty() && job.err.contains(words),
            "{job:#?}"
        );
    }
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn another_mpi_that_splits_no_job_is_left_alone() {
    let job = |line| with_other_mpi("$M", "mpi", line);
    job("rmpirun -n 1 ./size").printed(&["size 1"]);
    job("rmpirun -n 2 ls ./size").printed(&["./size"; 2]);
    job("rmpirun -x LD_PRELOAD=$O/lib/libmpi.so -n 2 echo loaded").printed(&["loaded"; 2]);
    job("rmpirun -n 2 sh -c 'unset PMI_FD; ./size'").printed(&["size 1"; 2]);
}

#[test]
#[ignore = "needs MPICH, which tests/run installs"]
fn a_task_that_has_lost_its_launchers_variables_is_an_error() {
    let hydra = |arguments| with_programs(&format!("$M/bin/mpiexec {arguments}"));
    let job = hydra("-n 2 env -i $BIN/scenario nodes");
    assert!(
        job.status != 0 && job.err.contains("keep PMI_*") && !job.out.contains("[1]"),
        "{job:#?}"
    );
    hydra("-n 1 sh -c \"env -i $BIN/scenario nodes; true\"").printed(&["[1]"]);
    hydra("-n 2 env -i PMI_SIZE=1 $BIN/scenario nodes").printed(&["[1]"; 2]);
}

const WORKERS: &str = "python3 $J/workers.py $P/lib/libmpi_abi.so";
const RANKS_AND_WORKERS: [&str; 4] = ["rank 2", "rank 2", "worker 1", "worker 1"];

#[test]
#[ignore = "needs Python, which tests/run installs"]
fn a_python_worker_runs_alone() {
    for case in [
        "spawn before",
        "spawn after",
        "forkserver before",
        "forkserver after",
        "fork after",
    ] {
        with_programs(&format!("rmpirun -n 2 {WORKERS} {case}")).printed(&RANKS_AND_WORKERS);
    }
    with_programs(&format!(
        "rmpirun -n 2 env -i /usr/bin/{WORKERS} spawn after"
    ))
    .printed(&RANKS_AND_WORKERS);
    with_programs(&format!("rmpirun -n 2 {WORKERS} spawn never"))
        .failed(1, &["never joined the job"]);
}

#[test]
#[ignore = "needs Python and MPICH, which tests/run installs"]
fn a_python_worker_never_takes_a_pmi_rank() {
    with_programs(&format!("$M/bin/mpiexec -n 2 {WORKERS} spawn before"))
        .printed(&RANKS_AND_WORKERS);
    let job = with_programs(&format!("$M/bin/mpiexec -n 2 {WORKERS} spawn after"));
    assert!(
        job.status != 0
            && job.err.contains("import mpi4py.MPI first")
            && !job.out.contains("worker"),
        "{job:#?}"
    );
}

#[test]
fn a_program_that_a_rank_starts_runs_alone() {
    let job = |line| with_programs(&format!("$P/bin/rmpicc $J/size.c -o size && {line}"));
    job("rmpirun -n 2 ./size early ./size").printed(&["early 2", "early 2", "size 1", "size 1"]);
    job("rmpirun -n 2 ./size late 'scenario nodes'").printed(&["late 2", "late 2", "[1]", "[1]"]);
    job("LD_PRELOAD=$P/lib/libmpi_abi.so rmpirun -n 2 sh -c './size; true'")
        .printed(&["size 2"; 2]);
    run("readelf --notes $BIN/examples/hello | grep -c rmpi-linked").printed(&["1"]);
}

#[test]
fn a_rank_of_another_build_is_refused_at_once() {
    let rank = r#"printf "\0rmpi-rk\3\0\0\0" >&${RMPI_LINK%:*}; cat <&${RMPI_LINK%:*} >/dev/null"#;
    run(&format!("rmpirun -n 2 bash -c '{rank}'")).failed(
        1,
        &[
            "another rmpi than this rmpirun",
            "is 00000003",
            "Rebuild the program",
        ],
    );
}
