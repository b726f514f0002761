//! Waiting politely for the core: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use rmpi_control::diagnosis::{self, RankState};
use rmpi_control::message::{FromRank, Waiting};
use rmpi_transport::{Peeked, Transport};

use crate::core::Core;
use crate::diagnose::Awaited;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::matching::Pattern;
use crate::p2p::{Destination, ShortCut};
use crate::request::Request;
use crate::status::Status;
use crate::tuning::{
    FAST_PATH_POLLS, FAST_PATH_YIELDS, MAX_ROUNDS, NETWORK_POLLS_PER_CLOCK, OVERSUBSCRIBED_YIELD,
    POLLS_PER_CHECK, POLLS_PER_CLOCK, SPIN, YIELD,
};

/// Whether a rank that answers a query can go on without a message.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Prospect {
    /// It cannot.
    Blocked,
    /// It sleeps, but has a deadline or other threads.
    MayGoOn,
    Polling,
    /// It polls between other work.
    Computing,
}

impl Engine {
    /// Whether [`Self::wait`] would return at once.
    #[inline(always)]
    pub fn is_done(&self, request: Request) -> bool {
        self.core.is_done(request)
    }

    /// Waits for a request and ends it. Only a receive has a status that means anything.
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
        self.block_until(Awaited::Requests(&[request]), |engine| {
            engine.is_done(request)
        })
    }

    /// Waits until `request` is done or `time` has passed, and says whether it is done.
    pub fn wait_for(&mut self, request: Request, time: Duration) -> Result<bool> {
        if self.poll_until(|engine| engine.is_done(request))? {
            return Ok(true);
        }
        self.deadline = Instant::now().checked_add(time);
        let waited = self.block_until(Awaited::Requests(&[request]), |engine| {
            engine.is_done(request) || engine.time_left() == Some(Duration::ZERO)
        });
        self.deadline = None;
        waited?;
        let is_done = self.is_done(request);
        if !is_done {
            self.tested_in_vain(request)?;
        }
        Ok(is_done)
    }

    /// Waits until one of `requests` is done, and gives its index. There must be at least one.
    pub fn wait_any(&mut self, requests: &[Request]) -> Result<usize> {
        let mut found = None;
        let mut searched_at = None;
        self.block_until(Awaited::Requests(requests), |engine| {
            // A search after every packet would cost the number of requests for each.
            let completions = engine.core.completions();
            if searched_at.replace(completions) != Some(completions) {
                found = requests.iter().position(|&request| engine.is_done(request));
            }
            found.is_some()
        })?;
        Ok(found.unwrap_or_default())
    }

    /// Ends a receive that has no message yet, and says whether it was one.
    pub fn cancel(&mut self, request: Request) -> bool {
        self.core.cancel(request)
    }

    /// The same, but the receive only becomes done, so another thread may be waiting for it.
    pub fn withdraw(&mut self, request: Request) -> bool {
        self.core.withdraw(request)
    }

    /// The fast path of a blocking receive: takes a message with no request, if it is here already, or is small and the
    /// next to come from its sender, and comes soon. Otherwise it does nothing. The status has a world rank.
    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        pattern: Pattern,
        destination: &Destination,
    ) -> Option<Status> {
        if self.is_traced {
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

    #[inline]
    fn progress(&mut self) -> Result<bool> {
        self.core.progress().map_err(|error| self.give_up(error))
    }

    /// Makes progress, without blocking, until `is_ready` or until nothing moves.
    pub fn poll_until(&mut self, mut is_ready: impl FnMut(&mut Self) -> bool) -> Result<bool> {
        for _ in 0..MAX_ROUNDS {
            if is_ready(self) {
                return Ok(true);
            }
            self.core.p2p.unattended += 1;
            let has_moved = self.progress();
            self.core.p2p.unattended -= 1;
            if !has_moved? {
                break;
            }
        }
        // The program may be spinning on this call, and must still give way and hear that the job is over.
        if self.topology().is_oversubscribed {
            std::thread::yield_now();
        }
        self.unchecked_polls = (self.unchecked_polls + 1) % POLLS_PER_CHECK;
        if self.unchecked_polls == 0 {
            self.bootstrap
                .check()
                .map_err(|error| self.stopped(error))?;
        }
        Ok(is_ready(self))
    }

    /// Makes progress until `is_ready`.
    #[inline]
    pub(crate) fn block_until(
        &mut self,
        awaited: Awaited,
        mut is_ready: impl FnMut(&mut Self) -> bool,
    ) -> Result<()> {
        while !is_ready(self) {
            if !self.progress()? {
                self.idle(awaited)?;
            } else if self.threads.has_hub() {
                self.give_way(false)?;
            }
        }
        Ok(())
    }

    /// Returns when something has moved, another thread wants the engine, or the deadline has passed.
    fn idle(&mut self, awaited: Awaited) -> Result<()> {
        // The release is no news that another thread would pass on, so the one that waits for it must keep polling.
        let may_stand_back = !matches!(awaited, Awaited::Release);
        if self.threads.has_hub() && self.give_way(may_stand_back)? {
            return Ok(());
        }
        let has_own_core = !self.topology().is_oversubscribed;
        if has_own_core && self.spin()? {
            return Ok(());
        }
        let since = Instant::now();
        let patience = if has_own_core {
            YIELD
        } else {
            OVERSUBSCRIBED_YIELD
        };
        let mut has_moved = false;
        while !has_moved && !self.threads.is_wanted() && self.time_left() != Some(Duration::ZERO) {
            let waited = since.elapsed();
            has_moved = if waited >= patience || matches!(awaited, Awaited::Release) {
                self.sleep(awaited)?
            } else if waited < SPIN && has_own_core {
                self.spin()?
            } else {
                std::thread::yield_now();
                self.progress()?
            };
        }
        self.count_wait(since.elapsed());
        Ok(())
    }

    #[inline]
    pub(crate) fn count_wait(&mut self, time: Duration) {
        self.waited += time;
        if let Some(sites) = &mut self.sites {
            sites.add(time, self.call.name, || self.call.locate(self.locator));
        }
    }

    fn time_left(&self) -> Option<Duration> {
        Some(self.deadline?.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn spin(&mut self) -> Result<bool> {
        let has_network = self.core.router.has_network();
        for _ in 0..if has_network {
            NETWORK_POLLS_PER_CLOCK
        } else {
            POLLS_PER_CLOCK
        } {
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

    /// Sleeps once, unless a last look finds work.
    #[cold]
    pub(crate) fn sleep(&mut self, awaited: Awaited) -> Result<bool> {
        // If the job hangs here, its timeline should lead up to this point.
        self.flush_trace(1);
        self.bootstrap
            .check()
            .map_err(|error| self.stopped(error))?;
        let may_go_on =
            self.deadline.is_some() || self.core.is_on_helper || self.threads.is_shared();
        let is_stuck = !may_go_on || matches!(awaited, Awaited::Release);
        let prospect = if is_stuck {
            Prospect::Blocked
        } else {
            Prospect::MayGoOn
        };
        // The progress thread speaks for the rank only while futures wait.
        let is_silent = self.core.is_on_helper && matches!(awaited, Awaited::Requests([]));
        if !is_silent && self.answer_query(awaited, prospect)? {
            return Ok(false);
        }
        let armed = self.core.router.arm(self.core.p2p.backlogged());
        armed.map_err(|fault| self.give_up(self.core.error(fault)))?;
        let has_moved = self.progress()? || self.bootstrap.is_released();
        if !has_moved && is_stuck && self.bootstrap.is_alone() {
            return Err(self.deadlock_alone(awaited));
        }
        let slept = if has_moved || !self.threads.may_sleep() {
            Ok(())
        } else {
            let timeouts = [self.core.router.timeout(), self.time_left()];
            self.bootstrap.sleep(timeouts.into_iter().flatten().min())
        };
        self.core.router.disarm();
        slept.map_err(|error| self.stopped(error))?;
        Ok(has_moved || self.progress()?)
    }

    /// Says what this rank waits for if its agent has asked, and whether it has.
    pub(crate) fn answer_query(&mut self, awaited: Awaited, prospect: Prospect) -> Result<bool> {
        let Some(query) = self.bootstrap.take_query() else {
            return Ok(false);
        };
        let mut waiting = Box::new(self.describe(awaited));
        // A verdict needs two equal waves. A rank that may go on without a message never gives the same tally twice.
        if prospect != Prospect::Blocked {
            waiting.tally.pending += 1 + query.number;
            waiting.needs.extend(self.core.other_needs(awaited));
        }
        if query.traffic {
            waiting.traffic = self.core.router.traffic(self.core.p2p.backlogged());
            self.flush_trace(1);
        }
        waiting.detail += match prospect {
            Prospect::Blocked | Prospect::MayGoOn => "",
            Prospect::Polling => " (polling)",
            Prospect::Computing => " (polling between other work)",
        };
        let answer = match prospect {
            Prospect::Computing => FromRank::Computing(query.number, waiting),
            _ => FromRank::Waiting(query.number, waiting),
        };
        self.bootstrap
            .tell(&answer)
            .map_err(|error| self.stopped(error))?;
        Ok(true)
    }

    fn describe(&self, awaited: Awaited) -> Waiting {
        let mut waiting = self.core.describe(self.call.name, awaited);
        waiting.site = self.call.locate(self.locator);
        let hint = |error| format!("{}{error}", diagnosis::NOT_STARTED);
        waiting.hints.extend(self.unreported.as_ref().map(hint));
        waiting
    }

    fn deadlock_alone(&mut self, awaited: Awaited) -> Error {
        let waiting = self.describe(awaited);
        let report = diagnosis::deadlock(&[RankState {
            host: "",
            state: Ok(&waiting),
        }]);
        let message = format!("{report}\n  This is the only rank. Start more with `rmpirun -n`.");
        self.give_up(Error::of_standstill(message))
    }
}
