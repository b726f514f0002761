//! The launcher's side of a running job: one loop over its agents, signals and timers.

pub mod agents;
mod input;
mod json;
mod lines;
mod login;
mod messages;
mod node;
mod outcome;
mod output;
mod pacing;
mod report;
mod reprint;
mod start;
mod states;
mod step;
mod timeline;

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Waker;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{Signal, raise};
use nix::sys::stat::{Mode, umask};
use rmpi_control::message::{Summary, Waiting};
use rmpi_control::{diagnosis, gate, system};

use self::agents::Agents;
use self::input::Input;
use self::outcome::Outcome;
use self::output::{Output, Written};
use self::report::RingInterface;
use self::states::{Reason, Standstill, StateQuery};
use self::timeline::Timeline;
use crate::args::Args;
use crate::plan::Plan;
use crate::protocol::{Exit, Limits, RingPosition, Start, ToAgent};
use crate::remote::Remote;
use crate::signals::{self, exit_status};
use crate::{FAILURE, TIMED_OUT, say, status};

/// How long ranks get to exit by themselves after a failure.
const GRACE: Duration = Duration::from_secs(1);
/// How long they get after a signal, which they may want to handle.
const SIGNAL_GRACE: Duration = Duration::from_secs(3);

/// What the launcher knows of one rank.
#[derive(Default)]
struct Rank {
    node: usize,
    pid: u32,
    cpus: Vec<usize>,
    /// The transports that it has opened, as it has described them.
    routes: Option<String>,
    /// Present once it has finalized.
    summary: Option<Summary>,
    exit: Option<Exit>,
    /// Its answer to the latest state query.
    waiting: Option<Waiting>,
    /// What it waited for when its agent last found it stalled.
    stalled: Option<Box<Waiting>>,
    /// Whether its agent has found it outside rmpi, and using no CPU, for as long.
    is_dormant: bool,
    may_use_gpu: bool,
}

struct Job<'a> {
    args: &'a Args,
    agents: Agents<'a>,
    ranks: Vec<Rank>,
    /// The nodes that have ranks running or output left.
    busy_nodes: HashSet<usize>,
    input: Option<Input>,
    output: Output,
    timeline: Option<Timeline>,
    outcome: Outcome,
    state_query: Option<StateQuery>,
    standstill: Standstill,
    /// Tells this job from the user's others, for `--status`.
    number: u32,
    status_listener: status::Listener,
    timeout_at: Option<Instant>,
    /// Whether the agents have been told to abort, or have all finished.
    is_ending: bool,
    /// When to stop waiting for agents and for the reader of the output.
    leave_at: Option<Instant>,
    /// Warnings that have been shown.
    warnings: HashSet<String>,
    ring_interfaces: Vec<RingInterface<'a>>,
    /// How many ranks have opened their transports.
    attached_ranks: usize,
    has_reported_placement: bool,
}

/// Runs the job, and returns the exit status.
pub fn run(plan: &Plan, args: &Args) -> io::Result<u8> {
    let timeout_at = args.timeout.map(|timeout| Instant::now() + timeout);
    let mut agents = Agents::new(plan, args)?;
    let waker = Arc::new(Waker::new(agents.poll.registry(), agents::NOT_A_NODE)?);
    let create_timeline = |path| Timeline::create(path, agents.nodes.len());
    let timeline = args.trace.as_deref().map(create_timeline).transpose()?;

    let interruption = agents.start_all(args.max_logins, timeout_at)?;
    for node in &agents.nodes {
        if let Some(failure) = &node.failure {
            return Err(io::Error::other(format!("{}: {failure}", node.host.name)));
        }
    }
    if let Some(signal) = interruption {
        return Ok(exit_status(signal));
    }
    let late = agents.awaited_hosts();
    if !late.is_empty() {
        say(&format!(
            "{} has passed while waiting for {late}",
            args.timeout_name()
        ));
        return Ok(TIMED_OUT);
    }
    let placement = agents.place_ranks()?;
    let output = Output::start(args, placement.hosts.len(), waker.clone())?;

    let number = u32::from_ne_bytes(gate::random()?);
    let mut job = Job {
        args,
        number,
        status_listener: status::Listener::new(number, agents.poll.registry(), agents::NOT_A_NODE),
        standstill: Standstill::default(),
        agents,
        ranks: placement.hosts.iter().map(|_| Rank::default()).collect(),
        busy_nodes: HashSet::new(),
        input: args.stdin_rank().map(|_| Input::start(waker)).transpose()?,
        output,
        timeline,
        outcome: Outcome::default(),
        state_query: None,
        timeout_at,
        is_ending: false,
        leave_at: None,
        warnings: HashSet::new(),
        ring_interfaces: Vec::new(),
        attached_ranks: 0,
        has_reported_placement: false,
    };
    job.start_ranks(plan, &placement.first_ranks)?;
    while !job.busy_nodes.is_empty() && job.progress()? {}
    job.finish()
}

fn own_limits() -> io::Result<Limits> {
    // The mask can be read only by setting it.
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    Ok(Limits {
        core_bytes: getrlimit(Resource::RLIMIT_CORE)?.0,
        stack_bytes: getrlimit(Resource::RLIMIT_STACK)?.0,
        umask: mask.bits(),
    })
}

impl<'a> Job<'a> {
    /// Tells each agent that has ranks to start them, and who its neighbours in the ring are.
    fn start_ranks(&mut self, plan: &Plan, first_ranks: &[usize]) -> io::Result<()> {
        let limits = own_limits()?;
        let ring: Vec<usize> = (0..self.agents.nodes.len())
            .filter(|&node| !self.agents.nodes[node].ranks.is_empty())
            .collect();
        let addresses = self.agents.ring_addresses(&ring);
        for (place, &node) in ring.iter().enumerate() {
            let position = RingPosition {
                node: place,
                nodes: ring.len(),
            };
            let start = Start {
                programs: plan.programs.clone(),
                first_ranks: first_ranks.into(),
                environment: plan.environment.clone(),
                limits,
                host: self.host_of_node(node).into(),
                ranks: self.agents.nodes[node].ranks.clone(),
                size: self.ranks.len(),
                position,
                next_host: self.host_of_node(ring[position.next()]).into(),
                next_addresses: addresses[position.next()].clone(),
                previous_host: self.host_of_node(ring[position.previous()]).into(),
                binding: plan.binding,
                stdin_rank: self.args.stdin_rank(),
                traced: self.timeline.is_some(),
                debuggers: self
                    .args
                    .debug
                    .iter()
                    .map(|it| (it.rank, it.words.clone()))
                    .collect(),
                ignores_quit: matches!(plan.remote, Remote::Slurm(_)),
                job_number: self.number,
            };
            for &rank in &start.ranks {
                self.ranks[rank].node = node;
            }
            self.send(node, &ToAgent::Start(start.into()));
            self.send(node, &ToAgent::Credit(output::allowance_bytes(ring.len())));
            if self.timeline.is_some() {
                self.ping(node);
            }
        }
        self.busy_nodes.extend(ring);
        Ok(())
    }

    fn send(&mut self, node: usize, message: &ToAgent) {
        self.agents.nodes[node].send(message);
    }

    fn ping(&mut self, node: usize) {
        let launcher_ns = system::clock_ns();
        self.send(node, &ToAgent::Ping { launcher_ns });
    }

    fn host_of_node(&self, node: usize) -> &'a str {
        &self.agents.nodes[node].host.name
    }

    fn host_of_rank(&self, rank: usize) -> &'a str {
        self.host_of_node(self.ranks[rank].node)
    }

    /// Waits once and deals with all that has happened. False means that it is time to leave, done or not.
    fn progress(&mut self) -> io::Result<bool> {
        let deadlines = [
            self.timeout_at,
            self.leave_at,
            self.outcome.due(),
            self.standstill.due,
            self.state_query.as_ref().map(|query| query.deadline),
        ];
        for node in self.agents.wait(deadlines.into_iter().flatten().min())? {
            while let Some(message) = self.agents.receive(node) {
                self.on_agent_message(node, message);
            }
            // Losing a node that has finished its part does the job no harm.
            if let Some(failure) = self.agents.nodes[node].failure.take()
                && self.busy_nodes.remove(&node)
            {
                let host = self.host_of_node(node);
                self.outcome.fail(format!("{host}: {failure}"), FAILURE);
            }
        }
        while let Some(signal) = self.agents.signals.next() {
            self.on_signal(signal);
        }
        self.forward_streams();

        let now = Instant::now();
        if self.timeout_at.take_if(|at| *at <= now).is_some() {
            self.query_states(Reason::Timeout);
        }
        if self.status_listener.has_new_caller() {
            self.query_states(Reason::Status(None));
        }
        self.examine_standstill(now);
        self.finish_state_query(now);
        if self.outcome.has_failed(now) && !self.is_ending {
            self.is_ending = true;
            self.agents.broadcast(&ToAgent::Abort {
                grace: GRACE,
                was_signalled: false,
            });
        }
        Ok(self.leave_at.is_none_or(|at| now < at))
    }

    /// Sends on standard input, and returns credit to the agents for the output that has been written.
    fn forward_streams(&mut self) {
        if let Some(input) = &mut self.input
            && let Some(rank) = self.args.stdin_rank()
        {
            while let Some(chunk) = input.next() {
                self.agents.nodes[self.ranks[rank].node].send(&ToAgent::Stdin(chunk));
            }
        }
        while let Some(Written { credit, result }) = self.output.next_written() {
            match result {
                Ok(()) => {}
                // End silently, with the status that SIGPIPE gives any program whose reader has left.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    self.outcome
                        .fail(String::new(), exit_status(Signal::SIGPIPE));
                }
                Err(error) => {
                    let message = format!(
                        "cannot write the ranks' output: {}",
                        system::explain(&error)
                    );
                    self.outcome.fail(message, FAILURE);
                }
            }
            if let Some(credit) = credit {
                self.send(credit.node, &ToAgent::Credit(credit.bytes));
            }
        }
    }

    /// Shows a warning once, however many ranks or hosts give it.
    fn warn(&mut self, host: Option<&str>, warning: String) {
        if self.warnings.insert(warning.clone()) {
            self.output.say(match host {
                Some(host) => format!("warning: {host}: {warning}"),
                None => format!("warning: {warning}"),
            });
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::SIGQUIT => self.query_states(Reason::UserRequest),
            Signal::SIGTSTP => {
                self.agents.broadcast(&ToAgent::Pause);
                let _ = raise(Signal::SIGSTOP);
            }
            Signal::SIGCONT => self.agents.broadcast(&ToAgent::Resume),
            _ if !signals::is_request_to_end(signal) => {
                self.agents.broadcast(&ToAgent::Signal(signal as i32))
            }
            // At a second request to end, stop waiting for the agents.
            _ if self.leave_at.is_some() => self.leave_at = Some(Instant::now()),
            _ => {
                self.outcome
                    .fail(format!("ended by {signal}"), exit_status(signal));
                self.agents.broadcast(&ToAgent::Signal(signal as i32));
                self.agents.broadcast(&ToAgent::Abort {
                    grace: SIGNAL_GRACE,
                    was_signalled: true,
                });
                self.is_ending = true;
                self.leave_at = Some(Instant::now() + SIGNAL_GRACE + GRACE);
            }
        }
    }

    fn report_placement(&mut self) {
        if self.args.report && !self.args.json && !self.has_reported_placement {
            self.has_reported_placement = true;
            let host_of = |rank| self.host_of_rank(rank);
            let placement = report::placement(&self.ranks, &host_of, &self.ring_interfaces);
            self.output.say(placement);
        }
    }

    /// Prints the report, the warnings and the cause of failure after all the ranks' output, and waits until they
    /// are written. Returns the exit status.
    fn finish(mut self) -> io::Result<u8> {
        self.output.flush_unfinished_lines();
        self.report_placement();
        if self.args.json {
            let report = json::report(&self.ranks, &|rank| self.host_of_rank(rank));
            self.output.print(report.to_string());
        } else if self.args.report
            && let Some(totals) = report::totals(&self.ranks)
        {
            self.output.say(totals);
        }
        let summaries = self.ranks.iter().filter_map(|rank| rank.summary.as_ref());
        if let Some(warning) = diagnosis::unreceived(summaries) {
            self.warn(None, warning);
        }
        if let Some(Err(error)) = self.timeline.take().map(Timeline::finish) {
            self.outcome.fail(error.to_string(), FAILURE);
        }
        self.is_ending = true;
        self.timeout_at = None;
        self.drain_output()?;

        let outcome = std::mem::take(&mut self.outcome);
        let Some(cause) = outcome.into_cause(&|rank| self.ranks[rank].exit) else {
            return Ok(0);
        };
        if !cause.message.is_empty() {
            self.output.say(cause.message);
            // Even if the time to leave has passed, allow a moment for the cause to be written.
            self.leave_at = self.leave_at.map(|_| Instant::now() + GRACE / 4);
            self.drain_output()?;
        }
        Ok(cause.status)
    }

    fn drain_output(&mut self) -> io::Result<()> {
        self.forward_streams();
        while !self.output.is_idle() && self.progress()? {}
        Ok(())
    }
}
