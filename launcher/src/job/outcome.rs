//! Finds a job's first cause of failure, so that the ranks that only suffered from it are not blamed.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rmpi_control::message::Failure;

use super::Rank;
use crate::FAILURE;
use crate::protocol::{Exit, RankExit};

/// How long a failure that may be a mere consequence ([`Failure::is_echo`]) waits for news of the real cause.
const ECHO_DELAY: Duration = Duration::from_millis(700);

pub struct Cause {
    /// Empty if the job is to end silently.
    pub message: String,
    pub status: u8,
    /// A rank that has said why it fails, and whose exit status is to be the job's.
    rank: Option<usize>,
}

impl Cause {
    fn new(message: String, status: u8) -> Self {
        Self {
            message,
            status,
            rank: None,
        }
    }
}

/// A failure that becomes the cause at `due`, unless another has by then.
struct Echo {
    cause: Cause,
    due: Instant,
}

#[derive(Default)]
pub struct Outcome {
    cause: Option<Cause>,
    echo: Option<Echo>,
    has_anyone_joined: bool,
    /// A rank that exited without ever joining. That is a fault only if another one joins: `rmpirun hostname` succeeds.
    never_joined: Option<Cause>,
}

impl Outcome {
    /// Records a failure, unless the job has one already.
    pub fn fail(&mut self, message: String, status: u8) {
        self.cause.get_or_insert(Cause::new(message, status));
    }

    pub fn on_join(&mut self) {
        self.has_anyone_joined = true;
        if let Some(cause) = self.never_joined.take() {
            self.cause.get_or_insert(cause);
        }
    }

    /// Whether `failure` would be named as the job's cause.
    pub fn would_blame(&self, failure: &Failure) -> bool {
        self.cause.is_none() && !failure.is_echo
    }

    pub fn on_rank_failure(&mut self, rank: usize, host: &str, failure: Failure) {
        self.on_failure(&format!("rank {rank} on {host}"), Some(rank), failure);
    }

    pub fn on_agent_failure(&mut self, host: &str, failure: Failure) {
        self.on_failure(&format!("{host}: "), None, failure);
    }

    fn on_failure(&mut self, prefix: &str, rank: Option<usize>, failure: Failure) {
        let cause = Cause {
            message: format!("{prefix}{}", failure.message),
            status: FAILURE,
            rank,
        };
        if failure.is_echo {
            let due = Instant::now() + ECHO_DELAY;
            self.echo.get_or_insert(Echo { cause, due });
        } else {
            self.cause.get_or_insert(cause);
        }
    }

    pub fn on_exit(&mut self, ended: RankExit, host: &str, rank: &Rank) {
        let (pid, had_finalized) = (rank.pid, rank.summary.is_some());
        let who = format!("rank {} on {host}", ended.rank);
        match ended.exit {
            Exit::Signal(number) => {
                let name = Signal::try_from(number)
                    .map_or(format!("signal {number}"), |signal| signal.to_string());
                let call = ended
                    .call
                    .as_ref()
                    .map_or(String::new(), |call| format!(" in {call}"));
                let mut lines = vec![format!("{who} was killed by {name}{call} (process {pid})")];
                lines.extend(advice(number, ended, rank.may_use_gpu));
                self.fail(lines.join("\n  "), 128 + number as u8);
            }
            Exit::Status(status) if ended.had_joined && !had_finalized => {
                let message = format!("{who} exited with status {status} without finalizing");
                self.fail(message, status.max(FAILURE));
            }
            Exit::Status(status @ 1..) => {
                self.fail(format!("{who} exited with status {status}"), status)
            }
            Exit::Status(0) if ended.had_joined => {}
            Exit::Status(0) => {
                let message =
                    format!("{who} exited without joining the job, which the other ranks wait for");
                if self.has_anyone_joined {
                    self.fail(message, FAILURE);
                } else {
                    self.never_joined
                        .get_or_insert(Cause::new(message, FAILURE));
                }
            }
        }
    }

    /// When [`Self::has_failed`] may change by itself.
    pub fn due(&self) -> Option<Instant> {
        self.echo.as_ref().map(|echo| echo.due)
    }

    pub fn has_failed(&mut self, now: Instant) -> bool {
        if let Some(echo) = self.echo.take_if(|echo| echo.due <= now) {
            self.cause.get_or_insert(echo.cause);
        }
        self.cause.is_some()
    }

    /// The first cause, if the job has failed. `exit_of` tells how each rank has ended.
    pub fn into_cause(self, exit_of: &dyn Fn(usize) -> Option<Exit>) -> Option<Cause> {
        let mut cause = self.cause?;
        match cause.rank.and_then(exit_of) {
            Some(Exit::Status(status @ 1..)) => cause.status = status,
            // SIGKILL is not the rank's own status: its agent sends that if the rank takes too long to exit.
            Some(Exit::Signal(number)) if number != Signal::SIGKILL as i32 => {
                cause.status = 128 + number as u8
            }
            _ => {}
        }
        Some(cause)
    }
}

/// What to do about a rank that the signal of this `number` has killed, a line at a time.
fn advice(number: i32, ended: RankExit, may_use_gpu: bool) -> Vec<String> {
    use Signal::*;
    let signal = Signal::try_from(number);
    let cause = match signal {
        Ok(SIGKILL) => Some("If nobody sent it, the node may have run out of memory."),
        Ok(SIGXFSZ) => Some("A file has grown past the limit. Raise `ulimit -f`."),
        Ok(SIGXCPU) => Some("Its processor time is used up. Raise `ulimit -t`."),
        Ok(SIGSEGV | SIGBUS) if ended.call.is_some() && may_use_gpu => Some(
            "Check the buffers and counts of that call, and of unfinished ones. rmpi does not support buffers in a GPU's \
             memory: copy them to the host first.",
        ),
        Ok(SIGSEGV | SIGBUS) if ended.call.is_some() => {
            Some("Check the buffers and counts of that call, and of unfinished ones.")
        }
        _ => None,
    };
    let is_crash = matches!(
        signal,
        Ok(SIGSEGV | SIGBUS | SIGABRT | SIGFPE | SIGILL | SIGTRAP)
    );
    let without_core = is_crash.then(|| {
        format!(
            "It left no core file. For a backtrace, run again after `ulimit -c unlimited`, or with \
             --debug '{}:gdb -batch -ex run -ex bt'.",
            ended.rank
        )
    });
    cause
        .map(String::from)
        .into_iter()
        .chain(ended.core_file.or(without_core))
        .collect()
}
