//! The processes of a node's ranks: signalling them and reaping them.

use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rmpi_control::system;

use super::subreaper;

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

    /// A local rank that has ended, with its process id and status. Adopted orphans are reaped on the way.
    pub fn reap(&mut self) -> Option<(usize, Pid, ExitStatus)> {
        loop {
            let (pid, status) = subreaper::try_reap().ok()??;
            if let Some(local_rank) = self.0.iter().position(|known| *known == Some(pid)) {
                self.0[local_rank] = None;
                return Some((local_rank, pid, status));
            }
        }
    }

    /// The local rank that `process` is, or is a descendant of.
    pub fn owner_of(&self, process: Pid) -> Option<usize> {
        system::ancestry(process)
            .find_map(|pid| self.0.iter().position(|known| *known == Some(pid)))
    }

    /// The CPU time of a rank's process and all that it has started, unless it has ended.
    pub fn cpu_time(&self, local_rank: usize) -> Option<Duration> {
        system::cpu_time_of_tree((*self.0.get(local_rank)?)?)
    }

    pub fn have_exited(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }
}
