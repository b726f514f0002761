//! The launcher's connections to its agents: starting them, hearing from them, and noticing when one is lost.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token, unix::SourceFd};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setsid};
use rmpi_control::framing::Connection;
use rmpi_control::{MAX_LOCAL_RANKS, gate::Secret, system, text};

use crate::args::Args;
use crate::hosts::Host;
use crate::plan::{Plan, about};
use crate::protocol::{CHUNK_BYTES, FromAgent, Hello, PREAMBLE, Patience, Setup, ToAgent, release};
use crate::remote::{NOT_FOUND, Remote};
use crate::signals::{self, Signals};

/// Logins under way at once. More would only compete for this machine's cores.
const HANDSHAKES: usize = 32;
/// How much of ssh's own words is kept.
const MAX_WORDS_BYTES: usize = 2000;
/// When a terminal starts to show what the launch waits for.
const A_MOMENT: Duration = Duration::from_secs(1);
/// How long agents get to tidy up once their connections are closed.
const FAREWELL: Duration = Duration::from_secs(2);
/// Any token that is not a node's index.
pub const OTHER: Token = Token(usize::MAX);

pub struct Fleet<'a> {
    plan: &'a Plan,
    pub poll: Poll,
    events: Events,
    pub signals: Signals,
    pub nodes: Vec<Node<'a>>,
    setup: Setup,
    /// This executable and the program, if they are to be sent.
    staged: Option<(Vec<u8>, Vec<u8>)>,
    descriptor_limits: Option<(u64, u64)>,
    next_heartbeat: Instant,
}

pub struct Node<'a> {
    pub host: &'a Host,
    pub ranks: Vec<usize>,
    pub hello: Option<Box<Hello>>,
    /// Why it is lost.
    pub failure: Option<String>,
    connection: Option<Connection>,
    child: Option<Child>,
    /// What `child` has printed on standard error.
    words: Vec<u8>,
    /// How much of the program it has been sent, until the setup has followed.
    staged_bytes: Option<usize>,
    last_heard: Instant,
}

impl Node<'_> {
    pub fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    pub fn send(&mut self, message: &ToAgent) {
        if let Some(connection) = &mut self.connection {
            connection.send(message);
        }
    }

    fn read_words(&mut self) {
        if let Some(stderr) = self.child.as_mut().and_then(|child| child.stderr.as_mut()) {
            let _ = stderr.take(1 << 20).read_to_end(&mut self.words);
            self.words
                .drain(..self.words.len().saturating_sub(MAX_WORDS_BYTES));
        }
    }

    /// Gives the node up, for `reason` and whatever its login has said.
    fn lose(&mut self, reason: &str, advice: &str) {
        self.read_words();
        let banner = self
            .connection
            .take()
            .map(|connection| connection.banner().to_vec())
            .unwrap_or_default();
        let said = [
            &banner[banner.len().saturating_sub(MAX_WORDS_BYTES)..],
            &self.words,
        ]
        .concat();
        let said =
            String::from_utf8_lossy(&said).replace(|c: char| c.is_control() && c != '\n', "");
        let lines = [reason]
            .into_iter()
            .chain(said.lines())
            .chain([advice])
            .filter(|line| !line.trim().is_empty());
        self.failure = Some(lines.collect::<Vec<_>>().join("\n  "));
    }

    /// The login's exit status, if it ends by `deadline`.
    fn status_by(&mut self, deadline: Instant) -> Option<std::process::ExitStatus> {
        let (child, mut pause) = (self.child.as_mut()?, Duration::from_micros(50));
        while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(pause);
            pause = (pause + pause / 4).min(Duration::from_millis(10));
        }
        child.try_wait().ok()?
    }
}

impl<'a> Fleet<'a> {
    pub fn new(plan: &'a Plan, args: &Args) -> io::Result<Self> {
        use Signal::*;
        let poll = Poll::new()?;
        let caught = [
            SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGHUP,
        ];
        let is_wanted = |&signal: &Signal| signal != SIGHUP || !signals::is_under_nohup();
        let signals = Signals::catch(caught.into_iter().filter(is_wanted), poll.registry(), OTHER)?;
        signals::restore_default(SIGCHLD);
        let mut ranks = vec![Vec::new(); plan.hosts.len()];
        plan.placement
            .iter()
            .enumerate()
            .for_each(|(rank, &host)| ranks[host].push(rank));
        let used = plan
            .hosts
            .iter()
            .zip(ranks)
            .filter(|(_, ranks)| args.check || !ranks.is_empty());
        let now = Instant::now();
        let node = |(host, ranks)| Node {
            host,
            ranks,
            hello: None,
            failure: None,
            connection: None,
            child: None,
            words: Vec::new(),
            staged_bytes: Some(0),
            last_heard: now,
        };
        let nodes: Vec<Node> = used.map(node).collect();
        if let Some(node) = nodes.iter().find(|node| node.ranks.len() > MAX_LOCAL_RANKS) {
            let words = format!(
                "{} would get {} ranks, but a node's limit is {MAX_LOCAL_RANKS}",
                node.host.name,
                node.ranks.len()
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, words));
        }
        let setup = Setup {
            secret: Secret::generate()?,
            patience: Patience(args.peer_timeout),
            listens: nodes.len() > 1,
            port_range: plan.settings.port_range,
            control_net: args.control_net.clone(),
            data_net: plan.settings.data_net.clone().filter(|_| args.check),
            examines: args.check,
        };
        let read = |path: &std::path::Path| std::fs::read(path).map_err(about("--stage", path));
        let program = || plan.staged_program.as_deref().map_or(Ok(Vec::new()), read);
        let staged = if args.stage {
            Some((read(&plan.own_path)?, program()?))
        } else {
            None
        };
        let descriptor_limits = system::raise_limit(Resource::RLIMIT_NOFILE);
        Ok(Self {
            plan,
            poll,
            events: Events::with_capacity(1024),
            signals,
            nodes,
            setup,
            staged,
            descriptor_limits,
            next_heartbeat: now,
        })
    }

    /// Starts every agent and waits for its hello. Unless the hosts are only examined, the first failure ends the
    /// wait. So do `deadline`, and a signal to stop, which is returned.
    pub fn gather(&mut self, deadline: Option<Instant>) -> io::Result<Option<Signal>> {
        let (began, mut started, mut under_way, mut has_shown) =
            (Instant::now(), 0, Vec::new(), false);
        let outcome = loop {
            while under_way.len() < HANDSHAKES && started < self.nodes.len() {
                if let Err(error) = self.start(started) {
                    self.nodes[started].lose(&error.to_string(), "");
                }
                under_way.push(started);
                started += 1;
            }
            if !self.setup.examines
                && under_way
                    .iter()
                    .any(|&index| self.nodes[index].failure.is_some())
            {
                break None;
            }
            under_way.retain(|&index| {
                self.nodes[index].hello.is_none() && self.nodes[index].failure.is_none()
            });
            if under_way.is_empty() && started == self.nodes.len()
                || deadline.is_some_and(|it| it <= Instant::now())
            {
                break None;
            } else if under_way.len() < HANDSHAKES && started < self.nodes.len() {
                continue;
            }
            if began.elapsed() >= A_MOMENT && io::stderr().is_terminal() {
                let names =
                    text::names(under_way.iter().map(|&index| &*self.nodes[index].host.name));
                has_shown = write!(
                    io::stderr(),
                    "\r\x1b[Krmpirun: waiting for {names} ({} s)",
                    began.elapsed().as_secs()
                )
                .is_ok();
            }
            for index in self.wait(Some(Instant::now() + A_MOMENT / 4))? {
                while let Some(message) = self.receive(index) {
                    match message {
                        FromAgent::Hello(hello) => self.nodes[index].hello = Some(hello),
                        FromAgent::Failed(failure) => self.nodes[index].lose(&failure.message, ""),
                        _ => {}
                    }
                }
            }
            if let Some(signal) = std::iter::from_fn(|| self.signals.next())
                .find(|&signal| signals::is_request_to_end(signal))
            {
                break Some(signal);
            }
        };
        if has_shown {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
        Ok(outcome)
    }

    fn start(&mut self, index: usize) -> io::Result<()> {
        let node = &mut self.nodes[index];
        let own_bytes = self
            .staged
            .as_ref()
            .map(|(own, _)| own)
            .filter(|_| !self.plan.remote.is_here(node.host));
        let mut command =
            self.plan
                .remote
                .command(node.host, &self.plan.own_path, own_bytes.map(Vec::len));
        tracing::debug!(?command, "starting an agent");
        let limits = self.descriptor_limits;
        // In a session of its own, ssh cannot prompt, and the terminal's signals reach only the launcher.
        let prepare = move || {
            setsid().and_then(|_| {
                limits.map_or(Ok(()), |(soft, hard)| {
                    setrlimit(Resource::RLIMIT_NOFILE, soft, hard)
                })
            })
        };
        // SAFETY: those are system calls.
        unsafe { signals::tether(&mut command, Signal::SIGTERM, prepare) };
        let spawned = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let child = node.child.insert(spawned.map_err(|error| {
            io::Error::other(format!(
                "cannot run {}: {error}",
                command.get_program().display()
            ))
        })?);
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), &child.stderr)
        else {
            return Ok(());
        };
        system::set_nonblocking(stderr)?;
        self.poll.registry().register(
            &mut SourceFd(&stderr.as_raw_fd()),
            Token(index),
            Interest::READABLE,
        )?;
        let connection = node.connection.insert(Connection::new(
            stdout.into(),
            Some(stdin.into()),
            PREAMBLE,
        )?);
        connection.register(self.poll.registry(), Token(index))?;
        if matches!(self.plan.remote, Remote::GridEngine) {
            // qrsh hangs for good once its far end has more input than a pipe holds.
            connection.allowance = CHUNK_BYTES;
        }
        if let Some(own_bytes) = own_bytes {
            connection.hold_behind(own_bytes);
        }
        node.last_heard = Instant::now();
        Ok(())
    }

    /// Waits, at most until `deadline`, and keeps up the heartbeats. Returns the nodes that have news, or are lost.
    pub fn wait(&mut self, deadline: Option<Instant>) -> io::Result<Vec<usize>> {
        let until = deadline.map_or(self.next_heartbeat, |deadline| {
            deadline.min(self.next_heartbeat)
        });
        system::wait(
            &mut self.poll,
            &mut self.events,
            Some(until.saturating_duration_since(Instant::now())),
        )?;
        let mut ready: Vec<usize> = self
            .events
            .iter()
            .map(|event| event.token())
            .filter(|token| *token != OTHER)
            .map(|token| token.0)
            .collect();
        ready
            .iter()
            .for_each(|&index| self.nodes[index].read_words());
        let (now, patience) = (Instant::now(), self.setup.patience);
        if now < self.next_heartbeat {
            return Ok(ready);
        }
        // If this process was stopped, the silence was its own.
        let was_away = now > self.next_heartbeat + 2 * patience.heartbeat();
        self.next_heartbeat = now + patience.heartbeat();
        for (index, node) in self
            .nodes
            .iter_mut()
            .enumerate()
            .filter(|(_, node)| node.is_connected())
        {
            if was_away {
                node.last_heard = now;
            } else if now > node.last_heard + patience.silence() {
                let state = if node.hello.is_some() {
                    "it is frozen or cut off"
                } else {
                    "the login does not finish"
                };
                node.lose(
                    &format!("no answer for {:.0?}: {state}", patience.silence()),
                    "If it is only slow, raise --peer-timeout.",
                );
                node.child.iter_mut().for_each(|child| drop(child.kill()));
                ready.push(index);
            } else if node.staged_bytes.is_none() {
                node.send(&ToAgent::Heartbeat);
            }
        }
        Ok(ready)
    }

    /// The next message from a node. If there is none, it may have a failure.
    pub fn receive(&mut self, index: usize) -> Option<FromAgent> {
        let own_path = self.plan.own_path.display();
        let node = &mut self.nodes[index];
        let connection = node.connection.as_mut()?;
        let unsent_before = connection.unsent_bytes();
        let version = connection.version();
        connection.flush();
        if node.hello.is_none() && connection.unsent_bytes() < unsent_before {
            node.last_heard = Instant::now();
        }
        match version {
            Ok(Some(version)) if version != PREAMBLE.version => {
                let reason = format!(
                    "{own_path} is version {} there, but {} here",
                    release(version),
                    release(PREAMBLE.version)
                );
                node.lose(&reason, "Install one version everywhere, or pass --stage.");
                return None;
            }
            Ok(Some(_)) => {
                let program = self
                    .staged
                    .as_ref()
                    .filter(|_| !self.plan.remote.is_here(node.host))
                    .map_or(&[][..], |(_, program)| program);
                while let Some(sent) = node
                    .staged_bytes
                    .filter(|_| connection.unsent_bytes() < CHUNK_BYTES)
                {
                    let chunk = program[sent..].chunks(CHUNK_BYTES).next();
                    node.staged_bytes = chunk.map(|chunk| sent + chunk.len());
                    connection.send(&chunk.map_or_else(
                        || ToAgent::Setup(self.setup.clone()),
                        |chunk| ToAgent::Stage(chunk.to_vec()),
                    ));
                }
            }
            _ => {}
        }
        match version.and_then(|_| connection.receive()) {
            Ok(message) => {
                if let Some(FromAgent::Read(bytes)) = message {
                    connection.allowance = connection.allowance.saturating_add(bytes);
                }
                return message.inspect(|_| node.last_heard = Instant::now());
            }
            Err(error) => match node.status_by(Instant::now() + A_MOMENT / 2) {
                status if node.hello.is_some() => node.lose(
                    &format!(
                        "its agent is gone ({})",
                        status.map_or(error.to_string(), |it| it.to_string())
                    ),
                    "",
                ),
                Some(status) if status.code() == Some(NOT_FOUND) => {
                    node.lose(
                        &format!("rmpirun is neither at {own_path} nor in PATH there"),
                        "Install it there, or pass --stage.",
                    );
                }
                status => {
                    let reason = format!(
                        "cannot start an agent ({})",
                        status.map_or(error.to_string(), |it| it.to_string())
                    );
                    node.lose(
                        &reason,
                        "Check the host's name, and that logging in to it asks no question.",
                    );
                }
            },
        }
        None
    }

    /// Leaves one agent on each node, however many names the node was given.
    pub fn merge_aliases(&mut self) {
        let mut firsts = HashMap::new();
        for index in 0..self.nodes.len() {
            let identity = self.nodes[index]
                .hello
                .as_ref()
                .map(|hello| hello.identity.clone());
            let first = *firsts.entry(identity).or_insert(index);
            if first != index {
                let ranks = std::mem::take(&mut self.nodes[index].ranks);
                self.nodes[first].ranks.extend(ranks);
                self.nodes[first].ranks.sort_unstable();
                self.nodes[index].connection = None;
            }
        }
    }

    /// Where each node may be reached, the likeliest first. An address that two nodes claim, as docker0's, is useless.
    pub fn ring_addresses(&self, ring: &[usize]) -> Vec<Vec<SocketAddr>> {
        let hellos = || {
            ring.iter()
                .filter_map(|&index| self.nodes[index].hello.as_ref())
        };
        let own = |hello: &'_ Hello| {
            hello
                .interfaces
                .iter()
                .map(|interface| interface.network.addr())
                .collect::<Vec<_>>()
        };
        let mut claims = HashMap::<IpAddr, usize>::new();
        hellos()
            .flat_map(|hello| own(hello))
            .for_each(|address| *claims.entry(address).or_default() += 1);
        let reachable = |hello: &Hello| {
            let mut addresses: Vec<IpAddr> = own(hello)
                .into_iter()
                .filter(|address| claims[address] == 1)
                .collect();
            addresses.sort_by_key(|&address| Some(address) != hello.ssh_address);
            addresses
                .into_iter()
                .map(|address| SocketAddr::new(address, hello.port))
                .collect()
        };
        hellos().map(|hello| reachable(hello)).collect()
    }

    pub fn broadcast(&mut self, message: &ToAgent) {
        self.nodes.iter_mut().for_each(|node| node.send(message));
    }
}

impl Drop for Fleet<'_> {
    /// A closed connection tells an agent to kill what is left, tidy up and go.
    fn drop(&mut self) {
        for node in &mut self.nodes {
            node.connection = None;
            if let (None, Some(child)) = (&node.hello, &mut node.child)
                && matches!(child.try_wait(), Ok(None))
            {
                let _ = nix::sys::signal::killpg(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
            }
        }
        let deadline = Instant::now() + FAREWELL;
        for node in &mut self.nodes {
            if let (None, Some(child)) = (node.status_by(deadline), &node.child) {
                let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
            }
        }
    }
}
