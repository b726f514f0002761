//! The way into every exported function, and the way out for its errors.

use std::ffi::c_int;
use std::io::Write;

use rmpi_engine::{Engine, Rank};

use crate::call::Mpi;
use crate::constants::{
    COMM_SELF, COMM_WORLD, ERRORS_ARE_FATAL, ERRORS_RETURN, THREAD_FUNNELED, THREAD_MULTIPLE,
};
use crate::errors;
use crate::failure::{Class, Failure, Outcome};
use crate::identity::{Identity, PROCESS, Process};

/// Runs the body of `function` if [`Mpi::unshared`] has given nothing. So each body is compiled twice, and a program
/// without `MPI_THREAD_MULTIPLE` tests for no lock.
#[cold]
#[inline(never)]
pub fn shared(function: &'static str, body: impl FnOnce(Mpi) -> Outcome) -> Outcome {
    let mpi = Mpi::shared(function)?;
    let _lock = mpi.lock();
    body(mpi)
}

/// The return value of `function`, unless its error is fatal.
#[inline(always)]
pub fn error_code(function: &'static str, comm: usize, outcome: Outcome) -> c_int {
    match outcome {
        Ok(()) => 0,
        Err(failure) => raise(function, comm, failure),
    }
}

/// The whole of a function of an unsupported `area`.
#[cold]
pub fn unsupported(function: &str, comm: usize, area: &str) -> c_int {
    let remedy = match function.starts_with("MPI_Comm_spawn") {
        true => {
            "\n  Start all processes at once, as in `rmpirun -n 1 A : -n 8 B`. For mpi4py's pools, run `rmpirun -n 9 python -m mpi4py.futures SCRIPT`."
        }
        false => "",
    };
    let failure =
        Class::UnsupportedOperation.because(format_args!("rmpi does not support {area}{remedy}"));
    raise(function, comm, failure)
}

/// Gives an error to its handler, and returns its code. The thread must not hold the state's lock.
#[cold]
pub fn raise(function: &str, comm: usize, Failure(failure): Failure) -> c_int {
    // The engine's messages start with the function's name already.
    let message = match failure.message {
        message if message.starts_with("MPI_") && message.contains(": ") => message,
        message => format!("{function}: {message}"),
    };
    let (comm, handler) = match &failure.recipient {
        Some(recipient) => (recipient.comm, recipient.handler),
        None => comm_and_handler(comm),
    };
    let function = errors::user_handler(handler);
    if function.is_none() && handler != ERRORS_RETURN {
        abort(Cause::Error(message))
    }
    errors::remember(failure.code, message);
    if let Some(function) = function {
        function.call(comm, failure.code);
    }
    failure.code
}

/// An error without a valid communicator goes to the handler of `MPI_COMM_SELF`. Programs from
/// before MPI 4 set only the world's, so that one decides if `MPI_COMM_SELF` was never given one.
fn comm_and_handler(comm: usize) -> (usize, usize) {
    let of = |comm: usize, handler: fn(&Identity) -> Option<usize>| {
        let handler = Identity::read(comm, handler).ok()??;
        Some((comm, handler))
    };
    of(comm, |it| Some(it.handler()))
        .or_else(|| of(COMM_SELF, Identity::chosen_handler))
        .or_else(|| of(COMM_WORLD, Identity::chosen_handler))
        .unwrap_or((comm, ERRORS_ARE_FATAL))
}

/// Why the library ends the job.
pub enum Cause {
    Error(String),
    /// The program called `MPI_Abort`.
    Program {
        status: c_int,
    },
}

/// Ends the job and this process, from any thread.
pub fn abort(cause: Cause) -> ! {
    // The launcher prints the predicate after a subject such as "rank 3 on node7".
    let predicate = match &cause {
        Cause::Error(message) => format!(": {message}"),
        Cause::Program { status } => format!(" called MPI_Abort with status {status}"),
    };
    let status = match cause {
        // Only the low byte is reported, and a zero there would hide the failure.
        Cause::Program { status } if status as u8 != 0 => status,
        _ => 1,
    };
    // This comes first, since a launcher that hears of the end may kill this process.
    rmpi_engine::exit::flush_all();
    let process = PROCESS.get();
    let tell_launcher = |engine: &mut Engine| {
        let is_alive = engine.check_alive().is_ok();
        engine.abort(predicate.clone(), status);
        is_alive && !engine.is_alone()
    };
    let has_told = process.is_some_and(|process| may_use_engine(process, &cause))
        && Mpi::rank().is_some_and(|rank| rank.between_calls(tell_launcher).unwrap_or(false));
    if !has_told {
        let subject = match (process.filter(|it| it.world.size > 1), cause) {
            (Some(process), _) => format!("rmpi: rank {}", process.world.rank),
            (None, Cause::Error(_)) => "rmpi".into(),
            (None, Cause::Program { .. }) => "rmpi: the program".into(),
        };
        let _ = writeln!(std::io::stderr(), "{subject}{predicate}");
        // A forked child ends only itself.
        if let Some(process) = process.filter(|_| !Mpi::rank().is_some_and(Rank::is_in_child)) {
            (process.aborter)(status);
        }
    }
    // SAFETY: it has no preconditions. Exit handlers must not run, since they might call rmpi again.
    unsafe { nix::libc::_exit(status) }
}

/// Another thread may be in a call. `MPI_Abort` does not even wait for that one's turn to end, since a reduction may hang.
fn may_use_engine(process: &Process, cause: &Cause) -> bool {
    match process.thread_level {
        THREAD_MULTIPLE => matches!(cause, Cause::Error(_)),
        level => level <= THREAD_FUNNELED && process.is_on_main_thread(),
    }
}
