//! Starting, ending, and the questions that need no communicator.

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::unistd::gettid;
use rmpi_engine::{Call, Predefined, Rank, Sharer, system};

use crate::attribute;
use crate::call::{self, Mpi};
use crate::constants::{
    COMM_SELF, COMM_WORLD, THREAD_FUNNELED, THREAD_MULTIPLE, THREAD_SERIALIZED, THREAD_SINGLE,
};
use crate::entry::{self, Cause};
use crate::failure::{Class, Outcome};
use crate::identity::{PROCESS, Process};
use crate::pointer::Pointer;
use crate::state::State;

const MAX_LIBRARY_VERSION_STRING: usize = 8192;
const MAX_PROCESSOR_NAME: usize = 256;

/// Any thread may ask. It is accessed as relaxed, since no other memory is published with it.
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

// SAFETY: it is so in `native.c`, and has no precondition.
unsafe extern "C" {
    safe fn rmpi_buffer_lines();
}

/// Whether the process has loaded `libmpi.so.12`. Relaxed is enough, since it guards nothing.
pub static IS_TRANSLATED: AtomicBool = AtomicBool::new(false);

const INIT: Call = Call::named("MPI_Init");

type Arguments = Pointer<Pointer<Pointer<c_char>>>;

pub fn init(_argc: Pointer<c_int>, _argv: Arguments) -> Outcome {
    start(THREAD_SINGLE)
}

pub fn init_thread(
    _argc: Pointer<c_int>,
    _argv: Arguments,
    required: c_int,
    provided: Pointer<c_int>,
) -> Outcome {
    let lower = [THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED];
    let enough = lower.into_iter().find(|&level| level >= required);
    let thread_level = enough.unwrap_or(THREAD_MULTIPLE);
    start(thread_level)?;
    provided.set(thread_level)
}

fn start(thread_level: c_int) -> Outcome {
    let rank = Rank::join()?;
    rmpi_buffer_lines();
    let sharer = (thread_level == THREAD_MULTIPLE).then(|| rank.share(INIT));
    install(rank, sharer.transpose()?, thread_level, Predefined::World)
}

/// Makes `rank` the one that all calls go to.
pub fn install(
    rank: Rank,
    sharer: Option<Sharer>,
    thread_level: c_int,
    world: Predefined,
) -> Outcome {
    let (state, aborter) = rank.serve(INIT, |engine| {
        engine.locate_calls_with(crate::site::of_call);
        Ok((State::new(engine, world), engine.aborter()))
    })?;
    let process = Process {
        thread_level,
        main_thread: gettid(),
        world: state.world.identity.clone(),
        is_lent: matches!(world, Predefined::SecondWorld),
        aborter,
    };
    call::install(state, rank, sharer);
    PROCESS.get_or_init(|| process);
    Ok(())
}

pub fn initialized(flag: Pointer<c_int>) -> Outcome {
    flag.set(PROCESS.get().is_some().into())
}

/// Libraries clean up in the delete callbacks of the predefined communicators' attributes.
pub fn finalize(mpi: Mpi) -> Outcome {
    // A forked child may inherit an exit handler that calls this.
    if mpi.is_in_child() {
        return Ok(());
    }
    if Process::get()?.is_lent {
        return Err(Class::Other
            .because("the Rust program has only lent a communicator, and ends the job itself"));
    }
    attribute::delete_all(mpi, COMM_SELF)?;
    attribute::delete_all(mpi, COMM_WORLD)?;
    let finalized = mpi.call(|engine| {
        if IS_TRANSLATED.load(Ordering::Relaxed) {
            engine.note_translation();
        }
        Ok(engine.finalize(|engine| {
            let _lock = mpi.lock();
            mpi.freed.borrow_mut().sweep(engine);
        }))
    })?;
    IS_FINALIZED.store(true, Ordering::Relaxed);
    Ok(finalized?)
}

pub fn finalized(flag: Pointer<c_int>) -> Outcome {
    flag.set(IS_FINALIZED.load(Ordering::Relaxed).into())
}

pub fn query_thread(provided: Pointer<c_int>) -> Outcome {
    provided.set(Process::get()?.thread_level)
}

pub fn is_thread_main(flag: Pointer<c_int>) -> Outcome {
    flag.set(Process::get()?.is_on_main_thread().into())
}

pub fn abort(_comm: usize, status: c_int) -> Outcome {
    entry::abort(Cause::Program { status })
}

pub fn get_version(version: Pointer<c_int>, subversion: Pointer<c_int>) -> Outcome {
    version.set(5)?;
    subversion.set(0)
}

pub fn get_library_version(text: Pointer<c_char>, length: Pointer<c_int>) -> Outcome {
    let version = concat!("rmpi ", env!("CARGO_PKG_VERSION"));
    length.set(text.set_text(version, MAX_LIBRARY_VERSION_STRING)?)
}

pub fn get_processor_name(name: Pointer<c_char>, length: Pointer<c_int>) -> Outcome {
    length.set(name.set_text(system::hostname(), MAX_PROCESSOR_NAME)?)
}

/// It is for profiling libraries, and the standard has the MPI library itself do nothing.
pub fn pcontrol(_level: c_int) -> Outcome {
    Ok(())
}
