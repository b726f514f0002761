//! An agent's work once the job has started: it passes messages between its ranks, the ring and the launcher.

mod processes;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use mio::net::UnixListener;
use mio::{Events, Registry};
use nix::sys::signal::Signal;
use rmpi_control::bootstrap_server::BootstrapServer;
use rmpi_control::call_slot::CallSlots;
use rmpi_control::exchange::Publication;
use rmpi_control::framing::Connection;
use rmpi_control::gate::Secret;
use rmpi_control::message::{Failure, FromRank, ToRank, Welcome};

use super::binding::Claims;
use super::exchange::Exchange;
use super::inventory;
use super::ranks::Ranks;
use super::ring::Ring;
use super::source::Source;
use super::spawn::{self, Spawner};
use super::stall::Stalls;
use super::stdio::Forwarder;
use super::termination::Termination;
use crate::protocol::{FromAgent, RingMessage, Setup, Start, ToAgent};
use crate::{environment, status};

/// How long a rank gets to say what it waits for.
const ANSWER_TIME: Duration = Duration::from_millis(500);
/// With this much unsent to the launcher, the agent stops reading its ranks' messages. That holds back `--trace`.
const MAX_UNSENT_BYTES: usize = 4 << 20;

/// The agent's part of a job that has started.
pub struct Node {
    start: Start,
    secret: Secret,
    ranks: Ranks,
    spawner: Spawner,
    claims: Claims,
    /// For ranks whose wrappers have closed their descriptors.
    listener: Option<UnixListener>,
    /// Local ranks that have started a process which was not let into the job.
    ranks_with_workers: BTreeSet<usize>,
    /// Absent if `ulimit -f` forbids even so small a file.
    call_slots: Option<CallSlots>,
    /// The files that ranks would have removed or renamed, had they lived.
    temporary_files: BTreeSet<OsString>,
    stalls: Stalls,
    status_listener: status::Listener,
    stdio: Forwarder,
    server: BootstrapServer,
    pub ring: Ring,
    ring_state: RingState,
    exchange: Exchange,
    termination: Termination,
    /// Local ranks that may have sent messages.
    readable_ranks: Vec<usize>,
    /// Local ranks that have joined, and get their welcome once the ring has formed.
    unwelcomed_ranks: Vec<usize>,
    has_anyone_joined: bool,
    state_query: Option<StateQuery>,
    kill_at: Option<Instant>,
    is_done: bool,
}

/// What the launcher has been told about the ring.
#[derive(PartialEq)]
enum RingState {
    Forming,
    Formed,
    Failed,
}

/// A query whose answers the launcher waits for.
struct StateQuery {
    number: u64,
    deadline: Instant,
}

impl Node {
    pub fn new(start: Start, setup: &Setup, ring: Ring, registry: &Registry) -> Self {
        Self {
            call_slots: CallSlots::new(start.ranks.len()).ok(),
            stalls: Stalls::new(start.ranks.len(), setup.peer_timeout),
            status_listener: status::Listener::new(
                start.job_number,
                registry,
                Source::Caller.token(),
            ),
            exchange: Exchange::new(&start),
            termination: Termination::new(start.position, setup.peer_timeout.silence()),
            start,
            secret: setup.secret,
            ranks: Ranks::default(),
            spawner: Spawner::default(),
            claims: Claims::default(),
            listener: None,
            temporary_files: BTreeSet::new(),
            ranks_with_workers: BTreeSet::new(),
            stdio: Forwarder::default(),
            server: BootstrapServer::default(),
            ring,
            ring_state: RingState::Forming,
            readable_ranks: Vec::new(),
            unwelcomed_ranks: Vec::new(),
            has_anyone_joined: false,
            state_query: None,
            kill_at: None,
            is_done: false,
        }
    }

    pub fn is_first(&self) -> bool {
        self.start.position.node == 0
    }

    /// When [`Self::progress`] has something to do even if nothing arrives.
    pub fn due(&self) -> Option<Instant> {
        let deadlines = [
            self.ring
                .due()
                .filter(|_| self.ring_state != RingState::Failed),
            self.termination.due(),
            self.state_query.as_ref().map(|query| query.deadline),
            self.kill_at,
            Some(self.stalls.next_look),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn on_launcher_message(&mut self, message: ToAgent) {
        match message {
            ToAgent::Stdin(chunk) => self.stdio.on_input(chunk),
            ToAgent::Credit(bytes) => self.stdio.on_credit(bytes),
            ToAgent::Signal(number) => {
                if let Ok(signal) = Signal::try_from(number) {
                    self.ranks.signal(signal);
                }
            }
            ToAgent::Status(text) => self.status_listener.answer(&text),
            ToAgent::Pause => self.ranks.signal(Signal::SIGSTOP),
            ToAgent::Resume => self.ranks.signal(Signal::SIGCONT),
            ToAgent::QueryStates { with_traffic } => {
                self.server.wants_traffic = with_traffic;
                self.state_query = Some(StateQuery {
                    number: self.server.query(),
                    deadline: Instant::now() + ANSWER_TIME,
                });
            }
            ToAgent::Abort {
                grace,
                was_signalled,
            } => {
                if !was_signalled {
                    self.server
                        .broadcast(&ToRank::Stop("another rank has failed".into()));
                }
                self.kill_at.get_or_insert(Instant::now() + grace);
            }
            ToAgent::Stage { .. }
            | ToAgent::Setup(_)
            | ToAgent::Start(_)
            | ToAgent::Ping { .. }
            | ToAgent::Heartbeat => {}
        }
    }

    /// Deals with all that has happened.
    pub fn progress(&mut self, events: &Events, registry: &Registry, launcher: &mut Connection) {
        let mut has_callers = false;
        for event in events {
            match Source::of(event.token()) {
                Source::Bootstrap(local_rank) if !self.readable_ranks.contains(&local_rank) => {
                    self.readable_ranks.push(local_rank);
                }
                Source::Caller => has_callers = true,
                Source::Pipe(index) => self.stdio.on_readable(index),
                Source::Bootstrap(_) | Source::Other => {}
            }
        }
        self.read_ranks(launcher);
        if has_callers {
            self.answer_callers(registry);
            if self.status_listener.has_new_caller() {
                launcher.queue(&FromAgent::StatusRequest);
            }
        }
        self.form_ring(registry, launcher);
        self.welcome_ranks();
        self.read_ring(launcher);
        while self.stdio.write_input() {
            launcher.queue(&FromAgent::StdinCredit);
        }
        while let Some((stream, bytes)) = self.stdio.read_output() {
            launcher.queue(&FromAgent::Output(stream, bytes));
        }
        self.answer_state_query(launcher);
        self.report_stalls(launcher);
        self.report_exits(launcher);
        self.clean_up(launcher);
    }

    fn read_ranks(&mut self, launcher: &mut Connection) {
        while let Some(&local_rank) = self.readable_ranks.last() {
            if launcher.unsent_bytes() >= MAX_UNSENT_BYTES {
                launcher.flush();
                if launcher.unsent_bytes() >= MAX_UNSENT_BYTES {
                    // The launcher's connection wakes the agent when it has room again.
                    return;
                }
            }
            match self.server.receive(local_rank) {
                Some(message) => self.on_rank_message(local_rank, message, launcher),
                None => drop(self.readable_ranks.pop()),
            }
        }
    }

    fn on_rank_message(&mut self, local_rank: usize, message: FromRank, launcher: &mut Connection) {
        let rank = self.start.ranks[local_rank];
        match message {
            FromRank::Publish { class, record } => {
                let node = self.start.position.node as u64;
                let publication = Publication {
                    rank,
                    node,
                    class,
                    record,
                };
                self.exchange
                    .on_local(publication, &mut self.server, &mut self.ring);
            }
            FromRank::Join => {
                self.unwelcomed_ranks.push(local_rank);
                // The launcher needs to know only that some rank has joined.
                if !self.has_anyone_joined {
                    self.has_anyone_joined = true;
                    launcher.queue(&FromAgent::Rank(rank, FromRank::Join));
                }
            }
            FromRank::Temporary { path, exists: true } => drop(self.temporary_files.insert(path)),
            FromRank::Temporary { path, .. } => drop(self.temporary_files.remove(&path)),
            message => launcher.queue(&FromAgent::Rank(rank, message)),
        }
    }

    fn form_ring(&mut self, registry: &Registry, launcher: &mut Connection) {
        if self.ring_state != RingState::Forming {
            return;
        }
        if let Err(error) = self.ring.form(registry) {
            self.ring_state = RingState::Failed;
            launcher.queue(&FromAgent::Failed(Failure {
                message: error.to_string(),
                is_echo: true,
            }));
        } else if self.ring.is_formed() {
            self.ring_state = RingState::Formed;
            if let Some(address) = self.ring.address {
                let interface = inventory::describe_interface(address);
                launcher.queue(&FromAgent::RingFormed { interface });
            }
        }
    }

    /// A welcome has the address at which the ring reached this node, so it waits for the ring.
    fn welcome_ranks(&mut self) {
        if self.ring_state != RingState::Formed {
            return;
        }
        for local_rank in self.unwelcomed_ranks.drain(..) {
            let place = spawn::place(&self.start, local_rank);
            let settings = place
                .iter()
                .chain(&self.start.environment)
                .filter(|(name, _)| environment::is_setting(name));
            let as_text = settings
                .map(|(name, value)| (name.display().to_string(), value.display().to_string()));
            let slots = self.call_slots.as_ref();
            let welcome = Welcome {
                rank: self.start.ranks[local_rank],
                size: self.start.size,
                node: self.start.position.node as u64,
                host: self.start.host.clone(),
                address: self.ring.address,
                traced: self.start.traced,
                secret: self.secret,
                variables: as_text.collect(),
                call_slot: slots.and_then(|slots| slots.address(local_rank).ok()),
            };
            self.server.welcome(local_rank, welcome);
        }
    }

    fn read_ring(&mut self, launcher: &mut Connection) {
        loop {
            if self.server.has_ended_an_exchange() {
                self.termination.start();
            }
            match self.ring.receive() {
                Ok(Some(message)) => self.on_ring_message(message, launcher),
                // In a ring of one, a token that has just been sent can be received at once.
                Ok(None) if self.termination.advance(&mut self.server, &mut self.ring) => {}
                Ok(None) => break,
                Err(failure) => launcher.queue(&FromAgent::Failed(failure)),
            }
        }
        self.ring.flush();
    }

    fn on_ring_message(&mut self, message: RingMessage, launcher: &mut Connection) {
        let server = &mut self.server;
        let ring = &mut self.ring;
        match message {
            RingMessage::Publications {
                origin,
                publications,
            } => self.exchange.on_node(origin, publications, server, ring),
            RingMessage::Wave(sums) => {
                if let Some(verdict) = self.termination.on_wave(sums, server, ring) {
                    launcher.queue(&FromAgent::Verdict(verdict));
                }
            }
            RingMessage::Closing => self.termination.on_closing(),
            RingMessage::Release => self.termination.on_release(server, ring),
            RingMessage::Heartbeat => {}
        }
    }

    /// Sends the ranks' states once all have answered, or else at the deadline: a rank that computes never answers.
    fn answer_state_query(&mut self, launcher: &mut Connection) {
        let is_ready = |query: &mut StateQuery| {
            let mut answers = self.server.answers(query.number);
            answers.all(|answer| answer.is_some()) || query.deadline <= Instant::now()
        };
        let Some(query) = self.state_query.take_if(is_ready) else {
            return;
        };
        let answers = self.server.answers(query.number).enumerate();
        let states = answers.filter_map(|(local_rank, answer)| {
            let disk_wait = self
                .call_slots
                .as_ref()
                .and_then(|slots| slots.disk_wait(local_rank));
            Some((self.start.ranks[local_rank], disk_wait.or(answer.cloned())?))
        });
        launcher.queue(&FromAgent::States(states.collect()));
        self.server.wants_traffic = false;
    }

    fn report_stalls(&mut self, launcher: &mut Connection) {
        for news in self
            .stalls
            .look(&mut self.server, &self.ranks, &self.start.ranks)
        {
            launcher.queue(&news);
        }
    }
}
