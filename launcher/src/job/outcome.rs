//! Finds a job's first cause of failure, so that the ranks that only suffered from it are not blamed.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rmpi_control::message::Failure;

use crate::FAILURE;
use crate::protocol::Exit;

/// How long a broken connection waits for news of the death that broke it.
const ECHO: Duration = Duration::from_millis(700);

pub struct Cause {
    pub words: String,
    pub status: u8,
    /// A rank that has said why it fails, and whose exit status is to be the job's.
    rank: Option<usize>,
}

impl Cause {
    pub fn new(words: String, status: u8) -> Self {
        Self {
            words,
            status,
            rank: None,
        }
    }
}

#[derive(Default)]
pub struct Outcome {
    cause: Option<Cause>,
    echo: Option<(Instant, Cause)>,
    has_anyone_joined: bool,
    /// A rank that exited without ever joining. That is a fault only if another one joins.
    absentee: Option<Cause>,
}

impl Outcome {
    pub fn blame(&mut self, cause: Cause) {
        self.cause.get_or_insert(cause);
    }

    pub fn on_join(&mut self) {
        self.has_anyone_joined = true;
        self.cause = self.cause.take().or(self.absentee.take());
    }

    /// The failure's words read on from `subject`.
    pub fn on_failure(&mut self, rank: Option<usize>, subject: String, failure: Failure) {
        let cause = Cause {
            words: subject + &failure.message,
            status: FAILURE,
            rank,
        };
        if failure.is_echo {
            self.echo.get_or_insert((Instant::now() + ECHO, cause));
        } else {
            self.blame(cause);
        }
    }

    pub fn on_exit(
        &mut self,
        rank: usize,
        host: &str,
        exit: Exit,
        had_joined: bool,
        had_finalized: bool,
    ) {
        let cause =
            |words: &str, status: u8| Cause::new(format!("rank {rank} on {host} {words}"), status);
        match exit {
            Exit::Signal(number) => {
                let name = Signal::try_from(number)
                    .map_or(format!("signal {number}"), |signal| signal.to_string());
                let hint = if number == Signal::SIGKILL as i32 {
                    "\n  If nobody sent it, the node may have run out of memory."
                } else {
                    ""
                };
                self.blame(cause(
                    &format!("was killed by {name}{hint}"),
                    128 + number as u8,
                ));
            }
            Exit::Status(status) if had_joined && !had_finalized => {
                self.blame(cause(
                    &format!("exited with status {status} without finalizing"),
                    status.max(FAILURE),
                ));
            }
            Exit::Status(status @ 1..) => {
                self.blame(cause(&format!("exited with status {status}"), status))
            }
            Exit::Status(0) if had_joined => {}
            Exit::Status(0) => {
                self.absentee.get_or_insert_with(|| {
                    cause(
                        "exited without joining the job, which the other ranks wait for",
                        FAILURE,
                    )
                });
                if self.has_anyone_joined {
                    self.on_join();
                }
            }
        }
    }

    /// When [`Self::has_failed`] may change by itself.
    pub fn due(&self) -> Option<Instant> {
        self.echo.as_ref().map(|(due, _)| *due)
    }

    pub fn has_failed(&mut self, now: Instant) -> bool {
        if let Some((_, cause)) = self.echo.take_if(|(due, _)| *due <= now) {
            self.blame(cause);
        }
        self.cause.is_some()
    }

    pub fn into_cause(self, exit_of: &dyn Fn(usize) -> Option<Exit>) -> Option<Cause> {
        let cause = self.cause?;
        match cause.rank.and_then(exit_of) {
            Some(Exit::Status(status @ 1..)) => Some(Cause { status, ..cause }),
            // SIGKILL came from the agent, when the rank took too long to leave.
            Some(Exit::Signal(number)) if number != Signal::SIGKILL as i32 => Some(Cause {
                status: 128 + number as u8,
                ..cause
            }),
            _ => Some(cause),
        }
    }
}
