//! Errors. The code of one that the library raises is its class.

use std::any::Any;
use std::ffi::c_int;
use std::sync::Arc;

use nix::errno::Errno;
use rmpi_engine::ErrorKind;
use rmpi_io::Cause;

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
    Access = 20,
    Amode = 21,
    Assert = 22,
    BadFile = 23,
    Base = 24,
    Conversion = 25,
    Disp = 26,
    FileExists = 28,
    FileInUse = 29,
    File = 30,
    InfoKey = 31,
    InfoNoKey = 32,
    InfoValue = 33,
    Info = 34,
    Io = 35,
    Keyval = 36,
    LockType = 37,
    NoMem = 39,
    NotSame = 40,
    NoSpace = 41,
    NoSuchFile = 42,
    Quota = 44,
    ReadOnly = 45,
    RmaAttach = 46,
    RmaRange = 48,
    RmaShared = 49,
    RmaSync = 50,
    Size = 52,
    UnsupportedDatarep = 54,
    UnsupportedOperation = 55,
    Win = 56,
    RmaFlavor = 57,
    ValueTooLarge = 59,
    Abi = 62,
}

/// What one of the standard's classes means.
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
    Some(match code {
        0..20 => FIRST[code as usize],
        20 => "permission denied",
        21 => "invalid access mode",
        22 => "invalid assertion",
        23 => "invalid file name",
        24 => "invalid base address",
        25 => "a value cannot be converted",
        26 => "invalid displacement",
        28 => "the file exists",
        29 => "the file is in use",
        30 => "invalid file",
        31 => "invalid info key",
        32 => "no such info key",
        33 => "invalid info value",
        34 => "invalid info object",
        35 => "input or output has failed",
        36 => "invalid attribute key",
        37 => "invalid type of lock",
        39 => "out of memory",
        40 => "the ranks' arguments differ",
        41 => "no space is left",
        42 => "no such file",
        44 => "the quota is exceeded",
        45 => "the file or its file system is read-only",
        46 => "memory cannot be attached or detached",
        48 => "an access lies outside its window",
        49 => "memory cannot be shared",
        50 => "a call does not fit its window's epoch",
        52 => "invalid size",
        54 => "unsupported data representation",
        55 => "unsupported operation",
        56 => "invalid window",
        57 => "the window is of the wrong flavor",
        59 => "a value is too large",
        62 => "the ABI cannot be changed",
        20..=62 | 1001..=1018 => "an error class that rmpi never returns",
        _ => return None,
    })
}

pub struct Failure(pub Box<Details>);

pub struct Details {
    pub code: c_int,
    pub message: String,
    /// That of a request, whose communicator is not among the function's arguments.
    pub recipient: Option<Recipient>,
}

/// Where an error goes: a communicator, and its handler.
pub struct Recipient {
    pub comm: usize,
    pub handler: usize,
    /// The communicator's identity, which keeps `comm` good even if the program has freed it.
    pub _identity: Arc<dyn Any>,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn new(code: c_int, message: impl std::fmt::Display) -> Self {
        Self(Box::new(Details {
            code,
            message: message.to_string(),
            recipient: None,
        }))
    }

    /// Says what the engine means, in this call, by an invalid argument.
    #[cold]
    pub fn reclassed(mut self, class: Class) -> Self {
        if self.0.code == Class::Arg as c_int {
            self.0.code = class as c_int;
        }
        self
    }

    #[cold]
    pub fn to(mut self, recipient: Recipient) -> Self {
        self.0.recipient = Some(recipient);
        self
    }
}

impl Class {
    #[cold]
    pub fn because(self, message: impl std::fmt::Display) -> Failure {
        Failure::new(self as c_int, message)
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

impl From<rmpi_io::Error> for Failure {
    #[cold]
    fn from(error: rmpi_io::Error) -> Self {
        let error = match error {
            rmpi_io::Error::Engine(error) => return error.into(),
            rmpi_io::Error::File(error) => error,
        };
        let class = match error.cause() {
            Cause::System(Errno::EACCES | Errno::EPERM) => Class::Access,
            Cause::System(Errno::ENOENT) => Class::NoSuchFile,
            Cause::System(Errno::EEXIST) => Class::FileExists,
            Cause::System(Errno::ENOSPC) => Class::NoSpace,
            Cause::System(Errno::EDQUOT) => Class::Quota,
            Cause::System(Errno::EROFS) => Class::ReadOnly,
            Cause::System(Errno::EBUSY | Errno::ETXTBSY) => Class::FileInUse,
            Cause::System(Errno::ENAMETOOLONG | Errno::EISDIR | Errno::ENOTDIR | Errno::ELOOP)
            | Cause::NotShared => Class::BadFile,
            Cause::System(_) | Cause::TooShort => Class::Io,
            Cause::Argument => Class::Arg,
            Cause::Mismatch => Class::NotSame,
        };
        class.because(error.message)
    }
}

/// The outcome of a function of the program, which has returned `code`.
pub fn of_callback(code: c_int, callback: &str) -> Outcome {
    match code {
        0 => Ok(()),
        _ => Err(Failure::new(
            code,
            format_args!("{callback} has returned error {code}"),
        )),
    }
}
