//! An agent's work once the job has started: between its ranks, the ring and the launcher.

use std::time::{Duration, Instant};

use mio::{Events, Poll};
use nix::sys::signal::Signal;
use rmpi_control::framing::Connection;
use rmpi_control::message::{Failure, FromRank, ToRank, Welcome};
use rmpi_control::network;
use rmpi_control::roster::Roster;

use super::meeting::Meeting;
use super::ranks::Ranks;
use super::ring::Ring;
use super::{Source, warden};
use crate::protocol::{FromAgent, Setup, Start, ToAgent};

/// How long a rank gets to say what it waits for.
const ANSWER_TIME: Duration = Duration::from_millis(500);
/// How long processes that the ranks have left behind may go on writing.
const LINGER: Duration = Duration::from_millis(500);
/// With this much unsent to the launcher, the ranks' timelines wait.
const MAX_UNSENT_BYTES: usize = 4 << 20;

/// The agent's part of a job that has started.
pub struct Node {
    pub start: Start,
    pub setup: Setup,
    pub ranks: Ranks,
    pub roster: Roster,
    pub ring: Ring,
    meeting: Meeting,
    /// Ranks whose links may have messages, and those that wait for their welcome.
    talking: Vec<usize>,
    unwelcomed: Vec<usize>,
    is_ringed: bool,
    has_ring_failed: bool,
    has_anyone_joined: bool,
    /// The query that the launcher waits for, and its deadline.
    inquiry: Option<(u64, Instant)>,
    kill_at: Option<Instant>,
    is_done: bool,
}

impl Node {
    pub fn new(start: Start, setup: Setup, ring: Ring) -> Self {
        Self {
            meeting: Meeting::new(&start, setup.patience),
            start,
            setup,
            ranks: Ranks::default(),
            roster: Roster::default(),
            ring,
            talking: Vec::new(),
            unwelcomed: Vec::new(),
            is_ringed: false,
            has_ring_failed: false,
            has_anyone_joined: false,
            inquiry: None,
            kill_at: None,
            is_done: false,
        }
    }

    pub fn due(&self) -> Option<Instant> {
        let ring = self.ring.due().filter(|_| !self.has_ring_failed);
        [
            ring,
            self.meeting.due(),
            self.inquiry.map(|(_, deadline)| deadline),
            self.kill_at,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn obey(&mut self, message: ToAgent) {
        match message {
            ToAgent::Stdin(chunk) => self.ranks.on_input(chunk),
            ToAgent::Credit(bytes) => self.ranks.credit += bytes,
            ToAgent::Signal(number) => Signal::try_from(number)
                .into_iter()
                .for_each(|signal| self.ranks.signal(signal)),
            ToAgent::Pause => self.ranks.signal(Signal::SIGSTOP),
            ToAgent::Resume => self.ranks.signal(Signal::SIGCONT),
            ToAgent::Ask { traffic } => {
                self.inquiry = Some((self.roster.ask(traffic), Instant::now() + ANSWER_TIME))
            }
            ToAgent::Abort {
                grace,
                was_signalled,
            } => {
                if !was_signalled {
                    self.roster
                        .broadcast(&ToRank::Stop("another rank has failed".into()));
                }
                self.kill_at.get_or_insert(Instant::now() + grace);
            }
            ToAgent::Stage(_)
            | ToAgent::Setup(_)
            | ToAgent::Start(_)
            | ToAgent::Ping(_)
            | ToAgent::Heartbeat => {}
        }
    }

    pub fn turn(&mut self, events: &Events, poll: &Poll, launcher: &mut Connection) {
        for event in events {
            match Source::of(event.token()) {
                Source::Bootstrap(index) if !self.talking.contains(&index) => {
                    self.talking.push(index)
                }
                Source::Pipe(index) => self.ranks.on_readable(index),
                Source::Bootstrap(_) | Source::Other => {}
            }
        }
        while launcher.unsent_bytes() < MAX_UNSENT_BYTES
            && let Some(index) = self.talking.pop()
        {
            if !self.hear(index, launcher, MAX_UNSENT_BYTES) {
                self.talking.push(index);
                launcher.flush();
            }
        }
        self.turn_ring(poll, launcher);
        while self.ranks.write_input() {
            launcher.queue(&FromAgent::StdinTaken);
        }
        while let Some((index, is_error, bytes)) = self.ranks.read_output() {
            launcher.queue(&FromAgent::Output {
                rank: self.start.ranks[index],
                is_error,
                bytes,
            });
        }
        let is_answered = |query: u64| self.roster.answers(query).all(|answer| answer.is_some());
        if let Some((query, _)) = self
            .inquiry
            .filter(|&(query, deadline)| is_answered(query) || deadline <= Instant::now())
        {
            let answers = self.start.ranks.iter().zip(self.roster.answers(query));
            launcher.queue(&FromAgent::States(
                answers
                    .filter_map(|(&rank, answer)| Some((rank, answer?.clone())))
                    .collect(),
            ));
            self.inquiry = None;
        }
        self.see_off(launcher);
    }

    /// Takes a rank's messages, and says whether that was all of them before `max_unsent` bytes piled up.
    fn hear(&mut self, index: usize, launcher: &mut Connection, max_unsent: usize) -> bool {
        let rank = self.start.ranks[index];
        while launcher.unsent_bytes() < max_unsent {
            match self.roster.receive(index) {
                None => return true,
                Some(FromRank::Card(card)) => {
                    self.meeting
                        .on_card((rank, card), &mut self.roster, &mut self.ring)
                }
                Some(FromRank::Join) => {
                    self.unwelcomed.push(index);
                    if !std::mem::replace(&mut self.has_anyone_joined, true) {
                        launcher.queue(&FromAgent::Rank(rank, FromRank::Join));
                    }
                }
                Some(message) => launcher.queue(&FromAgent::Rank(rank, message)),
            }
        }
        false
    }

    fn turn_ring(&mut self, poll: &Poll, launcher: &mut Connection) {
        if !self.has_ring_failed
            && let Err(error) = self.ring.form(poll.registry())
        {
            self.has_ring_failed = true;
            launcher.queue(&FromAgent::Failed(Failure {
                message: error.to_string(),
                is_echo: true,
            }));
        }
        if self.ring.is_formed() {
            if let (false, Some(address)) = (
                std::mem::replace(&mut self.is_ringed, true),
                self.ring.address,
            ) {
                let interface = network::interfaces(None)
                    .unwrap_or_default()
                    .into_iter()
                    .find(|it| it.network.addr() == address);
                launcher.queue(&FromAgent::Ringed(
                    interface.map_or(address.to_string(), |it| {
                        format!("{} ({})", it.name, it.network.trunc())
                    }),
                ));
            }
            let Start {
                size,
                node: (node, _),
                ref host,
                traced,
                ..
            } = self.start;
            for index in self.unwelcomed.drain(..) {
                let (rank, address, secret) = (
                    self.start.ranks[index],
                    self.ring.address,
                    self.setup.secret,
                );
                self.roster.send(
                    index,
                    &ToRank::Welcome(Welcome {
                        rank,
                        size,
                        node: node as u64,
                        host: host.clone(),
                        address,
                        traced,
                        secret,
                    }),
                );
            }
        }
        loop {
            match self.ring.receive() {
                Ok(Some(message)) => {
                    let verdict = self
                        .meeting
                        .on_ring(message, &mut self.roster, &mut self.ring);
                    verdict
                        .into_iter()
                        .for_each(|verdict| launcher.queue(&FromAgent::Verdict(verdict)));
                }
                Ok(None) if self.meeting.advance(&mut self.roster, &mut self.ring) => {}
                Ok(None) => return self.ring.flush(),
                Err(failure) => launcher.queue(&FromAgent::Failed(failure)),
            }
        }
    }

    /// Reports exits, kills what has outstayed its time, and says when nothing is left.
    fn see_off(&mut self, launcher: &mut Connection) {
        while let Some((index, exit)) = self.ranks.reap() {
            // Its last words come first.
            self.hear(index, launcher, usize::MAX);
            launcher.queue(&FromAgent::Exited {
                rank: self.start.ranks[index],
                exit,
                had_joined: self.roster.has_joined(index),
            });
        }
        if self.ranks.have_exited() && self.ranks.are_drained() {
            self.kill_at = None;
            if !std::mem::replace(&mut self.is_done, true) {
                launcher.queue(&FromAgent::Done);
            }
        } else if self.kill_at.is_some_and(|at| at <= Instant::now()) {
            self.ranks.signal(Signal::SIGKILL);
            warden::kill_children();
            self.kill_at = Some(Instant::now() + LINGER);
        } else if self.ranks.have_exited() {
            self.kill_at.get_or_insert(Instant::now() + LINGER);
        }
    }
}
