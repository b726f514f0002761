//! Lets several threads use one rank's engine, one at a time.
//!
//! Nothing here happens until a program shares a communicator or asks for the progress thread. From then on the engine lies
//! in a [`Hub`] between calls. The face that made it keeps an empty stand-in, and swaps the two for each call. A call that
//! blocks moves the engine back to the hub whenever another thread wants it, so no two ever refer to the same one.

mod baton;
mod helper;
#[cfg(test)]
mod model;
mod sync {
    pub use std::sync::atomic::{AtomicBool, Ordering};
    pub use std::sync::{Condvar, Mutex, MutexGuard};
}
mod watch;

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::{Arc, Weak};
use std::task::Waker;

use self::baton::{Baton, Handover};
use self::helper::FloatMode;
pub use self::watch::{Watch, Watchers};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};

thread_local! {
    /// Whether this thread has taken an engine from a hub. If it calls again, it is within a user's reduction.
    static IS_HOLDING: Cell<bool> = const { Cell::new(false) };
}

struct Movable(Box<Engine>);

// SAFETY: an engine refers to the program's memory, which is plain data and the engine's until its operation ends, and to
// the reductions of non-blocking calls, which the Rust face requires to be `Send`. Those of C wait while the core
// `is_on_helper`. A blocking call keeps its reduction and its workspace on its own thread.
unsafe impl Send for Movable {}

pub struct Hub {
    baton: Baton<Movable>,
}

impl Hub {
    #[inline]
    fn take(&self) -> Option<Movable> {
        (!IS_HOLDING.replace(true)).then(|| self.baton.take())
    }

    #[inline]
    fn give(&self, mut engine: Movable) {
        let (handover, wakers) = engine.0.prepare_handover();
        self.baton.give(engine, handover);
        IS_HOLDING.set(false);
        if !wakers.is_empty() {
            wake(wakers);
        }
    }
}

/// A waker is the program's code, and may call rmpi, so the engine must have been given back.
#[cold]
fn wake(wakers: Vec<Waker>) {
    for waker in wakers {
        // A panic here is no fault of the call that has found the news, and has been printed.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake())).map_err(mem::forget);
    }
}

/// One thread's turn with a shared engine, which goes back when this is dropped.
pub struct Held<'a> {
    hub: &'a Hub,
    engine: ManuallyDrop<Movable>,
}

impl<'a> Held<'a> {
    #[inline]
    fn new(hub: &'a Hub, engine: Movable) -> Self {
        IS_HOLDING.set(true);
        let engine = ManuallyDrop::new(engine);
        Self { hub, engine }
    }

    /// The engine.
    #[inline]
    pub fn engine(&mut self) -> &mut Engine {
        &mut self.engine.0
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        self.hub
            .give(unsafe { ManuallyDrop::take(&mut self.engine) });
    }
}

/// The right of any thread to use a rank's engine. While there is one, a blocked rank proves no deadlock.
pub struct Sharer {
    hub: Arc<Hub>,
    count: ManuallyDrop<Arc<()>>,
}

impl Sharer {
    /// Runs `body` with the engine, unless this thread has that already.
    #[inline]
    pub fn enter<R>(&self, body: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        Some(body(self.hold()?.engine()))
    }

    /// Takes the engine, unless this thread has it already.
    #[inline]
    pub fn hold(&self) -> Option<Held<'_>> {
        Some(Held::new(&self.hub, self.hub.take()?))
    }

    /// Whether [`Self::enter`] would refuse.
    #[inline]
    pub fn is_busy(&self) -> bool {
        IS_HOLDING.get()
    }
}

impl Clone for Sharer {
    fn clone(&self) -> Self {
        Self {
            hub: self.hub.clone(),
            count: self.count.clone(),
        }
    }
}

impl Drop for Sharer {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        drop(unsafe { ManuallyDrop::take(&mut self.count) });
        // A sleeping thread has to notice if it is now the only one.
        self.enter(|_| ());
    }
}

/// An engine's part in all this.
#[derive(Default)]
pub struct Threads {
    /// Set in an engine that has a hub.
    hub: Option<Weak<Hub>>,
    /// Set in a stand-in.
    real: Option<Arc<Hub>>,
    /// Set during a call of the face that has the stand-in.
    stand_in: Option<Box<Engine>>,
    /// Each [`Sharer`] has a reference.
    sharers: Arc<()>,
    /// What [`Engine::events`] was when the other threads last heard of it.
    announced: u64,
    /// That of the last thread but the helper, once there is one.
    float_mode: Option<FloatMode>,
}

impl Threads {
    #[inline(always)]
    pub fn has_hub(&self) -> bool {
        self.hub.is_some()
    }

    /// Whether calls must swap the engine with its stand-in.
    pub fn needs_swap(&self) -> bool {
        self.real.is_some() || self.stand_in.is_some()
    }

    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.sharers) > 1
    }

    fn upgrade(&self) -> Option<Arc<Hub>> {
        self.hub.as_ref()?.upgrade()
    }

    /// Whether another thread waits for the engine.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.upgrade().is_some_and(|hub| hub.baton.is_wanted())
    }

    /// Whether no other thread waits for the engine. The next that does will end a sleep.
    pub fn may_sleep(&self) -> bool {
        self.upgrade().is_none_or(|hub| hub.baton.may_sleep())
    }
}

impl Engine {
    /// Lets other threads use this engine.
    pub fn share(&mut self) -> Result<Sharer> {
        Ok(Sharer {
            hub: self.hub()?,
            count: ManuallyDrop::new(self.threads.sharers.clone()),
        })
    }

    /// The hub, which is made now if there is none. The engine then goes there as the call ends.
    fn hub(&mut self) -> Result<Arc<Hub>> {
        if let Some(hub) = self.threads.upgrade() {
            return Ok(hub);
        }
        let failed = |error| {
            Error::new(
                ErrorKind::Startup,
                format!("cannot prepare for threads: {error}"),
            )
        };
        let baton = Baton::new(self.bootstrap.waker().map_err(failed)?);
        let hub = Arc::new(Hub { baton });
        let mut stand_in = Box::new(self.stand_in().map_err(failed)?);
        stand_in.threads.real = Some(hub.clone());
        stand_in.update_unusual();
        self.threads.stand_in = Some(stand_in);
        self.threads.hub = Some(Arc::downgrade(&hub));
        self.update_unusual();
        IS_HOLDING.set(true);
        Ok(hub)
    }

    /// Whether this is a stand-in, and the thread is within a reduction that has the real engine.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.is_unusual && self.threads.real.is_some() && IS_HOLDING.get()
    }

    /// Makes this the real engine, if it is a stand-in. It must not be busy.
    pub(crate) fn swap_in(&mut self) {
        let Some(Movable(mut other)) = self.threads.real.as_ref().and_then(|hub| hub.take()) else {
            return;
        };
        mem::swap(self, &mut other);
        self.call = other.call;
        self.threads.stand_in = Some(other);
        self.update_unusual();
    }

    /// Undoes [`Self::swap_in`].
    pub(crate) fn swap_out(&mut self) {
        let Some(mut other) = self.threads.stand_in.take() else {
            return;
        };
        self.update_unusual();
        mem::swap(self, &mut other);
        let hub = self.threads.real.as_ref().expect("it is a stand-in");
        hub.give(Movable(other));
    }

    /// Rises with everything that a blocked call may be waiting for.
    #[inline]
    fn events(&self) -> u64 {
        self.core.router.tally().received + self.core.completions() + u64::from(self.has_ended())
    }

    #[inline]
    fn take_news(&mut self) -> bool {
        let events = self.events();
        mem::replace(&mut self.threads.announced, events) != events
    }

    #[inline]
    fn prepare_handover(&mut self) -> (Handover, Vec<Waker>) {
        self.settle_watchers();
        let is_helper = mem::take(&mut self.core.is_on_helper);
        if let Some(mode) = self.threads.float_mode.as_mut().filter(|_| !is_helper) {
            *mode = FloatMode::current();
        }
        let handover = Handover {
            has_news: self.take_news(),
            has_work: self.core.has_work(),
            is_over: self.has_ended(),
        };
        (handover, mem::take(&mut self.watchers.due))
    }

    /// During a blocking call: tells other threads the news, and lets those in that want the engine. Says whether it
    /// has, and then anything may have happened. If the call `is_idle`, it waits for news before it goes on.
    #[inline(never)]
    pub(crate) fn give_way(&mut self, is_idle: bool) -> Result<bool> {
        let Some(hub) = self.threads.upgrade() else {
            return Ok(false);
        };
        self.settle_watchers();
        let has_wakers = !self.watchers.due.is_empty();
        if !has_wakers && !hub.baton.is_wanted() {
            if self.take_news() {
                hub.baton.announce();
            }
            return Ok(false);
        }
        let (handover, wakers) = self.prepare_handover();
        let deadline = self.deadline.take();
        let own = (
            self.call,
            mem::take(&mut self.workspace),
            self.threads.stand_in.take(),
        );
        self.update_unusual();
        // SAFETY: the engine is moved out here and in again below. Nothing in between uses `self`, and nothing unwinds.
        let mut engine = Movable(Box::new(unsafe { ptr::read(self) }));
        if is_idle && !has_wakers {
            engine = hub.baton.stand_back(engine, handover, deadline);
        } else {
            hub.baton.give(engine, handover);
            IS_HOLDING.set(false);
            wake(wakers);
            IS_HOLDING.set(true);
            engine = hub.baton.take();
        }
        // SAFETY: as above.
        unsafe { ptr::write(self, *engine.0) };
        (self.call, self.workspace, self.threads.stand_in) = own;
        self.bootstrap.call_slot().enter(self.call.name);
        self.deadline = deadline;
        self.update_unusual();
        self.check_alive().map(|()| true)
    }
}
