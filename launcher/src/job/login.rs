//! The process through which the launcher reaches one agent: ssh, srun, qrsh, or on this machine the agent itself.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use mio::{Interest, Registry, Token, unix::SourceFd};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, setsid};
use rmpi_control::framing::Connection;
use rmpi_control::system::{self, Limit};

use crate::protocol::PREAMBLE;
use crate::signals;

/// How much of what a login prints on each of its outputs is kept for an error message.
const MAX_KEPT_BYTES: usize = 2000;
/// The most that is read from standard error at a time, so that an endless writer cannot hold up the launcher.
const MAX_READ_BYTES: u64 = 1 << 20;

pub struct Login {
    child: Child,
    stderr: ChildStderr,
    /// The end of what has been read from `stderr`.
    stderr_tail: Vec<u8>,
}

/// The part of `bytes` that is kept for an error message.
pub fn tail(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.len().saturating_sub(MAX_KEPT_BYTES)..]
}

/// What a login has printed, as text that is safe to show.
pub fn readable(printed: &[u8]) -> String {
    String::from_utf8_lossy(printed).replace(|c: char| c.is_control() && c != '\n', "")
}

impl Login {
    /// Runs `command` with the launcher's original `descriptor_limit`, and connects to its standard input and output.
    /// An event for `token` means that the connection or standard error may have something to read.
    pub fn start(
        mut command: Command,
        descriptor_limit: Option<Limit>,
        registry: &Registry,
        token: Token,
    ) -> io::Result<(Self, Connection)> {
        tracing::debug!(?command, "starting an agent");
        let prepare = move || {
            // In a session of its own, ssh cannot prompt, and the terminal's signals reach only the launcher.
            setsid()?;
            descriptor_limit.map_or(Ok(()), Limit::restore)
        };
        // SAFETY: `prepare` makes only system calls.
        unsafe { signals::prepare_child(&mut command, Signal::SIGTERM, prepare) };
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            let program = command.get_program().display();
            io::Error::other(format!("cannot run {program}: {}", system::explain(&error)))
        })?;
        let stdin = child.stdin.take().expect("it is piped");
        let stdout = child.stdout.take().expect("it is piped");
        let stderr = child.stderr.take().expect("it is piped");
        system::set_nonblocking(&stderr)?;
        registry.register(
            &mut SourceFd(&stderr.as_raw_fd()),
            token,
            Interest::READABLE,
        )?;
        let connection = Connection::new(stdout.into(), Some(stdin.into()), PREAMBLE)?;
        connection.register(registry, token)?;
        let login = Self {
            child,
            stderr,
            stderr_tail: Vec::new(),
        };
        Ok((login, connection))
    }

    /// Empties the pipe of standard error, and returns the end of all that has come through it.
    pub fn read_stderr(&mut self) -> &[u8] {
        let mut stderr = (&mut self.stderr).take(MAX_READ_BYTES);
        let _ = stderr.read_to_end(&mut self.stderr_tail);
        self.stderr_tail = tail(&self.stderr_tail).to_vec();
        &self.stderr_tail
    }

    /// The exit status, if the process ends by `deadline`.
    pub fn wait_until(&mut self, deadline: Instant) -> Option<ExitStatus> {
        let mut pause = Duration::from_micros(50);
        while self.is_running() && Instant::now() < deadline {
            std::thread::sleep(pause);
            pause = (pause + pause / 4).min(Duration::from_millis(10));
        }
        self.child.try_wait().ok()?
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }

    /// Sends SIGTERM to the process.
    pub fn terminate(&mut self) {
        if self.is_running() {
            let _ = kill(self.pid(), Signal::SIGTERM);
        }
    }

    /// Sends SIGTERM to the process and to its helpers, such as ssh's proxy command.
    pub fn terminate_group(&mut self) {
        if self.is_running() {
            let _ = killpg(self.pid(), Signal::SIGTERM);
        }
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }
}
