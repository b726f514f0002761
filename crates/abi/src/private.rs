//! What `libmpi.so.12` needs, and the standard ABI lacks. No header declares these, and both libraries come from one build.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::Relaxed;

use crate::api::environment::IS_TRANSLATED;
use crate::api::{neighbor, reduction};
use crate::buffer::Address;
use crate::call::Mpi;
use crate::callback::{Destructor, StatefulHandler, StatefulOperator};
use crate::constants::COMM_NULL;
use crate::entry::{error_code, shared, unsupported};
use crate::errors::Handler;
use crate::failure::Outcome;
use crate::operation::UserFunction;
use crate::pointer::Pointer;

fn enter(function: &'static str, body: impl FnOnce(Mpi) -> Outcome) -> Outcome {
    match Mpi::unshared(function) {
        Some(mpi) => body(mpi),
        None => shared(function, body),
    }
}

#[unsafe(no_mangle)]
extern "C" fn rmpi_note_translation() {
    IS_TRANSLATED.store(true, Relaxed);
}

/// `MPI_Op_create` for a function with a state, which is destroyed after its last use.
#[unsafe(no_mangle)]
extern "C-unwind" fn rmpi_create_op(
    function: Option<StatefulOperator>,
    state: Address,
    destroy: Destructor,
    commutes: c_int,
    op: Pointer<usize>,
) -> c_int {
    const NAME: &str = "MPI_Op_create";
    let function = function.map(|function| UserFunction::WithState(function, state, destroy));
    error_code(
        NAME,
        COMM_NULL,
        enter(NAME, |mpi| reduction::register(mpi, function, commutes, op)),
    )
}

/// The handle of an error handler with a state.
#[unsafe(no_mangle)]
extern "C" fn rmpi_create_errhandler(function: StatefulHandler, state: usize) -> usize {
    Handler::WithState(function, state).handle()
}

/// How many datatypes an alltoallw on `comm` takes, on `side` 0 to send and 1 to receive. It is 0 if the call must fail.
#[unsafe(no_mangle)]
extern "C" fn rmpi_count_parts(comm: usize, is_among_neighbors: bool, side: usize) -> usize {
    let mut parts = [0; 2];
    let count =
        |mpi: Mpi| neighbor::parts(&*mpi.comm(comm)?, is_among_neighbors).map(|it| parts = it);
    enter("MPI_Alltoallw", count).map_or(0, |()| parts[side])
}

/// Raises the error of an extension of MPICH's.
///
/// # Safety
/// `function` must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rmpi_refuse_extension(function: *const c_char) -> c_int {
    // SAFETY: the caller's.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy();
    unsupported(&function, COMM_NULL, "MPICH's extensions")
}
