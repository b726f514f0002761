//! The launcher's side of one node: the handshake with its agent, and the explanation if the node is lost.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use rmpi_control::framing::Connection;

use super::login::{self, Login};
use crate::hosts::Host;
use crate::protocol::{CHUNK_BYTES, FromAgent, Hello, PREAMBLE, Setup, ToAgent};
use crate::remote::NOT_FOUND;

/// How long a login whose connection has ended gets to exit, so that its status can be shown.
const EXIT_TIME: Duration = Duration::from_millis(500);

pub struct Node<'a> {
    pub host: &'a Host,
    /// Its index among the plan's hosts.
    pub host_index: usize,
    pub ranks: Vec<usize>,
    pub hello: Option<Box<Hello>>,
    /// Why it is lost.
    pub failure: Option<String>,
    pub(super) login: Option<Login>,
    pub(super) connection: Option<Connection>,
    handshake: Handshake,
    pub(super) last_heard: Instant,
}

/// How far the launcher has got with what precedes the agent's hello.
enum Handshake {
    /// The staged programs have been sent up to here, if there are any.
    Staging {
        program: usize,
        sent_bytes: usize,
    },
    SetupSent,
}

/// What the launcher sends to a new agent, and needs in order to explain a failure to start it.
pub struct Opening<'a> {
    /// The programs of `--stage`.
    pub programs: &'a [Vec<u8>],
    pub setup: &'a Setup,
    pub own_path: &'a Path,
}

impl<'a> Node<'a> {
    pub fn new(host: &'a Host, host_index: usize) -> Self {
        Self {
            host,
            host_index,
            ranks: Vec::new(),
            hello: None,
            failure: None,
            login: None,
            connection: None,
            handshake: Handshake::Staging {
                program: 0,
                sent_bytes: 0,
            },
            last_heard: Instant::now(),
        }
    }

    /// Forgets the login, so that another can be tried.
    pub fn reset(&mut self) {
        *self = Self::new(self.host, self.host_index);
    }

    /// Whether its agent has yet to say hello, and still may.
    pub fn is_awaited(&self) -> bool {
        self.hello.is_none() && self.failure.is_none()
    }

    pub fn send(&mut self, message: &ToAgent) {
        if let Some(connection) = &mut self.connection {
            connection.send(message);
        }
    }

    /// Sends a heartbeat, unless the agent may not be reading messages yet.
    pub fn send_heartbeat(&mut self) {
        if matches!(self.handshake, Handshake::SetupSent) {
            self.send(&ToAgent::Heartbeat);
        }
    }

    /// The next message from the agent. If there is none, the node may have a [`Self::failure`].
    pub fn receive(&mut self, opening: &Opening) -> Option<FromAgent> {
        match self.try_receive(opening) {
            Ok(Some(message)) => {
                self.last_heard = Instant::now();
                Some(message)
            }
            Ok(None) => None,
            Err(error) => {
                self.on_disconnect(&error, opening.own_path);
                None
            }
        }
    }

    fn try_receive(&mut self, opening: &Opening) -> io::Result<Option<FromAgent>> {
        let Some(connection) = &mut self.connection else {
            return Ok(None);
        };
        let unsent_before = connection.unsent_bytes();
        let version = connection.version();
        connection.flush();
        // A node that is still taking the staged rmpirun cannot answer yet, but is alive.
        if self.hello.is_none() && connection.unsent_bytes() < unsent_before {
            self.last_heard = Instant::now();
        }
        let Some(version) = version? else {
            return Ok(None);
        };
        if version != PREAMBLE.version {
            let reason = format!(
                "{} is another build there: its protocol is {version:08x}, not {:08x}",
                opening.own_path.display(),
                PREAMBLE.version
            );
            self.fail(&reason, "Install this rmpirun there, or pass --stage.");
            return Ok(None);
        }
        // Queue only a chunk ahead, so that a large program is not copied into memory once for each node.
        while let Handshake::Staging {
            program,
            sent_bytes,
        } = &mut self.handshake
            && connection.unsent_bytes() < CHUNK_BYTES
        {
            let Some(bytes) = opening.programs.get(*program) else {
                self.handshake = Handshake::SetupSent;
                connection.send(&ToAgent::Setup(opening.setup.clone()));
                break;
            };
            let chunk = bytes[*sent_bytes..bytes.len().min(*sent_bytes + CHUNK_BYTES)].to_vec();
            *sent_bytes += chunk.len();
            connection.send(&ToAgent::Stage {
                program: *program,
                chunk,
            });
            if *sent_bytes == bytes.len() {
                *program += 1;
                *sent_bytes = 0;
            }
        }
        let message = connection.receive()?;
        if let Some(FromAgent::Read(bytes)) = message {
            connection.credit_bytes = connection.credit_bytes.saturating_add(bytes);
        }
        Ok(message)
    }

    fn on_disconnect(&mut self, error: &io::Error, own_path: &Path) {
        let deadline = Instant::now() + EXIT_TIME;
        let status = self
            .login
            .as_mut()
            .and_then(|login| login.wait_until(deadline));
        let how = status.map_or(error.to_string(), |status| status.to_string());
        if self.hello.is_some() {
            self.fail(&format!("its agent is gone ({how})"), "");
        } else if status.is_some_and(|status| status.code() == Some(NOT_FOUND)) {
            self.fail(
                &format!(
                    "rmpirun is neither at {} nor in PATH there",
                    own_path.display()
                ),
                "Install it there, or pass --stage.",
            );
        } else {
            self.fail(
                &format!("cannot start an agent ({how})"),
                "Check the host's name, and that logging in to it asks no question.",
            );
        }
    }

    /// Gives up a node that has been silent for `silence`.
    pub fn on_timeout(&mut self, silence: Duration) {
        let state = if self.hello.is_some() {
            "it is frozen or cut off"
        } else {
            "the login does not finish"
        };
        self.fail(
            &format!("no answer for {silence:.0?}: {state}"),
            "If it is only slow, raise --peer-timeout.",
        );
        if let Some(login) = &mut self.login {
            login.kill();
        }
    }

    /// Closes the connection, and sets the failure to `reason`, whatever the login has printed, and `advice`.
    pub fn fail(&mut self, reason: &str, advice: &str) {
        let mut printed = Vec::new();
        if let Some(connection) = &self.connection {
            printed.extend(login::tail(connection.banner()));
        }
        if let Some(login) = &mut self.login {
            printed.extend(login.read_stderr());
        }
        self.connection = None;
        let printed = login::readable(&printed);
        let lines = [reason]
            .into_iter()
            .chain(printed.lines())
            .chain([advice])
            .filter(|line| !line.trim().is_empty());
        self.failure = Some(lines.collect::<Vec<_>>().join("\n  "));
    }
}
