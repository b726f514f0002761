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
    /// Blocks `signals`, in threads started later too. `token` asks for [`Self::next`].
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
        Signal::try_from(self.0.read_signal().ok()??.ssi_signo as i32).ok()
    }
}

pub fn is_request_to_end(signal: Signal) -> bool {
    matches!(signal, Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP)
}

/// Gives a signal its default action, and says whether it was ignored until now.
pub fn restore_default(which: Signal) -> bool {
    // SAFETY: no handler is installed, and this program has none that could be lost.
    matches!(
        unsafe { signal(which, SigHandler::SigDfl) },
        Ok(SigHandler::SigIgn)
    )
}

/// Whether a hang-up is to be ignored.
pub fn is_under_nohup() -> bool {
    // SAFETY: as in `restore_default`.
    restore_default(Signal::SIGHUP) && unsafe { signal(Signal::SIGHUP, SigHandler::SigIgn) }.is_ok()
}

/// Makes `command` start with ordinary signal handling, after `prepare`, and get `orphaned` if this thread dies.
///
/// # Safety
/// `prepare` runs between fork and exec, so it may only make system calls.
pub unsafe fn tether(
    command: &mut Command,
    orphaned: Signal,
    mut prepare: impl FnMut() -> nix::Result<()> + Send + Sync + 'static,
) {
    let parent = getpid();
    let in_child = move || {
        prepare()?;
        // A shell ignores these two for whatever it starts in the background.
        let _ = [Signal::SIGINT, Signal::SIGQUIT].map(restore_default);
        SigSet::empty().thread_set_mask()?;
        set_pdeathsig(orphaned)?;
        if getppid() == parent {
            Ok(())
        } else {
            Err(io::ErrorKind::Interrupted.into())
        }
    };
    // SAFETY: the rest makes only system calls too.
    unsafe { command.pre_exec(in_child) };
}
