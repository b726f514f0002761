//! Registered memory never goes stale, and the process stays the program's.

use std::sync::Once;

use crate::c::with_prefix;
use crate::harness::{Finished, Rig, run};

const OK: [&str; 2] = ["ok", "ok"];
const RUST_CASES: [&str; 1] = ["76 cases"];

/// Builds `c/memory.c` and its libraries in `$BIN/memory`, where the guests see them too.
fn build() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| {
        with_prefix(
            "mkdir -p $BIN/memory && cd $BIN/memory && cp $C/late_loading.py . && \
             $P/bin/rmpicc -O1 -Wall -Werror $C/memory.c -Wl,-rpath,$PWD -o lazy && \
             $P/bin/rmpicc -O1 -fno-pic -no-pie -Wl,-z,now $C/memory.c -Wl,-rpath,$PWD -o fixed && \
             for kind in memory_library TRACER OLD_KERNEL SEALED; do \
                 cc -Wall -Werror -shared -fPIC -D$kind $C/memory_library.c -o $kind.so || exit; \
             done",
        )
        .succeeded();
    });
}

const PYTHON: &str = "/usr/bin/python3 $BIN/memory/late_loading.py $BIN/prefix/lib/libmpi_abi.so";

/// Runs two ranks on the model adapter, with real pins. With `rc`, no use of a buffer comes before the connection.
fn on_model(words: &str) -> Finished {
    build();
    run(&format!(
        "PATH=$BIN/memory:$PATH ADAPTER_PINS=1 XDG_CACHE_HOME=$BIN $ROOT/crates/bench/model/on-model \
         rmpirun -n 2 --transport rc --timeout 120 --report {words}"
    ))
}

/// The words that run `program` with one of the libraries of `c/memory_library.c`.
fn preloading(library: &str, program: &str) -> String {
    format!("sh -c 'LD_PRELOAD=$BIN/memory/{library}.so:$LD_PRELOAD exec {program}'")
}

#[track_caller]
fn passes_with_the_cache(job: Finished, lines: &[&str]) {
    let job = job.printed(lines).exited(0, &["cache hits: "]);
    let is_unused = job.err.contains("cache is off") || job.err.contains("cache hits: 0;");
    assert!(!is_unused, "{}", job.err);
}

#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn no_way_to_lose_pages_leaves_stale_data_on_the_model() {
    for words in [
        "lazy lost_pages 0",
        "lazy lost_pages 1",
        "fixed lost_pages 0",
        PYTHON,
    ] {
        passes_with_the_cache(on_model(words), &OK);
    }
    passes_with_the_cache(on_model("scenario lost-pages"), &RUST_CASES);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn no_way_to_lose_pages_leaves_stale_data_on_the_guests() {
    build();
    let rig = Rig::guests();
    let job = |words: &str| {
        rig.run(&format!(
            "rmpirun -H node1,node2 --transport rc --report {words}"
        ))
    };
    passes_with_the_cache(job("$BIN/default-build/scenario lost-pages"), &RUST_CASES);
    passes_with_the_cache(job("$BIN/memory/lazy lost_pages 1"), &OK);
    passes_with_the_cache(job(PYTHON), &OK);
    job("-x RMPI_REG_CACHE=0 $BIN/memory/lazy lost_pages 1").printed(&OK);
}

#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn where_the_cache_would_be_unsound_nothing_stays_registered_and_the_report_says_why() {
    let program = "lazy lost_pages 1";
    let cases = [
        (
            format!("-x RMPI_REG_CACHE=0 {program}"),
            "RMPI_REG_CACHE is 0",
        ),
        (
            format!("without userfaultfd {program}"),
            "userfaultfd is refused",
        ),
        (
            preloading("OLD_KERNEL", program),
            "this kernel's userfaultfd cannot watch memory",
        ),
        (
            preloading("SEALED", program),
            "libc.so.6 cannot be made writable",
        ),
    ];
    for (words, reason) in cases {
        on_model(&words).printed(&OK).exited(
            0,
            &["the cache is off on ranks 0-1: ", reason, "cache hits: 0;"],
        );
    }
    on_model("-x RMPI_REG_CACHE=0 scenario lost-pages").printed(&RUST_CASES);
}

#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn mremap_works_wherever_the_edge_of_a_watch_lies() {
    passes_with_the_cache(on_model("lazy split_mremap 0"), &OK);
    passes_with_the_cache(on_model("lazy racing_mremap 50"), &OK);
}

#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn no_thread_and_no_watch_is_left_after_finalizing() {
    passes_with_the_cache(on_model("lazy pthread_exit 0"), &OK);
}

#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn a_tracer_neither_deadlocks_the_cache_nor_hides_calls_from_it() {
    for program in ["lazy traced 0", "lazy lost_pages 0"] {
        passes_with_the_cache(on_model(&preloading("TRACER", program)), &OK);
    }
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_forked_child_can_read_registered_memory() {
    let words = "-x RDMAV_FORK_SAFE=1 $BIN/memory/lazy child_reads 0";
    passes_with_the_cache(on_model(words), &OK);
    let line = format!("rmpirun -H node1,node2 --transport rc --report {words}");
    passes_with_the_cache(Rig::guests().run(&line), &OK);
}
