//! The life of a node's ranks as processes: from their start, through their first contact, to their end.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use mio::net::UnixListener;
use mio::{Interest, Registry};
use nix::sys::signal::Signal;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{Pid, getpid};
use rmpi_control::bootstrap::Role;
use rmpi_control::framing::Connection;
use rmpi_control::message::{Failure, FromRank, agent_address};

use super::Node;
use crate::agent::source::Source;
use crate::agent::spawn::Spawner;
use crate::agent::{binding, core_file, other_mpi, subreaper};
use crate::machine::Machine;
use crate::protocol::{Exit, Extent, FromAgent, RankExit};
use crate::status;

/// How long processes that the ranks have left behind may go on writing.
const LINGER: Duration = Duration::from_millis(500);
const ONLY_WORKERS: &str = " never joined the job, and a process that it started ran as a job of its own\n  \
    Initialize MPI in the rank's own process, or exec the program that does. If it is meant to run alone, unset RMPI_LINK.";

impl Node {
    /// Starts the ranks, up to the first that fails to start.
    pub fn start_ranks(
        &mut self,
        machine: &Machine,
        stage_folder: Option<&Path>,
        registry: &Registry,
        launcher: &mut Connection,
    ) -> io::Result<()> {
        self.spawner = Spawner::new(&self.start, stage_folder)?;
        // An agent in another PID namespace may have this name. Then only such wrappers fail, and are told why.
        self.listener = UnixListener::bind_addr(&agent_address(getpid())?).ok();
        if let Some(listener) = &mut self.listener {
            registry.register(listener, Source::Caller.token(), Interest::READABLE)?;
        }
        let plan = self.plan_binding(machine);
        for warning in self.spawner.warnings.drain(..) {
            launcher.send(&FromAgent::Warning(warning));
        }
        for (local_rank, cpus) in plan.into_iter().enumerate() {
            let rank = self.start.ranks[local_rank];
            let pid = self
                .start_rank(local_rank, &cpus, registry)
                .map_err(|error| self.spawner.explain(&self.start, local_rank, error))?;
            // Sent at once: starting many ranks takes a while, and the launcher must not take this node for frozen.
            launcher.send(&FromAgent::Started { rank, pid, cpus });
        }
        Ok(())
    }

    fn plan_binding(&mut self, machine: &Machine) -> Vec<Vec<usize>> {
        let start = &mut self.start;
        let ranks = start.ranks.len();
        if start.binding.extent != Extent::Unbound && !self.spawner.may_bind() {
            start.binding.extent = Extent::Unbound;
        }
        let plan = binding::plan(machine, start.binding, ranks, |core| {
            self.claims.claim(core)
        });
        // The value may be a list, whose first number is for the outermost level.
        let threads_of = |local_rank| -> Option<u16> {
            let program = &start.programs[start.program_of(local_rank)];
            let value = program.variable("OMP_NUM_THREADS", &start.environment)?;
            value.to_str()?.split(',').next()?.trim().parse().ok()
        };
        let threads: Vec<usize> = (0..ranks)
            .map(|rank| threads_of(rank).map_or(1, usize::from))
            .collect();
        if !start.binding.may_oversubscribe {
            self.spawner.warnings.extend(binding::shortage(
                machine,
                start.binding,
                &plan,
                &threads,
            ));
        }
        // A rank sees its CPU mask, but not that a quota makes it share.
        if ranks > machine.usable_cpus && machine.has_quota() {
            start
                .environment
                .entry("RMPI_OVERSUBSCRIBED".into())
                .or_insert("1".into());
        }
        plan
    }

    fn start_rank(
        &mut self,
        local_rank: usize,
        cpus: &[usize],
        registry: &Registry,
    ) -> io::Result<u32> {
        let token = Source::Bootstrap(local_rank).token();
        let bootstrap = self.server.add_client(registry, token)?;
        let child = self
            .spawner
            .spawn(&self.start, local_rank, bootstrap, cpus)?;
        let pid = child.id();
        self.ranks.push(pid);
        self.stdio
            .add_rank(self.start.ranks[local_rank], child, registry)?;
        Ok(pid)
    }

    /// Connects each caller that is the program of a rank which has not joined. Any other is hung up on.
    pub(super) fn answer_callers(&mut self, registry: &Registry) {
        while let Some(Ok((socket, _))) = self.listener.as_ref().map(UnixListener::accept) {
            if status::is_own_user(&socket)
                && let Ok(caller) = getsockopt(&socket, PeerCredentials)
                && let Some(local_rank) = self.ranks.owner_of(Pid::from_raw(caller.pid()))
                && !self.server.has_joined(local_rank)
            {
                if Role::of(Pid::from_raw(caller.pid())) != Role::Rank {
                    self.ranks_with_workers.insert(local_rank);
                    continue;
                }
                let token = Source::Bootstrap(local_rank).token();
                // After a failure the caller finds its connection closed, and says so.
                let _ = self
                    .server
                    .reconnect(local_rank, socket.into(), registry, token);
            }
        }
    }

    /// The failure of a rank that has exited without joining, if it has used MPI outside the job.
    fn ran_alone(&self, local_rank: usize, status: ExitStatus) -> Option<Failure> {
        if self.start.size == 1 || self.server.has_joined(local_rank) {
            return None;
        }
        let index = self.start.program_of(local_rank);
        let message = if status.success() && self.ranks_with_workers.contains(&local_rank) {
            ONLY_WORKERS.into()
        } else {
            other_mpi::examine(self.spawner.located(index), &self.start.programs[index])?
        };
        Some(Failure {
            message,
            is_echo: false,
        })
    }

    pub(super) fn report_exits(&mut self, launcher: &mut Connection) {
        while let Some((local_rank, pid, status)) = self.ranks.reap() {
            // The launcher judges an exit by whether the rank had finalized or failed, so forward its messages first.
            while let Some(message) = self.server.receive(local_rank) {
                self.on_rank_message(local_rank, message, launcher);
            }
            if let Some(failure) = self.ran_alone(local_rank, status) {
                self.on_rank_message(local_rank, FromRank::Failed(failure), launcher);
            }
            let program = self.spawner.located(self.start.program_of(local_rank));
            let describe_core =
                || core_file::describe(pid.as_raw() as u32, &program.file, &program.wdir);
            launcher.queue(&FromAgent::Exited(RankExit {
                rank: self.start.ranks[local_rank],
                exit: match status.signal() {
                    Some(signal) => Exit::Signal(signal),
                    None => Exit::Status(status.code().unwrap_or(1) as u8),
                },
                call: self
                    .call_slots
                    .as_ref()
                    .and_then(|slots| slots.call(local_rank)),
                core_file: status.core_dumped().then(describe_core),
                had_joined: self.server.has_joined(local_rank),
            }));
        }
    }

    /// Kills the processes whose time is up, and tells the launcher when no rank and no output is left.
    pub(super) fn clean_up(&mut self, launcher: &mut Connection) {
        if self.ranks.have_exited() && self.stdio.is_drained() {
            self.kill_at = None;
            if !self.is_done {
                self.is_done = true;
                for path in &self.temporary_files {
                    // Its rank may have died just after renaming it.
                    let _ = std::fs::remove_file(path);
                }
                launcher.queue(&FromAgent::Done);
            }
        } else if self.kill_at.is_some_and(|at| at <= Instant::now()) {
            self.ranks.signal(Signal::SIGKILL);
            subreaper::kill_children();
            // The children of those processes become this one's, and are killed in the next round.
            self.kill_at = Some(Instant::now() + LINGER);
        } else if self.ranks.have_exited() {
            self.kill_at.get_or_insert(Instant::now() + LINGER);
        }
    }
}
