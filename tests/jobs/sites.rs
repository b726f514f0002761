//! Adapters, ports and networks as real sites have them.

use crate::c::with_prefix;

#[test]
fn the_tcp_handshake_needs_no_call_by_a_rank_that_computes() {
    with_prefix(
        "$P/bin/rmpicc $C/first_contact.c -o t && rmpirun -n 2 --transport tcp --timeout 60 ./t",
    )
    .printed(&["42 42"]);
}
