//! One call's access to the state and to the engine.
//!
//! With `MPI_THREAD_MULTIPLE` a call holds a lock on the state. It lets go of that while it has the engine or runs the
//! program's code, so neither a wait nor a callback holds up other threads. A thread that has the engine may take the
//! lock; one that has the lock never waits for the engine.

use std::cell::Cell;
use std::sync::OnceLock;

use rmpi_engine::{Call, Engine, Guard, Lock, Rank, Sharer};

use crate::failure::Outcome;
use crate::identity;
use crate::state::State;

struct Guarded {
    state: State,
    rank: Rank,
    /// Present with `MPI_THREAD_MULTIPLE`.
    _sharer: Option<Sharer>,
    lock: Lock<()>,
    /// That of `lock`, while it is held.
    guard: Cell<Option<Guard<'static, ()>>>,
}

// SAFETY: one thread at a time uses the state. Up to `MPI_THREAD_SERIALIZED` the program promises that, and beyond it
// the lock ensures it. Only the thread that holds the lock touches `guard`.
unsafe impl Sync for Guarded {}
// SAFETY: as above, and it is never dropped.
unsafe impl Send for Guarded {}

/// `MPI_Init` sets one of the two.
static UNSHARED: OnceLock<Guarded> = OnceLock::new();
static SHARED: OnceLock<Guarded> = OnceLock::new();

pub fn install(state: State, rank: Rank, sharer: Option<Sharer>) {
    let place = if sharer.is_some() { &SHARED } else { &UNSHARED };
    place.get_or_init(|| Guarded {
        state,
        rank,
        _sharer: sharer,
        lock: Lock::new(()),
        guard: Cell::new(None),
    });
}

impl Guarded {
    #[inline]
    fn lock(&'static self) {
        // It is refused only in a forked child, which has no other thread.
        self.guard.set(self.lock.lock().ok());
    }

    #[inline]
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
    pub function: &'static str,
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

    /// The same access, for another function's name.
    pub fn named(self, function: &'static str) -> Self {
        Self { function, ..self }
    }

    /// The rank, once `MPI_Init` has been called.
    pub fn rank() -> Option<&'static Rank> {
        Some(&SHARED.get().or(UNSHARED.get())?.rank)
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
        // The engine's lock is given back before the state's is taken again.
        let _unlocked = self.unlock();
        Ok(self.guarded.rank.serve(Call::named(self.function), body)?)
    }

    /// The same, for what does not block, is not traced, and works after the job has ended.
    pub fn between_calls<R>(self, body: impl FnOnce(&mut Engine) -> R) -> Outcome<R> {
        let _unlocked = self.unlock();
        Ok(self.guarded.rank.between_calls(body)?)
    }

    /// Whether this thread can make no call, because it is within a reduction or in a forked child.
    #[inline(always)]
    pub fn is_barred(self) -> bool {
        self.guarded.rank.is_barred()
    }

    /// Whether this process is a forked child of the rank's.
    pub fn is_in_child(self) -> bool {
        self.guarded.rank.is_in_child()
    }
}
