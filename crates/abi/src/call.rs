//! One call's access to the state and to the engine.
//!
//! With `MPI_THREAD_MULTIPLE` a call holds a lock on the state. It lets go of that while it has the engine or runs the
//! program's code, so neither a wait nor a callback holds up other threads. A thread that has the engine may take the
//! lock; one that has the lock never waits for the engine.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rmpi_engine::{Call, Engine, Sharer};

use crate::failure::{Class, Failure, Outcome};
use crate::identity;
use crate::state::State;

struct Guarded {
    state: State,
    /// Present with `MPI_THREAD_MULTIPLE`. The state's own engine is then not used.
    sharer: Option<Sharer>,
    lock: Mutex<()>,
    /// That of `lock`, while it is held.
    guard: Cell<Option<MutexGuard<'static, ()>>>,
}

// SAFETY: one thread at a time uses the state. Up to `MPI_THREAD_SERIALIZED` the program promises that, and beyond it
// the lock ensures it. Only the thread that holds the lock touches `guard`.
unsafe impl Sync for Guarded {}
// SAFETY: as above, and it is never dropped.
unsafe impl Send for Guarded {}

/// `MPI_Init` sets one of the two.
static UNSHARED: OnceLock<Guarded> = OnceLock::new();
static SHARED: OnceLock<Guarded> = OnceLock::new();

pub fn install(state: State, sharer: Option<Sharer>) {
    let place = if sharer.is_some() { &SHARED } else { &UNSHARED };
    place.get_or_init(|| Guarded {
        state,
        sharer,
        lock: Mutex::new(()),
        guard: Cell::new(None),
    });
}

impl Guarded {
    fn lock(&'static self) {
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.guard.set(Some(guard));
    }

    fn unlock(&self) {
        drop(self.guard.take());
    }
}

/// Holds the lock until it is dropped.
pub struct Locked(&'static Guarded);

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.unlock();
    }
}

/// Takes the lock again when it is dropped.
struct Unlocked(&'static Guarded);

impl Drop for Unlocked {
    fn drop(&mut self) {
        self.0.lock();
    }
}

/// The state, during the call of one function.
#[derive(Clone, Copy)]
pub struct Mpi {
    guarded: &'static Guarded,
    is_shared: bool,
    function: &'static str,
}

impl std::ops::Deref for Mpi {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.guarded.state
    }
}

impl Mpi {
    #[inline(always)]
    pub fn unshared(function: &'static str) -> Option<Self> {
        Some(Self {
            guarded: UNSHARED.get()?,
            is_shared: false,
            function,
        })
    }

    /// The caller must take the lock.
    #[inline(always)]
    pub fn shared(function: &'static str) -> Outcome<Self> {
        Ok(Self {
            guarded: SHARED.get().ok_or_else(identity::not_initialized)?,
            is_shared: true,
            function,
        })
    }

    /// Runs `body` outside a call, unless this thread is within a reduction.
    pub fn with_idle_engine<R>(body: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        match SHARED.get() {
            Some(shared) => shared.sharer.as_ref()?.enter(body),
            None => Some(body(
                &mut *UNSHARED.get()?.state.engine.try_borrow_mut().ok()?,
            )),
        }
    }

    /// Lets a thread that does not hold the lock use the state.
    #[inline(always)]
    pub fn lock(self) -> Option<Locked> {
        self.is_shared.then(|| {
            self.guarded.lock();
            Locked(self.guarded)
        })
    }

    #[inline(always)]
    fn unlock(self) -> Option<Unlocked> {
        self.is_shared.then(|| {
            self.guarded.unlock();
            Unlocked(self.guarded)
        })
    }

    /// Runs code of the program, which may call MPI. `body` must not use the state.
    pub fn call_back<R>(self, body: impl FnOnce() -> R) -> R {
        let _unlocked = self.unlock();
        body()
    }

    /// Calls the engine. `body` may use the state only under [`Self::lock`], and other threads may change it meanwhile.
    #[inline(always)]
    pub fn call<R>(self, body: impl FnOnce(&mut Engine) -> rmpi_engine::Result<R>) -> Outcome<R> {
        let call = Call {
            name: self.function,
            site: None,
        };
        let served = self.with_engine(
            #[inline(always)]
            |engine| engine.serve(call, body),
        );
        Ok(served??)
    }

    /// The same, for what does not block, is not traced, and works after the job has ended.
    pub fn between_calls<R>(self, body: impl FnOnce(&mut Engine) -> R) -> Outcome<R> {
        let result = self.with_engine(|engine| engine.between_calls(body))?;
        result.ok_or_else(within_reduction)
    }

    #[inline(always)]
    fn with_engine<R>(self, body: impl FnOnce(&mut Engine) -> R) -> Outcome<R> {
        // They are dropped in reverse order, so the engine goes back before the lock is taken.
        let _unlocked;
        let mut held;
        let mut borrowed;
        let engine = if self.is_shared {
            _unlocked = self.unlock();
            let sharer = self.guarded.sharer.as_ref();
            held = sharer.and_then(Sharer::hold).ok_or_else(within_reduction)?;
            held.engine()
        } else {
            let engine = self.guarded.state.engine.try_borrow_mut();
            borrowed = engine.map_err(|_| within_reduction())?;
            &mut *borrowed
        };
        Ok(body(engine))
    }
}

#[cold]
fn within_reduction() -> Failure {
    Class::Other.because("an operation may not communicate")
}
