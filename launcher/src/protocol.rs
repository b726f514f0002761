//! What the launcher and an agent say to each other over the agent's standard input and output, and what agents say
//! to each other round their ring. All must be of one build, which [`PREAMBLE`] checks.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mio::{Registry, Token, net::TcpStream};
use rmpi_control::exchange::Publication;
use rmpi_control::framing::{Connection, MAX_FRAME_BYTES, Preamble, identifier};
use rmpi_control::gate::Secret;
use rmpi_control::message::{self, Failure, FromRank, Waiting};
use rmpi_control::network::{Interface, NetworkChoice, PortRange};
use rmpi_control::settings::Overrides;
use rmpi_control::termination::{Tally, Verdict};
use rmpi_verbs::health::Health;
use rmpi_verbs::ports::Port;
use rmpi_verbs::{Probe, Unusable};
use serde::{Deserialize, Serialize};

pub const PREAMBLE: Preamble = Preamble {
    magic: *b"\0rmpi-ag",
    version: identifier(
        identifier(message::PREAMBLE.version, rmpi_verbs::SOURCE_HASH),
        env!("RMPI_SOURCE_HASH"),
    ),
};

/// A connection of this protocol. An event for `token` means that it may get further.
pub fn connection_over(
    stream: TcpStream,
    registry: &Registry,
    token: Token,
) -> io::Result<Connection> {
    stream.set_nodelay(true)?;
    let connection = Connection::new(stream.into(), None, PREAMBLE)?;
    connection.register(registry, token)?;
    Ok(connection)
}

/// The most of a stream, or of a staged program, in one message.
pub const CHUNK_BYTES: usize = 32 << 10;
const _: () = assert!(2 * CHUNK_BYTES <= MAX_FRAME_BYTES);

/// How much the launcher may write ahead of [`FromAgent::Read`], where the login needs such flow control.
pub const LOGIN_ALLOWANCE_BYTES: usize = CHUNK_BYTES;
/// An agent sends [`FromAgent::Read`] once it has read this much.
pub const READ_REPORT_BYTES: usize = CHUNK_BYTES / 2;
// Otherwise the launcher could use up its allowance before the agent had anything to report.
const _: () = assert!(READ_REPORT_BYTES <= LOGIN_ALLOWANCE_BYTES);

/// The value of `--peer-timeout`, and the times that follow from it.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct PeerTimeout(pub Duration);

impl PeerTimeout {
    /// A rank is stalled once its agent has found it unmoved at so many looks in a row. They span [`Self::silence`].
    pub const STALL_LOOKS: u32 = 5;

    /// The time between those looks.
    pub fn stall_interval(self) -> Duration {
        self.silence() / (Self::STALL_LOOKS - 1)
    }

    /// The time between heartbeats.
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
    /// The next chunk of a program of `--stage`. All come before `Setup`.
    Stage {
        program: usize,
        chunk: Vec<u8>,
    },
    /// Asks for [`FromAgent::Hello`].
    Setup(Setup),
    Start(Box<Start>),
    /// Standard input, for the rank that reads it. An empty chunk is the end.
    Stdin(Vec<u8>),
    /// This many more bytes of output may be sent.
    Credit(usize),
    Signal(i32),
    /// Stop the ranks, and expect no heartbeats until the next `Resume`.
    Pause,
    Resume,
    /// Asks for [`FromAgent::States`].
    QueryStates {
        with_traffic: bool,
    },
    /// Answers [`FromAgent::StatusRequest`].
    Status(String),
    /// Kill the ranks after `grace`. Those that wait in a call exit at once, unless they got a signal to handle.
    Abort {
        grace: Duration,
        was_signalled: bool,
    },
    /// Asks for [`FromAgent::Clock`].
    Ping {
        launcher_ns: u64,
    },
    Heartbeat,
}

/// What all the agents of a Slurm job step read on their standard input. Each then connects to the launcher.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub secret: Secret,
    /// The [`Hello::identity`] of the launcher's node.
    pub identity: String,
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    /// Each node's name, and the number with which its agent greets the launcher.
    pub nodes: Vec<(String, usize)>,
}

/// The launcher's own number in those greetings.
pub const LAUNCHER: usize = u32::MAX as usize;

/// What an agent must know before the launcher has heard from every node.
#[derive(Serialize, Deserialize, Clone)]
pub struct Setup {
    pub secret: Secret,
    pub peer_timeout: PeerTimeout,
    /// Whether there may be other nodes, so that the agent must listen for the ring.
    pub listens: bool,
    pub port_range: Option<PortRange>,
    pub control_net: Option<NetworkChoice>,
    /// Set only by `--check`, which verifies that each node has this network.
    pub data_net: Option<NetworkChoice>,
    /// Set only by `--check`, the only reader of [`Hello::rdma`]: what the ports are probed with.
    pub check: Option<Overrides>,
}

/// One node's part of the job.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub programs: Vec<Program>,
    /// The lowest rank of each program.
    pub first_ranks: Vec<usize>,
    /// What every program gets on top of the agent's environment.
    pub environment: Environment,
    pub limits: Limits,
    pub host: String,
    /// The world rank of each local rank.
    pub ranks: Vec<usize>,
    /// The number of ranks in the job.
    pub size: usize,
    pub position: RingPosition,
    pub next_host: String,
    /// Where the next node may be reached, the likeliest first.
    pub next_addresses: Vec<SocketAddr>,
    pub previous_host: String,
    pub binding: Binding,
    pub stdin_rank: Option<usize>,
    pub traced: bool,
    /// For each rank of `--debug`, the words that go before its program.
    pub debuggers: BTreeMap<usize, Vec<String>>,
    /// Slurm sends the SIGQUIT of `scancel` to the ranks too, and it must not kill them.
    pub ignores_quit: bool,
    /// Tells this job from the user's others, for `--status`.
    pub job_number: u32,
}

impl Start {
    /// The index of a local rank's program.
    pub fn program_of(&self, local_rank: usize) -> usize {
        self.first_ranks
            .partition_point(|&first| first <= self.ranks[local_rank])
            - 1
    }
}

/// What the ranks inherit from the launcher's process, on whichever node they run.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Limits {
    pub core_bytes: u64,
    pub stack_bytes: u64,
    pub umask: u32,
}

/// How an agent divides its node's cores among its ranks.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Binding {
    pub extent: Extent,
    pub cores_per_rank: usize,
    /// Ranks are dealt round these domains, this many at a time.
    pub dealing: Option<(Domain, usize)>,
    /// Whether each hardware thread counts as a core.
    pub counts_threads: bool,
    /// Whether ranks may outnumber the CPUs without a warning.
    pub may_oversubscribe: bool,
}

/// What a rank is bound to.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub enum Extent {
    Unbound,
    /// An even share of the cores.
    Share,
    /// [`Binding::cores_per_rank`] of that share.
    Cores,
    /// The whole domain in which the share begins.
    Domain(Domain),
}

/// Cores that belong together.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub enum Domain {
    Socket,
    Numa,
    L3,
}

/// How much of a node its agent may use.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct NodeSize {
    pub sockets: usize,
    pub numa_nodes: usize,
    pub cores: usize,
    /// Hardware threads.
    pub cpus: usize,
}

/// A node's place in the ring.
#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct RingPosition {
    pub node: usize,
    pub nodes: usize,
}

impl RingPosition {
    pub fn next(self) -> usize {
        (self.node + 1) % self.nodes
    }

    pub fn previous(self) -> usize {
        (self.node + self.nodes - 1) % self.nodes
    }
}

pub type Environment = BTreeMap<OsString, OsString>;

#[derive(Serialize, Deserialize, Clone)]
pub struct Program {
    pub path: OsString,
    pub arguments: Vec<OsString>,
    /// What it gets on top of the job's.
    pub environment: Environment,
    pub wdir: OsString,
    /// If not, a node that lacks the directory uses the login's.
    pub is_wdir_required: bool,
}

impl Program {
    /// The value that the program gets for a variable, from its own environment or from the `job`'s.
    pub fn variable<'a>(&'a self, name: &str, job: &'a Environment) -> Option<&'a OsStr> {
        let name = OsStr::new(name);
        Some(self.environment.get(name).or(job.get(name))?)
    }
}

#[derive(Serialize, Deserialize)]
pub enum FromAgent {
    Hello(Box<Hello>),
    Started {
        rank: usize,
        pid: u32,
        /// Empty if the rank is not bound.
        cpus: Vec<usize>,
    },
    /// The previous node has connected to this one.
    RingFormed {
        interface: String,
    },
    /// A message of this rank that the agent does not handle itself.
    Rank(usize, FromRank),
    Output(Stream, Vec<u8>),
    /// The agent has read this many more bytes of its connection.
    Read(usize),
    /// One more chunk of input may be sent.
    StdinCredit,
    Exited(RankExit),
    Verdict(Verdict),
    /// Each rank that waits in a call, and what for.
    States(Vec<(usize, Waiting)>),
    /// The same for ranks that have just been found [stalled](PeerTimeout::STALL_LOOKS).
    Stalled(Vec<(usize, Waiting)>),
    /// This rank has now been outside rmpi for as long, and has used no CPU; or that has ended.
    Dormant(usize, bool),
    /// Somebody has run `rmpirun --status` on this node.
    StatusRequest,
    /// The agent has got SIGQUIT.
    Quit,
    Warning(String),
    Failed(Failure),
    /// The time in the ping, and the node's own.
    Clock {
        launcher_ns: u64,
        node_ns: u64,
    },
    /// Every rank has exited, and all output has been sent.
    Done,
    Heartbeat,
}

/// A rank's standard output or standard error.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub rank: usize,
    pub is_stderr: bool,
}

impl Stream {
    /// The standard output and the standard error of `rank`.
    pub fn both(rank: usize) -> [Self; 2] {
        [false, true].map(|is_stderr| Self { rank, is_stderr })
    }
}

#[derive(Serialize, Deserialize)]
pub struct RankExit {
    pub rank: usize,
    pub exit: Exit,
    /// Whether the rank had called `run` or `MPI_Init`.
    pub had_joined: bool,
    /// The call of rmpi that a signal has killed it in.
    pub call: Option<String>,
    /// Where its core file is, as a sentence, if it has left one.
    pub core_file: Option<String>,
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub enum Exit {
    Status(u8),
    Signal(i32),
}

/// What an agent has found on its node.
#[derive(Serialize, Deserialize, Clone)]
pub struct Hello {
    /// Equal for two names of one node.
    pub identity: String,
    /// The TCP port on which the agent listens for the ring.
    pub port: u16,
    pub interfaces: Vec<Interface>,
    /// The address that ssh came in on.
    pub ssh_address: Option<IpAddr>,
    pub rdma: Vec<RdmaPort>,
    pub lock_limit: Option<usize>,
    pub size: NodeSize,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct RdmaPort {
    pub port: Port,
    pub health: Health,
    /// Absent unless it is active.
    pub probe: Option<Result<Probe, Unusable>>,
}

/// From an agent to the next one in the ring.
#[derive(Serialize, Deserialize)]
pub enum RingMessage {
    /// What the ranks on node `origin` bring to the current exchange.
    Publications {
        origin: usize,
        publications: Vec<Publication>,
    },
    /// A wave of termination detection, with its sums so far.
    Wave(Tally),
    /// Every rank on the nodes so far has entered the closing barrier.
    Closing,
    /// The closing barrier is over.
    Release,
    Heartbeat,
}
