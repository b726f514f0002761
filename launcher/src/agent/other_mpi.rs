//! Notices a program that was built with another MPI. It cannot join, and each of its ranks runs as a job of its own.
//!
//! A program's file names the libraries that it needs. Behind a script or an interpreter they show only in the memory map
//! of a process, so the agent also looks at those, after ever longer pauses, until the rank has joined.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use elf::{ElfStream, abi::DT_NEEDED, endian::AnyEndian};
use rmpi_control::message::PREAMBLE;

use crate::protocol::Program;

const FIRST_LOOK: Duration = Duration::from_millis(4);
/// How long a running rank gets to join, before a library that it has loaded is blamed.
const PATIENCE: Duration = Duration::from_secs(2);
/// How the names of MPI libraries begin.
const LIBRARIES: [&str; 4] = ["libmpi.", "libmpi_", "libmpi-", "libmpich"];
/// rmpi's library has this name, and so has that of any other MPI with the standard ABI.
const STANDARD_ABI: &str = "libmpi_abi";

/// One rank that has not joined yet. It stands for all the node's ranks of its program.
pub struct Suspect {
    pub local_rank: usize,
    pid: u32,
    started: Instant,
    pub next_look: Instant,
    /// The paths of the MPI libraries that its processes were last seen with.
    loaded: Vec<String>,
}

impl Suspect {
    pub fn new(local_rank: usize, pid: u32) -> Self {
        let started = Instant::now();
        Self {
            local_rank,
            pid,
            started,
            next_look: started + FIRST_LOOK,
            loaded: Vec::new(),
        }
    }

    /// A warning, once there is reason for one. `file` is that of the rank's `program`.
    pub fn examine(&mut self, file: &Path, program: &Program, has_exited: bool) -> Option<String> {
        if !has_exited {
            let age = self.started.elapsed();
            if self.started + age < self.next_look {
                return None;
            }
            self.next_look = self.started + 2 * age;
            let loaded = loaded_by(self.pid);
            if !loaded.is_empty() {
                self.loaded = loaded;
            }
            if age < PATIENCE {
                return None;
            }
        }
        // The program may be a wrapper, such as env, with the real one among its first arguments.
        let arguments = program.arguments.iter().take(16);
        let files = arguments.map(|argument| Path::new(&program.wdir).join(argument));
        let mut needed = std::iter::once(file.into())
            .chain(files)
            .filter_map(|file| needed_by(&file));
        let library = needed
            .next()
            .or_else(|| self.loaded.iter().find(|path| !is_ours(path)).cloned())?;
        Some(format!(
            "the program uses another MPI's library, {library}, so each rank runs as a job of its own\n  \
             Build it with rmpicc, or start it with that MPI's mpiexec."
        ))
    }
}

fn is_mpi(file_name: &str) -> bool {
    LIBRARIES.iter().any(|start| file_name.starts_with(start))
}

fn is_ours(library: &str) -> bool {
    let speaks_to_agents = |bytes: Vec<u8>| {
        let text = &PREAMBLE.magic[1..];
        bytes.windows(text.len()).any(|window| window == text)
    };
    library.contains(STANDARD_ABI) && std::fs::read(library).map_or(true, speaks_to_agents)
}

/// The name of another MPI's library, if the executable at `path` needs one.
fn needed_by(path: &Path) -> Option<String> {
    // Opening a FIFO would block.
    let file = File::open(path.is_file().then_some(path)?).ok()?;
    let mut executable = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
    let entries = executable.dynamic().ok()??.into_iter();
    let offsets: Vec<u64> = entries
        .filter(|entry| entry.d_tag == DT_NEEDED)
        .map(|entry| entry.d_val())
        .collect();
    let (_, strings) = executable.dynamic_symbol_table().ok()??;
    let mut names = offsets
        .into_iter()
        .filter_map(|offset| strings.get(offset as usize).ok());
    names
        .find(|name| is_mpi(name) && !name.starts_with(STANDARD_ABI))
        .map(Into::into)
}

/// The paths of the MPI libraries that a process and its descendants have loaded.
fn loaded_by(root: u32) -> Vec<String> {
    let mut libraries = Vec::new();
    let mut unvisited = vec![root.to_string()];
    while let Some(pid) = unvisited.pop() {
        let read =
            |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        unvisited.extend(
            read(&format!("task/{pid}/children"))
                .split_whitespace()
                .map(Into::into),
        );
        for line in read("maps").lines() {
            if let Some(start) = line.find('/')
                && line.rsplit('/').next().is_some_and(is_mpi)
            {
                libraries.push(line[start..].to_owned());
            }
        }
    }
    libraries.dedup();
    libraries
}
