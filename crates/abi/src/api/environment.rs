//! Starting, ending, and the questions that need no communicator.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use rmpi_engine::{Engine, system};

use crate::entry::{self, Cause, functions, stateless_functions};
use crate::failure::{self, Class, Outcome};
use crate::pointer::Pointer;
use crate::state::{Mpi, State};

const THREAD_SINGLE: c_int = 0;
const THREAD_FUNNELED: c_int = 1024;
const MAX_LIBRARY_VERSION_STRING: usize = 8192;
const MAX_PROCESSOR_NAME: usize = 256;
const MAX_ERROR_STRING: usize = 512;

/// Any thread may ask. It is accessed as relaxed, since no other memory is published with it.
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn rmpi_buffer_lines();
}

fn init(thread_level: c_int) -> Outcome {
    let engine = Engine::join()?;
    rmpi_buffer_lines();
    State::install(engine, thread_level);
    Ok(())
}

fn error_message(code: c_int) -> Outcome<&'static str> {
    failure::describe(code)
        .ok_or_else(|| Class::Arg.because(format_args!("{code} is no error code")))
}

stateless_functions!(
    fn MPI_Init(_argc: *mut c_int, _argv: *mut c_void) -> Outcome {
        init(THREAD_SINGLE)
    }

    fn MPI_Init_thread(
        _argc: *mut c_int,
        _argv: *mut c_void,
        required: c_int,
        provided: Pointer<c_int>,
    ) -> Outcome {
        let thread_level = required.clamp(THREAD_SINGLE, THREAD_FUNNELED);
        init(thread_level)?;
        provided.set(thread_level)
    }

    fn MPI_Initialized(flag: Pointer<c_int>) -> Outcome {
        flag.set(State::get().is_some().into())
    }

    fn MPI_Finalized(flag: Pointer<c_int>) -> Outcome {
        flag.set(IS_FINALIZED.load(Ordering::Relaxed).into())
    }

    fn MPI_Get_version(version: Pointer<c_int>, subversion: Pointer<c_int>) -> Outcome {
        version.set(5)?;
        subversion.set(0)
    }

    fn MPI_Abi_get_version(major: Pointer<c_int>, minor: Pointer<c_int>) -> Outcome {
        major.set(1)?;
        minor.set(0)
    }

    fn MPI_Get_library_version(text: Pointer<c_char>, length: Pointer<c_int>) -> Outcome {
        let version = concat!("rmpi ", env!("CARGO_PKG_VERSION"));
        text.set_text(version, MAX_LIBRARY_VERSION_STRING, length)
    }

    fn MPI_Get_processor_name(name: Pointer<c_char>, length: Pointer<c_int>) -> Outcome {
        name.set_text(&system::hostname(), MAX_PROCESSOR_NAME, length)
    }

    fn MPI_Error_string(code: c_int, text: Pointer<c_char>, length: Pointer<c_int>) -> Outcome {
        text.set_text(error_message(code)?, MAX_ERROR_STRING, length)
    }

    fn MPI_Error_class(code: c_int, class: Pointer<c_int>) -> Outcome {
        error_message(code)?;
        class.set(code)
    }

    // It is for profiling libraries, and the standard has the MPI library itself do nothing.
    fn MPI_Pcontrol(_level: c_int) -> Outcome {
        Ok(())
    }

    fn MPI_Abort(_comm: usize, status: c_int) -> Outcome {
        entry::abort(Cause::Program { status })
    }
);

functions!(
    fn MPI_Query_thread(mpi: Mpi, provided: Pointer<c_int>) -> Outcome {
        provided.set(mpi.thread_level)
    }

    fn MPI_Finalize(mpi: Mpi) -> Outcome {
        mpi.call(Engine::finalize)?;
        IS_FINALIZED.store(true, Ordering::Relaxed);
        Ok(())
    }
);
