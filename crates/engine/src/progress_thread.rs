//! The progress thread. It does what must happen while the program computes: it resends datagrams, answers rendezvous,
//! serves windows, moves sends that the program has let go of, and wakes futures.
//!
//! It runs the same [`Core::progress`](crate::core::Core::progress) as any call, but only when no call has polled for a
//! while. After a turn that has done some good it looks in again soon. Otherwise it sleeps on the transports' descriptors
//! and timers, until there is news or a call.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use rmpi_control::settings::Progress;
use rmpi_control::system;
use rmpi_transport::Transport;

use crate::awaited::Wait;
use crate::core::Duty;
use crate::engine::{Call, Engine};
use crate::error::{Error, ErrorKind, Result};
use crate::float_mode::FloatMode;
use crate::request::Request;
use crate::state::{ProgressThread, Shared};
use crate::threads::{Bell, Parker, sleep};
use crate::tuning::{LONE_CENSUS, LONGEST_BACKGROUND_NAP, LONGEST_NAP, MAX_ROUNDS, SHORTEST_NAP};
use crate::watchers::Watch;

/// What starts the thread.
impl Engine<'_> {
    /// Has `waker` woken when `request`, which is not done, is. The progress thread sees to that if no other does.
    pub fn watch(&mut self, request: Request, waker: &Waker) -> Result<Watch> {
        self.keep_moving()?;
        let state = &mut *self.state;
        // It may be in a long nap, and the task has nothing else to wait for.
        if let Some(thread) = state.progress_thread.as_ref().filter(|it| !it.is_parked)
            && !state.watchers.has_futures()
        {
            thread.parker.wake();
        }
        self.shared.set_unusual(true);
        Ok(state
            .watchers
            .watch(&mut state.core, request, waker.clone()))
    }

    /// Must come before a watched request is ended.
    pub fn unwatch(&mut self, watch: &mut Option<Watch>) {
        if let Some(watch) = watch.take() {
            self.watchers.unwatch(watch);
        }
    }

    /// Lets go of `request`, and keeps `memory` for as long as that needs it. A receive leaves its message for the next
    /// receive. Anything else goes on, and if it fails, so does the rank's finalization.
    pub fn detach(&mut self, request: Request, memory: Box<dyn Send>) {
        self.shared.set_unusual(true);
        if self.ended.is_some() {
            return self.watchers.drop_later(memory);
        }
        self.give_back(request);
        if !matches!(request, Request::Collective(_))
            && !self.is_done(request)
            && let Err(error) = self.keep_moving()
        {
            self.watchers.note_error(error);
        }
        let state = &mut *self.state;
        state.watchers.adopt(&mut state.core, request, memory);
    }

    /// Keeps the error of an operation that the program has no request for, until the rank's finalization fails with it.
    pub fn note_unheard(&mut self, error: Error) {
        self.watchers.note_error(error);
    }

    /// Makes the sends and receives that are under way go on without any further call.
    pub fn keep_moving(&mut self) -> Result<()> {
        self.start_progress_thread(Progress::Calls)
    }

    /// Starts the thread, unless it is running. With [`Progress::Thread`] it takes up collectives too.
    pub(crate) fn start_progress_thread(&mut self, progress: Progress) -> Result<()> {
        if self.progress_thread.is_some() {
            return Ok(());
        }
        let parker = Arc::<Parker>::default();
        let shared = self.shared.this.upgrade().expect("a call has a handle");
        let started = Bell::new().and_then(|bell| {
            let mut turns = Turns {
                parker: parker.clone(),
                bell: bell.into(),
                takes_collectives: progress == Progress::Thread,
                nap: SHORTEST_NAP,
                longest_nap: LONGEST_NAP,
            };
            let builder = thread::Builder::new().name("rmpi-progress".into());
            system::without_signals(|| builder.spawn(move || turns.run(&shared)))?
        });
        let handle = started.map_err(|error| {
            let reason = system::explain(&error);
            let message = format!("cannot start the progress thread: {reason}");
            Error::new(ErrorKind::Startup, message)
        })?;
        self.progress_thread = Some(ProgressThread {
            handle,
            parker,
            is_parked: false,
        });
        Ok(())
    }
}

/// What the thread keeps from one turn to the next.
struct Turns {
    parker: Arc<Parker>,
    bell: Arc<Bell>,
    takes_collectives: bool,
    nap: Duration,
    longest_nap: Duration,
}

/// What the thread does after a turn, without the lock.
enum Rest {
    Nap,
    /// Until no call is blocked any more.
    Park,
    /// On these descriptors, for at most this long.
    Sleep(Vec<std::os::fd::RawFd>, Option<Duration>),
}

impl Turns {
    fn run(&mut self, shared: &Shared) {
        FloatMode::turn_traps_off();
        let mut rest = Rest::Nap;
        loop {
            let must_nap = match rest {
                Rest::Nap => true,
                Rest::Park => self.parker.park(None),
                // A call rings the bell. If the sleep fails, naps will do.
                Rest::Sleep(descriptors, time) => {
                    sleep(&descriptors, Some(&self.bell), time).unwrap_or(true)
                }
            };
            if must_nap {
                shared.nap(&self.parker, &mut self.nap, self.longest_nap, None);
            }
            let Ok(mut engine) = Engine::lock(shared, Call::named("await")) else {
                return;
            };
            let turn = panic::catch_unwind(AssertUnwindSafe(|| self.take_turn(&mut engine)));
            let turn = turn.unwrap_or_else(|_| {
                let error = Error::new(ErrorKind::Aborted, "rmpi's progress thread has panicked");
                Err(engine.give_up(error))
            });
            shared.set_unusual(true);
            engine.unlock();
            // An error has ended the job, and the program's next call returns it.
            let Ok(next) = turn else { return };
            rest = next;
        }
    }

    fn take_turn(&mut self, engine: &mut Engine) -> Result<Rest> {
        engine.check_alive()?;
        if engine.waiters.is_attended() {
            if let Some(thread) = &mut engine.progress_thread {
                thread.is_parked = true;
            }
            return Ok(Rest::Park);
        }
        // A call that wakes the thread takes its place.
        let was_woken_by_transport = engine.sleeper.take().is_some();
        if was_woken_by_transport {
            engine.core.router.disarm();
        }
        let future = engine.watchers.awaited();
        let (duty, longest_nap) = match self.takes_collectives || future.is_some() {
            true => (Duty::AllButC, LONGEST_NAP),
            false if engine.core.windows.are_served() => (Duty::Messages, LONGEST_NAP),
            false => (Duty::Messages, LONGEST_BACKGROUND_NAP),
        };
        self.longest_nap = longest_nap;
        let served = engine.core.windows.served_records;
        let has_moved = self.make_progress(engine, duty)?;
        // An origin mostly waits for the answer, and its next access should wake the thread at once.
        if engine.core.windows.served_records != served && !engine.state.is_wanted() {
            return self.prepare_to_sleep(engine, duty, future);
        }
        // A descriptor that fires for nothing must not keep the thread busy.
        let is_expecting = future.is_none() && (self.nap < longest_nap || was_woken_by_transport);
        if has_moved || is_expecting || engine.state.is_wanted() {
            return Ok(Rest::Nap);
        }
        self.prepare_to_sleep(engine, duty, future)
    }

    /// Says whether anything moved.
    fn make_progress(&mut self, engine: &mut Engine, duty: Duty) -> Result<bool> {
        let sent = engine.core.router.tally().sent;
        let mut rounds = 0;
        while engine.progress_unattended(duty)? {
            rounds += 1;
            if rounds == MAX_ROUNDS || engine.state.is_wanted() {
                break;
            }
        }
        // Early messages alone are no reason to take the core from the program again soon.
        if rounds > 0 && duty == Duty::AllButC || engine.core.router.tally().sent != sent {
            self.nap = SHORTEST_NAP;
        }
        Ok(rounds > 0)
    }

    fn prepare_to_sleep(
        &mut self,
        engine: &mut Engine,
        duty: Duty,
        future: Option<Request>,
    ) -> Result<Rest> {
        let state = &mut *engine.state;
        let has_work = state.core.has_work();
        let backlogged = state.core.backlogged();
        let router = &mut state.core.router;
        // A rank of this node pays a system call to wake the thread, which needs a good reason.
        let (armed, mut descriptors) = match has_work {
            true => (router.arm(&backlogged), router.descriptors()),
            false => (router.arm_network(&[]), router.network_descriptors()),
        };
        armed.map_err(|fault| engine.give_up(engine.core.error(fault)))?;
        // The thread speaks for the rank only while futures wait.
        let future = future.filter(|_| engine.shared.is_shared());
        if future.is_some() {
            engine.hear_agent()?;
        }
        if self.make_progress(engine, duty)? {
            engine.core.router.disarm();
            return Ok(Rest::Nap);
        }
        let mut census = None;
        if let Some(request) = future {
            census = engine.is_alone().then_some(LONE_CENSUS);
            engine.answer_query_asleep(Wait::any_of(&[request]), None)?;
            descriptors.push(engine.bootstrap.descriptor());
        }
        engine.sleeper = Some(self.bell.clone());
        let times = [engine.core.router.timeout(), census];
        Ok(Rest::Sleep(descriptors, times.into_iter().flatten().min()))
    }
}
