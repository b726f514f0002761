//! The lock that threads pass a rank's engine round with. Whoever holds it polls, and sleeps, for all.
//!
//! Threads take it in the order in which they ask. One that has nothing to do but wait stands back while another wants
//! it, until there is news or nobody else is left to poll. A helper gets it only when nobody else would use it.

use std::sync::PoisonError;
use std::time::{Duration, Instant};

use super::sync::{AtomicBool, Condvar, Mutex, MutexGuard, Ordering::Relaxed};

pub struct Baton<T> {
    state: Mutex<State<T>>,
    /// For all but the helper.
    changed: Condvar,
    helper_wanted: Condvar,
    /// A hint for the holder that some thread is in line. Relaxed is enough, since the mutex orders all else.
    is_wanted: AtomicBool,
    /// Ends the holder's sleep, or its next one.
    wake_holder: Box<dyn Fn() + Send + Sync>,
}

struct State<T> {
    /// Absent while it is held.
    item: Option<T>,
    /// The line of threads that want it.
    next_ticket: u64,
    first_ticket: u64,
    /// Rises whenever something has happened that a thread may be waiting for.
    news: u64,
    standing_back: usize,
    /// The threads that wait on `changed`, since to notify nobody still costs a system call.
    sleepers: usize,
    is_holder_asleep: bool,
    has_work: bool,
    is_helper_parked: bool,
    is_over: bool,
}

impl<T> State<T> {
    fn is_free(&self) -> bool {
        self.item.is_some() && self.first_ticket == self.next_ticket
    }

    fn needs_helper(&self) -> bool {
        self.is_free() && self.standing_back == 0 && self.has_work
    }
}

/// What a holder says as it lets go.
#[derive(Clone, Copy, Default)]
pub struct Handover {
    pub has_news: bool,
    /// Whether the helper has something to do.
    pub has_work: bool,
    /// Whether it never will again.
    pub is_over: bool,
}

type Guard<'a, T> = MutexGuard<'a, State<T>>;

impl<T> Baton<T> {
    /// The caller holds it.
    pub fn new(wake_holder: Box<dyn Fn() + Send + Sync>) -> Self {
        Self {
            state: Mutex::new(State {
                item: None,
                next_ticket: 0,
                first_ticket: 0,
                news: 0,
                standing_back: 0,
                sleepers: 0,
                is_holder_asleep: false,
                has_work: false,
                is_helper_parked: false,
                is_over: false,
            }),
            changed: Condvar::new(),
            helper_wanted: Condvar::new(),
            is_wanted: AtomicBool::new(false),
            wake_holder,
        }
    }

    #[inline]
    fn lock(&self) -> Guard<'_, T> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn await_change<'a>(
        &'a self,
        mut state: Guard<'a, T>,
        timeout: Option<Duration>,
    ) -> Guard<'a, T> {
        state.sleepers += 1;
        state = wait(&self.changed, state, timeout);
        state.sleepers -= 1;
        state
    }

    #[inline]
    pub fn take(&self) -> T {
        self.get_in_line(self.lock())
    }

    #[inline]
    fn get_in_line<'a>(&'a self, mut state: Guard<'a, T>) -> T {
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        loop {
            if state.first_ticket == ticket
                && let Some(item) = state.item.take()
            {
                state.first_ticket += 1;
                self.is_wanted
                    .store(state.first_ticket != state.next_ticket, Relaxed);
                return item;
            }
            self.is_wanted.store(true, Relaxed);
            if std::mem::take(&mut state.is_holder_asleep) {
                (self.wake_holder)();
            }
            state = self.await_change(state, None);
        }
    }

    #[inline]
    pub fn give(&self, item: T, handover: Handover) {
        self.put(&mut self.lock(), item, handover);
    }

    #[inline]
    fn put(&self, state: &mut State<T>, item: T, handover: Handover) {
        state.item = Some(item);
        state.news += u64::from(handover.has_news);
        state.has_work = handover.has_work;
        state.is_over = handover.is_over;
        state.is_holder_asleep = false;
        if state.sleepers > 0 {
            self.changed.notify_all();
        }
        if state.is_over || state.is_helper_parked && state.needs_helper() {
            state.is_helper_parked = false;
            self.helper_wanted.notify_all();
        }
    }

    /// Gives it up, and takes it again once there is news, nobody else wants it, or the `deadline` has passed.
    pub fn stand_back(&self, item: T, handover: Handover, deadline: Option<Instant>) -> T {
        let mut state = self.lock();
        state.standing_back += 1;
        self.put(&mut state, item, handover);
        let news = state.news;
        while state.news == news && !state.is_free() {
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                Some(Duration::ZERO) => break,
                timeout => state = self.await_change(state, timeout),
            }
        }
        state.standing_back -= 1;
        self.get_in_line(state)
    }

    /// The holder has news for the threads that stand back.
    pub fn announce(&self) {
        let mut state = self.lock();
        state.news += 1;
        if state.sleepers > 0 {
            self.changed.notify_all();
        }
    }

    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed)
    }

    /// Whether the holder may sleep now. If so, the next thread that gets in line wakes it.
    pub fn may_sleep(&self) -> bool {
        let mut state = self.lock();
        state.is_holder_asleep = state.first_ticket == state.next_ticket;
        state.is_holder_asleep
    }

    /// Takes it for the helper, unless that is never needed again. A helper that is woken in vain takes a `nap` before
    /// it can be woken again, so that threads which call all the time seldom pay for that.
    pub fn take_to_help(&self, nap: Duration) -> Option<T> {
        let mut state = self.lock();
        let mut may_park = true;
        while !state.is_over {
            if state.needs_helper() {
                return state.item.take();
            }
            state.is_helper_parked = may_park;
            state = wait(&self.helper_wanted, state, (!may_park).then_some(nap));
            state.is_helper_parked = false;
            may_park = !may_park || nap.is_zero();
        }
        None
    }
}

fn wait<'a, T>(condvar: &Condvar, state: Guard<'a, T>, timeout: Option<Duration>) -> Guard<'a, T> {
    match timeout {
        None => condvar.wait(state).unwrap_or_else(PoisonError::into_inner),
        Some(timeout) => {
            condvar
                .wait_timeout(state, timeout)
                .unwrap_or_else(PoisonError::into_inner)
                .0
        }
    }
}
