//! The launcher's deputy on one node. It starts the ranks, carries their streams, and joins the ring.
//!
//! Its standard input and output are its lifeline: when they close or fall silent, it kills the ranks and leaves.

mod binding;
mod meeting;
mod node;
mod ranks;
mod ring;
mod survey;
mod warden;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Events, Poll, Token};
use nix::sys::resource::Resource;
use nix::sys::signal::Signal;
use rmpi_control::framing::Connection;
use rmpi_control::message::Failure;
use rmpi_control::{network, system};

use self::node::Node;
use self::ring::{Ring, RingMessage};
use crate::protocol::{CHUNK_BYTES, FromAgent, PREAMBLE, Patience, Setup, ToAgent};
use crate::signals::{self, Signals};

/// Until the setup says otherwise.
const FIRST_PATIENCE: Patience = Patience(Duration::from_secs(120));

/// What an event is about. Whatever is cheap to look at on every turn is `Other`.
enum Source {
    Other,
    Bootstrap(usize),
    Pipe(usize),
}

impl Source {
    fn token(self) -> Token {
        Token(match self {
            Self::Other => 0,
            Self::Bootstrap(index) => 2 * index + 1,
            Self::Pipe(index) => 2 * index + 2,
        })
    }

    fn of(Token(number): Token) -> Self {
        match number {
            0 => Self::Other,
            _ if number % 2 == 1 => Self::Bootstrap(number / 2),
            _ => Self::Pipe(number / 2 - 1),
        }
    }
}

/// `stage` is the folder that holds this executable, if that was sent here.
pub fn main(stage: Option<PathBuf>) -> ExitCode {
    let status = warden::split()
        .and_then(|status| status.map_or_else(|| Agent::serve(stage.as_deref()).map(|()| 0), Ok));
    warden::kill_descendants();
    if let Some(stage) = stage.filter(|stage| {
        std::env::current_exe()
            .is_ok_and(|own| own.parent() == stage.canonicalize().ok().as_deref())
    }) {
        let _ = std::fs::remove_dir_all(stage);
    }
    status.map_or_else(
        |error| {
            let _ = writeln!(io::stderr(), "rmpirun --agent: {error}");
            ExitCode::FAILURE
        },
        ExitCode::from,
    )
}

struct Agent<'a> {
    poll: Poll,
    launcher: Connection,
    last_heard: Instant,
    next_heartbeat: Instant,
    is_paused: bool,
    stage: Option<&'a Path>,
    staged_program: Option<File>,
    setup: Option<(Setup, Option<TcpListener>)>,
    node: Option<Node>,
}

impl<'a> Agent<'a> {
    fn serve(stage: Option<&'a Path>) -> io::Result<()> {
        // Ranks inherit this, and sshd often leaves the soft limit far below the hard one.
        system::raise_limit(Resource::RLIMIT_MEMLOCK);
        let poll = Poll::new()?;
        let mut signals = Signals::catch(
            [
                Signal::SIGCHLD,
                Signal::SIGTERM,
                Signal::SIGINT,
                Signal::SIGHUP,
            ],
            poll.registry(),
            Source::Other.token(),
        )?;
        let (input, output) = (
            io::stdin().as_fd().try_clone_to_owned()?,
            io::stdout().as_fd().try_clone_to_owned()?,
        );
        let launcher = Connection::new(input, Some(output), PREAMBLE)?;
        launcher.register(poll.registry(), Source::Other.token())?;
        let now = Instant::now();
        let mut agent = Self {
            poll,
            launcher,
            last_heard: now,
            next_heartbeat: now,
            is_paused: false,
            stage,
            staged_program: None,
            setup: None,
            node: None,
        };
        let mut events = Events::with_capacity(256);
        while !std::iter::from_fn(|| signals.next()).any(signals::is_request_to_end)
            && agent.turn(&events)
        {
            let due = agent
                .node
                .as_ref()
                .and_then(Node::due)
                .map_or(agent.next_heartbeat, |due| due.min(agent.next_heartbeat));
            system::wait(
                &mut agent.poll,
                &mut events,
                Some(due.saturating_duration_since(Instant::now())),
            )?;
        }
        Ok(())
    }

    /// Deals with all that has happened, and says whether the launcher is still there.
    fn turn(&mut self, events: &Events) -> bool {
        self.launcher.flush();
        loop {
            match self.launcher.receive() {
                Ok(Some(message)) => {
                    self.last_heard = Instant::now();
                    if let Err(error) = self.obey(message) {
                        self.launcher.queue(&FromAgent::Failed(Failure {
                            message: error.to_string(),
                            is_echo: false,
                        }));
                    }
                }
                Ok(None) => break,
                Err(_) => return false,
            }
        }
        if self.launcher.bytes_read >= CHUNK_BYTES / 2 {
            let bytes = std::mem::take(&mut self.launcher.bytes_read);
            self.launcher.queue(&FromAgent::Read(bytes));
        }
        let setup = self
            .node
            .as_ref()
            .map(|node| &node.setup)
            .or(self.setup.as_ref().map(|(setup, _)| setup));
        let (now, patience) = (
            Instant::now(),
            setup.map_or(FIRST_PATIENCE, |setup| setup.patience),
        );
        // Silence counts only while this process is awake to hear it broken, and the job is not paused.
        if self.is_paused || now > self.next_heartbeat + 2 * patience.heartbeat() {
            self.last_heard = now;
            self.node
                .iter_mut()
                .for_each(|node| node.ring.last_heard = now);
        }
        if now >= self.next_heartbeat || self.next_heartbeat > now + patience.heartbeat() {
            self.next_heartbeat = now + patience.heartbeat();
            self.node
                .iter_mut()
                .for_each(|node| node.ring.send(RingMessage::Heartbeat));
            if !self.is_paused {
                self.launcher.queue(&FromAgent::Heartbeat);
            }
        }
        if let Some(node) = &mut self.node {
            node.turn(events, &self.poll, &mut self.launcher);
        }
        self.launcher.flush();
        now < self.last_heard + patience.silence()
    }

    fn obey(&mut self, message: ToAgent) -> io::Result<()> {
        let staged_path = self.stage.map(|stage| stage.join("program"));
        match message {
            ToAgent::Stage(bytes) => {
                let create = || {
                    File::options()
                        .write(true)
                        .create_new(true)
                        .mode(0o700)
                        .open(staged_path.unwrap_or_default())
                };
                let written = self
                    .staged_program
                    .take()
                    .map_or_else(create, Ok)
                    .and_then(|file| self.staged_program.insert(file).write_all(&bytes));
                written.map_err(|error| {
                    io::Error::other(format!(
                        "--stage: cannot store the program: {error}\n  Set TMPDIR there to a roomier place."
                    ))
                })?;
            }
            ToAgent::Setup(setup) => {
                let listening = setup
                    .listens
                    .then(|| network::listen(None, setup.port_range))
                    .transpose();
                let (listener, port) = listening.map_err(io::Error::other)?.unzip();
                self.launcher.queue(&FromAgent::Hello(
                    survey::hello(&setup, port.unwrap_or(0))
                        .map_err(io::Error::other)?
                        .into(),
                ));
                self.setup = Some((setup, listener));
            }
            ToAgent::Start(start) => {
                let (setup, listener) = self.setup.take().ok_or(io::ErrorKind::InvalidData)?;
                // A file that is open for writing cannot be run.
                let mut staged = self.staged_program.take().and(staged_path);
                if let (Some(path), Some(name)) = (
                    &mut staged,
                    Path::new(&start.program.path)
                        .file_name()
                        .filter(|name| *name != "rmpirun"),
                ) {
                    std::fs::rename(&*path, path.with_file_name(name))
                        .map(|()| path.set_file_name(name))?;
                }
                let ring = Ring::new(
                    listener,
                    self.poll.registry(),
                    Source::Other.token(),
                    &setup,
                    &start,
                )?;
                let node = self.node.insert(Node::new(*start, setup, ring));
                // Starting many ranks takes a while, so the launcher hears from this node meanwhile.
                let mut tell = |message: FromAgent| self.launcher.send(&message);
                node.ranks.start(
                    &node.start,
                    staged.as_deref(),
                    &mut node.roster,
                    self.poll.registry(),
                    &mut tell,
                )?;
            }
            ToAgent::Ping(value) => self
                .launcher
                .send(&FromAgent::Clock(value, system::clock_ns())),
            message => {
                self.is_paused = matches!(message, ToAgent::Pause)
                    || self.is_paused && !matches!(message, ToAgent::Resume);
                if let Some(node) = &mut self.node {
                    node.obey(message);
                }
            }
        }
        Ok(())
    }
}
