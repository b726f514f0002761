//! A rank's side of termination detection: it answers its agent's queries, whether it is blocked or polls.

use std::time::{Duration, Instant};

use rmpi_control::diagnosis::{self, RankState};
use rmpi_control::message::{ANY_RANK, FromRank, Waiting};

use crate::awaited::{Event, Wait};
use crate::diagnose::Prospect;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::request::Request;

impl Engine<'_> {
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
        self.polled_in_vain(Wait::any_of(&[request]))
    }

    #[inline]
    pub(crate) fn polled_in_vain(&mut self, awaited: Wait) -> Result<()> {
        self.traced.is_empty_poll = true;
        if self.diagnosis.polling.count(awaited.event.is_some()) {
            self.sample_polling(awaited)?;
        }
        Ok(())
    }

    #[cold]
    fn sample_polling(&mut self, awaited: Wait) -> Result<()> {
        let waited = self.profile.waited();
        let (idle_time, prospect) = self.diagnosis.polling.sample(waited);
        if !idle_time.is_zero() {
            self.count_wait(idle_time);
        }
        let Some(prospect) = prospect else {
            return Ok(());
        };
        self.hear_agent()?;
        self.answer_query(awaited, prospect)
    }

    #[inline]
    pub(crate) fn count_wait(&mut self, time: Duration) {
        if self.profile.count_wait(time) {
            let (call, site) = (self.call.name, self.site());
            self.profile.attribute(call, site);
        }
    }

    /// Takes what has come from the agent: a query, the release, or the end of the job.
    pub(crate) fn hear_agent(&mut self) -> Result<()> {
        self.bootstrap.check().map_err(|error| self.stopped(error))
    }

    /// For a thread that has found nothing to do, and is about to sleep.
    pub(crate) fn answer_query_asleep(
        &mut self,
        mut awaited: Wait,
        deadline: Option<Instant>,
    ) -> Result<()> {
        if !self.bootstrap.has_query() && !self.is_alone() {
            return Ok(());
        }
        // A thread that is still blocked while another finalizes has no say.
        if self.diagnosis.is_closing {
            awaited = Wait::event(Event::Release);
        }
        let prospect = match awaited.is_release() || deadline.is_none() && self.are_others_still() {
            true => Prospect::Blocked,
            false => Prospect::MayGoOn,
        };
        if prospect == Prospect::Blocked && self.is_alone() {
            return Err(self.deadlock_alone(awaited));
        }
        self.answer_query(awaited, prospect)
    }

    /// Whether no other thread of the program can make a call.
    fn are_others_still(&mut self) -> bool {
        // The ranks that are threads of one process cannot tell theirs apart.
        !self.shared.is_shared() || !self.bootstrap.is_thread() && self.diagnosis.census.is_still()
    }

    /// Says what this rank waits for, if its agent has asked.
    fn answer_query(&mut self, awaited: Wait, prospect: Prospect) -> Result<()> {
        let Some(query) = self.bootstrap.take_query() else {
            return Ok(());
        };
        let mut waiting = Box::new(self.describe(awaited));
        // A verdict needs two equal waves. A rank that may go on without a message never gives the same tally twice.
        if prospect != Prospect::Blocked {
            waiting.tally.pending += 1 + query.number;
            waiting.needs.extend(self.core.peers_of_requests());
            // A probe leaves no request behind.
            let is_probed = self.diagnosis.polling.take_has_probed()
                || self.waiters.parked().any(|other| other.event.is_some())
                || awaited.event.is_some();
            waiting.needs.extend(is_probed.then_some(ANY_RANK));
        }
        if query.traffic {
            waiting.traffic = self.core.router.traffic(&self.core.backlogged());
            self.flush_trace(1);
        }
        waiting.detail += match prospect {
            Prospect::Blocked | Prospect::MayGoOn => "",
            Prospect::Polling => " (polling)",
            Prospect::Computing => " (polling between other work)",
        };
        waiting.is_computing = prospect == Prospect::Computing;
        let told = self
            .bootstrap
            .tell(&FromRank::Waiting(query.number, waiting));
        told.map_err(|error| self.stopped(error))
    }

    fn describe(&self, awaited: Wait) -> Waiting {
        let mut waiting = self.core.describe(self.call.name, awaited);
        waiting.site = self.site();
        waiting.not_started = self.diagnosis.not_started.clone();
        let (rank, _) = self.place();
        waiting.hints.extend(self.watchers.error().map(|error| {
            let error = error.message();
            format!("Rank {rank} has let go of an operation that then failed: {error}")
        }));
        waiting
    }

    fn deadlock_alone(&mut self, awaited: Wait) -> Error {
        let waiting = self.describe(awaited);
        let mut deadlock = diagnosis::deadlock(&[RankState {
            host: "",
            state: Ok(&waiting),
        }]);
        deadlock.report += "\n  This is the only rank. Start more with `rmpirun -n`.";
        self.give_up(deadlock.into())
    }
}
