//! Makes sure that no process of a job outlives it.
//!
//! The agent runs as the child of a warden. Both adopt orphans, so whichever is left when the other is killed is the
//! ancestor of all that the ranks started, and kills it.

use std::io;

use nix::errno::Errno;
use nix::sys::prctl::{set_child_subreaper, set_pdeathsig};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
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
    loop {
        if signals::is_request_to_end(SigSet::all().wait()?) {
            kill(child, Signal::SIGKILL)?;
        }
        match waitpid(child, Some(WaitPidFlag::WNOHANG))? {
            WaitStatus::Exited(_, status) => return Ok(Some(status as u8)),
            WaitStatus::Signaled(_, signal, _) => return Ok(Some(128 + signal as u8)),
            _ => {}
        }
    }
}

/// Sends SIGKILL to each child of this process. Their own children then become its children.
pub fn kill_children() {
    let me = getpid().to_string();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        let status = std::fs::read(entry.path().join("stat")).unwrap_or_default();
        // The parent is the second field after the name, which may contain anything.
        if String::from_utf8_lossy(&status).rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(1))
            == Some(&me)
        {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}

/// Kills and reaps every descendant.
pub fn kill_descendants() {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => {
                kill_children();
                let _ = waitpid(None, None);
            }
            Err(Errno::ECHILD) => return,
            _ => {}
        }
    }
}
