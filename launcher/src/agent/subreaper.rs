//! Makes sure that no process of a job outlives it.
//!
//! The agent runs as the child of a process that only waits for it. Both are subreapers, which adopt orphaned
//! descendants. So whichever is left when the other is killed is the ancestor of all that the ranks started, and
//! kills it.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl::{set_child_subreaper, set_pdeathsig};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{ForkResult, Pid, fork, getpid};
use rmpi_control::system;

use crate::signals;

/// Which of the two processes [`fork_agent`] has returned in.
pub enum Role {
    Agent,
    /// The parent, once the agent has ended.
    Subreaper {
        agent_status: u8,
    },
}

/// Forks. It returns at once in the child, and in the parent when the child has ended.
pub fn fork_agent() -> io::Result<Role> {
    // With SIGCHLD ignored, the kernel would reap children itself and discard their statuses.
    signals::restore_default(Signal::SIGCHLD);
    set_child_subreaper(true)?;
    // No signal may end either process before it has cleaned up, so both read their signals instead.
    SigSet::all().thread_block()?;
    // SAFETY: the process has only one thread.
    match unsafe { fork() }? {
        ForkResult::Child => {
            set_child_subreaper(true)?;
            set_pdeathsig(Signal::SIGTERM)?;
            Ok(Role::Agent)
        }
        ForkResult::Parent { child } => {
            let agent_status = wait_for_agent(child)?;
            Ok(Role::Subreaper { agent_status })
        }
    }
}

fn wait_for_agent(agent: Pid) -> io::Result<u8> {
    let awaited = SigSet::from_iter([
        Signal::SIGCHLD,
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
    ]);
    loop {
        if signals::is_request_to_end(awaited.wait()?) {
            kill(agent, Signal::SIGKILL)?;
        }
        while let Some((pid, status)) = try_reap()? {
            if pid == agent {
                let by_signal = status.signal().map(|signal| 128 + signal);
                return Ok(status.code().or(by_signal).unwrap_or(1) as u8);
            }
        }
    }
}

/// A child that has ended, if there is one. Having no children at all is an error.
pub fn try_reap() -> nix::Result<Option<(Pid, ExitStatus)>> {
    waitpid(libc::WNOHANG)
}

/// nix's own `waitpid` would lose a child that a real-time signal has killed.
fn waitpid(options: libc::c_int) -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, options) })?;
    Ok((pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status))))
}

/// Sends SIGKILL to each child of this process. Their own children then become its children.
pub fn kill_children() {
    let this_process = getpid();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Ok(pid) = entry.file_name().to_string_lossy().parse()
            && system::parent_of(Pid::from_raw(pid)) == Some(this_process)
        {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}

/// Kills and reaps every descendant.
pub fn kill_descendants() {
    while let Ok(ended) = try_reap() {
        if ended.is_none() {
            kill_children();
            // Block until one of them has died.
            let _ = waitpid(0);
        }
    }
}
