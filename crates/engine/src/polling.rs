//! Counts a loop of tests or probes that find nothing as waiting, and answers the agent's queries from within it.
//!
//! A program may also compute between its polls. The processor time for each poll tells the two apart.

use std::time::{Duration, Instant};

use rmpi_control::system;

use crate::diagnose::Awaited;
use crate::engine::Engine;
use crate::error::Result;
use crate::request::Request;
use crate::tuning::{EMPTY_POLL, EMPTY_POLLS_PER_CLOCK, POLLING_CHECK, SLEEPY_POLL};
use crate::wait::Prospect;

/// The clocks at some moment.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    /// The process's processor time. It takes a system call, so it is left out while polls follow each other quickly.
    cpu_time: Option<Duration>,
    /// See [`Engine::waited`].
    waited: Duration,
}

impl Reading {
    /// Whether the program has done no more since `start` than wait, sleep, and poll so many times.
    fn was_idle(self, start: Self, polls: u32) -> bool {
        let (Some(before), Some(after)) = (start.cpu_time, self.cpu_time) else {
            return false;
        };
        let used = after.saturating_sub(before + (self.waited - start.waited));
        let has_slept = 4 * used < self.at - start.at;
        used < polls * if has_slept { SLEEPY_POLL } else { EMPTY_POLL }
    }
}

pub struct Polling {
    last_reading: Reading,
    /// The empty polls from that reading to the next, and how many of those are left.
    stride: u32,
    polls_left: u32,
    /// The last look at the bootstrap client, and the empty polls since.
    last_check: Reading,
    unchecked_polls: u32,
}

impl Polling {
    pub fn new() -> Self {
        let start = Reading {
            at: Instant::now(),
            cpu_time: None,
            waited: Duration::ZERO,
        };
        Self {
            last_reading: start,
            stride: 1,
            polls_left: 1,
            last_check: start,
            unchecked_polls: 0,
        }
    }
}

impl Engine {
    /// The program's test of a request: makes progress without blocking, and says whether it is done.
    pub fn test(&mut self, request: Request) -> Result<bool> {
        let is_done = self.poll_until(|engine| engine.is_done(request))?;
        if !is_done {
            self.tested_in_vain(request)?;
        }
        Ok(is_done)
    }

    /// Notes that the program's test has found `request` unfinished.
    #[inline]
    pub fn tested_in_vain(&mut self, request: Request) -> Result<()> {
        self.polled_in_vain(Awaited::Requests(&[request]))
    }

    #[inline]
    pub(crate) fn polled_in_vain(&mut self, awaited: Awaited) -> Result<()> {
        if let Some(trace) = self.core.p2p.trace() {
            trace.is_empty_poll = true;
        }
        self.polling.polls_left -= 1;
        if self.polling.polls_left > 0 {
            return Ok(());
        }
        self.sample_polling(awaited)
    }

    #[cold]
    fn sample_polling(&mut self, awaited: Awaited) -> Result<()> {
        let Polling {
            last_reading,
            stride,
            last_check,
            ..
        } = self.polling;
        let at = Instant::now();
        let elapsed = at - last_reading.at;
        let is_quick = elapsed < stride * EMPTY_POLL;
        let is_check_due = at - last_check.at >= POLLING_CHECK;
        let mut now = Reading {
            at,
            cpu_time: (!is_quick || is_check_due).then(system::cpu_time),
            waited: self.waited,
        };
        // A blocking call in between has counted its own time.
        if now.waited == last_reading.waited && (is_quick || now.was_idle(last_reading, stride)) {
            self.count_wait(elapsed);
            now.waited = self.waited;
        }
        let polling = &mut self.polling;
        polling.last_reading = now;
        polling.stride = if is_quick { EMPTY_POLLS_PER_CLOCK } else { 1 };
        polling.polls_left = polling.stride;
        polling.unchecked_polls += stride;
        if !is_check_due {
            return Ok(());
        }
        polling.last_check = now;
        let prospect = match now.was_idle(last_check, std::mem::take(&mut polling.unchecked_polls))
        {
            true => Prospect::Polling,
            false => Prospect::Computing,
        };
        self.bootstrap
            .check()
            .map_err(|error| self.stopped(error))?;
        self.answer_query(awaited, prospect).map(drop)
    }
}
