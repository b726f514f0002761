//! Makes sure that no process of a job outlives it.
//!
//! The agent runs as the child of a warden. Both adopt orphans, so whichever is left when the other is killed is the
//! ancestor of all that the ranks started, and kills it.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl::{set_child_subreaper, set_pdeathsig};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{ForkResult, Pid, fork, getpid};

use crate::signals;

/// Forks. Returns `None` in the agent and, once the agent has ended, its exit status in the warden.
pub fn split() -> io::Result<Option<u8>> {
    signals::restore_default(Signal::SIGCHLD);
    set_child_subreaper(true)?;
    // Both processes take their signals when they choose to.
    SigSet::all().thread_block()?;
    // SAFETY: the process has only one thread.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        set_child_subreaper(true)?;
        set_pdeathsig(Signal::SIGTERM)?;
        return Ok(None);
    };
    let awaited = SigSet::from_iter([
        Signal::SIGCHLD,
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
    ]);
    loop {
        if signals::is_request_to_end(awaited.wait()?) {
            kill(child, Signal::SIGKILL)?;
        }
        while let Some((pid, status)) = reap(false)? {
            if pid == child {
                return Ok(Some(
                    status
                        .code()
                        .or(status.signal().map(|signal| 128 + signal))
                        .unwrap_or(1) as u8,
                ));
            }
        }
    }
}

/// A child that has ended, if there is one. Having no children is an error. nix's own call would lose a child that a
/// real-time signal has killed.
pub fn reap(should_wait: bool) -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    let pid = Errno::result(unsafe {
        libc::waitpid(-1, &mut status, if should_wait { 0 } else { libc::WNOHANG })
    })?;
    Ok((pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status))))
}

/// Sends SIGKILL to each child of this process. Their own children then become its children.
pub fn kill_children() {
    let me = getpid().to_string();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok())
        else {
            continue;
        };
        let status = std::fs::read(entry.path().join("stat")).unwrap_or_default();
        // The parent is the second field after the name, which may contain anything.
        if String::from_utf8_lossy(&status)
            .rsplit(')')
            .next()
            .and_then(|rest| rest.split_whitespace().nth(1))
            == Some(&me)
        {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}

/// Kills and reaps every descendant.
pub fn kill_descendants() {
    while let Ok(ended) = reap(false) {
        if ended.is_none() {
            kill_children();
            let _ = reap(true);
        }
    }
}
