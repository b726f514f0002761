//! Whatever lies between the launcher and the program, a job never falls apart into jobs of one rank in silence.

use crate::harness::run;

/// Runs its arguments with no descriptor but the standard ones.
const CLOSING: &str =
    "python3 -c 'import subprocess, sys; sys.exit(subprocess.run(sys.argv[1:]).returncode)'";

#[test]
#[ignore = "needs Python, which tests/run installs"]
fn a_wrapper_may_clear_the_environment_and_close_descriptors() {
    for wrapper in ["env -i", CLOSING, &format!("{CLOSING} env -i")] {
        run(&format!(
            "rmpirun -n 2 --transport tcp --report {wrapper} $BIN/scenario nodes"
        ))
        .exited(0, &["tcp on lo"])
        .printed(&["[2, 2]"]);
    }
}

#[test]
#[ignore = "needs root, for namespaces"]
fn a_container_may_have_its_own_processes_but_not_its_own_network() {
    run("rmpirun -n 2 unshare --pid --fork --mount-proc env -i $BIN/scenario nodes")
        .printed(&["[2, 2]"]);
    run("rmpirun -n 2 unshare --net hello")
        .failed(1, &["another network namespace", "--network host"]);
}

#[test]
#[ignore = "needs Python, which tests/run installs"]
fn only_a_ranks_own_processes_get_in() {
    // The stranger is the same user, and prints what the agent answers.
    let stranger = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(\"\\0rmpi-agent-\" + sys.argv[1]); print(s.recv(9))";
    run(&format!(
        "mkfifo agent end; rmpirun -n 1 sh -c 'echo $PPID >agent; cat end' & python3 -c '{stranger}' $(cat agent); : >end; wait $!"
    ))
    .printed(&["b''"]);
}

#[test]
fn a_rank_may_run_a_program_on_its_own() {
    run("rmpirun -n 2 env -u RMPI_LINK scenario nodes").printed(&["[1]", "[1]"]);
    run("rmpirun -n 2 sh -c 'scenario nodes; env -i $BIN/scenario nodes'")
        .printed(&["[2, 2]", "[1]", "[1]"]);
    run("RMPI_RANK=0 SLURM_STEP_NUM_TASKS=4 hello").exited(1, &["one of 4 tasks"]);
}

#[test]
fn wrappers_find_the_variables_by_which_they_pick_a_gpu() {
    let names = "$OMPI_COMM_WORLD_RANK $OMPI_COMM_WORLD_LOCAL_RANK $OMPI_COMM_WORLD_LOCAL_SIZE $PMI_RANK $MPI_LOCALRANKID $MPI_LOCALNRANKS";
    run(&format!("rmpirun -n 2 sh -c 'echo {names}'")).printed(&["0 0 2 0 0 2", "1 1 2 1 1 2"]);
}

#[test]
fn a_launcher_of_another_protocol_is_named() {
    for variable in [
        "PMI_ID=1",
        "FLUX_JOB_SIZE=2",
        "PALS_RANKID=3",
        "MV2_COMM_WORLD_SIZE=4",
    ] {
        run(&format!("{variable} hello"))
            .exited(1, &[variable.split('=').next().unwrap(), "rmpirun"]);
    }
    run("PMIX_NAMESPACE=gone hello").exited(1, &["PMIx", "rmpirun"]);
}
