//! The processes of a node's ranks, and their standard streams.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use mio::{Interest, Registry, Token, unix::SourceFd};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, killpg};

use nix::unistd::{Pid, setpgid};
use rmpi_control::message::LINK_VARIABLE;
use rmpi_control::roster::Roster;
use rmpi_control::system;

use super::{Source, binding, warden};
use crate::protocol::{CHUNK_BYTES, Exit, FromAgent, Program, Start, find_program};
use crate::signals;

#[derive(Default)]
pub struct Ranks {
    /// Each one's process, until it has been reaped.
    pids: Vec<Option<Pid>>,
    /// Each one's standard output and standard error, until their ends.
    pipes: Vec<Option<File>>,
    /// Pipes that may have output, in the order of their turns.
    readable: VecDeque<usize>,
    /// How many more bytes of output the launcher will take.
    pub credit: usize,
    stdin: Option<File>,
    unwritten: VecDeque<Vec<u8>>,
    _core_claims: Vec<UnixDatagram>,
}

/// The program's file and the working directory on this node, and perhaps a warning.
fn locate(
    program: &Program,
    staged: Option<&Path>,
) -> Result<(PathBuf, PathBuf, Option<String>), String> {
    let (mut wdir, mut warning) = (PathBuf::from(&program.wdir), None);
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
    let search_path = program
        .environment
        .iter()
        .find(|(name, _)| name == "PATH")
        .map(|(_, value)| value.clone());
    let search_path = std::env::join_paths(
        search_path
            .into_iter()
            .chain(std::env::var_os("PATH"))
            .flat_map(|it| std::env::split_paths(&it).collect::<Vec<_>>()),
    )
    .ok();
    let found = staged
        .map(PathBuf::from)
        .or_else(|| find_program(program.path.as_ref(), search_path.as_deref(), &wdir));
    let missing = || {
        format!(
            "cannot find the program {}\n  Check the path. For a host that lacks it, pass --stage.",
            program.path.display()
        )
    };
    Ok((found.ok_or_else(missing)?, wdir, warning))
}

/// Where Yama lets only ancestors trace, this lets the descendants of `agent` do so too, and so lets the kernel copy
/// between a node's ranks. Without Yama it fails, and is not needed.
fn allow_tracing_by(agent: u32) {
    // SAFETY: this form of the call takes no pointers.
    unsafe { nix::libc::prctl(nix::libc::PR_SET_PTRACER, nix::libc::c_ulong::from(agent)) };
}

impl Ranks {
    /// Starts the ranks, and says so through `tell`. Those that did start stay listed if one fails to.
    pub fn start(
        &mut self,
        start: &Start,
        staged: Option<&Path>,
        roster: &mut Roster,
        registry: &Registry,
        tell: &mut dyn FnMut(FromAgent),
    ) -> io::Result<()> {
        let (file, wdir, warning) = locate(&start.program, staged).map_err(io::Error::other)?;
        warning
            .into_iter()
            .for_each(|words| tell(FromAgent::Warning(words)));
        let descriptor_limits = system::raise_limit(Resource::RLIMIT_NOFILE);
        let (cpus, claims) = binding::plan(start.bind_to, start.ranks.len());
        self._core_claims = claims;
        for (index, (&rank, cpus)) in start.ranks.iter().zip(cpus).enumerate() {
            let mut command = Command::new(&file);
            let place = [
                ("RMPI_RANK", rank),
                ("RMPI_SIZE", start.size),
                ("RMPI_LOCAL_RANK", index),
                ("RMPI_LOCAL_SIZE", start.ranks.len()),
            ];
            command
                .args(&start.program.arguments)
                .envs(start.program.environment.iter().cloned())
                .env("PWD", &wdir);
            command.envs(place.map(|(name, value)| (name, OsString::from(value.to_string()))));
            command.stdin(if start.stdin_rank == Some(rank) {
                Stdio::piped()
            } else {
                Stdio::null()
            });
            let link = roster.enrol(registry, Source::Bootstrap(index).token());
            let spawned =
                link.and_then(|link| self.spawn(command, link, &cpus, descriptor_limits, registry));
            let pid = spawned.map_err(|error| {
                let advice = match error.kind() {
                    ErrorKind::NotFound => {
                        "\n  The file exists, but the interpreter on its #! line does not. Has it Windows line ends?"
                    }
                    ErrorKind::PermissionDenied => "\n  It must be an executable file.",
                    _ => "",
                };
                io::Error::other(format!("cannot start {} as rank {rank}: {error}{advice}", file.display()))
            })?;
            tell(FromAgent::Started(rank, pid, cpus));
        }
        Ok(())
    }

    fn spawn(
        &mut self,
        mut command: Command,
        link: UnixStream,
        cpus: &[usize],
        limits: Option<(u64, u64)>,
        registry: &Registry,
    ) -> io::Result<u32> {
        command.env(
            LINK_VARIABLE,
            format!(
                "{}:{}",
                link.as_raw_fd(),
                nix::sys::stat::fstat(&link)?.st_ino
            ),
        );
        let (mut cpu_set, is_bound) = (CpuSet::new(), !cpus.is_empty());
        cpus.iter().try_for_each(|&cpu| cpu_set.set(cpu))?;
        let agent = std::process::id();
        let prepare = move || {
            allow_tracing_by(agent);
            // In a group of its own, a rank's signals reach what a wrapper script has started too.
            setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
            fcntl(&link, FcntlArg::F_SETFD(FdFlag::empty()))?;
            limits.map_or(Ok(()), |(soft, hard)| {
                setrlimit(Resource::RLIMIT_NOFILE, soft, hard)
            })?;
            if is_bound {
                sched_setaffinity(Pid::from_raw(0), &cpu_set)
            } else {
                Ok(())
            }
        };
        // SAFETY: those are system calls.
        unsafe { signals::tether(&mut command, Signal::SIGKILL, prepare) };
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        self.pids.push(Some(Pid::from_raw(child.id() as i32)));
        let watch = |pipe: OwnedFd, token: Token, interest: Interest| {
            system::set_nonblocking(&pipe)?;
            registry
                .register(&mut SourceFd(&pipe.as_raw_fd()), token, interest)
                .map(|()| File::from(pipe))
        };
        for pipe in [
            child.stdout.take().map(OwnedFd::from),
            child.stderr.take().map(OwnedFd::from),
        ] {
            self.pipes.push(
                pipe.map(|pipe| {
                    watch(
                        pipe,
                        Source::Pipe(self.pipes.len()).token(),
                        Interest::READABLE,
                    )
                })
                .transpose()?,
            );
        }
        if let Some(stdin) = child.stdin.take() {
            self.stdin = Some(watch(
                stdin.into(),
                Source::Other.token(),
                Interest::WRITABLE,
            )?);
        }
        Ok(child.id())
    }

    pub fn signal(&self, signal: Signal) {
        self.pids
            .iter()
            .flatten()
            .for_each(|&pid| _ = killpg(pid, signal));
    }

    /// The index of a rank that has ended, and how.
    pub fn reap(&mut self) -> Option<(usize, Exit)> {
        loop {
            let (pid, status) = warden::reap(false).ok()??;
            let exit = status
                .signal()
                .map_or(Exit::Status(status.code().unwrap_or(1) as u8), Exit::Signal);
            if let Some(index) = self.pids.iter().position(|known| *known == Some(pid)) {
                self.pids[index] = None;
                return Some((index, exit));
            }
        }
    }

    pub fn have_exited(&self) -> bool {
        self.pids.iter().all(Option::is_none)
    }

    /// Whether all output has been read.
    pub fn are_drained(&self) -> bool {
        self.pipes.iter().all(Option::is_none)
    }

    pub fn on_readable(&mut self, pipe: usize) {
        if !self.readable.contains(&pipe) {
            self.readable.push_back(pipe);
        }
    }

    /// Some output, if the credit allows: its rank's index, whether it is standard error, and the bytes.
    pub fn read_output(&mut self) -> Option<(usize, bool, Vec<u8>)> {
        while self.credit > 0 {
            let (index, mut buffer) = (self.readable.pop_front()?, [0; CHUNK_BYTES]);
            let Some(pipe) = &mut self.pipes[index] else {
                continue;
            };
            match pipe.read(&mut buffer[..self.credit.min(CHUNK_BYTES)]) {
                Ok(length @ 1..) => {
                    self.credit -= length;
                    self.readable.push_back(index);
                    return Some((index / 2, index % 2 == 1, buffer[..length].to_vec()));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => self.pipes[index] = None,
            }
        }
        None
    }

    pub fn on_input(&mut self, chunk: Vec<u8>) {
        self.unwritten.push_back(chunk);
    }

    /// Writes to the rank that reads input, and says whether that finished a chunk.
    pub fn write_input(&mut self) -> bool {
        while let (Some(stdin), Some(chunk)) = (&mut self.stdin, self.unwritten.front_mut()) {
            match stdin.write(chunk) {
                Ok(written @ 1..) if written == chunk.len() => {
                    return self.unwritten.pop_front().is_some();
                }
                Ok(written @ 1..) => drop(chunk.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // The input has ended, or the rank wants no more.
                _ => self.stdin = None,
            }
        }
        false
    }
}
