//! The launcher's daemon on one node. It starts the ranks, forwards their streams, and joins the ring.
//!
//! Its standard input and output connect it to the launcher, or in a Slurm job step TCP does. When that connection closes
//! or falls silent, it kills the ranks and exits.

mod binding;
mod call_back;
mod connector;
mod core_file;
mod exchange;
mod inventory;
mod mpich;
mod node;
mod other_mpi;
mod ranks;
mod ring;
mod source;
mod spawn;
mod stage;
mod stall;
mod stdio;
mod subreaper;
mod termination;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Events, Poll};
use nix::sys::resource::Resource;
use nix::sys::signal::Signal;
use rmpi_control::framing::Connection;
use rmpi_control::message::Failure;
use rmpi_control::{network, system};

use self::node::Node;
use self::ring::Ring;
use self::source::Source;
use self::subreaper::Role;
use crate::machine::Machine;
use crate::protocol::{
    FromAgent, PREAMBLE, PeerTimeout, READ_REPORT_BYTES, RingMessage, Setup, Start, ToAgent,
};
use crate::remote::CALL_BACK_OPTION;
use crate::signals::{self, Signals};

/// The timeout until [`Setup`] brings the user's.
const INITIAL_PEER_TIMEOUT: PeerTimeout = PeerTimeout(Duration::from_secs(120));

/// `argument` is [`CALL_BACK_OPTION`], or the folder that holds this executable if `--stage` has sent it here.
pub fn main(argument: Option<&OsString>) -> ExitCode {
    let calls_back = argument.is_some_and(|argument| argument == CALL_BACK_OPTION);
    let stage_folder = argument.filter(|_| !calls_back).map(PathBuf::from);
    let status = subreaper::fork_agent().and_then(|role| match role {
        Role::Agent => Agent::new(stage_folder.clone(), calls_back)?
            .serve()
            .map(|()| 0),
        Role::Subreaper { agent_status } => Ok(agent_status),
    });
    // Both processes clean up, since either may be the only one left.
    subreaper::kill_descendants();
    if let Some(folder) = &stage_folder {
        stage::remove(folder);
    }
    match status {
        Ok(status) => ExitCode::from(status),
        Err(error) => {
            let message = system::explain(&error);
            // The launcher takes anything on a job step's standard output to mean that an agent will not call.
            let _ = if calls_back {
                writeln!(io::stdout(), "{message}")
            } else {
                writeln!(io::stderr(), "rmpirun --agent: {message}")
            };
            ExitCode::FAILURE
        }
    }
}

struct Agent {
    poll: Poll,
    signals: Signals,
    launcher: Connection,
    peer_timeout: PeerTimeout,
    last_heard: Instant,
    next_heartbeat: Instant,
    is_paused: bool,
    stage_folder: Option<PathBuf>,
    /// From `Setup` until `Start`.
    prepared: Option<Prepared>,
    /// From `Start` on.
    node: Option<Node>,
}

struct Prepared {
    setup: Setup,
    ring_listener: Option<TcpListener>,
    machine: Machine,
}

impl Agent {
    fn new(stage_folder: Option<PathBuf>, calls_back: bool) -> io::Result<Self> {
        // Ranks inherit this, and sshd often leaves the soft limit far below the hard one.
        system::raise_limit(Resource::RLIMIT_MEMLOCK);
        let mut poll = Poll::new()?;
        let caught = [
            Signal::SIGCHLD,
            Signal::SIGTERM,
            Signal::SIGINT,
            Signal::SIGHUP,
            Signal::SIGQUIT,
        ];
        let signals = Signals::catch(caught, poll.registry(), Source::Other.token())?;
        let launcher = if calls_back {
            call_back::connect(&mut poll, Source::Other.token())?
        } else {
            let input = io::stdin().as_fd().try_clone_to_owned()?;
            let output = io::stdout().as_fd().try_clone_to_owned()?;
            let streams = Connection::new(input, Some(output), PREAMBLE)?;
            streams.register(poll.registry(), Source::Other.token())?;
            streams
        };
        let now = Instant::now();
        Ok(Self {
            poll,
            signals,
            launcher,
            peer_timeout: INITIAL_PEER_TIMEOUT,
            last_heard: now,
            next_heartbeat: now,
            is_paused: false,
            stage_folder,
            prepared: None,
            node: None,
        })
    }

    /// Returns when the launcher has gone, or a signal asks the agent to end.
    fn serve(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        while self.read_signals() && self.progress(&events) {
            let node_due = self.node.as_ref().and_then(Node::due);
            let due = node_due.map_or(self.next_heartbeat, |due| due.min(self.next_heartbeat));
            let timeout = due.saturating_duration_since(Instant::now());
            system::wait(&mut self.poll, &mut events, Some(timeout))?;
        }
        Ok(())
    }

    /// Says whether the agent may go on.
    fn read_signals(&mut self) -> bool {
        while let Some(signal) = self.signals.next() {
            if signals::is_request_to_end(signal) {
                return false;
            }
            // `scancel` signals the agents of all nodes at once, and one table is enough.
            if signal == Signal::SIGQUIT && self.node.as_ref().is_some_and(Node::is_first) {
                self.launcher.queue(&FromAgent::Quit);
            }
        }
        true
    }

    /// Deals with all that has happened, and says whether the launcher is still there.
    fn progress(&mut self, events: &Events) -> bool {
        self.launcher.flush();
        if self.read_launcher().is_err() {
            return false;
        }
        let now = Instant::now();
        self.keep_heartbeat(now);
        if let Some(node) = &mut self.node {
            node.progress(events, self.poll.registry(), &mut self.launcher);
        }
        self.launcher.flush();
        now < self.last_heard + self.peer_timeout.silence()
    }

    /// Handles the launcher's messages. An error means that its connection has ended.
    fn read_launcher(&mut self) -> io::Result<()> {
        while let Some(message) = self.launcher.receive()? {
            self.last_heard = Instant::now();
            if let Err(error) = self.on_message(message) {
                self.launcher.queue(&FromAgent::Failed(Failure {
                    message: system::explain(&error),
                    is_echo: false,
                }));
            }
        }
        if self.launcher.bytes_read >= READ_REPORT_BYTES {
            let bytes = std::mem::take(&mut self.launcher.bytes_read);
            self.launcher.queue(&FromAgent::Read(bytes));
        }
        Ok(())
    }

    fn keep_heartbeat(&mut self, now: Instant) {
        let interval = self.peer_timeout.heartbeat();
        // Restart the timeouts if the job is paused, or if this process has itself been stopped for a while: in
        // neither case does the silence mean that a peer is lost.
        let was_stopped = now > self.next_heartbeat + 2 * interval;
        if self.is_paused || was_stopped {
            self.last_heard = now;
            if let Some(node) = &mut self.node {
                node.ring.last_heard = now;
            }
        }
        // `Setup` may have shortened the interval since the next heartbeat was planned.
        let is_planned_too_late = self.next_heartbeat > now + interval;
        if now >= self.next_heartbeat || is_planned_too_late {
            self.next_heartbeat = now + interval;
            if let Some(node) = &mut self.node {
                node.ring.send(RingMessage::Heartbeat);
            }
            if !self.is_paused {
                self.launcher.queue(&FromAgent::Heartbeat);
            }
        }
    }

    fn on_message(&mut self, message: ToAgent) -> io::Result<()> {
        match message {
            ToAgent::Stage { program, chunk } => {
                return stage::append(self.stage_folder.as_deref(), program, &chunk);
            }
            ToAgent::Setup(setup) => return self.on_setup(setup).map_err(io::Error::other),
            ToAgent::Start(start) => return self.on_start(*start),
            ToAgent::Ping { launcher_ns } => self.launcher.send(&FromAgent::Clock {
                launcher_ns,
                node_ns: system::clock_ns(),
            }),
            ToAgent::Pause => self.is_paused = true,
            ToAgent::Resume => self.is_paused = false,
            _ => {}
        }
        if let Some(node) = &mut self.node {
            node.on_launcher_message(message);
        }
        Ok(())
    }

    fn on_setup(&mut self, setup: Setup) -> Result<(), String> {
        let (ring_listener, port) = if setup.listens {
            let (listener, port) = network::listen(None, setup.port_range)?;
            (Some(listener), port)
        } else {
            (None, 0)
        };
        let machine = Machine::read();
        let hello = inventory::hello(&setup, port, machine.size())?;
        self.launcher.queue(&FromAgent::Hello(hello.into()));
        self.peer_timeout = setup.peer_timeout;
        self.prepared = Some(Prepared {
            setup,
            ring_listener,
            machine,
        });
        Ok(())
    }

    fn on_start(&mut self, start: Start) -> io::Result<()> {
        let Some(Prepared {
            setup,
            ring_listener,
            machine,
        }) = self.prepared.take()
        else {
            return Err(io::Error::other(
                "the launcher broke the protocol: Start must come once, after Setup",
            ));
        };
        let registry = self.poll.registry();
        let ring = Ring::new(
            ring_listener,
            registry,
            Source::Other.token(),
            &setup,
            &start,
        )?;
        // The node is kept even if a rank fails to start, so that those before it are reaped and reported.
        let node = self.node.insert(Node::new(start, &setup, ring, registry));
        node.start_ranks(
            &machine,
            self.stage_folder.as_deref(),
            registry,
            &mut self.launcher,
        )
    }
}
