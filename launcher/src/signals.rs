//! Signals as readable events, and children that start with none blocked.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use mio::{Interest, Registry, Token, unix::SourceFd};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{getpid, getppid};

pub struct Signals(SignalFd);

impl Signals {
    /// Blocks `signals`, in threads started later too. An event for `token` means that [`Self::next`] has one.
    pub fn catch(
        signals: impl IntoIterator<Item = Signal>,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        let set = SigSet::from_iter(signals);
        set.thread_block()?;
        let descriptor =
            SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        registry.register(
            &mut SourceFd(&descriptor.as_raw_fd()),
            token,
            Interest::READABLE,
        )?;
        Ok(Self(descriptor))
    }

    pub fn next(&mut self) -> Option<Signal> {
        let info = self.0.read_signal().ok()??;
        Signal::try_from(info.ssi_signo as i32).ok()
    }

    /// The next signal that asks this process to end. Others before it are discarded.
    pub fn next_request_to_end(&mut self) -> Option<Signal> {
        std::iter::from_fn(|| self.next()).find(|&signal| is_request_to_end(signal))
    }
}

pub fn is_request_to_end(signal: Signal) -> bool {
    matches!(signal, Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP)
}

/// The status that a shell shows for a process that `signal` has killed.
pub fn exit_status(signal: Signal) -> u8 {
    128 + signal as u8
}

/// Gives a signal its default action, and says whether it was ignored until now.
pub fn restore_default(which: Signal) -> bool {
    // SAFETY: no handler is installed, and this program has none that could be lost.
    let previous = unsafe { signal(which, SigHandler::SigDfl) };
    matches!(previous, Ok(SigHandler::SigIgn))
}

/// Whether SIGHUP is ignored, as under `nohup`. It finds out by resetting the action, and then puts that back.
pub fn is_under_nohup() -> bool {
    // SAFETY: as in `restore_default`.
    restore_default(Signal::SIGHUP) && unsafe { signal(Signal::SIGHUP, SigHandler::SigIgn) }.is_ok()
}

/// Makes `command`'s process run `prepare`, start with no signal blocked, and get `parent_death_signal` if this thread
/// dies.
///
/// # Safety
/// `prepare` runs between fork and exec, so it may only make system calls.
pub unsafe fn prepare_child(
    command: &mut Command,
    parent_death_signal: Signal,
    mut prepare: impl FnMut() -> nix::Result<()> + Send + Sync + 'static,
) {
    let parent = getpid();
    let in_child = move || {
        prepare()?;
        // A shell ignores these two for whatever it starts in the background.
        restore_default(Signal::SIGINT);
        restore_default(Signal::SIGQUIT);
        SigSet::empty().thread_set_mask()?;
        set_pdeathsig(parent_death_signal)?;
        // If the parent has died before that call, the signal will never come.
        if getppid() == parent {
            Ok(())
        } else {
            Err(io::ErrorKind::Interrupted.into())
        }
    };
    // SAFETY: the rest makes only system calls too.
    unsafe { command.pre_exec(in_child) };
}
