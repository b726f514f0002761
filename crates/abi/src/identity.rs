//! What any thread may ask about the process and its communicators, at any thread level and during any other call.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use nix::unistd::{Pid, gettid};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::constants::{COMM_WORLD, ERRHANDLER_NULL, ERRORS_ARE_FATAL};
use crate::failure::{Class, Failure, Outcome};

pub struct Process {
    pub thread_level: c_int,
    pub main_thread: Pid,
    pub world: Arc<Identity>,
    /// Whether a Rust program has joined the job, and not `MPI_Init`.
    pub is_lent: bool,
    /// Has the launcher end the job with a status.
    pub aborter: Box<dyn Fn(c_int) + Send + Sync>,
}

/// Set by `MPI_Init`.
pub static PROCESS: OnceLock<Process> = OnceLock::new();

impl Process {
    #[inline]
    pub fn get() -> Outcome<&'static Self> {
        PROCESS.get().ok_or_else(not_initialized)
    }

    pub fn is_on_main_thread(&self) -> bool {
        gettid() == self.main_thread
    }
}

#[cold]
pub fn not_initialized() -> Failure {
    Class::Other.because("MPI_Init has not been called")
}

#[cold]
pub fn no_comm(handle: usize) -> Failure {
    Class::Comm.because(format_args!("{handle:#x} is no communicator"))
}

/// This rank's place in a communicator, and where that one's errors go.
pub struct Identity {
    pub rank: usize,
    pub size: usize,
    /// Null until the program sets one. Relaxed is enough, since handlers are found under a lock of their own.
    handler: AtomicUsize,
}

static BY_HANDLE: RwLock<FxHashMap<usize, Arc<Identity>>> =
    RwLock::new(FxHashMap::with_hasher(FxBuildHasher));

impl Identity {
    pub fn new(rank: usize, size: usize, handler: Option<usize>) -> Arc<Self> {
        let handler = handler.unwrap_or(ERRHANDLER_NULL).into();
        Arc::new(Self {
            rank,
            size,
            handler,
        })
    }

    pub fn publish(self: Arc<Self>, comm: usize) {
        let mut all = BY_HANDLE.write().unwrap_or_else(PoisonError::into_inner);
        all.insert(comm, self);
    }

    pub fn withdraw(comm: usize) {
        let mut all = BY_HANDLE.write().unwrap_or_else(PoisonError::into_inner);
        all.remove(&comm);
    }

    #[inline]
    pub fn read<R>(comm: usize, read: impl FnOnce(&Self) -> R) -> Outcome<R> {
        let process = Process::get()?;
        if comm == COMM_WORLD {
            return Ok(read(&process.world));
        }
        let all = BY_HANDLE.read().unwrap_or_else(PoisonError::into_inner);
        Ok(read(all.get(&comm).ok_or_else(|| no_comm(comm))?))
    }

    pub fn chosen_handler(&self) -> Option<usize> {
        Some(self.handler.load(Relaxed)).filter(|&handler| handler != ERRHANDLER_NULL)
    }

    pub fn handler(&self) -> usize {
        self.chosen_handler().unwrap_or(ERRORS_ARE_FATAL)
    }

    pub fn set_handler(&self, handler: usize) {
        self.handler.store(handler, Relaxed);
    }
}
