//! Adapters, ports and networks as real sites have them.

use crate::c::with_prefix;
use crate::harness::{Finished, run};

#[test]
fn the_tcp_handshake_needs_no_call_by_a_rank_that_computes() {
    with_prefix(
        "$P/bin/rmpicc $C/first_contact.c -o t && rmpirun -n 2 --transport tcp --timeout 60 ./t",
    )
    .printed(&["42 42"]);
}

/// Runs `line` beside the model adapter, model0, once `change` has been run in the made-up `/sys/class/infiniband`.
fn on_model(change: &str, line: &str) -> Finished {
    run(&format!(
        "XDG_CACHE_HOME=$BIN $ROOT/crates/bench/model/on-model bash -e <<'END'\n\
         (cd /sys/class/infiniband; {change})\n{line} </dev/null\nEND"
    ))
}

/// A job of three ranks with `options`, in which only the last has `variables`.
fn mixed(options: &str, variables: &str) -> String {
    let program = "$BIN/conformance 3 300000";
    format!("rmpirun --timeout 300 {options} -n 2 {program} : -n 1 env {variables} {program}")
}

#[test]
fn ranks_use_the_transports_that_all_of_them_allow() {
    run(&mixed("", "RMPI_TRANSPORT=tcp"))
        .printed(&["3 ranks conform over tcp with seed 3"])
        .failed(
            0,
            &[
                "RMPI_TRANSPORT",
                "shm,verbs,tcp on ranks 0-1 but tcp on rank 2",
            ],
        );
    run(&mixed("--transport shm", "RMPI_TRANSPORT=tcp")).failed(
        1,
        &[
            "no transport is allowed on all ranks",
            "RMPI_TRANSPORT",
            "shm on ranks 0-1 but tcp on rank 2",
        ],
    );
    run(&mixed("--transport verbs,tcp", "RMPI_DEVICE=absent0")).failed(1, &["--device"]);
}

#[test]
fn ranks_may_differ_in_their_other_settings() {
    let own = "RMPI_CACHE_SIZE=256K RMPI_OVERSUBSCRIBED=0 RMPI_KERNEL_COPY=1 RMPI_PROGRESS=thread \
               RMPI_UNMATCHED_BUDGET=1M RMPI_REPORT=1 RMPI_DATA_NET=lo";
    let others = "-x RMPI_OVERSUBSCRIBED=1 -x RMPI_KERNEL_COPY=0";
    for transport in ["shm", "tcp"] {
        run(&mixed(&format!("{others} --transport {transport}"), own))
            .printed(&[&format!("3 ranks conform over {transport} with seed 3")]);
    }
}

#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn ranks_may_differ_in_their_verbs_settings() {
    let job = |options, variables| on_model(":", &mixed(options, variables));
    let own = "RMPI_RC_LIMIT=0 RMPI_MTU=1024 RMPI_REG_CACHE=0 RMPI_RELAXED_ORDERING=0 RMPI_SERVICE_LEVEL=1 RMPI_DEVICE=model0";
    job("--transport verbs", own).printed(&["3 ranks conform over verbs with seed 3"]);
    job("--transport verbs", "RMPI_TRANSPORT=rc").printed(&["3 ranks conform over rc with seed 3"]);
    job("--transport ud", "RMPI_TRANSPORT=rc").failed(1, &["ud on ranks 0-1 but rc on rank 2"]);
}

#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn an_adapter_that_only_sysfs_shows_stops_a_job_only_if_no_other_serves() {
    let ghost = "cp -a model0 ghost0; echo 400 Gb/sec >ghost0/ports/1/rate";
    let job = |options| on_model(ghost, &format!("rmpirun -n 3 --transport verbs {options}"));
    for options in [
        "--report pi",
        "--report --device ghost0,absent0,model0:1 pi",
    ] {
        job(options).exited(0, &["verbs on model0:1"]);
    }
    let check = job("--check").succeeded().out;
    assert!(
        check.contains("unusable") && check.contains("will use verbs"),
        "{check}"
    );
    let remedy = [
        "ghost0:1: libibverbs does not list this adapter",
        "/dev/infiniband",
    ];
    job("--device ghost0 pi").failed(1, &remedy);
    let check = job("--device ghost0 --check").exited(1, &[]).out;
    assert!(remedy.iter().all(|words| check.contains(words)), "{check}");
}

#[test]
#[ignore = "needs root or user namespaces, and libibverbs-dev"]
fn efa_is_used_on_ud_and_an_adapter_that_is_of_no_use_is_named() {
    let efa = "cd model0; echo 7: unspecified >node_type; echo Unknown >ports/1/link_layer; \
               mkdir device; echo 0x1d0f >device/vendor";
    let job = |change: &str, options| {
        on_model(
            change,
            &format!("rmpirun -n 2 --transport verbs,tcp {options}"),
        )
    };
    job(efa, "--report conformance 3 300000")
        .printed(&["2 ranks conform over verbs with seed 3"])
        .exited(0, &["verbs on model0:1", "RC connections: 0"]);
    let check = job(efa, "--check").succeeded().out;
    assert!(
        check.contains("EFA") && check.contains("UD only"),
        "{check}"
    );
    for (change, reason) in [
        (
            &*format!("{efa}; mv ../model0 ../efa_0"),
            "EFA does not work (efa_0:1: libibverbs does not list",
        ),
        ("echo 4: RNIC >model0/node_type", "model0:1 is iWARP"),
    ] {
        job(change, "pi").failed(0, &["warning: using TCP", reason]);
        let check = job(change, "--check").exited(1, &[]).out;
        assert!(check.contains(reason), "{check}");
    }
}
