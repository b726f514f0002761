//! The way into every exported function, and the way out for its errors.

use std::ffi::c_int;
use std::io::Write;

use crate::constants::{COMM_SELF, COMM_WORLD, ERRORS_RETURN};
use crate::failure::{Failure, Outcome};
use crate::state::{Mpi, State};

/// Exports functions that need `MPI_Init`. The first parameter is the state, and C passes the rest.
/// An error goes to the handler of the communicator that `#[errors_to]` names, if there is one.
///
/// Call it with parentheses, since rustfmt does not look inside braces.
macro_rules! functions {
    ($(
        $(#[errors_to($comm:ident)])?
        fn $name:ident($mpi:ident: $state:ty $(, $argument:ident: $kind:ty)* $(,)?) -> $outcome:ty
        $body:block
    )*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> std::ffi::c_int {
            let comm = [$($comm,)? $crate::constants::COMM_NULL][0];
            $crate::entry::enter(
                stringify!($name),
                comm,
                #[inline(always)]
                |$mpi: $state| -> $outcome { $body },
            )
        }
    )*};
}

/// Exports functions that may be called before `MPI_Init`.
macro_rules! stateless_functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) -> $outcome:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> std::ffi::c_int {
            fn body($($argument: $kind),*) -> $outcome $body
            let comm = $crate::constants::COMM_NULL;
            $crate::entry::error_code(stringify!($name), comm, body($($argument),*))
        }
    )*};
}

pub(crate) use {functions, stateless_functions};

/// Runs the body of `function`. An error goes to the handler of `comm`.
#[inline(always)]
pub fn enter(function: &'static str, comm: usize, body: impl FnOnce(Mpi) -> Outcome) -> c_int {
    let outcome = match Mpi::new(function) {
        Ok(mpi) => body(mpi),
        Err(failure) => Err(failure),
    };
    error_code(function, comm, outcome)
}

/// The return value of `function`, unless its error is fatal.
#[inline(always)]
pub fn error_code(function: &'static str, comm: usize, outcome: Outcome) -> c_int {
    match outcome {
        Ok(()) => 0,
        Err(failure) => handle(function, comm, failure),
    }
}

#[cold]
fn handle(function: &str, comm: usize, Failure(failure): Failure) -> c_int {
    if failure.handler.or_else(|| handler_of(comm)) == Some(ERRORS_RETURN) {
        return failure.class as c_int;
    }
    // The engine's messages start with the function's name already.
    if failure.message.starts_with("MPI_") {
        abort(Cause::Error(failure.message))
    }
    abort(Cause::Error(format!("{function}: {}", failure.message)))
}

/// An error without a valid communicator goes to the handler of `MPI_COMM_SELF`. Programs from
/// before MPI 4 set only the world's, so that one decides if `MPI_COMM_SELF` was never given one.
fn handler_of(comm: usize) -> Option<usize> {
    let state = State::get()?;
    [comm, COMM_SELF, COMM_WORLD]
        .into_iter()
        .find_map(|handle| {
            let comm = state.comm(handle).ok()?;
            match handle {
                COMM_SELF => comm.chosen_handler.get(),
                _ => Some(comm.handler()),
            }
        })
}

/// Why the library ends the job.
pub enum Cause {
    Error(String),
    /// The program called `MPI_Abort`.
    Program {
        status: c_int,
    },
}

/// Ends the job and this process.
pub fn abort(cause: Cause) -> ! {
    // The launcher prints the predicate after a subject such as "rank 3 on node7".
    let predicate = match &cause {
        Cause::Error(message) => format!(": {message}"),
        Cause::Program { status } => format!(" called MPI_Abort with status {status}"),
    };
    let subject = match cause {
        Cause::Error(_) => "rmpi",
        Cause::Program { .. } => "rmpi: the program",
    };
    let status = match cause {
        // Only the low byte is reported, and a zero there would hide the failure.
        Cause::Program { status } if status as u8 != 0 => status,
        _ => 1,
    };
    let mut engine = State::get().and_then(|state| state.engine.try_borrow_mut().ok());
    engine.take_if(|engine| engine.between_calls(|it| it.check_alive().is_ok()) != Some(true));
    if engine.as_ref().is_none_or(|engine| engine.is_alone()) {
        let _ = writeln!(std::io::stderr(), "{subject}{predicate}");
    }
    if let Some(engine) = &mut engine {
        engine.abort(predicate, status);
    }
    rmpi_engine::exit_at_once(status)
}
