//! Starts the agents, and waits until each has said hello.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use mio::Token;
use nix::sys::signal::Signal;
use rmpi_control::{system, text};

use super::agents::{Agents, NOT_A_NODE};
use super::login::Login;
use super::node::Node;
use super::pacing::Pacing;
use super::step::Starter;
use crate::protocol::{FromAgent, LOGIN_ALLOWANCE_BYTES, connection_over};
use crate::remote::{self, Remote};
use crate::say;

/// After this long, a terminal shows which hosts the launch waits for.
const STATUS_LINE_DELAY: Duration = Duration::from_secs(1);
const STATUS_LINE_INTERVAL: Duration = Duration::from_millis(250);
/// Moves a terminal's cursor to the start of its line, and erases the line.
const ERASE_LINE: &str = "\r\x1b[K";

impl Agents<'_> {
    /// Starts every agent and waits for its hello. The wait ends early at `deadline`, at a signal to end (which is
    /// returned) and, except for `--check`, at the first node that fails.
    pub fn start_all(
        &mut self,
        max_logins: usize,
        deadline: Option<Instant>,
    ) -> io::Result<Option<Signal>> {
        let began = Instant::now();
        let mut pacing = Pacing::new(max_logins);
        pacing.add(self.start_steps()?);
        let mut has_status_line = false;
        let interruption = loop {
            while let Some(index) = pacing.next() {
                if let Err(error) = self.log_in(index) {
                    self.nodes[index].fail(&system::explain(&error), "");
                    pacing.end(index);
                }
            }
            let has_failed =
                self.setup.check.is_none() && self.nodes.iter().any(|node| node.failure.is_some());
            let is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
            if has_failed || is_late || !self.nodes.iter().any(Node::is_awaited) {
                break None;
            }
            if began.elapsed() >= STATUS_LINE_DELAY && io::stderr().is_terminal() {
                has_status_line = self.show_status_line(began.elapsed()).is_ok();
            }
            self.receive_hellos(&mut pacing)?;
            self.follow_steps(&mut pacing, began)?;
            if let Some(signal) = self.signals.next_request_to_end() {
                break Some(signal);
            }
        };
        for step in &mut self.steps {
            step.stop_listening();
        }
        if has_status_line {
            let _ = write!(io::stderr(), "{ERASE_LINE}");
        }
        Ok(interruption)
    }

    /// The names of the hosts whose agents have not said hello.
    pub fn awaited_hosts(&self) -> String {
        let awaited = self.nodes.iter().filter(|node| node.is_awaited());
        text::names(awaited.map(|node| &*node.host.name))
    }

    fn show_status_line(&self, elapsed: Duration) -> io::Result<()> {
        let names = self.awaited_hosts();
        let seconds = elapsed.as_secs();
        write!(
            io::stderr(),
            "{ERASE_LINE}rmpirun: waiting for {names} ({seconds} s)"
        )
    }

    fn receive_hellos(&mut self, pacing: &mut Pacing) -> io::Result<()> {
        let refresh = Instant::now() + STATUS_LINE_INTERVAL;
        for index in self.wait(Some(pacing.due().map_or(refresh, |due| due.min(refresh))))? {
            while let Some(message) = self.receive(index) {
                match message {
                    FromAgent::Hello(hello) => self.nodes[index].hello = Some(hello),
                    FromAgent::Failed(failure) => self.nodes[index].fail(&failure.message, ""),
                    _ => {}
                }
            }
            let node = &mut self.nodes[index];
            let was_dropped =
                node.hello.is_none() && node.failure.as_deref().is_some_and(remote::was_dropped);
            if was_dropped && pacing.retry(index) {
                node.reset();
            } else if !node.is_awaited() {
                pacing.end(index);
            }
        }
        Ok(())
    }

    fn log_in(&mut self, index: usize) -> io::Result<()> {
        let node = &mut self.nodes[index];
        let remote = &self.plan.remote;
        let staged = self.staged.as_ref().filter(|_| !remote.is_here(node.host));
        let staged_bytes = staged.map(|staged| staged.rmpirun.len());
        let command = remote.command(node.host, &self.plan.own_path, staged_bytes);
        let (login, mut connection) = Login::start(
            command,
            self.descriptor_limit,
            self.poll.registry(),
            Token(index),
        )?;
        if matches!(remote, Remote::GridEngine) {
            // qrsh hangs for good once its far end has more input than a pipe holds.
            connection.credit_bytes = LOGIN_ALLOWANCE_BYTES;
        }
        if let Some(staged) = staged {
            connection.send_before_preamble(&staged.rmpirun);
        }
        node.login = Some(login);
        node.connection = Some(connection);
        node.last_heard = Instant::now();
        Ok(())
    }

    /// Under Slurm, starts a job step for each component of the job. Returns the nodes that need a login of their own.
    fn start_steps(&mut self) -> io::Result<Vec<usize>> {
        let all = 0..self.nodes.len();
        // `--stage` needs each agent's standard input.
        let (Remote::Slurm(slurm), None) = (&self.plan.remote, &self.staged) else {
            return Ok(all.collect());
        };
        let starter = Starter {
            slurm,
            plan: self.plan,
            setup: &self.setup,
            descriptor_limit: self.descriptor_limit,
            registry: self.poll.registry(),
            token: NOT_A_NODE,
        };
        let (mut single, far): (Vec<_>, Vec<_>) =
            all.partition(|&index| self.plan.remote.is_here(self.nodes[index].host));
        let by_component = far
            .into_iter()
            .map(|index| (slurm.component(self.nodes[index].host), index));
        for (_, indices) in text::group(by_component) {
            match indices[..] {
                [only] => single.push(only),
                _ => self.steps.push(starter.start(&self.nodes, indices)?),
            }
        }
        Ok(single)
    }

    /// Takes the calls of the steps' agents. A step that fails gives way to one for each of its nodes: those need no open
    /// port here, and each tells what is wrong with its own node.
    fn follow_steps(&mut self, pacing: &mut Pacing, began: Instant) -> io::Result<()> {
        let is_late = began.elapsed() > self.setup.peer_timeout.silence();
        for mut step in std::mem::take(&mut self.steps) {
            for (index, stream) in step.admit(self.poll.registry())? {
                let node = &mut self.nodes[index];
                if node.connection.is_none() {
                    node.connection =
                        Some(connection_over(stream, self.poll.registry(), Token(index))?);
                    node.last_heard = Instant::now();
                }
            }
            let is_incomplete = step
                .nodes
                .iter()
                .any(|&index| self.nodes[index].is_awaited());
            let failure = step.failure().or_else(|| is_late.then(|| step.printed()));
            let Some(printed) = failure.filter(|_| is_incomplete) else {
                self.steps.push(step);
                continue;
            };
            let reason = printed
                .lines()
                .find(|line| !line.is_empty())
                .unwrap_or("no answer");
            say(&format!(
                "warning: starting a job step for each node, since one for all has failed: {reason}\n  \
                 If a firewall keeps the nodes from this machine, open some ports and name them with --port-range."
            ));
            for &index in &step.nodes {
                self.nodes[index].reset();
            }
            pacing.add(step.nodes.clone());
            step.login.terminate_group();
        }
        Ok(())
    }
}
