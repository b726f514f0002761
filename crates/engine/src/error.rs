//! Errors, as both faces see them.

use std::any::Any;

use rmpi_control::diagnosis::Deadlock;

use crate::status::Status;

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A rank, root, length or count is wrong. The call did nothing.
    InvalidArgument,
    /// A message was longer than the buffer. It is consumed, and the communicator stays usable.
    Truncated,
    /// A message held another type. It is consumed, and the communicator stays usable.
    TypeMismatch,
    /// A value could not be decoded. It is consumed, and the communicator stays usable.
    Decode,
    /// Ranks disagreed about a collective call. The job has ended.
    CollectiveMismatch,
    /// Every rank was waiting. The job has ended.
    Deadlock,
    /// The job has ended, because a rank failed or gave up an operation.
    Aborted,
    /// The rank could not join its job.
    Startup,
    /// The network or its adapter failed.
    Transport,
    /// The rank has already left its job.
    Finalized,
    /// The program's own error.
    Other,
    /// The time limit of `local_within` has passed. The job has ended.
    TimedOut,
    /// A file could not be opened, read or written. Every rank of the call has this error, and the job goes on.
    File,
}

/// One pointer wide, so that results on the fast path stay in registers.
#[derive(Debug, Clone)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    status: Option<Status>,
    is_echo: bool,
}

/// The engine's results.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error that says `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            status: None,
            is_echo: false,
        }))
    }

    pub(crate) fn with_status(mut self, status: Status) -> Self {
        self.0.status = Some(status);
        self
    }

    /// Marks an error that may only be the echo of another rank's death, which the launcher should then name instead.
    pub(crate) fn into_echo(mut self) -> Self {
        self.0.is_echo = true;
        self
    }

    pub(crate) fn is_echo(&self) -> bool {
        self.0.is_echo
    }

    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What happened, where, and what to do.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The message that a failed receive consumed.
    pub fn status(&self) -> Option<Status> {
        self.0.status
    }
}

impl From<Deadlock> for Error {
    fn from(deadlock: Deadlock) -> Self {
        match deadlock.is_from_error {
            true => Self::new(ErrorKind::InvalidArgument, deadlock.report),
            false => Self::new(ErrorKind::Deadlock, deadlock.report),
        }
    }
}

/// The text of a panic.
pub fn panic_message(payload: &(dyn Any + Send)) -> &str {
    payload
        .downcast_ref::<&str>()
        .copied()
        .or(payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("no message")
}
