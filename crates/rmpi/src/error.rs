//! The one error type.

use std::fmt;

use crate::ErrorKind;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in which call, and with which peer.
pub struct Error(Cause);

enum Cause {
    Engine(rmpi_engine::Error),
    File(Box<rmpi_io::FileError>),
    Other(Box<Box<dyn std::error::Error + Send + Sync>>),
}

impl Error {
    /// Wraps an error of the program's own, or a message, so that it can leave a closure that returns [`Result`].
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self(Cause::Other(Box::new(error.into())))
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        match &self.0 {
            Cause::Engine(error) => error.kind(),
            Cause::File(error) => match error.cause() {
                rmpi_io::Cause::Argument | rmpi_io::Cause::Mismatch => ErrorKind::InvalidArgument,
                _ => ErrorKind::File,
            },
            Cause::Other(_) => ErrorKind::Other,
        }
    }

    /// Why a call on a [`File`](crate::File) has failed, if the system or the file's length is the cause.
    pub fn io_kind(&self) -> Option<std::io::ErrorKind> {
        let Cause::File(error) = &self.0 else {
            return None;
        };
        match error.cause() {
            rmpi_io::Cause::System(errno) => Some(std::io::Error::from(errno).kind()),
            rmpi_io::Cause::TooShort => Some(std::io::ErrorKind::UnexpectedEof),
            _ => None,
        }
    }

    pub(crate) fn from_file(call: &str, error: rmpi_io::Error) -> Self {
        match error {
            rmpi_io::Error::Engine(error) => Self::from_engine(error),
            rmpi_io::Error::File(mut error) => {
                error.message = format!("{call}: {}", error.message);
                Self(Cause::File(error.into()))
            }
        }
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::from_engine(rmpi_engine::Error::new(kind, message))
    }

    pub(crate) fn from_engine(error: rmpi_engine::Error) -> Self {
        Self(Cause::Engine(error))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::other(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Engine(error) => f.write_str(error.message()),
            Cause::File(error) => f.write_str(&error.message),
            Cause::Other(error) => error.fmt(f),
        }
    }
}

/// The same as `Display`, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0 {
            Cause::Engine(_) | Cause::File(_) => None,
            Cause::Other(error) => error.source(),
        }
    }
}
