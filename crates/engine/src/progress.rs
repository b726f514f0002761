//! Moving messages along, and waiting politely when nothing moves: spin, then yield, then sleep.

use std::time::Instant;

use rmpi_control::diagnosis::{self, RankState};
use rmpi_control::message::FromRank;

use crate::tuning::{
    CROWDED_YIELD, DIRECT_YIELDS, NETWORK_POLLS_PER_CLOCK, POLLS_PER_CHECK, POLLS_PER_CLOCK, SPIN,
    YIELD,
};
use crate::waiting::Awaited;
use crate::{Engine, Error, ErrorKind, Result};

/// Rounds that a call which must not block spends on a busy fabric.
const MAX_ROUNDS: usize = 1024;

impl Engine {
    /// One round of everything. Says whether anything moved.
    #[inline]
    fn progress(&mut self) -> Result<bool> {
        let mut has_moved = self.poll()? | self.settle()?;
        if !self.running.is_empty() {
            has_moved |= self.advance_schedules()?;
        }
        Ok(has_moved)
    }

    #[inline(never)]
    fn poll(&mut self) -> Result<bool> {
        let polled = self.fabric.poll(
            #[inline(always)]
            |event, may_leave| self.messages.on_event(event, may_leave),
        );
        polled.map_err(|fault| self.fault(fault))
    }

    /// Acts on what the messages have noted down: a reason to end the job, or frames to send.
    #[inline(always)]
    pub(crate) fn settle(&mut self) -> Result<bool> {
        if self.messages.fatal.is_none() && self.messages.backlogged.is_empty() {
            Ok(false)
        } else {
            self.settle_slowly()
        }
    }

    #[inline(never)]
    fn settle_slowly(&mut self) -> Result<bool> {
        if let Some((kind, mut words)) = self.messages.fatal.take() {
            if let (ErrorKind::CollectiveMismatch, Some(place)) = (kind, self.call.place()) {
                words += &format!(
                    "\n  Rank {} noticed this in {}, at {place}.",
                    self.place().0,
                    self.call.name
                );
            }
            return Err(self.give_up(kind, words, false));
        }
        self.messages
            .flush(&mut self.fabric)
            .map_err(|fault| self.fault(fault))
    }

    /// A rank that only sends would never see a throttle.
    #[cold]
    pub(crate) fn listen_for_throttle(&mut self, peer: usize) -> Result<()> {
        self.messages.peers[peer].unheard_bytes = 0;
        // Schedules are left alone, since this may be a step of one.
        for _ in 0..MAX_ROUNDS {
            if !self.poll()? {
                break;
            }
        }
        self.settle().map(drop)
    }

    /// Makes progress, without blocking, until `is_ready` or until nothing moves.
    pub fn poll_until(&mut self, mut is_ready: impl FnMut(&mut Self) -> bool) -> Result<bool> {
        for _ in 0..MAX_ROUNDS {
            if is_ready(self) {
                return Ok(true);
            }
            if !self.progress()? {
                break;
            }
        }
        // The program may be spinning on this call, and must still give way and hear that the job is over.
        if self.fabric.is_crowded() {
            std::thread::yield_now();
        }
        self.unchecked_polls = (self.unchecked_polls + 1) % POLLS_PER_CHECK;
        if self.unchecked_polls == 0 {
            self.link.check().map_err(|error| self.stopped(error))?;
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
            }
        }
        Ok(())
    }

    /// Returns when something has moved.
    fn idle(&mut self, awaited: Awaited) -> Result<()> {
        let is_crowded = self.fabric.is_crowded();
        if !is_crowded && self.spin()? {
            return Ok(());
        }
        let (since, patience) = (
            Instant::now(),
            if is_crowded { CROWDED_YIELD } else { YIELD },
        );
        let mut has_moved = false;
        while !has_moved {
            has_moved = match since.elapsed() {
                waited if waited >= patience || matches!(awaited, Awaited::Release) => {
                    self.sleep(awaited)?
                }
                waited if waited < SPIN && !is_crowded => self.spin()?,
                _ => {
                    std::thread::yield_now();
                    self.progress()?
                }
            };
        }
        self.waited_ns += since.elapsed().as_nanos() as u64;
        Ok(())
    }

    /// Lets other ranks have the core a few times, until `peer` has sent something.
    pub(crate) fn give_way_to(&mut self, peer: usize) {
        let since = Instant::now();
        (0..DIRECT_YIELDS)
            .take_while(|_| self.fabric.is_silent(peer))
            .for_each(|_| std::thread::yield_now());
        self.waited_ns += since.elapsed().as_nanos() as u64;
    }

    fn spin(&mut self) -> Result<bool> {
        let has_network = self.fabric.has_network();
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
    fn sleep(&mut self, awaited: Awaited) -> Result<bool> {
        // Whoever waits for this rank to take a frame must not wait for good.
        self.messages.awaited_call = None;
        // If the job hangs here, its timeline should lead up to this point.
        self.flush_trace(1);
        self.link.check().map_err(|error| self.stopped(error))?;
        if let Some(query) = self.link.take_query() {
            let answer =
                FromRank::Waiting(query.number, self.describe(awaited, query.traffic).into());
            return self
                .link
                .tell(&answer)
                .map(|()| false)
                .map_err(|error| self.stopped(error));
        }
        self.fabric
            .arm(&self.messages.backlogged)
            .map_err(|fault| self.fault(fault))?;
        let has_moved = self.progress()? || self.link.is_released();
        if !has_moved && self.link.is_alone() {
            return Err(self.deadlock_alone(awaited));
        }
        let slept = if has_moved {
            Ok(())
        } else {
            self.link.sleep(self.fabric.timeout())
        };
        self.fabric.disarm();
        slept.map_err(|error| self.stopped(error))?;
        Ok(has_moved || self.progress()?)
    }

    fn deadlock_alone(&mut self, awaited: Awaited) -> Error {
        let waiting = self.describe(awaited, false);
        let report = diagnosis::deadlock(&[RankState {
            host: "",
            state: Ok(&waiting),
        }]);
        self.give_up(
            ErrorKind::Deadlock,
            format!("{report}\n  This is the only rank. Start more with `rmpirun -n`."),
            false,
        )
    }
}
