//! The one way to wait. A blocked call spins for a moment. Then, if no other thread polls, it becomes the poller: it yields
//! between polls, and in the end sleeps. If another does, it parks.

use std::time::{Duration, Instant};

use rmpi_transport::{Peeked, Transport};

use crate::awaited::Wait;
use crate::core::{Core, Duty};
use crate::engine::Engine;
use crate::error::Result;
use crate::matching::Pattern;
use crate::p2p::{Destination, ShortCut};
use crate::request::Request;
use crate::state::{State, time_left};
use crate::status::Status;
use crate::threads::{Guard, sleep};
use crate::tuning::{
    FAST_PATH_POLLS, FAST_PATH_YIELDS, LONE_CENSUS, LONGEST_NAP, MAX_ROUNDS,
    NETWORK_POLLS_PER_CLOCK, OVERSUBSCRIBED_YIELD, POLLS_PER_CLOCK, SHORTEST_NAP, SPIN, YIELD,
};

/// Requests.
impl Engine<'_> {
    /// Whether [`Self::wait`] would return at once.
    #[inline(always)]
    pub fn is_done(&self, request: Request) -> bool {
        self.core.is_done(request)
    }

    /// Waits for a request and ends it. Only a receive has a status that means anything, unless it is
    /// [cancelled](Status::is_cancelled).
    #[inline(always)]
    pub fn wait(&mut self, request: Request) -> Result<Status> {
        if !self.is_done(request) {
            self.block_on(request)?;
        }
        self.core.collect(request)
    }

    /// [`Self::wait`], for a caller whose own fast path should stay short.
    #[inline(never)]
    pub(crate) fn wait_out_of_line(&mut self, request: Request) -> Result<Status> {
        self.wait(request)
    }

    #[inline(never)]
    fn block_on(&mut self, request: Request) -> Result<()> {
        self.block_inline(Wait::any_of(&[request]), None)
    }

    /// Waits until one of `requests` is done, and gives its index. There must be at least one.
    pub fn wait_any(&mut self, requests: &[Request]) -> Result<usize> {
        self.block(Wait::any_of(requests), None)?;
        let found = requests.iter().position(|&request| self.is_done(request));
        Ok(found.unwrap_or_default())
    }

    /// The same for at most `time`.
    pub fn wait_any_for(&mut self, requests: &[Request], time: Duration) -> Result<Option<usize>> {
        let first_done = |engine: &Self| requests.iter().position(|&it| engine.is_done(it));
        if !self.poll_until(|engine| requests.iter().any(|&it| engine.is_done(it)))? {
            self.block(Wait::any_of(requests), Instant::now().checked_add(time))?;
        }
        if let (None, Some(&request)) = (first_done(self), requests.first()) {
            self.tested_in_vain(request)?;
        }
        Ok(first_done(self))
    }

    /// Asks for a send or a receive back. Unless it has matched, it becomes done, and ends as cancelled. A receive does so
    /// at once, and a send when its receiver has answered.
    pub fn cancel(&mut self, request: Request) -> Result<()> {
        self.core
            .cancel(request)
            .map_err(|error| self.give_up(error))
    }

    /// Makes a receive leave its message, if it has one, for the next receive. It must still be waited for, and then fails
    /// only if the message did not suit it. Any other request is left alone.
    pub(crate) fn give_back(&mut self, request: Request) {
        self.core.give_back(request);
    }

    /// The same for several. The oldest message goes first, since a posted receive may take it.
    pub fn give_back_all(&mut self, requests: impl Iterator<Item = Request>) {
        let aged = |request| match request {
            Request::Receive(id) => Some((self.core.p2p.age_of_match(id), request)),
            _ => None,
        };
        let mut receives: Vec<_> = requests.filter_map(aged).collect();
        receives.sort_by_key(|&(age, _)| std::cmp::Reverse(age));
        receives.into_iter().for_each(|(_, it)| self.give_back(it));
    }
}

/// The fast path of a blocking receive.
impl Engine<'_> {
    /// Takes a message with no request, if it is here already, or is small and the next to come from its sender, and comes
    /// soon. Otherwise it does nothing. The status has a world rank.
    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        pattern: Pattern,
        destination: &Destination,
    ) -> Option<Status> {
        if self.core.p2p.is_traced() {
            return None;
        }
        let peer = match self.core.p2p.short_cut(pattern) {
            ShortCut::Peek => pattern.source? as usize,
            ShortCut::Unexpected(id) => return self.core.p2p.take_unexpected(id, *destination),
            ShortCut::None => return None,
        };
        let is_oversubscribed = self.topology().is_oversubscribed;
        if is_oversubscribed {
            self.yield_to(peer);
        }
        let retries = if is_oversubscribed {
            0
        } else {
            FAST_PATH_POLLS
        };
        let mut status = Status {
            source: peer,
            ..Status::default()
        };
        let Core { p2p, router, .. } = &mut self.core;
        let peeked =
            p2p.receive_at_once(router, peer, retries, pattern.tag, destination, &mut status);
        (peeked == Peeked::Taken).then_some(status)
    }

    /// Lets other ranks have the core a few times, until `peer` has sent something.
    #[inline(never)]
    fn yield_to(&mut self, peer: usize) {
        for _ in 0..FAST_PATH_YIELDS {
            if self.core.router.peek(peer, 0, |_, _| false) != Peeked::Empty {
                return;
            }
            let since = Instant::now();
            std::thread::yield_now();
            self.count_wait(since.elapsed());
        }
    }
}

/// The fast path of a wait for a store to shared memory.
impl Engine<'_> {
    /// Watches for `has_come` for a moment, if nothing else needs polls, and says whether it has.
    #[inline]
    pub(crate) fn watch_briefly(&mut self, has_come: impl Fn(&Core) -> bool) -> bool {
        if has_come(&self.core) {
            return true;
        }
        if self.core.has_work() || self.shared.is_unusual() {
            return false;
        }
        if !self.topology().is_oversubscribed {
            return (0..FAST_PATH_POLLS).any(|_| {
                std::hint::spin_loop();
                has_come(&self.core)
            });
        }
        let since = Instant::now();
        let has_come = (0..FAST_PATH_YIELDS).any(|_| {
            std::thread::yield_now();
            has_come(&self.core)
        });
        self.count_wait(since.elapsed());
        has_come
    }
}

/// Polling.
impl Engine<'_> {
    #[inline(always)]
    fn progress(&mut self) -> Result<bool> {
        self.shared.count_poll();
        let has_moved = self.core.progress(Duty::All);
        has_moved.map_err(|error| self.give_up(error))
    }

    /// One round by a thread that will not stay until the operations have ended.
    pub(crate) fn progress_unattended(&mut self, duty: Duty) -> Result<bool> {
        self.core.p2p.unattended += 1;
        let has_moved = self.core.progress(duty);
        self.core.p2p.unattended -= 1;
        has_moved.map_err(|error| self.give_up(error))
    }

    /// Makes progress, without blocking, until `is_ready` or until nothing moves.
    pub fn poll_until(&mut self, mut is_ready: impl FnMut(&mut Self) -> bool) -> Result<bool> {
        let mut rounds = 0;
        while rounds < MAX_ROUNDS {
            if is_ready(self) {
                return Ok(true);
            }
            self.shared.count_poll();
            self.core.call_note.pause();
            if self.progress_unattended(Duty::All)? {
                rounds += 1;
            } else if self.core.router.is_copy_ending() {
                // Its sender would otherwise wait for the program's next call.
                std::thread::yield_now();
            } else {
                break;
            }
        }
        // The program may be spinning on this call, and must still give way and hear that the job is over.
        if self.topology().is_oversubscribed {
            std::thread::yield_now();
        }
        self.share_news()?;
        if self.diagnosis.polling.is_check_due() {
            self.hear_agent()?;
        }
        Ok(is_ready(self))
    }

    fn spin(&mut self) -> Result<bool> {
        let has_network = self.core.router.has_network();
        let polls = match has_network {
            true => NETWORK_POLLS_PER_CLOCK,
            false => POLLS_PER_CLOCK,
        };
        for _ in 0..polls {
            // A poll of the network is pause enough.
            if !has_network {
                std::hint::spin_loop();
            }
            if self.progress()? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Blocking.
impl<'a> Engine<'a> {
    /// Makes progress until `awaited` has come, or the `deadline` has passed.
    pub(crate) fn block(&mut self, awaited: Wait, deadline: Option<Instant>) -> Result<()> {
        self.block_inline(awaited, deadline)
    }

    #[inline(always)]
    fn block_inline(&mut self, awaited: Wait, deadline: Option<Instant>) -> Result<()> {
        let mut is_waiter = false;
        let mut searched_at = None;
        loop {
            // A search after every packet would cost the number of requests for each.
            let has_news = awaited.requests.len() <= 1
                || searched_at.replace(self.core.news()) != Some(self.core.news());
            if has_news && self.has_come(awaited) || time_left(deadline) == Some(Duration::ZERO) {
                break;
            }
            if !self.progress()? {
                self.idle(awaited, deadline, &mut is_waiter)?;
            }
            self.share_news()?;
        }
        if is_waiter {
            self.waiters.leave();
        }
        self.core.call_note.resume();
        Ok(())
    }

    /// Returns when anything may have changed. It notes whether the thread `is_waiter`: one of the rank's
    /// [`Waiters`](crate::threads::Waiters).
    fn idle(
        &mut self,
        awaited: Wait,
        deadline: Option<Instant>,
        is_waiter: &mut bool,
    ) -> Result<()> {
        if self.shared.is_unusual() && self.has_news_to_share() {
            return Ok(());
        }
        self.core.call_note.pause();
        let has_own_core = !self.topology().is_oversubscribed;
        if has_own_core && self.spin()? {
            return Ok(());
        }
        let (spin, patience) = match has_own_core {
            _ if self.diagnosis.is_closing => (Duration::ZERO, Duration::ZERO),
            true => (SPIN, YIELD),
            false => (Duration::ZERO, OVERSUBSCRIBED_YIELD),
        };
        let since = Instant::now();
        let mut is_over = false;
        while !is_over && time_left(deadline) != Some(Duration::ZERO) {
            let waited = since.elapsed();
            if waited < spin && !self.state.is_wanted() {
                is_over = self.spin()?;
                continue;
            }
            *is_waiter = true;
            if !self.waiters.try_to_poll() {
                return self.park(awaited, deadline);
            }
            is_over = if self.state.is_wanted() {
                self.make_way(awaited, deadline, Guard::step_aside)?
            } else if waited < patience {
                std::thread::yield_now();
                self.progress()?
            } else {
                self.sleep(awaited, deadline)?
            };
        }
        self.count_wait(since.elapsed());
        Ok(())
    }

    /// The poller lets other threads in through `let_go`, and says whether anything has happened meanwhile. If one of them
    /// polls, this thread leaves that to it for as long as it does.
    fn make_way(
        &mut self,
        awaited: Wait,
        deadline: Option<Instant>,
        let_go: impl FnOnce(&mut Guard<'a, State>),
    ) -> Result<bool> {
        let (polls, news) = (self.shared.polls(), self.core.news());
        self.without_lock(let_go)?;
        self.interrupt_own_sleep();
        if self.shared.polls() == polls || self.has_come(awaited) {
            return Ok(self.core.news() != news || self.progress()?);
        }
        let parker = self.waiters.park(awaited.to_owned());
        let (shared, mut nap) = (self.shared, SHORTEST_NAP);
        let nap = || shared.nap(&parker, &mut nap, LONGEST_NAP, deadline);
        self.without_lock(|state| state.unlocked(nap))?;
        self.waiters.unpark(&parker);
        self.interrupt_sleep();
        // It must not poll before it knows whether another thread has become the poller.
        if !self.has_come(awaited) && !self.waiters.try_to_poll() {
            self.park(awaited, deadline)?;
        }
        Ok(true)
    }

    fn park(&mut self, awaited: Wait, deadline: Option<Instant>) -> Result<()> {
        let parker = self.waiters.park(awaited.to_owned());
        self.without_lock(|state| state.unlocked(|| parker.park(time_left(deadline))))?;
        self.waiters.unpark(&parker);
        self.interrupt_sleep();
        Ok(())
    }

    /// Sleeps once, unless a last look finds work. Says whether anything has happened.
    #[cold]
    fn sleep(&mut self, awaited: Wait, deadline: Option<Instant>) -> Result<bool> {
        // If the job hangs here, its timeline should lead up to this point.
        self.flush_trace(1);
        self.hear_agent()?;
        let state = &mut *self.state;
        let armed = state.core.router.arm(&state.core.backlogged());
        armed.map_err(|fault| self.give_up(self.core.error(fault)))?;
        if self.progress()? || self.bootstrap.is_released() {
            self.core.router.disarm();
            return Ok(true);
        }
        // Its next turn makes it park. If this sleep ended often, it would nap on, and stand in the way of a proof.
        if let Some(thread) = self.progress_thread.as_ref().filter(|it| !it.is_parked) {
            thread.parker.wake();
        }
        self.answer_query_asleep(awaited, deadline)?;
        let mut descriptors = self.core.router.descriptors();
        descriptors.push(self.bootstrap.descriptor());
        let census = (self.is_alone() && self.shared.is_shared()).then_some(LONE_CENSUS);
        let times = [self.core.router.timeout(), time_left(deadline), census];
        let time = times.into_iter().flatten().min();
        let bell = self.bell.clone();
        self.sleeper = bell.clone();
        let mut slept = Ok(false);
        let has_moved = self.make_way(awaited, deadline, |state| {
            slept = state.unlocked(|| sleep(&descriptors, bell.as_deref(), time));
        })?;
        slept.map_err(|error| self.stopped(error))?;
        Ok(has_moved)
    }

    /// Undoes the arming for the poller's sleep, if there was one and no other thread has.
    fn interrupt_own_sleep(&mut self) {
        self.sleeper = None;
        self.core.router.disarm();
    }

    /// Whether other threads or the program's code must hear something before this thread may go idle.
    #[cold]
    fn has_news_to_share(&mut self) -> bool {
        self.settle();
        self.watchers.has_due() || self.shared.has_dropped()
    }
}
