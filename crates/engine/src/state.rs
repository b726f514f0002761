//! What a rank keeps between calls: the parts behind its lock, and the little that threads read without that.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rmpi_control::bootstrap::Bootstrap;
use rmpi_transport::Transport;

use crate::awaited::{Awaited, Event, Wait};
use crate::core::Core;
use crate::diagnose::{Diagnosis, Profile};
use crate::error::Error;
use crate::request::Request;
use crate::threads::{Bell, Lock, Parker, Waiters};
use crate::watchers::Watchers;

pub struct Shared {
    pub lock: Lock<State>,
    /// For the progress thread to start from.
    pub this: Weak<Self>,
    /// Whether a call has more to do than its own work, so that the fast path tests one flag. Only the holder of the lock
    /// uses it, so Relaxed is enough.
    is_unusual: AtomicBool,
    /// Rises with each poll, by which a napping thread sees that another polls. It is only a hint, and so Relaxed.
    polls: AtomicU64,
    /// Each [`Sharer`](crate::Sharer) has a reference.
    pub sharers: Arc<()>,
    /// What the program has dropped within a reduction, and must be dropped again without the lock.
    dropped: Mutex<Vec<Box<dyn Send>>>,
}

pub struct State {
    /// First, so that no device touches memory that the other fields free.
    pub(crate) core: Core,
    pub(crate) watchers: Watchers,
    pub(crate) waiters: Waiters<Awaited<Vec<Request>>>,
    /// The bell of the thread that sleeps on the transports' descriptors, if one does.
    pub(crate) sleeper: Option<Arc<Bell>>,
    /// The bell for the program's threads, once there can be several.
    pub(crate) bell: Option<Arc<Bell>>,
    pub(crate) progress_thread: Option<ProgressThread>,
    pub(crate) bootstrap: Bootstrap,
    pub(crate) diagnosis: Diagnosis,
    pub(crate) profile: Profile,
    /// Once set, every call fails with it.
    pub(crate) ended: Option<Error>,
}

// SAFETY: the state refers to the program's memory, which is plain data and the engine's until its operation ends, and to
// the reductions of non-blocking calls, which the Rust face requires to be `Send`. One in C may run in any of the program's
// threads. A blocking call runs a user's reduction itself.
unsafe impl Send for State {}

pub struct ProgressThread {
    pub handle: JoinHandle<()>,
    pub parker: Arc<Parker>,
    /// Whether it parks for as long as any call is blocked.
    pub is_parked: bool,
}

impl Shared {
    pub fn new(state: State) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            is_unusual: AtomicBool::new(state.is_unusual()),
            lock: Lock::new(state),
            this: this.clone(),
            polls: AtomicU64::new(0),
            sharers: Arc::default(),
            dropped: Mutex::default(),
        })
    }

    #[inline(always)]
    pub fn is_unusual(&self) -> bool {
        self.is_unusual.load(Relaxed)
    }

    pub fn set_unusual(&self, is_unusual: bool) {
        self.is_unusual.store(is_unusual, Relaxed);
    }

    /// Whether other threads than a blocked one have the right to make calls.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.sharers) > 1
    }

    /// The caller holds the lock.
    pub fn drop_later(&self, value: Box<dyn Send>) {
        let mut dropped = self.dropped.lock().unwrap_or_else(PoisonError::into_inner);
        dropped.push(value);
        self.set_unusual(true);
    }

    pub fn has_dropped(&self) -> bool {
        self.dropped.lock().is_ok_and(|dropped| !dropped.is_empty())
    }

    pub fn take_dropped(&self) -> Vec<Box<dyn Send>> {
        std::mem::take(&mut self.dropped.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn polls(&self) -> u64 {
        self.polls.load(Relaxed)
    }

    /// The caller holds the lock.
    #[inline(always)]
    pub fn count_poll(&self) {
        self.polls.store(self.polls() + 1, Relaxed);
    }

    /// Parks for as long as another thread polls, and looks at growing intervals of up to `longest` whether one does.
    /// Says whether it was woken.
    pub fn nap(
        &self,
        parker: &Parker,
        interval: &mut Duration,
        longest: Duration,
        deadline: Option<Instant>,
    ) -> bool {
        loop {
            let polls = self.polls();
            let time_left = time_left(deadline).unwrap_or(Duration::MAX);
            if parker.park(Some(time_left.min(*interval))) {
                return true;
            }
            let is_over = time_left <= *interval;
            *interval = longest.min(2 * *interval);
            if is_over || self.polls() == polls {
                return false;
            }
        }
    }
}

pub fn time_left(deadline: Option<Instant>) -> Option<Duration> {
    Some(deadline?.saturating_duration_since(Instant::now()))
}

impl State {
    pub(crate) fn new(core: Core, bootstrap: Bootstrap, profile: Profile) -> Self {
        Self {
            core,
            watchers: Watchers::default(),
            waiters: Waiters::default(),
            sleeper: None,
            bell: None,
            progress_thread: None,
            bootstrap,
            diagnosis: Diagnosis::default(),
            profile,
            ended: None,
        }
    }

    /// See [`Shared::is_unusual`].
    pub(crate) fn is_unusual(&self) -> bool {
        self.ended.is_some()
            || self.core.p2p.is_traced()
            || !self.watchers.is_empty()
            || self.waiters.has_parked()
            || self.sleeper.is_some()
            || self.progress_thread.as_ref().is_some_and(|it| it.is_parked)
    }

    /// Wakes the sleeping thread, since the one that now has the lock may take its news or start new timers.
    pub(crate) fn interrupt_sleep(&mut self) {
        if let Some(bell) = self.sleeper.take() {
            self.core.router.disarm();
            bell.ring();
        }
    }

    /// Wakes the progress thread if it has parked for a blocked call and none is left, or if the rank has ended.
    pub(crate) fn rouse_progress_thread(&mut self) {
        if let Some(thread) = &mut self.progress_thread
            && (self.ended.is_some() || thread.is_parked && !self.waiters.is_attended())
        {
            thread.is_parked = false;
            thread.parker.wake();
        }
    }

    #[inline(always)]
    pub(crate) fn has_come(&mut self, awaited: Wait) -> bool {
        has_come(&mut self.core, &self.bootstrap, awaited)
    }

    /// Passes the news on to those that wait for it without the lock.
    pub(crate) fn settle(&mut self) {
        if self.ended.is_some() {
            self.watchers.settle_all();
            self.waiters.wake(|_| true);
            return;
        }
        self.watchers.settle(&mut self.core);
        self.waiters
            .wake(|awaited| has_come(&mut self.core, &self.bootstrap, awaited.borrow()));
    }
}

#[inline(always)]
fn has_come(core: &mut Core, bootstrap: &Bootstrap, awaited: Wait) -> bool {
    let has_event = match awaited.event {
        None => false,
        Some(Event::Message(pattern)) => core.p2p.probe(&pattern).is_some(),
        Some(Event::Meeting(set)) => core.areas.sets[set].is_idle(),
        Some(Event::Window(_, news)) => core.windows.news() != news,
        Some(Event::Drained) => core.backlogged().is_empty() && !core.router.holds_frames(),
        Some(Event::Release) => bootstrap.is_released(),
    };
    has_event || awaited.requests.iter().any(|&it| core.is_done(it))
}
