//! Does an agent's work for ranks that are threads of one process.

use std::io;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};

use crate::bootstrap::Bootstrap;
use crate::diagnosis::{self, RankState};
use crate::gate::Secret;
use crate::message::{FromRank, ToRank, Welcome};
use crate::roster::Roster;
use crate::system;
use crate::termination::{Detector, Verdict};

/// Sees a job of threads through.
pub struct Supervisor {
    poll: Poll,
    roster: Roster,
    size: usize,
}

/// How a job of threads ended.
pub enum Ending {
    /// Every rank finalized. There may be a warning.
    Finished(Option<String>),
    /// This rank failed first.
    Failed(usize),
    /// The ranks were stopped with this report.
    Deadlock(String),
}

impl Supervisor {
    /// A supervisor, and a link for each of `size` ranks.
    pub fn new(size: usize) -> io::Result<(Self, Vec<Bootstrap>)> {
        let (poll, mut roster) = (Poll::new()?, Roster::default());
        let (secret, host) = (Secret::generate()?, system::hostname());
        let link = |rank: usize| {
            let welcome = Welcome {
                rank,
                size,
                node: 0,
                host: host.clone(),
                address: None,
                traced: false,
                secret,
            };
            Bootstrap::for_thread(roster.enrol(poll.registry(), Token(rank))?, welcome)
        };
        let links = (0..size).map(link).collect::<io::Result<_>>()?;
        Ok((Self { poll, roster, size }, links))
    }

    /// Returns when the job's fate is known. Ranks that still wait are woken with an error.
    pub fn run(mut self) -> io::Result<Ending> {
        let mut events = Events::with_capacity(64);
        let mut census = Detector::new(Duration::MAX, Instant::now());
        let (mut cards, mut summaries, mut wave) = (Vec::new(), Vec::new(), None);
        while summaries.len() < self.size {
            let timeout = census
                .due()
                .map(|due| due.saturating_duration_since(Instant::now()));
            system::wait(&mut self.poll, &mut events, timeout)?;
            for Token(rank) in events.iter().map(|event| event.token()) {
                while let Some(message) = self.roster.receive(rank) {
                    match message {
                        FromRank::Card(card) => cards.push((rank, card)),
                        FromRank::Finished(summary) => summaries.push(summary),
                        FromRank::Failed(failure) => {
                            self.roster.broadcast(&ToRank::Stop(format!(
                                "rank {rank}{}",
                                failure.message
                            )));
                            return Ok(Ending::Failed(rank));
                        }
                        _ => {}
                    }
                }
            }
            if cards.len() == self.size {
                self.roster
                    .broadcast(&ToRank::Cards(std::mem::take(&mut cards)));
            }
            if self.roster.all_finalizing() {
                census.close(Instant::now());
            }
            if let Some((number, sums)) =
                wave.and_then(|number| Some((number, self.roster.tally(number)?)))
            {
                wave = None;
                match census.judge(sums, Instant::now()) {
                    Some(Verdict::Finished) => self.roster.broadcast(&ToRank::Release),
                    Some(_) => return Ok(self.stop_deadlocked(number)),
                    None => {}
                }
            }
            if census.start_wave(Instant::now()) {
                wave = Some(self.roster.ask(false));
            }
        }
        Ok(Ending::Finished(diagnosis::unreceived(&summaries)))
    }

    fn stop_deadlocked(&mut self, query: u64) -> Ending {
        let host = system::hostname();
        let states = self.roster.answers(query).map(|answer| RankState {
            host: &host,
            state: answer.ok_or("running"),
        });
        let report = diagnosis::deadlock(&states.collect::<Vec<_>>());
        self.roster.broadcast(&ToRank::Stop(report.clone()));
        Ending::Deadlock(report)
    }
}
