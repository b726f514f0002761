//! What a rank and its agent say to each other.

use std::borrow::Cow;
use std::ffi::OsString;
use std::io;
use std::net::IpAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::exchange::{Digest, RecordId};
use crate::framing::{Preamble, identifier};
use crate::gate::Secret;
use crate::termination::Tally;

/// Opens the connection between a rank and its agent.
pub const PREAMBLE: Preamble = Preamble {
    magic: *b"\0rmpi-rk",
    version: identifier(0, env!("RMPI_SOURCE_HASH")),
};
/// The variable that names a rank's end of that connection, as `DESCRIPTOR:INODE`.
pub const BOOTSTRAP_VARIABLE: &str = "RMPI_LINK";
/// How the abstract name of a rank's end begins, for a rank whose wrapper has cleared its environment.
pub const RANK_SOCKET_PREFIX: &str = "rmpi-rank-";

/// Where the agent with this process id listens, for a rank whose wrapper has closed its descriptors.
pub fn agent_address(agent: Pid) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("rmpi-agent-{agent}"))
}

/// From the agent to a rank.
#[derive(Serialize, Deserialize, Debug)]
pub enum ToRank {
    /// Answers [`FromRank::Join`].
    Welcome(Welcome),
    /// Asks for a [`FromRank::Waiting`] as soon as the rank can do nothing but wait.
    Query(Query),
    /// Every rank is finalizing and no frame is under way.
    Release,
    /// The job has failed, for this reason.
    Stop(String),
    /// Answers [`FromRank::Publish`], once every rank has sent that.
    Digest(Digest),
    /// Answers [`FromRank::LookUp`].
    Records(Vec<(RecordId, Vec<u8>)>),
}

/// From a rank to its agent.
#[derive(Serialize, Deserialize, Debug)]
pub enum FromRank {
    /// The program has called `run` or `MPI_Init`.
    Join,
    /// Answers the query of this number.
    Waiting(u64, Box<Waiting>),
    /// The rank has entered the closing barrier.
    Finalizing,
    /// The rank has left the closing barrier.
    Finished(Box<Summary>),
    /// The job must end.
    Failed(Failure),
    /// Something that the user should hear once, however many ranks say it.
    Warning(String),
    /// The rank has opened its transports. The text names them for `--report`.
    Attached(String),
    /// See [`crate::system::may_use_gpu`].
    MayUseGpu,
    /// Part of the rank's timeline.
    Trace(Vec<TraceEvent>),
    /// Enters an [exchange](crate::exchange).
    Publish {
        /// What every rank is to know of this one.
        class: Vec<u8>,
        /// What its peers will look up.
        record: Vec<u8>,
    },
    /// Asks for address records.
    LookUp(Vec<RecordId>),
    /// Names a file that must not outlive the job.
    Temporary {
        /// Its absolute path.
        path: OsString,
        /// Unset once the rank has removed or renamed it.
        exists: bool,
    },
}

/// The most entries in [`Summary::sites`] and [`Summary::peers`].
pub const PROFILE_ENTRIES: usize = 8;

/// How long one place in the program has waited.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct SiteWait {
    /// The call that it makes.
    pub call: String,
    /// See [`Waiting::site`].
    pub site: String,
    /// The sum of its waits.
    pub waited_ns: u64,
}

/// How a rank has used a file.
#[derive(Serialize, Deserialize, Debug, Clone, Copy, Default)]
pub struct FileUse {
    /// What its system calls have read.
    pub read_bytes: u64,
    /// What they have written.
    pub written_bytes: u64,
    /// How long all its system calls on the file have taken.
    pub disk_ns: u64,
}

/// A rank's place in its job.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Welcome {
    /// Its rank in the world.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Equal for exactly those ranks that can share memory.
    pub node: u64,
    /// The node's name, as the user knows it.
    pub host: String,
    /// An address of the node that another node is known to reach.
    pub address: Option<IpAddr>,
    /// Whether to send [`FromRank::Trace`].
    pub traced: bool,
    /// The job's secret.
    pub secret: Secret,
    /// The `RMPI_*` variables that the rank was started with, in case a wrapper has cleared them.
    pub variables: Vec<(String, String)>,
    /// Where to note each call.
    pub call_slot: Option<SlotAddress>,
}

impl Welcome {
    /// A place in a job that has only this node, and no agent.
    pub(crate) fn here(rank: usize, size: usize, secret: Secret) -> Self {
        Self {
            rank,
            size,
            node: 0,
            host: crate::system::hostname(),
            address: None,
            traced: false,
            secret,
            variables: Vec::new(),
            call_slot: None,
        }
    }
}

/// How a rank finds its [note](crate::call_slot).
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct SlotAddress {
    /// The agent's descriptor, under `/proc`.
    pub path: String,
    /// The device and the inode of that file. In another PID namespace the path may lead elsewhere.
    pub identity: (u64, u64),
    /// The rank's number on its node.
    pub index: usize,
}

/// See [`ToRank::Query`].
#[derive(Serialize, Deserialize, Debug, Clone, Copy)]
pub struct Query {
    /// Rises with each query, so that an old answer is not taken for a new one.
    pub number: u64,
    /// Whether to fill in [`Waiting::traffic`], which grows with the number of nodes, and to hand in the trace so far.
    pub traffic: bool,
}

/// What a blocked rank waits for.
#[derive(Serialize, Deserialize, Debug, Clone, Default)]
pub struct Waiting {
    /// The rank's frame counts, for termination detection.
    pub tally: Tally,
    /// Equal in two answers only if the rank has moved no message and changed no window in between.
    pub activity: u64,
    /// The text before the peer: "recv from".
    pub call: String,
    /// The world rank that is waited for, if the call names one.
    pub peer: Option<usize>,
    /// The number of that rank in the call's communicator, unless that is the world.
    pub peer_in_communicator: Option<usize>,
    /// The world ranks of that communicator, as in "ranks 2-3", or nothing.
    pub communicator: String,
    /// The text after the peer: ", tag 7".
    pub detail: String,
    /// The program's source file and line, a place in its machine code, or nothing.
    pub site: String,
    /// The world ranks that could end the wait; a few of them and [`ANY_RANK`], if there are many.
    pub needs: Vec<usize>,
    /// The collective that the rank is in.
    pub collective: Option<CollectiveCall>,
    /// Likely reasons for the wait.
    pub hints: Vec<String>,
    /// The error of an operation that could not start, and that the program has not looked at.
    pub not_started: Option<String>,
    /// Whether the rank computes between its polls.
    pub is_computing: bool,
    /// Frames exchanged with other nodes.
    pub traffic: Vec<Traffic>,
}

/// In [`Waiting::needs`], it stands for ranks that are not listed.
pub const ANY_RANK: usize = usize::MAX;

/// Identifies one collective call across ranks, and says what a rank passed to it.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct CollectiveCall {
    /// The communicator's context and its lowest world rank, and the number of the call on it.
    pub id: (u64, usize, u32),
    /// Equal on ranks whose calls agree.
    pub fingerprint: [u64; 2],
    /// The call and its arguments, as the user reads them.
    pub description: String,
}

/// Frames between one rank and the ranks of a node.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Traffic {
    /// The node's name.
    pub host: String,
    /// Frames sent to it or waiting to be.
    pub sent: u64,
    /// Frames received from it.
    pub received: u64,
}

/// Why a rank ends the job.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Failure {
    /// The text that follows "rank 3 on node7": " panicked: ...", or ": ..." for a sentence of its own.
    pub message: String,
    /// Set when this may be a mere consequence of another rank's death, as a broken connection is. The launcher then
    /// waits a moment for news of that death, to name it as the cause instead.
    pub is_echo: bool,
}

/// What a rank did, told as it leaves.
#[derive(Serialize, Deserialize, Debug, Clone, Default)]
pub struct Summary {
    /// What it sent, by transport.
    pub sent: Vec<(String, Volume)>,
    /// Its operations on windows, by their path.
    pub one_sided: Vec<(String, Volume)>,
    /// Under `--report`, its files by their paths.
    pub files: Vec<(String, FileUse)>,
    /// Whether its program was built for MPICH.
    pub is_translated: bool,
    /// RC connections that it made.
    pub connections: u64,
    /// Datagrams that it sent again.
    pub resends: u64,
    /// The time from start-up to the end of the closing barrier.
    pub elapsed_ns: u64,
    /// The part of that time in which it only waited.
    pub waited_ns: u64,
    /// Under `--report`, the places that have waited longest, the longest first.
    pub sites: Vec<SiteWait>,
    /// Under `--report`, the world ranks that it has sent the most bytes to, with that number, the most first.
    pub peers: Vec<(usize, u64)>,
    /// How many messages came to it and were never received, and a description of one of them.
    pub unreceived: Option<(u64, String)>,
    /// If it has used verbs.
    pub rdma: Option<RdmaSummary>,
}

/// How a rank's long messages went over verbs.
#[derive(Serialize, Deserialize, Debug, Clone, Default)]
pub struct RdmaSummary {
    /// Bytes that its adapter has moved straight from one of the program's buffers into another.
    pub zero_copy_bytes: u64,
    /// Long buffers that were registered already.
    pub cache_hits: u64,
    /// Long buffers that were not.
    pub cache_misses: u64,
    /// Cached registrations that were dropped because their memory was unmapped or lost its pages.
    pub cache_invalidations: u64,
    /// Why there is no registration cache.
    pub cache_off: Option<String>,
    /// Registrations of the program's memory.
    pub registrations: u64,
    /// Those that the lock limit or the adapter refused, so that the data was copied.
    pub failed_registrations: u64,
    /// How often it had to stop sending until a receiver returned credits.
    pub stalls: u64,
    /// RC connections that it gave up for a busier peer.
    pub evictions: u64,
    /// What it takes to register and deregister one page.
    pub registration_ns: u64,
    /// What each further MiB takes.
    pub registration_ns_per_mib: u64,
    /// How much it may lock, if there is a limit.
    pub lock_limit: Option<u64>,
}

/// An amount of traffic.
#[derive(Serialize, Deserialize, Debug, Clone, Copy, Default)]
pub struct Volume {
    /// Messages, those inside collectives too.
    pub messages: u64,
    /// Their payload.
    pub bytes: u64,
}

/// One entry of a rank's timeline. Times are the node's monotonic clock.
#[derive(Serialize, Deserialize, Debug, Clone)]
#[allow(missing_docs, reason = "the fields' names say it all")]
pub enum TraceEvent {
    /// A call of the API, and where the program made it.
    Call {
        name: Cow<'static, str>,
        site: String,
        start_ns: u64,
        end_ns: u64,
    },
    /// The `ordinal`th message to `peer` was handed over.
    Sent {
        peer: usize,
        ordinal: u64,
        bytes: u64,
        at_ns: u64,
    },
    /// The `ordinal`th message from `peer` met its receive.
    Matched {
        peer: usize,
        ordinal: u64,
        at_ns: u64,
    },
}
