//! Starts a rank's process, with its directory, variables, limits and CPUs.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::socket::{UnixAddr, bind};
use nix::sys::stat::{Mode, fstat, umask};
use nix::unistd::{AccessFlags, Pid, access, setpgid};
use rmpi_control::message::{BOOTSTRAP_VARIABLE, RANK_SOCKET_PREFIX};
use rmpi_control::system::{self, Limit};
use rmpi_control::text;

use super::{mpich, other_mpi, stage};
use crate::protocol::{Environment, Limits, Start};
use crate::{program, signals, slurm};

const THIS_PROCESS: Pid = Pid::from_raw(0);
/// The kernel's default, which a launcher has if nobody has chosen a limit.
const USUAL_STACK_BYTES: u64 = 8 << 20;

/// If another launcher has started rmpirun, a program that a rank runs on its own must not join that one's job.
const OUTER_LAUNCHER_VARIABLES: [&str; 2] = ["PMIX_NAMESPACE", "PMI_FD"];

/// Where one program is on this node.
pub struct Located {
    pub file: PathBuf,
    pub wdir: PathBuf,
}

/// What the ranks of this node are started with.
#[derive(Default)]
pub struct Spawner {
    /// The programs that have ranks here, by their indices.
    programs: BTreeMap<usize, Located>,
    /// Each resource with its soft and its hard limit.
    limits: Vec<(Resource, u64, u64)>,
    /// The agent raises its own limit, to hold three descriptors for each rank. The ranks get the original back.
    descriptor_limit: Option<Limit>,
    /// What is not as it was asked for.
    pub warnings: Vec<String>,
}

impl Spawner {
    /// Finds the programs, which are in `stage_folder` if there is one.
    pub fn new(start: &Start, stage_folder: Option<&Path>) -> io::Result<Self> {
        let mut spawner = Self {
            descriptor_limit: system::raise_limit(Resource::RLIMIT_NOFILE),
            ..Self::default()
        };
        for index in text::distinct((0..start.ranks.len()).map(|rank| start.program_of(rank))) {
            let located = spawner.locate(start, index, stage_folder)?;
            spawner.programs.insert(index, located);
        }
        spawner.inherit(start.limits)?;
        Ok(spawner)
    }

    fn locate(
        &mut self,
        start: &Start,
        index: usize,
        stage_folder: Option<&Path>,
    ) -> io::Result<Located> {
        let program = &start.programs[index];
        let mut wdir = PathBuf::from(&program.wdir);
        if let Err(error) = access(&wdir.join("."), AccessFlags::X_OK) {
            if program.is_wdir_required {
                return Err(io::Error::other(format!(
                    "--wdir {}: {}",
                    wdir.display(),
                    error.desc()
                )));
            }
            self.warnings.push(format!(
                "cannot enter {}, so the ranks start in the login's own directory\n  Choose one with --wdir.",
                wdir.display()
            ));
            wdir = std::env::current_dir().unwrap_or_else(|_| "/".into());
        }
        let login_path = std::env::var_os("PATH");
        let search_paths = program
            .variable("PATH", &start.environment)
            .into_iter()
            .chain(login_path.as_deref());
        let file = match stage_folder {
            Some(folder) => stage::finish(folder, index, program.path.as_ref())?,
            None => program::find(program.path.as_ref(), search_paths, &wdir).ok_or_else(|| {
                io::Error::other(format!(
                    "cannot find the program {}\n  Check the path. For a host that lacks it, pass --stage.",
                    program.path.display()
                ))
            })?,
        };
        Ok(Located { file, wdir })
    }

    /// Takes the launcher's limits, as far as this node's hard ones allow.
    fn inherit(&mut self, limits: Limits) -> io::Result<()> {
        let (own_stack_bytes, _) = getrlimit(Resource::RLIMIT_STACK)?;
        // A site may have raised the stack limit on its compute nodes alone.
        let stack_bytes = match limits.stack_bytes {
            USUAL_STACK_BYTES => USUAL_STACK_BYTES.max(own_stack_bytes),
            chosen => chosen,
        };
        for (option, resource, wanted) in [
            ('c', Resource::RLIMIT_CORE, limits.core_bytes),
            ('s', Resource::RLIMIT_STACK, stack_bytes),
        ] {
            let (_, hard) = getrlimit(resource)?;
            if wanted > hard {
                let wanted = if wanted == RLIM_INFINITY {
                    "unlimited".into()
                } else {
                    text::bytes(wanted)
                };
                self.warnings.push(format!(
                    "`ulimit -{option}` is {wanted} for rmpirun, but the ranks get {}\n  \
                     That is the node's hard limit (/etc/security/limits.conf).",
                    text::bytes(hard)
                ));
            }
            self.limits.push((resource, wanted.min(hard), hard));
        }
        umask(Mode::from_bits_truncate(limits.umask));
        Ok(())
    }

    /// Whether ranks may be bound, which a container's filter may forbid. If not, there is a warning.
    pub fn may_bind(&mut self) -> bool {
        let tried =
            sched_getaffinity(THIS_PROCESS).and_then(|own| sched_setaffinity(THIS_PROCESS, &own));
        self.warnings.extend(tried.err().map(|error| {
            format!("the ranks run unbound, since sched_setaffinity is denied ({error})\n  --bind-to none silences this.")
        }));
        tried.is_ok()
    }

    /// The program with this index.
    pub fn located(&self, program: usize) -> &Located {
        &self.programs[&program]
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
        let inode = fstat(&bootstrap)?.st_ino;
        command.env(
            BOOTSTRAP_VARIABLE,
            format!("{}:{inode}", bootstrap.as_raw_fd()),
        );
        if start.size > 1 {
            command.envs(other_mpi::variables(bootstrap.as_raw_fd()));
        }
        // Only a rank with no environment needs the name, so it is no failure if somebody has taken that.
        let name = UnixAddr::new_abstract(format!("{RANK_SOCKET_PREFIX}{inode}").as_bytes())?;
        let _ = bind(bootstrap.as_raw_fd(), &name);
        let mut cpu_set = CpuSet::new();
        for &cpu in cpus {
            cpu_set.set(cpu)?;
        }
        let is_bound = !cpus.is_empty();
        let descriptor_limit = self.descriptor_limit;
        let limits = self.limits.clone();
        let agent = std::process::id();
        let prepare = move || {
            allow_cma_among_descendants_of(agent);
            // The agent signals a rank's whole process group, which also reaches what a wrapper script has started.
            setpgid(THIS_PROCESS, THIS_PROCESS)?;
            // Keep the socket open across exec.
            fcntl(&bootstrap, FcntlArg::F_SETFD(FdFlag::empty()))?;
            if let Some(limit) = descriptor_limit {
                limit.restore()?;
            }
            for &(resource, soft, hard) in &limits {
                setrlimit(resource, soft, hard)?;
            }
            if is_bound {
                sched_setaffinity(THIS_PROCESS, &cpu_set)?;
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only system calls.
        unsafe { signals::prepare_child(&mut command, Signal::SIGKILL, prepare) };
        if start.ignores_quit {
            // SAFETY: it is one system call, and installs no handler.
            unsafe {
                command.pre_exec(|| Ok(signal(Signal::SIGQUIT, SigHandler::SigIgn).map(drop)?))
            };
        }
        command.spawn()
    }

    fn command(&self, start: &Start, local_rank: usize) -> Command {
        let index = start.program_of(local_rank);
        let Located { file, wdir } = &self.programs[&index];
        let stdin = if start.stdin_rank == Some(start.ranks[local_rank]) {
            Stdio::piped()
        } else {
            Stdio::null()
        };
        let debugger = start
            .debuggers
            .get(&start.ranks[local_rank])
            .into_iter()
            .flatten();
        let mut words = debugger.map(OsStr::new).chain([file.as_os_str()]);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words);
        for name in slurm::AGENT_VARIABLES
            .iter()
            .chain(&OUTER_LAUNCHER_VARIABLES)
        {
            command.env_remove(name);
        }
        let given = |name: &str| {
            let forwarded = start.programs[index].variable(name, &start.environment);
            forwarded.map(Into::into).or_else(|| std::env::var_os(name))
        };
        command
            .args(&start.programs[index].arguments)
            .envs(&start.environment)
            .envs(&start.programs[index].environment)
            .envs(place(start, local_rank))
            .envs(mpich::variables(given))
            .env("PWD", wdir)
            .current_dir(wdir)
            .stdin(stdin)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Adds the program, the rank and a remedy to the error with which a rank failed to start.
    pub fn explain(&self, start: &Start, local_rank: usize, error: io::Error) -> io::Error {
        if let Some([debugger, ..]) = start
            .debuggers
            .get(&start.ranks[local_rank])
            .map(Vec::as_slice)
        {
            return io::Error::other(format!(
                "--debug: cannot run {debugger}: {error}\n  Install it on that host."
            ));
        }
        let advice = match error.kind() {
            ErrorKind::NotFound => {
                "\n  The file exists, but the interpreter on its #! line does not. Has it Windows line ends?"
            }
            ErrorKind::PermissionDenied => "\n  It must be an executable file.",
            _ => "",
        };
        io::Error::other(format!(
            "cannot start {} as rank {}: {}{advice}",
            self.located(start.program_of(local_rank)).file.display(),
            start.ranks[local_rank],
            system::explain(&error)
        ))
    }
}

/// The variables that tell a rank its place. Wrappers that pick a GPU, and frameworks such as accelerate and Horovod,
/// read those of Open MPI and MPICH.
pub fn place(start: &Start, local_rank: usize) -> Environment {
    let places: [(&[&str], usize); 5] = [
        (
            &["RMPI_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"],
            start.ranks[local_rank],
        ),
        (
            &["RMPI_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"],
            start.size,
        ),
        (
            &[
                "RMPI_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_NODE_RANK",
                "MPI_LOCALRANKID",
            ],
            local_rank,
        ),
        (
            &[
                "RMPI_LOCAL_SIZE",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
                "MPI_LOCALNRANKS",
            ],
            start.ranks.len(),
        ),
        (&["RMPI_APPNUM"], start.program_of(local_rank)),
    ];
    let pairs = places.into_iter().flat_map(|(names, number)| {
        names
            .iter()
            .map(move |name| (OsString::from(name), number.to_string().into()))
    });
    pairs.collect()
}

/// CMA needs the permission to trace the peer, which Yama may give only to its ancestors. This gives it to all the
/// descendants of `agent` too. Without Yama the call fails, and is not needed.
fn allow_cma_among_descendants_of(agent: u32) {
    // SAFETY: this form of the call takes no pointers.
    unsafe { nix::libc::prctl(nix::libc::PR_SET_PTRACER, nix::libc::c_ulong::from(agent)) };
}
