//! What the C face does with doubtful arguments, freed handles and callbacks that throw.

use crate::c::{on_each_transport, with_prefix, with_program};

#[test]
fn overlapping_buffers_give_what_separate_ones_do() {
    // In ints: no message, the smallest, an eager one, and a rendezvous.
    let jobs = "for n in 0 1 300 40000; do rmpirun -n 3 ./t all $n || exit; done; rmpirun -n 4 ./t all 3000";
    with_program("aliased", jobs).succeeded();
    on_each_transport("aliased", 2, "all 20000");
    with_program("aliased", "RMPI_SYNC_SENDS=1 rmpirun -n 2 ./t boxes 400").succeeded();
}

#[test]
fn a_callback_gets_a_good_handle_after_the_program_has_freed_it() {
    on_each_transport("defaults", 3, "freed_datatype 30000");
    with_program("defaults", "rmpirun -n 2 ./t freed_communicator 12").succeeded();
}

#[test]
fn a_count_of_zero_needs_no_datatype() {
    let jobs = "for n in 1 3; do rmpirun -n 3 ./t no_datatype $n || exit; done";
    with_program("defaults", jobs).succeeded();
}

#[test]
fn sixteen_bit_floats_are_reduced() {
    with_program("defaults", "rmpirun -n 2 ./t float16 50001").succeeded();
}

#[test]
fn an_error_names_the_operation_and_the_datatype() {
    with_program("defaults", "./t names 1").succeeded();
}

#[test]
fn an_abort_flushes_output_while_threads_are_blocked_in_stdio() {
    let job =
        "rmpirun -n 2 --timeout 60 ./t abort_with_reader 7; status=$?; cat idle held; exit $status";
    let job = with_program("defaults", job).failed(7, &["called MPI_Abort with status 7"]);
    let words: Vec<_> = job.out.split_whitespace().collect();
    assert_eq!(words, ["stdout", "idle", "held"]);
}

#[test]
fn an_exception_from_a_callback_reaches_the_caller() {
    with_prefix(
        "$P/bin/rmpicxx -pthread -Wall -Wextra -Werror $C/exceptions.cpp -o t &&
        rmpirun -n 2 ./t single && rmpirun -n 2 ./t multiple",
    )
    .succeeded();
}
