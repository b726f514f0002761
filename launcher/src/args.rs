//! The command line as typed. Help, the man page and the completions all come from here.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgGroup, Parser, ValueEnum, ValueHint};
use rmpi_control::network::{NetworkChoice, PortRange};
use rmpi_control::{
    MAX_RANKS,
    settings::{DeviceChoice, Transports},
};

use crate::pages::Page;
use crate::protocol::Domain;

const EXAMPLES: &str = "\
Examples:
  rmpirun -n 4 ./app                     four ranks on this machine
  rmpirun -H node1:2,node2:2 ./app       two on each of two hosts, over ssh
  rmpirun ./app                          inside a Slurm or Grid Engine allocation
  rmpirun -n 1 ./boss : -n 7 ./worker    two programs in one job
  rmpirun -f hosts --check               are the hosts ready for RDMA?
  rmpirun -f hosts --report ./app        was RDMA used, and who waited?

To see what every rank is doing, press Ctrl-\\ or run `rmpirun --status`.

The exit status is that of the first rank to fail (128 + N for signal N), 124 for --timeout, 2 for bad usage or
input, and 1 for any other failure.";

/// Starts a program as the ranks of a parallel job.
#[derive(Parser)]
#[command(name = "rmpirun", version, after_help = EXAMPLES, args_override_self = true)]
#[command(mut_arg("command", |arg| arg.required_unless_present_any(["check", "dry_run", "generate", "status"])))]
#[command(group(ArgGroup::new("answer").args(["check", "status", "report"]).multiple(true)))]
pub struct Args {
    #[command(flatten)]
    pub first: Part,
    /// The parts of the command line after each `:`.
    #[arg(skip)]
    pub others: Vec<Part>,
    /// Give every host this many slots
    #[arg(long, short_alias = 'N', aliases = ["ppn", "npernode", "perhost"], value_name = "N", value_parser = count, help_heading = "Placement")]
    pub ranks_per_node: Option<usize>,
    /// Give every host this many slots for each of its sockets
    #[arg(long, alias = "npersocket", value_name = "N", value_parser = count, conflicts_with = "ranks_per_node", help_heading = "Placement")]
    pub ranks_per_socket: Option<usize>,
    /// Give every host this many slots for each of its NUMA nodes
    #[arg(long, value_name = "N", value_parser = count, conflicts_with_all = ["ranks_per_node", "ranks_per_socket"], help_heading = "Placement")]
    pub ranks_per_numa: Option<usize>,
    /// The order in which ranks are placed
    #[arg(
        long,
        value_name = "HOW",
        default_value = "slot",
        ignore_case = true,
        help_heading = "Placement"
    )]
    pub map_by: MapBy,
    /// Which cores a rank may use. No rank is bound if ranks outnumber the node's CPUs
    #[arg(
        long,
        value_name = "WHAT",
        default_value = "auto",
        ignore_case = true,
        help_heading = "Placement"
    )]
    pub bind_to: BindTo,
    /// Give each rank this many cores, for its threads
    #[arg(long, aliases = ["cpus-per-proc", "depth"], value_name = "N", value_parser = count, help_heading = "Placement")]
    pub cpus_per_rank: Option<usize>,
    /// Count each hardware thread as a core
    #[arg(long, help_heading = "Placement")]
    pub use_hwthread_cpus: bool,
    /// Do not warn when ranks or their threads outnumber the CPUs
    #[arg(long, help_heading = "Placement")]
    pub oversubscribe: bool,
    /// Print each rank's CPUs as it starts
    #[arg(long, aliases = ["display-map", "print-rank-map"], help_heading = "Placement")]
    pub report_bindings: bool,
    /// Print each rank's host, and start nothing
    #[arg(long, help_heading = "Placement")]
    pub dry_run: bool,

    /// Like -x, but for every program of the job
    #[arg(long, value_name = "NAME=VALUE", help_heading = "Starting")]
    pub genv: Vec<OsString>,
    /// Use this in place of ssh; it is run as `COMMAND HOST SHELL-LINE` [default: ssh, or the scheduler's own]
    #[arg(long, aliases = ["launcher-exec", "bootstrap-exec"], value_name = "COMMAND", help_heading = "Starting")]
    pub rsh: Option<String>,
    /// Log in to at most this many hosts at once
    #[arg(long, value_name = "N", default_value = "32", value_parser = count, help_heading = "Starting")]
    pub max_logins: usize,
    /// Copy rmpirun and the program to the hosts, and remove them afterwards
    #[arg(long, alias = "preload-binary", help_heading = "Starting")]
    pub stage: bool,

    /// The transports to allow, with commas: shm, tcp, verbs (or rc or ud, for one kind of queue pair)
    #[arg(long, value_name = "LIST", help_heading = "Networks")]
    pub transport: Option<Transports>,
    /// The RDMA adapters or ports to choose among, such as mlx5_0:1,mlx5_1 [default: the fastest active one nearest the rank]
    #[arg(long, value_name = "NAME[:PORT],...", help_heading = "Networks")]
    pub device: Option<DeviceChoice>,
    /// The network for rmpirun's own traffic between nodes [default: the one that ssh came in on]
    #[arg(long, value_name = "IFACE|CIDR", help_heading = "Networks")]
    pub control_net: Option<NetworkChoice>,
    /// The network of the tcp transport [default: that of --control-net]
    #[arg(
        long,
        alias = "iface",
        value_name = "IFACE|CIDR",
        help_heading = "Networks"
    )]
    pub data_net: Option<NetworkChoice>,
    /// Listen only on these TCP ports
    #[arg(long, value_name = "A-B", help_heading = "Networks")]
    pub port_range: Option<PortRange>,
    /// What moves non-blocking operations along: only the program's calls, or a thread too [default: calls]
    #[arg(long, value_name = "WHAT", value_parser = ["calls", "thread"], help_heading = "Networks")]
    pub progress: Option<String>,

    /// Start each line of output with its rank
    #[arg(
        long,
        short_alias = 'l',
        alias = "prepend-rank",
        help_heading = "Input and output"
    )]
    pub tag_output: bool,
    /// Start each line of output with the time, in UTC, at which rmpirun writes it
    #[arg(long, conflicts_with = "output_dir", help_heading = "Input and output")]
    pub timestamp_output: bool,
    /// Write each rank's output to DIR/rank-N.out and DIR/rank-N.err, not to the terminal
    #[arg(long, alias = "output-filename", value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Input and output")]
    pub output_dir: Option<PathBuf>,
    /// The rank that reads standard input [default: that of --debug, or 0]
    #[arg(long, value_name = "RANK|none", value_parser = stdin_choice, help_heading = "Input and output")]
    stdin: Option<StdinChoice>,

    /// Show what every rank is doing after this long, and end the job
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Diagnosis")]
    pub timeout: Option<Duration>,
    /// The variable that has set it, if no option has.
    #[arg(skip)]
    pub timeout_variable: Option<&'static str>,
    /// End the job when a host or the fabric is silent for this long. Warn of waiting ranks that move no message for 4/5 of it
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds, help_heading = "Diagnosis")]
    pub peer_timeout: Duration,
    /// Show where the ranks run, what carried their messages, and how long each waited
    #[arg(long, help_heading = "Diagnosis")]
    pub report: bool,
    /// Write a timeline of all calls and messages, for Perfetto
    #[arg(long, value_name = "FILE", help_heading = "Diagnosis")]
    pub trace: Option<PathBuf>,
    /// Run one rank under a tool, such as 3:gdb, 3:valgrind or '3:perf record'
    #[arg(long, value_name = "RANK:COMMAND", value_parser = debugger, help_heading = "Diagnosis")]
    pub debug: Vec<Debugger>,
    /// Show what the ranks of your running jobs are doing, from the launching machine or any of their nodes
    #[arg(long, conflicts_with_all = ["command", "check", "dry_run"], help_heading = "Diagnosis")]
    pub status: bool,
    /// Check each host's login, rmpirun version, lock limit and RDMA ports, send messages between them, and run no program
    #[arg(long, conflicts_with = "command", help_heading = "Diagnosis")]
    pub check: bool,
    /// Print the result of --check, --status or --report as JSON, on standard output
    #[arg(long, requires = "answer", help_heading = "Diagnosis")]
    pub json: bool,
    // With --check: run only its job, which sends the messages.
    #[arg(long, hide = true)]
    pub check_messages: bool,

    /// Print the man page, or completions for a shell
    #[arg(long, value_name = "WHAT")]
    pub generate: Option<Page>,
    // Accepted in silence, since job scripts for Open MPI often have it.
    #[arg(long, hide = true)]
    allow_run_as_root: bool,
}

// One program of the job, with the options that apply to it alone. A doc comment here would replace that of `Args`.
#[derive(Parser)]
#[command(name = "rmpirun ... :", args_override_self = true)]
pub struct Part {
    /// The number of ranks [default: one for each slot, or for each CPU of this machine]
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = count, help_heading = PART)]
    pub ranks: Option<usize>,
    /// Hosts and their slots (a slot holds one rank), such as a:2,b:2 or node[01-16]:4
    #[arg(short = 'H', long, alias = "hosts", value_name = "LIST", help_heading = PART)]
    pub host: Vec<String>,
    /// A file of hosts, in the format of Open MPI, MPICH, Grid Engine, PBS or LSF
    #[arg(short = 'f', long, aliases = ["machinefile", "machine", "default-hostfile"], value_name = "FILE", conflicts_with = "host", help_heading = PART)]
    pub hostfile: Option<PathBuf>,
    /// Set a variable in the ranks, or pass on one that they would not get, such as DISPLAY
    #[arg(short = 'x', value_name = "NAME[=VALUE]", help_heading = PART)]
    pub export: Vec<OsString>,
    /// The ranks' working directory [default: this one]
    #[arg(long, alias = "wd", value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = PART)]
    pub wdir: Option<PathBuf>,
    /// The program and its arguments. A `:` starts another program; to pass `:` as an argument, put `--` before the program
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

const PART: &str = "For each program";

impl Args {
    pub fn stdin_rank(&self) -> Option<usize> {
        let default = self.debug.first().map_or(0, |debugger| debugger.rank);
        self.stdin.map_or(Some(default), |choice| choice.rank)
    }

    /// How many ranks each socket or each NUMA node is to get.
    pub fn ranks_per_domain(&self) -> Option<(Domain, usize)> {
        let per_socket = self.ranks_per_socket.map(|ranks| (Domain::Socket, ranks));
        per_socket.or(self.ranks_per_numa.map(|ranks| (Domain::Numa, ranks)))
    }

    /// What has set the time limit, for messages.
    pub fn timeout_name(&self) -> &'static str {
        self.timeout_variable.unwrap_or("--timeout")
    }

    /// Every program of the job, in the order of their ranks.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        std::iter::once(&self.first).chain(&self.others)
    }
}

impl Part {
    pub fn names_hosts(&self) -> bool {
        self.hostfile.is_some() || !self.host.is_empty()
    }
}

#[derive(ValueEnum, Clone, Copy, PartialEq)]
pub enum MapBy {
    /// Fill each host's slots in turn
    #[value(aliases = ["core", "hwthread"])]
    Slot,
    /// Place ranks on the hosts round-robin
    Node,
    /// Fill each host in turn, round-robin over its sockets
    #[value(alias = "package")]
    Socket,
    /// Fill each host in turn, round-robin over its NUMA nodes
    Numa,
    /// Fill each host in turn, round-robin over its level-3 caches
    #[value(alias = "l3cache")]
    L3,
}

#[derive(ValueEnum, Clone, Copy, PartialEq)]
pub enum BindTo {
    /// An even share of the node's cores
    Auto,
    /// One core of that share, or as many as --cpus-per-rank says
    Core,
    /// One hardware thread of that share, or as many as --cpus-per-rank says
    #[value(alias = "thread")]
    Hwthread,
    /// The whole socket in which that share begins
    #[value(alias = "package")]
    Socket,
    /// The whole NUMA node
    Numa,
    /// All cores of the level-3 cache
    #[value(alias = "l3cache")]
    L3,
    /// Any core
    None,
}

#[derive(Clone, Copy)]
struct StdinChoice {
    rank: Option<usize>,
}

/// A value of `--debug`.
#[derive(Clone)]
pub struct Debugger {
    pub rank: usize,
    /// The words that go before the program.
    pub words: Vec<String>,
}

fn debugger(text: &str) -> Result<Debugger, &'static str> {
    let parse = || {
        let (rank, command) = text.split_once(':')?;
        let mut words = shlex::split(command)?;
        // gdb would take the program's arguments for its own.
        if Path::new(words.first()?).ends_with("gdb") && !words.iter().any(|word| word == "--args")
        {
            words.push("--args".into());
        }
        Some(Debugger {
            rank: rank.parse().ok()?,
            words,
        })
    };
    parse().ok_or("give a rank and a command, such as 3:valgrind or '0:gdb -ex run'")
}

pub fn count(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|count| (1..=MAX_RANKS).contains(count))
        .ok_or(format!(
            "give a number from 1 to the limit of {MAX_RANKS} ranks"
        ))
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.001..=1e9).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give a number of seconds from 0.001 to 1e9")
}

fn stdin_choice(text: &str) -> Result<StdinChoice, &'static str> {
    let rank = match text {
        "none" => None,
        _ => Some(text.parse().map_err(|_| "give a rank, or none")?),
    };
    Ok(StdinChoice { rank })
}
