//! The launcher's side of a running job: one loop over its agents, signals and timers.

pub mod fleet;
mod input;
mod outcome;
mod output;
mod report;
mod timeline;

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Waker;
use nix::sys::signal::{Signal, raise};
use rmpi_control::diagnosis::{self, RankState};
use rmpi_control::message::{FromRank, Summary, Waiting};
use rmpi_control::termination::Verdict;
use rmpi_control::{system, text};

use self::fleet::Fleet;
use self::input::Input;
use self::outcome::{Cause, Outcome};
use self::output::Output;
use self::timeline::Timeline;
use crate::args::Args;
use crate::plan::Plan;
use crate::protocol::{Exit, FromAgent, Start, ToAgent};
use crate::{FAILURE, signals};

const TIMED_OUT: u8 = 124;
/// How long ranks get to leave by themselves after a failure, and after a signal that they may want to handle.
const GRACE: Duration = Duration::from_secs(1);
const SIGNAL_GRACE: Duration = Duration::from_secs(3);
/// How long agents get to say what their ranks are doing.
const INQUIRY: Duration = Duration::from_millis(1500);

/// What the launcher knows of one rank.
#[derive(Default)]
struct Rank {
    node: usize,
    pid: u32,
    cpus: Vec<usize>,
    routes: Option<String>,
    summary: Option<Summary>,
    exit: Option<Exit>,
    waiting: Option<Waiting>,
}

/// Why the ranks are asked what they are doing, the most serious last.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Inquiry {
    Curiosity,
    Timeout,
    FabricFailed,
    Deadlock,
}

struct Job<'a> {
    args: &'a Args,
    fleet: Fleet<'a>,
    ranks: Vec<Rank>,
    /// The nodes that have ranks running or output left.
    busy: HashSet<usize>,
    input: Option<Input>,
    output: Output,
    timeline: Option<Timeline>,
    outcome: Outcome,
    /// An inquiry under way, the nodes that have yet to answer, and its deadline.
    inquiry: Option<(Inquiry, HashSet<usize>, Instant)>,
    timeout_at: Option<Instant>,
    is_ending: bool,
    /// When to stop waiting for agents and for the reader of the output.
    leave_at: Option<Instant>,
    warnings: HashSet<String>,
    /// The interfaces on which the ring has reached the nodes, and their names.
    control: Vec<(String, &'a str)>,
    attached: usize,
    has_reported: bool,
}

/// Runs the job, and returns the exit status.
pub fn run(plan: &Plan, args: &Args) -> io::Result<u8> {
    let timeout_at = args.timeout.map(|timeout| Instant::now() + timeout);
    let mut fleet = Fleet::new(plan, args)?;
    let waker = Arc::new(Waker::new(fleet.poll.registry(), fleet::OTHER)?);
    let output = Output::start(args, plan.placement.len(), waker.clone())?;
    let timeline = args
        .trace
        .as_deref()
        .map(|path| Timeline::create(path, fleet.nodes.len()))
        .transpose()?;
    let interruption = fleet.gather(timeout_at)?;
    if let Some((name, failure)) = fleet
        .nodes
        .iter()
        .find_map(|node| Some((&node.host.name, node.failure.as_ref()?)))
    {
        return Err(io::Error::other(format!("{name}: {failure}")));
    }
    if let Some(signal) = interruption {
        return Ok(128 + signal as u8);
    }
    let late = text::names(
        fleet
            .nodes
            .iter()
            .filter(|node| node.hello.is_none())
            .map(|node| &*node.host.name),
    );
    if !late.is_empty() {
        let _ = writeln!(
            io::stderr(),
            "rmpirun: --timeout has passed while waiting for {late}"
        );
        return Ok(TIMED_OUT);
    }
    fleet.merge_aliases();
    let mut job = Job {
        args,
        fleet,
        ranks: plan.placement.iter().map(|_| Rank::default()).collect(),
        busy: HashSet::new(),
        input: args.stdin.0.map(|_| Input::start(waker)).transpose()?,
        output,
        timeline,
        outcome: Outcome::default(),
        inquiry: None,
        timeout_at,
        is_ending: false,
        leave_at: None,
        warnings: HashSet::new(),
        control: Vec::new(),
        attached: 0,
        has_reported: false,
    };
    job.start(plan);
    while !job.busy.is_empty() && job.turn()? {}
    job.conclude()
}

impl<'a> Job<'a> {
    fn start(&mut self, plan: &Plan) {
        let ring: Vec<usize> = (0..self.fleet.nodes.len())
            .filter(|&index| !self.fleet.nodes[index].ranks.is_empty())
            .collect();
        let addresses = self.fleet.ring_addresses(&ring);
        for (position, &index) in ring.iter().enumerate() {
            let (next, previous) = (
                (position + 1) % ring.len(),
                (position + ring.len() - 1) % ring.len(),
            );
            let start = Start {
                program: plan.program.clone(),
                host: self.name(index).into(),
                ranks: self.fleet.nodes[index].ranks.clone(),
                size: self.ranks.len(),
                node: (position, ring.len()),
                next: (self.name(ring[next]).into(), addresses[next].clone()),
                previous: self.name(ring[previous]).into(),
                bind_to: self.args.bind_to,
                stdin_rank: self.args.stdin.0,
                traced: self.timeline.is_some(),
            };
            start
                .ranks
                .iter()
                .for_each(|&rank| self.ranks[rank].node = index);
            let node = &mut self.fleet.nodes[index];
            node.send(&ToAgent::Start(start.into()));
            node.send(&ToAgent::Credit(output::window_bytes(ring.len())));
            if self.timeline.is_some() {
                node.send(&ToAgent::Ping(system::clock_ns()));
            }
        }
        self.busy.extend(ring);
    }

    fn name(&self, node: usize) -> &'a str {
        &self.fleet.nodes[node].host.name
    }

    fn host_of(&self, rank: usize) -> &'a str {
        self.name(self.ranks[rank].node)
    }

    /// Waits once and deals with all that has happened. False means that it is time to leave, done or not.
    fn turn(&mut self) -> io::Result<bool> {
        let deadlines = [
            self.timeout_at,
            self.leave_at,
            self.outcome.due(),
            self.inquiry.as_ref().map(|inquiry| inquiry.2),
        ];
        for node in self.fleet.wait(deadlines.into_iter().flatten().min())? {
            while let Some(message) = self.fleet.receive(node) {
                self.on_message(node, message);
            }
            if let Some(failure) = self.fleet.nodes[node].failure.take()
                && self.busy.remove(&node)
            {
                self.outcome.blame(Cause::new(
                    format!("{}: {failure}", self.name(node)),
                    FAILURE,
                ));
            }
        }
        while let Some(signal) = self.fleet.signals.next() {
            self.on_signal(signal);
        }
        self.move_streams();

        let now = Instant::now();
        if self.timeout_at.take_if(|at| *at <= now).is_some() {
            self.inquire(Inquiry::Timeout);
        }
        if let Some((reason, ..)) = self
            .inquiry
            .take_if(|(_, silent, deadline)| silent.is_empty() || *deadline <= now)
        {
            self.on_answers(reason);
        }
        if self.outcome.has_failed(now) && !std::mem::replace(&mut self.is_ending, true) {
            self.fleet.broadcast(&ToAgent::Abort {
                grace: GRACE,
                was_signalled: false,
            });
        }
        Ok(self.leave_at.is_none_or(|at| now < at))
    }

    fn move_streams(&mut self) {
        if let (Some(input), Some(rank)) = (&mut self.input, self.args.stdin.0) {
            while let Some(chunk) = input.next() {
                self.fleet.nodes[self.ranks[rank].node].send(&ToAgent::Stdin(chunk));
            }
        }
        while let Some(receipt) = self.output.next_receipt() {
            match receipt {
                Ok((node, bytes)) => self.fleet.nodes[node].send(&ToAgent::Credit(bytes)),
                // As any program does when its reader has left.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self
                    .outcome
                    .blame(Cause::new(String::new(), 128 + Signal::SIGPIPE as u8)),
                Err(error) => self.outcome.blame(Cause::new(
                    format!("cannot write the ranks' output: {error}"),
                    FAILURE,
                )),
            }
        }
    }

    fn on_message(&mut self, node: usize, message: FromAgent) {
        match message {
            FromAgent::Started(rank, pid, cpus) => {
                (self.ranks[rank].pid, self.ranks[rank].cpus) = (pid, cpus)
            }
            FromAgent::Ringed(interface) => self.control.push((interface, self.name(node))),
            FromAgent::Rank(rank, message) => self.on_rank_message(rank, message),
            FromAgent::Output {
                rank,
                is_error,
                bytes,
            } => self.output.write(node, rank, is_error, bytes),
            FromAgent::StdinTaken => self.input.iter_mut().for_each(Input::allow_one_more),
            FromAgent::Exited {
                rank,
                exit,
                had_joined,
            } => {
                self.ranks[rank].exit = Some(exit);
                self.outcome.on_exit(
                    rank,
                    self.host_of(rank),
                    exit,
                    had_joined,
                    self.ranks[rank].summary.is_some(),
                );
            }
            FromAgent::Verdict(Verdict::Deadlock) => self.inquire(Inquiry::Deadlock),
            FromAgent::Verdict(_) => self.inquire(Inquiry::FabricFailed),
            FromAgent::States(states) => {
                states
                    .into_iter()
                    .for_each(|(rank, waiting)| self.ranks[rank].waiting = Some(waiting));
                self.inquiry
                    .iter_mut()
                    .for_each(|(_, silent, _)| _ = silent.remove(&node));
            }
            FromAgent::Warning(words) => self.warn(self.name(node), words),
            FromAgent::Failed(failure) => {
                self.outcome
                    .on_failure(None, format!("{}: ", self.name(node)), failure)
            }
            FromAgent::Clock(asked_ns, answer_ns) => {
                if self
                    .timeline
                    .as_mut()
                    .is_some_and(|timeline| timeline.on_clock(node, asked_ns, answer_ns))
                {
                    self.fleet.nodes[node].send(&ToAgent::Ping(system::clock_ns()));
                }
            }
            FromAgent::Done => _ = self.busy.remove(&node),
            FromAgent::Hello(_) | FromAgent::Read(_) | FromAgent::Heartbeat => {}
        }
    }

    fn on_rank_message(&mut self, rank: usize, message: FromRank) {
        match message {
            FromRank::Join => self.outcome.on_join(),
            FromRank::Failed(failure) => self.outcome.on_failure(
                Some(rank),
                format!("rank {rank} on {}", self.host_of(rank)),
                failure,
            ),
            FromRank::Finished(summary) => self.ranks[rank].summary = Some(summary),
            FromRank::Warning(words) => self.warn("", words),
            FromRank::Attached(routes) => {
                self.ranks[rank].routes = Some(routes);
                self.attached += 1;
                if self.attached == self.ranks.len() {
                    self.report_placement();
                }
            }
            FromRank::Trace(events) => {
                let (node, host) = (self.ranks[rank].node, self.host_of(rank));
                self.timeline
                    .iter_mut()
                    .for_each(|timeline| timeline.record(node, host, rank, &events));
            }
            FromRank::Card(_) | FromRank::Waiting(..) | FromRank::Finalizing => {}
        }
    }

    /// Says it once, however many say it.
    fn warn(&mut self, host: &str, words: String) {
        if self.warnings.insert(words.clone()) {
            self.output.say(format!(
                "warning: {host}{}{words}",
                if host.is_empty() { "" } else { ": " }
            ));
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::SIGQUIT => self.inquire(Inquiry::Curiosity),
            Signal::SIGTSTP => {
                self.fleet.broadcast(&ToAgent::Pause);
                let _ = raise(Signal::SIGSTOP);
            }
            Signal::SIGCONT => self.fleet.broadcast(&ToAgent::Resume),
            _ if !signals::is_request_to_end(signal) => {
                self.fleet.broadcast(&ToAgent::Signal(signal as i32))
            }
            // The second time, nobody is waited for.
            _ if self.leave_at.is_some() => self.leave_at = Some(Instant::now()),
            _ => {
                self.outcome
                    .blame(Cause::new(format!("ended by {signal}"), 128 + signal as u8));
                self.fleet.broadcast(&ToAgent::Signal(signal as i32));
                self.fleet.broadcast(&ToAgent::Abort {
                    grace: SIGNAL_GRACE,
                    was_signalled: true,
                });
                (self.is_ending, self.leave_at) =
                    (true, Some(Instant::now() + SIGNAL_GRACE + GRACE));
            }
        }
    }

    fn inquire(&mut self, reason: Inquiry) {
        if !self.is_ending
            && self
                .inquiry
                .as_ref()
                .is_none_or(|(earlier, ..)| reason > *earlier)
        {
            self.ranks.iter_mut().for_each(|rank| rank.waiting = None);
            self.fleet.broadcast(&ToAgent::Ask {
                traffic: reason == Inquiry::FabricFailed,
            });
            self.inquiry = Some((reason, self.busy.clone(), Instant::now() + INQUIRY));
        }
    }

    fn on_answers(&mut self, reason: Inquiry) {
        let states = self.ranks.iter().enumerate().map(|(index, rank)| {
            let otherwise = if rank.exit.is_some() {
                "has exited"
            } else {
                "running, not waiting in rmpi"
            };
            RankState {
                host: self.host_of(index),
                state: rank.waiting.as_ref().ok_or(otherwise),
            }
        });
        let states: Vec<RankState> = states.collect();
        let timed_out = || {
            format!(
                "--timeout has passed. The ranks were at:\n{}",
                diagnosis::activities(&states)
            )
        };
        match reason {
            Inquiry::Curiosity => self.output.say(format!(
                "the ranks are at:\n{}",
                diagnosis::activities(&states)
            )),
            Inquiry::Timeout => {
                self.outcome.blame(Cause::new(timed_out(), TIMED_OUT));
                self.leave_at = Some(Instant::now() + GRACE + SIGNAL_GRACE);
            }
            Inquiry::FabricFailed => self
                .outcome
                .blame(Cause::new(diagnosis::fabric_failure(&states), FAILURE)),
            Inquiry::Deadlock => self
                .outcome
                .blame(Cause::new(diagnosis::deadlock(&states), FAILURE)),
        }
    }

    fn report_placement(&mut self) {
        if self.args.report && !std::mem::replace(&mut self.has_reported, true) {
            let placement =
                report::placement(&self.ranks, &|rank| self.host_of(rank), &self.control);
            self.output.say(placement);
        }
    }

    /// Says the last words after all the ranks' output, and waits until they are written.
    fn conclude(mut self) -> io::Result<u8> {
        self.output.flush_ranks();
        self.report_placement();
        if self.args.report
            && let Some(totals) = report::totals(&self.ranks)
        {
            self.output.say(totals);
        }
        if let Some(warning) =
            diagnosis::unreceived(self.ranks.iter().filter_map(|rank| rank.summary.as_ref()))
        {
            self.warn("", warning);
        }
        if let Some(Err(error)) = self.timeline.take().map(Timeline::finish) {
            self.outcome.blame(Cause::new(error.to_string(), FAILURE));
        }
        (self.is_ending, self.timeout_at) = (true, None);
        self.drain_output()?;
        let cause = std::mem::take(&mut self.outcome).into_cause(&|rank| self.ranks[rank].exit);
        if let Some(Cause { words, .. }) = cause.as_ref().filter(|cause| !cause.words.is_empty()) {
            self.output.say(words.clone());
            // Even someone in a hurry should get this one line.
            self.leave_at = self.leave_at.map(|_| Instant::now() + GRACE / 4);
            self.drain_output()?;
        }
        Ok(cause.map_or(0, |cause| cause.status))
    }

    fn drain_output(&mut self) -> io::Result<()> {
        self.move_streams();
        while !self.output.is_idle() && self.turn()? {}
        Ok(())
    }
}
