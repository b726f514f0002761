//! Programs outlive their launcher: those that were built on the first release run under today's `rmpirun`, and C
//! programs also on today's library. The programs are the release's own tests, so they use only what it had.

use std::sync::LazyLock;

use crate::harness::{Finished, run};

/// Runs `line` with `$OLD` as the folder of the release's Rust programs, `$P` as the prefix of its C face, and `$C` as
/// the folder of its C tests. `rmpirun` is today's.
fn with_release(line: &str) -> Finished {
    static FOLDER: LazyLock<&str> = LazyLock::new(|| {
        run("$ROOT/tests/release/build $BIN/first-release").succeeded();
        "$BIN/first-release"
    });
    run(&format!(
        "R={}; OLD=$R/target/debug P=$R/prefix C=$R/source/tests/c; {line}",
        *FOLDER
    ))
}

/// Whose `libmpi_abi.so.1` a C program runs on.
#[derive(Clone, Copy)]
enum Library {
    Released,
    Current,
}

/// Builds one of the release's C tests with its header and library, and runs `rmpirun` on it, as `./t`.
fn c_job(source: &str, library: Library, arguments: &str) -> Finished {
    let file = match library {
        Library::Released => "$P/lib/libmpi_abi.so.1",
        Library::Current => "$BIN/libmpi_abi.so",
    };
    // The check with ldd makes sure that the program's own search path has not won.
    with_release(&format!(
        "$P/bin/rmpicc $C/{source}.c -o t && ln -s {file} libmpi_abi.so.1 && export LD_LIBRARY_PATH=$PWD &&
         ldd t | grep -F $PWD/libmpi_abi.so.1 >&2 && rmpirun {arguments}"
    ))
}

#[test]
#[ignore = "needs the git history, from which it builds the release"]
fn a_released_rust_program_conforms() {
    for transport in ["shm", "tcp"] {
        with_release(&format!(
            "rmpirun -n 3 --transport {transport} $OLD/conformance 1 100000"
        ))
        .printed(&[&format!("3 ranks conform over {transport} with seed 1")]);
    }
}

#[test]
#[ignore = "needs the git history, from which it builds the release"]
fn a_released_rust_program_is_reported_and_traced() {
    let job = with_release("rmpirun -n 2 --report --trace t $OLD/scenario unreceived && cat t");
    let job = job.exited(
        0,
        &[
            "report: 2 ranks on 1 node",
            "report: traffic",
            "\n  shm ",
            "time spent waiting",
            "2 messages were never received",
        ],
    );
    let trace: serde_json::Value = serde_json::from_str(&job.out).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let sends = events.iter().filter(|event| event["name"] == "send");
    assert_eq!(sends.count(), 2, "{job:#?}");
}

#[test]
#[ignore = "needs the git history, from which it builds the release"]
fn a_released_rust_program_is_told_why_it_failed() {
    let mistake = |name: &str| with_release(&format!("rmpirun -n 4 $OLD/scenario {name}"));
    mistake("receive-first").failed(
        1,
        &[
            "deadlock: every rank is waiting",
            "ranks 0-3  recv from own rank + 1, tag 7  tests/src/bin/scenario.rs:",
        ],
    );
    mistake("no-root").failed(
        1,
        &[
            "mismatched collectives",
            "rank 3 called broadcast of 1 u32, root 0",
        ],
    );
    mistake("finalize-early").failed(1, &[" finalized while rank 0 still needs it"]);
    mistake("panic").failed(101, &["rmpirun: rank 3 on ", "out of cheese"]);
    mistake("exit").failed(1, &["rank 3 on ", "without finalizing"]);
}

#[test]
#[ignore = "needs the git history, from which it builds the release"]
fn a_released_c_program_prints_the_same_on_either_library() {
    for source in ["point", "collectives", "objects", "errors"] {
        let released = c_job(source, Library::Released, "-n 4 ./t").succeeded();
        let current = c_job(source, Library::Current, "-n 4 ./t").succeeded();
        assert!(released.out.lines().count() > 20, "{released:#?}");
        assert_eq!(released.out, current.out, "{source}");
    }
}

#[test]
#[ignore = "needs the git history, from which it builds the release"]
fn a_released_c_program_is_told_why_it_failed_on_either_library() {
    for library in [Library::Released, Library::Current] {
        c_job("mistakes", library, "-n 2 ./t deadlock")
            .failed(1, &["deadlock", "rank 0  MPI_Recv from rank 1, tag 7"]);
        c_job("mistakes", library, "-n 2 ./t abort")
            .failed(42, &["rank 1 on ", "called MPI_Abort with status 42"]);
    }
}
