//! All the launcher's agents: starting them, waiting for their messages, and noticing when one falls silent.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use nix::sys::resource::Resource;
use nix::sys::signal::Signal;
use rmpi_control::system::{self, Limit};
use rmpi_control::{MAX_LOCAL_RANKS, gate::Secret, text};

use super::login::Login;
use super::node::{Node, Opening};
use crate::args::Args;
use crate::plan::Plan;
use crate::protocol::{FromAgent, Hello, LOGIN_WINDOW_BYTES, PeerTimeout, Setup, ToAgent};
use crate::remote::Remote;
use crate::signals::{self, Signals};
use crate::{file_error, usage_error};

/// Logins under way at once. More would only compete for this machine's cores.
const MAX_LOGINS: usize = 32;
/// After this long, a terminal shows which hosts the launch waits for.
const STATUS_LINE_DELAY: Duration = Duration::from_secs(1);
const STATUS_LINE_INTERVAL: Duration = Duration::from_millis(250);
/// Moves a terminal's cursor to the start of its line, and erases the line.
const ERASE_LINE: &str = "\r\x1b[K";
/// How long agents get to clean up once their connections are closed.
const CLEAN_UP_TIME: Duration = Duration::from_secs(2);
/// The token of signals and of the launcher's own threads. Every other token is a node's index.
pub const NOT_A_NODE: Token = Token(usize::MAX);

pub struct Agents<'a> {
    plan: &'a Plan,
    pub poll: Poll,
    events: Events,
    pub signals: Signals,
    pub nodes: Vec<Node<'a>>,
    setup: Setup,
    staged: Option<Staged>,
    descriptor_limit: Option<Limit>,
    next_heartbeat: Instant,
}

/// The files that `--stage` sends to every host but this one.
struct Staged {
    rmpirun: Vec<u8>,
    /// Empty for `--check`.
    program: Vec<u8>,
}

impl Staged {
    fn read(plan: &Plan) -> io::Result<Self> {
        let read = |path: &Path| std::fs::read(path).map_err(file_error("--stage", path));
        let rmpirun = read(&plan.own_path)?;
        let program = plan.staged_program.as_deref().map(read).transpose()?;
        Ok(Self {
            rmpirun,
            program: program.unwrap_or_default(),
        })
    }
}

/// A node for each host that has ranks, or with `--check` for every host.
fn nodes_of<'a>(plan: &'a Plan, args: &Args) -> io::Result<Vec<Node<'a>>> {
    let mut nodes: Vec<Node> = plan.hosts.iter().map(Node::new).collect();
    for (rank, &host) in plan.placement.iter().enumerate() {
        nodes[host].ranks.push(rank);
    }
    nodes.retain(|node| args.check || !node.ranks.is_empty());
    if let Some(node) = nodes.iter().find(|node| node.ranks.len() > MAX_LOCAL_RANKS) {
        let message = format!(
            "{} would get {} ranks, but a node's limit is {MAX_LOCAL_RANKS}",
            node.host.name,
            node.ranks.len()
        );
        return Err(usage_error(message));
    }
    Ok(nodes)
}

fn catch_signals(poll: &Poll) -> io::Result<Signals> {
    use Signal::*;
    let mut caught = vec![SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
    if !signals::is_under_nohup() {
        caught.push(SIGHUP);
    }
    // With SIGCHLD ignored, the kernel would discard the logins' exit statuses.
    signals::restore_default(SIGCHLD);
    Signals::catch(caught, poll.registry(), NOT_A_NODE)
}

impl<'a> Agents<'a> {
    pub fn new(plan: &'a Plan, args: &Args) -> io::Result<Self> {
        let poll = Poll::new()?;
        let signals = catch_signals(&poll)?;
        let nodes = nodes_of(plan, args)?;
        let setup = Setup {
            secret: Secret::generate()?,
            peer_timeout: PeerTimeout(args.peer_timeout),
            listens: nodes.len() > 1,
            port_range: plan.settings.port_range,
            control_net: args.control_net.clone(),
            data_net: plan.settings.data_net.clone().filter(|_| args.check),
            check: args.check.then_some(plan.settings.overrides),
        };
        Ok(Self {
            plan,
            poll,
            events: Events::with_capacity(1024),
            signals,
            nodes,
            setup,
            staged: args.stage.then(|| Staged::read(plan)).transpose()?,
            descriptor_limit: system::raise_limit(Resource::RLIMIT_NOFILE),
            next_heartbeat: Instant::now(),
        })
    }

    /// Starts every agent and waits for its hello. The wait ends early at `deadline`, at a signal to end (which is
    /// returned) and, except for `--check`, at the first node that fails.
    pub fn start_all(&mut self, deadline: Option<Instant>) -> io::Result<Option<Signal>> {
        let began = Instant::now();
        let mut unstarted = 0..self.nodes.len();
        let mut under_way = Vec::new();
        let mut has_status_line = false;
        let interruption = loop {
            while under_way.len() < MAX_LOGINS
                && let Some(index) = unstarted.next()
            {
                if let Err(error) = self.log_in(index) {
                    self.nodes[index].fail(&error.to_string(), "");
                }
                under_way.push(index);
            }
            let has_failed = |&index: &usize| self.nodes[index].failure.is_some();
            if self.setup.check.is_none() && under_way.iter().any(has_failed) {
                break None;
            }
            under_way.retain(|index| self.nodes[*index].hello.is_none() && !has_failed(index));
            let is_complete = under_way.is_empty() && unstarted.is_empty();
            if is_complete || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                break None;
            }
            if under_way.len() < MAX_LOGINS && !unstarted.is_empty() {
                continue;
            }
            if began.elapsed() >= STATUS_LINE_DELAY && io::stderr().is_terminal() {
                has_status_line = self.show_status_line(&under_way, began.elapsed()).is_ok();
            }
            self.receive_hellos()?;
            if let Some(signal) = self.signals.next_request_to_end() {
                break Some(signal);
            }
        };
        if has_status_line {
            let _ = write!(io::stderr(), "{ERASE_LINE}");
        }
        Ok(interruption)
    }

    fn show_status_line(&self, awaited: &[usize], elapsed: Duration) -> io::Result<()> {
        let names = text::names(awaited.iter().map(|&index| &*self.nodes[index].host.name));
        let seconds = elapsed.as_secs();
        write!(
            io::stderr(),
            "{ERASE_LINE}rmpirun: waiting for {names} ({seconds} s)"
        )
    }

    fn receive_hellos(&mut self) -> io::Result<()> {
        for index in self.wait(Some(Instant::now() + STATUS_LINE_INTERVAL))? {
            while let Some(message) = self.receive(index) {
                match message {
                    FromAgent::Hello(hello) => self.nodes[index].hello = Some(hello),
                    FromAgent::Failed(failure) => self.nodes[index].fail(&failure.message, ""),
                    _ => {}
                }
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
            connection.credit_bytes = LOGIN_WINDOW_BYTES;
        }
        if let Some(staged) = staged {
            connection.send_before_preamble(&staged.rmpirun);
        }
        node.login = Some(login);
        node.connection = Some(connection);
        node.last_heard = Instant::now();
        Ok(())
    }

    /// Waits, at most until `deadline`, and keeps up the heartbeats. Returns the nodes that may have messages, and
    /// those that have just timed out.
    pub fn wait(&mut self, deadline: Option<Instant>) -> io::Result<Vec<usize>> {
        let until = deadline.map_or(self.next_heartbeat, |deadline| {
            deadline.min(self.next_heartbeat)
        });
        let timeout = until.saturating_duration_since(Instant::now());
        system::wait(&mut self.poll, &mut self.events, Some(timeout))?;
        let tokens = self.events.iter().map(|event| event.token());
        let mut ready: Vec<usize> = tokens
            .filter(|token| *token != NOT_A_NODE)
            .map(usize::from)
            .collect();
        for &index in &ready {
            // A login would block if its standard error filled up.
            if let Some(login) = &mut self.nodes[index].login {
                login.read_stderr();
            }
        }
        let now = Instant::now();
        if now >= self.next_heartbeat {
            ready.extend(self.on_heartbeat(now));
        }
        Ok(ready)
    }

    /// Sends a heartbeat to each node, or gives it up if it has been silent for too long. Returns those given up.
    fn on_heartbeat(&mut self, now: Instant) -> Vec<usize> {
        let timeout = self.setup.peer_timeout;
        // If this process has itself been stopped for a while, the silence says nothing about the nodes.
        let was_stopped = now > self.next_heartbeat + 2 * timeout.heartbeat();
        self.next_heartbeat = now + timeout.heartbeat();
        let mut timed_out = Vec::new();
        for (index, node) in self.nodes.iter_mut().enumerate() {
            if node.connection.is_none() {
                continue;
            }
            if was_stopped {
                node.last_heard = now;
            } else if now > node.last_heard + timeout.silence() {
                node.on_timeout(timeout.silence());
                timed_out.push(index);
            } else {
                node.send_heartbeat();
            }
        }
        timed_out
    }

    /// The next message from a node. If there is none, the node may have a failure.
    pub fn receive(&mut self, index: usize) -> Option<FromAgent> {
        let node = &mut self.nodes[index];
        let program = match &self.staged {
            Some(staged) if !self.plan.remote.is_here(node.host) => &staged.program[..],
            _ => &[],
        };
        node.receive(&Opening {
            program,
            setup: &self.setup,
            own_path: &self.plan.own_path,
        })
    }

    /// Where several names have led to one node, moves all its ranks to the first agent, and dismisses the others.
    pub fn merge_aliases(&mut self) {
        let mut first_indices = HashMap::new();
        for index in 0..self.nodes.len() {
            let hello = self.nodes[index].hello.as_ref();
            let identity = hello.map(|hello| hello.identity.clone());
            let first = *first_indices.entry(identity).or_insert(index);
            if first != index {
                let ranks = std::mem::take(&mut self.nodes[index].ranks);
                self.nodes[first].ranks.extend(ranks);
                self.nodes[first].ranks.sort_unstable();
                self.nodes[index].connection = None;
            }
        }
    }

    /// Where each node of `ring` may be reached, with the address that ssh came in on first. An address that two
    /// nodes have, as docker0's, identifies neither and is left out.
    pub fn ring_addresses(&self, ring: &[usize]) -> Vec<Vec<SocketAddr>> {
        fn addresses_of(hello: &Hello) -> impl Iterator<Item = IpAddr> {
            hello.interfaces.iter().map(|it| it.network.addr())
        }
        let hellos = || {
            ring.iter()
                .filter_map(|&index| self.nodes[index].hello.as_deref())
        };
        let mut owners = HashMap::<IpAddr, usize>::new();
        for address in hellos().flat_map(addresses_of) {
            *owners.entry(address).or_default() += 1;
        }
        let reachable = |hello: &Hello| {
            let mut addresses: Vec<SocketAddr> = addresses_of(hello)
                .filter(|address| owners[address] == 1)
                .map(|address| SocketAddr::new(address, hello.port))
                .collect();
            addresses.sort_by_key(|address| Some(address.ip()) != hello.ssh_address);
            addresses
        };
        hellos().map(reachable).collect()
    }

    pub fn broadcast(&mut self, message: &ToAgent) {
        for node in &mut self.nodes {
            node.send(message);
        }
    }
}

impl Drop for Agents<'_> {
    fn drop(&mut self) {
        for node in &mut self.nodes {
            // A closed connection tells an agent to kill what is left, clean up and exit.
            node.connection = None;
            // A login that has not finished may have no agent yet to notice that.
            if let Some(login) = &mut node.login
                && node.hello.is_none()
            {
                login.terminate_group();
            }
        }
        let deadline = Instant::now() + CLEAN_UP_TIME;
        for login in self.nodes.iter_mut().filter_map(|node| node.login.as_mut()) {
            if login.wait_until(deadline).is_none() {
                login.terminate();
            }
        }
    }
}
