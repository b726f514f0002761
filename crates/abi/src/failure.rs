//! The standard's error classes. An error's code is its class.

use std::ffi::c_int;

use rmpi_engine::ErrorKind;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Buffer = 1,
    Count = 2,
    Type = 3,
    Tag = 4,
    Comm = 5,
    Rank = 6,
    Request = 7,
    Root = 8,
    Group = 9,
    Op = 10,
    Topology = 11,
    Dims = 12,
    Arg = 13,
    Truncate = 15,
    Other = 16,
    InStatus = 19,
    Keyval = 36,
    NoMem = 39,
}

/// What `MPI_Error_string` says.
pub fn describe(code: c_int) -> Option<&'static str> {
    const FIRST: [&str; 20] = [
        "no error",
        "invalid buffer",
        "invalid count",
        "invalid datatype",
        "invalid tag",
        "invalid communicator",
        "invalid rank",
        "invalid request",
        "invalid root",
        "invalid group",
        "invalid operation",
        "invalid topology",
        "invalid dimensions",
        "invalid argument",
        "unknown error",
        "message truncated",
        "other error",
        "internal error",
        "request pending",
        "the error is in a status",
    ];
    match code {
        0..20 => Some(FIRST[code as usize]),
        36 => Some("invalid attribute key"),
        39 => Some("out of memory"),
        20..=62 => Some("an error class that rmpi never returns"),
        _ => None,
    }
}

pub struct Failure(pub Box<Details>);

pub struct Details {
    pub class: Class,
    pub message: String,
    /// The error handler of a request's communicator, which is not among the function's arguments.
    pub handler: Option<usize>,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Class {
    #[cold]
    pub fn because(self, message: impl std::fmt::Display) -> Failure {
        Failure(Box::new(Details {
            class: self,
            message: message.to_string(),
            handler: None,
        }))
    }
}

impl From<rmpi_engine::Error> for Failure {
    #[cold]
    fn from(error: rmpi_engine::Error) -> Self {
        let class = match error.kind() {
            ErrorKind::Truncated => Class::Truncate,
            ErrorKind::TypeMismatch => Class::Type,
            ErrorKind::InvalidArgument => Class::Arg,
            _ => Class::Other,
        };
        class.because(error.message())
    }
}

/// A count, which must not be negative.
#[inline(always)]
pub fn count(count: c_int) -> Outcome<usize> {
    usize::try_from(count).map_err(|_| Class::Count.because(format_args!("the count is {count}")))
}
