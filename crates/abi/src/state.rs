//! What the library keeps between calls, and the way into every function.

use std::cell::{RefCell, RefMut};
use std::ffi::c_int;
use std::io::Write;
use std::rc::Rc;
use std::sync::OnceLock;

use rmpi_engine::{Call, Element, Engine, Pool};

use crate::communicator::{COMM_SELF, COMM_WORLD, Comm, ERRORS_RETURN};
use crate::datatype::{PREDEFINED_TYPES, Type};
use crate::failure::{Class, Failure, Outcome};
use crate::reduction::UserFunction;
use crate::request::Pending;

pub struct State {
    pub engine: RefCell<Engine>,
    pub world: Rc<Comm>,
    pub alone: Rc<Comm>,
    /// By the low byte of their handles.
    pub predefined_types: Vec<Option<Rc<Type>>>,
    /// The size and the element of those that are dense, for the fast path. The others have size 0.
    pub dense_types: [(usize, Element); PREDEFINED_TYPES],
    pub thread_level: c_int,
    pub comms: Table<Rc<Comm>, 1>,
    pub groups: Table<Rc<[u32]>, 2>,
    pub types: Table<Rc<Type>, 3>,
    pub ops: Table<UserFunction, 4>,
    pub requests: Table<Pending, 5>,
    /// Requests that were freed before they finished.
    pub detached: RefCell<Vec<Pending>>,
    /// The lengths of what `MPI_Alloc_mem` has handed out, by address.
    pub allocations: RefCell<std::collections::HashMap<usize, usize>>,
}

pub struct Funneled(pub State);

// SAFETY: the library grants at most MPI_THREAD_FUNNELED, so only one thread calls what uses the state.
unsafe impl Sync for Funneled {}
// SAFETY: as above, and it is never dropped.
unsafe impl Send for Funneled {}

pub static STATE: OnceLock<Funneled> = OnceLock::new();

/// The objects of one kind. A handle has the kind in its low bits, and lies above every predefined one.
pub struct Table<T, const KIND: usize>(pub RefCell<Pool<T>>);

const FIRST_HANDLE: usize = 0x1000;

impl<T, const KIND: usize> Table<T, KIND> {
    pub fn new() -> Self {
        Self(RefCell::default())
    }

    #[inline(always)]
    pub fn index(handle: usize) -> usize {
        // Any other handle gives a huge index.
        handle.wrapping_sub(FIRST_HANDLE + KIND).rotate_right(3)
    }

    #[inline(always)]
    pub fn add(&self, object: T) -> usize {
        FIRST_HANDLE + KIND + 8 * self.0.borrow_mut().insert(object)
    }

    #[inline]
    pub fn get(&self, handle: usize) -> Option<T>
    where
        T: Clone,
    {
        self.0.borrow().get(Self::index(handle)).cloned()
    }

    #[inline(always)]
    pub fn remove(&self, handle: usize) -> Option<T> {
        self.0.borrow_mut().remove(Self::index(handle))
    }
}

/// The state, during the call of one function.
#[derive(Clone, Copy)]
pub struct Mpi {
    state: &'static State,
    name: &'static str,
}

impl std::ops::Deref for Mpi {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        self.state
    }
}

impl Mpi {
    #[inline(always)]
    pub fn engine(self) -> Outcome<RefMut<'static, Engine>> {
        self.state
            .engine
            .try_borrow_mut()
            .map_err(|_| Class::Other.because("an operation may not communicate"))
    }

    /// Calls the engine.
    #[inline(always)]
    pub fn call<R>(self, body: impl FnOnce(&mut Engine) -> rmpi_engine::Result<R>) -> Outcome<R> {
        Ok(self.engine()?.serve(
            Call {
                name: self.name,
                site: None,
            },
            body,
        )?)
    }
}

/// Runs the body of function `name`. An error goes to the handler of `comm`.
#[inline(always)]
pub fn enter(name: &'static str, comm: usize, body: impl FnOnce(Mpi) -> Outcome) -> c_int {
    let outcome = STATE
        .get()
        .ok_or_else(|| Class::Other.because("MPI_Init has not been called"));
    code(
        name,
        comm,
        outcome.and_then(
            #[inline(always)]
            |state| {
                body(Mpi {
                    state: &state.0,
                    name,
                })
            },
        ),
    )
}

/// The return value of function `name`, unless its error is fatal.
#[inline(always)]
pub fn code(name: &'static str, comm: usize, outcome: Outcome) -> c_int {
    outcome.map_or_else(|failure| handle(name, comm, failure), |()| 0)
}

#[cold]
fn handle(name: &str, comm: usize, Failure(failure): Failure) -> c_int {
    // Without a communicator MPI_COMM_SELF's handler decides. Older programs set only the world's, so that is next.
    let handler = |state: &Funneled| {
        [comm, COMM_SELF, COMM_WORLD]
            .into_iter()
            .find_map(|comm| state.0.comm(comm).ok()?.own_handler(comm == COMM_SELF))
    };
    if failure.handler.or_else(|| STATE.get().and_then(handler)) == Some(ERRORS_RETURN) {
        return failure.class as c_int;
    }
    let words = if failure.words.starts_with("MPI_") {
        failure.words
    } else {
        format!("{name}: {}", failure.words)
    };
    abort(format!(": {words}"), 1)
}

/// Ends the job and this process. `words` read on from "rank 3 on node7".
pub fn abort(words: String, status: c_int) -> ! {
    let mut engine = STATE
        .get()
        .and_then(|state| state.0.engine.try_borrow_mut().ok())
        .filter(|engine| engine.check_alive().is_ok());
    if engine.as_ref().is_none_or(|engine| engine.is_alone()) {
        let _ = writeln!(
            std::io::stderr(),
            "rmpi{}{words}",
            if words.starts_with(':') {
                ""
            } else {
                ": the program"
            }
        );
    }
    engine
        .iter_mut()
        .for_each(|engine| engine.abort(words.clone(), status));
    rmpi_engine::exit_at_once(status)
}
