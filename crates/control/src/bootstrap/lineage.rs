//! Tells a rank's program from the processes that it starts, which inherit the variables that lead to the launcher.
//!
//! A wrapper's child is the rank, but a worker is not. What sets them apart is the processes above them.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use nix::libc;
use nix::unistd::{Pid, getpid};

use super::variables::is_launchers_variable;
use crate::system;

/// The processes through which other launchers start their tasks, as `ps` shows them.
const DAEMONS: [&str; 7] = [
    "slurmstepd",
    "hydra_pmi_proxy",
    "orted",
    "orterun",
    "prted",
    "prterun",
    "palsd",
];
/// Arguments that only a worker of Python's `multiprocessing`, or of joblib, is started with.
const WORKER_ARGUMENTS: [&str; 2] = ["--multiprocessing-fork", "popen_loky_posix"];

/// An ELF note without a description.
#[repr(C)]
struct Note {
    name_bytes: u32,
    description_bytes: u32,
    kind: u32,
    name: [u8; 12],
}

/// Marks each executable that has rmpi in it. Linkers put notes in a file's first page, and `strip` keeps them.
#[used]
// SAFETY: nothing runs a note, and this one is well formed.
#[unsafe(link_section = ".note.rmpi")]
static NOTE: Note = Note {
    name_bytes: 12,
    description_bytes: 0,
    kind: 1,
    name: *b"rmpi-linked\0",
};
const NOTES_WITHIN_BYTES: u64 = 4096;

/// What a process is to the rank in which it runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It has only wrappers above it.
    Rank,
    /// A process above it may yet join.
    EarlyChild,
    /// A process above it has joined.
    LateChild,
}

impl Role {
    /// The role of this process, or of one that descends from it.
    pub fn of(process: Pid) -> Self {
        let mut inherited = words(process, "environ");
        inherited.retain(|entry| is_launchers_variable(entry.split('=').next().unwrap_or(entry)));
        let is_within_rank = |&ancestor: &Pid| {
            let theirs = words(ancestor, "environ");
            ancestor != getpid()
                && daemon_name(ancestor).is_none()
                && inherited.iter().all(|entry| theirs.contains(entry))
        };
        let ancestors = system::ancestry(process).skip(1);
        let ancestors: Vec<Pid> = ancestors.take_while(is_within_rank).collect();
        let is_forked = is_forked(process);
        if ancestors.iter().copied().any(has_joined) {
            Self::LateChild
        } else if is_python_worker(process, is_forked)
            // A program may fork before it joins, and leave only a watchdog behind.
            || (!is_forked && ancestors.iter().any(|&it| has_rmpi(it, process)))
        {
            Self::EarlyChild
        } else {
            Self::Rank
        }
    }
}

/// The name of `process`, if it is another launcher's daemon.
pub fn daemon_name(process: Pid) -> Option<&'static str> {
    let name = read(process, "comm");
    DAEMONS.into_iter().find(|&it| it == name.trim_end())
}

/// The entries of a process's `cmdline` or `environ`.
pub fn words(process: Pid, file: &str) -> Vec<String> {
    read(process, file).split('\0').map(Into::into).collect()
}

/// Nothing, if the process has gone or is another user's.
fn read(process: Pid, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{process}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into()
}

/// Whether the process holds the lock of [`super::claim_process`].
fn has_joined(process: Pid) -> bool {
    let folder = format!("/proc/{process}");
    let descriptors = fs::read_dir(format!("{folder}/fd")).into_iter().flatten();
    descriptors.flatten().any(|descriptor| {
        let number = descriptor.file_name();
        fs::read_link(descriptor.path()).is_ok_and(|target| target == Path::new(&folder))
            && read(process, &format!("fdinfo/{}", number.display())).contains("FLOCK")
    })
}

/// Whether the process is a copy of its parent, and has not run a program of its own.
fn is_forked(process: Pid) -> bool {
    let flags = system::stat_field(process, 9).and_then(|flags| flags.parse::<i64>().ok());
    flags.is_some_and(|flags| flags & i64::from(libc::PF_FORKNOEXEC) != 0)
}

/// Python may load rmpi in a worker before it does so in the rank.
fn is_python_worker(process: Pid, is_forked: bool) -> bool {
    let is_workers = |word: &String| WORKER_ARGUMENTS.iter().any(|it| word.ends_with(it));
    let program = fs::read_link(format!("/proc/{process}/exe")).unwrap_or_default();
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("python") && (is_forked || words(process, "cmdline").iter().any(is_workers))
}

/// Whether an `ancestor` of `process` is an rmpi program.
fn has_rmpi(ancestor: Pid, process: Pid) -> bool {
    let mut start = Vec::new();
    let _ = File::open(format!("/proc/{ancestor}/exe"))
        .and_then(|file| file.take(NOTES_WITHIN_BYTES).read_to_end(&mut start));
    if start.windows(NOTE.name.len()).any(|it| it == NOTE.name) {
        return true;
    }
    // A debugger maps the library too, but only to read it.
    let has_library = read(ancestor, "maps")
        .lines()
        .any(|line| line.contains(" r-xp ") && line.contains("/libmpi_abi.so"));
    // A preloaded profiler brings the library into every wrapper.
    let is_preloading = |entry: &String| entry.starts_with("LD_PRELOAD=");
    let program = |process| fs::read_link(format!("/proc/{process}/exe")).ok();
    has_library
        && (program(ancestor) == program(process)
            || !words(ancestor, "environ").iter().any(is_preloading))
}
