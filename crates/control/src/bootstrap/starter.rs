//! Finds out what has started this process, even through a wrapper that has cleared its environment or closed its
//! descriptors. A task of a launcher must never run in silence as rank 0 of a job of its own.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{MsgFlags, UnixAddr, getsockname, getsockopt, recv, sockopt};
use nix::unistd::{geteuid, getppid};

use crate::message::{BOOTSTRAP_VARIABLE, RANK_SOCKET_PREFIX, agent_address};
use crate::settings::variable;
use crate::{MAX_RANKS, system};

/// Variables in which launchers give the number of their tasks. Slurm's is late, since others run within its steps.
const TASK_COUNTS: [&str; 7] = [
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "MPIRUN_NPROCS",
    "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_SIZE",
    "SLURM_STEP_NUM_TASKS",
];
/// Those in which they give a task's own number.
const TASK_NUMBERS: [&str; 6] = [
    "PMI_RANK",
    "PMI_ID",
    "PALS_RANKID",
    "ALPS_APP_PE",
    "MP_CHILD",
    "OMPI_COMM_WORLD_RANK",
];
/// The processes through which launchers start their tasks, as `ps` shows them.
const DAEMONS: [&str; 7] = [
    "slurmstepd",
    "hydra_pmi_proxy",
    "orted",
    "orterun",
    "prted",
    "prterun",
    "palsd",
];
const HOW_TO_START: &str =
    "Start the program with `rmpirun`, `srun --mpi=pmix` or `srun --mpi=pmi2`.";

pub enum Starter {
    /// A user or a script, for a job of one rank.
    Nobody,
    Agent(OwnedFd),
    Pmi1 {
        socket: OwnedFd,
        rank: usize,
        size: usize,
    },
    Pmix,
}

fn is_set(name: &str) -> bool {
    std::env::var_os(name).is_some()
}

fn number(name: &str) -> Option<usize> {
    variable(name).ok().flatten()
}

/// Whether a wrapper has removed what an agent puts in a rank's environment.
pub fn lacks_agents_variables() -> bool {
    !is_set("RMPI_RANK")
}

impl Starter {
    /// It may be called once, since it takes over descriptors.
    pub fn find() -> io::Result<Self> {
        if let Ok(name) = std::env::var(BOOTSTRAP_VARIABLE) {
            let inherited = name.split_once(':').and_then(|(descriptor, inode)| {
                inherited_socket(descriptor.parse().ok()?, Some(inode.parse().ok()?))
            });
            let socket = inherited.or_else(|| call_agent().filter(is_admitted).map(OwnedFd::from));
            return socket.map(Self::Agent).ok_or_else(closed_connection);
        }
        if let Some(pmi) = Self::pmi1()? {
            return Ok(pmi);
        }
        let tasks = TASK_COUNTS.map(|name| (name, number(name)));
        let is_only_task = tasks.iter().find_map(|(_, count)| *count) == Some(1);
        if is_set("PMIX_NAMESPACE") && !is_only_task {
            return Ok(Self::Pmix);
        }
        // If they are there, a rank has unset BOOTSTRAP_VARIABLE alone, to run a program on its own.
        let is_stripped = lacks_agents_variables();
        if is_stripped {
            match call_agent() {
                Some(socket) if is_admitted(&socket) => return Ok(Self::Agent(socket.into())),
                // Another process is that rank already.
                Some(_) => return Ok(Self::Nobody),
                None => {}
            }
            // In a PID namespace of its own, the process cannot see its agent.
            if let Some(socket) = search_descriptors() {
                return Ok(Self::Agent(socket));
            }
        }
        let counted = tasks.into_iter().find_map(|(name, count)| {
            count
                .filter(|&count| count > 1)
                .map(|count| format!("one of {count} tasks ({name})"))
        });
        let numbered = TASK_NUMBERS.into_iter().find_map(|name| {
            number(name)
                .filter(|&task| task > 0)
                .map(|task| format!("task {task} of several ({name})"))
        });
        // An agent sets some of those numbers too.
        if let Some(task) = counted.or(numbered.filter(|_| is_stripped)) {
            return Err(io::Error::other(format!(
                "this is {task}, but their launcher gives them no way to meet\n  {HOW_TO_START}"
            )));
        }
        let has_launchers_variables = is_set("SLURM_JOB_ID") || TASK_COUNTS.into_iter().any(is_set);
        if is_stripped
            && !has_launchers_variables
            && let Some(daemon) = daemon_above()
        {
            let _ = writeln!(
                io::stderr(),
                "rmpi: warning: this runs as a job of one rank, since none of the variables of {daemon} has reached it\n  \
                 If a wrapper clears the environment, make it keep PMI_* and PMIX_*, or use `rmpirun`."
            );
        }
        Ok(Self::Nobody)
    }

    fn pmi1() -> io::Result<Option<Self>> {
        let number = |name: &str| variable::<usize>(name).map_err(io::Error::other);
        let found = (number("PMI_FD")?, number("PMI_RANK")?, number("PMI_SIZE")?);
        let (Some(descriptor), Some(rank), Some(size)) = found else {
            return Ok(None);
        };
        check_place(rank, size)?;
        let socket = inherited_socket(descriptor as RawFd, None).ok_or_else(closed_connection)?;
        Ok(Some(Self::Pmi1 { socket, rank, size }))
    }
}

/// Checks what a PMI server has said.
pub fn check_place(rank: usize, size: usize) -> io::Result<()> {
    if rank < size && size <= MAX_RANKS {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "PMI says rank {rank} of {size}; the limit is {MAX_RANKS} ranks"
    )))
}

fn closed_connection() -> io::Error {
    io::Error::other(format!(
        "the connection to the launcher is closed\n  A wrapper must leave it open. \
         To run a program on its own from inside a job, unset {BOOTSTRAP_VARIABLE} and PMI_FD."
    ))
}

/// Takes over the socket that the launcher left open, and hides it from this process's children.
fn inherited_socket(descriptor: RawFd, inode: Option<u64>) -> Option<OwnedFd> {
    let found = std::fs::metadata(format!("/proc/self/fd/{descriptor}")).ok()?;
    // The inode tells the launcher's socket from another one that has been given the same descriptor since.
    if !found.file_type().is_socket() || inode.is_some_and(|inode| inode != found.ino()) {
        return None;
    }
    // SAFETY: it is the open socket that the launcher made for this process, and `Bootstrap::join` runs only once.
    let socket = unsafe { OwnedFd::from_raw_fd(descriptor) };
    fcntl(&socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
    Some(socket)
}

/// The open socket that has the name which an agent gives to a rank's.
fn search_descriptors() -> Option<OwnedFd> {
    let is_ranks_socket = |&descriptor: &RawFd| {
        getsockname::<UnixAddr>(descriptor).is_ok_and(|address| {
            let name = address.as_abstract().unwrap_or_default();
            name.starts_with(RANK_SOCKET_PREFIX.as_bytes())
        })
    };
    let entries = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
    let mut descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    inherited_socket(descriptors.find(is_ranks_socket)?, None)
}

/// A new connection to the agent among this process's ancestors.
fn call_agent() -> Option<UnixStream> {
    system::ancestry(getppid()).find_map(|ancestor| {
        let socket = UnixStream::connect_addr(&agent_address(ancestor).ok()?).ok()?;
        // Anybody can listen on that name.
        let listener = getsockopt(&socket, sockopt::PeerCredentials).ok()?;
        let is_own = listener.pid() == ancestor.as_raw() && listener.uid() == geteuid().as_raw();
        is_own.then_some(socket)
    })
}

/// Whether the agent takes this process for one of its ranks. It answers with its preamble, or closes the connection.
fn is_admitted(socket: &UnixStream) -> bool {
    loop {
        match recv(socket.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK) {
            Err(Errno::EINTR) => {}
            peeked => return peeked == Ok(1),
        }
    }
}

/// The name of another launcher's daemon among this process's ancestors.
fn daemon_above() -> Option<&'static str> {
    system::ancestry(getppid()).find_map(|ancestor| {
        let name = std::fs::read_to_string(format!("/proc/{ancestor}/comm")).ok()?;
        DAEMONS
            .into_iter()
            .find(|&daemon| daemon == name.trim_end())
    })
}
