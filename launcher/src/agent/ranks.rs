//! The processes of a node's ranks: starting them, signalling them and reaping them.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::Resource;
use nix::sys::signal::{Signal, killpg};
use nix::sys::stat::fstat;
use nix::unistd::{Pid, setpgid};
use rmpi_control::message::BOOTSTRAP_VARIABLE;
use rmpi_control::system::{self, Limit};

use super::subreaper;
use crate::protocol::{Exit, Program, Start};
use crate::{program, signals};

/// What all the ranks of this node are started with.
pub struct Spawner {
    file: PathBuf,
    wdir: PathBuf,
    /// Set if `wdir` is not the one that was asked for.
    pub warning: Option<String>,
    /// The agent raises its own limit, to hold three descriptors for each rank. The ranks get the original back.
    descriptor_limit: Option<Limit>,
}

impl Spawner {
    /// Enters the working directory, and finds the program unless it has been `staged`.
    pub fn new(program: &Program, staged: Option<PathBuf>) -> Result<Self, String> {
        let mut wdir = PathBuf::from(&program.wdir);
        let mut warning = None;
        if let Err(error) = std::env::set_current_dir(&wdir) {
            if program.is_wdir_required {
                return Err(format!("--wdir {}: {error}", wdir.display()));
            }
            warning = Some(format!(
                "cannot enter {}, so the ranks start in the login's own directory\n  Choose one with --wdir.",
                wdir.display()
            ));
            wdir = std::env::current_dir().unwrap_or_else(|_| "/".into());
        }
        let mut variables = program.environment.iter();
        let job_path =
            variables.find_map(|(name, value)| (name == "PATH").then_some(value.as_os_str()));
        let login_path = std::env::var_os("PATH");
        let search_paths = job_path.into_iter().chain(login_path.as_deref());
        let Some(file) =
            staged.or_else(|| program::find(program.path.as_ref(), search_paths, &wdir))
        else {
            return Err(format!(
                "cannot find the program {}\n  Check the path. For a host that lacks it, pass --stage.",
                program.path.display()
            ));
        };
        Ok(Self {
            file,
            wdir,
            warning,
            descriptor_limit: system::raise_limit(Resource::RLIMIT_NOFILE),
        })
    }

    /// Starts one rank, with `bootstrap` as its end of the connection to the agent. With no `cpus` it is not bound.
    pub fn spawn(
        &self,
        start: &Start,
        local_rank: usize,
        bootstrap: UnixStream,
        cpus: &[usize],
    ) -> io::Result<Child> {
        let mut command = self.command(start, local_rank);
        let socket_name = format!("{}:{}", bootstrap.as_raw_fd(), fstat(&bootstrap)?.st_ino);
        command.env(BOOTSTRAP_VARIABLE, socket_name);
        let mut cpu_set = CpuSet::new();
        for &cpu in cpus {
            cpu_set.set(cpu)?;
        }
        let is_bound = !cpus.is_empty();
        let descriptor_limit = self.descriptor_limit;
        let agent = std::process::id();
        let this_process = Pid::from_raw(0);
        let prepare = move || {
            allow_cma_among_descendants_of(agent);
            // The agent signals a rank's whole process group, which also reaches what a wrapper script has started.
            setpgid(this_process, this_process)?;
            // Keep the socket open across exec.
            fcntl(&bootstrap, FcntlArg::F_SETFD(FdFlag::empty()))?;
            if let Some(limit) = descriptor_limit {
                limit.restore()?;
            }
            if is_bound {
                sched_setaffinity(this_process, &cpu_set)?;
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only system calls.
        unsafe { signals::prepare_child(&mut command, Signal::SIGKILL, prepare) };
        command.spawn()
    }

    fn command(&self, start: &Start, local_rank: usize) -> Command {
        let rank = start.ranks[local_rank];
        let stdin = if start.stdin_rank == Some(rank) {
            Stdio::piped()
        } else {
            Stdio::null()
        };
        let mut command = Command::new(&self.file);
        command
            .args(&start.program.arguments)
            .envs(start.program.environment.iter().cloned())
            .env("PWD", &self.wdir)
            .env("RMPI_RANK", rank.to_string())
            .env("RMPI_SIZE", start.size.to_string())
            .env("RMPI_LOCAL_RANK", local_rank.to_string())
            .env("RMPI_LOCAL_SIZE", start.ranks.len().to_string())
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Adds the program, the rank and a remedy to the error with which a rank failed to start.
    pub fn explain(&self, rank: usize, error: io::Error) -> io::Error {
        let advice = match error.kind() {
            ErrorKind::NotFound => {
                "\n  The file exists, but the interpreter on its #! line does not. Has it Windows line ends?"
            }
            ErrorKind::PermissionDenied => "\n  It must be an executable file.",
            _ => "",
        };
        let file = self.file.display();
        io::Error::other(format!(
            "cannot start {file} as rank {rank}: {error}{advice}"
        ))
    }
}

/// CMA needs the permission to trace the peer, which Yama may give only to its ancestors. This gives it to all the
/// descendants of `agent` too. Without Yama the call fails, and is not needed.
fn allow_cma_among_descendants_of(agent: u32) {
    // SAFETY: this form of the call takes no pointers.
    unsafe { nix::libc::prctl(nix::libc::PR_SET_PTRACER, nix::libc::c_ulong::from(agent)) };
}

/// The process of each local rank that has been started, until it has been reaped.
#[derive(Default)]
pub struct Ranks(Vec<Option<Pid>>);

impl Ranks {
    /// Adds the next local rank.
    pub fn push(&mut self, pid: u32) {
        self.0.push(Some(Pid::from_raw(pid as i32)));
    }

    /// Signals the process group of every rank.
    pub fn signal(&self, signal: Signal) {
        for &pid in self.0.iter().flatten() {
            let _ = killpg(pid, signal);
        }
    }

    /// A local rank that has ended, and how. Adopted orphans are reaped on the way.
    pub fn reap(&mut self) -> Option<(usize, Exit)> {
        loop {
            let (pid, status) = subreaper::try_reap().ok()??;
            if let Some(local_rank) = self.0.iter().position(|known| *known == Some(pid)) {
                self.0[local_rank] = None;
                let exit = match status.signal() {
                    Some(signal) => Exit::Signal(signal),
                    None => Exit::Status(status.code().unwrap_or(1) as u8),
                };
                return Some((local_rank, exit));
            }
        }
    }

    pub fn have_exited(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }
}
