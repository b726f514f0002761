//! Does an agent's work for ranks that are threads of one process.

use std::io;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};

use crate::bootstrap::Bootstrap;
use crate::bootstrap_server::BootstrapServer;
use crate::diagnosis::{self, RankState};
use crate::exchange::Publication;
use crate::gate::Secret;
use crate::message::{FromRank, ToRank, Welcome};
use crate::system;
use crate::termination::{Detector, Verdict};

/// Serves the exchanges and the termination detection of a job of threads.
pub struct Supervisor {
    poll: Poll,
    server: BootstrapServer,
    size: usize,
}

/// How a job of threads ended.
pub enum Ending {
    /// Every rank finalized. There may be a warning.
    Finished(Option<String>),
    /// This rank failed first.
    Failed(usize),
    /// The ranks were stopped with this report.
    Deadlock(diagnosis::Deadlock),
    /// Likewise, since the time limit has passed.
    TimedOut(String),
}

/// How long the ranks get to say what they do, once the time limit has passed.
const ANSWER_TIME: Duration = Duration::from_millis(500);
/// So many take few enough descriptors for the usual limit, which then stays as the program has set it.
const FEW_RANKS: usize = 16;

impl Supervisor {
    /// A supervisor, and a bootstrap client for each of `size` ranks.
    pub fn new(size: usize) -> io::Result<(Self, Vec<Bootstrap>)> {
        // The usual limit of 1,024 is too low for 200 ranks.
        if size > FEW_RANKS {
            system::raise_limit(nix::sys::resource::Resource::RLIMIT_NOFILE);
        }
        let poll = Poll::new()?;
        let mut server = BootstrapServer::default();
        let secret = Secret::generate()?;
        let mut clients = Vec::with_capacity(size);
        for rank in 0..size {
            let welcome = Welcome::here(rank, size, secret);
            let socket = server.add_client(poll.registry(), Token(rank))?;
            clients.push(Bootstrap::for_thread(socket, welcome)?);
        }
        Ok((Self { poll, server, size }, clients))
    }

    /// Returns when the job has finished, failed or deadlocked, or `limit` has passed. Ranks that still wait or poll
    /// get an error.
    pub fn run(mut self, limit: Option<Duration>) -> io::Result<Ending> {
        let mut events = Events::with_capacity(64);
        // Threads have no fabric that could fail.
        let mut detector = Detector::new(Duration::MAX, Instant::now());
        let mut summaries = Vec::new();
        let mut wave_query = None;
        let mut deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let mut last_query = None;
        while summaries.len() < self.size {
            if let Some(limit) = limit
                && deadline.is_some_and(|deadline| deadline <= Instant::now())
            {
                if let Some(query) = last_query {
                    let report = self.describe(query, |states| {
                        let activities = diagnosis::activities(states);
                        format!("the time limit of {limit:?} has passed. The ranks were at:\n{activities}")
                    });
                    self.server.broadcast(&ToRank::Stop(report.clone()));
                    return Ok(Ending::TimedOut(report));
                }
                last_query = Some(self.server.query());
                deadline = Some(Instant::now() + ANSWER_TIME);
            }
            let due = detector.due().into_iter().chain(deadline).min();
            let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
            system::wait(&mut self.poll, &mut events, timeout)?;
            for Token(rank) in events.iter().map(|event| event.token()) {
                while let Some(message) = self.server.receive(rank) {
                    match message {
                        FromRank::Publish { class, record } => {
                            let publication = Publication {
                                rank,
                                node: 0,
                                class,
                                record,
                            };
                            self.server.publish([publication], self.size);
                        }
                        FromRank::Finished(summary) => summaries.push(*summary),
                        FromRank::Failed(failure) => {
                            let reason = format!("rank {rank}{}", failure.message);
                            self.server.broadcast(&ToRank::Stop(reason));
                            return Ok(Ending::Failed(rank));
                        }
                        _ => {}
                    }
                }
            }
            if self.server.all_finalizing() {
                detector.close(Instant::now());
            }
            if let Some(query) = wave_query
                && let Some(sums) = self.server.tally(query)
            {
                wave_query = None;
                match detector.judge(sums, Instant::now()) {
                    Some(Verdict::Finished) => self.server.broadcast(&ToRank::Release),
                    Some(_) => {
                        let deadlock = self.describe(query, diagnosis::deadlock);
                        self.server
                            .broadcast(&ToRank::Stop(deadlock.report.clone()));
                        return Ok(Ending::Deadlock(deadlock));
                    }
                    None => {}
                }
            }
            if detector.start_wave(Instant::now()) {
                wave_query = Some(self.server.query());
            }
        }
        Ok(Ending::Finished(diagnosis::unreceived(&summaries)))
    }

    /// What `describe` makes of the ranks' answers to `query`.
    fn describe<T>(&self, query: u64, describe: impl FnOnce(&[RankState]) -> T) -> T {
        let host = system::hostname();
        let states = self.server.answers(query).map(|answer| RankState {
            host: &host,
            state: answer.ok_or("running"),
        });
        describe(&states.collect::<Vec<_>>())
    }
}
