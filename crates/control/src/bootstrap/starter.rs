//! Finds out what has started this process, even through a wrapper that has cleared its environment or closed its
//! descriptors. A task of a launcher must never run in silence as rank 0 of a job of its own.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{MsgFlags, UnixAddr, getsockname, getsockopt, recv, sockopt};
use nix::unistd::{Pid, geteuid, getpid, getppid};

use super::lineage::{self, Role};
use super::variables::{TASK_COUNTS, TASK_NUMBERS, number};
use crate::message::{BOOTSTRAP_VARIABLE, RANK_SOCKET_PREFIX, agent_address};
use crate::settings::variable;
use crate::{MAX_RANKS, system};

/// How slurmstepd's title ends when it runs an allocation's script or shell, and not the tasks of a step.
const SLURM_SCRIPT_STEPS: [&str; 2] = [".batch", ".interactive"];
const HOW_TO_START: &str =
    "Start the program with `rmpirun`, `srun --mpi=pmix` or `srun --mpi=pmi2`.";

pub enum Starter {
    /// A user, a script or a rank, for a job of one rank.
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

/// Whether a wrapper has removed what an agent puts in a rank's environment.
pub fn lacks_agents_variables() -> bool {
    !is_set("RMPI_RANK")
}

impl Starter {
    /// It may be called once, since it takes over descriptors.
    pub fn find() -> io::Result<Self> {
        let role = Role::of(getpid());
        if let Ok(name) = std::env::var(BOOTSTRAP_VARIABLE) {
            return Self::under_agent(&name, role);
        }
        let tasks = TASK_COUNTS.map(|name| (name, number(name)));
        let task_count = tasks.iter().find_map(|(_, count)| *count);
        let is_pmi1 = number("PMI_FD").is_some_and(|it| !is_ranks_socket(it as RawFd))
            && number("PMI_SIZE").is_some();
        let is_pmix = is_set("PMIX_NAMESPACE") && task_count != Some(1);
        if role != Role::Rank && (is_pmi1 || is_pmix) {
            return Self::for_child(role == Role::LateChild || task_count == Some(1));
        }
        if is_pmi1 && let Some(pmi) = Self::pmi1()? {
            return Ok(pmi);
        }
        if is_pmix {
            return Ok(Self::Pmix);
        }
        // If they are there, a rank has unset BOOTSTRAP_VARIABLE alone, to run a program on its own.
        let is_stripped = lacks_agents_variables();
        if is_stripped {
            match call_agent() {
                Some(socket) if is_admitted(&socket) => return Ok(Self::Agent(socket.into())),
                // Another process is that rank.
                Some(_) => return Ok(Self::Nobody),
                None => {}
            }
            // In a PID namespace of its own, the process cannot see its agent.
            if role == Role::Rank
                && let Some(socket) = search_descriptors()
            {
                return Ok(Self::Agent(socket));
            }
        }
        if role == Role::LateChild {
            return Ok(Self::Nobody);
        }
        if is_pmi1 {
            return Err(closed_connection());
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
        if is_stripped
            && task_count.is_none()
            && let Some(daemon) = daemon_of_several()
        {
            return Err(io::Error::other(format!(
                "{daemon} has started this task, but its variables are gone, so the tasks cannot meet\n  \
                 Make the wrapper that clears the environment keep PMI_* and PMIX_*, or use `rmpirun`. \
                 To run the program as a job of one rank, set PMI_SIZE=1 for it."
            )));
        }
        Ok(Self::Nobody)
    }

    /// `name` is the value of [`BOOTSTRAP_VARIABLE`].
    fn under_agent(name: &str, role: Role) -> io::Result<Self> {
        if role == Role::LateChild {
            return Ok(Self::Nobody);
        }
        let inherited = name
            .split_once(':')
            .filter(|_| role == Role::Rank)
            .and_then(|(descriptor, inode)| {
                inherited_socket(descriptor.parse().ok()?, Some(inode.parse().ok()?))
            });
        if let Some(socket) = inherited {
            return Ok(Self::Agent(socket));
        }
        match call_agent() {
            Some(socket) if is_admitted(&socket) => Ok(Self::Agent(socket.into())),
            _ if role == Role::Rank => Err(closed_connection()),
            // An agent that has turned a child away fails the job, unless the rank joins later.
            agent => Self::for_child(agent.is_some()),
        }
    }

    /// A process that a rank has started runs alone, provided that this cannot split the job in silence.
    fn for_child(is_safe_alone: bool) -> io::Result<Self> {
        if is_safe_alone {
            return Ok(Self::Nobody);
        }
        Err(io::Error::other(
            "this process was started by a rank that has not joined its job yet, and cannot take its place\n  \
             Initialize MPI in the rank before it starts workers: in Python, import mpi4py.MPI first. They then run alone.",
        ))
    }

    fn pmi1() -> io::Result<Option<Self>> {
        let number = |name: &str| variable::<usize>(name).map_err(io::Error::other);
        let found = (number("PMI_FD")?, number("PMI_RANK")?, number("PMI_SIZE")?);
        let (Some(descriptor), Some(rank), Some(size)) = found else {
            return Ok(None);
        };
        check_place(rank, size)?;
        let socket = inherited_socket(descriptor as RawFd, None);
        Ok(socket.map(|socket| Self::Pmi1 { socket, rank, size }))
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

/// Whether the descriptor is a socket with the name that an agent gives to a rank's.
fn is_ranks_socket(descriptor: RawFd) -> bool {
    getsockname::<UnixAddr>(descriptor).is_ok_and(|address| {
        let name = address.as_abstract().unwrap_or_default();
        name.starts_with(RANK_SOCKET_PREFIX.as_bytes())
    })
}

fn search_descriptors() -> Option<OwnedFd> {
    let entries = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
    let mut descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    inherited_socket(descriptors.find(|&it| is_ranks_socket(it))?, None)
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

/// The name of another launcher's daemon among this process's ancestors, unless that is known to run only one task.
fn daemon_of_several() -> Option<&'static str> {
    let mut task_count = None;
    for ancestor in system::ancestry(getppid()) {
        if let Some(daemon) = lineage::daemon_name(ancestor) {
            let title = lineage::words(ancestor, "cmdline").concat();
            let is_script = SLURM_SCRIPT_STEPS.iter().any(|it| title.contains(it));
            return (!is_script && task_count != Some(1)).then_some(daemon);
        }
        task_count = task_count.or_else(|| task_count_of(ancestor));
    }
    None
}

/// The number of tasks in the environment that a wrapper was started with.
fn task_count_of(wrapper: Pid) -> Option<usize> {
    let entries = lineage::words(wrapper, "environ");
    TASK_COUNTS.into_iter().find_map(|name| {
        let mut values = entries.iter();
        values.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    })
}
