//! All the launcher's agents: waiting for their messages, and noticing when one falls silent.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use nix::sys::resource::Resource;
use nix::sys::signal::{SigSet, Signal};
use rmpi_control::system::{self, Limit};
use rmpi_control::{MAX_LOCAL_RANKS, gate::Secret};

use super::node::{Node, Opening};
use super::step::Step;
use crate::args::Args;
use crate::placement::Placement;
use crate::plan::Plan;
use crate::protocol::{FromAgent, Hello, PeerTimeout, Setup, ToAgent};
use crate::signals::{self, Signals};
use crate::{file_error, usage_error};

/// How long agents get to clean up once their connections are closed.
const CLEAN_UP_TIME: Duration = Duration::from_secs(2);
/// The token of signals, of job steps and of the launcher's own threads. Every other token is a node's index.
pub const NOT_A_NODE: Token = Token(usize::MAX);

pub struct Agents<'a> {
    pub(super) plan: &'a Plan,
    pub poll: Poll,
    events: Events,
    pub signals: Signals,
    pub nodes: Vec<Node<'a>>,
    pub(super) steps: Vec<Step>,
    pub(super) setup: Setup,
    pub(super) staged: Option<Staged>,
    pub(super) descriptor_limit: Option<Limit>,
    next_heartbeat: Instant,
}

/// The files that `--stage` sends to every host but this one.
pub(super) struct Staged {
    pub rmpirun: Vec<u8>,
    programs: Vec<Vec<u8>>,
}

impl Staged {
    fn read(plan: &Plan) -> io::Result<Self> {
        let read = |path: &Path| std::fs::read(path).map_err(file_error("--stage", path));
        Ok(Self {
            rmpirun: read(&plan.own_path)?,
            programs: plan
                .staged_programs
                .iter()
                .map(|path| read(path))
                .collect::<Result<_, _>>()?,
        })
    }
}

/// A node for each host that has ranks, or that may get some once its size is known, or with `--check` for every host.
fn nodes_of<'a>(plan: &'a Plan, args: &Args) -> Vec<Node<'a>> {
    let hosts = &plan.placer.hosts;
    let mut is_needed = vec![args.check || plan.placer.needs_sizes(); hosts.len()];
    for &host in &plan.placement.hosts {
        is_needed[host] = true;
    }
    let needed = hosts.iter().zip(0..).filter(|&(_, index)| is_needed[index]);
    needed.map(|(host, index)| Node::new(host, index)).collect()
}

fn catch_signals(poll: &Poll) -> io::Result<Signals> {
    use Signal::*;
    let mut caught = vec![SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
    if !signals::is_under_nohup() {
        caught.push(SIGHUP);
    }
    // With SIGCHLD ignored, the kernel would discard the logins' exit statuses.
    signals::restore_default(SIGCHLD);
    // A write past `ulimit -f` is then an error that can be explained.
    SigSet::from(SIGXFSZ).thread_block()?;
    Signals::catch(caught, poll.registry(), NOT_A_NODE)
}

impl<'a> Agents<'a> {
    pub fn new(plan: &'a Plan, args: &Args) -> io::Result<Self> {
        let poll = Poll::new()?;
        let signals = catch_signals(&poll)?;
        let nodes = nodes_of(plan, args);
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
            steps: Vec::new(),
            setup,
            staged: args.stage.then(|| Staged::read(plan)).transpose()?,
            descriptor_limit: system::raise_limit(Resource::RLIMIT_NOFILE),
            next_heartbeat: Instant::now(),
        })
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
        for step in &mut self.steps {
            step.login.read_stderr();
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
        let programs = match &self.staged {
            Some(staged) if !self.plan.remote.is_here(node.host) => &staged.programs[..],
            _ => &[],
        };
        node.receive(&Opening {
            programs,
            setup: &self.setup,
            own_path: &self.plan.own_path,
        })
    }

    /// Gives each node its ranks, once all have said hello. Where several names have led to one node, the first agent gets
    /// them all. Agents without ranks are dismissed.
    pub fn place_ranks(&mut self) -> io::Result<Placement> {
        let mut by_identity = HashMap::new();
        let mut by_host = HashMap::new();
        for (index, node) in self.nodes.iter().enumerate() {
            if let Some(hello) = &node.hello {
                let first = *by_identity.entry(&hello.identity).or_insert(index);
                by_host.insert(node.host_index, (first, hello.size));
            }
        }
        let size_of = |host| by_host.get(&host).map(|&(_, size)| size);
        let placement = self.plan.placer.place(&size_of).map_err(usage_error)?;
        for (rank, host) in placement.hosts.iter().enumerate() {
            let (node, _) = by_host[host];
            self.nodes[node].ranks.push(rank);
        }
        for node in &mut self.nodes {
            if node.ranks.is_empty() {
                node.connection = None;
            } else if node.ranks.len() > MAX_LOCAL_RANKS {
                return Err(usage_error(format!(
                    "{} would get {} ranks, but a node's limit is {MAX_LOCAL_RANKS}",
                    node.host.name,
                    node.ranks.len()
                )));
            }
        }
        Ok(placement)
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
        for step in &mut self.steps {
            if step
                .nodes
                .iter()
                .any(|&index| self.nodes[index].hello.is_none())
            {
                step.login.terminate_group();
            }
        }
        let deadline = Instant::now() + CLEAN_UP_TIME;
        let logins = self.nodes.iter_mut().filter_map(|node| node.login.as_mut());
        for login in logins.chain(self.steps.iter_mut().map(|step| &mut step.login)) {
            if login.wait_until(deadline).is_none() {
                login.terminate();
            }
        }
    }
}
