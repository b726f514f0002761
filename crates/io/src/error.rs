//! What can go wrong with a file, in a form that fits a number, so that a reduction can tell all ranks.

use std::io;

use nix::errno::Errno;
use rmpi_engine::{Engine, system};

/// The results of calls on files.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call has failed.
#[derive(Debug)]
pub enum Error {
    /// The job has ended, or the call was not allowed.
    Engine(rmpi_engine::Error),
    /// The job goes on.
    File(FileError),
}

impl From<rmpi_engine::Error> for Error {
    fn from(error: rmpi_engine::Error) -> Self {
        Self::Engine(error)
    }
}

/// An error of this rank, or of another in the same collective call.
#[derive(Debug)]
pub struct FileError {
    pub(crate) fault: Fault,
    /// The path, the rank, its host and the cause.
    pub message: String,
}

/// What a face chooses an error's class by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// A system call has failed.
    System(Errno),
    /// A rank has passed an invalid argument.
    Argument,
    /// The ranks have made different calls, or passed different arguments.
    Mismatch,
    /// The path is not one file.
    NotShared,
    /// The file ends before the data does.
    TooShort,
}

/// What a rank has tried, or found.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Contiguous)]
#[repr(u8)]
pub enum Step {
    Open,
    Read,
    Write,
    Lock,
    Measure,
    Resize,
    Sync,
    Close,
    Rename,
    Delete,
    Argument,
    Mismatch,
    NotShared,
    TooShort,
}

/// An error without its place.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    step: Step,
    errno: u16,
}

/// What one rank has found, before any other knows.
pub type Outcome<T = ()> = std::result::Result<T, Fault>;

impl Step {
    pub fn fault(self) -> Fault {
        Fault {
            step: self,
            errno: 0,
        }
    }

    pub fn failed(self, error: impl Into<io::Error>) -> Fault {
        // The standard library itself refuses only a path with a zero byte.
        let errno = error.into().raw_os_error().unwrap_or(Errno::EINVAL as i32);
        Fault {
            step: self,
            errno: errno as u16,
        }
    }
}

impl Fault {
    pub fn is(self, errno: Errno) -> bool {
        i32::from(self.errno) == errno as i32
    }

    /// Never zero, and highest for the lowest `rank`.
    pub fn encode(self, rank: usize) -> u64 {
        !(rank as u64) << 32 | (self.step as u64) << 16 | u64::from(self.errno)
    }

    /// The reverse of [`Self::encode`].
    pub fn decode(number: u64) -> Option<(Self, usize)> {
        let step = bytemuck::Contiguous::from_integer((number >> 16) as u8)?;
        let errno = number as u16;
        (number != 0).then_some((Self { step, errno }, (!number >> 32) as usize))
    }

    /// The error of the world rank `rank`.
    pub fn at(self, engine: &Engine, rank: usize, path: &str) -> Error {
        let who = format!("rank {rank} on {}", engine.route(rank).0);
        let cannot = |verb| {
            let cause = system::explain(&io::Error::from_raw_os_error(self.errno.into()));
            format!("{who} cannot {verb} {path}: {cause}{}", self.remedy())
        };
        let message = match self.step {
            Step::Open => cannot("open"),
            Step::Read => cannot("read"),
            Step::Write => cannot("write to"),
            Step::Lock => cannot("lock"),
            Step::Measure => cannot("find the size of"),
            Step::Resize => cannot("resize"),
            Step::Sync => cannot("sync"),
            Step::Close => cannot("close"),
            Step::Rename => cannot("replace"),
            Step::Delete => cannot("delete"),
            Step::Argument => format!("{who} has passed an invalid argument for {path}"),
            Step::Mismatch => format!(
                "the ranks have made different calls on {path}, or passed different arguments"
            ),
            Step::NotShared => format!(
                "{path} is not the same file for {who} as for the first rank\n  \
                 Choose a folder on a file system that all nodes share. /tmp is usually local."
            ),
            Step::TooShort => format!("{path} ends before the data that {who} reads"),
        };
        Error::File(FileError {
            fault: self,
            message,
        })
    }

    fn remedy(self) -> &'static str {
        match (self.step, Errno::from_raw(self.errno.into())) {
            (_, Errno::ENOSPC) => {
                "\n  Free some space, or write elsewhere. `df` shows what is left."
            }
            (_, Errno::EDQUOT) => {
                "\n  Free some space, or ask for more. `quota` or `lfs quota` shows your limits."
            }
            (Step::Lock, _) => {
                "\n  Atomic mode needs file locks. Lustre has them if it is mounted with `flock`."
            }
            _ => "",
        }
    }
}

impl FileError {
    /// What kind of error it is.
    pub fn cause(&self) -> Cause {
        match self.fault.step {
            Step::Argument => Cause::Argument,
            Step::Mismatch => Cause::Mismatch,
            Step::NotShared => Cause::NotShared,
            Step::TooShort => Cause::TooShort,
            _ => Cause::System(Errno::from_raw(self.fault.errno.into())),
        }
    }

    /// Whether data that the program has written is missing from the file.
    pub fn has_lost_data(&self) -> bool {
        matches!(self.fault.step, Step::Write | Step::Sync | Step::Close)
    }
}
