//! Tells whether a loop of tests or probes that find nothing is a way of waiting.
//!
//! A program may also compute between its polls. The processor time for each poll tells the two apart.

use std::time::{Duration, Instant};

use rmpi_control::system;

use crate::tuning::{
    EMPTY_POLL, EMPTY_POLLS_PER_CLOCK, EMPTY_POLLS_PER_FRAME, POLLING_CHECK, POLLS_PER_CHECK,
    SLEEPY_POLL,
};

/// Whether a rank that answers a query can go on without a message.
#[derive(Clone, Copy, PartialEq)]
pub enum Prospect {
    /// It cannot.
    Blocked,
    /// It sleeps, but has a deadline or other threads that may run.
    MayGoOn,
    Polling,
    /// It polls between other work.
    Computing,
}

/// The clocks at some moment.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    /// The process's processor time. It takes a system call, so it is left out while polls follow each other quickly.
    cpu_time: Option<Duration>,
    /// The rank's waiting time.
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
    /// Calls that do not block, whatever they find.
    calls: u32,
    /// Whether a probe has found nothing since the last answer to a query.
    has_probed: bool,
}

impl Default for Polling {
    fn default() -> Self {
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
            calls: 0,
            has_probed: false,
        }
    }
}

impl Polling {
    /// Counts a call that does not block, and says whether it should look at the bootstrap client.
    #[inline]
    pub fn is_check_due(&mut self) -> bool {
        self.calls = (self.calls + 1) % POLLS_PER_CHECK;
        self.calls == 0
    }

    /// Counts an empty poll, and says whether [`Self::sample`] is due.
    #[inline]
    pub fn count(&mut self, is_probe: bool) -> bool {
        self.has_probed |= is_probe;
        self.polls_left -= 1;
        self.polls_left == 0
    }

    /// Allows for the processor time of the frames that an empty poll has sent or taken.
    pub fn allow_for(&mut self, frames: u8) {
        self.unchecked_polls += u32::from(frames) * EMPTY_POLLS_PER_FRAME;
    }

    pub fn take_has_probed(&mut self) -> bool {
        std::mem::take(&mut self.has_probed)
    }

    /// Reads the clocks of a rank that has `waited` so long. Returns how much more counts as waiting and, if it is time to
    /// look for a query, what to answer.
    pub fn sample(&mut self, waited: Duration) -> (Duration, Option<Prospect>) {
        let (last, stride) = (self.last_reading, self.stride);
        let at = Instant::now();
        let elapsed = at - last.at;
        let is_quick = elapsed < stride * EMPTY_POLL;
        let is_check_due = at - self.last_check.at >= POLLING_CHECK;
        let mut now = Reading {
            at,
            cpu_time: (!is_quick || is_check_due).then(system::cpu_time),
            waited,
        };
        // A blocking call in between has counted its own time.
        if waited == last.waited && (is_quick || now.was_idle(last, stride)) {
            now.waited += elapsed;
        }
        self.last_reading = now;
        self.stride = if is_quick { EMPTY_POLLS_PER_CLOCK } else { 1 };
        self.polls_left = self.stride;
        self.unchecked_polls += stride;
        let prospect = is_check_due.then(|| {
            let last_check = std::mem::replace(&mut self.last_check, now);
            match now.was_idle(last_check, std::mem::take(&mut self.unchecked_polls)) {
                true => Prospect::Polling,
                false => Prospect::Computing,
            }
        });
        (now.waited - waited, prospect)
    }
}
