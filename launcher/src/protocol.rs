//! What the launcher and an agent say to each other over the agent's standard input and output. Both must be of one
//! release, so this may change freely.

use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{AccessFlags, access};
use rmpi_control::framing::Preamble;
use rmpi_control::gate::Secret;
use rmpi_control::message::{Failure, FromRank, Waiting};
use rmpi_control::network::{Interface, NetworkChoice, PortRange};
use rmpi_control::ports::Port;
use rmpi_control::termination::Verdict;
use serde::{Deserialize, Serialize};

use crate::args::BindTo;

pub const PREAMBLE: Preamble = Preamble {
    magic: *b"\0rmpi-ag",
    version: part(env!("CARGO_PKG_VERSION_MAJOR")) << 20
        | part(env!("CARGO_PKG_VERSION_MINOR")) << 10
        | part(env!("CARGO_PKG_VERSION_PATCH")),
};

const fn part(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}

/// The release that a preamble's version stands for.
pub fn release(version: u32) -> String {
    format!(
        "{}.{}.{}",
        version >> 20,
        version >> 10 & 1023,
        version & 1023
    )
}

/// The most of a stream, or of a staged program, in one message.
pub const CHUNK_BYTES: usize = 32 << 10;

/// The times that follow from `--peer-timeout`.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Patience(pub Duration);

impl Patience {
    pub fn heartbeat(self) -> Duration {
        (self.0 / 10).min(Duration::from_secs(3))
    }

    /// How long a connection may be silent. The rest of the timeout is for ending the job.
    pub fn silence(self) -> Duration {
        self.0.mul_f64(0.8)
    }
}

#[derive(Serialize, Deserialize)]
pub enum ToAgent {
    /// More of the program, before the setup.
    Stage(Vec<u8>),
    Setup(Setup),
    Start(Box<Start>),
    /// For the rank that reads it. No bytes mean the end.
    Stdin(Vec<u8>),
    /// This many more bytes of output may be sent.
    Credit(usize),
    Signal(i32),
    /// Stop the ranks, and expect silence until the next `Resume`.
    Pause,
    Resume,
    /// Asks for [`FromAgent::States`].
    Ask {
        traffic: bool,
    },
    /// Kill the ranks after this long. Those that wait in a call leave at once, unless they got a signal to handle.
    Abort {
        grace: Duration,
        was_signalled: bool,
    },
    /// Asks for [`FromAgent::Clock`].
    Ping(u64),
    Heartbeat,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Setup {
    pub secret: Secret,
    pub patience: Patience,
    /// Whether there may be other nodes, and so a ring.
    pub listens: bool,
    pub port_range: Option<PortRange>,
    pub control_net: Option<NetworkChoice>,
    /// Only for `--check` to try.
    pub data_net: Option<NetworkChoice>,
    /// Whether to fill in what only `--check` needs.
    pub examines: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub program: Program,
    pub host: String,
    pub ranks: Vec<usize>,
    pub size: usize,
    /// This node's place in the ring, and the ring's length.
    pub node: (usize, usize),
    /// The next node's name and addresses, and the previous node's name.
    pub next: (String, Vec<SocketAddr>),
    pub previous: String,
    pub bind_to: BindTo,
    pub stdin_rank: Option<usize>,
    pub traced: bool,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Program {
    pub path: OsString,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub wdir: OsString,
    /// If not, a node that lacks the directory uses its own.
    pub is_wdir_required: bool,
}

/// Looks for a bare name in `PATH`, in the working directory and beside rmpirun.
pub fn find_program(name: &Path, search_path: Option<&OsStr>, wdir: &Path) -> Option<PathBuf> {
    if name.as_os_str().as_bytes().contains(&b'/') {
        return Some(wdir.join(name)).filter(|file| file.exists());
    }
    let beside = std::env::current_exe()
        .ok()
        .and_then(|own| own.parent().map(PathBuf::from));
    let folders = search_path
        .into_iter()
        .flat_map(std::env::split_paths)
        .chain([wdir.into()])
        .chain(beside);
    folders
        .map(|folder| wdir.join(folder).join(name))
        .find(|file| file.is_file() && access(file, AccessFlags::X_OK).is_ok())
}

#[derive(Serialize, Deserialize)]
pub enum FromAgent {
    Hello(Box<Hello>),
    /// A rank, its process id, and its CPUs if it is bound.
    Started(usize, u32, Vec<usize>),
    /// The ring has reached this node on this interface.
    Ringed(String),
    /// A message of a rank that is the launcher's business.
    Rank(usize, FromRank),
    Output {
        rank: usize,
        is_error: bool,
        bytes: Vec<u8>,
    },
    /// The agent has read this many more bytes of its connection.
    Read(usize),
    /// One more chunk of input may be sent.
    StdinTaken,
    Exited {
        rank: usize,
        exit: Exit,
        had_joined: bool,
    },
    Verdict(Verdict),
    /// What the ranks wait for, as far as they do.
    States(Vec<(usize, Waiting)>),
    Warning(String),
    Failed(Failure),
    /// The value of a ping, and the node's clock.
    Clock(u64, u64),
    /// Every rank has exited, and all output has been sent.
    Done,
    Heartbeat,
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub enum Exit {
    Status(u8),
    Signal(i32),
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub identity: String,
    /// The ring's port, and where it may be reached.
    pub port: u16,
    pub interfaces: Vec<Interface>,
    /// The address that ssh came in on.
    pub ssh_address: Option<IpAddr>,
    /// The RDMA ports, each with its MTU and whether this user may open it.
    pub rdma: Vec<(Port, Option<usize>, bool)>,
    pub lock_limit: Option<usize>,
}
