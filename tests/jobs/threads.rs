//! Threads of the program and of rmpi, in one rank.

use std::sync::Arc;
use std::time::Duration;

use rmpi::{Any, ErrorKind, Tag, local, local_within};

use crate::api::assert_error;
use crate::c::{on_each_transport, with_program};
use crate::harness::{Finished, run};

/// Runs a test of `c/threading.c`, after `launch`.
fn job(launch: &str, test: &str) -> Finished {
    with_program("threading", &format!("{launch} ./t {test}"))
}

const ON_MODEL: &str =
    "XDG_CACHE_HOME=$BIN $ROOT/crates/bench/model/on-model rmpirun -n 2 --transport verbs";

/// Runs a test of `c/threading.c` on two ranks, over shared memory, TCP and the model adapter.
fn everywhere(test: &str) {
    on_each_transport("threading", 2, test);
    job(ON_MODEL, test).succeeded();
}

#[test]
fn rmpi_has_few_threads_which_rest_and_end() {
    job("rmpirun -n 2", "thread_count 0").succeeded();
    job("rmpirun -n 2 --progress thread", "thread_count 1").succeeded();
    job("rmpirun -n 2 --transport tcp", "thread_count 1").succeeded();
    // The model's completion queue fires at intervals, so there the threads are only counted.
    job(ON_MODEL, "thread_count -2").succeeded();
}

#[test]
fn a_reduction_has_its_callers_rounding_whichever_thread_polls() {
    on_each_transport("threading", 2, "same_bits 2000");
    job("rmpirun -n 2 --progress thread", "same_bits 2000").succeeded();
}

#[test]
fn an_operation_in_c_stays_on_the_programs_threads() {
    for transport in ["shm", "tcp"] {
        let launch = format!("rmpirun -n 2 --progress thread --transport {transport}");
        job(&launch, "operation_thread 200").succeeded();
    }
}

#[test]
fn a_message_wakes_only_its_own_thread() {
    let switches = job("rmpirun -n 2", "idle_threads 100").number();
    assert!(switches < 50, "{switches}");
}

#[test]
fn a_buffered_send_needs_no_further_call() {
    everywhere("buffered_send 3000000");
    job("RMPI_KERNEL_COPY=0 rmpirun -n 2", "buffered_send 3000000").succeeded();
}

#[test]
fn a_send_that_nothing_has_matched_can_be_cancelled() {
    for ints in [0, 1, 10_000, 200_000] {
        everywhere(&format!("cancel_send {ints}"));
    }
}

#[test]
fn a_forked_child_is_no_rank() {
    everywhere("forked_child 300000");
    job("rmpirun -n 2", "forked_child 1")
        .exited(0, &["MPI_Barrier: this process is a forked child"]);
    run("rmpirun -n 2 scenario fork").printed(&["a forked child", "a forked child"]);
}

#[test]
fn a_deadlock_is_proved_beside_threads_that_sleep_for_good() {
    let every = ["deadlock: every rank is waiting", "MPI_Recv from"];
    job("rmpirun -n 2", "sleeping_thread 0").failed(1, &every);
    job("rmpirun -n 2 --transport tcp", "sleeping_thread 0").failed(1, &every);
    job(ON_MODEL, "sleeping_thread 0").failed(1, &every);
    job("rmpirun -n 2", "joins_blocked_thread 7")
        .failed(1, &["rank 1 on ", "while rank 0 still needs it"]);
    run("rmpirun -n 2 scenario receive-shared")
        .failed(1, &["deadlock: ", "rank 1  recv from rank 0, tag 7"]);
    run("rmpirun -n 2 scenario await-first")
        .failed(1, &["deadlock: ", "await for start_recv from rank 0"]);
    for name in ["receive-shared", "await-first"] {
        run(&format!("scenario {name}")).exited(1, &["deadlock: ", "This is the only rank"]);
    }
}

#[test]
fn a_thread_that_a_timer_or_a_signal_will_wake_is_no_deadlock() {
    for waker in [1, 2] {
        job("rmpirun -n 2", &format!("sleeping_thread {waker}")).succeeded();
    }
}

#[test]
fn a_crash_of_one_thread_is_not_blamed_on_the_call_of_another() {
    job("ulimit -c 0; rmpirun -n 2", "crash_beside_call 8")
        .failed(139, &["killed by SIGSEGV (process "]);
}

#[test]
fn a_rank_that_also_probes_for_one_that_computes_draws_no_warning() {
    let job = job("rmpirun -n 3 --peer-timeout 2", "two_polls 5");
    assert_eq!(job.succeeded().err, "");
}

#[test]
fn a_long_wait_in_finalize_is_reported_if_the_late_rank_does_not_compute() {
    let launch = "rmpirun -n 3 --peer-timeout 2";
    let words = [
        "warning: ranks 1-2 ",
        "rank 0 has not run",
        "ranks 1-2  MPI_Finalize",
    ];
    job(launch, "late_for_finalize 5").exited(0, &words);
    assert_eq!(job(launch, "late_for_finalize -5").succeeded().err, "");
}

#[test]
fn a_slice_of_the_timeline_has_its_own_calls_start() {
    let line = "rmpirun -n 2 --trace trace ./t long_receive 3 && cat trace";
    let trace: serde_json::Value =
        serde_json::from_str(&with_program("threading", line).succeeded().out).unwrap();
    let events = trace
        .get("traceEvents")
        .unwrap_or(&trace)
        .as_array()
        .unwrap();
    let receive = events.iter().find(|it| it["name"] == "MPI_Recv").unwrap();
    assert!(receive["dur"].as_f64().unwrap() > 500_000.0, "{receive}");
}

#[test]
fn a_burst_of_requests_gives_its_memory_back() {
    let mib = job("", "burst 500000").number();
    assert!(mib < 30, "{mib}");
}

#[test]
fn the_error_of_a_request_that_was_let_go_fails_the_finalization() {
    job("rmpirun -n 1", "freed_receive 5")
        .failed(1, &["MPI_Finalize", "let go of", "holds only 4 bytes"]);
    for is_early in [false, true] {
        let result = local(1, |world| {
            let receive = world.start_recv(0, Tag(5), vec![0u32])?;
            world.send(0, Tag(5), &[1u32, 2])?;
            assert!(is_early || receive.wait_for(Duration::MAX));
            drop(receive);
            // A receive that is dropped before it has matched leaves the message, and has no error.
            if is_early {
                assert_eq!(world.recv_vec::<u32>(0, Tag(5))?.0, [1, 2]);
            }
            Ok(())
        });
        match is_early {
            true => drop(result.unwrap()),
            false => assert_error(
                result,
                ErrorKind::Truncated,
                "start_recv from rank 0, tag 5",
            ),
        }
    }
}

#[test]
fn a_task_farm_that_drops_its_losing_receives_gets_every_result() {
    local(4, |world| {
        let shared = world.share()?;
        if world.rank() > 0 {
            return (0..50).try_for_each(|task| shared.send_value(0, Tag(0), &task));
        }
        let mut next = [0; 4];
        for _ in 0..150 {
            let start = |rank| shared.start_recv_value::<u32>(rank, Tag(0));
            let receives = [start(1)?, start(2)?, start(3)?];
            let winner = rmpi::wait_any(&[&receives[0], &receives[1], &receives[2]])?;
            let (task, status) = pollster::block_on(receives.into_iter().nth(winner).unwrap())?;
            assert_eq!(task, next[status.source]);
            next[status.source] += 1;
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_receive_is_given_up_although_a_reduction_owns_or_drops_it() {
    local_within(Duration::from_secs(60), 2, |world| {
        let shared = world.share()?;
        let receive = shared.start_recv(Any, Tag(1), vec![0u8])?;
        drop(shared.start_allreduce(vec![1u64], move |a: u64, b: u64| {
            let _owned = &receive;
            a + b
        })?);
        let inner = std::sync::Mutex::new(Some(shared.start_recv(
            Any,
            Tag(1),
            world.buffer::<u8>(1)?,
        )?));
        shared.allreduce_one(1u64, |a: u64, b: u64| {
            inner.lock().unwrap().take();
            a + b
        })?;
        shared.barrier()?;
        shared.send(1 - shared.rank(), Tag(1), &[1u8])?;
        shared.recv(Any, Tag(1), &mut [0u8])
    })
    .unwrap();
}

#[test]
fn dropped_sends_are_freed_while_their_rank_makes_no_call() {
    local(2, |world| {
        if world.rank() == 1 {
            return world.recv(0, Tag(0), &mut vec![0u8; 1 << 20]).map(drop);
        }
        let data: Arc<[u8]> = vec![1; 1 << 20].into();
        drop(world.start_send(1, Tag(0), data.clone())?);
        crate::harness::eventually("the buffer is freed", || Arc::strong_count(&data) == 1);
        Ok(())
    })
    .unwrap();
}

#[test]
fn an_exception_from_an_operation_in_a_collective_reaches_the_caller() {
    let job = |arguments: &str| {
        let build = "$P/bin/rmpicxx -Wall -Wextra -Werror $C/throwing.cpp -o t";
        crate::c::with_prefix(&format!("{build} && rmpirun -n 2 ./t {arguments}"))
    };
    job("blocking 1").printed(&["caught", "caught"]);
    job("blocking 300000").printed(&["caught", "caught"]);
    job("nonblocking 1").failed(1, &["an operation threw an exception in MPI_"]);
}
